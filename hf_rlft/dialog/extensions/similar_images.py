"""Pools of images that their captions do not tell apart, and what a round tells about such a pool.

`information_coef` pays a bot for that. The evaluation ranks each image in its pool too, which is the harder test.
"""

import numpy as np
import torch
from torch import Tensor

POOL_SIZE = 50
# As a share of the caption's squared error. A belief then starts spread over most of its pool.
_BELIEF_WIDTH = 0.3
_AT_ONCE = 512


class SimilarImages:
    """Images are alike if a regression makes alike guesses from their captions. Both arrays have shape `(N, D)`."""

    def __init__(self, caption_guesses: np.ndarray, targets: np.ndarray) -> None:
        self.guesses, self.targets = torch.tensor(caption_guesses).float(), torch.tensor(targets).float()
        self.width = max(_BELIEF_WIDTH * float((self.guesses - self.targets).square().sum(dim=1).mean()), 1e-6)

    def pools(self, places: Tensor) -> Tensor:
        """Return the targets `(B, K, D)` of each image's pool, with its own first."""
        distances = torch.cdist(self.guesses[places], self.guesses).scatter(1, places[:, None], -1.0)
        return self.targets[distances.topk(min(POOL_SIZE, len(self.targets)), largest=False).indices]

    def information(self, guesses: Tensor, places: Tensor) -> Tensor:
        """Return how far each round moves the belief about the pool, as a KL divergence `(B, T)`.

        Where the guesses `(B, T + 1, D)` are calibrated, its mean is the information gained about the true image. It
        does not look at which that is, so it is far less noisy than that gain, and a lie earns it as well as a truth.
        """
        pools = self.pools(places.cpu()).to(guesses)
        beliefs = (-torch.cdist(guesses, pools).square() / self.width).log_softmax(dim=-1)
        return (beliefs[:, 1:].exp() * beliefs.diff(dim=1)).sum(dim=-1)

    def percentile_ranks(self, guesses: np.ndarray) -> np.ndarray:
        """Return 1 − rank / pool size for a guess `(N, D)` at each image. A tie counts against it."""
        ranks = []
        for places in torch.arange(len(guesses)).split(_AT_ONCE):
            errors = (self.pools(places) - torch.tensor(guesses[places.numpy(), None])).square().sum(dim=-1)
            ranks.append((errors > errors[:, :1]).double().mean(dim=1))
        return torch.cat(ranks).numpy()
