"""From a folder of aerial images to a dataset with a row for each image."""

import hashlib
import io
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict, Features, LargeList, List, Value
from PIL import Image
from torch import Tensor

from hf_rlft.data.images import read_raster
from hf_rlft.data.splits import SPLITS
from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.errors import InputError, first_few, listing, prefixed, unusable
from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.images import (
    Lattice,
    bands_left_out,
    clear_windows,
    draw_landscape,
    read_goal_photo,
    read_image,
    to_rgb,
)
from hf_rlft.geo.data.layout import Goal, ImageNames, Source, find_images, find_table, read_goals, split_images
from hf_rlft.geo.data.settings import GeoDataConfig, describe
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data, DataReader

logger = logging.getLogger(__name__)

DRAWN = "drawn"
FIRST_UNUSED_SEED = 88
_SEEDS = {"train": range(64), "validation": range(64, 72), "test": range(72, 88)}
# Patches are numbered row by row, and features are flattened. The preview is only for pictures in the report.
COLUMNS = Features(
    id=Value("string"),
    rows=Value("int32"),
    columns=Value("int32"),
    features=LargeList(Value("float16")),
    blank=List(Value("bool")),
    goal_kinds=List(Value("string")),
    goal_patches=List(Value("int32")),
    goal_features=List(Value("float32")),
    preview=Value("large_binary"),
    settings=Value("string"),
    goal_id=Value("string"),
    goal_pixels=Value("large_binary"),
)
# The image that goals are cut from, which is this one or its other date, and its 8-bit RGB pixels.
_LATER_COLUMNS = ("goal_id", "goal_pixels")
_PREVIEW_PATCH_SIZE = 32
# Water and sand can match pixel for pixel by chance. Patches whose brightness spans less than this are not compared.
_LEAST_CONTRAST = 32


def load_data(source: str | Path, **options: Any) -> DatasetDict:
    """Return the splits of some aerial images, with a row of embedded patches for each image.

    Args:
        source: A folder of images, one image, prepared data, a Hub dataset, or `drawn` for made-up landscapes.
        options: `skip_invalid`, and the fields of `GeoDataConfig`, such as `patch_size` and `encoder`.
    """
    return load_splits(READER, source, **options)


def read_raw(source: Path, skip_invalid: bool, config: GeoDataConfig) -> Data:
    """Check every image first, since embedding can take long, and then embed each patch once."""
    images, left_out = find_images(source)
    goals = read_goals(find_table(config.goals, source), ImageNames(images)) if config.goals else {}
    photos = {Path(goal.content).resolve() for listed in goals.values() for goal in listed if goal.kind == "photo"}
    aerial = {name: path for name, path in images.items() if path.resolve() not in photos}
    sources, unused = split_images(source, aerial, config)
    sources, lines = _usable(sources, goals, skip_invalid, config)
    left_out += unused + lines
    if not sources:
        raise InputError(listing(f"{source}: no image has an area to search.", left_out))

    embedder, placed = Embedder(config.embedding), set[Goal]()
    dates = config.dates if any(image.other_date for image in sources) else None

    def rows(split: str) -> Iterator[dict[str, Any]]:
        for image in track([image for image in sources if image.split == split], f"Embedding {split}"):
            lattice, patches = _cut(image, read_image(image.path, config), goals.get(image.name, []), config)
            other = _other_date(image, lattice, config)
            blank = _blank(lattice, other, config)
            patches = {goal: at for goal, at in patches.items() if _in_an_area(at, blank, config.grid_size)}
            placed.update(patches)
            embedded = [(goal.kind, at, _embed_goal(goal, embedder)) for goal, at in patches.items()]
            row = _image_row(image.name, lattice, embedder, config, embedded)
            if image.other_date:
                row |= {
                    "blank": blank.flatten(),
                    "goal_id": image.other_date[0],
                    "goal_pixels": other.image().tobytes(),
                }
            yield row | {"settings": describe(embedder.config, config.grid_size, dates)}

    counts = Counter(image.split for image in sources)
    logger.info("Embedding %s images.", ", ".join(f"{counts[split]} {split}" for split in SPLITS))
    splits = DatasetDict({split: stream_to_dataset(rows(split), COLUMNS) for split in SPLITS if counts[split]})
    if lost := [goal.where for listed in goals.values() for goal in listed if goal not in placed]:
        left_out.append(f"{len(lost)} goals in no area: {first_few(lost)}")
    return Data(splits, left_out)


def _drawn_images() -> DatasetDict:
    config = GeoDataConfig()
    embedder = Embedder(config.embedding)

    def row(seed: int) -> dict[str, Any]:
        return _image_row(f"{DRAWN}-{seed}", Lattice.cut(draw_landscape(seed), config.patch_size), embedder, config)

    return DatasetDict({split: stream_to_dataset(map(row, seeds), COLUMNS) for split, seeds in _SEEDS.items()})


def _image_row(
    name: str, lattice: Lattice, embedder: Embedder, config: GeoDataConfig, goals: Sequence[Any] = ()
) -> dict[str, Any]:
    """Embed an image. Each of `goals` is a kind, a patch, and features."""
    rows, columns = lattice.shape
    side = min(_PREVIEW_PATCH_SIZE, embedder.config.patch_size)
    lattice.image().resize((columns * side, rows * side)).save(preview := io.BytesIO(), "JPEG", quality=80)
    return {
        "id": name,
        "rows": rows,
        "columns": columns,
        "features": embedder(lattice.patches).flatten().numpy(),
        "blank": lattice.blank(config.max_blank_share).flatten(),
        "goal_kinds": [kind for kind, _, _ in goals],
        "goal_patches": [patch for _, patch, _ in goals],
        "goal_features": [number for _, _, features in goals for number in features.tolist()],
        "preview": preview.getvalue(),
        "settings": describe(embedder.config, config.grid_size),
        "goal_id": name,
        "goal_pixels": lattice.image().tobytes(),
    }


def _other_date(source: Source, lattice: Lattice, config: GeoDataConfig) -> Lattice:
    """Return the patches that a source's goals are cut from."""
    if source.other_date is None:
        return lattice
    return _cut(replace(source, path=source.other_date[1]), read_image(source.other_date[1], config), [], config)[0]


def _blank(lattice: Lattice, other_date: Lattice, config: GeoDataConfig) -> np.ndarray:
    blank = lattice.blank(config.max_blank_share)
    return blank if other_date is lattice else blank | other_date.blank(config.max_blank_share)


def _require_same_size(source: Source, image: Image.Image, config: GeoDataConfig) -> None:
    if source.other_date and (other := read_image(source.other_date[1], config)).size != image.size:
        sizes = sorted([(source.path, image.size), (source.other_date[1], other.size)])
        found = " and ".join(f"{path} ({width}×{height})" for path, (width, height) in sizes)
        raise InputError(f"{found}: two dates must have one size. Crop both to the same ground, or set `dates: []`.")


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
            _require_same_size(source, image, config)
            blank = _blank(lattice, _other_date(source, lattice, config), config)
        except InputError as error:
            invalid.append(str(error))
            continue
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
        examples = first_few(sorted(trimmed))
        lines.append(f"the right or bottom edge of {len(trimmed)}, which fills no whole patch: {examples}")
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
    top, left = max(0, row - size + 1), max(0, column - size + 1)
    return bool(clear_windows(blank, size)[top : row + 1, left : column + 1].any())


def _embed_goal(goal: Goal, embedder: Embedder) -> Tensor:
    encoder = embedder.goals
    with prefixed(f"{goal.where}:"):
        return encoder.text(goal.content) if goal.kind == "text" else encoder.photo(read_goal_photo(Path(goal.content)))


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


_FIRST_COLUMNS = tuple(name for name in COLUMNS if name not in _LATER_COLUMNS)
READER = DataReader(
    "geo", GeoDataConfig, {DRAWN: _drawn_images}, read_raw, _FIRST_COLUMNS, later_columns=_LATER_COLUMNS
)
