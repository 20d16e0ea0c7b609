"""One optimiser, with a learning rate of their own for some parts of the model."""

from typing import Any

from torch import nn
from transformers import Trainer


class OwnRatesTrainer(Trainer):
    """Moves the parameters of each of `own_rates()` into groups with that rate. One schedule scales all the rates."""

    def own_rates(self) -> dict[nn.Module, float]:
        return {}

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        for module, rate in self.own_rates().items() if is_new else []:
            own = set(module.parameters())
            for group in list(optimizer.param_groups):
                if moved := [weight for weight in group["params"] if weight in own]:
                    group["params"] = [weight for weight in group["params"] if weight not in own]
                    optimizer.add_param_group({**group, "params": moved, "lr": rate})
            # DeepSpeed drops empty groups from the optimiser, but not from the schedule.
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        return optimizer
