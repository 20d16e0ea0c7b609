"""Reading CSV and TSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from hf_rlft.errors import InputError
from hf_rlft.textfiles import read_text

_SEPARATORS = "\t,;|"
_ROWS_SAMPLED = 200

_Row = tuple[int, list[str]]


class _Reading(NamedTuple):
    """A file's rows under one separator, up to the first that is broken."""

    separator: str
    rows: list[_Row]
    broken_line: int | None


def read_table(path: Path, columns: Collection[str] = ()) -> list[tuple[int, dict[str, str]]]:
    """Return each row below the header, with the line on which it starts.

    Cells are stripped, and a row has every column. Column names are in lower case, with `_` between their words: `Start
    (s)` is `start_s`. A column with no name is `column_N`. Blank rows and a title above the header are passed over.

    Args:
        columns: Names that the header may hold. They tell it from a title that has as many cells.
    """
    text = read_text(path)
    # Excel's way to name the separator.
    declared = re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE)
    if declared and declared[1] in _SEPARATORS:
        readings = [_parse("\n" + text[declared.end() :], declared[1])]
    else:
        readings = [_parse(text, separator) for separator in _SEPARATORS]
    separator, rows, broken_line = max(readings, key=lambda reading: _fit(reading, columns))
    if broken_line is not None:
        raise InputError(
            f"{path}, line {broken_line}: a cell's quotes do not pair up. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        )
    if not rows:
        raise InputError(f"{path}: the table is empty. Write a header, and a row below it.")

    (header_line, header), *body = rows[_find_header(rows, columns) :]
    names = [_column_name(cell) or f"column_{number}" for number, cell in enumerate(header, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are called '{repeated[0]}'. Rename one.")
    table = []
    for line, cells in body:
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        # Tables that were joined end to end repeat their header.
        if cells != header:
            table.append((line, dict(zip(names, cells + [""] * len(names), strict=False))))
    return table


def _parse(text: str, separator: str, quoted: bool = True) -> _Reading:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows, line = [], 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        # Many programs write TSV with no quoting, so a quote there can be plain text.
        return (
            _parse(text, separator, quoted=False) if separator == "\t" and quoted else _Reading(separator, rows, line)
        )
    return _Reading(separator, rows, None)


def _fit(reading: _Reading, columns: Collection[str]) -> tuple[int, float, int]:
    """Rank a separator by the known names in its header, then by the rows that are as wide as that header."""
    rows = reading.rows[:_ROWS_SAMPLED]
    if not rows:
        return 0, 0.0, 0
    start = _find_header(rows, columns)
    header = rows[start][1]
    even = sum(len(cells) == len(header) for _, cells in rows[start:]) / len(rows) if len(header) > 1 else 0.0
    return _known(header, columns), even, len(header)


def _find_header(rows: list[_Row], columns: Collection[str]) -> int:
    sample = [cells for _, cells in rows[:_ROWS_SAMPLED]]
    known = [_known(cells, columns) for cells in sample]
    if max(known):
        # One known name could be a title such as "Captions".
        return next(number for number, count in enumerate(known) if count >= min(2, max(known)))
    filled = [sum(map(bool, cells)) for cells in sample]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    return next(number for number, count in enumerate(filled) if 2 * count > usual)


def _known(cells: list[str], columns: Collection[str]) -> int:
    return sum(_column_name(cell) in columns for cell in cells) if columns else 0


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))
