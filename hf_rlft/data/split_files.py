"""Finding the splits among a user's files, and reading their rows whatever the format."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.data.splits import SPLIT_NAMES
from hf_rlft.data.tables import iter_table
from hf_rlft.errors import InputError

# Where a row came from, and the row.
Located = tuple[str, Any]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def split_named(name: str) -> str | None:
    """Return the split that a name such as `samsum-Train-00001` speaks of, if it speaks of just one."""
    found = {SPLIT_NAMES[word] for word in re.findall(r"[a-z]+", name.lower()) if word in SPLIT_NAMES}
    return found.pop() if len(found) == 1 else None


def find_splits(path: Path) -> tuple[dict[str, list[Path]], list[str]]:
    """Return each split's files, and a line about each file that looks like data but is left out."""
    if path.is_file():
        return {split_named(path.stem) or "train": [path]}, []
    splits: dict[str, list[Path]] = {}
    others, unreadable = [], []
    for child in _in_order(path):
        files = list(filter(_is_data, _in_order(child))) if child.is_dir() else [child] * _is_data(child)
        if files and (split := split_named(child.name)):
            splits.setdefault(split, []).extend(files)
        elif child.is_file():
            others += files
            unreadable += [f"{child}, whose format cannot be read"] if split_named(child.name) else []
    if not splits and len(others) == 1:
        return {"train": others}, unreadable
    if not splits:
        raise InputError(
            f"{path}: no file or folder is named for a split. Call them train, validation and test, "
            f"ending in one of {', '.join(SUFFIXES)}; or name a single file."
        )
    for split, files in splits.items():
        if len(kinds := {file.suffix.lower(): file for file in files}) > 1:
            first, second, *_ = kinds.values()
            raise InputError(f"{first} and {second} could both be the '{split}' split. Move one of them away.")
    return splits, [f"{other}, whose name is of no split" for other in others] + unreadable


def read_rows(path: Path, columns: Collection[str]) -> Iterator[Located]:
    """Yield a file's rows. One that cannot be parsed is an `InputError` in its place."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: '{suffix}' files cannot be read. Use one of {', '.join(SUFFIXES)}.")
    if suffix in (".csv", ".tsv"):
        yield from ((f"{path}, line {line}", row) for line, row in iter_table(path, columns))
    elif suffix == ".parquet":
        yield from _parquet_rows(path)
    else:
        yield from read_json_rows(path)


def _parquet_rows(path: Path) -> Iterator[Located]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(batch_size=256) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: not a Parquet file that can be read ({error}). Save it again.") from None


def _is_data(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in SUFFIXES


def _in_order(folder: Path) -> list[Path]:
    """Return what is not hidden, with 2.json before 10.json."""
    children = (child for child in folder.iterdir() if not child.name.startswith("."))
    return sorted(children, key=lambda child: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), child.name))
