"""Reading CSV and TSV files as people and spreadsheets save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode

from hf_rlft.data.textfiles import MAX_LINE_LENGTH, iter_lines, require_size
from hf_rlft.errors import InputError

# As many as Excel has.
MAX_COLUMNS = 16_384

# Each is a separator, and whether cells may be in quotes. Many programs write TSV with no quoting.
_DIALECTS = (("\t", True), ("\t", False), (",", True), (";", True), ("|", True))
_ROWS_SAMPLED = 200


class _BrokenQuotes(InputError):
    """Under another dialect, the same file may be sound."""


def read_table(path: Path, columns: Collection[str] = ()) -> list[tuple[int, dict[str, str]]]:
    """Return all the rows of `iter_table`."""
    require_size(path)
    return list(iter_table(path, columns))


def iter_table(path: Path, columns: Collection[str] = ()) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row below the header, with the line on which it starts.

    Cells are stripped, and a row has every column. Column names are in lower case, with `_` between their words: `Start
    (s)` is `start_s`. A column with no name is `column_N`. Blank rows and a title above the header are passed over.

    Args:
        columns: Names that the header may hold. They tell it from a title that has as many cells.
    """
    # `csv.Sniffer` is misled by a title, and by cells full of prose.
    found = [(*_find_header(path, *dialect, columns), *dialect) for dialect in _DIALECTS]
    _, header_line, separator, quoted = max(found, key=lambda candidate: candidate[0])
    if separator == "\t":
        # A quote is plain text, unless all those in the file pair up.
        quoted = False
        with suppress(_BrokenQuotes):
            deque(_parse(path, separator, quoted=True), maxlen=0)
            quoted = True
    rows = dropwhile(lambda row: row[0] < header_line, _parse(path, separator, quoted))
    header_line, header = next(rows, (0, []))
    if not header:
        raise InputError(f"{path}: the table is empty. Write a header, and a row below it.")
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{path}, line {header_line}: has over {MAX_COLUMNS:,} columns. Write one row on each line.")
    names = [column_name(cell) or f"column_{number}" for number, cell in enumerate(header, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are called '{repeated[0]}'. Rename one.")
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        # Tables that were joined end to end repeat their header.
        if cells != header:
            yield line, dict(zip(names, cells + [""] * len(names), strict=False))


def _parse(path: Path, separator: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not blank, each with its first line."""
    # The limit also stops a quote that is never closed from taking in the rest of the file.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines, quote = (f"{line}\n" for _, line in iter_lines(path)), '"' if quoted else None
    reader, start = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as cause:
        advice = 'Put the whole cell in quotes, and write a quote inside it as "".'
        raise _BrokenQuotes(f"{path}, line {start}: a cell's quotes do not pair up ({cause}). {advice}") from None


def _find_header(path: Path, separator: str, quoted: bool, columns: Collection[str]) -> tuple[tuple[float, ...], int]:
    """Return how well a dialect fits the first rows, and the line of the header under that dialect."""
    rows = list[tuple[int, list[str]]]()
    with suppress(_BrokenQuotes):
        rows.extend(islice(_parse(path, separator, quoted), _ROWS_SAMPLED))
    # Excel's way to name the separator.
    if is_declared := next(iter_lines(path), (1, ""))[1].strip('"').lower() == f"sep={separator}":
        del rows[:1]
    if not rows:
        return (is_declared, 0, 0, 0), 1 + is_declared
    # A document is no name, and taking it apart would be slow.
    known = [sum(len(cell) < 1000 and column_name(cell) in columns for cell in row[:MAX_COLUMNS]) for _, row in rows]
    filled = [sum(map(bool, cells)) for _, cells in rows]
    # One known name could be a title such as "Captions". With none, a title is a row that is mostly empty.
    counts, least = (known, min(2, max(known))) if any(known) else (filled, mode(reversed(filled)) // 2 + 1)
    start = next(number for number, count in enumerate(counts) if count >= least)
    line, header = rows[start]
    as_wide = sum(len(cells) == len(header) > 1 for _, cells in rows[start:]) / len(rows)
    return (is_declared, known[start], as_wide, len(header)), line


@lru_cache(maxsize=1024)
def column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))
