"""The search as a Gymnasium environment, for agents of your own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import Atlas
from hf_rlft.geo.data.tasks import draw_tasks
from hf_rlft.geo.episodes import Episodes
from hf_rlft.geo.grid import ACTIONS, check_distances
from hf_rlft.geo.rewards import find_reward

try:
    import gymnasium
except ModuleNotFoundError:
    raise ModuleNotFoundError("The geo environment needs Gymnasium. Run `pip install 'hf-rlft[geo]'`.") from None

Observation = dict[str, Any]


class GeoSearchEnv(gymnasium.Env):
    """One episode at a time, under the rules that the trainers use.

    An observation has the features of the `goal` and of the current `patch`, the `cell`, and `moves_left`.
    `info["action_mask"]` marks the moves that stay on the grid. Any other stays put, and counts as a revisit.

    Args:
        images: One split of prepared data.
        grid_size: By default, the data's.
        distances: Those to draw from. By default, the goal is uniform.
    """

    def __init__(
        self,
        images: Dataset,
        grid_size: int | None = None,
        budget: int = 10,
        distances: Sequence[int] | None = None,
        reward: str = "dense",
    ) -> None:
        self.atlas = Atlas.from_dataset(images, grid_size)
        if budget < 1:
            raise InputError(f"budget: must be at least 1, but is {budget}.")
        check_distances(distances, self.atlas.grid.size, budget)
        self.budget, self.distances, self.reward = budget, distances, find_reward(reward)
        limit = float(np.finfo(np.float16).max)
        features = gymnasium.spaces.Box(-limit, limit, (self.atlas.features.size(1),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(ACTIONS))
        self.observation_space = gymnasium.spaces.Dict(
            goal=features,
            patch=features,
            cell=gymnasium.spaces.Discrete(self.atlas.grid.num_cells),
            moves_left=gymnasium.spaces.Discrete(budget + 1),
        )
        self._episode: Episodes | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """`options` may fix both the `start` and the `goal`, as cells."""
        super().reset(seed=seed)
        grid = self.atlas.grid
        self._task = draw_tasks(self.atlas, self.distances, torch.from_numpy(self.np_random.random((1, 2))))
        if options:
            if set(options) != {"start", "goal"} or len(set(options.values()) & set(range(grid.num_cells))) != 2:
                raise InputError(f"options: found {options}. Give a `start` and another `goal` below {grid.num_cells}.")
            self._task.starts[0], self._task.goals[0] = int(options["start"]), int(options["goal"])
        self._episode = Episodes(grid, self.budget, self._task.starts, self._task.goals)
        return self._observe(self._episode)

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if (episode := self._episode) is None or len(episode.active) == 0:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call `reset` first.")
        if not self.action_space.contains(action):
            raise InputError(f"The action {action!r} is not 0, 1, 2 or 3, for {', '.join(ACTIONS)}.")
        episode.move(torch.tensor([int(action)]))
        observation, info = self._observe(episode)
        reward = episode.rewards(self.reward)[0, episode.step - 1].item()
        return observation, reward, bool(episode.terminated), bool(episode.truncated), info

    def _observe(self, episode: Episodes) -> tuple[Observation, dict[str, Any]]:
        cell = episode.cells[:, -1:]
        observation = {
            "goal": self.atlas.goal_features(self._task)[0].numpy(),
            "patch": self.atlas.look(self._task.areas, cell)[0, 0].numpy(),
            "cell": np.int64(cell.item()),
            "moves_left": np.int64(self.budget - episode.step),
        }
        return observation, {"action_mask": self.atlas.grid.legal[int(cell)].numpy().astype(np.int8)}
