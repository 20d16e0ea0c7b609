"""Cutting windows of consecutive steps from episodes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hf_rlft.online_dt.rewards.episodes import Episode


class Steps:
    """The steps of many episodes in flat tensors, so that a whole batch is one indexing of each."""

    COLUMNS = ("states", "actions", "returns_to_go", "timesteps")

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.columns = {
            name: torch.from_numpy(np.concatenate([getattr(episode, name) for episode in episodes]))
            for name in ("states", "actions", "returns_to_go")
        }
        lengths = torch.tensor([len(episode) for episode in episodes])
        self._ends = lengths.cumsum(dim=0).repeat_interleave(lengths)
        self.columns["timesteps"] = torch.arange(len(self)) - self._ends + lengths.repeat_interleave(lengths)

    def __len__(self) -> int:
        return len(self._ends)

    def draw_starts(self, count: int, generator: torch.Generator) -> Tensor:
        """A uniform step is an episode in proportion to its length, and then a uniform start in it."""
        return torch.randint(len(self), (count,), generator=generator)

    def mask(self, starts: Tensor, length: int) -> Tensor:
        """Shape `(B, length)`: true up to the end of the episode that each window starts in."""
        return starts[:, None] + torch.arange(length) < self._ends[starts, None]

    def windows(self, starts: Tensor, length: int) -> dict[str, Tensor]:
        """Padding repeats the last step. It is on the right, where causal attention cannot see it."""
        rows = torch.minimum(starts[:, None] + torch.arange(length), self._ends[starts, None] - 1)
        return {
            name: column.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            for name, column in self.columns.items()
        }
