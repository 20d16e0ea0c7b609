"""Reading a folder of VisDial files, with features or images, into prepared data."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.data.splits import SPLIT_NAMES, SPLITS, stream_to_dataset
from hf_rlft.dialog.data.config import DEFAULT_ENCODER, DialogDataConfig
from hf_rlft.dialog.data.encoder import IMAGE_SUFFIXES, RegionEncoder, image_id_of, read_image
from hf_rlft.dialog.data.features import SUFFIXES, FeatureFile
from hf_rlft.dialog.data.rows import COLUMNS, RegionSettings, unit_regions, with_regions
from hf_rlft.dialog.data.visdial import DialogFile, read_annotations, read_any_json
from hf_rlft.errors import InputError, listing, unusable
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

_OWN_IMAGES = "visualdialog_"

# Takes an image's id and its dialog's place in the file, and returns what reads its regions.
Finder = Callable[[int, int], Callable[[], np.ndarray]]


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
        self.files = sorted(own for own in path.iterdir() if own.is_file() and not own.name.startswith("."))
        self.reads_images = bool(config.encoder) or not any(own.suffix.lower() in SUFFIXES for own in self.files)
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
            return name.endswith(SUFFIXES)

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
        has_own = any(own.name.lower().startswith(_OWN_IMAGES) and is_of_split(own) for own in chain(*images.values()))
        foreign = (_OWN_IMAGES, "coco_") if has_own else _OWN_IMAGES

        def find(image_id: int, place: int) -> Callable[[], np.ndarray]:
            paths = images.get(image_id, [])
            paths = [*filter(is_of_split, paths)] or [own for own in paths if not own.name.lower().startswith(foreign)]
            if not paths:
                raise InputError(f"{self.path} has no features, and no picture, for image {image_id}. Add one.")
            if len(paths) > 1:
                raise InputError(f"{paths[0]} and {paths[1]} are both image {image_id}. Keep one.")
            return lambda: unit_regions(encoder(read_image(paths[0])), paths[0])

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
        return RegionEncoder(name, self.config.grid_size, self.config.image_size)

    def _settings(self, size: int, split: str) -> RegionSettings:
        if self.settings is None and self.reads_images:
            self.settings = RegionSettings(size, [], self._encoder.name, self.config.grid_size, self.config.image_size)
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
