"""HumanML3D's metrics, on embeddings of shape `(N, D)`."""

import numpy as np
from scipy.spatial.distance import cdist, pdist

POOL_SIZE = 32


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return |μ₁ − μ₂|² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½)."""
    one, other = (np.atleast_2d(np.cov(rows, rowvar=False)) for rows in (first, second))
    # Σ₁Σ₂ has the eigenvalues of a symmetric matrix, which stay real where a covariance is singular.
    values, vectors = np.linalg.eigh(one)
    root = vectors * np.sqrt(values.clip(min=0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ other @ root).clip(min=0)).sum()
    distance = np.square(first.mean(axis=0) - second.mean(axis=0)).sum() + one.trace() + other.trace() - 2 * shared
    return max(float(distance), 0.0)


def retrieval_hits(texts: np.ndarray, motions: np.ndarray, generator: np.random.Generator, shuffles: int) -> np.ndarray:
    """Return how often each caption's own motion is among the 1, 2 and 3 nearest in a pool of 32, shape `(N, 3)`.

    The last pool is filled up with other motions, so every caption counts. A tie counts as its chance of a hit.
    """
    count, size = len(texts), min(POOL_SIZE, len(texts))
    hits = np.zeros((count, 3))
    for _ in range(shuffles):
        order = generator.permutation(count)
        for start in range(0, count, size):
            pool, own = order[np.arange(start, start + size) % count], order[start : start + size]
            distances = cdist(texts[own], motions[pool])
            gaps = distances - distances.diagonal()[:, None]
            nearer, tied = (gaps < -1e-6).sum(axis=1), (np.abs(gaps) <= 1e-6).sum(axis=1)
            hits[own] += ((np.arange(1, 4) - nearer[:, None]) / tied[:, None]).clip(0, 1)
    return hits / shuffles


def mean_pair_distance(embeddings: np.ndarray) -> float:
    """Return the mean distance between two of the rows: what the protocol's random pairs estimate."""
    return float(pdist(embeddings).mean())
