"""The replay buffer of the online stage."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch

from hf_rlft.online_dt.episodes import Episode

_ARRAYS = ("states", "actions", "rewards")


class ReplayBuffer:
    """Whole episodes, first in, first out. It starts with the best logged ones, of which the worst leaves first."""

    def __init__(self, logged: Iterable[Episode], capacity: int) -> None:
        self.episodes = deque(sorted(logged, key=lambda episode: episode.total_reward), maxlen=capacity)

    def add(self, episodes: Iterable[Episode]) -> None:
        self.episodes.extend(episodes)

    def records(self) -> list[dict[str, Any]]:
        return [
            vars(episode) | {name: torch.tensor(getattr(episode, name)) for name in _ARRAYS}
            for episode in self.episodes
        ]

    def restore(self, records: list[dict[str, Any]]) -> None:
        self.episodes.clear()
        self.add(Episode(**record | {name: record[name].numpy() for name in _ARRAYS}) for record in records)
