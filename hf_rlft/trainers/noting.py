"""Metrics of a trainer's own, averaged over the steps and the processes between two logs."""

from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer


class NotingTrainer(Trainer):
    """Logs whatever is passed to `note`. The report looks for `reward`, `reward_std`, `entropy` and `costs/NAME/*`.

    Attributes:
        unlogged_metrics: The sum and count of each metric since the last log. A run keeps them in its checkpoints.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.unlogged_metrics: dict[str, list[float]] = {}
        super().__init__(*args, **kwargs)

    def note(self, **metrics: Tensor | float) -> None:
        """Count every number towards its metric's mean in the next log. All processes must note the same names."""
        for name, given in metrics.items():
            values = torch.as_tensor(given, dtype=torch.float64).detach()
            total, count = self.unlogged_metrics.get(name, (0.0, 0))
            self.unlogged_metrics[name] = [total + values.sum().item(), count + values.numel()]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            everyone, self.unlogged_metrics = gather_object([self.unlogged_metrics]), {}
            for name in sorted(everyone[0]):
                total, count = map(sum, zip(*(own.get(name, (0, 0)) for own in everyone), strict=True))
                logs[name] = total / count if count else float("nan")
        super().log(logs, *args, **kwargs)


def from_everyone(values: Tensor) -> Tensor:
    """Join every process's values, which may differ in number, on this one's device."""
    return torch.cat(gather_object([values.detach().cpu()])).to(values.device)
