"""Regions from a picture: the cells of a frozen vision model's last map."""

import re
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from PIL import Image, ImageOps
from torch.nn import functional
from transformers import AutoModel, ImageProcessingMixin

from hf_rlft.errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp")


def image_id_of(path: Path) -> int | None:
    """Return the number that ends a name like `COCO_val2014_000000000042.jpg`."""
    return int(found[0]) if (found := re.search(r"\d+$", path.stem)) else None


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=["JPEG", "PNG", "WEBP", "BMP"]) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot be read as an image ({error}). Save it again as JPEG or PNG.") from None


class RegionEncoder:
    def __init__(self, name: str, grid_size: int, image_size: int) -> None:
        self.name, self.grid_size, self.image_size = name, grid_size, image_size
        try:
            model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
            self._tower = getattr(model, "vision_model", model).eval().to(PartialState().device)
            if self._tower.main_input_name != "pixel_values":
                raise ValueError("it takes no images. Name a vision model, such as microsoft/resnet-18.")
            processor = ImageProcessingMixin.get_image_processor_dict(name)[0]
            self._mean, self._std = (np.float32(processor[part]) for part in ("image_mean", "image_std"))
        except (ImportError, KeyError, OSError, ValueError) as error:
            raise InputError(f"encoder: '{name}' cannot be used: {str(error).strip().splitlines()[0]}") from None

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return shape `(grid_size², D)`. The image is squeezed, since a crop could cut off what is asked about."""
        square = image.convert("RGB").resize((self.image_size,) * 2, Image.Resampling.BICUBIC)
        pixels = torch.from_numpy((np.asarray(square, np.float32) / 255 - self._mean) / self._std).permute(2, 0, 1)
        try:
            maps = self._tower(pixel_values=pixels[None].to(self._tower.device)).last_hidden_state[0]
        except (RuntimeError, ValueError) as error:
            raise InputError(f"encoder: '{self.name}' refuses the image ({error}) Check `image_size`.") from None
        if maps.ndim == 2:
            # A transformer's patches come after its class and register tokens.
            side = int(len(maps) ** 0.5)
            maps = maps[-side * side :].T.reshape(-1, side, side)
        return functional.adaptive_avg_pool2d(maps, self.grid_size).flatten(1).T.cpu().numpy()
