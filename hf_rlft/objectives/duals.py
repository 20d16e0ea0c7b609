"""Lagrange multipliers that hold mean costs at their limits."""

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
