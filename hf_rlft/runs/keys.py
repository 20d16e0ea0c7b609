"""What the stage configs of every system share: `key`, which declares one, and how the best checkpoint is kept."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hf_rlft.errors import suggest
from hf_rlft.trainers.configs import key as key

LOWER, HIGHER = False, True
LOSS_TYPES = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]


@dataclass
class BestCheckpointKeys:
    """Keys of transformers whose defaults `keeping_the_best` fills in."""

    load_best_model_at_end: bool | None = key(None, "Whether a stage that validates keeps its best checkpoint.")
    save_strategy: str | None = key(None, "When to save a checkpoint. By default, at each validation.")
    save_steps: float | None = key(None, "Number of steps between checkpoints. By default, `eval_steps`.")


def check_metric(config: Any, metrics: Mapping[str, bool]) -> None:
    """Refuse a `metric_for_best_model` that the stage does not log. `metrics` says which way is better for each."""
    if config.metric_for_best_model is not None:
        if (metric := config.metric_for_best_model.removeprefix("eval_")) not in metrics:
            raise ValueError(f"`metric_for_best_model` is '{metric}'. {suggest(metric, metrics)}")
        if config.greater_is_better is None:
            config.greater_is_better = metrics[metric]


@contextmanager
def keeping_the_best(config: Any, metrics: Mapping[str, bool]) -> Iterator[None]:
    """Around `__post_init__`: a stage that validates saves at each validation, and ends with its best checkpoint.

    Args:
        metrics: As for `check_metric`. The first is the default.
    """
    validates = config.eval_strategy != "no"
    keeps_best = validates and config.load_best_model_at_end is not False
    # Hidden from transformers' check, which would forbid saving more often than validating.
    config.load_best_model_at_end = False
    config.save_strategy = config.save_strategy or (config.eval_strategy if validates else "steps")
    interval = config.eval_steps or config.logging_steps
    config.save_steps = config.save_steps or (interval if validates else 500)
    if keeps_best:
        config.metric_for_best_model = config.metric_for_best_model or next(iter(metrics))
        misses_some = config.eval_strategy == "steps" and interval % config.save_steps
        if config.save_strategy != config.eval_strategy or misses_some:
            raise ValueError(
                "to keep the best checkpoint, `save_strategy` must be `eval_strategy`, and `save_steps` must divide "
                "`eval_steps`. Change them, or set `load_best_model_at_end: false`."
            )
    check_metric(config, metrics)
    yield
    config.load_best_model_at_end = keeps_best
