"""A reward of your own that looks at the motion. docs/motion.md has the command that trains with it."""

from typing import Any

HEAD, HANDS = 15, [20, 21]


def hands_above_head(motions: list[Any]) -> list[float]:
    """Return how far the lower hand is above the head, in metres, on average over the frames."""
    heights = [motion.joints[:, :, 1] for motion in motions]
    return [(height[:, HANDS].min(axis=1) - height[:, HEAD]).mean() for height in heights]
