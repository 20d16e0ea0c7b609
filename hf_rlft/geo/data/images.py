"""Reading an image, and cutting it into a lattice of patches."""

import struct
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from hf_rlft.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".jp2")
_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "JPEG2000", "GIF")


def read_image(path: Path) -> Image.Image:
    """Return an image as 8-bit RGB, the way up that a viewer shows it. Where it has no data, it is black."""
    try:
        with warnings.catch_warnings():
            # Aerial images are large, and carry tags that Pillow does not know.
            warnings.simplefilter("ignore")
            with Image.open(path, formats=_FORMATS) as file:
                return to_rgb(ImageOps.exif_transpose(file))
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: has too many pixels to open at once. Cut it into tiles.") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        reason = "it is damaged or of another kind" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path}: cannot be read as an image ({reason}). Save it as RGB PNG, JPEG or TIFF.") from None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _stretched(np.asarray(image, dtype=np.float64)).convert("RGB")
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Not blended, since a fourth band is often infrared and not opacity.
    pixels = np.asarray(image.convert("RGBA"))
    return Image.fromarray(pixels[..., :3] * (pixels[..., 3:] > 0))


def _stretched(values: np.ndarray) -> Image.Image:
    """Spread a deep grey image over 1 to 254, where Pillow would clip it. 0 and NaN mean no data."""
    has_data = np.isfinite(values) & (values != 0)
    grey = np.zeros(values.shape, dtype=np.uint8)
    if has_data.any():
        known = values[has_data]
        grey[has_data] = np.rint(1 + 253 * (known - known.min()) / (np.ptp(known) or 1))
    return Image.fromarray(grey)


@dataclass
class Lattice:
    """An image's whole patches. `pixels` has shape `(rows, columns, side, side, 3)`."""

    pixels: np.ndarray

    @classmethod
    def cut(cls, image: Image.Image, patch_size: int, image_size: int | None) -> "Lattice":
        if image_size:
            image = image.resize((image_size, image_size), Image.Resampling.BICUBIC)
        rows, columns = image.height // patch_size, image.width // patch_size
        pixels = np.asarray(image)[: rows * patch_size, : columns * patch_size]
        return cls(pixels.reshape(rows, patch_size, columns, patch_size, 3).swapaxes(1, 2).copy())

    @property
    def shape(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    @property
    def patches(self) -> np.ndarray:
        """Shape `(rows · columns, side, side, 3)`."""
        return self.pixels.reshape(-1, *self.pixels.shape[2:])

    def require_area(self, grid_size: int, name: object) -> None:
        if min(self.shape) < grid_size:
            (rows, columns), side = self.shape, self.pixels.shape[2]
            raise InputError(
                f"{name}: is too small, with {columns}×{rows} patches of {side} pixels. A {grid_size}×{grid_size} area "
                f"needs {grid_size * side} pixels each way. Use a larger image, or lower `patch_size` or `grid_size`."
            )

    def blank(self, max_share: float) -> np.ndarray:
        """Return which patches, `(rows, columns)`, have too much pure white or pure black, which mark no data."""
        red, green, blue = np.moveaxis(self.pixels, -1, 0)
        no_data = ((red & green & blue) == 255) | ((red | green | blue) == 0)
        return no_data.mean(axis=(2, 3)) > max_share

    def image(self) -> Image.Image:
        rows, columns, side = self.pixels.shape[:3]
        return Image.fromarray(self.pixels.swapaxes(1, 2).reshape(rows * side, columns * side, 3))


def clear_windows(blank: np.ndarray, grid_size: int) -> np.ndarray:
    """Return, for each window of a lattice by its top left patch, whether it has no blank patch."""
    return np.asarray(~np.lib.stride_tricks.sliding_window_view(blank, (grid_size, grid_size)).any(axis=(2, 3)))
