"""Keeping a policy close to a checkpoint other than the one that it starts from."""

from pathlib import Path

from peft import PeftConfig, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict
from torch import nn

from hf_rlft.errors import InputError

_WEIGHTS = "adapter_model.safetensors"


def load_reference(model: nn.Module, folder: str) -> None:
    """Put a saved adapter's weights into the frozen adapter `ref`, which TRL has made as a copy of the policy's."""
    configs = getattr(model, "peft_config", {})
    if "ref" not in configs:
        raise InputError("`reference_adapter` needs a `beta` above 0, and a `PeftModel` as the model.")
    if not (Path(folder) / _WEIGHTS).exists():
        raise InputError(f"`reference_adapter`: {folder} has no {_WEIGHTS}. Name a checkpoint or an adapter's folder.")
    weights, config = load_peft_weights(folder, device="cpu"), PeftConfig.from_pretrained(folder)
    expected = get_peft_model_state_dict(model, adapter_name="ref", save_embedding_layers=False)
    fits = all(name in weights and weights[name].shape == own.shape for name, own in expected.items())
    if not fits or getattr(config, "lora_alpha", None) != getattr(configs["ref"], "lora_alpha", None):
        raise InputError(
            f"`reference_adapter`: {folder} has other layers, tokens, rank or `lora_alpha` than the policy's adapter. "
            "Name a checkpoint of the same model."
        )
    set_peft_model_state_dict(model, {name: weights[name] for name in expected}, adapter_name="ref")
