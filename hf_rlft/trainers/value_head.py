"""PPO's critic: a head on the policy's own last hidden states."""

import torch
from torch import Tensor, nn


class ValueHead(nn.Linear):
    """Starts at zero, so that the first advantages are the rewards', and not noise."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, device="meta")
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor) -> Tensor:
        # Some LMs' states have a few huge entries, which would drown the rest unless squashed. Normalised, a step of
        # Adam then moves a value alike in every model.
        normalized = nn.functional.layer_norm(states.float().asinh(), (self.in_features,)) / self.in_features**0.5
        return super().forward(normalized.to(self.weight.dtype)).float().squeeze(-1)
