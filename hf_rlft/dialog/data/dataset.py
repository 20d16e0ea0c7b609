"""Prepared data, which has a row for each dialog, and the made-up world `drawn`.

That world has a few things placed in a scene, a caption that names one, and talk that is mostly idle.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, Features, LargeList, List, Value
from torch import Tensor

from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.errors import InputError

# The lists have an entry for each round. What a round lacks is empty, and its `gt_index` is −1.
# `regions` are the real ones, at length 1 and flattened, and `target` is their mean.
COLUMNS = Features(
    image_id=Value("int64"),
    caption=Value("string"),
    questions=List(Value("string")),
    answers=List(Value("string")),
    options=List(List(Value("string"))),
    gt_index=List(Value("int32")),
    relevance=List(List(Value("float32"))),
    regions=LargeList(Value("float16")),
    target=List(Value("float32")),
    settings=Value("string"),
)
TEXT_COLUMNS = ["caption", "questions", "answers"]

DRAWN = "drawn"
BOX_SIZE = 4
THINGS = ["cat", "dog", "bird", "tree", "car", "boat", "kite", "chair", "ball", "horse"]
_SIZES = {"train": 2000, "validation": 200, "test": 500}
_ROUNDS = 5
_IDLE_SHARE = 0.7
# No answer to these depends on the scene.
_IDLE = {
    "is it sunny": ["yes", "no", "i can't tell"],
    "is it daytime": ["yes", "yes it is", "no"],
    "is the picture in color": ["yes", "yes it is"],
    "what is the weather like": ["sunny", "cloudy", "i can't tell"],
    "does it look old": ["no", "not really", "maybe"],
    "what color is the sky": ["blue", "grey", "white"],
}
_ANSWERS = sorted({*"123456", "none", *(answer for answers in _IDLE.values() for answer in answers)})


@dataclass
class RegionSettings:
    """What a region's features are. Prepared data and models carry it.

    Attributes:
        categories: Names for the first features, if those are a category's.
        encoder: The vision model that made them, if they did not come from a file.
        grid_size: The `regions_per_side` of `prepare`, under the name that stored files give it.
    """

    size: int
    categories: list[str] = field(default_factory=list)
    encoder: str | None = None
    grid_size: int | None = None
    image_size: int | None = None

    def require_same(self, other: "RegionSettings", subject: str, other_subject: str) -> None:
        # Not the encoder's name, since its folder may move.
        for name, shown in (("size", "size"), ("grid_size", "regions_per_side"), ("image_size", "image_size")):
            if (ours := getattr(self, name)) != (theirs := getattr(other, name)):
                raise InputError(
                    f"{subject} has regions whose `{shown}` is {ours}, but {other_subject} has {theirs}. "
                    "Use features that were made in the same way."
                )
        if self.categories and other.categories and self.categories != other.categories:
            raise InputError(f"{subject} has other categories than {other_subject}. Use the same `categories.json`.")

    def objects_in(self, regions: np.ndarray) -> list[str]:
        """Name each region, if categories have names."""
        return [self.categories[region[: len(self.categories)].argmax()] for region in regions if self.categories]


def settings_of(dialogs: Dataset) -> RegionSettings:
    return RegionSettings(**json.loads(dialogs["settings"][0]))


def unit_regions(features: np.ndarray, origin: object) -> np.ndarray:
    """Return the rows that are not padding, at length 1, from `(K, D)` or a whole image's `(D,)`."""
    if features.dtype.kind not in "biuf" or features.ndim not in (1, 2):
        raise InputError(f"{origin}: found {features.dtype} of shape {features.shape}. Give numbers, a row a region.")
    regions = np.atleast_2d(features).astype(np.float64)
    if not np.isfinite(regions).all():
        raise InputError(f"{origin}: the features hold NaN or infinity. Extract them again.")
    lengths = np.linalg.norm(regions, axis=1)
    if not lengths.any():
        raise InputError(f"{origin}: the image has no features, as all its regions are zero. Extract them again.")
    return (regions[lengths > 0] / lengths[lengths > 0, None]).astype(np.float16)


def with_regions(dialog: dict[str, Any], regions: np.ndarray, settings: RegionSettings) -> dict[str, Any]:
    target = regions.astype(np.float32).mean(axis=0)
    return {**dialog, "regions": regions.flatten(), "target": target, "settings": json.dumps(vars(settings))}


def regions_of(row: dict[str, Any], settings: RegionSettings) -> np.ndarray:
    return np.asarray(row["regions"], np.float32).reshape(-1, settings.size)


def targets_of(dialogs: Dataset) -> np.ndarray:
    return dialogs.select_columns("target").with_format("numpy")[:]["target"]


def texts_of(row: dict[str, Any]) -> list[str]:
    """Return the turns of a row of prepared data."""
    return [row["caption"], *chain.from_iterable(zip(row["questions"], row["answers"], strict=True))]


def real_regions(regions: Tensor) -> Tensor:
    return (regions != 0).any(dim=-1)


def mean_region(regions: Tensor) -> Tensor:
    """Return what the questioner must guess, `(B, D)`, from unit regions `(B, K, D)`."""
    return regions.sum(dim=-2) / real_regions(regions).sum(dim=-1, keepdim=True)


def check_splits(splits: DatasetDict) -> None:
    """Refuse splits whose regions differ, or that share an image."""
    # By the caption too, since VisDial's own images reuse COCO's ids.
    homes: dict[tuple[int, str], str] = {}
    for split, dialogs in splits.items():
        if len(dialogs):
            settings_of(dialogs).require_same(settings_of(splits["train"]), f"The {split} split", "the train split")
        for image_id, caption in zip(dialogs["image_id"][:], dialogs["caption"][:], strict=True):
            if (home := homes.setdefault((image_id, caption), split)) != split:
                raise InputError(
                    f"Image {image_id} is in both the {home} and the {split} split. Keep it in one. "
                    "VisDial v1.0's train split holds all of v0.9's val split, so do not mix their files."
                )


def objects_of(dialogs: Dataset) -> list[list[str]]:
    """Return the category of every region of each image, or nothing if categories have no names."""
    settings = settings_of(dialogs)
    images = dialogs.select_columns("regions").with_format("numpy") if settings.categories else []
    return [settings.objects_in(regions_of(row, settings)) for row in images]


def drawn_settings() -> RegionSettings:
    return RegionSettings(len(THINGS) + BOX_SIZE, THINGS)


def draw_scene(generator: np.random.Generator, categories: list[str]) -> tuple[str, np.ndarray]:
    """Return a caption, and regions that are each a category and a box: its centre and its size."""
    things = generator.integers(len(categories), size=generator.integers(3, 7))
    boxes = np.hstack([generator.uniform(0.2, 0.8, (len(things), 2)), generator.uniform(0.1, 0.4, (len(things), 2))])
    regions = unit_regions(np.hstack([np.eye(len(categories))[things], boxes]), DRAWN)
    return f"a picture with a {categories[things[0]]}", regions


def drawn_dialogs(sizes: dict[str, int] = _SIZES) -> DatasetDict:
    splits, first = DatasetDict(), 0
    for split, count in sizes.items():
        splits[split] = stream_to_dataset(map(_dialog, range(first, first + count)), COLUMNS)
        first += count
    return splits


def _dialog(image_id: int) -> dict[str, Any]:
    generator, settings = np.random.default_rng(image_id), drawn_settings()
    caption, regions = draw_scene(generator, THINGS)
    counts, talk = Counter(settings.objects_in(regions)), dict[str, str]()
    # When they do ask about a thing, the scripted people go down the list, from the one that the caption names.
    things = islice(cycle(THINGS), THINGS.index(caption.split()[-1]) + 1, None)
    for idle in generator.permutation(list(_IDLE))[:_ROUNDS].tolist():
        if generator.random() < _IDLE_SHARE:
            talk[idle] = str(generator.choice(_IDLE[idle]))
            continue
        thing = next(things)
        if generator.random() < 0.5:
            talk[f"is there a {thing}"] = "yes" if counts[thing] else "no"
        else:
            talk[f"how many {thing}s are there"] = str(counts[thing] or "none")
    rounds = {
        "questions": list(talk),
        "answers": list(talk.values()),
        "options": [_ANSWERS] * _ROUNDS,
        "gt_index": [_ANSWERS.index(answer) for answer in talk.values()],
        "relevance": [[]] * _ROUNDS,
    }
    return with_regions({"image_id": image_id, "caption": caption, **rounds}, regions, settings)
