"""Finding a stage's checkpoints, and telling which of them can be resumed from."""

import json
import logging
import re
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME

from hf_rlft.data.receipts import RECEIPT, altered_files, is_ours, is_whole, our_files, read_receipt
from hf_rlft.data.storage import remove

logger = logging.getLogger(__name__)

PROGRESS = "progress.json"
_DAMAGED = "damaged-"


def checkpoint_folders(stage_dir: Path, with_damaged: bool = False) -> list[Path]:
    """Return the folders that are named as a stage's checkpoints, oldest first."""
    pattern = rf"({_DAMAGED})?checkpoint-\d+" if with_damaged else r"checkpoint-\d+"
    found = [path for path in stage_dir.glob("*checkpoint-*") if re.fullmatch(pattern, path.name)]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))


def list_checkpoints(stage_dir: Path) -> list[Path]:
    return [path for path in checkpoint_folders(stage_dir) if is_whole(path) and is_ours(path)]


def intact_checkpoints(stage_dir: Path) -> list[Path]:
    return [path for path in list_checkpoints(stage_dir) if find_damage(path) is None]


def read_state(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())


def set_damaged_aside(stage_dir: Path, needed: Collection[str] = ()) -> None:
    """Rename each checkpoint that has lost a file or a part of one, and say which file.

    Args:
        needed: Files that this trainer saves, beside those that every trainer does.
    """
    damaged = {path: damage for path in list_checkpoints(stage_dir) if (damage := find_damage(path, needed))}
    for checkpoint, damage in damaged.items():
        logger.warning("%s. The checkpoint is not used, and is now %s.", damage, set_aside(checkpoint).name)


def set_aside(checkpoint: Path) -> Path:
    remove(aside := checkpoint.with_name(_DAMAGED + checkpoint.name))
    remove(checkpoint, keep_at=aside)
    return aside


def find_damage(checkpoint: Path, needed: Collection[str] = ()) -> str | None:
    if read_receipt(checkpoint) is not None:
        faulty = altered_files(checkpoint)
    elif (checkpoint / RECEIPT).exists():
        faulty = [checkpoint / RECEIPT]
    else:
        faulty = [
            path for name in sorted({*needed, *_usual_files(checkpoint)}) if not _opens(path := checkpoint / name)
        ]
    if not faulty:
        return None
    return f"{faulty[0]} is {'cut short or changed' if faulty[0].exists() else 'missing'}"


def _usual_files(checkpoint: Path) -> set[str]:
    """For a checkpoint with no receipt: those that any has, and those that its stage's others have."""
    names = {name for other in list_checkpoints(checkpoint.parent) for name in our_files(other) if "/" not in name}
    is_sharded = any(checkpoint.glob("global_step*")) or any(checkpoint.glob("*fsdp*"))
    names |= {TRAINER_STATE_NAME, PROGRESS} | (set() if is_sharded else {OPTIMIZER_NAME, SCHEDULER_NAME})
    return names | our_files(checkpoint)


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="pt")
    except (OSError, ValueError, SafetensorError):
        return False
    return zipfile.is_zipfile(path) if path.suffix in (".pt", ".pth") else path.exists()
