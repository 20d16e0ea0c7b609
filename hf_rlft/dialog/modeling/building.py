"""New bots, from a pretrained LM or from nothing."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_rlft.dialog.configs import DialogSFTConfig
from hf_rlft.dialog.data.rows import TEXT_COLUMNS, settings_of
from hf_rlft.dialog.modeling.bots import DialogBots, DialogBotsConfig
from hf_rlft.dialog.modeling.sight import Sight
from hf_rlft.dialog.modeling.vocabulary import Vocabulary, texts_of
from hf_rlft.dialog.turns import ANSWERER, FIRST_WORD, QUESTIONER, UNKNOWN
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import keep_lowest_layers, read_config
from hf_rlft.tokens.text import UNTRAINED, learn_tokenizer

_UNTRAINED_HEAD_SIZE = 16
_KEPT_KEYS = ("sight_size", "shared_lm", "feature_head", "ranking_head", "rounds", "max_turn_tokens")


def lm_config(name: str, layers: int | None) -> Any:
    """Return a pretrained LM's config, cut to its lowest layers."""
    config = read_config(name)
    is_masked_lm = any(kind.endswith("MaskedLM") for kind in config.architectures or []) or "bert" in config.model_type
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.is_encoder_decoder or is_masked_lm:
        raise InputError(
            f"sft.model_name_or_path: '{name}' is a {config.model_type} model. Name a causal LM, such as gpt2."
        )
    kinds = getattr(config, "layer_types", None) or []
    uses_alibi = config.model_type in ("bloom", "mpt") or getattr(config, "alibi", False)
    if (
        uses_alibi
        or not hasattr(config, "num_attention_heads")
        or any(not kind.endswith("attention") for kind in kinds)
    ):
        raise InputError(
            f"sft.model_name_or_path: '{name}' cannot score a tree of answers in one pass, as it has ALiBi or layers "
            "other than attention. Name a model like GPT-2, Pythia, Llama or Qwen."
        )
    if layers is not None:
        keep_lowest_layers(config, layers, name)
    return config


def new_bots(config: DialogSFTConfig, train: Dataset, gallery: Tensor) -> DialogBots:
    def texts() -> Iterator[str]:
        return (text for row in train.select_columns(TEXT_COLUMNS) for text in texts_of(row))

    lm, tokenizer = _untrained(config, texts()) if config.model_name_or_path == UNTRAINED else _pretrained(config)
    vocabulary = Vocabulary.of_texts(tokenizer, texts(), config.min_token_count)
    if not vocabulary.token_ids:
        raise InputError(f"sft.min_token_count: no token is used {config.min_token_count} times. Lower it.")
    words, outputs = (part.weight.detach() for part in (lm.get_input_embeddings(), lm.get_output_embeddings()))
    body, regions = lm.base_model, settings_of(train)
    body.set_input_embeddings(nn.Embedding.from_pretrained(_own_rows(words, vocabulary)))
    body_config = {name: value for name, value in body.config.to_dict().items() if not name.startswith("_")}
    body_config |= {"vocab_size": len(vocabulary), **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))}

    bots = DialogBots(
        DialogBotsConfig(
            lm=body_config,
            regions=asdict(regions),
            state_size=outputs.size(1),
            word_penalties=[config.caption_ridge, config.dialog_ridge],
            gallery_size=len(gallery),
            **{name: getattr(config, name) for name in _KEPT_KEYS},
        )
    )
    bots.vocabulary = vocabulary
    with torch.no_grad():
        bots.gallery.copy_(gallery)
        for bot in (QUESTIONER, ANSWERER):
            bots.lm_of(bot).body.load_state_dict(body.state_dict())
            bots.lm_of(bot).head.weight.copy_(_own_rows(outputs, vocabulary))
        _name_regions(bots.answerer.sight, words, outputs, vocabulary, regions.categories)
        if config.ranking_head:
            bots.answerer.ranker.words.weight.copy_(bots.answerer.sight.words.weight)
        if bots.reads_words:
            bots.questioner.head.learn_kinds([vocabulary.decode([token]) for token in range(len(vocabulary))])
        else:
            bots.questioner.head.weight.zero_()
            bots.questioner.head.bias.zero_()
    return bots


def _pretrained(config: DialogSFTConfig) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    own = lm_config(config.model_name_or_path, config.num_hidden_layers)
    try:
        lm = AutoModelForCausalLM.from_pretrained(config.model_name_or_path, config=own, dtype=torch.float32)
        return lm, AutoTokenizer.from_pretrained(config.model_name_or_path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"sft.model_name_or_path: '{config.model_name_or_path}' cannot be loaded: {str(error).splitlines()[0]}"
        ) from None


def _untrained(config: DialogSFTConfig, texts: Iterator[str]) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    tokenizer, width = learn_tokenizer(texts, lowercase=True), config.hidden_size
    own = GPTNeoXConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=config.num_hidden_layers or 2,
        num_attention_heads=width // _UNTRAINED_HEAD_SIZE,
        initializer_range=0.5 * width**-0.5,
    )
    return AutoModelForCausalLM.from_config(own), tokenizer


def _own_rows(table: Tensor, vocabulary: Vocabulary) -> Tensor:
    """Return an embedding table for our vocabulary. The markers start as a question mark and a new line."""
    rows = torch.cat([table.new_zeros(FIRST_WORD, table.size(1)), table[vocabulary.token_ids]])
    for marker, text in ((QUESTIONER, "?"), (ANSWERER, "\n")):
        tokens = vocabulary.tokenizer(f"a{text}", add_special_tokens=False)["input_ids"]
        rows[marker] = table[tokens[-1]]
    rows[UNKNOWN] = rows[FIRST_WORD:].mean(dim=0)
    return rows


def _name_regions(sight: Sight, table: Tensor, outputs: Tensor, vocabulary: Vocabulary, categories: list[str]) -> None:
    """Start each category's feature as its name, so that a question finds its regions and an answer can name them."""
    # Without their common part, which would make all words alike.
    table = functional.normalize(table - table[vocabulary.token_ids].mean(dim=0), dim=-1)
    outputs = outputs - outputs[vocabulary.token_ids].mean(dim=0)
    sight.words.weight.copy_(functional.normalize(_own_rows(table, vocabulary), dim=-1))
    for feature, name in enumerate(categories):
        [tokens] = vocabulary.text_tokenizer.ids([f" {name.lower()}"], add_special_tokens=False)
        sight.naming.weight[:, feature] = functional.normalize(table[tokens].mean(dim=0), dim=0)
        sight.mentioning.weight[:, feature] = outputs[tokens[0]] / outputs[tokens[0]].square().sum()
