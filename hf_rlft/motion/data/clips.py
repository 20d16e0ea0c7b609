"""Captioned clips: their left-right mirrors, and their windows and pairs."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hf_rlft.motion.data.features import features_of_every_frame, features_to_joints
from hf_rlft.motion.data.skeleton import skeleton_of

if TYPE_CHECKING:
    from datasets import Dataset

FRAMES_PER_CODE = 4

# Whole words only, so that "upright" and "bright" stay.
_SIDED = re.compile(
    r"\b(?:(?P<side>left|right)(?=(?:wards?|most|hand(?:ed)?)?\b)|(?P<counter>(?:counter|anti)[- ]?)?clock[- ]?wise\b)",
    re.IGNORECASE,
)
# In `lemma/POS` words, "counter-clockwise" can be two of them.
_SPLIT_COUNTER = re.compile(r"\b(counter|anti)/\w+ (?=clockwise/)", re.IGNORECASE)


def iter_features(clips: "Dataset") -> Iterator[np.ndarray]:
    """Yield each clip's features `(T, D)`, cut to a whole number of codes."""
    for row in clips.select_columns("features").with_format("numpy"):
        features = np.array(row["features"], dtype=np.float32)
        yield features[: len(features) // FRAMES_PER_CODE * FRAMES_PER_CODE]


def mirror_joints(joints: np.ndarray) -> np.ndarray:
    return joints[:, skeleton_of(joints).mirrored_joints] * np.array([-1, 1, 1], dtype=joints.dtype)


def mirror_features(features: np.ndarray) -> np.ndarray:
    return features_of_every_frame(mirror_joints(features_to_joints(features)))


def mirror_ids(clip_id: str) -> list[str]:
    """Return the ids, in lower case, that a clip's mirror could have."""
    return [f"m{clip_id.lower()}", *([clip_id[1:].lower()] if clip_id.lower().startswith("m") else [])]


def sided_words(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each word that a mirror changes begins, with 1 if it points to the left and −1 to the right."""
    for match in _SIDED.finditer(text):
        yield match.start(), 1 if match["counter"] or (match["side"] or "").lower() == "left" else -1


def mirror_words(text: str) -> str:
    """Swap left with right, and clockwise with counterclockwise, in a caption or in its `lemma/POS` words."""

    def opposite(match: re.Match[str]) -> str:
        if match["side"]:
            word = "right" if match["side"].lower() == "left" else "left"
        else:
            word = "clockwise" if match["counter"] else "counterclockwise"
        return word.upper() if match[0].isupper() else word.capitalize() if match[0][0].isupper() else word

    return _SIDED.sub(opposite, _SPLIT_COUNTER.sub(r"\1", text))


class Windows(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Every run of `size` frames in the clips, `stride` frames apart."""

    def __init__(self, clips: Sequence[np.ndarray], size: int, stride: int = 1) -> None:
        self.clips, self.size, self.stride = clips, size, stride
        self._ends = np.cumsum([len(range(0, len(clip) - size + 1, stride)) for clip in clips])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clip = int(np.searchsorted(self._ends, index, side="right"))
        start = (index - (self._ends[clip - 1] if clip else 0)) * self.stride
        return {"features": torch.from_numpy(self.clips[clip][start : start + self.size])}


def caption_pairs(captions: Sequence[Sequence[str]], motions: Sequence[Any]) -> list[tuple[str, Any]]:
    """Pair each clip's motion, in any form, with each of its captions."""
    return [(caption, motion) for texts, motion in zip(captions, motions, strict=True) for caption in texts]
