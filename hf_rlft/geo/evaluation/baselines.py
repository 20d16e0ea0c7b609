"""Policies that see no pixel: a random walk, and the best fixed sweep."""

import heapq
import logging
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hf_rlft.geo.data.atlas import Grid, grid_of
from hf_rlft.geo.rewards import Episodes, Policy, draw_actions

logger = logging.getLogger(__name__)

# Partial sweeps that a search may extend in all. It bounds the time on a large grid.
_SEARCH_LIMIT = 1_500_000
_QUICK_WIDTH = 64


def random_walk(draws: Tensor) -> Policy:
    """Uniform over the legal moves. `draws` has shape `(B, budget)`."""
    return lambda episodes: draw_actions(episodes.grid.legal[episodes.current], draws[episodes.active, episodes.step])


def blind(distances: list[int] | None) -> Policy:
    """A blind policy learns nothing until it arrives, so the best one is a fixed path for each start."""

    def follow(episodes: Episodes) -> Tensor:
        sweeps = best_sweeps(episodes.grid.size, episodes.budget, None if distances is None else tuple(distances))
        targets = sweeps[episodes.cells[episodes.active, 0], episodes.step + 1]
        return (episodes.grid.neighbours[episodes.current] == targets[:, None]).int().argmax(dim=-1)

    return follow


@cache
def best_sweeps(size: int, budget: int, distances: tuple[int, ...] | None) -> Tensor:
    """Return for each start the path, `(C, budget + 1)`, whose cells are likeliest to hold the goal."""
    grid = grid_of(size)
    chances, cells = grid.pair_probabilities(distances), np.arange(grid.num_cells).reshape(size, size)
    symmetries = [np.rot90(side, turns).flatten() for side in (cells, cells.T) for turns in range(4)]
    starts = np.unique(np.min(symmetries, axis=0)).tolist()
    sweeps, shortfall = np.zeros((grid.num_cells, budget + 1), dtype=np.int64), np.zeros(grid.num_cells)
    for start in starts:
        ceiling = np.sort(chances[start][grid.distances[start] <= budget])[-budget:].sum()
        for width in (_QUICK_WIDTH, max(_QUICK_WIDTH, _SEARCH_LIMIT // (len(starts) * budget))):
            path, chance, is_complete = _search(grid, chances[start].tolist(), start, budget, width)
            if is_best := is_complete or chance > ceiling - 1e-12:
                break
        for symmetry in symmetries:
            sweeps[symmetry[start]], shortfall[symmetry[start]] = symmetry[path], 0 if is_best else ceiling - chance
    if shortfall.any():
        logger.warning(
            "blind: there are too many sweeps to try them all. The best may score up to %.3f more.", shortfall.sum()
        )
    return torch.from_numpy(sweeps)


def _search(grid: Grid, chances: list[float], start: int, budget: int, width: int) -> tuple[list[int], float, bool]:
    """List the sets of cells that a path can visit, keeping `width` at most. Also says whether that was all of them."""
    ways = [neighbours[legal].tolist() for neighbours, legal in zip(grid.neighbours, grid.legal, strict=True)]
    # By the last cell, and the set of visited cells as bits.
    beam: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {(start, 1 << start): (0.0, (start,))}
    is_complete = True
    for _ in range(budget):
        if len(beam) > width:
            beam, is_complete = dict(heapq.nlargest(width, beam.items(), key=lambda entry: entry[1][0])), False
        beam = {
            (cell, visited | 1 << cell): (chance if visited >> cell & 1 else chance + chances[cell], (*path, cell))
            for (last, visited), (chance, path) in beam.items()
            for cell in ways[last]
        }
    chance, best = max(beam.values())
    return list(best), chance, is_complete
