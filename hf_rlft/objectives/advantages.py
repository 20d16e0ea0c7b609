"""Advantages, and the weights of supervised samples, from scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_rlft.objectives.centering import center, population_std, rounding_error

# What TRL adds to a std before it divides by it.
_TRL_EPSILON = 1e-4


def group_advantages(
    rewards: Tensor, weights: Tensor, group_size: int, scale: str, normalize_first: bool
) -> tuple[Tensor, Tensor]:
    """Return TRL's advantages, but exactly zero in a group whose rewards agree.

    Args:
        rewards: Shape `(B, K)`. NaN where a reward does not apply. A row with none is left out, and gets zero.
        weights: Shape `(K,)`.
        scale: TRL's `scale_rewards`: the sum is divided by its std in the `group` or the `batch`, or `none`.
        normalize_first: TRL's `normalize_then_sum`: each reward is z-scored in its group, and the sum in the batch.

    Returns:
        The advantages, and the std that TRL takes for each row, even if `scale` is `none`. Both have shape `(B,)`.
    """
    groups = rewards.view(-1, group_size, rewards.size(1))
    unscored = groups.isnan().all(dim=2, keepdim=True)
    # In TRL's plain sum, a reward that does not apply counts as 0.
    groups = groups if normalize_first else groups.nan_to_num(0.0).masked_fill(unscored, torch.nan)
    # Before the sum, where a large constant reward would round the others away.
    deviations = center(groups, dim=1)
    weights = weights.to(groups) / (_sample_std(deviations, dim=1) + _TRL_EPSILON if normalize_first else 1)
    totals = (deviations * weights).nansum(dim=2, keepdim=True)
    # 0.1 + 0.8 and 0.7 + 0.2 agree too.
    errors = (rounding_error(groups * weights) * (deviations != 0)).nansum(dim=2, keepdim=True)
    agrees = totals.abs().amax(dim=1, keepdim=True) <= errors.amax(dim=1, keepdim=True)
    totals = totals.masked_fill(agrees, 0.0).masked_fill(unscored, torch.nan)

    if normalize_first:
        std = _sample_std(totals.flatten(), dim=0)
    elif scale == "batch":
        std = _sample_std((groups * weights).sum(dim=2).flatten(), dim=0)
    else:
        std = _sample_std(totals, dim=1)
    advantages = totals / (std + _TRL_EPSILON) if normalize_first or scale != "none" else totals
    return advantages.nan_to_num(0.0).flatten(), std.expand_as(totals).flatten()


def _sample_std(values: Tensor, dim: int) -> Tensor:
    degrees_of_freedom = ((~values.isnan()).sum(dim, keepdim=True) - 1).clamp(min=1)
    return (center(values, dim).square().nansum(dim, keepdim=True) / degrees_of_freedom).sqrt()


def group_z_scores(scores: Tensor, group_size: int) -> Tensor:
    """Standardise each column within each group of consecutive rows.

    Args:
        scores: Shape `(B, K)`. NaN where a score does not apply.
        group_size: `G`, which divides `B`.

    Returns:
        Shape `(B, K)`, the same in any unit of the scores. Zero where a score does not apply or its group agrees.
    """
    groups = scores.view(-1, group_size, scores.size(1))
    # In units of the group's largest score, whose square can neither overflow nor vanish.
    deviations = center(groups, dim=1) / groups.nan_to_num(0.0).abs().amax(dim=1, keepdim=True)
    std = _sample_std(deviations, dim=1)
    # A relative floor: an absolute one would mute a cost in small units, and none would amplify rounding.
    return torch.where(std > 1e-6, deviations / std, 0.0).nan_to_num(0.0).view_as(scores)


def component_advantages(rewards: Tensor, weights: Tensor, normalizations: Sequence[str], group_size: int) -> Tensor:
    """Return Σ weight · (reward − its group's mean) / spread, as MoRL does (arXiv 2602.14534).

    Args:
        rewards: Shape `(B, K)`. NaN where a reward does not apply, which neither helps nor hurts its row.
        weights: Shape `(K,)`.
        normalizations: For each reward, its spread: the population std in the `group` or the `batch`, or `none`.
    """
    groups = rewards.view(-1, group_size, rewards.size(1))
    deviations = center(groups, dim=1)
    spreads: dict[str, Tensor | float] = {
        "group": population_std(groups, dim=1) + 1e-6,
        "batch": population_std(rewards) + 1e-6,
        "none": 1.0,
    }
    scaled = [(deviations / spreads[kind])[..., index] for index, kind in enumerate(normalizations)]
    return (torch.stack(scaled, dim=-1).nan_to_num(0.0) @ weights.to(groups)).flatten()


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


def sample_weights(scores: Tensor, clip: float, normalize: bool, floor: float) -> Tensor:
    """Turn a batch's scores into loss weights, as MoRL does (arXiv 2602.14534).

    Args:
        scores: Shape `(B,)`. NaN where a sample has none, which counts as 1.
        clip: Scores are clipped to ± this. 0 is off.
        normalize: Whether to z-score the clipped scores, unless they are all alike.
        floor: The least weight.
    """
    weights = scores.masked_fill(scores.isnan(), 1.0)
    if clip > 0:
        weights = weights.clamp(-clip, clip)
    if normalize and (std := population_std(weights)) > 1e-6:
        weights = center(weights) / std
    return weights.clamp(min=floor)
