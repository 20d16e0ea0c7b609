"""Writing files and folders whole or not at all, and reading them back by their format's version."""

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hf_rlft.data.receipts import FORMAT_VERSION as FORMAT_VERSION
from hf_rlft.data.receipts import RECEIPT, describe_files, list_files, our_files, receipt_text
from hf_rlft.data.receipts import check_version as check_version
from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError

# Says which system a model folder or a folder of prepared data belongs to.
MANIFEST = "hf_rlft.json"
# Version 2 adds a motion model's `guidance_scale`, and a local base in `base/`. Version 3 adds a motion model whose
# prompts hold durations. Version 4 adds a summarizer's unit of length, its prompt and its supported lengths. Version 5
# adds its copy gate, and references with no full stop. Version 6 adds geo data that holds its goals' pixels, an
# agent with a `max_shift`, and online DT's `clipped` action head. A folder has the lowest version that describes it.
MANIFEST_VERSION = 6


def partial_path(path: Path) -> Path:
    """Where something is built before it takes its name."""
    return path.with_name(f".{path.name}.partial")


def publish(partial: Path, path: Path) -> None:
    """Give a finished folder its receipt, flush it to the disk, then give it its name. It replaces only our files."""
    for copied in partial.rglob(RECEIPT):
        copied.unlink()
    files = describe_files(partial)
    (partial / RECEIPT).write_text(receipt_text(files), encoding="utf-8")
    for name in files:
        # safetensors makes its files private. The receipt has the mode that the umask gives.
        with suppress(PermissionError):
            shutil.copymode(partial / RECEIPT, partial / name)
    for part in [*partial.rglob("*"), partial]:
        _flush(part)
    for name in sorted(files.keys() & (list_files(path) - our_files(path))):
        raise InputError(f"{path / name} is not from hf-rlft, and would be overwritten. Move it, and try again.")
    remove(path)
    if path.exists():
        write_text(path / RECEIPT, receipt_text(files, is_whole=False))
        move_files(partial, files, path)
        write_text(path / RECEIPT, receipt_text(files))
    else:
        partial.replace(path)
    _flush(path.parent)


def remove(folder: Path, keep_at: Path | None = None) -> None:
    """Delete our files of a folder, or move them to the new folder `keep_at`. A user's files stay where they are.

    The folder first loses its name or is marked on its receipt, so that half of it is never taken for the whole.
    """
    doomed = folder.with_name(f".{folder.name}.deleted")
    shutil.rmtree(doomed, ignore_errors=True)
    if not folder.exists():
        return
    ours, destination = our_files(folder), keep_at or doomed
    destination.parent.mkdir(parents=True, exist_ok=True)
    if ours == list_files(folder) and not _must_stay(folder):
        folder.rename(destination)
    elif ours:
        write_text(folder / RECEIPT, receipt_text(dict.fromkeys(sorted(ours)), is_whole=False))
        move_files(folder, ours, keep_at)
        write_text(folder / RECEIPT, receipt_text({}, is_whole=False))
        if keep_at:
            write_text(keep_at / RECEIPT, receipt_text(describe_files(keep_at)))
    shutil.rmtree(doomed, ignore_errors=True)


def _must_stay(folder: Path) -> bool:
    return folder.is_mount() or Path.cwd().is_relative_to(folder.resolve())


def copy_our_files(folder: Path, destination: Path) -> None:
    # A folder of the first release has no receipt, and a tokenizer may have saved files of any name in it.
    for name in our_files(folder) if (folder / RECEIPT).exists() else list_files(folder):
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, destination / name)


def move_files(folder: Path, names: Iterable[str], destination: Path | None) -> None:
    """Move files to the same places under another folder, or delete them. Subfolders that are left empty go too."""
    for name in names:
        if destination is None:
            (folder / name).unlink()
        else:
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / name, destination / name)
        with suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (folder / parent).rmdir()


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block succeeds."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another folder.") from None
    try:
        yield partial
        publish(partial, path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    _write_whole(path, text.encode())


def _write_whole(path: Path, content: bytes) -> None:
    partial = partial_path(path)
    try:
        partial.write_bytes(content)
        _flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _flush(path.parent)


def write_output(path: Path, content: bytes) -> None:
    """Write a file that the user named."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Whole or not at all, so that a failure leaves the old file. A pipe or a device has no such way.
        if (target := path.resolve()).exists() and not target.is_file():
            path.write_bytes(content)
        else:
            _write_whole(target, content)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None


def output_suffix(path: Path | None, suffixes: Collection[str], content: str) -> str:
    """Return the extension of a file that the user named, if they did, in lower case. It must be one of `suffixes`."""
    if path is not None and path.suffix.lower() not in suffixes:
        choices = (" or " if len(suffixes) == 2 else ", ").join(suffixes)
        raise InputError(f"{path}: {content} cannot be written as '{path.suffix}'. End the name in {choices}.")
    return "" if path is None else path.suffix.lower()


def require_apart(output: Path, inputs: Iterable[object]) -> None:
    """Refuse an output file that is one of a command's inputs, by any name. Inputs that are no paths are ignored."""
    for given in inputs:
        with suppress(OSError, TypeError, ValueError):
            if output.samefile(os.path.expanduser(given)):  # type: ignore[call-overload]  # noqa: PTH111
                break
    else:
        return
    raise InputError(f"{output} is an input of this command, and would be replaced. Choose another `--output`.")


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


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def following_the_umask(folder: Path, is_writer: bool = True) -> Iterator[None]:
    """Around saving a model. safetensors makes its files private, so give the new ones the mode of any new file."""

    def weights() -> set[tuple[Path, int]]:
        paths = [*folder.glob("*.safetensors"), *folder.glob("*/*.safetensors")] if is_writer else []
        return {(path, path.stat().st_mtime_ns) for path in paths}

    before = weights()
    yield
    # The umask can only be read by setting it.
    os.umask(umask := os.umask(0o077))
    for path, _ in weights() - before:
        with suppress(PermissionError):
            path.chmod(0o666 & ~umask)
