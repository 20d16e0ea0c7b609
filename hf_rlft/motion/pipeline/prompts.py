"""The sentences that `hf-rlft generate` is given: one, a list, or a file of them with their durations."""

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.data.tables import column_name, read_table
from hf_rlft.data.textfiles import is_file, looks_like_file, plain_phrase, read_lines
from hf_rlft.errors import InputError, prefixed
from hf_rlft.motion.pipeline.settings import check_duration

_CAPTION = ("prompt", "caption", "text", "sentence", "description")
_DURATION = ("duration", "duration_s", "duration_sec", "duration_seconds", "seconds", "length_s")
_SECONDS = re.compile(r"([-+]?[0-9]*[.,]?[0-9]+(?:e[-+]?[0-9]+)?) ?(?:s|secs?|seconds?)?", re.IGNORECASE)
_LIKE_A_DURATION = re.compile("duration|length|frames|seconds|time")


class Prompt(NamedTuple):
    caption: str
    duration: float | None = None


def read_prompts(given: str) -> list[Prompt]:
    """Return the sentence itself, or those of the file that it names, or with `-` the lines of standard input."""
    if given != "-" and not (is_file(given) or looks_like_file(given)):
        return [Prompt(given)]
    path, name = Path(os.path.expanduser(given)), "Standard input" if given == "-" else given  # noqa: PTH111
    if (suffix := path.suffix.lower()) in (".txt", ""):
        lines = enumerate(sys.stdin.read().splitlines(), start=1) if given == "-" else read_lines(path)
        prompts = [_from_line(f"{name}, line {number}", line.strip()) for number, line in lines if line.strip()]
    elif suffix in (".csv", ".tsv"):
        prompts = [_from_row(f"{name}, line {line}", row) for line, row in read_table(path, _CAPTION + _DURATION)]
    elif suffix in (".jsonl", ".json"):
        prompts = [_from_row(origin, row) for origin, row in read_json_rows(path)]
    else:
        raise InputError(
            f"{given}: a motion model cannot read '{path.suffix}' files. Give a sentence, a .txt file with a sentence "
            "on each line, a .csv, .tsv or .jsonl table of them, or a .bvh or .npy file to caption."
        )
    if not prompts:
        raise InputError(f"{name}: is empty. Write a sentence on each line.")
    return prompts


def _from_line(origin: str, line: str) -> Prompt:
    caption, tab, duration = line.rpartition("\t")
    if tab and _SECONDS.fullmatch(duration.strip()):
        return _prompt(origin, caption, duration)
    # HumanML3D's own lines are caption#words#start#end.
    return _prompt(origin, line.partition("#")[0] if line.count("#") == 3 else line)


def _from_row(origin: str, row: Any) -> Prompt:
    if isinstance(row, InputError):
        raise row
    cells = {column_name(name): cell for name, cell in row.items()} if isinstance(row, Mapping) else {"prompt": row}
    caption, duration = (_only_column(origin, cells, names) for names in (_CAPTION, _DURATION))
    if caption is None:
        raise InputError(f"{origin}: no column is called `prompt`. Found {list(cells)!r:.200}; rename the sentences'.")
    if not (isinstance(cells[caption], str) and any(map(str.isalnum, cells[caption]))):
        raise InputError(f"{origin}: `{caption}` must be a sentence, but is {cells[caption]!r:.60}.")
    if duration is None and (unclear := next(filter(_LIKE_A_DURATION.match, cells), None)):
        raise InputError(f"{origin}: the unit of `{unclear}` is unclear. Give seconds, in a column called `duration`.")
    return _prompt(origin, cells[caption], cells[duration] if duration else None)


def _only_column(origin: str, columns: Iterable[str], names: Iterable[str]) -> str | None:
    if len(found := [name for name in columns if name in names]) > 1:
        raise InputError(f"{origin}: the columns `{found[0]}` and `{found[1]}` mean the same. Keep one.")
    return found[0] if found else None


def _prompt(origin: str, caption: str, duration: Any = None) -> Prompt:
    is_blank = duration in (None, "") or (isinstance(duration, float) and math.isnan(duration))
    if isinstance(duration, str) and (number := _SECONDS.fullmatch(duration.strip())):
        duration = float(number[1].replace(",", "."))
    with prefixed(f"{origin}:"):
        return Prompt(plain_phrase(caption, "The sentence"), None if is_blank else check_duration(duration))
