"""Writing a dataset's rows without holding them all in memory."""

import mmap
import tempfile
import uuid
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features
from datasets.arrow_writer import ArrowWriter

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
