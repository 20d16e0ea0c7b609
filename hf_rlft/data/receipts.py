"""Which files of a folder are ours. Each folder that we write whole holds a receipt that lists them."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hf_rlft.errors import InputError

RECEIPT = ".hf_rlft_files.json"
FORMAT_VERSION = 1
# A larger file is known by its size alone, so that saving a large model does not wait for a digest.
_MOST_DIGESTED_BYTES = 64 * 2**20

# The first release wrote no receipts. Its folders have a `format_version` in one of these, and these names.
_MARKS = ("hf_rlft.json", "progress.json", "config.json")
_FIRST_RELEASE_NAMES = re.compile(
    r"""
    ((base|captioning|evaluator|ref|reward_encoder|tokenizer|vqvae)/)?(
        README\.md | chat_template\.jinja | (merges|vocab)\.txt | (spiece|tokenizer)\.model
        | (hf_rlft|recipe|vocabulary|curve|progress|multipliers|reward_caches|self_play|trainer_state)\.json
        | (adapter_|generation_|tokenizer_)?config\.json | (tokenizer|vocab|added_tokens|special_tokens_map)\.json
        | (adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?
        | (rollouts-[\dx-]+|value_head|countdown|games|replay|temperature|optimizers)\.safetensors
        | (optimizer|scheduler|scaler)\.pt | rng_state(_\d+)?\.pth
    )
    | latest | zero_to_fp32\.py | global_step\d+/\w+\.pt | (optimizer|pytorch_model_fsdp)(\.bin|_0/.+)
    | dataset_dict\.json | (train|validation|test)/(data-\d+-of-\d+\.arrow|dataset_info\.json|state\.json)
    """,
    re.VERBOSE,
)


def check_version(version: object, source: object, newest: int = FORMAT_VERSION) -> None:
    """Refuse a stored format that has no version, or one from a later release."""
    if not isinstance(version, int):
        raise InputError(f"{source} has no `format_version`, so hf-rlft did not write it.")
    if version > newest:
        raise InputError(f"{source} has format {version}, but this hf-rlft reads up to {newest}. Upgrade it.")


def list_files(folder: Path) -> set[str]:
    """Return every file and link under a folder, as a relative path. Links are not followed."""
    found = set()
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found |= {Path(parent, name).relative_to(folder).as_posix() for name in files + links}
    return found - {RECEIPT}


def describe_files(folder: Path) -> dict[str, Any]:
    return {name: _describe(folder / name) for name in sorted(list_files(folder))}


def receipt_text(files: dict[str, Any], is_whole: bool = True) -> str:
    """`is_whole` is false while a folder that also holds a user's files is between two contents of ours."""
    return json.dumps({"format_version": FORMAT_VERSION, "is_whole": is_whole, "files": files}, indent=1) + "\n"


def read_receipt(folder: Path) -> dict[str, Any] | None:
    """Return `None` if there is none that can be read."""
    if receipt := _read_versioned(folder / RECEIPT):
        check_version(receipt["format_version"], folder / RECEIPT)
    return receipt


def is_whole(folder: Path) -> bool:
    return folder.is_dir() and (read_receipt(folder) or {}).get("is_whole", True)


def is_ours(folder: Path) -> bool:
    if any(_read_versioned(folder / name) for name in (RECEIPT, *_MARKS)):
        return True
    if not re.fullmatch(r"(damaged-)?checkpoint-\d+", folder.name) or not folder.is_dir():
        return False
    # Damage may have taken a checkpoint's marks. One that transformers saved for a user has `training_args.bin`.
    names = {path.name for path in folder.iterdir()}
    return not names or (
        "training_args.bin" not in names and bool(names & {RECEIPT, "progress.json", "trainer_state.json"})
    )


def is_first_release_name(name: str) -> bool:
    return _FIRST_RELEASE_NAMES.fullmatch(name) is not None


def our_files(folder: Path) -> set[str]:
    """Return those files of a folder that we wrote, as relative paths."""
    present = {name for name in list_files(folder) if not (folder / name).is_symlink()}
    if receipt := read_receipt(folder):
        return present & receipt["files"].keys()
    return set(filter(is_first_release_name, present)) if is_ours(folder) else set()


def altered_files(folder: Path) -> list[Path]:
    """Return the files on a whole folder's receipt that are gone, or are not as they were written."""
    receipt = read_receipt(folder)
    listed = receipt["files"] if receipt and receipt["is_whole"] else {}
    paths = {folder / name: written for name, written in listed.items()}
    return [path for path, written in paths.items() if not path.is_file() or _describe(path) != written]


def require_unedited(folder: Path) -> None:
    """Before a folder is deleted: a file of ours that has been edited, such as a model card, is a user's work."""
    for path in filter(Path.exists, altered_files(folder)):
        raise InputError(
            f"{path} has been changed since hf-rlft wrote it, and would be replaced. "
            "Move it out or delete it, or choose another `--output_dir`."
        )


def require_complete(folder: Path, advice: str) -> None:
    """Before a folder is used or passed on: refuse one that has lost a file, or a part of its weights."""
    listed = (read_receipt(folder) or {}).get("files", {})
    for name, written in listed.items():
        # A card and its picture are the user's to delete.
        if not (path := folder / name).exists() and path.suffix not in (".md", ".gif", ".png"):
            raise InputError(f"{path} is missing. {advice}")
        if path.suffix == ".safetensors" and written and path.stat().st_size != written["size"]:
            raise InputError(f"{path} is cut short, or has been replaced. {advice}")


def _describe(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MOST_DIGESTED_BYTES:
        return {"size": size}
    return {"size": size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def _read_versioned(path: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and isinstance(content.get("format_version"), int):
            return content
    return None
