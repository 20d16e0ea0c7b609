"""The rollouts that a trainer has sampled and not yet finished with, in a checkpoint."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hf_rlft.errors import InputError

_FORMAT_VERSION = 1


def save_buffer(path: Path, micro_batches: list[dict[str, Any]], micro_step: int) -> None:
    tensors: dict[str, torch.Tensor] = {}
    others = []
    for index, batch in enumerate(micro_batches):
        is_tensor = {key: isinstance(value, torch.Tensor) for key, value in batch.items()}
        tensors |= {f"{index}.{key}": batch[key].detach().cpu().contiguous().clone() for key in batch if is_tensor[key]}
        others.append({key: batch[key] for key in batch if not is_tensor[key]})
    header = {"format_version": _FORMAT_VERSION, "micro_step": micro_step, "others": others}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"hf_rlft": json.dumps(header)})


def load_buffer(path: Path, device: torch.device) -> tuple[list[dict[str, Any]], int]:
    with safe_open(path, framework="pt") as file:
        header = json.loads(file.metadata()["hf_rlft"])
        if header["format_version"] > _FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer hf-rlft. Upgrade to resume from it.")
        micro_batches = header["others"]
        for name in list(file.keys()):
            index, key = name.split(".", 1)
            micro_batches[int(index)][key] = file.get_tensor(name).to(device, copy=True)
    return micro_batches, header["micro_step"]
