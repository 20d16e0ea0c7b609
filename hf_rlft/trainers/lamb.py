"""The LAMB optimiser, which neither torch nor transformers has."""

from collections.abc import Callable
from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """Adam's update plus weight decay, rescaled for each tensor by ‖w‖ / ‖update‖ (You et al., arXiv 1904.00962)."""

    def __init__(
        self, params: Any, lr: float, betas: Any = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: torch.Tensor, group: dict[str, Any]) -> None:
        state, (first, second) = self.state[weight], group["betas"]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        step = state["step"].add_(1).item()
        mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**step)
        square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - second) / (1 - second**step)  # type: ignore[operator]
        update = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
        size, length = weight.norm(), update.norm()
        # A tensor that starts at zero, such as a bias, could otherwise never move.
        weight.sub_(update * torch.where((size > 0) & (length > 0), size / length, 1.0), alpha=group["lr"])
