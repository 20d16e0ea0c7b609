"""The geometry of a search area. A cell is `row · size + column`, and `C` in a shape is the number of cells."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hf_rlft.errors import InputError

ACTIONS = ("up", "right", "down", "left")
_SHIFTS = ((-1, 0), (0, 1), (1, 0), (0, -1))


class Grid:
    """Tables to look cells up in.

    Attributes:
        neighbours: Shape `(C, 4)`: where each action leads. One that would leave the grid stays put.
        legal: Shape `(C, 4)`.
        distances: Shape `(C, C)`: Manhattan distances.
        offsets: Shape `(C, C)`: which of `num_offsets` displacements leads from the first cell to the second.
    """

    def __init__(self, size: int) -> None:
        self.size, self.num_cells, self.num_offsets = size, size**2, (2 * size - 1) ** 2
        cells = torch.arange(self.num_cells)
        self.places = torch.stack([cells // size, cells % size], dim=1)
        targets = self.places[:, None] + torch.tensor(_SHIFTS)
        self.legal = ((targets >= 0) & (targets < size)).all(dim=-1)
        self.neighbours = torch.where(self.legal, targets[..., 0] * size + targets[..., 1], cells[:, None])
        shifts = self.places[None] - self.places[:, None]
        self.distances = shifts.abs().sum(dim=-1)
        self.offsets = (shifts[..., 0] + size - 1) * (2 * size - 1) + shifts[..., 1] + size - 1

    def best_actions(self, cells: Tensor, goals: Tensor) -> Tensor:
        """Return which of the four actions shorten the way from each cell to its goal."""
        return self.distances[self.neighbours[cells], goals[..., None]] < self.distances[cells, goals][..., None]

    def pair_probabilities(self, distances: Sequence[int] | None) -> np.ndarray:
        """Return the chance of each start and goal, shape `(C, C)`.

        Args:
            distances: One is drawn, and then a pair that far apart. `None` draws the goal uniformly.
        """
        check_distances(distances, self.size)
        apart = self.distances.numpy()
        kinds = [apart > 0] if distances is None else [apart == distance for distance in distances]
        return np.mean([kind / kind.sum() for kind in kinds], axis=0)


@cache
def grid_of(size: int) -> Grid:
    return Grid(size)


def check_distances(
    distances: Sequence[int] | None, size: int, budget: int | None = None, name: str = "distances"
) -> None:
    if distances is not None and len(distances) == 0:
        raise InputError(f"{name}: the list is empty. Name some distances, or leave it unset for a uniform goal.")
    for distance in distances or ():
        if not 1 <= distance <= 2 * (size - 1):
            raise InputError(
                f"{name}: a {size}×{size} grid holds distances from 1 to {2 * (size - 1)}, but not {distance}. "
                "Leave it out, or change `grid_size`."
            )
        if budget is not None and distance > budget:
            raise InputError(
                f"{name}: a goal {distance} moves away is out of reach in {budget}. Leave it out, or raise `budget`."
            )
