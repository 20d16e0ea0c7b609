"""The table that gives a folder's BVH files their captions, and perhaps time ranges and splits."""

import re
from pathlib import Path
from typing import NamedTuple

from hf_rlft.data.splits import SPLIT_NAMES
from hf_rlft.data.tables import read_table
from hf_rlft.data.textfiles import plain_phrase
from hf_rlft.errors import InputError

# The names that each column goes by, the likeliest first.
_FILE = ["file", "filename", "file_name", "bvh", "bvh_file", "file_path", "filepath", "path", "clip", "motion", "take"]
_FILE += ["name", "id"]
_CAPTION = ("caption", "captions", "text", "description", "sentence", "prompt", "annotation", "label")
_UNITS = ("", "_s", "_sec", "_secs", "_seconds", "_time", "_time_s")
_START = (*(f"start{unit}" for unit in _UNITS), "begin", "from")
_END = (*(f"end{unit}" for unit in _UNITS), "stop", "to")
_SPLIT = ("split", "set", "subset")
_HEADER = "Begin the table with the header `file,caption`, and add `start,end` in seconds or `split` if you need them."


class Entry(NamedTuple):
    """One row. `end` is `None` for the end of the file, and `split` where the table has no such column."""

    where: str
    file: str
    captions: list[str]
    start: float
    end: float | None
    split: str | None


def find_table(folder: Path) -> Path:
    tables = sorted(path for path in folder.iterdir() if is_table(path) and not path.name.startswith((".", "~")))
    named = [path for path in tables if path.stem.lower() in ("captions", "metadata")]
    if len(candidates := named or tables) == 1:
        return candidates[0]
    if not candidates:
        raise InputError(f"{folder}: holds BVH files, but no table of their captions. Add captions.csv. {_HEADER}")
    names = ", ".join(path.name for path in candidates)
    raise InputError(f"{folder}: holds several tables ({names}). Name the one with the captions as `captions`.")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv") or path.name.lower() == "captions.txt"


def read_entries(path: Path) -> tuple[list[Entry], list[str]]:
    """Return the rows that can be used, and what is wrong with each of the others."""
    rows = read_table(path, columns=(*_FILE, *_CAPTION, *_START, *_END, *_SPLIT))
    if not rows:
        raise InputError(f"{path}: has no row below its header. {_HEADER}")
    columns = list(rows[0][1])
    file, start, end, split = (
        next((name for name in names if name in columns), None) for names in (_FILE, _START, _END, _SPLIT)
    )
    numbered = ([column for column in columns if re.fullmatch(rf"{name}(_?\d+)?", column)] for name in _CAPTION)
    captions = next(filter(None, numbered), [])
    if not file or not captions:
        missing = "caption" if file else "file"
        raise InputError(f"{path}: has no '{missing}' column among {', '.join(columns)[:200]}. {_HEADER}")
    for column in columns:
        # Passing over such a column would put a part's caption on the whole file.
        edge = re.search(r"(?:^|_)(start|end)(?:_?(?:frame|ms|time)|$)", column)
        if edge and not (start if edge[1] == "start" else end):
            raise InputError(f"{path}: the column '{column}' is not read. Give times in seconds, as `start` and `end`.")

    def entry(where: str, row: dict[str, str]) -> Entry:
        texts = [" ".join(plain_phrase(row[column], where).split()) for column in captions if row[column]]
        if not row[file] or not texts:
            raise InputError(
                f"{where}: the {'caption' if row[file] else 'file'} is empty. Write one, or delete the row."
            )
        begins, ends = (_seconds(where, row[column]) if column else 0.0 for column in (start, end))
        if 0 < ends <= begins:
            raise InputError(f"{where}: ends at {ends:g} seconds, but starts at {begins:g}. Correct the times.")
        if split and row[split].lower() not in SPLIT_NAMES:
            raise InputError(f"{where}: '{row[split][:40]}' is not a split. Write train, validation or test.")
        return Entry(where, row[file], texts, begins, ends or None, SPLIT_NAMES[row[split].lower()] if split else None)

    entries, invalid = [], []
    for line, row in rows:
        try:
            entries.append(entry(f"{path}, line {line}", row))
        except InputError as error:
            invalid.append(str(error))
    return entries, invalid


def _seconds(where: str, cell: str) -> float:
    """Read `1.5`, `1,5`, `1.5 s` or `0:01.5`. An empty cell is 0."""
    if cell.lower() in ("", "nan", "na", "n/a", "null", "none", "-"):
        return 0.0
    time = re.fullmatch(r"\+?((?:\d{1,4}:){0,2})((?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d\d?)?)\s*s?", cell[:40].lower())
    if not time:
        raise InputError(f"{where}: '{cell[:40]}' is not a time. Write seconds, such as 1.5, or leave it empty.")
    parts = [*time[1].split(":")[:-1], time[2].replace(",", ".")]
    return sum(float(part) * 60**place for place, part in enumerate(reversed(parts)))
