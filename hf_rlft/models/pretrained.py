"""Loading a pretrained language model, which is how every system starts one."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from hf_rlft.errors import InputError
from hf_rlft.models.mapping import load_mapped


def read_config(name: str) -> Any:
    """Return a model's config, without loading its weights."""
    try:
        return AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"The model '{name}' cannot be loaded: {str(error).splitlines()[0]}") from None


def keep_lowest_layers(config: PreTrainedConfig, count: int, name: str) -> None:
    """Change the config of the pretrained LM `name`, so that only its first `count` layers are loaded."""
    config = config.get_text_config()
    if count > config.num_hidden_layers:
        raise InputError(f"sft.num_hidden_layers: is {count}, but '{name}' has {config.num_hidden_layers}.")
    kinds = getattr(config, "layer_types", None)
    config.num_hidden_layers = count
    if kinds:
        config.layer_types = kinds[:count]


def turn_off_dropout(model: nn.Module, but_for: str | None = None) -> None:
    """Also zero the rates that T5 and BART keep as plain numbers, which TRL misses.

    Args:
        but_for: Modules with this in their name are left as they are.
    """
    for name, module in model.named_modules():
        if but_for is not None and but_for in name:
            continue
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for setting, rate in list(vars(module).items()):
            if isinstance(rate, float) and re.search("dropout|layerdrop", setting):
                setattr(module, setting, 0.0)


def lm_config(name: str | Path, num_layers: int | None = None, encoder_decoders: bool = False) -> Any:
    """Return a language model's config, and refuse any other kind of model.

    Args:
        num_layers: Keep only so many of the lowest layers.
        encoder_decoders: Whether these are allowed beside causal LMs.
    """
    config = read_config(str(name))
    if config.is_encoder_decoder:
        fits = encoder_decoders and config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    else:
        # BERT and its kin have a causal head too, but were not trained with it.
        is_masked = any(kind.endswith("MaskedLM") for kind in config.architectures or []) or "bert" in config.model_type
        fits = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_masked
    if not fits:
        wanted = "an encoder-decoder or a causal LM, such as google/flan-t5-small"
        wanted = wanted if encoder_decoders else "a causal LM, such as distilbert/distilgpt2"
        raise InputError(f"'{name}' is a {config.model_type} model. Name {wanted}.")
    if num_layers is not None:
        keep_lowest_layers(config, num_layers, str(name))
    return config


def load_lm(name: str | Path, dtype: str = "float32", config: Any = None) -> PreTrainedModel:
    """Load a causal LM or an encoder-decoder. `config` is from `lm_config`, and may have been changed since."""
    config = config or lm_config(name, encoder_decoders=True)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    # An adapter keeps this name, and must find the folder from any working directory.
    name = Path(name).resolve() if Path(name).exists() else name
    try:
        load = partial(kind.from_pretrained, config=config, dtype=getattr(torch, dtype))
        return load_mapped(load, str(name), (config, dtype))
    except (OSError, ValueError) as error:
        raise InputError(f"The model '{name}' cannot be loaded: {str(error).splitlines()[0]}") from None
