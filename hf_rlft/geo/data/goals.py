"""Goals that are not the searched image's own patch: cut from another date, moved, lit differently or blurred."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import functional

from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.settings import EmbeddingConfig


@dataclass(frozen=True)
class Alteration:
    """The most that a goal's picture changes. Each change is uniform, from none to that.

    Attributes:
        shift: How far it moves along each axis, as a share of a patch.
        light: The share by which it gets brighter or darker.
        tint: The same for each colour by itself.
        blur: How far each pixel goes towards the mean of its 3×3 neighbourhood.
        share: The chance that a goal changes at all.
    """

    shift: float = 0.0
    light: float = 0.0
    tint: float = 0.0
    blur: float = 0.0
    share: float = 1.0
    DRAWS = 8

    def __bool__(self) -> bool:
        return bool(self.share and (self.shift or self.light or self.tint or self.blur))

    def draw(self, draws: Tensor, patch_size: int) -> Tensor:
        """Turn draws `(B, DRAWS)` from [0, 1) into changes `(B, 6)`: two shifts, three gains less 1, and a blur."""
        reach, signed = round(self.shift * patch_size), 2 * draws - 1
        shifts = (draws[:, :2] * (2 * reach + 1)).floor() - reach
        gains = self.light * signed[:, 2:3] + self.tint * signed[:, 3:6]
        return (torch.cat([shifts, gains, self.blur * draws[:, 6:7]], dim=1) * (draws[:, 7:] < self.share)).float()


# What the `shifted_` metrics measure.
SHIFTED = Alteration(shift=1 / 8, light=0.2)


class GoalPictures:
    """Cuts goals from pixels that stay on the disk.

    Attributes:
        pixels: For each image of an atlas, the one that its goals come from. Each has shape `(height, width, 3)`.
    """

    def __init__(self, pixels: Sequence[np.ndarray], embedding: EmbeddingConfig) -> None:
        self.pixels, self.embedding = pixels, embedding

    @classmethod
    def from_dataset(cls, images: Dataset, embedding: EmbeddingConfig) -> "GoalPictures":
        table, side = images.with_format("arrow")[:], embedding.patch_size
        rows = zip(table["goal_pixels"], table["rows"].to_pylist(), table["columns"].to_pylist(), strict=True)
        shaped = [np.frombuffer(cell.as_buffer(), np.uint8).reshape(r * side, c * side, 3) for cell, r, c in rows]
        return cls(shaped, embedding)

    @cached_property
    def embed(self) -> Callable[[np.ndarray], Tensor]:
        return Embedder(self.embedding)

    def cut(self, images: Tensor, places: Tensor, changes: Tensor | None = None) -> np.ndarray:
        """Return 8-bit pictures `(B, side, side, 3)` of the patches at some rows and columns `(B, 2)`."""
        side, pictures = self.embedding.patch_size, []
        corners = places * side + (0 if changes is None else changes[:, :2].long())
        for image, (top, left) in zip(images.tolist(), corners.tolist(), strict=True):
            pixels = self.pixels[image]
            # At an image's border it moves less, since padding would tell where it lies.
            top, left = min(max(top, 0), pixels.shape[0] - side), min(max(left, 0), pixels.shape[1] - side)
            pictures.append(pixels[top : top + side, left : left + side])
        return np.stack(pictures) if changes is None else _relit(np.stack(pictures), changes[:, 2:5], changes[:, 5])


def _relit(pictures: np.ndarray, gains: Tensor, blurs: Tensor) -> np.ndarray:
    pixels = torch.from_numpy(pictures).permute(0, 3, 1, 2).float()
    if blurs.any():
        blurred = functional.avg_pool2d(pixels, 3, stride=1, padding=1, count_include_pad=False)
        pixels = pixels.lerp(blurred, blurs[:, None, None, None])
    return (pixels * (1 + gains[..., None, None])).round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()
