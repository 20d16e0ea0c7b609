"""Finding the image that a game is about, from whatever the user names."""

import logging
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict
from PIL import Image

from hf_rlft.dialog.configs import GenerateConfig
from hf_rlft.dialog.data.drawn import BOX_SIZE, DRAWN, draw_scene
from hf_rlft.dialog.data.encoder import RegionEncoder, image_id_of, read_image
from hf_rlft.dialog.data.rows import RegionSettings, regions_of, settings_of, targets_of, unit_regions
from hf_rlft.errors import InputError
from hf_rlft.runs.data import open_data
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import read_recipe

logger = logging.getLogger(__name__)


@dataclass
class Secret:
    """An image with its caption, and the pool of mean regions in which it is at `place`."""

    caption: str
    regions: np.ndarray
    pool: np.ndarray
    place: int


class SecretFinder:
    """An image of the data is ranked within its split, and any other among the model's `gallery`."""

    def __init__(self, folder: Path, settings: RegionSettings, gallery: np.ndarray) -> None:
        self.folder, self.settings, self.gallery = folder, settings, gallery
        self._encoder, self._splits = cache(RegionEncoder), cache(self._open)

    def find(self, image: Any, config: GenerateConfig, generator: np.random.Generator) -> Secret:
        secret = self._find(image, config, generator)
        if config.caption is None and not secret.caption:
            logger.warning("The bots learned with captions, but this image has none. Add `--caption TEXT`.")
        return secret if config.caption is None else replace(secret, caption=config.caption)

    def _find(self, image: Any, config: GenerateConfig, generator: np.random.Generator) -> Secret:
        if isinstance(image, np.ndarray):
            return self._new(unit_regions(image, "The array"), "The array")
        if isinstance(image, Image.Image):
            if image.mode.startswith(("I", "F")):
                raise InputError(f"The image has deep pixels (mode {image.mode}). Give its path, or an 8-bit image.")
            return self._pictured(image, "The picture", config)
        if (path := Path(str(image)).expanduser()).is_file():
            if path.suffix.lower() == ".npy":
                return self._new(unit_regions(_read_array(path), path), path)
            is_of_data = path.name.lower().startswith(("coco_", "visualdialog_"))
            if is_of_data and not self.settings.encoder and (image_id := image_id_of(path)) is not None:
                logger.info("This model reads no pixels, so it takes the data's features for image %d.", image_id)
                return self._in_data(image_id, config.data)
            return self._pictured(read_image(path), path, config)
        if str(image).strip().isdecimal():
            return self._in_data(int(image), config.data)
        if str(image).lower() != DRAWN:
            raise InputError(f"'{image}' is no file. Name a picture, a .npy file of regions, an image id or `drawn`.")
        if self.settings.size != len(self.settings.categories) + BOX_SIZE:
            raise InputError("`drawn` needs a model whose regions are a category and a box. Name a picture or an id.")
        caption, regions = draw_scene(generator, self.settings.categories)
        return replace(self._new(regions, DRAWN), caption=caption)

    def _pictured(self, picture: Image.Image, name: object, config: GenerateConfig) -> Secret:
        if not (own := self.settings).encoder:
            raise InputError(f"{name}: this model learned on a file's features, so reads no pixels. Name an image id.")
        encoder = self._encoder(config.encoder or own.encoder, own.grid_size, own.image_size)
        return self._new(unit_regions(encoder(picture), name), name)

    def _new(self, regions: np.ndarray, name: object) -> Secret:
        if regions.shape[1] != self.settings.size:
            raise InputError(
                f"{name}: has {regions.shape[1]} features a region, but the model has {self.settings.size}."
            )
        return Secret("", regions, np.vstack([regions.astype(np.float32).mean(axis=0), self.gallery]), 0)

    def _in_data(self, image_id: int, source: str | None) -> Secret:
        for dialogs in reversed(self._splits(source).values()):
            if image_id in (ids := dialogs["image_id"][:]):
                settings_of(dialogs).require_same(self.settings, "The data", "the model")
                row = dialogs[place := ids.index(image_id)]
                return Secret(row["caption"], regions_of(row, self.settings), targets_of(dialogs), place)
        some = [own for dialogs in self._splits(source).values() for own in dialogs["image_id"][:1]]
        raise InputError(f"The data has no image {image_id}. Name one of its ids, such as {some[-1]}.")

    def _open(self, source: str | None) -> DatasetDict:
        path = RunFolder(self.folder.parent).recipe
        recipe = read_recipe(str(path if path.exists() else self.folder / "recipe.json"))
        # The system's own module imports this one.
        system = import_module("hf_rlft.dialog.system").SYSTEM
        return open_data(system, source or recipe.data, recipe.skip_invalid, recipe.prepare).splits


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.load(path, allow_pickle=False))
    except (EOFError, OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Save a plain array; pickles are not loaded.") from None
