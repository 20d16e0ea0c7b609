"""Regions from a picture: the cells of a frozen vision model's last map."""

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from hf_rlft.data.images import read_photo
from hf_rlft.errors import InputError
from hf_rlft.models.vision import as_maps, load_vision_model, pixel_statistics

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")


def image_id_of(path: Path) -> int | None:
    """Return the number that ends a name like `COCO_val2014_000000000042.jpg`."""
    return int(found[0]) if (found := re.search(r"\d+$", path.stem)) else None


def read_image(path: Path) -> Image.Image:
    return read_photo(path)


class RegionEncoder:
    def __init__(self, name: str, grid_size: int, image_size: int) -> None:
        self.name, self.grid_size, self.image_size = name, grid_size, image_size
        model, _ = load_vision_model(name, "encoder")
        self._tower, self._device = getattr(model, "vision_model", model), model.device
        self._mean, self._std = (np.array(own, np.float32) for own in pixel_statistics(name, "encoder"))

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return shape `(grid_size², D)`. The image is squeezed, since a crop could cut off what is asked about."""
        square = image.convert("RGB").resize((self.image_size,) * 2, Image.Resampling.BICUBIC)
        pixels = torch.from_numpy((np.asarray(square, np.float32) / 255 - self._mean) / self._std).permute(2, 0, 1)
        try:
            states = self._tower(pixel_values=pixels[None].to(self._device)).last_hidden_state
        except (RuntimeError, ValueError) as error:
            raise InputError(f"encoder: '{self.name}' refuses the image ({error}) Check `image_size`.") from None
        return functional.adaptive_avg_pool2d(as_maps(states)[0], self.grid_size).flatten(1).T.cpu().numpy()
