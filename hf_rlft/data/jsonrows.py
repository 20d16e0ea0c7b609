"""Reading the rows of a JSON or JSONL file, one at a time.

`json` does all the parsing. ijson refuses the `NaN` that Python writes for a missing value, and gives no line numbers.
json-stream is six times slower, and cannot go on past a row with a cut emoji.
"""

import json
import re
from collections.abc import Iterator
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any

from hf_rlft.data.textfiles import MAX_FILE_BYTES, MAX_LINE_LENGTH, iter_chunks, iter_lines
from hf_rlft.errors import InputError

MAX_DEPTH = 100

_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
_FORM = "Write one object on each line, or one list of them."
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep. {_FORM}"


def read_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield where each row is, and the row, or an `InputError` in place of one that cannot be parsed.

    Whatever its suffix, the file may hold a value on each line, a list, a list under `data`, or values that span lines.
    Only the first form can be read on past a broken row.
    """
    for origin, row in _line_rows(path) if _has_a_value_on_each_line(path) else _Stream(path).rows():
        level = [row]
        for _ in range(MAX_DEPTH + 1):
            if not (level := [value for value in level if type(value) is list or type(value) is dict]):
                break
            level = [inner for outer in level for inner in (outer.values() if type(outer) is dict else outer)]
        else:
            row = InputError(f"{origin}: {_TOO_DEEP}")
        yield origin, row


def _has_a_value_on_each_line(path: Path) -> bool:
    """Look past the first line, which may be the broken one."""
    head = list(islice(iter_chunks(path), 2))
    lines = [line.strip() for line in re.findall(r"[^\s\ufeff].*", "".join(head))] + [""] * (len(head) < 2)
    if not any(lines[1:]) or lines[0] in ("[", "{"):
        return False
    # Inside a larger value, a whole one is followed by punctuation.
    starts = [lines[0], *(line for line, after in pairwise(lines[1:21]) if not after.startswith((",", ":", "]", "}")))]
    return any(not isinstance(_parse(line, ""), InputError) for line in starts)


def _line_rows(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in iter_lines(path):
        if line := line.strip():
            yield (origin := f"{path}, line {number}"), _parse(line, origin)


def _parse(line: str, origin: str) -> Any:
    try:
        return _DECODER.decode(line)
    except (ValueError, RecursionError) as error:
        return InputError(f"{origin}: {_explain(error)}")


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return f"not JSON ({error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}). {_FORM}"
    return _TOO_DEEP if isinstance(error, RecursionError) else "holds a number with too many digits. Put it in quotes."


class _Stream:
    """Gives `json` one value after another, and holds little more text than that value."""

    def __init__(self, path: Path) -> None:
        self.path, self.chunks, self.text, self.at, self.line = path, iter_chunks(path), "", 0, 1

    def rows(self) -> Iterator[tuple[str, Any]]:
        items = (f"{self.path}, item {number}" for number in count(1))
        try:
            for number, mark in enumerate(iter(self.peek, "")):
                if mark == "[":
                    yield from ((origin, row) for row, origin in zip(self.list_items(), items, strict=False))
                    continue
                origin, row = f"{self.path}, line {self.line}", self.value()
                is_alone = number == 0 and not self.peek()
                if is_alone and isinstance(row, dict) and isinstance(row.get("data"), list):
                    yield from zip(items, row["data"], strict=False)
                else:
                    yield str(self.path) if is_alone else origin, row
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            self.move_to(getattr(error, "pos", self.at))
            problem = f"{self.path}, line {self.line}: {_explain(error)}"
            yield str(self.path), InputError(f"{problem} Nothing after it can be read.")

    def list_items(self) -> Iterator[Any]:
        self.at += 1
        while self.peek() != "]":
            yield self.value()
            if self.peek() == ",":
                self.at += 1
            elif self.peek() != "]":
                raise json.JSONDecodeError("Expecting `,` or `]`", self.text, self.at)
        self.at += 1

    def peek(self) -> str:
        """Move to the next character that is not a space and return it, or an empty one at the end."""
        while True:
            self.move_to(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if not self.read_more(0 if error.msg.startswith("Unterminated") else len(self.text) - error.pos):
                    raise
            else:
                if not self.read_more(len(self.text) - end):
                    self.move_to(end)
                    return value

    def move_to(self, place: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, place), place

    def read_more(self, unparsed: int = 0) -> bool:
        """Double the text that is held, if the parser stopped so near its end that a token may have been cut."""
        if unparsed > len("-Infinity"):
            return False
        held = len(self.text) - self.at
        if held > MAX_LINE_LENGTH and self.path.stat().st_size > MAX_FILE_BYTES:
            limit = f"In a file above {MAX_FILE_BYTES // 2**20} MiB, one value may have {MAX_LINE_LENGTH:,} characters"
            raise json.JSONDecodeError(limit, self.text, self.at)
        if chunk := next(self.chunks, ""):
            self.text, self.at = "".join([self.text[self.at :], chunk, *islice(self.chunks, held // len(chunk))]), 0
        return bool(chunk)
