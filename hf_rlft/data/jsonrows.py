"""Reading the rows of a JSON or JSONL file, one at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from hf_rlft.data.textfiles import MAX_FILE_BYTES, MAX_LINE_LENGTH, iter_chunks, iter_lines
from hf_rlft.errors import InputError

MAX_DEPTH = 100

_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_LINES_SAMPLED = 20
# A token that is cut short, such as `-Infinity` or an escaped emoji, fails within this many characters of the cut.
_LONGEST_TOKEN = 16
_FORM = "Write one object on each line, or one list of them."
_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep. {_FORM}"


def read_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield where each row is, and the row, or an `InputError` in place of one that cannot be parsed.

    Whatever its suffix, the file may hold a value on each line, a list, a list under `data`, or values that span lines.
    Only the first form can be read on past a broken row.
    """
    chunks = iter_chunks(path)
    head = list(islice(chunks, 2))
    if _has_a_value_on_each_line("".join(head), is_whole=len(head) < 2):
        for number, line in iter_lines(path):
            if line := line.strip():
                yield (origin := f"{path}, line {number}"), _parse(line, origin)
        return
    try:
        yield from _rows(_Stream(path, chain(head, chunks)))
    except _Broken as error:
        yield str(path), InputError(f"{error} Nothing after it can be read.")


def _has_a_value_on_each_line(head: str, is_whole: bool) -> bool:
    """Look past the first line, which may be the broken one."""
    lines = [match[0].strip() for match in islice(re.finditer(r"[^\s\ufeff].*", head), _LINES_SAMPLED + 1)]
    if len(lines) < 2 or lines[0] in ("[", "{"):
        return False
    following = lines[1:] + [""] * (is_whole and len(lines) <= _LINES_SAMPLED)
    # Inside a larger value, a whole one is followed by punctuation.
    return any(
        (number == 0 or not after.startswith((",", ":", "]", "}"))) and not isinstance(_parse(line, ""), InputError)
        for number, (line, after) in enumerate(zip(lines, following, strict=False))
    )


def _parse(line: str, origin: str) -> Any:
    try:
        value = _DECODER.decode(line)
    except RecursionError:
        return InputError(f"{origin}: {_TOO_DEEP}")
    except ValueError as error:
        return InputError(f"{origin}: {_not_json(error)}")
    return _if_shallow(value, origin)


def _not_json(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return f"not JSON ({error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}). {_FORM}"
    return "holds a number with thousands of digits. Put it in quotes."


def _if_shallow(value: Any, origin: str) -> Any:
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(own.values() if type(own) is dict else own for own in level)
        if not (level := [own for own in inside if type(own) is list or type(own) is dict]):
            return value
    return InputError(f"{origin}: {_TOO_DEEP}")


class _Broken(Exception):
    """A fault after which the start of the next row is not known."""


class _Stream:
    """Parses one value after another, and holds little more text than the one at hand."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self.path, self.line = path, 1
        self._chunks, self._text, self._at = chunks, "", 0

    def peek(self) -> str:
        """Move to the next character that is not a space and return it, or an empty one at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        if is_next := self.peek() == mark:
            self._at += 1
        return is_next

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.broken(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or self._near_the_end(error.pos)
                if not (may_be_cut and self._read_more()):
                    self._move_to(error.pos)
                    raise self.broken(_not_json(error)) from None
            except ValueError as error:
                raise self.broken(_not_json(error)) from None
            else:
                # `12` may be the start of `12.5`.
                if not (self._near_the_end(end) and self._read_more()):
                    self._move_to(end)
                    return value

    def broken(self, problem: str) -> _Broken:
        return _Broken(f"{self.path}, line {self.line}: {problem}")

    def _near_the_end(self, place: int) -> bool:
        return len(self._text) - place < _LONGEST_TOKEN

    def _move_to(self, place: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, place), place

    def _read_more(self) -> bool:
        """Double the text that is held, so that a long value is parsed only a few times."""
        held, pieces, added = len(self._text) - self._at, [], 0
        if held > MAX_LINE_LENGTH and self.path.stat().st_size > MAX_FILE_BYTES:
            large = f"a file above {MAX_FILE_BYTES // 2**20} MiB"
            raise self.broken(f"in {large}, one value may have {MAX_LINE_LENGTH:,} characters. {_FORM}")
        for chunk in self._chunks:
            pieces.append(chunk)
            if (added := added + len(chunk)) > held:
                break
        if pieces:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return bool(pieces)


def _rows(stream: _Stream) -> Iterator[tuple[str, Any]]:
    items, is_first = (f"{stream.path}, item {number}" for number in count(1)), True
    while stream.peek():
        if stream.take("["):
            while not stream.take("]"):
                yield (origin := next(items)), _if_shallow(stream.value(), origin)
                if not stream.take(",") and stream.peek() != "]":
                    raise stream.broken(f"not JSON (a `,` or the list's `]` is missing). {_FORM}")
        else:
            line, value = stream.line, stream.value()
            is_alone = is_first and not stream.peek()
            if is_alone and isinstance(value, dict) and isinstance(value.get("data"), list):
                yield from ((at, _if_shallow(row, at)) for row, at in zip(value["data"], items, strict=False))
            else:
                origin = str(stream.path) if is_alone else f"{stream.path}, line {line}"
                yield origin, _if_shallow(value, origin)
        is_first = False
