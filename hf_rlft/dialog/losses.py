"""Murahari et al.'s penalties against a questioner whose state repeats (arXiv 1909.10470).

Each takes states `(B, T + 1, H)` and returns a value for each round, `(B, T)`.
"""

from torch import Tensor
from torch.nn import functional

_HUBER_DELTA = 0.1


def cosine_penalty(states: Tensor) -> Tensor:
    return functional.cosine_similarity(states[:, 1:], states[:, :-1], dim=-1)


def huber_penalty(states: Tensor) -> Tensor:
    """It is negative, and falls as states part, so they must be bounded."""
    return -functional.huber_loss(states[:, 1:], states[:, :-1], reduction="none", delta=_HUBER_DELTA).sum(dim=-1)
