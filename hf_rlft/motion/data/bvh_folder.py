"""Reading a folder of BVH files with a table of captions."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.data.splits import SPLITS
from hf_rlft.data.textfiles import name_key
from hf_rlft.errors import MOST_SHOWN, InputError, listing, suggest
from hf_rlft.motion.data.bvh import read_bvh
from hf_rlft.motion.data.caption_table import Entry, read_entries
from hf_rlft.motion.data.clips import to_dataset
from hf_rlft.motion.data.config import MotionDataConfig
from hf_rlft.motion.data.features import features_of_every_frame
from hf_rlft.motion.data.joint_names import check_joint_map, read_joint_map
from hf_rlft.motion.data.mirror import mirror_joints, mirror_words
from hf_rlft.motion.data.omissions import Omissions
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT
from hf_rlft.motion.data.takes import to_take
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

# An end time may overshoot the file by this many seconds, as people round.
_END_SLACK = 0.5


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
    try:
        features = features_of_every_frame(joints)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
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
    # Measuring needs two clips, but training comes first.
    least = min(2, len(order) // 3)
    splits: list[str] = []
    for split, share in (("test", config.test_share), ("validation", config.validation_share)):
        splits += [split] * (max(round(share * len(order)), least) if share else 0)
    return dict(zip(order, splits[: len(order) - 1] + ["train"] * len(order), strict=False))
