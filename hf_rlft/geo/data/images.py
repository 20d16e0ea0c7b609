"""Reading an aerial image or drawing a made-up one, and cutting it into a lattice of patches."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from hf_rlft.data.images import Raster, read_raster, stretch
from hf_rlft.errors import InputError
from hf_rlft.geo.data.settings import EmbeddingConfig

SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".jp2")
_FIELDS = np.array([(96, 128, 64), (140, 150, 80), (190, 170, 115), (60, 95, 55), (150, 120, 85)])
_ROOFS = np.array([(175, 85, 65), (205, 200, 195), (110, 115, 125)])
_WATER, _ROAD = (45, 85, 125), (80, 80, 85)


def read_image(path: Path, config: EmbeddingConfig | None = None) -> Image.Image:
    """Return an image as 8-bit RGB, the way up that a viewer shows it. Where it has no data, it is black."""
    config = config or EmbeddingConfig()
    return to_rgb(read_raster(path, config.bands).pixels, path, config.value_range)


def read_goal_photo(path: Path) -> Image.Image:
    """A ground photo is not of the aerial sensor, so `bands` and `value_range` do not apply to it."""
    return to_rgb(read_raster(path, keep_exposure=True).pixels, path)


def to_rgb(
    image: Image.Image | np.ma.MaskedArray, name: object = "The image", value_range: list[float] | None = None
) -> Image.Image:
    if not isinstance(image, Image.Image):
        return stretch(image, name, value_range)
    if image.mode == "F" or image.mode.startswith("I"):
        return stretch(np.ma.asarray(np.asarray(image)[..., None]), name, value_range)
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Not blended, since a fourth band is often infrared and not opacity.
    pixels = np.asarray(image.convert("RGBA"))
    return Image.fromarray(pixels[..., :3] * (pixels[..., 3:] > 0))


def bands_left_out(raster: Raster) -> str:
    return f"all bands but {', '.join(map(str, raster.only_bands))}"


@dataclass
class Lattice:
    """An image's whole patches. `pixels` has shape `(rows, columns, side, side, 3)`."""

    pixels: np.ndarray

    @classmethod
    def cut(cls, image: Image.Image, patch_size: int, image_size: int | None = None) -> "Lattice":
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

    def window(self, row: int, column: int, size: int) -> "Lattice":
        return Lattice(self.pixels[row : row + size, column : column + size].copy())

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


def draw_landscape(seed: int, side: int = 384) -> Image.Image:
    """Return a made-up aerial image of fields, water, roads and roofs."""
    generator = np.random.default_rng(seed)

    def noise(scale: int) -> np.ndarray:
        coarse = generator.normal(size=(side // scale + 2,) * 2).astype(np.float32)
        return np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC))

    land = _FIELDS[np.argmax([noise(56) for _ in _FIELDS], axis=0)]
    image = Image.fromarray(np.where((noise(128) + 0.15 * noise(16) > 1.1)[..., None], _WATER, land).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for _ in range(max(1, side // 64)):
        centre, angle = generator.uniform(0, side, 2), generator.uniform(0, np.pi)
        along, across = np.array([np.cos(angle), np.sin(angle)]), np.array([-np.sin(angle), np.cos(angle)])
        pen.line([*(centre - side * along), *(centre + side * along)], fill=_ROAD, width=4)
        for distance in generator.normal(0, side / 4, side // 16):
            house = centre + distance * along + generator.choice([-11, 11]) * across
            corners = [house + 6 * a * along + 4 * b * across for a, b in ((-1, -1), (-1, 1), (1, 1), (1, -1))]
            pen.polygon([tuple(corner) for corner in corners], fill=tuple(generator.choice(_ROOFS).tolist()))
    shade = (9 * noise(24) + 5 * noise(4))[..., None] + generator.normal(0, 3, (side, side, 3))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.7))) + shade
    return Image.fromarray(pixels.clip(1, 254).astype(np.uint8))
