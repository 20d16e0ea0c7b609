"""Reading a folder in HumanML3D's layout."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from datasets import DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import FRAME_COUNTS, to_dataset
from hf_rlft.motion.data.skeleton import FPS, NUM_FEATURES
from hf_rlft.runs.system import Data
from hf_rlft.textfiles import read_lines

_LISTS = {"train": ("train.txt",), "validation": ("val.txt", "validation.txt"), "test": ("test.txt",)}
_LAYOUT = "HumanML3D's layout has train.txt, val.txt, test.txt, new_joint_vecs/ID.npy and texts/ID.txt."
_MOST_SHOWN = 10


class Caption(NamedTuple):
    text: str
    tagged: str
    # In frames; `None` for the whole clip.
    span: tuple[int, int] | None


class _Folder:
    """Finds a folder's files whatever their letter case."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path}: the folder is missing. {_LAYOUT}")
        self.path = path
        self._by_lowercase = {child.name.lower(): child for child in sorted(path.iterdir())}

    def __truediv__(self, name: str) -> Path:
        exact = self.path / name
        return exact if exact.exists() else self._by_lowercase.get(name.lower(), exact)


def read_humanml3d(path: Path, skip_invalid: bool = False) -> Data:
    """Read every listed clip. A caption with a time range makes a clip of its own.

    Args:
        skip_invalid: Whether to go on without the clips that cannot be read, instead of refusing them all at once.
    """
    root = _Folder(path)
    ids = _read_lists(root)
    vectors, texts = _Folder(root / "new_joint_vecs"), _Folder(root / "texts")
    invalid: list[str] = []
    wrong_length: list[str] = []

    def rows(clip_ids: list[str]) -> Iterator[dict[str, Any]]:
        for clip_id in clip_ids:
            try:
                features, captions = read_features(vectors / f"{clip_id}.npy"), read_captions(texts / f"{clip_id}.txt")
            except InputError as error:
                invalid.append(str(error))
                continue
            for row in _cut(clip_id, features, captions):
                if len(row["features"]) in FRAME_COUNTS:
                    yield row
                else:
                    wrong_length.append(f"{row['id']} ({len(row['features'])})")

    splits = DatasetDict({split: to_dataset(rows(clip_ids)) for split, clip_ids in ids.items()})
    if invalid and not skip_invalid:
        more = [f"and {len(invalid) - _MOST_SHOWN} more"] if len(invalid) > _MOST_SHOWN else []
        raise InputError(
            "\n  ".join([f"{len(invalid)} of the clips cannot be used:", *invalid[:_MOST_SHOWN], *more])
            + "\nFix them, or add `--skip_invalid` to go on without them."
        )
    left_out = list(invalid)
    if wrong_length:
        lengths = f"{FRAME_COUNTS[0]} to {FRAME_COUNTS[-1]} frames long"
        left_out.append(f"{len(wrong_length)} not {lengths}, as HumanML3D's protocol asks: {', '.join(wrong_length)}")
    for split, clips in splits.items():
        if len(clips) == 0:
            raise InputError("\n  ".join([f"{path}: no clip of the '{split}' split is left.", *left_out[:_MOST_SHOWN]]))
    return Data(splits, left_out)


def read_features(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            features = np.lib.format.read_array(file, allow_pickle=False)
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing. Add it, or take its id off the split's list.") from None
    except (OSError, ValueError, EOFError, MemoryError) as error:
        raise InputError(f"{path}: not a NumPy array of numbers ({error}). Save it again with `numpy.save`.") from None
    if features.ndim != 2 or features.dtype.kind not in "fiu":
        raise InputError(
            f"{path}: found {features.dtype} of shape {features.shape}, but needs numbers of shape "
            f"(frames, {NUM_FEATURES}). Joint positions must first go through `joints_to_features`."
        )
    if features.shape[1] != NUM_FEATURES:
        raise InputError(
            f"{path}: found {features.shape[1]} features a frame, but HumanML3D has {NUM_FEATURES}. "
            "Use clips of that skeleton only."
        )
    with np.errstate(over="ignore"):
        features = features.astype(np.float32)
    if not np.isfinite(features).all():
        frame, column = np.argwhere(~np.isfinite(features))[0]
        found = "NaN" if np.isnan(features[frame, column]) else "infinity"
        raise InputError(f"{path}: found {found} at frame {frame}, column {column}. Export the clip again.")
    return features


def read_captions(path: Path) -> list[Caption]:
    """Read lines of `caption#lemma/POS ...#start#end`. A line with no `#` is a caption of the whole clip."""
    captions = []
    for number, line in read_lines(path):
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
        if not (start >= 0 and end >= 0 and math.isfinite(start + end)):
            raise InputError(f"{path}, line {number}: {start} to {end} are not times. Use 0.0#0.0 for the whole clip.")
        captions.append(Caption(text, tagged, None if start == end == 0 else (int(start * FPS), int(end * FPS))))
    if not captions:
        raise InputError(f"{path}: holds no caption. Write one on each line.")
    return captions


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


def _read_lists(root: _Folder) -> dict[str, list[str]]:
    ids: dict[str, list[str]] = {}
    seen: dict[str, tuple[str, str]] = {}
    for split, names in _LISTS.items():
        path = next((root / name for name in names if (root / name).exists()), None)
        if path is None:
            raise InputError(f"{root.path / names[0]}: the file is missing. {_LAYOUT}")
        ids[split] = []
        for number, clip_id in read_lines(path):
            here = f"{path}, line {number}"
            if "/" in clip_id or "\\" in clip_id:
                raise InputError(f"{here}: '{clip_id}' is a path. Write only the clip's id, such as 000123.")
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
