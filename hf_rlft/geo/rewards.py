"""The rules of the search: rewards, a batch of episodes that move in step, and a Gymnasium environment.

A reward takes the distances to the goal before and after each move, and whether the move is a revisit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.errors import InputError, suggest
from hf_rlft.geo.data.atlas import ACTIONS, Atlas, Grid, check_distances, draw_tasks
from hf_rlft.runs.user_code import import_function

try:
    import gymnasium
except ModuleNotFoundError:
    # Only `GeoSearchEnv` needs it, and says so when one is made.
    gymnasium = None  # type: ignore[assignment]

MoveReward = Callable[[Tensor, Tensor, Tensor], Tensor]
# Takes the episodes, and returns an action for each of those that are `active`.
Policy = Callable[["Episodes"], Tensor]
Observation = dict[str, Any]
_ARRIVAL = 2.0


def dense_reward(before: Tensor, after: Tensor, revisited: Tensor) -> Tensor:
    """The paper's reward: +2 on the goal, +1 for a new cell that is nearer to it, and −1 for any other."""
    return torch.where(after == 0, _ARRIVAL, torch.where((after < before) & ~revisited, 1.0, -1.0))


def sparse_reward(before: Tensor, after: Tensor, revisited: Tensor) -> Tensor:
    """A reward of +2 on the goal, and 0 elsewhere."""
    return torch.where(after == 0, _ARRIVAL, 0.0)


REWARDS: dict[str, MoveReward] = {"dense": dense_reward, "sparse": sparse_reward}


def find_reward(given: str | MoveReward) -> MoveReward:
    """Return a reward, given that, its built-in name or its `module:function`, once it has scored some moves."""
    if isinstance(given, str) and ":" not in given and given not in REWARDS:
        raise InputError(f"`reward` is '{given}', neither built in nor `module:function`. {suggest(given, REWARDS)}")
    reward = (REWARDS.get(given) or import_function(given)) if isinstance(given, str) else given
    name = getattr(given, "__name__", given)
    advice = "It must take the tensors `before`, `after` and `revisited`, and return a finite tensor of their shape."
    try:
        scores = reward(torch.tensor([1, 2, 1]), torch.tensor([0, 1, 2]), torch.tensor([False, False, True]))
    except TypeError as error:
        raise InputError(f"The reward '{name}' cannot be called ({error}). {advice}") from None
    if not isinstance(scores, Tensor) or scores.shape != (3,) or not scores.isfinite().all():
        raise InputError(f"The reward '{name}' gave {scores!r} for three moves. {advice}")
    return reward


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


class GeoSearchEnv(gymnasium.Env if gymnasium else object):  # type: ignore[misc]
    """One episode at a time, under the rules that the trainers use.

    An observation has the features of the `goal` and of the current `patch`, the `cell`, and `moves_left`.
    The actions are up, right, down and left. `terminated` means arrived, and `truncated` means out of moves.
    `info["action_mask"]` marks the moves that stay on the grid. Any other stays put, and counts as a revisit.

    Args:
        images: One split from `load_data`.
        grid_size: By default, the data's.
        distances: Those to draw from. By default, the goal is uniform.
        reward: A function, `dense`, `sparse` or `module:function`.
    """

    def __init__(
        self,
        images: Dataset,
        grid_size: int | None = None,
        budget: int = 10,
        distances: Sequence[int] | None = None,
        reward: str | MoveReward = "dense",
    ) -> None:
        if gymnasium is None:
            raise ModuleNotFoundError("The geo environment needs Gymnasium. Run `pip install 'hf-rlft[geo]'`.")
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

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict[str, Any]]:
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
