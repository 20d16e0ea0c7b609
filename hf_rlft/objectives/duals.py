"""Lagrange multipliers that hold mean costs at their limits."""

import torch
from torch import Tensor


def violations(costs: Tensor, limits: Tensor) -> Tensor:
    """Return mean cost − limit, shape `(K,)`, for costs of shape `(B, K)`. NaN for a cost that applied to no row."""
    return costs.nanmean(dim=0) - limits


def relative_violations(costs: Tensor, limits: Tensor) -> Tensor:
    """Return `violations` free of the costs' units, between −1 and 1.

    The unit is the larger of the limit and the spread between rows. The spread gives a limit of 0 a scale, and keeps a
    rare cost, whose batch means are mostly noise, from being clipped more on one side than the other.
    """
    spread = (costs - costs.nanmean(dim=0)).square().nanmean(dim=0).sqrt()
    unit = torch.maximum(limits.abs(), spread).clamp(min=torch.finfo(costs.dtype).tiny)
    return (violations(costs, limits) / unit).clamp(-1, 1)


def update_multipliers(
    multipliers: Tensor, integrals: Tensor, errors: Tensor, learning_rates: Tensor, dampings: Tensor, caps: Tensor
) -> tuple[Tensor, Tensor]:
    """Take one step of a proportional-integral Lagrangian (Stooke et al., 2020, arXiv 2007.03964).

    I ← clip(I + learning rate · error) and λ ← clip(I + damping · error), both to [0, cap]. With no damping this is
    projected dual ascent, which swings without end under normalised advantages.

    Args:
        multipliers: λ. Every argument has shape `(K,)`.
        errors: Violations of the limits. NaN says nothing about a limit, so changes nothing.

    Returns:
        The new multipliers and integrals.
    """
    known = ~errors.isnan()
    integrals = torch.where(known, (integrals + learning_rates * errors).clamp(min=0).minimum(caps), integrals)
    multipliers = torch.where(known, (integrals + dampings * errors).clamp(min=0).minimum(caps), multipliers)
    return multipliers, integrals
