"""Lagrange multipliers that hold mean costs at their limits, and a policy's entropy above its target."""

import math

import torch
from torch import Tensor

# What is integrated is a mean over a few batches, so that clipping it does not bias a rare cost.
_SMOOTHING = 5
# A policy takes a while to reach a far limit. Unclipped, the integral would wind up meanwhile, and then overshoot.
_INTEGRAND_CLIP = 0.4


def relative_violations(means: Tensor, variances: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far each cost is over its limit, free of its units: now, and smoothed for integrating.

    The unit is the larger of the limit and the spread between rows, which gives a limit of 0 a scale.

    Args:
        means: Shape `(W, K)`: each cost's mean in the latest batches, oldest first. NaN where it applied to no row.
        variances: Shape `(W, K)`: its variance within each of those batches.
        limits: Shape `(K,)`.

    Returns:
        Two tensors of shape `(K,)`.
    """
    unit = torch.maximum(limits.abs(), variances.nanmean(dim=0).sqrt()).clamp(min=torch.finfo(means.dtype).tiny)
    latest, smoothed = (means[-1] - limits) / unit, (means[-_SMOOTHING:].nanmean(dim=0) - limits) / unit
    return latest.clamp(-1, 1), smoothed.clamp(-_INTEGRAND_CLIP, _INTEGRAND_CLIP)


def update_multipliers(
    multipliers: Tensor, integrals: Tensor, increments: Tensor, proportional: Tensor, caps: Tensor
) -> tuple[Tensor, Tensor]:
    """Take one step of a proportional-integral Lagrangian (Stooke et al., 2020, arXiv 2007.03964).

    I ← clip(I + increment) and λ ← clip(I + proportional), both to [0, cap]. With no proportional term this is
    projected dual ascent, which swings without end under normalised advantages.

    Args:
        multipliers: λ. Every argument has shape `(K,)`.
        increments: Learning rate × violation.
        proportional: Damping × violation. NaN says nothing about a limit, so changes nothing.

    Returns:
        The new multipliers and integrals.
    """
    known = ~proportional.isnan()
    integrals = torch.where(known, (integrals + increments).clamp(min=0).minimum(caps), integrals)
    multipliers = torch.where(known, (integrals + proportional).clamp(min=0).minimum(caps), multipliers)
    return multipliers, integrals


class Temperature:
    """The multiplier λ = exp(ℓ) of the constraint H ≥ `target_entropy`, learned by an Adam of its own.

    It rises while the entropy H is too low, and decays towards 0 otherwise (Zheng et al., 2022, arXiv 2202.05607).
    """

    def __init__(self, initial: float, target_entropy: float, learning_rate: float) -> None:
        self.target_entropy = target_entropy
        self.log_value = torch.tensor(math.log(initial), dtype=torch.float64, requires_grad=True)
        self._optimizer = torch.optim.Adam([self.log_value], lr=learning_rate)

    @property
    def value(self) -> float:
        return math.exp(self.log_value.item())

    def update(self, entropy: float) -> None:
        """Take one step down λ(H − target). An entropy that is not finite says nothing, so changes nothing."""
        if math.isfinite(entropy):
            self.log_value.grad = self.log_value.detach().exp() * (entropy - self.target_entropy)
            self._optimizer.step()

    def state_dict(self) -> dict[str, Tensor]:
        return {"log_value": self.log_value.detach(), **self._optimizer.state.get(self.log_value, {})}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        moments = {name: value.to("cpu", copy=True) for name, value in state.items()}
        self.log_value.detach().copy_(moments.pop("log_value"))
        self._optimizer.state[self.log_value] = moments
