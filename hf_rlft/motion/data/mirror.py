"""The left-right mirror of a motion, and of the words that describe it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from datasets import Dataset

from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import to_dataset
from hf_rlft.motion.data.features import features_of_every_frame, features_to_joints
from hf_rlft.motion.data.skeleton import skeleton_of

# Whole words only, so that "upright" and "bright" stay.
_SIDED = re.compile(
    r"\b(?:(?P<side>left|right)(?=(?:wards?|most|hand(?:ed)?)?\b)|(?P<counter>(?:counter|anti)[- ]?)?clock[- ]?wise\b)",
    re.IGNORECASE,
)
# In `lemma/POS` words, "counter-clockwise" can be two of them.
_SPLIT_COUNTER = re.compile(r"\b(counter|anti)/\w+ (?=clockwise/)", re.IGNORECASE)


def mirror_joints(joints: np.ndarray) -> np.ndarray:
    return joints[:, skeleton_of(joints).mirrored_joints] * np.array([-1, 1, 1], dtype=joints.dtype)


def mirror_features(features: np.ndarray) -> np.ndarray:
    return features_of_every_frame(mirror_joints(features_to_joints(features)))


def mirror_ids(clip_id: str) -> list[str]:
    """Return the ids, in lower case, that a clip's mirror could have."""
    return [f"m{clip_id.lower()}", *([clip_id[1:].lower()] if clip_id.lower().startswith("m") else [])]


def with_mirrors(clips: Dataset) -> Dataset:
    """Return the clips, each followed by its mirror unless that is among them already."""
    listed = {clip_id.lower() for clip_id in clips["id"]}

    def rows() -> Iterator[dict[str, Any]]:
        for name, captions, row in zip(clips["id"], clips["captions"], clips.with_format("numpy"), strict=True):
            clip = {"id": name, "captions": captions, "tagged_captions": [], "features": row["features"]}
            yield clip
            if listed.isdisjoint(mirror_ids(name)):
                try:
                    features = mirror_features(row["features"])
                except InputError as error:
                    raise InputError(f"Clip '{name}' cannot be mirrored. {error}") from None
                yield clip | {"id": f"M{name}", "captions": list(map(mirror_words, captions)), "features": features}

    return to_dataset(rows())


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
