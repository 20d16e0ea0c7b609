"""Playing policies on fixed tasks, and the results: the baselines, each stage's agent, and one with zeroed images."""

import json
import logging
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from datasets import DatasetDict
from torch.nn.utils.rnn import pad_sequence

from hf_rlft.data.storage import write_output
from hf_rlft.errors import InputError
from hf_rlft.geo.configs import EvaluationConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks, described_tasks, episode_draws, fixed_tasks
from hf_rlft.geo.data.goals import SHIFTED
from hf_rlft.geo.data.layout import GOAL_KINDS
from hf_rlft.geo.evaluation.baselines import blind, random_walk
from hf_rlft.geo.modeling import AgentPolicy, GeoAgent
from hf_rlft.geo.rewards import Episodes, MoveReward, move_rewards
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure, Results, summarize
from hf_rlft.runs.user_scores import Scorers, score_rows

logger = logging.getLogger(__name__)

_FEW_IMAGES = 5


@dataclass
class EpisodeMeasure(Measure):
    """Its `n` units are images or pairs, since episodes on one are alike. `episodes` is how many it counts."""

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
        images = np.unique(self.atlas.grounds[self.atlas.images[self.tasks.areas]].numpy(), return_inverse=True)[1]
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
        return score_rows({name: partial(summed, reward) for name, reward in rewards.items()}, episodes, as_trl=False)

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


def evaluate_models(
    models: dict[str, Path], splits: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> Results:
    """Measure the baselines, and each of the saved `models` by its row's name, on one split.

    `blind` is the best fixed sweep for each protocol, found by listing the sets of cells that a path can visit. On a
    grid too large for that it is the best one found, and a warning bounds the shortfall.
    """
    agents = {name: GeoAgent.from_pretrained(folder).to(PartialState().device) for name, folder in models.items()}
    last = list(agents.values())[-1]
    budget = last.config.budget
    config.check(last.config.grid_size, budget)
    atlas = last.atlas_of(splits[split])
    if len(atlas.grounds.unique()) < _FEW_IMAGES:
        logger.warning("The %s split has under %d images, so the intervals may be too narrow.", split, _FEW_IMAGES)

    # By what their metrics' names begin with: fixed tasks, and the distances that they were drawn at.
    protocols = {"": (fixed_tasks(atlas, config.distances, config.episodes, seed), config.distances)}
    if _can_alter_goals(atlas):
        tasks, _ = protocols[""]
        protocols["shifted_"] = atlas.altered(tasks, SHIFTED, seed, torch.arange(len(tasks))), config.distances
    if far := config.paper_distances_on(atlas.grid.size, budget):
        protocols["paper_"] = fixed_tasks(atlas, far, config.episodes, seed), far
    for kind in GOAL_KINDS:
        if described := described_tasks(atlas, splits[split], kind, config.episodes, seed):
            protocols[f"{kind}_"] = described, None

    def play(name: str, tasks: Tasks, distances: list[int] | None) -> Outcomes:
        if name not in ("random", "blind"):
            return play_agent(agents.get(name, last), atlas, tasks, config.batch_size, zeroed=name == "images_zeroed")
        draws = episode_draws(seed + 1, torch.arange(len(tasks)), budget)
        policy = random_walk(draws) if name == "random" else blind(distances)
        return Outcomes(atlas, tasks, Episodes(atlas.grid, budget, tasks.starts, tasks.goals).play(policy).paths())

    rows: dict[str, dict[str, EpisodeMeasure]] = {name: {} for name in ("random", "blind", *agents, "images_zeroed")}
    trajectories, rewards = [], config.user_scorers(models)
    for name, row in rows.items():
        for prefix, protocol in protocols.items():
            outcomes = play(name, *protocol)
            row |= {prefix + metric: value for metric, value in outcomes.measures(config.by_distance, rewards).items()}
            if config.trajectories:
                trajectories.append(outcomes.trajectories(policy=name, protocol=prefix[:-1] or "main"))
    if config.trajectories and PartialState().is_main_process:
        write_output(Path(config.trajectories).expanduser(), "".join(trajectories).encode())
    return {name: _summarize_row(row, rows.get("gasp", {}) if name == "ppo" else {}) for name, row in rows.items()}


def _can_alter_goals(atlas: Atlas) -> bool:
    try:
        return callable(atlas.require_pictures().embed)
    except InputError as error:
        logger.warning("There are no `shifted_` metrics. %s", error)
        return False


def _summarize_row(measures: dict[str, EpisodeMeasure], start: dict[str, Any]) -> dict[str, dict[str, Any]]:
    row: dict[str, dict[str, Any]] = {}
    # Totals before the breakdowns.
    for name in sorted(measures, key=lambda name: "_distance_" in name):
        row |= summarize({name: measures[name]}, start if name in start else None)
        for cell in (row[name], row[name].get("gain", {})):
            cell["n"] = measures[name].episodes
    return row
