"""Reset seeds, in ranges that never meet. Recording counts up from 0, and all fit a 32-bit integer."""

import numpy as np

FIRST_HELD_OUT = {"validation": 1_000_000_000, "test": 1_100_000_000}
_EXPLORATION = (1_200_000_000, 2**31)


def exploration_seeds(seed: int, round_number: int, count: int) -> list[int]:
    return np.random.default_rng([seed, round_number]).integers(*_EXPLORATION, size=count).tolist()
