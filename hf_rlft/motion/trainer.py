"""Trainers whose validation also measures motions."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from transformers import Trainer

from hf_rlft.runs.results import Measure
from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.sft import WeightedSFTTrainer
from hf_rlft.trainers.sharding import has_sharded_weights, whole_weights


class MeasuringTrainer(Trainer):
    """Adds the values of `measure()` to each evaluation's metrics, where they can pick the best checkpoint."""

    def __init__(self, *args: Any, measure: Callable[[], dict[str, Measure]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.measure = measure

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        with whole_weights(self) if has_sharded_weights(self) else nullcontext():
            measures = self.measure()
        output.metrics.update({f"{metric_key_prefix}_{name}": measure.value for name, measure in measures.items()})
        return output


class MotionSFTTrainer(MeasuringTrainer, WeightedSFTTrainer):
    pass


class MotionGRPOTrainer(MeasuringTrainer, GRPOTrainer):
    pass
