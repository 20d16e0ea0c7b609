"""Prepared data, which has a row for each dialog."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from datasets import Dataset, Features, LargeList, List, Value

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


@dataclass
class RegionSettings:
    """What a region's features are. Prepared data and models carry it.

    Attributes:
        categories: Names for the first features, if those are a category's.
        encoder: The vision model that made them, if they did not come from a file.
    """

    size: int
    categories: list[str] = field(default_factory=list)
    encoder: str | None = None
    grid_size: int | None = None
    image_size: int | None = None

    def require_same(self, other: "RegionSettings", own_name: str, other_name: str) -> None:
        # Not the encoder's name, since its folder may move.
        for name in ("size", "grid_size", "image_size"):
            if (own := getattr(self, name)) != (theirs := getattr(other, name)):
                raise InputError(
                    f"{own_name} has regions whose `{name}` is {own}, but {other_name} has {theirs}. "
                    "Use features that were made in the same way."
                )
        if self.categories and other.categories and self.categories != other.categories:
            raise InputError(f"{own_name} has other categories than {other_name}. Use the same `categories.json`.")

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
