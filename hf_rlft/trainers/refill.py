"""DAPO's dynamic sampling (arXiv 2503.14476): groups that teach nothing are replaced by groups of other prompts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hf_rlft.compat.trl import DrawnRow

Group = list[DrawnRow]
# However few groups teach, a round draws for at most this many tries at each.
_MOST_TRIES = 4


def refill(
    rows: list[DrawnRow],
    size: int,
    rounds: int,
    draw: Callable[[list[dict[str, Any]]], list[DrawnRow]],
    dataset: Any,
    seed: list[int],
    num_processes: int,
) -> tuple[list[DrawnRow], dict[str, float]]:
    """Return as many rows, with each group of `size` whose advantages are all zero replaced if a round finds another.

    Every process calls this with every process's rows.

    Args:
        draw: Samples and rewards these rows of the dataset.

    Returns:
        The rows, and metrics.
    """
    groups, generator = _grouped(rows, size), np.random.default_rng(seed)
    idle = [place for place, group in enumerate(groups) if not _teaches(group)]
    at_first, drawn = len(idle), 0
    tries = min(_MOST_TRIES, len(groups) / max(len(groups) - at_first, 1))
    # Each process must get as many rows.
    multiple = num_processes // math.gcd(num_processes, size)
    for _ in range(rounds):
        if not idle:
            break
        count = math.ceil(min(len(idle) * tries, len(groups)) / multiple) * multiple
        chosen = generator.choice(len(dataset), count, replace=count > len(dataset)).tolist()
        fresh = _grouped(draw([dataset[index] for index in chosen for _ in range(size)]), size)
        for group in list(filter(_teaches, fresh))[: len(idle)]:
            groups[idle.pop()] = group
        drawn += count
    shares = {"replaced": at_first - len(idle), "left_idle": len(idle), "drawn": drawn}
    metrics = {f"refill/{name}": count / len(groups) for name, count in shares.items()}
    return [row for group in groups for row in group], metrics


def _grouped(rows: list[DrawnRow], size: int) -> list[Group]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _teaches(group: Group) -> bool:
    return any(row.has_advantage for row in group)
