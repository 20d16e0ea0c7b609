"""Making a dataset's splits: their names, sharing examples out among them, and writing their rows."""

import mmap
import tempfile
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, Features
from datasets.arrow_writer import ArrowWriter

from hf_rlft.errors import InputError, suggest

SPLITS = ("train", "validation", "test")
# What people call each of them, in lower case.
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def check_split(name: str) -> str:
    split = {"val": "validation"}.get(name.lower(), name.lower())
    if split not in SPLITS:
        raise InputError(f"split: there is no split '{name}'. {suggest(name, SPLITS)}")
    return split


def require_splits(splits: DatasetDict, names: set[str], source: object) -> None:
    for name in sorted(names):
        if name not in splits or len(splits[name]) == 0:
            raise InputError(f"{source}: the '{name}' split is missing or empty. Add examples to it.")


# A batch is written once it reaches either, since one row can hold a whole aerial image.
_BATCH_ROWS = 256
_BATCH_BYTES = 8 * 2**20


def stream_to_dataset(rows: Iterable[dict[str, Any]], columns: Features) -> Dataset:
    """Stream rows to a temporary file and map it. `from_generator` would cache, and miss a change to the files.

    The file has no name, so its space is freed with the dataset, or however the process ends. `datasets` therefore
    takes the rows to be in memory: `map` keeps its result there, and a worker that is spawned, not forked, gets a copy.
    """
    fingerprint = uuid.uuid4().hex
    with tempfile.TemporaryFile(prefix="hf-rlft-") as file:
        with ArrowWriter(features=columns, stream=file, writer_batch_size=_BATCH_ROWS) as writer:
            held = 0
            for row in rows:
                writer.write(row)
                if (held := held + sum(map(_size, row.values()))) >= _BATCH_BYTES:
                    writer.write_examples_on_file()
                    held = 0
            writer.finalize(close_stream=False)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return Dataset(pa.ipc.open_stream(pa.py_buffer(mapped)).read_all(), fingerprint=fingerprint)


def _size(value: Any) -> int:
    """Return a cell's bytes, roughly."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, list | tuple):
        return len(value) * _size(value[0]) if value else 0
    return len(value) if isinstance(value, str | bytes) else 8


def check_shares(validation_share: float, test_share: float) -> None:
    if min(validation_share, test_share) < 0 or validation_share + test_share >= 1:
        raise InputError("`validation_share` and `test_share` must be 0 or more, and add up to less than 1.")


def assign_splits(count: int, shares: Mapping[str, float], least: int) -> list[str]:
    """Return a split for each of `count` shuffled examples: those of `shares` in their order, then `train`.

    A split with a share gets at least `least` examples, as far as that leaves one to train on.
    """
    held_out = [split for split, share in shares.items() if share for _ in range(max(least, round(share * count)))]
    return (held_out[: count - 1] + ["train"] * count)[:count]
