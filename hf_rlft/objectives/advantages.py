"""Advantages from scores."""

from collections.abc import Sequence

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


def component_advantages(rewards: Tensor, weights: Tensor, normalizations: Sequence[str], group_size: int) -> Tensor:
    """Return Σ weight · (reward − its group's mean) / spread, as MoRL does (arXiv 2602.14534).

    Args:
        rewards: Shape `(B, K)`. NaN where a reward does not apply, which neither helps nor hurts its row.
        weights: Shape `(K,)`.
        normalizations: For each reward, its spread: the population std in the `group` or the `batch`, or `none`.
    """
    # In double precision, or a group that agrees would have its rounding divided by a spread of nothing.
    groups = rewards.double().view(-1, group_size, rewards.size(1))
    deviations = groups - groups.nanmean(dim=1, keepdim=True)
    spreads: dict[str, Tensor | float] = {
        "group": deviations.square().nanmean(dim=1, keepdim=True).sqrt() + 1e-6,
        "batch": (rewards - rewards.nanmean(dim=0)).square().nanmean(dim=0).sqrt() + 1e-6,
        "none": 1.0,
    }
    scaled = [(deviations / spreads[kind])[..., index] for index, kind in enumerate(normalizations)]
    return (torch.stack(scaled, dim=-1).nan_to_num(0.0) @ weights.to(groups)).flatten().to(rewards.dtype)


def self_critical_advantages(rewards: Tensor, greedy_rewards: Tensor, costs: Tensor, multipliers: Tensor) -> Tensor:
    """Return r(y) − Σ λ · c(y) − r(ŷ), with ŷ the greedy output (Chan et al., 2021, arXiv 2108.03405).

    Args:
        rewards: Shape `(B,)`, as is `greedy_rewards`. A row where either is NaN gets only its costs.
        costs: Shape `(B, K)`. NaN where a cost does not apply.
        multipliers: Shape `(K,)`.
    """
    return (rewards - greedy_rewards).nan_to_num(0.0) - costs.nan_to_num(0.0) @ multipliers


def constrained_advantages(reward_advantages: Tensor, cost_advantages: Tensor, multipliers: Tensor) -> Tensor:
    """Return (A_reward − Σ λ · A_cost) / (1 + Σ λ), as in Stooke et al., 2020 (arXiv 2007.03964).

    The divisor keeps the step size, and the balance with a KL term, the same as the multipliers grow.

    Args:
        reward_advantages: Shape `(B,)`, or `(B, T)`.
        cost_advantages: Shape `(B, K)`, or `(B, 1, K)`.
        multipliers: Shape `(K,)`.
    """
    return (reward_advantages - cost_advantages @ multipliers) / (1 + multipliers.sum())
