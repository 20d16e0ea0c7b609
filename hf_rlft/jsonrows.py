"""Reading the rows of a JSON or JSONL file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_rlft.errors import InputError
from hf_rlft.textfiles import read_lines, read_text


def read_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield where each row is, and the row, or an `InputError` in place of one that cannot be parsed.

    Whatever its suffix, the file may hold one JSON value, or one on each line.
    """
    whole = _parse(read_text(path), str(path))
    if isinstance(whole, dict) and isinstance(whole.get("data"), list):
        whole = whole["data"]
    if isinstance(whole, list):
        yield from ((f"{path}, item {number}", row) for number, row in enumerate(whole, start=1))
        return
    lines = read_lines(path)
    if not isinstance(whole, InputError) or (lines and lines[0][1] in ("[", "{")):
        yield str(path), whole
        return
    for number, line in lines:
        yield f"{path}, line {number}", _parse(line, f"{path}, line {number}")


def _parse(text: str, origin: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        return InputError(f"{origin}: not JSON ({error}). Write one object on each line, or one list of them.")
