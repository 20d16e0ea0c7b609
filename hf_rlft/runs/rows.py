"""Making a dataset of rows that need not fit in memory."""

import atexit
import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from datasets import Dataset, Features
from datasets.arrow_writer import ArrowWriter


def stream_to_dataset(rows: Iterable[dict[str, Any]], columns: Features) -> Dataset:
    """Stream rows to a temporary file and map it. `from_generator` would cache, and miss a change to the files."""
    folder = Path(tempfile.mkdtemp(prefix="hf-rlft-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = str(folder / "rows.arrow")
    with ArrowWriter(features=columns, path=path, writer_batch_size=256, fingerprint=uuid.uuid4().hex) as writer:
        for row in rows:
            writer.write(row)
        writer.finalize()
    return Dataset.from_file(path)
