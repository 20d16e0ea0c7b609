"""Reading text files as people save them, and telling a file's name from a text."""

import codecs
import json
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path

from hf_rlft.errors import InputError

# Of a file that is held in memory whole. One that is streamed may have any size.
MAX_FILE_BYTES = 2**30
# In characters: of a line, and of a table's cell that spans lines.
MAX_LINE_LENGTH = 64_000_000

_CHUNK_LENGTH = 2**18
# Python's own error does not give the line. No text holds NUL, so one check finds both faults.
codecs.register_error("hf_rlft_as_nul", lambda error: ("\0", error.end))


def _read(path: Path, read: Callable[[TextIOWrapper, int], str], length: int) -> Iterator[tuple[int, str]]:
    """Yield what `read` returns until the file ends, each piece with the line on which it starts."""
    line = 1
    try:
        with path.open("rb") as raw, TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "hf_rlft_as_nul") as file:
            while text := read(file, length):
                if "\0" in text:
                    line += text.count("\n", 0, text.index("\0"))
                    advice = 'Save the file as UTF-8, which Excel calls "CSV UTF-8".'
                    raise InputError(f"{path}, line {line}: not UTF-8 text, or holds NUL bytes. {advice}")
                yield line, text
                line += 1 if read is TextIOWrapper.readline else text.count("\n")
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def iter_chunks(path: Path) -> Iterator[str]:
    """Yield a file's text in pieces, with `\\n` line ends, whatever byte-order mark and line ends it was saved with."""
    return (text for _, text in _read(path, TextIOWrapper.read, _CHUNK_LENGTH))


def iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, and without its line end."""
    for number, line in _read(path, TextIOWrapper.readline, MAX_LINE_LENGTH + 1):
        if len(line := line.removesuffix("\n")) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path}, line {number}: is longer than {MAX_LINE_LENGTH:,} characters. Write one row on each line."
            )
        # Files that were joined end to end keep their byte-order marks.
        yield number, line.removeprefix("\ufeff")


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Return a file's text with `\\n` line ends, whatever byte-order mark and line ends it was saved with."""
    require_size(path, max_bytes)
    return "".join(iter_chunks(path))


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, each with its number in the file."""
    require_size(path)
    return [(number, text) for number, line in iter_lines(path) if (text := line.strip())]


def require_size(
    path: Path, max_bytes: int = MAX_FILE_BYTES, advice: str = "Check that it is the right file, or split it."
) -> None:
    """Refuse a large file before any of it is read."""
    # Whoever opens the file reports that it is missing.
    with suppress(OSError):
        if path.stat().st_size > max_bytes:
            limit = f"{max_bytes / 2**20:g} MiB" if max_bytes >= 2**20 else f"{max_bytes / 2**10:g} KiB"
            raise InputError(f"{path}: is larger than {limit}. {advice}")


def composed(text: str, subject: str) -> str:
    """Return text with each accent joined to its letter. macOS writes them apart, which cuts a word in two."""
    if text.isascii():
        return text
    # JSON can spell these, but no tokenizer or Arrow file takes them.
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{subject} holds half of a character, such as a cut emoji. Remove it.")
    return unicodedata.normalize("NFC", text)


def plain_phrase(text: str, subject: str) -> str:
    """Return a caption or a label as it would be typed: composed, and with plain spaces for no-break ones."""
    return re.sub("[\xa0\u202f]", " ", composed(text, subject)).strip()


def name_key(name: str) -> str:
    """Return what the spellings of a name have in common, whatever their letter case, accents' form and spaces.

    A spreadsheet also turns the name `007` into `7`, and pandas into `7.0`.
    """
    key = " ".join(unicodedata.normalize("NFKC", name).lower().split())
    number = re.fullmatch(r"([0-9]+)(\.0)?", key)
    return (number[1].lstrip("0") or "0") if number else key


_KNOWN_ENDING = re.compile(
    r"\.(txt|text|md|jsonl?|[ct]sv|parquet|ya?ml|xlsx?|docx?|rtf|pdf|gz|zip|bvh|fbx|glb|np[yz]|gif|mp4|png|jpe?g)\Z",
    re.IGNORECASE,
)
# One word, with any ending. In ASCII, since a sentence in some scripts has no spaces.
_ANY_ENDING = re.compile(r"[\w./\\:~-]*\w\.[a-z][a-z0-9]{0,4}", re.ASCII)
_PATH_START = re.compile(r"(~|\.{0,2})/\w|[A-Za-z]:\\")
_MOST_WORDS = 3


def has_file_ending(text: str) -> bool:
    return _KNOWN_ENDING.search(text) is not None


def looks_like_file(text: str, is_document: bool = False) -> bool:
    """Whether a text reads as a file's name, even a mistyped one. Unlike a caption, a document may end with one."""
    text = text.strip()
    if "\n" in text:
        return False
    words = len(text.split())
    if has_file_ending(text):
        return not is_document or words <= _MOST_WORDS or bool(_PATH_START.match(text)) or is_file(text)
    return words == 1 and bool(_ANY_ENDING.fullmatch(text) or _PATH_START.match(text) or text.endswith("/"))


def is_file(text: str) -> bool:
    # These, unlike `Path`'s, take text of any length.
    return os.path.isfile(os.path.expanduser(text))  # noqa: PTH111, PTH113


def refuse_file_name(text: str, subject: str) -> None:
    """For an argument that takes only the text itself."""
    if looks_like_file(text):
        raise InputError(f"{subject}: '{text}' looks like the name of a file. Read the file, and give its text.")
