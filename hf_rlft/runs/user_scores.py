"""Measuring a user's own rewards and costs on a held-out split, as `reward_NAME` and `cost_NAME`."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from accelerate import PartialState
from transformers import TrainerState

from hf_rlft.errors import InputError
from hf_rlft.rewards.guards import Guards
from hf_rlft.rewards.reward import awaited
from hf_rlft.runs.keys import key
from hf_rlft.runs.results import Measure
from hf_rlft.runs.scorers import Options, build_scorer
from hf_rlft.runs.user_code import import_function, is_trusted

logger = logging.getLogger(__name__)

Scorers = dict[str, Callable[..., Any]]
Stages = Mapping[str, Mapping[str, Any]]
# Each key of the evaluation, and what its metrics' names begin with.
PREFIXES = {"reward_funcs": "reward", "costs": "cost"}


@dataclass
class UserScoreKeys:
    """The keys of an evaluation that name a user's functions.

    Attributes:
        stages: The settings of the recipe's stages, which say how each function is called.
        trusts_stages: Whether the stages' own functions are measured too. A saved recipe may come from anyone, so only
            a run, which the user has asked to train with them, sets this.
    """

    reward_funcs: list[str] = key(
        [], "Your own rewards to measure, each as `module:function`. A run also measures those that its stages name."
    )
    costs: list[str] = key(
        [], "Your own costs to measure, each as `module:function`. A run also measures those that its stages name."
    )
    stages: Stages = field(default_factory=dict, init=False)
    trusts_stages: bool = field(default=False, init=False)

    def check_user_scorers(self) -> None:
        for name in (*self.reward_funcs, *self.costs):
            if ":" not in name:
                raise InputError(f"evaluation: '{name}' is not a function of your own. Write it as `module:function`.")
            import_function(name)

    def user_scorers(self, rows: Collection[str]) -> Scorers:
        """Return each function by its metric's name. `rows` are the stages that are being measured."""
        of_stages = {named: columns for row in rows for named, columns in _named_in(self.stages.get(row, {}))}
        named = [(kind, name) for kind in PREFIXES for name in getattr(self, kind)]
        for kind, name in of_stages:
            if self.trusts_stages or is_trusted(name):
                named.append((kind, name))
            elif (kind, name) not in named:
                logger.warning("'%s' is not imported on a saved recipe's word. To measure it, add --%s.", name, kind)
        metrics = {(kind, name): f"{PREFIXES[kind]}_{name.rpartition(':')[2]}" for kind, name in named}
        uses = Counter(metrics.values())
        return {
            metric if uses[metric] == 1 else f"{PREFIXES[kind]}_{name}": build_scorer(
                name, Options(columns=of_stages.get((kind, name))), {}, PartialState().device
            )
            for (kind, name), metric in metrics.items()
        }


def _named_in(settings: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], list[str] | None]]:
    """Yield each of a stage's `module:function`s with its kind, and the `columns` that it is restricted to."""
    rewards = settings.get("reward_funcs", [settings.get("reward", "")])
    options = {"reward_funcs": {name: settings.get("reward_options", {}).get(name) for name in rewards}}
    for kind, by_name in (options | {"costs": settings.get("costs", {})}).items():
        for name, given in by_name.items():
            if ":" in name:
                yield (kind, name), given.get("columns") if isinstance(given, dict) else None


def score_rows(scorers: Scorers, columns: Mapping[str, Any], as_trl: bool = True) -> dict[str, np.ndarray]:
    """Return each function's scores, with NaN where one does not apply.

    A function that fails is reported and left out, so that it does not cost a finished run its other results.

    Args:
        as_trl: Whether to add the keywords that TRL adds, as they would be at the end of training.
    """
    of_trl = {
        "trainer_state": TrainerState(epoch=1, global_step=1, max_steps=1, num_train_epochs=1),
        "log_extra": lambda *args: None,
        "log_metric": lambda *args: None,
    }
    scores = {}
    for metric, scorer in scorers.items():
        try:
            values = np.array(
                awaited(Guards().guard(metric, scorer)(**columns, **(of_trl if as_trl else {}))), dtype=float
            )
            if np.isinf(values).any():
                raise InputError("It returned infinity. Return a finite number, or None.")
            scores[metric] = values
        except Exception as error:
            logger.warning("%s is left out of the results. %s", metric, error)
    return scores


def mean_scores(scores: Mapping[str, np.ndarray], examples: Sequence[int] | np.ndarray) -> dict[str, Measure]:
    """Return each score's mean over the rows that it applies to. `examples` says which example each row is of.

    All examples are resampled, whether or not a score applies to them, so that two models' intervals stay paired.
    """
    return {
        metric: Measure.ratio(
            np.bincount(examples, np.nan_to_num(values)),
            np.bincount(examples, ~np.isnan(values)),
            (-math.inf, math.inf),
        )
        for metric, values in scores.items()
        if not np.isnan(values).all()
    }
