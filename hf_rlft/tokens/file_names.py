"""Telling a file's name from a text, where a command takes either."""

import os
import re

from hf_rlft.errors import InputError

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
