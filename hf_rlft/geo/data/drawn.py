"""Made-up aerial images, for the demo: fields, water, roads and roofs."""

import numpy as np
from datasets import DatasetDict
from PIL import Image, ImageDraw, ImageFilter

from hf_rlft.data.splits import stream_to_dataset
from hf_rlft.geo.data.config import GeoDataConfig
from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.images import Lattice
from hf_rlft.geo.data.rows import COLUMNS, image_row

DRAWN = "drawn"
_SEEDS = {"train": range(64), "validation": range(64, 72), "test": range(72, 88)}
FIRST_UNUSED_SEED = 88
_FIELDS = np.array([(96, 128, 64), (140, 150, 80), (190, 170, 115), (60, 95, 55), (150, 120, 85)])
_ROOFS = np.array([(175, 85, 65), (205, 200, 195), (110, 115, 125)])
_WATER, _ROAD = (45, 85, 125), (80, 80, 85)


def draw_landscape(seed: int, side: int = 384) -> Image.Image:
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
    return Image.fromarray(
        (np.asarray(image.filter(ImageFilter.GaussianBlur(0.7))) + shade).clip(1, 254).astype(np.uint8)
    )


def drawn_images() -> DatasetDict:
    config = GeoDataConfig()
    embedder = Embedder(config.embedding)

    def row(seed: int) -> dict:
        lattice = Lattice.cut(draw_landscape(seed), config.patch_size, None)
        return image_row(f"{DRAWN}-{seed}", lattice, lattice.blank(config.max_blank_share), embedder, config.grid_size)

    return DatasetDict({split: stream_to_dataset(map(row, seeds), COLUMNS) for split, seeds in _SEEDS.items()})
