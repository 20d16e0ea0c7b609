"""Writing files and folders whole or not at all, and reading them back by their format's version."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hf_rlft.errors import InputError
from hf_rlft.textfiles import read_text

# Says which system a model folder or a folder of prepared data belongs to.
MANIFEST = "hf_rlft.json"
FORMAT_VERSION = 1
# Version 2 adds a motion model's `guidance_scale`. A manifest without one is still written as version 1.
MANIFEST_VERSION = 2


def partial_path(path: Path) -> Path:
    """Where something is built before it takes its name."""
    return path.with_name(f".{path.name}.partial")


def publish(partial: Path, path: Path) -> None:
    """Flush a finished file or folder to the disk, then give it its name in one step."""
    for part in [*partial.rglob("*"), partial]:
        _flush(part)
    if path.is_dir():
        remove(path)
    partial.replace(path)
    _flush(path.parent)


def remove(folder: Path) -> None:
    """Delete a folder, if it is there. It loses its name first, so that half of it is never taken for the whole."""
    doomed = folder.with_name(f".{folder.name}.deleted")
    shutil.rmtree(doomed, ignore_errors=True)
    if folder.exists():
        folder.rename(doomed)
        shutil.rmtree(doomed)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block succeeds."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    partial = partial_path(path)
    partial.write_text(text, encoding="utf-8")
    publish(partial, path)


def write_output(path: Path, content: bytes) -> None:
    """Write a file that the user named."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}. Restore the file, or make it again.") from None
    newest = MANIFEST_VERSION if path.name == MANIFEST else FORMAT_VERSION
    check_version(content.get("format_version") if isinstance(content, dict) else None, path, newest)
    return content


def check_version(version: object, source: object, newest: int = FORMAT_VERSION) -> None:
    if not isinstance(version, int):
        raise InputError(f"{source} has no `format_version`, so hf-rlft did not write it.")
    if version > newest:
        raise InputError(f"{source} has format {version}, but this hf-rlft reads up to {newest}. Upgrade it.")


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
