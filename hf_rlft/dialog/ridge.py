"""Ridge regression from sets of features, for the head that reads words and for the baseline that it must beat."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy import sparse

_MOST_ITERATIONS = 200
_TOLERANCE = 3e-3


def indicators(rows: Sequence[Sequence[int]], num_features: int) -> sparse.csr_matrix:
    """Return a matrix with a 1 for each feature of each row."""
    starts = np.cumsum([0, *map(len, rows)])
    columns = np.fromiter(chain.from_iterable(rows), np.int64)
    return sparse.csr_matrix((np.ones(len(columns), np.float32), columns, starts), (len(rows), num_features))


def fit_ridge(
    inputs: sparse.csr_matrix, targets: np.ndarray, penalties: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise Σ weight · ‖x W + b − y‖² + Σ penalty · ‖W's row‖², by conjugate gradients.

    Args:
        inputs: Shape `(N, F)`, of zeros and ones.
        targets: Shape `(N, D)`.
        penalties: Shape `(F,)`, above 0.
        weights: Shape `(N,)`. By default, ones.

    Returns:
        W, shape `(F, D)`, and b, shape `(D,)`.
    """
    weight = (np.ones(len(targets)) if weights is None else weights).astype(np.float32)[:, None]
    used = np.flatnonzero(inputs.getnnz(axis=0))
    inputs, penalty = inputs[:, used], penalties[used, None].astype(np.float32)

    def mean(rows: np.ndarray) -> np.ndarray:
        return (weight * rows).sum(axis=0) / weight.sum()

    def pulled_back(rows: np.ndarray) -> np.ndarray:
        return inputs.T @ (weight * (rows - mean(rows)))

    residual = pulled_back(targets.astype(np.float32))
    diagonal, goal = inputs.T @ weight + penalty, _TOLERANCE * np.linalg.norm(residual)
    solution, direction, size = np.zeros_like(residual), residual / diagonal, _dot(residual, residual / diagonal)
    for _ in range(_MOST_ITERATIONS):
        if np.linalg.norm(residual) <= goal:
            break
        curved = pulled_back(inputs @ direction) + penalty * direction
        step = size / _dot(direction, curved)
        solution += step * direction
        residual -= step * curved
        scaled = residual / diagonal
        size, previous = _dot(residual, scaled), size
        direction = scaled + size / previous * direction
    whole = np.zeros((len(penalties), targets.shape[1]), np.float32)
    whole[used] = solution
    return whole, mean(targets - inputs @ solution).astype(np.float32)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column. The floor is for one that is solved already."""
    return np.maximum(np.einsum("fd,fd->d", first, second), np.float32(1e-30))
