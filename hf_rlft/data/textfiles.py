"""Reading text files as people save them, and telling a file's name from a text."""

import codecs
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hf_rlft.errors import InputError

# Of a file that is held in memory whole. One that is streamed may have any size.
MAX_FILE_BYTES = 2**30
# In characters: of a line, and of a row that spans lines.
MAX_LINE_LENGTH = 64_000_000

_CHUNK_LENGTH = 2**18
# UTF-32 comes first, as its little-endian mark begins with UTF-16's.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_SAVE_AS_UTF8 = 'Save the file as UTF-8, which Excel calls "CSV UTF-8".'


def iter_chunks(path: Path) -> Iterator[str]:
    """Yield a file's text in pieces, with `\\n` line ends, whatever byte-order mark and line ends it was saved with."""
    line = 1
    try:
        with path.open("rb") as file:
            raw = file.read(_CHUNK_LENGTH)
            encoding = next((name for name, marks in _MARKS.items() if raw.startswith(marks)), "utf-8-sig")
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            while raw:
                following = file.read(_CHUNK_LENGTH)
                chunk, raw = decoder.decode(raw, final=not following), following
                if "\0" in chunk:
                    line += chunk.count("\n", 0, chunk.index("\0"))
                    raise InputError(f"{path}, line {line}: holds NUL bytes, so is not UTF-8 text. {_SAVE_AS_UTF8}")
                line += chunk.count("\n")
                yield chunk
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        line += len(re.findall("\r\n?|\n", error.object[: error.start].decode(error.encoding, "replace")))
        # The bytes do not say which of the older encodings they are in.
        raise InputError(f"{path}, line {line}: not UTF-8 text. {_SAVE_AS_UTF8}") from None


def iter_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, and without its line end."""
    number, pieces, length = 1, [], 0
    for chunk in iter_chunks(path):
        first, *others = chunk.split("\n")
        pieces.append(first)
        if (length := length + len(first)) > MAX_LINE_LENGTH:
            raise InputError(
                f"{path}, line {number}: is longer than {MAX_LINE_LENGTH:,} characters. Write one row on each line."
            )
        if others:
            for line in ("".join(pieces), *others[:-1]):
                # Files that were joined end to end keep their byte-order marks.
                yield number, line.removeprefix("\ufeff")
                number += 1
            pieces, length = [others[-1]], len(others[-1])
    if length:
        yield number, "".join(pieces).removeprefix("\ufeff")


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
