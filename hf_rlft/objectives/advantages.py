"""Advantages from scores."""

import torch
from torch import Tensor


def group_z_scores(scores: Tensor, group_size: int) -> Tensor:
    """Standardise each column within each group of consecutive rows.

    Args:
        scores: Shape `(B, K)`. NaN where a score does not apply.
        group_size: `G`, which divides `B`.

    Returns:
        Shape `(B, K)`, the same in any unit of the scores. Zero where a score does not apply or its group agrees.
    """
    groups = scores.double().view(-1, group_size, scores.size(1))
    deviations = (groups - groups.nanmean(dim=1, keepdim=True)).nan_to_num(0.0)
    degrees_of_freedom = (groups.isfinite().sum(dim=1, keepdim=True) - 1).clamp(min=1)
    std = (deviations.square().sum(dim=1, keepdim=True) / degrees_of_freedom).sqrt()
    # A relative floor: an absolute one would mute a cost in small units, and none would amplify rounding.
    varies = std > 1e-6 * groups.nan_to_num(0.0).abs().amax(dim=1, keepdim=True)
    return torch.where(varies, deviations / std, 0.0).view_as(scores).to(scores.dtype)


def constrained_advantages(reward_advantages: Tensor, cost_advantages: Tensor, multipliers: Tensor) -> Tensor:
    """Return (A_reward − Σ λ · A_cost) / (1 + Σ λ), as in Stooke et al., 2020 (arXiv 2007.03964).

    The divisor keeps the step size, and the balance with a KL term, the same as the multipliers grow.

    Args:
        reward_advantages: Shape `(B,)`.
        cost_advantages: Shape `(B, K)`.
        multipliers: Shape `(K,)`.
    """
    return (reward_advantages - cost_advantages @ multipliers) / (1 + multipliers.sum())
