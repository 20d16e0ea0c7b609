"""Validation that measures what a model does, beside its loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from transformers import Trainer

from hf_rlft.trainers.sharding import has_sharded_weights, whole_weights


class MeasuringTrainer(Trainer):
    """Adds the `value` of each of `measure()` to an evaluation's metrics, where it can pick the best checkpoint."""

    validates_loss = True

    def __init__(self, *args: Any, measure: Callable[[], Mapping[str, Any]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.measure = measure

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return super().prediction_step(*args, **kwargs) if self.validates_loss else (None, None, None)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        with whole_weights(self) if has_sharded_weights(self) else nullcontext():
            measures = self.measure()
        output.metrics.update({f"{metric_key_prefix}_{name}": measure.value for name, measure in measures.items()})
        return output
