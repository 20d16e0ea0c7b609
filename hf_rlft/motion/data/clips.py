"""The table of captioned clips that every source of motion data becomes."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from datasets import Array2D, Dataset, Features, List, Value

from hf_rlft.data.splits import stream_to_dataset
from hf_rlft.motion.data.skeleton import NUM_FEATURES

FRAMES_PER_CODE = 4

COLUMNS = Features(
    {
        "id": Value("string"),
        "captions": List(Value("string")),
        # Each caption as `lemma/POS` words, which the published evaluator reads. Empty where the source has none.
        "tagged_captions": List(Value("string")),
        "features": Array2D((None, NUM_FEATURES), "float32"),
    }
)


def to_dataset(rows: Iterable[dict[str, Any]]) -> Dataset:
    """Make a table as wide as its first clip's features."""
    rows = iter(rows)
    first = list(islice(rows, 1))
    width = np.shape(first[0]["features"])[1] if first else NUM_FEATURES
    columns = Features({**COLUMNS, "features": Array2D((None, width), "float32")})
    return stream_to_dataset(chain(first, rows), columns)


def iter_features(clips: Dataset) -> Iterator[np.ndarray]:
    """Yield each clip's features `(T, D)`, cut to a whole number of codes."""
    for row in clips.select_columns("features").with_format("numpy"):
        features = np.array(row["features"], dtype=np.float32)
        yield features[: len(features) // FRAMES_PER_CODE * FRAMES_PER_CODE]
