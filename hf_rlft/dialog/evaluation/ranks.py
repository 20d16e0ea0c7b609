"""Ranks, and the figures made of them. A tie always counts against the true item."""

import numpy as np

_GUESSES_AT_ONCE = 512


def answer_rank(scores: np.ndarray, true: int) -> int:
    """Count from 1. A score of NaN ties with every other."""
    return int((~(scores < scores[true])).sum())


def answer_figures(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Return a value for each rank, whose mean is the metric."""
    return {"mrr": 1 / ranks, **{f"recall_at_{k}": ranks <= k for k in (1, 5, 10)}, "mean_rank": ranks}


def ndcg(scores: np.ndarray, relevance: np.ndarray) -> float:
    """Over as many places as there are relevant options, of which there must be one."""
    count = int((relevance > 0).sum())
    discounts = 1 / np.log2(np.arange(count) + 2)
    ranked = relevance[np.lexsort((relevance, -scores))]
    return float(ranked[:count] @ discounts / (np.sort(relevance)[::-1][:count] @ discounts))


def image_ranks(guesses: np.ndarray, pool: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return the rank of each `pool[true]`, by Euclidean distance from its guess. Shapes `(N, D)`, `(P, D)`, `(N,)`."""
    # Equal images must be at equal distances, which a matrix product does not promise.
    distinct, kinds, counts = np.unique(pool.astype(np.float64), axis=0, return_inverse=True, return_counts=True)
    lengths, ranks = np.square(distinct).sum(axis=1), []
    for first in range(0, len(guesses), _GUESSES_AT_ONCE):
        some = slice(first, first + _GUESSES_AT_ONCE)
        distances = lengths - 2 * guesses[some].astype(np.float64) @ distinct.T
        own = np.take_along_axis(distances, kinds.reshape(-1, 1)[true[some]], axis=1)
        ranks.append(~(distances > own) @ counts)
    return np.concatenate(ranks)


def percentile_ranks(guesses: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return 1 − rank / pool size for guesses `(N, D)` or `(N, T, D)`, with all the targets `(N, D)` as the pool."""
    true = np.repeat(np.arange(len(targets)), guesses[0].size // targets.shape[1])
    ranks = image_ranks(guesses.reshape(len(true), -1), targets, true)
    return 1 - ranks.reshape(guesses.shape[:-1]) / len(targets)
