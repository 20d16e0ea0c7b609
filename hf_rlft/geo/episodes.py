"""The rules of the search, for a batch of episodes that move in step."""

from collections.abc import Callable

import torch
from torch import Tensor

from hf_rlft.geo.grid import Grid
from hf_rlft.geo.rewards import MoveReward

# Takes the episodes, and returns an action for each of those that are `active`.
Policy = Callable[["Episodes"], Tensor]


class Episodes:
    """Searches from `starts` for `goals`, both of shape `(B,)`.

    Attributes:
        cells: Shape `(B, budget + 1)`. After an episode's end, its last cell repeats.
        actions: Shape `(B, budget)`.
        moves: Shape `(B,)`: how many each has made.
        active: The rows that go on. Each has made `step` moves.
    """

    def __init__(self, grid: Grid, budget: int, starts: Tensor, goals: Tensor) -> None:
        self.grid, self.budget, self.goals = grid, budget, goals
        self.cells = starts[:, None].repeat(1, budget + 1)
        self.actions = torch.zeros(len(starts), budget, dtype=torch.long)
        self.moves = torch.zeros_like(starts)
        self.active = torch.arange(len(starts))
        self.step = 0

    @property
    def current(self) -> Tensor:
        """The cell of each active episode."""
        return self.cells[self.active, self.step]

    @property
    def terminated(self) -> Tensor:
        """Which have arrived, be it with their last move."""
        return self.cells[:, -1] == self.goals

    @property
    def truncated(self) -> Tensor:
        """Which have run out of moves without arriving."""
        return (self.moves == self.budget) & ~self.terminated

    @property
    def mask(self) -> Tensor:
        """Shape `(B, budget)`: the moves that were made."""
        return torch.arange(self.budget) < self.moves[:, None]

    def move(self, actions: Tensor) -> None:
        rows, reached = self.active, self.grid.neighbours[self.current, actions]
        self.actions[rows, self.step] = actions
        self.step += 1
        self.cells[rows, self.step :] = reached[:, None]
        self.moves[rows] = self.step
        self.active = rows[(reached != self.goals[rows]) & (self.step < self.budget)]

    def play(self, policy: Policy) -> "Episodes":
        while len(self.active):
            self.move(policy(self))
        return self

    def rewards(self, reward: MoveReward) -> Tensor:
        """Return shape `(B, budget)`, with 0 outside the mask."""
        return move_rewards(reward, self.grid, self.cells, self.goals, self.mask)

    def paths(self) -> list[list[int]]:
        return [cells[: moves + 1] for cells, moves in zip(self.cells.tolist(), self.moves.tolist(), strict=True)]


def move_rewards(reward: MoveReward, grid: Grid, cells: Tensor, goals: Tensor, mask: Tensor) -> Tensor:
    """Return shape `(B, T)` for paths `(B, T + 1)`, with 0 outside the mask of the moves that were made."""
    distances = grid.distances[cells, goals[:, None]]
    revisited = (cells[:, :, None] == cells[:, None]).tril(-1).any(dim=-1)
    scores = reward(distances[:, :-1][mask], distances[:, 1:][mask], revisited[:, 1:][mask])
    return torch.zeros(mask.shape).masked_scatter(mask, scores.float())


def draw_actions(weights: Tensor, draws: Tensor) -> Tensor:
    """Turn draws from [0, 1) into actions, in proportion to `weights` `(B, 4)`. A weight of 0 is never picked."""
    ladder = weights.double().cumsum(dim=-1)
    return (ladder <= draws[:, None] * ladder[:, -1:]).sum(dim=-1)
