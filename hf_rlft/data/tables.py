"""Reading CSV and TSV files as people and spreadsheets save them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from hf_rlft.data.textfiles import MAX_LINE_LENGTH, iter_lines, require_size
from hf_rlft.errors import InputError

# As many as Excel has.
MAX_COLUMNS = 16_384

_SEPARATORS = "\t,;|"
# Excel's way to name the separator.
_DECLARATION = re.compile(rf'"?sep=([{_SEPARATORS}])"?', re.IGNORECASE)
_ROWS_SAMPLED = 200
_QUOTING = 'Put the whole cell in quotes, and write a quote inside it as "".'

_Row = tuple[int, list[str]]


class _BrokenQuotes(InputError):
    """Under another separator, the same file may be sound."""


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
    declared = _DECLARATION.fullmatch(next(iter_lines(path), (1, ""))[1])
    separator = declared[1] if declared else max(_SEPARATORS, key=lambda own: _fit(_sample(path, own), columns))
    rows = _parse(path, separator, quoted=separator != "\t" or _has_quoted_cells(path))
    if not (sample := list(islice(rows, _ROWS_SAMPLED))):
        raise InputError(f"{path}: the table is empty. Write a header, and a row below it.")

    (header_line, header), *body = sample[_find_header(sample, columns) :]
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{path}, line {header_line}: has over {MAX_COLUMNS:,} columns. Write one row on each line.")
    names = [_column_name(cell) or f"column_{number}" for number, cell in enumerate(header, start=1)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path}, line {header_line}: two columns are called '{repeated[0]}'. Rename one.")
    for line, cells in chain(body, rows):
        if any(cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}: has {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        # Tables that were joined end to end repeat their header.
        if cells != header:
            yield line, dict(zip(names, cells + [""] * len(names), strict=False))


def _parse(path: Path, separator: str, quoted: bool = True) -> Iterator[_Row]:
    start, length = 1, 0

    def lines() -> Iterator[str]:
        nonlocal length
        for number, line in iter_lines(path):
            # A quote that is never closed would take in the rest of the file.
            if (length := length + len(line) + 1) > MAX_LINE_LENGTH + 1:
                raise _BrokenQuotes(f"{path}, line {start}: a row runs past {MAX_LINE_LENGTH:,} characters. {_QUOTING}")
            yield "\n" if number == 1 and _DECLARATION.fullmatch(line) else f"{line}\n"

    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    reader = csv.reader(
        lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield start, cells
            start, length = reader.line_num + 1, 0
    except csv.Error:
        raise _BrokenQuotes(f"{path}, line {start}: a cell's quotes do not pair up. {_QUOTING}") from None


def _has_quoted_cells(path: Path, rows: int | None = None) -> bool:
    """Many programs write TSV with no quoting, so a quote there is plain text unless all of them pair up."""
    try:
        deque(islice(_parse(path, "\t"), rows), maxlen=0)
    except _BrokenQuotes:
        return False
    return True


def _sample(path: Path, separator: str) -> list[_Row]:
    """Return the first rows under a separator, up to one that is broken."""
    quoted, rows = separator != "\t" or _has_quoted_cells(path, _ROWS_SAMPLED), list[_Row]()
    with suppress(_BrokenQuotes):
        rows.extend(islice(_parse(path, separator, quoted), _ROWS_SAMPLED))
    return rows


def _fit(rows: list[_Row], columns: Collection[str]) -> tuple[int, float, int]:
    """Rank a separator by the known names in its header, then by the rows that are as wide as that header."""
    if not rows:
        return 0, 0.0, 0
    start = _find_header(rows, columns)
    header = rows[start][1]
    even = sum(len(cells) == len(header) for _, cells in rows[start:]) / len(rows) if len(header) > 1 else 0.0
    return _known(header, columns), even, len(header)


def _find_header(rows: list[_Row], columns: Collection[str]) -> int:
    sample = [cells for _, cells in rows]
    known = [_known(cells, columns) for cells in sample]
    if max(known):
        # One known name could be a title such as "Captions".
        return next(number for number, count in enumerate(known) if count >= min(2, max(known)))
    filled = [sum(map(bool, cells)) for cells in sample]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    return next(number for number, count in enumerate(filled) if 2 * count > usual)


def _known(cells: list[str], columns: Collection[str]) -> int:
    # A document is no name, and taking it apart would be slow.
    return sum(len(cell) < 1000 and _column_name(cell) in columns for cell in cells[:MAX_COLUMNS]) if columns else 0


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))
