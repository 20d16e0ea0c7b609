"""What the stage configs of every system share: `key`, which declares one, and their base classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hf_rlft.errors import suggest
from hf_rlft.keys import check_keys
from hf_rlft.keys import key as key
from hf_rlft.runs.processes import device_defaults

LOWER, HIGHER = False, True
LOSS_TYPES = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]


class TrainingKeys:
    """The base of every system's training config. It stands before that of transformers or TRL among the bases.

    Attributes:
        validation_metrics: Which way is better, for each that can pick the best checkpoint. The first is the default.
    """

    validation_metrics: Mapping[str, bool]

    def __post_init__(self: Any) -> None:
        check_keys(self)
        if self.bf16 is None:
            # TRL would turn it on, which transformers refuses on a CPU.
            self.bf16 = device_defaults(self.use_cpu).get("bf16")
        # torch would warn that there is no accelerator to pin memory for.
        self.dataloader_pin_memory &= device_defaults(self.use_cpu).get("dataloader_pin_memory", True)
        if self.metric_for_best_model is not None:
            if (metric := self.metric_for_best_model.removeprefix("eval_")) not in self.validation_metrics:
                raise ValueError(f"`metric_for_best_model` is '{metric}'. {suggest(metric, self.validation_metrics)}")
            if self.greater_is_better is None:
                self.greater_is_better = self.validation_metrics[metric]
        super().__post_init__()  # type: ignore[misc]


@dataclass
class BestCheckpointKeys(TrainingKeys):
    """A stage that validates saves at each validation, and ends with its best checkpoint."""

    load_best_model_at_end: bool | None = key(
        None, "Whether the stage ends with its best checkpoint. By default it does, if `eval_strategy` is set."
    )
    save_strategy: str | None = key(None, "When to save a checkpoint. The default is at each validation.")
    save_steps: float | None = key(
        None, "Number of steps between checkpoints. The default is `eval_steps`, or 500 if there is no validation."
    )

    def __post_init__(self: Any) -> None:
        validates = self.eval_strategy != "no"
        keeps_best = validates and self.load_best_model_at_end is not False
        # Hidden from transformers' check, which would forbid saving more often than validating.
        self.load_best_model_at_end = False
        self.save_strategy = self.save_strategy or (self.eval_strategy if validates else "steps")
        interval = self.eval_steps or self.logging_steps
        self.save_steps = self.save_steps or (interval if validates else 500)
        if keeps_best:
            self.metric_for_best_model = self.metric_for_best_model or next(iter(self.validation_metrics))
            misses_some = self.eval_strategy == "steps" and interval % self.save_steps
            if self.save_strategy != self.eval_strategy or misses_some:
                raise ValueError(
                    "to keep the best checkpoint, `save_strategy` must be `eval_strategy`, and `save_steps` must "
                    "divide `eval_steps`. Change them, or set `load_best_model_at_end: false`."
                )
        super().__post_init__()
        self.load_best_model_at_end = keeps_best
