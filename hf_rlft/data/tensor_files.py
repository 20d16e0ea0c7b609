"""Tensors that a checkpoint keeps beside the model, such as unspent rollouts, as versioned safetensors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_rlft.data.storage import FORMAT_VERSION, check_version
from hf_rlft.errors import InputError


def save_buffer(path: Path, micro_batches: list[dict[str, Any]], micro_step: int) -> None:
    tensors: dict[str, torch.Tensor] = {}
    others = []
    for index, batch in enumerate(micro_batches):
        is_tensor = {key: isinstance(value, torch.Tensor) for key, value in batch.items()}
        tensors |= {f"{index}.{key}": batch[key].detach().cpu().contiguous().clone() for key in batch if is_tensor[key]}
        others.append({key: batch[key] for key in batch if not is_tensor[key]})
    header = {"format_version": FORMAT_VERSION, "micro_step": micro_step, "others": others}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"hf_rlft": json.dumps(header)})


def load_buffer(path: Path, device: torch.device) -> tuple[list[dict[str, Any]], int]:
    with safe_open(path, framework="pt") as file:
        header = json.loads(file.metadata()["hf_rlft"])
        check_version(header["format_version"], path)
        micro_batches = header["others"]
        for name in list(file.keys()):
            index, key = name.split(".", 1)
            micro_batches[int(index)][key] = file.get_tensor(name).to(device, copy=True)
    return micro_batches, header["micro_step"]


def save_part(name: str, weights: Mapping[str, Tensor], folder: Path) -> None:
    save_file(dict(weights), folder / f"{name}.safetensors", metadata={"format_version": str(FORMAT_VERSION)})


def restore_part(name: str, module: nn.Module, folder: Path) -> None:
    if not (path := folder / f"{name}.safetensors").exists():
        raise InputError(f"{path}: the file is missing. Name a whole folder that this kind of trainer wrote.")
    with safe_open(path, framework="pt") as file:
        check_version(int((file.metadata() or {}).get("format_version", 1)), path)
        module.load_state_dict({key: file.get_tensor(key) for key in list(file.keys())})
