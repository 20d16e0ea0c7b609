"""A codebook that follows the encoder by moving averages, and replaces the codes that fall out of use."""

import torch
from accelerate.utils import gather
from torch import Tensor, nn


class EMAQuantizer(nn.Module):
    """Replaces each vector with its nearest code. In training mode, it also moves the codes.

    Args:
        reset_below: A code whose moving count of uses in a batch falls under this is replaced by an encoder output.
    """

    codebook: Tensor
    counts: Tensor

    def __init__(self, size: int, dim: int, decay: float, reset_below: float) -> None:
        super().__init__()
        self.decay = decay
        self.reset_below = reset_below
        self.register_buffer("codebook", torch.zeros(size, dim))
        # The moving sums are `codebook × counts`, so these two are all that a resumed run needs.
        self.register_buffer("counts", torch.zeros(size))

    def nearest(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):
            codebook = self.codebook.float()
            return (codebook.square().sum(dim=1) - 2 * vectors.float() @ codebook.T).argmin(dim=-1)

    @torch.no_grad()
    def forward(self, vectors: Tensor) -> Tensor:
        """Return the nearest codes of vectors `(..., D)`, with no gradient."""
        if not self.training:
            return self.codebook[self.nearest(vectors)]
        # Every process makes the same update from everyone's vectors, so the codebooks never drift apart.
        batch = vectors.detach().flatten(0, -2).float().contiguous()
        batch = gather(batch) if torch.distributed.is_available() and torch.distributed.is_initialized() else batch
        if not self.counts.any():
            self.codebook.copy_(self._replacements(batch))
            self.counts.fill_(max(1.0, self.reset_below))
        quantized = self.codebook[self.nearest(vectors)]

        codes = self.nearest(batch)
        sums = self.decay * self.codebook * self.counts[:, None]
        sums.index_add_(0, codes, batch.to(sums.dtype), alpha=1 - self.decay)
        self.counts.lerp_(codes.bincount(minlength=len(self.counts)).to(self.counts.dtype), 1 - self.decay)
        alive = (self.counts >= self.reset_below) & (self.counts > 1e-20)
        self.codebook.copy_(torch.where(alive[:, None], sums / self.counts[:, None], self._replacements(batch)))
        return quantized

    def _replacements(self, batch: Tensor) -> Tensor:
        """Pick an encoder output for each code. The seed comes from shared state, so all processes pick alike."""
        generator = torch.Generator().manual_seed(int(self.counts.double().square().sum() * 1e6) % 2**31)
        size, dim = self.codebook.shape
        picks = batch[(torch.randperm(max(size, len(batch)), generator=generator)[:size] % len(batch)).to(batch.device)]
        # Noise parts the copies when there are fewer vectors than codes.
        return picks + (0.01 / dim**0.5) * torch.randn(size, dim, generator=generator).to(batch.device)
