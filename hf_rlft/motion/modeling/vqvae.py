"""The motion VQ-VAE of T2M-GPT (arXiv 2301.06052): one code for every four frames."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from accelerate.utils import gather
from torch import Tensor, nn
from transformers import PreTrainedConfig

from hf_rlft.errors import InputError, suggest
from hf_rlft.models.saving import SystemModel
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import feature_statistics
from hf_rlft.motion.data.skeleton import NUM_FEATURES, skeleton_for

if TYPE_CHECKING:
    from datasets import Dataset

_BATCH_SIZE = 128


class MotionVQVAEConfig(PreTrainedConfig):
    """The sizes and loss weights of a `MotionVQVAE`. The defaults are T2M-GPT's.

    `num_features` is the number of features in a frame: 263 for HumanML3D's skeleton, and 251 for KIT-ML's. The other
    fields are described with the keys of the recipe stage `vqvae`.
    """

    model_type = "hf_rlft_motion_vqvae"

    format_version: int = 1
    num_features: int = NUM_FEATURES
    hidden_size: int = 512
    codebook_size: int = 512
    codebook_dim: int = 512
    ema_decay: float = 0.99
    reset_below: float = 1.0
    position_weight: float = 0.5
    commitment_weight: float = 0.02


def new_config(kind: Any, **settings: Any) -> Any:
    """Make a model's config. transformers alone would keep a misspelt setting, and ignore it."""
    known = [setting.name for setting in fields(kind)]
    for name in settings.keys() - known:
        raise InputError(f"{kind.__name__} has no setting '{name}'. {suggest(name, known)}")
    return kind(**settings)


class _Residual(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        self.conv2 = nn.Conv1d(width, width, 1)

    def forward(self, states: Tensor) -> Tensor:
        return states + self.conv2(self.conv1(states.relu()).relu())


def _residuals(width: int) -> nn.Sequential:
    return nn.Sequential(*(_Residual(width, dilation) for dilation in (9, 3, 1)))


def _convolution(inputs: int, outputs: int) -> nn.Conv1d:
    return nn.Conv1d(inputs, outputs, 3, padding=1)


def foot_velocities(features: Tensor) -> Tensor:
    """Return how the ankles and toes move over the ground in metres a second, for features `(B, T, D)`.

    The shape is `(B, T − 1, 4, 3)`, in each frame's own heading. They follow from the root's path and the positions, as
    a drawn figure's do. The features' own velocity columns are free to disagree with those.
    """
    skeleton = skeleton_for(features.size(-1))
    feet = features[..., skeleton.positions].unflatten(-1, (-1, 3))[:, :, [j - 1 for j in skeleton.contact_joints]]
    half_turn, step_x, step_z = features[:, :-1, :3, None].unbind(dim=2)
    x, y, z = feet[:, 1:].unbind(dim=-1)
    x, z, cos, sin = x + step_x, z + step_z, (2 * half_turn).cos(), (2 * half_turn).sin()
    following = torch.stack([x * cos - z * sin, y, x * sin + z * cos], dim=-1)
    return (following - feet[:, :-1]) * skeleton.fps / skeleton.units_per_metre


class MotionVQVAE(SystemModel):
    """The VQ-VAE of T2M-GPT (arXiv 2301.06052), which turns every four frames of features into one code, and back.

    Its inputs and outputs are not normalised, since it keeps its own mean and standard deviation. Make one with
    `from_clips` or `import_vqvae`, train it with `MotionVQVAETrainer`, and keep it with `save_pretrained`.
    """

    config_class = MotionVQVAEConfig
    main_input_name = "features"
    # Of the loss that keeps a planted foot still. Only training reads it, so it is not saved.
    foot_weight = 0.0
    mean: Tensor
    std: Tensor

    def __init__(self, config: MotionVQVAEConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        halvings = [nn.Sequential(nn.Conv1d(width, width, 4, stride=2, padding=1), _residuals(width)) for _ in range(2)]
        doublings = [
            nn.Sequential(_residuals(width), nn.Upsample(scale_factor=2), _convolution(width, width)) for _ in range(2)
        ]
        self.encoder = nn.Sequential(
            _convolution(config.num_features, width), nn.ReLU(), *halvings, _convolution(width, config.codebook_dim)
        )
        self.quantizer = EMAQuantizer(config.codebook_size, config.codebook_dim, config.ema_decay, config.reset_below)
        self.decoder = nn.Sequential(
            _convolution(config.codebook_dim, width),
            nn.ReLU(),
            *doublings,
            _convolution(width, width),
            nn.ReLU(),
            _convolution(width, config.num_features),
        )
        self.register_buffer("mean", torch.zeros(config.num_features))
        self.register_buffer("std", torch.ones(config.num_features))
        self.post_init()

    @classmethod
    def from_clips(cls, clips: "Dataset", feat_bias: float = 5.0, **config: Any) -> Self:
        """Return an untrained model with the skeleton, the mean and the standard deviation of a split.

        Args:
            clips: The training split, from `load_data`.
            feat_bias: The features of the root and of the foot contacts are scaled up by this, and so count for more.
            **config: Fields of `MotionVQVAEConfig`.
        """
        mean, std = map(torch.from_numpy, feature_statistics(iter_features(clips), feat_bias))
        model = cls(new_config(MotionVQVAEConfig, num_features=len(mean), **config))
        model.mean, model.std = mean, std
        return model

    def forward(self, features: Tensor, return_loss: bool = True) -> dict[str, Tensor]:
        """Return the loss on windows of shape `(B, T, D)`, with `T` a multiple of 4."""
        target = self.normalize(features)
        latents = self.encoder(target.mT).mT
        quantized = self.quantizer(latents)
        # Straight through: the decoder's gradient goes to the encoder as if there were no codes.
        rebuilt = self.decoder((latents + (quantized - latents).detach()).mT).mT
        positions = skeleton_for(self.config.num_features).positions
        loss = (
            nn.functional.smooth_l1_loss(rebuilt, target)
            + self.config.position_weight
            * nn.functional.smooth_l1_loss(rebuilt[..., positions], target[..., positions])
            + self.config.commitment_weight * nn.functional.mse_loss(latents, quantized)
        )
        if self.foot_weight:
            slip = foot_velocities(rebuilt * self.std + self.mean) - foot_velocities(features)
            loss = loss + self.foot_weight * slip.abs().mean()
        return {"loss": loss}

    def normalize(self, features: Tensor) -> Tensor:
        """Return features less the training clips' mean, over their standard deviation."""
        return (features - self.mean) / self.std

    def encode(self, clips: Sequence[np.ndarray]) -> list[list[int]]:
        """Return the codes of clips `(T, D)`. Frames past a multiple of 4 are left out."""

        def encode_batch(features: Tensor) -> list[list[int]]:
            return self.quantizer.nearest(self.encoder(self.normalize(features.float()).mT).mT).tolist()

        return self._by_length([clip[: len(clip) // 4 * 4] for clip in clips], encode_batch)

    def decode(self, codes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return the features `(4 × codes, D)` of each sequence of codes."""

        def decode_batch(indices: Tensor) -> np.ndarray:
            return (self.decoder(self.quantizer.codebook[indices].mT).mT * self.std + self.mean).cpu().numpy()

        return self._by_length(codes, decode_batch)

    @torch.no_grad()
    def _by_length(self, items: Sequence[Any], function: Callable[[Tensor], Any]) -> list[Any]:
        """Batch only items of one length, since padding would reach into the convolutions."""
        groups = defaultdict(list)
        results: dict[int, Any] = {}
        for index, item in enumerate(items):
            groups[len(item)].append(index)
        for group in groups.values():
            for start in range(0, len(group), _BATCH_SIZE):
                indices = group[start : start + _BATCH_SIZE]
                batch = torch.from_numpy(np.stack([items[index] for index in indices])).to(self.device)
                results.update(zip(indices, function(batch), strict=True))
        return [results[index] for index in range(len(items))]


class EMAQuantizer(nn.Module):
    """Replaces each vector with its nearest code. In training, codes follow the encoder by moving averages.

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
        generator = torch.Generator().manual_seed(int(self.counts.cpu().double().square().sum() * 1e6) % 2**31)
        size, dim = self.codebook.shape
        picks = batch[(torch.randperm(max(size, len(batch)), generator=generator)[:size] % len(batch)).to(batch.device)]
        # Noise parts the copies when there are fewer vectors than codes.
        return picks + (0.01 / dim**0.5) * torch.randn(size, dim, generator=generator).to(batch.device)
