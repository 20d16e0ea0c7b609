"""Playing a policy on fixed tasks, and measuring how it went."""

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from hf_rlft.geo.acting import AgentPolicy
from hf_rlft.geo.data.atlas import Atlas, Tasks
from hf_rlft.geo.episodes import move_rewards
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.geo.rewards import MoveReward
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure
from hf_rlft.runs.user_scores import Scorers, score_rows


@dataclass
class EpisodeMeasure(Measure):
    """Its `n` units are images, since episodes on one image are alike. `episodes` is how many it counts."""

    episodes: int = 0


@dataclass
class Outcomes:
    """The cells that a policy went through on each task."""

    atlas: Atlas
    tasks: Tasks
    paths: list[list[int]]

    def measures(self, by_distance: bool = False, rewards: Scorers | None = None) -> dict[str, EpisodeMeasure]:
        """`steps` and `deviation` are means over the successes, so are left out where there is none.

        Args:
            rewards: By their metrics' names. Each is summed over an episode's moves.
        """
        distances = self.atlas.grid.distances[self.tasks.starts, self.tasks.goals].numpy()
        arrived = np.array([path[-1] for path in self.paths]) == self.tasks.goals.numpy()
        steps = np.array([len(path) - 1 for path in self.paths])
        images = np.unique(self.atlas.images[self.tasks.areas].numpy(), return_inverse=True)[1]
        units = images if images.any() else np.arange(len(images))
        groups = {"": np.ones_like(arrived)}
        if by_distance:
            groups |= {f"_distance_{distance}": distances == distance for distance in np.unique(distances)}
        metrics = {
            "success_ratio": (arrived, True, RATE),
            "steps": (steps, arrived, (0.0, math.inf)),
            "deviation": (steps - distances, arrived, (0.0, math.inf)),
            **{name: (returns, True, (-math.inf, math.inf)) for name, returns in self._returns(rewards or {}).items()},
        }
        return {
            name + suffix: _mean(values, counted & group, units, bounds)
            for suffix, group in groups.items()
            for name, (values, counted, bounds) in metrics.items()
            if (counted & group).any()
        }

    def _returns(self, rewards: Scorers) -> dict[str, np.ndarray]:
        if not rewards:
            return {}
        cells = pad_sequence(list(map(torch.tensor, self.paths)), batch_first=True, padding_value=-1)

        def summed(reward: MoveReward, **columns: Any) -> list[float]:
            scores = move_rewards(reward, self.atlas.grid, cells.clamp(min=0), self.tasks.goals, cells[:, 1:] >= 0)
            return scores.sum(dim=1).nan_to_num(math.inf, math.inf, -math.inf).tolist()

        episodes = {"prompts": self.tasks.goals.tolist(), "completions": self.paths}
        return score_rows({name: partial(summed, own) for name, own in rewards.items()}, episodes, as_trl=False)

    def record(self, index: int) -> dict[str, Any]:
        area, path, goal = self.tasks.areas[index], self.paths[index], int(self.tasks.goals[index])
        row, column = self.atlas.corners[area].tolist()
        return {
            "image": self.atlas.names[self.atlas.images[area]],
            "row": row,
            "column": column,
            "start": path[0],
            "goal": goal,
            "distance": int(self.atlas.grid.distances[path[0], goal]),
            "path": path,
            "terminated": path[-1] == goal,
            "truncated": path[-1] != goal,
        }

    def trajectories(self, most: int | None = None, **labels: str) -> str:
        """Return a line of JSON for each episode, or for `most` of them, evenly spread."""
        count = min(len(self.paths), len(self.paths) if most is None else most)
        indices = (number * len(self.paths) // count for number in range(count))
        return "".join(json.dumps({**labels, **self.record(index)}) + "\n" for index in indices)


def play_agent(agent: GeoAgent, atlas: Atlas, tasks: Tasks, batch_size: int, zeroed: bool = False) -> Outcomes:
    """Take the likeliest action at each move."""

    def play(rows: range, first: int) -> list[list[int]]:
        return AgentPolicy(agent, atlas, tasks[first : rows.stop], zeroed=zeroed).play().paths()

    return Outcomes(atlas, tasks, map_batches(play, range(len(tasks)), batch_size, agent))


def _mean(values: np.ndarray, counted: np.ndarray, units: np.ndarray, bounds: tuple[float, float]) -> EpisodeMeasure:
    ratio = Measure.ratio(np.bincount(units, values * counted), np.bincount(units, counted))
    return EpisodeMeasure(ratio.statistic, ratio.n, bounds, episodes=int(counted.sum()))
