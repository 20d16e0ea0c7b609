"""Loading a system's own `PreTrainedModel` from its folder, whole or not at all, and part of a pretrained LM."""

from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel

from hf_rlft.errors import InputError
from hf_rlft.runs.storage import read_json

Model = TypeVar("Model", bound=PreTrainedModel)

_ADVICE = "Copy the model's folder whole."


def load_model(kind: type[Model], folder: Path) -> Model:
    """Its config must have a `format_version`. transformers alone would fill in missing weights at random."""
    config, weights = folder / "config.json", folder / "model.safetensors"
    for path in (config, weights):
        if not path.exists():
            raise InputError(f"{path}: the file is missing. {_ADVICE}")
    read_json(config)
    try:
        model, report = kind.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{weights}: cannot be loaded ({str(error).splitlines()[0]}). {_ADVICE}") from None
    if report["missing_keys"]:
        raise InputError(f"{weights}: lacks '{min(report['missing_keys'])}'. {_ADVICE}")
    return model


def keep_lowest_layers(config: PreTrainedConfig, count: int, name: str) -> None:
    """Change the config of the pretrained LM `name`, so that only its first `count` layers are loaded."""
    config = config.get_text_config()
    if count > config.num_hidden_layers:
        raise InputError(f"sft.num_hidden_layers: is {count}, but '{name}' has {config.num_hidden_layers}.")
    kinds = getattr(config, "layer_types", None)
    config.num_hidden_layers = count
    if kinds:
        config.layer_types = kinds[:count]
