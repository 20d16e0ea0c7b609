"""From a folder of VisDial files, with features or pictures, to prepared data."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import DatasetDict
from PIL import Image
from torch.nn import functional

from hf_rlft.data.images import read_photo
from hf_rlft.data.splits import SPLIT_NAMES, SPLITS
from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.dialog.data.dataset import COLUMNS, DRAWN, RegionSettings, drawn_dialogs, unit_regions, with_regions
from hf_rlft.dialog.data.visdial import FEATURE_SUFFIXES, DialogFile, FeatureFile, read_annotations, read_any_json
from hf_rlft.errors import InputError, listing, unusable
from hf_rlft.models.vision import as_maps, load_vision_model, pixel_statistics
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.keys import key
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data, DataReader

logger = logging.getLogger(__name__)

DEFAULT_ENCODER = "microsoft/resnet-18"

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")

_VISDIAL_IMAGES = "visualdialog_"
# Takes an image's id and its dialog's place in the file, and returns what reads its regions.
Finder = Callable[[int, int], Callable[[], np.ndarray]]


@dataclass
class DialogDataConfig:
    """The keys of a recipe's `prepare`, which are also the options of `load_data`."""

    encoder: str | None = key(None, "This vision model reads the pictures. Unset, feature files or a ResNet-18 serve.")
    regions_per_side: int = key(3, "Each picture becomes a grid with this many columns.", least=1, formerly="grid_size")
    image_size: int = key(224, "Pictures are resized to a square with this side.", least=8)


def image_id_of(path: Path) -> int | None:
    """Return the number that ends a name like `COCO_val2014_000000000042.jpg`."""
    return int(found[0]) if (found := re.search(r"\d+$", path.stem)) else None


class RegionEncoder:
    """Makes regions from a picture: the cells of a frozen vision model's last map."""

    def __init__(self, name: str, regions_per_side: int, image_size: int) -> None:
        self.name, self.regions_per_side, self.image_size = name, regions_per_side, image_size
        model, _ = load_vision_model(name, "encoder")
        self._tower, self._device = getattr(model, "vision_model", model), model.device
        self._mean, self._std = (np.array(values, np.float32) for values in pixel_statistics(name, "encoder"))

    @torch.no_grad()
    def __call__(self, image: Image.Image) -> np.ndarray:
        """Return a row for each region. The image is squeezed, since a crop could cut off what is asked about."""
        square = image.convert("RGB").resize((self.image_size,) * 2, Image.Resampling.BICUBIC)
        pixels = torch.from_numpy((np.asarray(square, np.float32) / 255 - self._mean) / self._std).permute(2, 0, 1)
        try:
            states = self._tower(pixel_values=pixels[None].to(self._device)).last_hidden_state
        except (RuntimeError, ValueError) as error:
            raise InputError(f"encoder: '{self.name}' refuses the image ({error}) Check `image_size`.") from None
        return functional.adaptive_avg_pool2d(as_maps(states)[0], self.regions_per_side).flatten(1).T.cpu().numpy()


def read_raw(source: Path, skip_invalid: bool, config: DialogDataConfig) -> Data:
    if not source.is_dir():
        raise InputError(f"{source} is a file. Name the folder that holds the dialogs and their features or images.")
    folder, splits = _Folder(source, config, skip_invalid), DatasetDict()
    for split in SPLITS:
        if path := folder.one(split, lambda name: name.endswith(".json") and not re.search("dense|_ids", name)):
            with ExitStack() as held:
                splits[split] = stream_to_dataset(folder.rows(path, split, held), COLUMNS)
    if not splits:
        raise InputError(f"{source} has no dialogs. Add files named like visdial_1.0_train.json, with val and test.")
    if folder.settings is None:
        raise InputError(listing(f"{source}: no dialog can be used.", folder.left_out))
    return Data(splits, folder.left_out)


def _split_of(name: str) -> str | None:
    return next((SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES), None)


class _Folder:
    def __init__(self, path: Path, config: DialogDataConfig, skip_invalid: bool) -> None:
        self.path, self.config, self.skip_invalid = path, config, skip_invalid
        self.files = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        has_features = any(file.suffix.lower() in FEATURE_SUFFIXES for file in self.files)
        self.reads_images = bool(config.encoder) or not has_features
        self.settings: RegionSettings | None = None
        self.left_out: list[str] = []

    def one(self, split: str | None, fits: Callable[[str], bool]) -> Path | None:
        found = [path for path in self.files if _split_of(path.name) == split and fits(path.name.lower())]
        if len(found) > 1:
            raise InputError(f"{found[0]} and {found[1].name} could each be the one to read. Move one of them away.")
        return found[0] if found else None

    def rows(self, path: Path, split: str, held: ExitStack) -> Iterator[dict[str, Any]]:
        dense = self.one(split, lambda name: name.endswith(".json") and "dense" in name)
        annotations = read_annotations(dense) if dense else {}
        # Options are for evaluation, and the training split's would be most of the data.
        dialogs, unseen = DialogFile(path, annotations, with_options=split != "train"), set(annotations)
        find = self._in_images(split) if self.reads_images else self._in_file(split, dialogs, held)
        # All that is quick to check comes first, since reading the regions can take hours.
        readers, problems = {}, []
        for place, dialog in enumerate(dialogs):
            try:
                if isinstance(dialog, InputError):
                    raise dialog
                unseen.discard(dialog["image_id"])
                readers[place] = find(dialog["image_id"], place)
            except InputError as error:
                problems.append(str(error))
        self._leave_out(problems)
        for place, dialog in enumerate(track(dialogs, f"Reading {split}", len(dialogs))):
            if place in readers and isinstance(dialog, dict):
                try:
                    regions = readers[place]()
                except InputError as error:
                    self._leave_out([str(error)])
                else:
                    yield with_regions(dialog, regions, self._settings(regions.shape[1], split))
        if unseen:
            self.left_out.append(f"{dense}: {len(unseen)} annotated images, such as {min(unseen)}, have no dialog.")

    def _leave_out(self, problems: list[str]) -> None:
        if problems and not self.skip_invalid:
            raise unusable("dialogs", problems)
        self.left_out += problems

    def _in_file(self, split: str, dialogs: DialogFile, held: ExitStack) -> Finder:
        def holds_features(name: str) -> bool:
            return name.endswith(FEATURE_SUFFIXES)

        if not (path := self.one(split, holds_features) or self.one(None, holds_features)):
            raise InputError(f"{dialogs.path} has no features. Add a file named like features_{split}.h5.")
        file = FeatureFile(path, held)
        if file.rows is None and (len(file) != len(dialogs) or _split_of(path.name) is None):
            raise InputError(
                f"{path} names no image ids, so must be one split's, with a row for each of the {len(dialogs)} dialogs "
                f"of {dialogs.path.name}; it has {len(file)}. Or list its ids in {path.stem}_ids.json."
            )

        def find(image_id: int, place: int) -> Callable[[], np.ndarray]:
            if (row := place if file.rows is None else file.rows.get(image_id)) is None:
                raise InputError(f"{path} has no features for image {image_id} of {dialogs.path.name}. Add them.")
            return lambda: unit_regions(file[row], f"{path}, image {image_id}")

        return find

    def _in_images(self, split: str) -> Finder:
        images, encoder = self._images, self._encoder

        def is_of_split(path: Path) -> bool:
            return _split_of(str(path.relative_to(self.path))) == split

        # VisDial's own images reuse COCO's ids, so neither kind may stand in for a missing one of the other.
        of_split = filter(is_of_split, chain(*images.values()))
        has_visdial = any(file.name.lower().startswith(_VISDIAL_IMAGES) for file in of_split)
        foreign = (_VISDIAL_IMAGES, "coco_") if has_visdial else _VISDIAL_IMAGES

        def find(image_id: int, place: int) -> Callable[[], np.ndarray]:
            paths = images.get(image_id, [])
            elsewhere = [file for file in paths if not file.name.lower().startswith(foreign)]
            paths = [*filter(is_of_split, paths)] or elsewhere
            if not paths:
                raise InputError(f"{self.path} has no features, and no picture, for image {image_id}. Add one.")
            if len(paths) > 1:
                raise InputError(f"{paths[0]} and {paths[1]} are both image {image_id}. Keep one.")
            return lambda: unit_regions(encoder(read_photo(paths[0])), paths[0])

        return find

    @cached_property
    def _images(self) -> dict[int | None, list[Path]]:
        images = defaultdict(list)
        # The second pattern enters folders that are links, as image folders often are.
        for path in sorted({*self.path.glob("*"), *self.path.glob("*/**/*")}):
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
                images[image_id_of(path)].append(path)
        if not images:
            wanted = "pictures named like COCO_train2014_000000000042.jpg"
            advice = wanted if self.config.encoder else f"files named like features_train.h5, or {wanted}"
            raise InputError(f"{self.path}: the dialogs' images have no features. Add {advice}.")
        return images

    @cached_property
    def _encoder(self) -> RegionEncoder:
        name = self.config.encoder or DEFAULT_ENCODER
        logger.info("Computing features from the pictures with %s.", name)
        return RegionEncoder(name, self.config.regions_per_side, self.config.image_size)

    def _settings(self, size: int, split: str) -> RegionSettings:
        if self.settings is None and self.reads_images:
            encoder = self._encoder
            self.settings = RegionSettings(size, [], encoder.name, encoder.regions_per_side, encoder.image_size)
        self.settings = self.settings or RegionSettings(size, self._categories(size))
        if size != self.settings.size:
            raise InputError(
                f"{self.path}: the {split} split has {size} features a region, but an earlier one has "
                f"{self.settings.size}. Extract them all in the same way."
            )
        return self.settings

    def _categories(self, size: int) -> list[str]:
        if (path := self.one(None, "categories.json".__eq__)) is None:
            return []
        names = read_any_json(path)
        if not isinstance(names, list) or len(names) > size or not all(isinstance(n, str) and n.strip() for n in names):
            raise InputError(f"{path}: must be a list of names for a region's first features, of which it has {size}.")
        return [name.strip() for name in names]


READER = DataReader("dialog", DialogDataConfig, {DRAWN: drawn_dialogs}, read_raw, tuple(COLUMNS))


def load_data(source: str | Path, **options: Any) -> DatasetDict:
    """Return the splits of a folder of VisDial files, of prepared data, of a Hub dataset, or of `drawn`.

    The options are `skip_invalid`, and for pictures `encoder`, `regions_per_side` and `image_size`.

    Beside the dialog files, a folder may hold these:

    - `visdial_1.0_val_dense_annotations.json`, with relevances for NDCG, for any share of the rounds.
    - `features_train.h5`, `.hdf5` or `.npz`, with `features` of shape (images, regions, size) or (images, size), and
      `image_id` or `image_ids`. All-zero regions are padding. A file with no split in its name serves every split.
    - The paper's `.hdf5`, with `image_features` and `pos_boxes`. Its pickle of ids is never loaded, so save that
      mapping as JSON, named like `train_ids.json` beside `train.hdf5`.
    - `features_train.npy`, in the order of the dialogs or of `features_train_ids.json`.
    - Pictures at any depth, whose names end in the image's id. They are used if there is no feature file, or if
      `encoder` is set.

    A split's JSON is read whole, and the training split's options are not kept. Features are read an image at a time,
    except from `.npz`. A malformed dialog, or an image with no features, is an error unless `skip_invalid` is set.
    """
    return load_splits(READER, source, **options)
