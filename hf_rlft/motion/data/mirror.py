"""The left-right mirror of a motion, and of the words that describe it."""

import re

import numpy as np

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


def mirror_words(text: str) -> str:
    """Swap left with right, and clockwise with counterclockwise, in a caption or in its `lemma/POS` words."""

    def opposite(match: re.Match[str]) -> str:
        if match["side"]:
            word = "right" if match["side"].lower() == "left" else "left"
        else:
            word = "clockwise" if match["counter"] else "counterclockwise"
        return word.upper() if match[0].isupper() else word.capitalize() if match[0][0].isupper() else word

    return _SIDED.sub(opposite, _SPLIT_COUNTER.sub(r"\1", text))
