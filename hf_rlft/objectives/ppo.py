"""The maths of PPO (arXiv 1707.06347) with GAE (arXiv 1506.02438)."""

import torch
from torch import Tensor

from hf_rlft.objectives.centering import exact_mean, population_std, rounding_error


def generalized_advantages(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float, last_values: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the advantages and the returns, both 0 outside the mask.

    Args:
        rewards: Shape `(B, T)`, as are `values` and `mask`. Each row is one episode, whose steps are where `mask` is.
        last_values: Shape `(B,)`: the value of the state after a row's last step. Unset or 0 where the episode is over.
    """
    following = values.new_zeros(len(values)) if last_values is None else last_values
    advantages, carried = torch.zeros_like(values), values.new_zeros(len(values))
    for step in reversed(range(values.size(1))):
        counts = mask[:, step].bool()
        error = rewards[:, step] + gamma * following - values[:, step]
        carried = torch.where(counts, error + gamma * lam * carried, carried)
        advantages[:, step] = torch.where(counts, carried, 0.0)
        following = torch.where(counts, values[:, step], following)
    return advantages, torch.where(mask.bool(), advantages + values, 0.0)


def clipped_policy_loss(log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Return −min(ρA, clip(ρ, 1 − clip, 1 + clip) A) for each position, where ρ is the ratio of the probabilities."""
    ratios = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float | None) -> Tensor:
    """Return half the squared error for each position, with no credit for moving further than `clip` from the old."""
    clipped = values if clip is None else values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def whiten(values: Tensor, population: Tensor, shift_mean: bool = True) -> Tensor:
    """Scale values as would give `population`, such as every process's unmasked values, a std of 1 and a mean of 0."""
    if population.numel() == 0:
        return values
    mean, std = exact_mean(population.flatten())[0], population_std(population.flatten())[0]
    scale = torch.rsqrt(std.square() + 1e-8) * (std > rounding_error(mean))
    return (values - mean) * scale + (0.0 if shift_mean else mean)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """Return 1 − Var(returns − values) / Var(returns), or NaN if the returns do not vary. Shapes are `(N,)`."""
    std = population_std(returns)[0]
    return torch.where(std > 0, 1 - (population_std(returns - values)[0] / std).square(), torch.nan)
