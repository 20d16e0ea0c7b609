"""Means that are exact where the values agree.

In fp32, the mean of eight times 1000.1 is not 1000.1. Dividing what is left by its own spread makes a signal of it.
"""

import torch
from torch import Tensor


def exact_mean(values: Tensor, dim: int = 0) -> Tensor:
    """Return the mean along `dim`, which is kept. It skips NaN, and the mean of equal values is that value."""
    pivot = _pivot(values, dim)
    return pivot + (values - pivot).nanmean(dim, keepdim=True)


def center(values: Tensor, dim: int = 0) -> Tensor:
    """Subtract the mean along `dim`. NaN stays NaN, and equal values give exactly zero."""
    shifted = values - _pivot(values, dim)
    return shifted - shifted.nanmean(dim, keepdim=True)


def population_std(values: Tensor, dim: int = 0) -> Tensor:
    """Return the std along `dim`, which is kept. It skips NaN, and equal values give exactly zero."""
    return center(values, dim).square().nanmean(dim, keepdim=True).sqrt()


def rounding_error(values: Tensor) -> Tensor:
    """Return how far rounding alone can have moved each value."""
    return 2 * torch.finfo(values.dtype).eps * values.abs()


def _pivot(values: Tensor, dim: int) -> Tensor:
    if values.size(dim) == 0:
        return values.sum(dim, keepdim=True)
    return values.masked_fill(values.isnan(), -torch.inf).amax(dim, keepdim=True)
