"""Reading a folder in HumanML3D's layout, which KIT-ML shares."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import DatasetDict

from hf_rlft.data.textfiles import name_key, plain_phrase, read_lines
from hf_rlft.errors import InputError, first_few, listing, prefixed
from hf_rlft.motion.data.clips import mirror_features, mirror_ids, mirror_words
from hf_rlft.motion.data.dataset import to_dataset
from hf_rlft.motion.data.reading import Omissions, read_array, require_finite
from hf_rlft.motion.data.skeleton import FPS, HUMANML3D, KIT, SKELETONS, Skeleton, skeleton_of
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

_LISTS = {
    "train": ("train.txt",),
    "validation": ("val.txt", "validation.txt", "valid.txt", "dev.txt"),
    "test": ("test.txt",),
}
_LAYOUT = "HumanML3D's layout has train.txt, val.txt, test.txt, new_joint_vecs/ID.npy and texts/ID.txt."
_FILES_POLLED = 25
_LONGEST_ID = 250
# A time may overshoot its clip by this many frames unremarked, as people round.
_END_SLACK = 2


class Caption(NamedTuple):
    text: str
    tagged: str
    # In frames; `None` for the whole clip.
    span: tuple[int, int] | None


class _Folder:
    """Finds a folder's files however their names are spelled."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path}: the folder is missing. {_LAYOUT}")
        self.path = path
        self.names = sorted(child.name for child in path.iterdir() if not child.name.startswith("."))
        self._exact, self._by_lowercase = set(self.names), {name.lower(): name for name in self.names}
        self._by_key = defaultdict(list)
        for name in self.names:
            self._by_key[self._key(name)].append(name)

    def __truediv__(self, name: str) -> Path:
        if name in self._exact:
            return self.path / name
        alike = self._by_key.get(self._key(name), [])
        return self.path / self._by_lowercase.get(name.lower(), alike[0] if len(alike) == 1 else name)

    def clip_id(self, written: str) -> str:
        """Return the id that a list means by `000012`, by `000012.npy`, or by the `12` of a spreadsheet."""
        if f"{written}.npy".lower() in self._by_lowercase:
            return written
        found = self / (re.sub(r"(?i)\.(npy|txt)$", "", written.strip('"')) + ".npy")
        return found.stem if found.name in self._exact else written

    @staticmethod
    def _key(name: str) -> tuple[str, str]:
        stem, _, suffix = name.rpartition(".")
        return name_key(stem), suffix.lower()


def read_humanml3d(path: Path, skip_invalid: bool = False, mirror: bool = False) -> Data:
    """Read every listed clip. A caption with a time range makes a clip of its own.

    Args:
        skip_invalid: Whether to go on without the clips that cannot be read, instead of refusing them all at once.
        mirror: Whether to add the mirror of each clip whose mirror is not listed.
    """
    root = _Folder(path)
    vectors, texts = _Folder(root / "new_joint_vecs"), _Folder(root / "texts")
    ids = _read_lists(root, vectors)
    every_id = [clip_id for clip_ids in ids.values() for clip_id in clip_ids]
    listed = {clip_id.lower() for clip_id in every_id}
    skeleton = _usual_skeleton([vectors / f"{name}.npy" for name in every_id[:: len(every_id) // _FILES_POLLED + 1]])
    omissions, cut_short, unconverted, absent = Omissions(), list[str](), list[str](), list[str]()

    def read(clip_id: str) -> list[dict[str, Any]]:
        file, text_file = vectors / f"{clip_id}.npy", texts / f"{clip_id}.txt"
        # KIT-ML's own lists name clips that it does not have, and the published loaders pass over them.
        if skeleton is KIT and not (file.exists() and text_file.exists()):
            absent.append(clip_id)
            return []
        features = read_features(file, skeleton)
        # HumanML3D's own test list names two clips that its scripts fail to convert.
        if len(features) and np.isnan(features).any(axis=1).all():
            unconverted.append(clip_id)
            return []
        require_finite(file, features)
        captions = read_captions(text_file, skeleton.fps)
        rows = list(_cut(clip_id, features, captions))
        spans = dict.fromkeys(caption.span for caption in captions if caption.span)
        cut_short.extend(f"{clip_id}:{start}-{end}" for start, end in spans if start < len(features) < end - _END_SLACK)
        if mirror and len(features) and listed.isdisjoint(mirror_ids(clip_id)):
            with prefixed(f"{file}: cannot be mirrored."):
                features = mirror_features(features)
            captions = [Caption(mirror_words(text), mirror_words(tagged), span) for text, tagged, span in captions]
            rows += _cut(f"M{clip_id}", features, captions)
        return rows

    def usable_rows(split: str) -> Iterator[dict[str, Any]]:
        for clip_id in track(ids[split], f"Reading {split}"):
            try:
                yield from (row for row in read(clip_id) if omissions.fits(row["id"], row["features"]))
            except InputError as error:
                omissions.invalid.append(str(error))

    splits = DatasetDict({split: to_dataset(usable_rows(split)) for split in ids})
    omissions.refuse_invalid(skip_invalid)
    left_out = omissions.lines(skeleton)
    for reason, names in (("with NaN in every frame", unconverted), ("with no features or no captions", absent)):
        if names:
            left_out.append(f"{len(names)} {reason}: {', '.join(names)}")
    if cut_short:
        left_out.append(f"the end of {len(cut_short)} time ranges, which run past their clips: {first_few(cut_short)}")
    stems = (name[:-4] for name in vectors.names if name.lower().endswith(".npy"))
    if unlisted := [stem for stem in stems if stem.lower() not in listed]:
        left_out.append(f"{len(unlisted)} on no split's list: {first_few(unlisted)}")
    for split, clips in splits.items():
        if len(clips) == 0:
            raise InputError(listing(f"{path}: no clip of the '{split}' split is left.", left_out))
    return Data(splits, left_out)


def read_features(path: Path, skeleton: Skeleton | None = None) -> np.ndarray:
    """Read features `(T, D)` of this skeleton, or by default of either. They may hold NaN."""
    features = read_array(path, if_missing="Add it, or take its id off the split's list.")
    if features.ndim != 2:
        raise InputError(
            f"{path}: found the shape {features.shape}, but needs (frames, {(skeleton or HUMANML3D).num_features}). "
            "Joint positions must first go through `joints_to_features`."
        )
    if features.shape[1] not in [allowed.num_features for allowed in ([skeleton] if skeleton else SKELETONS)]:
        expected = f", but this data is read as {skeleton.name}" if skeleton else ""
        raise InputError(
            f"{path}: found {features.shape[1]} features a frame{expected}. "
            "Use clips of one skeleton only: HumanML3D has 263 features and KIT-ML has 251."
        )
    return features


def read_captions(path: Path, fps: float = FPS) -> list[Caption]:
    """Read lines of `caption#lemma/POS ...#start#end`. A line with no `#` is a caption of the whole clip."""
    captions = []
    for number, line in read_lines(path):
        line = plain_phrase(line, f"{path}, line {number}")
        # From the right, since a caption may hold a `#` of its own.
        parts = [part.strip() for part in line.rsplit("#", 3)] if "#" in line else [line, "", "0", "0"]
        try:
            text, tagged, *times = parts
            start, end = (float(time.replace(",", ".") or 0) for time in times)
        except ValueError:
            raise InputError(f"{path}, line {number}: write `caption#tags#start#end`, with times in seconds.") from None
        start, end = (0.0 if math.isnan(time) else time for time in (start, end))
        if not text:
            raise InputError(f"{path}, line {number}: the caption is empty. Write one, or delete the line.")
        if not (start >= 0 and end >= 0 and math.isfinite((start + end) * fps)):
            raise InputError(f"{path}, line {number}: {start} to {end} are not times. Use 0.0#0.0 for the whole clip.")
        captions.append(Caption(text, tagged, None if start == end == 0 else (int(start * fps), int(end * fps))))
    if not captions:
        raise InputError(f"{path}: holds no caption. Write one on each line.")
    return captions


def _usual_skeleton(files: list[Path]) -> Skeleton:
    """Go by most files, so that it is the odd one out that gets the blame."""
    found: Counter[Skeleton] = Counter()
    for file in files:
        # A file that cannot be read is reported when its turn comes.
        with suppress(InputError):
            found[skeleton_of(read_features(file))] += 1
    return max(SKELETONS, key=lambda skeleton: found[skeleton])


def _cut(clip_id: str, features: np.ndarray, captions: list[Caption]) -> Iterator[dict[str, Any]]:
    by_span = defaultdict(list)
    for caption in captions:
        by_span[caption.span].append(caption)
    for span, group in by_span.items():
        yield {
            "id": clip_id if span is None else f"{clip_id}:{span[0]}-{span[1]}",
            "captions": [caption.text for caption in group],
            "tagged_captions": [caption.tagged for caption in group],
            "features": features if span is None else features[span[0] : span[1]],
        }


def _read_lists(root: _Folder, vectors: _Folder) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {}
    seen: dict[str, tuple[str, str]] = {}
    for split, names in _LISTS.items():
        path = next((root / name for name in names if (root / name).exists()), None)
        if path is None:
            raise InputError(f"{root.path / names[0]}: the file is missing. {_LAYOUT}")
        ids[split] = []
        for number, clip_id in read_lines(path):
            here = f"{path}, line {number}"
            if len(clip_id) > _LONGEST_ID:
                raise InputError(f"{here}: '{clip_id[:40]}…' is too long for an id. Write one id on each line.")
            if "/" in clip_id or "\\" in clip_id:
                raise InputError(f"{here}: '{clip_id}' is a path. Write only the clip's id, such as 000123.")
            clip_id = vectors.clip_id(clip_id)
            if clip_id.lower() in seen:
                raise InputError(f"{here}: '{clip_id}' is also at {seen[clip_id.lower()][1]}. List each clip once.")
            mirror = clip_id[1:] if clip_id[0] in "Mm" else f"M{clip_id}"
            if seen.get(mirror.lower(), (split,))[0] != split:
                raise InputError(f"{here}: its mirror is at {seen[mirror.lower()][1]}. Keep the two in one split.")
            seen[clip_id.lower()] = (split, here)
            ids[split].append(clip_id)
        if not ids[split]:
            raise InputError(f"{path}: lists no clip. Write an id on each line.")
    return ids
