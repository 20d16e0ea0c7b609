"""Finding the images in a folder, and the split of each."""

import os
import random
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hf_rlft.data.splits import SPLIT_NAMES, SPLITS
from hf_rlft.data.tables import read_table
from hf_rlft.data.textfiles import name_key
from hf_rlft.errors import InputError, first_few, suggest
from hf_rlft.geo.data.config import GeoDataConfig
from hf_rlft.geo.data.images import SUFFIXES

# Notes, tables and georeferencing, which nobody expects to be searched.
_COMPANIONS = ("", ".md", ".txt", ".csv", ".tsv", ".json", ".yaml", ".xml", ".tfw", ".jgw", ".pgw", ".prj", ".db")


@dataclass(frozen=True)
class Source:
    """An image, or with `strip` the part of its longer side between two fractions."""

    path: Path
    name: str
    split: str
    strip: tuple[float, float] | None = None


def find_images(source: Path) -> tuple[dict[str, Path], list[str]]:
    """Return the images under a folder by their relative names, and a line about any other files."""
    images, others = {}, []
    if source.is_file():
        return {source.name: source}, []
    walked = set()
    for folder, subfolders, files in os.walk(source, followlinks=True):
        walked.add(Path(folder).resolve())
        visible = (name for name in subfolders if not name.startswith((".", "__MACOSX")))
        subfolders[:] = sorted(name for name in visible if Path(folder, name).resolve() not in walked)
        for path in (Path(folder, name) for name in sorted(files) if not name.startswith(".")):
            if path.suffix.lower() in SUFFIXES:
                images[path.relative_to(source).as_posix()] = path
            elif path.suffix.lower() not in _COMPANIONS:
                others.append(path.relative_to(source).as_posix())
    if not images:
        raise InputError(f"{source}: holds no PNG, JPEG or TIFF image. Give a folder of aerial images.")
    return images, [f"{len(others)} not of an image type that can be read: {first_few(others)}"] if others else []


def find_table(name: str, source: Path) -> Path:
    path = Path(name).expanduser()
    return source / path if not path.exists() and (source / path).exists() else path


class ImageNames:
    """Finds the image that a table means: by its path or its file name, with or without the extension."""

    def __init__(self, images: dict[str, Path]) -> None:
        self._images, self._meanings, self._loose_meanings = images, defaultdict(set), defaultdict(set)
        for name, path in images.items():
            for alias in (name, name.removesuffix(path.suffix), path.name, path.stem):
                self._meanings[alias.lower()].add(name)
                self._loose_meanings[name_key(alias)].add(name)

    def find(self, cell: str, where: str) -> str:
        written = cell.replace("\\", "/").removeprefix("./")
        names = {written} if written in self._images else self._meanings.get(written.lower())
        if not (names := names or self._loose_meanings.get(name_key(written))):
            raise InputError(f"{where}: there is no image '{cell[:200]}'. {suggest(cell[:200], self._images)}")
        if len(names) > 1:
            raise InputError(
                f"{where}: '{cell}' could be {first_few(sorted(names))}. Write its path within the folder."
            )
        return min(names)


def assign_splits(source: Path, images: dict[str, Path], config: GeoDataConfig) -> tuple[list[Source], list[str]]:
    """Split by a table, or else by folders, or else at random. Also returns a line about images in no split."""
    if config.split_table:
        splits = _from_table(find_table(config.split_table, source), ImageNames(images))
    else:
        folders = {name: [part.lower() for part in Path(name).parts[:-1]] for name in images}
        splits = {name: SPLIT_NAMES[part] for name in images for part in folders[name][::-1] if part in SPLIT_NAMES}
    if not splits:
        return _at_random(images, config), []
    unused = [name for name in images if name not in splits]
    sources = [Source(path, name, splits[name]) for name, path in images.items() if name in splits]
    return sources, [f"{len(unused)} in no split: {first_few(unused)}"] if unused else []


def _from_table(path: Path, names: ImageNames) -> dict[str, str]:
    splits: dict[str, str] = {}
    for line, row in read_table(path, ("image_id", "image", "partition", "split")):
        where = f"{path}, line {line}"
        image, partition = row.get("image_id", row.get("image")), row.get("partition", row.get("split"))
        if image is None or partition is None:
            raise InputError(f"{path}: has the columns {', '.join(row)}. It needs `image_id` and `partition`.")
        if (split := _partition(partition)) is None:
            raise InputError(
                f"{where}: the partition is '{partition[:40]}'. Write train, validation or test, or 0, 1 or 2."
            )
        if splits.setdefault(name := names.find(image, where), split) != split:
            raise InputError(f"{where}: {name} is in both {splits[name]} and {split}. Keep one of its lines.")
    if not splits:
        raise InputError(f"{path}: has no rows. Write a line for each image.")
    return splits


def _partition(cell: str) -> str | None:
    try:
        return dict[float, str](enumerate(SPLITS)).get(float(cell.replace(",", ".")))
    except ValueError:
        return SPLIT_NAMES.get(cell.lower())


def _at_random(images: dict[str, Path], config: GeoDataConfig) -> list[Source]:
    held_out = {"test": config.test_share, "validation": config.validation_share}
    counts = {split: max(1, round(share * len(images))) for split, share in held_out.items() if share}
    if sum(counts.values()) < len(images):
        names = random.Random(config.split_seed).sample(sorted(images), len(images))
        chosen = dict(zip(names, (split for split, count in counts.items() for _ in range(count)), strict=False))
        return [Source(path, name, chosen.get(name, "train")) for name, path in images.items()]
    # Too few to share out whole.
    cuts = [0.0, 1 - config.test_share - config.validation_share, 1 - config.test_share, 1.0]
    strips = [
        (split, (cuts[at], cuts[at + 1])) for at, split in enumerate(SPLITS) if split == "train" or held_out[split]
    ]
    return [Source(path, name, split, strip) for name, path in images.items() for split, strip in strips]
