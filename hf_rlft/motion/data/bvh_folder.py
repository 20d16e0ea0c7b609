"""Reading a folder of BVH files, and the table that gives them captions and perhaps time ranges and splits."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import DatasetDict

from hf_rlft.data.splits import SPLIT_NAMES, SPLITS, assign_splits
from hf_rlft.data.tables import read_table
from hf_rlft.data.textfiles import name_key, plain_phrase
from hf_rlft.errors import MOST_SHOWN, InputError, listing, prefixed, suggest
from hf_rlft.motion.data.bvh import read_bvh
from hf_rlft.motion.data.clips import mirror_joints, mirror_words
from hf_rlft.motion.data.dataset import to_dataset
from hf_rlft.motion.data.features import features_of_every_frame
from hf_rlft.motion.data.joint_names import check_joint_map, read_joint_map
from hf_rlft.motion.data.reading import MotionDataConfig, Omissions
from hf_rlft.motion.data.retarget import to_take
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

# An end time may overshoot the file by this many seconds, as people round.
_END_SLACK = 0.5
# The names that each column goes by, the likeliest first.
_FILE = ["file", "filename", "file_name", "bvh", "bvh_file", "file_path", "filepath", "path", "clip", "motion", "take"]
_FILE += ["name", "id"]
_CAPTION = ("caption", "captions", "text", "description", "sentence", "prompt", "annotation", "label")
_UNITS = ("", "_s", "_sec", "_secs", "_seconds", "_time", "_time_s")
_START = (*(f"start{unit}" for unit in _UNITS), "begin", "from")
_END = (*(f"end{unit}" for unit in _UNITS), "stop", "to")
_SPLIT = ("split", "set", "subset")
_HEADER = "Begin the table with the header `file,caption`, and add `start,end` in seconds or `split` if you need them."


class Entry(NamedTuple):
    """One row. `end` is `None` for the end of the file, and `split` where the table has no such column."""

    where: str
    file: str
    captions: list[str]
    start: float
    end: float | None
    split: str | None


def bvh_files(folder: Path) -> dict[str, Path]:
    """Return the BVH files in and below a folder by their ids, which are their paths with no extension."""
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*.[bB][vV][hH]")))
    # Hidden files include the `._walk.bvh` that macOS leaves in archives.
    visible = (path for path in found if not any(part.startswith(".") for part in path.parts))
    return {path.with_suffix("").as_posix(): folder / path for path in visible}


def read_bvh_folder(folder: Path, table: Path, skip_invalid: bool, config: MotionDataConfig) -> Data:
    """Make a clip of each file and time range in the table. Splits that get no clip are absent."""
    skeleton = KIT if config.skeleton == "kit" else HUMANML3D
    joint_map, files, omissions = read_joint_map(config.joint_map), bvh_files(folder), Omissions()
    entries, omissions.invalid = read_entries(table)
    by_file = _by_file(entries, files, omissions)
    originals = _originals(list(by_file))
    _refuse_leaks(by_file, originals)
    has_mirror = {name for pair in originals.items() if pair[0] != pair[1] for name in pair}

    joint_names: set[str] = set()
    by_up_axis: dict[str, list[str]] = defaultdict(list)
    with_rest_pose: list[str] = []
    # For each row, the file that it comes from or mirrors, and the split that the table gives it.
    origins: list[tuple[str, str | None]] = []

    def clips_of(name: str) -> Iterator[dict[str, Any]]:
        capture = read_bvh(files[name])
        joint_names.update(capture.names)
        take = to_take(capture, skeleton, config, joint_map)
        by_up_axis[take.up_axis].append(name)
        with_rest_pose.extend([name] if take.had_rest_pose else [])
        for (start, end), group in _by_span(by_file[name], len(take.joints), skeleton.fps, omissions).items():
            joints, captions = take.joints[start:end], [caption for entry in group for caption in entry.captions]
            clip_id = name if len(joints) == len(take.joints) else f"{name}:{start}-{end}"
            if not omissions.fits(clip_id, joints):
                continue
            rows = [_row(files[name], clip_id, captions, joints)]
            if config.mirror and name not in has_mirror:
                rows.append(_row(files[name], f"M{clip_id}", list(map(mirror_words, captions)), mirror_joints(joints)))
            origins.extend([(originals[name], group[0].split)] * len(rows))
            yield from rows

    def every_clip() -> Iterator[dict[str, Any]]:
        for name in track(by_file, "Reading BVH files"):
            try:
                yield from clips_of(name)
            except InputError as error:
                omissions.invalid.append(str(error))

    clips = to_dataset(every_clip())
    if joint_names:
        check_joint_map(joint_map, joint_names, folder)
    omissions.refuse_invalid(skip_invalid)
    left_out = omissions.lines(skeleton, advice=". Cut a long take with `start` and `end` columns.")
    if uncaptioned := [name for name in files if name not in by_file]:
        left_out.append(f"{len(uncaptioned)} with no caption in {table.name}: {', '.join(uncaptioned)}")
    if with_rest_pose:
        left_out.append(f"the first frame of {len(with_rest_pose)}, an added rest pose: {', '.join(with_rest_pose)}")
    if len(clips) == 0:
        raise InputError(listing(f"{folder}: no clip is left.", left_out))
    if config.up_axis == "auto" and set(by_up_axis) != {"y"}:
        guesses = "; ".join(f"{axis} in {len(names)}, such as {names[0]}" for axis, names in by_up_axis.items())
        logger.warning("The up axis was guessed to be %s. Set `up_axis` if that is wrong.", guesses)

    drawn = _draw_splits({original for original, _ in origins}, config)
    splits = np.array([split or drawn[original] for original, split in origins])
    chosen = {split: clips.select(np.flatnonzero(splits == split)) for split in SPLITS if split in splits}
    return Data(DatasetDict(chosen), left_out)


def _row(path: Path, clip_id: str, captions: list[str], joints: np.ndarray) -> dict[str, Any]:
    with prefixed(f"{path}:"):
        features = features_of_every_frame(joints)
    return {"id": clip_id, "captions": captions, "tagged_captions": [""] * len(captions), "features": features}


def _by_file(entries: list[Entry], files: dict[str, Path], omissions: Omissions) -> dict[str, list[Entry]]:
    """Match rows to files by path or by name alone, whatever the spelling, the slashes and the extension."""

    def key(name: str) -> str:
        return "/".join(map(name_key, name.split("/")))

    by_path, by_name = defaultdict(list), defaultdict(list)
    for name in files:
        by_path[key(name)].append(name)
        by_name[key(name).rpartition("/")[2]].append(name)
    matched = defaultdict(list)
    for entry in entries:
        written = re.sub(r"^\./|\.bvh$", "", entry.file.replace("\\", "/"), flags=re.IGNORECASE)
        names = [written] if written in files else by_path.get(key(written), [])
        if not names:
            # A path may begin above the folder, but must not name another subfolder.
            same_name = by_name.get(key(written).rpartition("/")[2], [])
            names = [name for name in same_name if "/" not in written or key(written).endswith(f"/{key(name)}")]
        if len(names) > 1:
            # `7` is `007` only where there is no `7`.
            names = [name for name in names if f"/{name}".lower().endswith(f"/{written}".lower())] or names
        if len(names) == 1:
            matched[names[0]].append(entry)
        elif names:
            omissions.invalid.append(f"{entry.where}: '{entry.file}' could be {' or '.join(names)}. Write its path.")
        else:
            # Finding the nearest name is slow in a large folder.
            hint = suggest(written[:200], files) if len(omissions.invalid) < MOST_SHOWN else ""
            omissions.invalid.append(f"{entry.where}: there is no BVH file '{entry.file[:200]}'. {hint}".rstrip())
    return {name: matched[name] for name in files if name in matched}


def _originals(names: list[str]) -> dict[str, str]:
    """Map `Mwalk`, `M_walk`, `walk_M`, `walk_mirror` and `walk_mirrored` to `walk` if it is there, and it to itself."""
    known = set(names)

    def original(name: str) -> str:
        plain = (re.sub(r"(^|/)M_?(?=[^/]+$)", r"\1", name), re.sub(r"(?i)[ _.-](m|mirror|mirrored)$", "", name))
        return next((other for other in plain if other != name and other in known), name)

    return {name: original(name) for name in names}


def _refuse_leaks(by_file: dict[str, list[Entry]], originals: dict[str, str]) -> None:
    by_original = defaultdict(list)
    for name, entries in by_file.items():
        by_original[originals[name]].extend(entries)
    for entries in by_original.values():
        if len({entry.split for entry in entries}) == 1:
            continue
        for one, other in combinations(entries, 2):
            if one.split != other.split and one.start < (other.end or np.inf) and other.start < (one.end or np.inf):
                raise InputError(
                    f"{other.where}: is in '{other.split}', but the same motion or its mirror is in '{one.split}' at "
                    f"{one.where}. Keep the two in one split."
                )


def _by_span(entries: list[Entry], frames: int, fps: float, omissions: Omissions) -> dict[tuple[int, int], list[Entry]]:
    by_span = defaultdict(list)
    for entry in entries:
        if entry.start >= frames / fps or (entry.end or 0) > frames / fps + _END_SLACK:
            omissions.invalid.append(
                f"{entry.where}: '{entry.file}' lasts only {frames / fps:.2f} seconds. Give times in seconds."
            )
        else:
            # 2.3 × 20 is just under 46 in floating point.
            start, end = (min(int(time * fps + 1e-6), frames) for time in (entry.start, entry.end or frames / fps))
            by_span[start, end].append(entry)
    return by_span


def _draw_splits(names: set[str], config: MotionDataConfig) -> dict[str, str]:
    """Order files by a hash of their names, so that adding a few moves few others to another split."""
    order = sorted(names, key=lambda name: hashlib.sha256(ascii((config.split_seed, name)).encode()).digest())
    shares = {"test": config.test_share, "validation": config.validation_share}
    # Measuring needs two clips, but training comes first.
    return dict(zip(order, assign_splits(len(order), shares, least=min(2, len(order) // 3)), strict=True))


def find_table(folder: Path) -> Path:
    tables = sorted(path for path in folder.iterdir() if is_table(path) and not path.name.startswith((".", "~")))
    named = [path for path in tables if path.stem.lower() in ("captions", "metadata")]
    if len(candidates := named or tables) == 1:
        return candidates[0]
    if not candidates:
        raise InputError(f"{folder}: holds BVH files, but no table of their captions. Add captions.csv. {_HEADER}")
    names = ", ".join(path.name for path in candidates)
    raise InputError(f"{folder}: holds several tables ({names}). Name the one with the captions as `captions`.")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") or path.name.lower() == "captions.txt"


def read_entries(path: Path) -> tuple[list[Entry], list[str]]:
    """Return the rows that can be used, and what is wrong with each of the others."""
    rows = read_table(path, columns=(*_FILE, *_CAPTION, *_START, *_END, *_SPLIT))
    if not rows:
        raise InputError(f"{path}: has no row below its header. {_HEADER}")
    columns = list(rows[0][1])
    file, start, end, split = (
        next((name for name in names if name in columns), None) for names in (_FILE, _START, _END, _SPLIT)
    )
    numbered = ([column for column in columns if re.fullmatch(rf"{name}(_?\d+)?", column)] for name in _CAPTION)
    captions = next(filter(None, numbered), [])
    if not file or not captions:
        missing = "caption" if file else "file"
        raise InputError(f"{path}: has no '{missing}' column among {', '.join(columns)[:200]}. {_HEADER}")
    for column in columns:
        # Passing over such a column would put a part's caption on the whole file.
        edge = re.search(r"(?:^|_)(start|end)(?:_?(?:frame|ms|time)|$)", column)
        if edge and not (start if edge[1] == "start" else end):
            raise InputError(f"{path}: the column '{column}' is not read. Give times in seconds, as `start` and `end`.")

    def entry(where: str, row: dict[str, str]) -> Entry:
        texts = [" ".join(plain_phrase(row[column], where).split()) for column in captions if row[column]]
        if not row[file] or not texts:
            raise InputError(
                f"{where}: the {'caption' if row[file] else 'file'} is empty. Write one, or delete the row."
            )
        begins, ends = (_seconds(where, row[column]) if column else 0.0 for column in (start, end))
        if 0 < ends <= begins:
            raise InputError(f"{where}: ends at {ends:g} seconds, but starts at {begins:g}. Correct the times.")
        if split and row[split].lower() not in SPLIT_NAMES:
            raise InputError(f"{where}: '{row[split][:40]}' is not a split. Write train, validation or test.")
        return Entry(where, row[file], texts, begins, ends or None, SPLIT_NAMES[row[split].lower()] if split else None)

    entries, invalid = [], []
    for line, row in rows:
        try:
            entries.append(entry(f"{path}, line {line}", row))
        except InputError as error:
            invalid.append(str(error))
    return entries, invalid


def _seconds(where: str, cell: str) -> float:
    """Read `1.5`, `1,5`, `1.5 s` or `0:01.5`. An empty cell is 0."""
    if cell.lower() in ("", "nan", "na", "n/a", "null", "none", "-"):
        return 0.0
    time = re.fullmatch(r"\+?((?:\d{1,4}:){0,2})((?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d\d?)?)\s*s?", cell[:40].lower())
    if not time:
        raise InputError(f"{where}: '{cell[:40]}' is not a time. Write seconds, such as 1.5, or leave it empty.")
    parts = [*time[1].split(":")[:-1], time[2].replace(",", ".")]
    return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
