"""The table of captioned clips that every source becomes."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from datasets import Array2D, Dataset, Features, List, Value

from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.errors import prefixed
from hf_rlft.motion.data.clips import mirror_features, mirror_ids, mirror_words
from hf_rlft.motion.data.skeleton import NUM_FEATURES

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


def with_mirrors(clips: Dataset) -> Dataset:
    """Return the clips, each followed by its left-right mirror unless that is among them already.

    The mirror of the clip `ID` is `MID`. Its x is negated, and its joints swap sides. In its captions, "left" and
    "right" are swapped, as are "clockwise" and "counterclockwise".

    The result is for training, and has no `lemma/POS` words. To measure mirrors with the published evaluator, which
    reads those words, use `load_data(source, mirror=True)`.
    """
    listed = {clip_id.lower() for clip_id in clips["id"]}

    def rows() -> Iterator[dict[str, Any]]:
        for name, captions, row in zip(clips["id"], clips["captions"], clips.with_format("numpy"), strict=True):
            clip = {"id": name, "captions": captions, "tagged_captions": [], "features": row["features"]}
            yield clip
            if listed.isdisjoint(mirror_ids(name)):
                with prefixed(f"Clip '{name}' cannot be mirrored."):
                    features = mirror_features(row["features"])
                yield clip | {"id": f"M{name}", "captions": list(map(mirror_words, captions)), "features": features}

    return to_dataset(rows())
