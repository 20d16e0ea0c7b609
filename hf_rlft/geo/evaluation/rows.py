"""The rows of the results: the baselines, each stage's agent, and the last agent with its images zeroed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset, DatasetDict

from hf_rlft.data.storage import write_output
from hf_rlft.geo.configs import EvaluationConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks
from hf_rlft.geo.data.config import EmbeddingConfig
from hf_rlft.geo.data.embedding import require_same_embedding, settings_of
from hf_rlft.geo.data.goals import GOAL_KINDS
from hf_rlft.geo.data.tasks import described_tasks, episode_draws, fixed_tasks
from hf_rlft.geo.episodes import Episodes, Policy
from hf_rlft.geo.evaluation.baselines import blind, random_walk
from hf_rlft.geo.evaluation.outcomes import EpisodeMeasure, Outcomes, play_agent
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.geo.modeling.saving import load_agent
from hf_rlft.runs.results import Results, summarize

logger = logging.getLogger(__name__)

_FEW_IMAGES = 5


@dataclass
class Protocol:
    """Fixed tasks, and the distances that they were drawn at. Its metrics' names begin with `prefix`."""

    prefix: str
    tasks: Tasks
    distances: list[int] | None


def evaluate(models: dict[str, Path], splits: DatasetDict, split: str, config: EvaluationConfig, seed: int) -> Results:
    agents = {name: load_agent(folder).to(PartialState().device) for name, folder in models.items()}
    last = list(agents.values())[-1]
    budget = last.config.budget
    config.check(last.config.grid_size, budget)
    atlas = atlas_for(last, splits[split])
    protocols = _protocols(atlas, splits[split], config, budget, seed)
    if len(atlas.names) < _FEW_IMAGES:
        logger.warning("The %s split has under %d images, so the intervals may be too narrow.", split, _FEW_IMAGES)

    def baseline(policy: Policy, tasks: Tasks) -> Outcomes:
        return Outcomes(atlas, tasks, Episodes(atlas.grid, budget, tasks.starts, tasks.goals).play(policy).paths())

    def player(agent: GeoAgent, zeroed: bool = False) -> Callable[[Protocol], Outcomes]:
        return lambda protocol: play_agent(agent, atlas, protocol.tasks, config.batch_size, zeroed)

    draws = episode_draws(seed + 1, torch.arange(max(len(protocol.tasks) for protocol in protocols)), budget)
    players: dict[str, Callable[[Protocol], Outcomes]] = {
        "random": lambda protocol: baseline(random_walk(draws), protocol.tasks),
        "blind": lambda protocol: baseline(blind(protocol.distances), protocol.tasks),
        **{name: player(agent) for name, agent in agents.items()},
        "images_zeroed": player(last, zeroed=True),
    }
    measures: dict[str, dict[str, EpisodeMeasure]] = {name: {} for name in players}
    trajectories, rewards = [], config.user_scorers(models)
    for name, play in players.items():
        for protocol in protocols:
            outcomes = play(protocol)
            own = outcomes.measures(config.by_distance, rewards)
            measures[name] |= {protocol.prefix + metric: measure for metric, measure in own.items()}
            if config.trajectories:
                trajectories.append(outcomes.trajectories(policy=name, protocol=protocol.prefix[:-1] or "main"))
    if config.trajectories and PartialState().is_main_process:
        write_output(Path(config.trajectories).expanduser(), "".join(trajectories).encode())
    return {name: _row(own, measures.get("gasp", {}) if name == "ppo" else {}) for name, own in measures.items()}


def atlas_for(agent: GeoAgent, images: Dataset) -> Atlas:
    trained_on = EmbeddingConfig(**agent.config.embedding)
    require_same_embedding(settings_of(images)[0], trained_on, "The data", "the model's")
    return Atlas.from_dataset(images, agent.config.grid_size)


def _protocols(atlas: Atlas, images: Dataset, config: EvaluationConfig, budget: int, seed: int) -> list[Protocol]:
    protocols = [Protocol("", fixed_tasks(atlas, config.distances, config.episodes, seed), config.distances)]
    if far := config.paper_distances_on(atlas.grid.size, budget):
        protocols.append(Protocol("paper_", fixed_tasks(atlas, far, config.episodes, seed), far))
    for kind in GOAL_KINDS:
        if (tasks := described_tasks(atlas, images, kind, config.episodes, seed)) is not None:
            protocols.append(Protocol(f"{kind}_", tasks, None))
    return protocols


def _row(measures: dict[str, EpisodeMeasure], start: dict[str, Any]) -> dict[str, dict[str, Any]]:
    row: dict[str, dict[str, Any]] = {}
    # Totals before the breakdowns.
    for name in sorted(measures, key=lambda name: "_distance_" in name):
        row |= summarize({name: measures[name]}, start if name in start else None)
        for cell in (row[name], row[name].get("gain", {})):
            cell["n"] = measures[name].episodes
    return row
