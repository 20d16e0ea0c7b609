"""The model that a summarizer starts from: an encoder-decoder or a causal LM."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    T5Config,
    T5ForConditionalGeneration,
)
from transformers.models.auto import modeling_auto

from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import read_config
from hf_rlft.tokens.text import learn_tokenizer

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def base_config(name: str) -> Any:
    config = read_config(name)
    seq2seq, causal = (
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    )
    is_masked_lm = any(architecture.endswith("MaskedLM") for architecture in config.architectures or [])
    if config.model_type not in (seq2seq if config.is_encoder_decoder else causal) or is_masked_lm:
        raise InputError(
            f"'{name}' is a {config.model_type} model. "
            "Name an encoder-decoder or a causal LM, such as google/flan-t5-small."
        )
    return config


def load_base(name: str, dtype: str, disable_dropout: bool) -> PreTrainedModel:
    config = base_config(name)
    # Through the config, since these models keep some of their rates as plain numbers.
    for setting, rate in config.to_dict().items() if disable_dropout else []:
        if re.search("dropout|pdrop|layerdrop", setting) and isinstance(rate, float):
            setattr(config, setting, 0.0)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    try:
        model = kind.from_pretrained(name, config=config, dtype=getattr(torch, dtype))
    except OSError as error:
        raise InputError(f"The model '{name}' cannot be loaded: {str(error).splitlines()[0]}") from None
    # Beams, least lengths and blocked repeats were for the checkpoint's own task.
    model.generation_config = GenerationConfig(
        **{key: getattr(model.generation_config, key) for key in _SPECIAL_TOKENS}
    )
    return model


def untrained_base(texts: Iterable[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Make a two-layer T5 with random weights, and a tokenizer that has learned the words of these texts."""
    tokenizer = learn_tokenizer(texts, lowercase=False)
    sizes = {"vocab_size": len(tokenizer), "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    ends = dict.fromkeys(_SPECIAL_TOKENS[1:], tokenizer.eos_token_id)
    return T5ForConditionalGeneration(T5Config(**sizes, **ends, dropout_rate=0.0)), tokenizer


def freeze(model: PreTrainedModel, embeddings: bool, layers: int) -> None:
    """Freeze the token embeddings with the head, and the lowest layers of each stack."""
    for module in (model.get_input_embeddings(), model.get_output_embeddings()) if embeddings else ():
        module.requires_grad_(False)
    for name, weight in model.named_parameters():
        if (number := re.search(r"\.(\d+)\.", name)) and int(number[1]) < layers:
            weight.requires_grad_(False)
