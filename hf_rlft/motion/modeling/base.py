"""The language model that a motion model starts from."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_rlft.errors import InputError, suggest
from hf_rlft.models.pretrained import keep_lowest_layers
from hf_rlft.tokens.text import UNTRAINED as UNTRAINED
from hf_rlft.tokens.text import learn_tokenizer, load_tokenizer


def check_base(name: str, num_layers: int | None = None, key: str = "") -> tuple[Any, PreTrainedTokenizerBase]:
    """Return a base model's config and tokenizer, without loading its weights."""
    try:
        config = AutoConfig.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f"The base model '{name}' cannot be loaded: {str(error).splitlines()[0]}") from None
    if config.is_encoder_decoder or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(f"'{name}' is a {config.model_type} model. Name a causal LM, such as distilbert/distilgpt2.")
    if num_layers is not None:
        keep_lowest_layers(config, num_layers, name)
    return config, load_tokenizer(name, key)


def check_target_modules(config: Any, targets: list[str] | str) -> None:
    """Refuse a LoRA target that names no layer of a model with this config."""
    with torch.device("meta"):
        names = [name for name, _ in AutoModelForCausalLM.from_config(config).named_modules()]
    if isinstance(targets, str):
        with suppress(re.error):
            if any(re.fullmatch(targets, name) for name in names):
                return
        raise InputError(f"lora_target_modules: the pattern '{targets}' fits no layer. For names, write [{targets}].")
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            choices = {name.rpartition(".")[2] for name in names}
            raise InputError(
                f"lora_target_modules: the model has no layer '{target}'. {suggest(target, sorted(choices))}"
            )


def load_base(name: str | Path, dtype: str = "float32", num_layers: int | None = None) -> PreTrainedModel:
    """A model that is cut to its lowest layers has no `name_or_path`, since that name would load all of them."""
    try:
        if num_layers is None:
            return AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
        config, _ = check_base(str(name), num_layers)
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=getattr(torch, dtype))
        model.name_or_path = model.config.name_or_path = ""
        return model
    except OSError as error:
        raise InputError(f"The base model '{name}' cannot be loaded: {str(error).splitlines()[0]}") from None


def untrained_base(texts: Iterable[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Make a two-layer LM with random weights, and a tokenizer that has learned the words of these texts."""
    tokenizer = learn_tokenizer(texts, lowercase=True)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        # The words' rows and the final norm never train, so they must start large enough to be told apart.
        initializer_range=0.08,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config), tokenizer
