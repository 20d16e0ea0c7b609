"""What the policy predicts for each step. Actions and noise have shape `(..., A)`; densities are summed over `A`.

Each sample is a function of standard normal noise that the caller draws, so it is the same on any device or process.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

_EDGE = 1 - 1e-6
_LOG_STD_RANGE = (-5.0, 2.0)


class SquashedGaussian:
    """tanh(u) with u ~ N(μ, σ²), over (−1, 1)."""

    def __init__(self, mean: Tensor, unbounded_log_std: Tensor) -> None:
        least, most = _LOG_STD_RANGE
        self.mean, self.log_std = mean, least + (most - least) / 2 * (unbounded_log_std.tanh() + 1)

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def sample(self, noise: Tensor) -> Tensor:
        return (self.mean + self.log_std.exp() * noise).tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        unsquashed = actions.clamp(-_EDGE, _EDGE).atanh()
        return self._log_prob(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def entropy(self, noise: Tensor) -> Tensor:
        """Estimate it from one reparameterised sample, which never goes through tanh and back: that would saturate."""
        return -self._log_prob(self.mean + self.log_std.exp() * noise, noise)

    def _log_prob(self, unsquashed: Tensor, standardised: Tensor) -> Tensor:
        gaussian = -standardised.square() / 2 - self.log_std - math.log(2 * math.pi) / 2
        log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
        return (gaussian - log_slope).sum(dim=-1)


class Categoricals:
    """An independent choice for each dimension of the action, numbered from 0."""

    def __init__(self, logits: Tensor, choices: list[int]) -> None:
        self.log_probs = [own.log_softmax(dim=-1) for own in logits.split(choices, dim=-1)]

    def mode(self) -> Tensor:
        return torch.stack([own.argmax(dim=-1) for own in self.log_probs], dim=-1)

    def sample(self, noise: Tensor) -> Tensor:
        uniform = torch.special.ndtr(noise).split(1, dim=-1)
        passed = [own.exp().cumsum(dim=-1)[..., :-1] < draw for own, draw in zip(self.log_probs, uniform, strict=True)]
        return torch.stack([own.sum(dim=-1) for own in passed], dim=-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        taken = [own.gather(-1, index) for own, index in zip(self.log_probs, actions.split(1, dim=-1), strict=True)]
        return torch.cat(taken, dim=-1).sum(dim=-1)

    def entropy(self, noise: Tensor) -> Tensor:
        """It is exact, so needs none of the noise."""
        log_probs = torch.cat(self.log_probs, dim=-1)
        return -(log_probs.exp() * log_probs).sum(dim=-1)
