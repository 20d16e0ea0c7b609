"""A `datasets` table with a row for each episode."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, load_from_disk
from pyarrow import parquet

from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.checking import Logged
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.rows import to_data
from hf_rlft.runs.system import Data

SUFFIXES = (".parquet", ".jsonl")
_COLUMNS = ("observations", "actions", "rewards")
_ENDINGS = ("terminations", "terminals", "dones")

# Where each row is, and the row or why it cannot be parsed.
Rows = Iterator[tuple[str, Any]]


def read_episodes(path: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    """Read a Parquet or JSONL file, or the folder of `Dataset.save_to_disk`."""
    return _from_rows(_file_rows(path), path, skip_invalid, config)


def convert(splits: DatasetDict, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    if "train" not in splits and len(splits) != 1:
        raise InputError(f"The table has the splits {list(splits)}. Name the one to learn from `train`.")
    name = "train" if "train" in splits else next(iter(splits))
    data = _from_rows(_dataset_rows(splits[name], f"The '{name}' split"), "The table", skip_invalid, config)
    unused = [f"the '{other}' split, since models are measured on fresh episodes." for other in splits if other != name]
    return Data(data.splits, data.left_out + unused)


def _from_rows(rows: Rows, source: object, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    leading = []
    for place, row in rows:
        leading.append((place, row))
        if isinstance(row, dict):
            break
    if not leading:
        raise InputError(f"{source} has no rows. Give it one for each episode.")
    named = row.get("env_id") if isinstance(row, dict) else None
    # A wrong column says more than a missing environment would.
    if isinstance(first := _logged(*leading[0], named), InputError) and not skip_invalid:
        raise first
    episodes = (_logged(place, row, named) for place, row in chain(leading, rows))
    return to_data(episodes, config.environment(source, named and str(named)), source, skip_invalid, config)


def _logged(place: str, row: Any, env_id: Any) -> Logged | InputError:
    if not isinstance(row, dict):
        return row if isinstance(row, InputError) else InputError(f"{place}: write an episode as an object.")
    if missing := [column for column in _COLUMNS if column not in row]:
        return InputError(f"{place} has no `{missing[0]}`. A row is an episode, with lists named {_COLUMNS}.")
    if row.get("env_id") != env_id:
        return InputError(f"{place} is of {row.get('env_id')}, but the first row is of {env_id}. Keep to one.")
    if not isinstance(row["rewards"], list | None):
        return InputError(f"{place} holds a single step. Group the steps, so that each row is a whole episode.")
    endings = next((row[name] for name in _ENDINGS if name in row), False)
    return Logged(place, row["observations"], row["actions"], row["rewards"] or [], bool(np.any(endings)))


def _dataset_rows(table: Dataset, source: object) -> Rows:
    used = [name for name in table.column_names if name in (*_COLUMNS, *_ENDINGS, "env_id")]
    for number, row in enumerate(table.select_columns(used or table.column_names).with_format(None)):
        yield f"{source}, row {number}", row


def _file_rows(path: Path) -> Rows:
    try:
        if path.is_dir():
            yield from _dataset_rows(load_from_disk(str(path)), path)
        elif path.suffix.lower() == ".jsonl":
            yield from read_json_rows(path)
        else:
            rows = (row for batch in parquet.ParquetFile(path).iter_batches(batch_size=16) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Save or copy it again.") from None
