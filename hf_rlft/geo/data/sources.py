"""Reading a folder of aerial images into prepared data."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict
from PIL import Image
from torch import Tensor

from hf_rlft.data.images import read_raster
from hf_rlft.data.splits import SPLITS, stream_to_dataset
from hf_rlft.errors import InputError, first_few, listing, unusable
from hf_rlft.geo.data.config import GeoDataConfig
from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.goals import Goal, read_goals
from hf_rlft.geo.data.images import Lattice, bands_left_out, clear_windows, read_goal_photo, read_image, to_rgb
from hf_rlft.geo.data.layout import ImageNames, Source, assign_splits, find_images, find_table
from hf_rlft.geo.data.rows import COLUMNS, image_row
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

# Water and sand can match pixel for pixel by chance. Patches whose brightness spans less than this are not compared.
_LEAST_CONTRAST = 32


def read_raw(source: Path, skip_invalid: bool, config: GeoDataConfig) -> Data:
    """Check every image first, since embedding can take long, and then embed each patch once."""
    images, left_out = find_images(source)
    goals = read_goals(find_table(config.goals, source), ImageNames(images)) if config.goals else {}
    photos = {Path(goal.content).resolve() for own in goals.values() for goal in own if goal.kind == "photo"}
    sources, unused = assign_splits(
        source, {name: at for name, at in images.items() if at.resolve() not in photos}, config
    )
    sources, lines = _usable(sources, goals, skip_invalid, config)
    left_out += unused + lines
    if not sources:
        raise InputError(listing(f"{source}: no image has an area to search.", left_out))

    embedder, placed = Embedder(config.embedding), set[Goal]()

    def rows(split: str) -> Iterator[dict[str, Any]]:
        for own in track([own for own in sources if own.split == split], f"Embedding {split}"):
            lattice, patches = _cut(own, read_image(own.path, config), goals.get(own.name, []), config)
            blank = lattice.blank(config.max_blank_share)
            patches = {goal: at for goal, at in patches.items() if _in_an_area(at, blank, config.grid_size)}
            placed.update(patches)
            embedded = [(goal.kind, at, _embed_goal(goal, embedder)) for goal, at in patches.items()]
            yield image_row(own.name, lattice, blank, embedder, config.grid_size, embedded)

    counts = Counter(own.split for own in sources)
    logger.info("Embedding %s images.", ", ".join(f"{counts[split]} {split}" for split in SPLITS))
    splits = DatasetDict({split: stream_to_dataset(rows(split), COLUMNS) for split in SPLITS if counts[split]})
    if lost := [goal.where for own in goals.values() for goal in own if goal not in placed]:
        left_out.append(f"{len(lost)} goals in no area: {first_few(lost)}")
    return Data(splits, left_out)


def _usable(
    sources: list[Source], goals: dict[str, list[Goal]], skip_invalid: bool, config: GeoDataConfig
) -> tuple[list[Source], list[str]]:
    """Return the sources that have an area, and lines about the rest and about blank ground."""
    usable, invalid, all_blank, ground = [], [], [], _Ground(config.grid_size)
    blank_patches = lost_areas = areas = 0
    trimmed, narrowed = set(), defaultdict(set)
    for source in track(sources, "Checking images"):
        try:
            raster = read_raster(source.path, config.bands)
            image = to_rgb(raster.pixels, source.path, config.value_range)
            lattice, _ = _cut(source, image, goals.get(source.name, []), config)
        except InputError as error:
            invalid.append(str(error))
            continue
        blank = lattice.blank(config.max_blank_share)
        clear = clear_windows(blank, config.grid_size)
        blank_patches, lost_areas, areas = blank_patches + blank.sum(), lost_areas + (~clear).sum(), areas + clear.size
        if clear.any():
            if isinstance(raster.pixels, np.ndarray):
                # Each deep image has its own stretch, so the same ground is only the same in the files' values.
                lattice, _ = _cut(source, _checksums(raster.pixels.data), [], config)
            ground.claim(source, lattice.pixels[~blank])
            usable.append(source)
            if raster.only_bands:
                narrowed[bands_left_out(raster)].add(source.name)
            if any((config.image_size or side) % config.patch_size for side in image.size):
                trimmed.add(source.name)
        else:
            all_blank.append(source.name)

    lines = list(dict.fromkeys(invalid))
    if lines and not skip_invalid:
        raise unusable("images", lines)
    if lines:
        logger.warning("Skipped %d of the images, which cannot be used.", len(lines))
    if blank_patches:
        lines.append(f"{blank_patches} blank patches, and the {lost_areas} of {areas} areas that hold one")
    if all_blank:
        lines.append(f"{len(all_blank)} with a blank patch in every area: {first_few(all_blank)}")
    if trimmed:
        lines.append(
            f"the right or bottom edge of {len(trimmed)}, which fills no whole patch: {first_few(sorted(trimmed))}"
        )
    for bands, names in narrowed.items():
        lines.append(f"{bands} (`bands` chooses others) of {len(names)}: {first_few(sorted(names))}")
    return usable, lines


def _checksums(values: np.ndarray) -> Image.Image:
    """Fold each value's bytes into one. The factor spreads near values, so that only constant ground is flat."""
    folded = np.ascontiguousarray(values)[..., None].view(np.uint8).sum(axis=-1, dtype=np.uint8) * np.uint8(101)
    return Image.fromarray(np.broadcast_to(folded, (*folded.shape[:2], 3)))


def _cut(
    source: Source, image: Image.Image, goals: list[Goal], config: GeoDataConfig
) -> tuple[Lattice, dict[Goal, int]]:
    """Return a source's patches, and the patch of each goal that lies on one."""
    lattice = Lattice.cut(image, config.patch_size, config.image_size)
    lattice.require_area(config.grid_size, source.path)
    spans = [range(count) for count in lattice.shape]
    if source.strip is not None:
        axis = int(np.argmax(lattice.shape))
        spans[axis] = range(*(round(share * lattice.shape[axis]) for share in source.strip))
        if len(spans[axis]) < config.grid_size:
            raise InputError(
                f"{source.path}: is too small to give each split a strip {config.grid_size} patches wide. "
                "Give at least three images, or a larger one, or raise `validation_share` and `test_share`."
            )
        lattice = Lattice(lattice.pixels.take(spans[axis], axis=axis))

    patches = {}
    for goal in goals:
        x, y = goal.point or (image.width / 2, image.height / 2)
        if not (0 <= x < image.width and 0 <= y < image.height):
            raise InputError(f"{goal.where}: ({x:g}, {y:g}) is outside {source.name}, of {image.width}×{image.height}.")
        row = int(y * (config.image_size or image.height) / image.height) // config.patch_size
        column = int(x * (config.image_size or image.width) / image.width) // config.patch_size
        if row in spans[0] and column in spans[1]:
            patches[goal] = spans[0].index(row) * len(spans[1]) + spans[1].index(column)
    return lattice, patches


def _in_an_area(patch: int, blank: np.ndarray, size: int) -> bool:
    row, column = divmod(patch, blank.shape[1])
    return bool(
        clear_windows(blank, size)[max(0, row - size + 1) : row + 1, max(0, column - size + 1) : column + 1].any()
    )


def _embed_goal(goal: Goal, embedder: Embedder) -> Tensor:
    encoder = embedder.goals
    try:
        return encoder.text(goal.content) if goal.kind == "text" else encoder.photo(read_goal_photo(Path(goal.content)))
    except InputError as error:
        raise InputError(f"{goal.where}: {error}") from None


class _Ground:
    """Refuses images of different splits that have `limit` patches in common, pixel for pixel."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._owners: dict[bytes, Source] = {}

    def claim(self, source: Source, patches: np.ndarray) -> None:
        detailed = patches[np.ptp(patches[..., 1], axis=(1, 2)) >= _LEAST_CONTRAST]
        digests = {hashlib.sha256(patch.tobytes()).digest() for patch in detailed}
        for owner, count in Counter(self._owners.setdefault(digest, source) for digest in digests).most_common():
            if owner.split != source.split and count >= self._limit:
                raise InputError(
                    f"{owner.path} ({owner.split}) and {source.path} ({source.split}) share ground: {count} patches "
                    "are the same. Delete one, or put both in the same one of train/, validation/ and test/."
                )
