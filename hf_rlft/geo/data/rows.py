"""Prepared data, which has a row for each image."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from datasets import Features, LargeList, List, Value
from PIL import Image
from torch import Tensor

from hf_rlft.geo.data.embedding import Embedder, describe
from hf_rlft.geo.data.images import Lattice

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
)
_PREVIEW_PATCH_SIZE = 32


def image_row(
    name: str,
    lattice: Lattice,
    blank: np.ndarray,
    embedder: Embedder,
    grid_size: int,
    goals: Sequence[tuple[str, int, Tensor]] = (),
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
        "blank": blank.flatten(),
        "goal_kinds": [kind for kind, _, _ in goals],
        "goal_patches": [patch for _, patch, _ in goals],
        "goal_features": [number for _, _, features in goals for number in features.tolist()],
        "preview": preview.getvalue(),
        "settings": describe(embedder.config, grid_size),
    }


def read_preview(preview: bytes, rows: int) -> Lattice:
    image = Image.open(io.BytesIO(preview), formats=["JPEG"])
    return Lattice.cut(image, image.height // rows, None)
