"""Drawing tasks: afresh for training, and fixed for evaluation. Nothing is drawn by rejection."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.geo.data.atlas import Atlas, Tasks


def episode_draws(seed: int, numbers: Tensor, width: int) -> Tensor:
    """Return `width` draws from [0, 1) for each numbered episode.

    They depend on the seed and the number alone, so neither a resume nor the number of processes can change them.
    """
    first, last = int(numbers.min()), int(numbers.max())
    generator = np.random.Generator(np.random.PCG64(seed).advance(first * width))
    return torch.from_numpy(generator.random((last - first + 1, width)))[numbers - first]


def draw_tasks(atlas: Atlas, distances: Sequence[int] | None, draws: Tensor) -> Tasks:
    """Turn draws `(B, 2)` into a uniform area each, and a pair of cells."""
    pairs = torch.from_numpy(_pick(atlas.grid.pair_probabilities(distances).flatten(), draws[:, 1].numpy()))
    return Tasks((draws[:, 0] * len(atlas.images)).long(), pairs // atlas.grid.num_cells, pairs % atlas.grid.num_cells)


def fixed_tasks(atlas: Atlas, distances: Sequence[int] | None, episodes: int, seed: int) -> Tasks:
    """Return at least `episodes` tasks, as many for each image, with pairs as evenly spread as their number allows."""
    generator, each = np.random.default_rng(seed), math.ceil(episodes / len(atlas.names))
    chances, areas, pairs = atlas.grid.pair_probabilities(distances).flatten(), [], []
    for image in range(len(atlas.names)):
        areas.append(np.resize(generator.permutation(np.flatnonzero(atlas.images == image)), each))
        order = generator.permutation(len(chances))
        # Systematic sampling: 600 tasks with a uniform goal are each pair of a 5×5 grid once.
        pairs.append(order[_pick(chances[order], (np.arange(each) + generator.random()) / each)])
    chosen = torch.from_numpy(np.concatenate(pairs))
    return Tasks(torch.from_numpy(np.concatenate(areas)), chosen // atlas.grid.num_cells, chosen % atlas.grid.num_cells)


def described_tasks(atlas: Atlas, images: Dataset, kind: str, episodes: int, seed: int) -> Tasks | None:
    """Return tasks for the goals of one kind that a table gave: a uniform area around each, and a uniform start."""
    goals, grid = [], atlas.grid
    for image, row in enumerate(images.select_columns(["goal_kinds", "goal_patches", "goal_features"])):
        features = torch.tensor(row["goal_features"]).view(len(row["goal_kinds"]), atlas.features.size(1))
        for own_kind, patch, description in zip(row["goal_kinds"], row["goal_patches"], features, strict=True):
            places = torch.tensor(divmod(patch, int(atlas.widths[image]))) - atlas.corners
            around = ((atlas.images == image) & ((places >= 0) & (places < grid.size)).all(dim=1)).nonzero()[:, 0]
            if own_kind == kind and len(around):
                goals.append((around, places[around, 0] * grid.size + places[around, 1], description))
    if not goals:
        return None
    generator, each, parts = torch.Generator().manual_seed(seed), math.ceil(episodes / len(goals)), []
    for around, cells, description in goals:
        picks = torch.randint(len(around), (each,), generator=generator)
        starts = (cells[picks] + torch.randint(1, grid.num_cells, (each,), generator=generator)) % grid.num_cells
        parts.append((around[picks], starts, cells[picks], description.expand(each, -1)))
    return Tasks(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _pick(chances: np.ndarray, draws: np.ndarray) -> np.ndarray:
    ladder = chances.cumsum()
    return np.searchsorted(ladder, draws * ladder[-1], side="right")
