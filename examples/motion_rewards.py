"""A reward of your own that looks at the motion. From the root of the repository:

hf-rlft run motion/demo --output_dir outputs/hands_up --grpo.beta 0 --grpo.temperature 1.5 \\
    --grpo.reward_funcs "[examples.motion_rewards:hands_above_head]" --grpo.reward_weights "[1]"
"""

from typing import Any

HEAD, HANDS = 15, [20, 21]


def hands_above_head(motions: list[Any]) -> list[float]:
    """Return how far the lower hand is above the head, in metres, on average over the frames."""
    heights = [motion.joints[:, :, 1] for motion in motions]
    return [(height[:, HANDS].min(axis=1) - height[:, HEAD]).mean() for height in heights]
