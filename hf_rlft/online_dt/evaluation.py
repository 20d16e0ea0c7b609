"""The rows of the results: the logged episodes, and each stage's model on fresh ones."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from datasets import DatasetDict

from hf_rlft.data.storage import read_json
from hf_rlft.errors import InputError
from hf_rlft.online_dt.configs import EvaluationConfig
from hf_rlft.online_dt.modeling import OnlineDT
from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.online_dt.rewards.episodes import Episode, environment_of, episodes_of, seeds_of
from hf_rlft.runs.processes import map_batches, track
from hf_rlft.runs.results import Measure, Results, ResultsWithTables, summarize

# A point for each validation of a stage that acts, and its file in a model's folder.
Curve = list[dict[str, float]]
CURVE = "curve.json"
_ANY = (-math.inf, math.inf)


def load_curve(folder: Path) -> Curve:
    return read_json(folder / CURVE)["points"] if (folder / CURVE).exists() else []


def play_shared(model: OnlineDT, seeds: Sequence[int], batch_size: int, **options: Any) -> list[Episode]:
    """As `model.play`, with the batches shared out among the processes. Each gets all the episodes."""
    return map_batches(lambda batch, start: model.play(batch, **options), seeds, batch_size, model)


def measure_episodes(episodes: Sequence[Episode], environment: Environment) -> dict[str, Measure]:
    """Return the mean `return` and `length`, and `normalized_return` if there are reference scores."""
    returns = np.array([episode.total_reward for episode in episodes])
    measures = {"return": Measure.mean(returns, _ANY)}
    if environment.reference_scores:
        measures["normalized_return"] = Measure.mean(environment.normalize(returns), _ANY)
    return measures | {"length": Measure.mean(np.array([len(episode) for episode in episodes]))}


def evaluate_models(
    models: dict[str, Path], splits: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> Results:
    """Actions are the likeliest ones and the split fixes the resets, so `seed` has no part."""
    environment, seeds = environment_of(splits[split]), seeds_of(splits[split], config.episodes, "evaluation.episodes")
    measures = {"dataset": measure_episodes(episodes_of(splits["train"]), environment)} if "train" in splits else {}
    for name, folder in track(models.items(), "Playing"):
        model = OnlineDT.from_pretrained(folder).to(PartialState().device)
        if model.environment.spaces != environment.spaces:
            raise InputError(
                f"The data is of {environment.id}, whose spaces are not those of the model's {model.environment.id}. "
                "Name other data with `--data`."
            )
        # The data's arguments and time limit hold, so that a model can be tried on a variant of its environment.
        episodes = play_shared(model, seeds, config.batch_size, target_return=config.eval_rtg, environment=environment)
        measures[name] = measure_episodes(episodes, environment)
    if {"online", "further_offline"} <= measures.keys():
        beyond = measures["online"]["return"].minus(measures["further_offline"]["return"])
        measures["online"]["return_over_further_offline"] = beyond

    rows = {
        name: summarize(row, None if name in ("dataset", "offline") else measures.get("offline"))
        for name, row in measures.items()
    }
    tables = {"Environment": _environment_table(environment)}
    for name, whose in {"online": "", "from_scratch": ", from scratch"}.items():
        if name in models and (curve := load_curve(models[name])):
            tables[f"Validation return against environment steps{whose}"] = _curve_table(curve, environment)
    return ResultsWithTables(rows, tables)


def _environment_table(environment: Environment) -> list[list[str]]:
    arguments = ", ".join(f"{name}={value}" for name, value in environment.kwargs.items())
    scores = " and ".join(f"{score:g}" for score in environment.reference_scores or ())
    return [
        ["id", "arguments", "time limit", "versions", "returns that count as 0 and 100"],
        [environment.id, arguments, str(environment.max_episode_steps), environment.versions(), scores],
    ]


def _curve_table(curve: Curve, environment: Environment) -> list[list[str]]:
    table = [["environment steps", "updates", "return", "normalized", ""]]
    for point in curve:
        normalized = f"{environment.normalize(point['return']):.1f}" if environment.reference_scores else ""
        steps = (str(point["environment_steps"]), str(point["updates"]))
        table.append([*steps, f"{point['return']:.1f}", normalized, "kept" if point["kept"] else ""])
    return table
