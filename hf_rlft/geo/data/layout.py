"""Finding the images in a folder, the split of each, and the goals that a table places on them."""

import logging
import os
import random
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from hf_rlft.data.splits import SPLIT_NAMES, SPLITS, assign_splits
from hf_rlft.data.tables import read_table
from hf_rlft.data.textfiles import name_key, plain_phrase
from hf_rlft.errors import InputError, first_few, suggest
from hf_rlft.geo.data.images import SUFFIXES
from hf_rlft.geo.data.settings import GeoDataConfig

logger = logging.getLogger(__name__)

# Notes, tables and georeferencing, which nobody expects to be searched.
_COMPANIONS = ("", ".md", ".txt", ".csv", ".tsv", ".json", ".yaml", ".xml", ".tfw", ".jgw", ".pgw", ".prj", ".db")
GOAL_KINDS = ("photo", "text")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ \xa0\u202f](?=\d{3}(?!\d))")
# 1,200 and 1.200 each mean two things, by the writer's country.
_AMBIGUOUS = re.compile(r"[1-9]\.\d{3}|\d+,\d{3}")


@dataclass(frozen=True)
class Source:
    """An image, or with `strip` the part of its longer side between two fractions.

    Attributes:
        other_date: The name and the path of the capture that its goals are cut from, if that is another.
    """

    path: Path
    name: str
    split: str
    strip: tuple[float, float] | None = None
    other_date: tuple[str, Path] | None = None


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
    """Finds the image that a table means: by its path or its file name, with or without the extension.

    Args:
        stand_ins: The image to give in place of each of some others.
    """

    def __init__(self, images: dict[str, Path], stand_ins: dict[str, str] | None = None) -> None:
        self._stand_ins = stand_ins or {}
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
        if len(names := {self._stand_ins.get(name, name) for name in names}) > 1:
            raise InputError(
                f"{where}: '{cell}' could be {first_few(sorted(names))}. Write its path within the folder."
            )
        return min(names)


def find_pairs(images: dict[str, Path], dates: list[str | int]) -> dict[str, str]:
    """Return the later image of each earlier one. Their paths differ in a date's folder, and perhaps the extension."""
    wanted = [str(date).lower() for date in dates]
    captures: dict[tuple[str, ...], dict[int, str]] = defaultdict(dict)
    for name in images:
        parts = list(Path(name.lower()).with_suffix("").parts)
        if places := [place for place, part in enumerate(parts[:-1]) if part in wanted]:
            date = wanted.index(parts.pop(places[-1]))
            if (taken := captures[tuple(parts)].setdefault(date, name)) != name:
                raise InputError(f"{images[taken]} and {images[name]} are of one ground and date. Keep one of them.")
    pairs = {found[0]: found[1] for found in captures.values() if len(found) == 2}
    if not pairs and len({date for found in captures.values() for date in found}) == 2:
        raise InputError(
            f"No image in {dates[0]}/ has one of its name in {dates[1]}/. Give each pair one file name, or, if they do "
            "not show the same ground, set `dates: []`."
        )
    if not pairs and dates and dates != GeoDataConfig().dates:
        raise InputError(f"dates: the images are not in folders named both {dates[0]} and {dates[1]}. Correct them.")
    if pairs and (alone := [name for found in captures.values() if len(found) == 1 for name in found.values()]):
        logger.warning("%d images have no other date, so hold their own goals: %s", len(alone), first_few(alone))
    if not pairs and dates:
        _warn_of_twin_folders(images)
    return pairs


def _warn_of_twin_folders(images: dict[str, Path]) -> None:
    stems = defaultdict(set)
    for path in map(Path, images):
        stems[path.parent.name].add(path.stem)
    if len(stems) == 2 and len(set(map(frozenset, stems.values()))) == 1 and not stems.keys() & SPLIT_NAMES.keys():
        logger.warning(
            "%s/ and %s/ hold images of the same names. If they show the same ground, set `dates: [%s, %s]`, or it "
            "will leak between the splits. If not, set `dates: []`.",
            *sorted(stems) * 2,
        )


def split_images(source: Path, images: dict[str, Path], config: GeoDataConfig) -> tuple[list[Source], list[str]]:
    """Both dates of a pair go to one split, and each is searched. Also returns a line about images in no split."""
    pairs = find_pairs(images, config.dates)
    earlier_of = {later: earlier for earlier, later in pairs.items()}
    grounds, sources = {name: path for name, path in images.items() if name not in earlier_of}, []
    found, lines = _split(source, grounds, ImageNames(images, earlier_of), config)
    for ground in found:
        if (later := pairs.get(ground.name)) is None:
            sources.append(ground)
        else:
            sources.append(replace(ground, other_date=(later, images[later])))
            sources.append(replace(ground, name=later, path=images[later], other_date=(ground.name, ground.path)))
    return sources, lines


def _split(
    source: Path, images: dict[str, Path], names: ImageNames, config: GeoDataConfig
) -> tuple[list[Source], list[str]]:
    """Split by a table, or else by folders, or else at random."""
    if config.split_table:
        splits = _from_table(find_table(config.split_table, source), names)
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
    if sum(max(1, round(share * len(images))) for share in held_out.values() if share) < len(images):
        names = random.Random(config.split_seed).sample(sorted(images), len(images))
        chosen = dict(zip(names, assign_splits(len(images), held_out, least=1), strict=True))
        return [Source(path, name, chosen[name]) for name, path in images.items()]
    # Too few to share out whole.
    cuts = [0.0, 1 - config.test_share - config.validation_share, 1 - config.test_share, 1.0]
    strips = [
        (split, (cuts[at], cuts[at + 1])) for at, split in enumerate(SPLITS) if split == "train" or held_out[split]
    ]
    return [Source(path, name, split, strip) for name, path in images.items() for split, strip in strips]


@dataclass(frozen=True)
class Goal:
    """`content` is a text or a photo's path. `point` is in pixels from the top left, or `None` for the centre."""

    kind: str
    content: str
    point: tuple[float, float] | None
    where: str


def read_goals(path: Path, names: ImageNames) -> dict[str, list[Goal]]:
    """Return the goals of each image, by its name."""
    goals: dict[str, list[Goal]] = defaultdict(list)
    for line, row in read_table(path, ("image", "image_id", "x", "y", *GOAL_KINDS)):
        where = f"{path}, line {line}"
        if (image := row.get("image", row.get("image_id"))) is None or row.keys().isdisjoint(GOAL_KINDS):
            raise InputError(f"{path}: has the columns {', '.join(row)}. It needs `image`, and `photo` or `text`.")
        if not (contents := {kind: row[kind] for kind in GOAL_KINDS if row.get(kind)}):
            raise InputError(f"{where}: has neither a photo nor a text. Add one, or delete the line.")
        if "photo" in contents:
            contents["photo"] = str(path.parent / contents["photo"].replace("\\", "/"))
        if "text" in contents:
            contents["text"] = plain_phrase(contents["text"], where)
        point = _point(row.get("x", ""), row.get("y", ""), where)
        goals[names.find(image, where)] += [Goal(kind, content, point, where) for kind, content in contents.items()]
    if not goals:
        raise InputError(f"{path}: has no rows. Write a line for each goal.")
    return goals


def _point(x: str, y: str, where: str) -> tuple[float, float] | None:
    if not x and not y:
        return None
    x, y = (_THOUSANDS_SPACE.sub("", cell) for cell in (x, y))
    if not all(_NUMBER.fullmatch(cell) and not _AMBIGUOUS.fullmatch(cell) for cell in (x, y)):
        raise InputError(f"{where}: x is '{x[:40]}' and y is '{y[:40]}'. Write both in pixels, such as 1200 or 37.5.")
    return float(x.replace(",", ".")), float(y.replace(",", "."))
