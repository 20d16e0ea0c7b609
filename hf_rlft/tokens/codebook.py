"""Teaching a language model new tokens."""

import copy
from collections.abc import Mapping, Sequence, Set

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor
from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_rlft.compat.peft import mend_token_rows
from hf_rlft.errors import InputError


def add_codebook_tokens(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tokens: Sequence[str],
    peft_config: LoraConfig | None = None,
    vectors: Tensor | None = None,
) -> PeftModel:
    """Add tokens to a causal LM and its tokenizer, in place, and return a model in which only they and a LoRA train.

    They are ordinary tokens, not special ones, so they survive TRL's decoding and reach the rewards. Save the model and
    the tokenizer to one folder, and `peft.AutoPeftModelForCausalLM` loads it. Only the new rows and the adapter are
    saved. Write codes with no spaces between them, since a space is a token.

    Args:
        model: A causal LM with no adapter yet. Its head may be tied to its embedding or not. Under ZeRO-3, load it and
            add the tokens before making the trainer's config.
        tokenizer: The model's tokenizer, which must not hold any of the tokens yet.
        tokens: The texts of the new tokens: the codes, then any tags.
        peft_config: The adapter. By default, rank 16 on every attention and MLP projection. An embedding or head in
            its `modules_to_save` trains whole, and tied ones train as one matrix. Rows in its
            `trainable_token_indices` train beside the new ones. A LoRA on the embedding, or on an untied head, is
            refused.
        vectors: Shape `(N, D)` for any `D`: the codebook behind the first `N` tokens. Codes that are near each other
            then start with embeddings that are near each other.
    """
    if isinstance(model, PeftModel):
        raise InputError("The model already has an adapter. Merge it with `merge_and_unload()`, then add the tokens.")
    if is_deepspeed_zero3_enabled():
        raise InputError(
            "ZeRO-3 shards a model as it loads. Load it and add the tokens before making the trainer's config."
        )
    # A set's order, and so the tokens' ids, would differ from one process to the next.
    if isinstance(tokens, str | Set | Mapping) or not tokens or len(set(tokens)) != len(tokens):
        raise InputError("`tokens` must be a list of distinct strings, such as [f'<code_{i}>' for i in range(512)].")
    if taken := sorted(tokenizer.get_vocab().keys() & set(tokens)):
        raise InputError(f"The tokenizer already has {taken[:5]}. Choose other names, or start from a fresh tokenizer.")
    if vectors is not None and (vectors.ndim != 2 or len(vectors) > len(tokens)):
        raise InputError(f"`vectors` has shape {tuple(vectors.shape)}, but needs one row for each code.")
    config = copy.deepcopy(peft_config) or LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    config.task_type = "CAUSAL_LM"
    names = {module: name for name, module in model.named_modules()}
    layer_names = [names[model.get_input_embeddings()], names[model.get_output_embeddings()]]
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    for name in layer_names[:1] if tied else layer_names:
        if config.target_modules and check_target_module_exists(config, name):
            raise InputError(
                f"'{name}' holds the new tokens' rows, so cannot also take a LoRA. Remove it from `target_modules`. To "
                "train all its rows, put it in `modules_to_save`."
            )

    num_known = len(tokenizer)
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in tokens])
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    # Some models have spare rows. PEFT's loader only ever grows the matrix, so we must not shrink it.
    if len(tokenizer) > model.get_input_embeddings().weight.size(0):
        model.resize_token_embeddings(len(tokenizer))

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    with torch.no_grad():
        for layer in [embedding] if tied else [embedding, head]:
            layer.weight[ids] = _initial_rows(layer.weight[:num_known], len(ids), vectors)

    _train_rows(config, ids, layer_names, tied)
    adapted = get_peft_model(model, config)
    mend_token_rows(adapted)
    return adapted


def _train_rows(config: LoraConfig, ids: list[int], layer_names: list[str], tied: bool) -> None:
    """Make the config train these rows of the embedding and the head, which are named in that order."""
    saved = list(config.modules_to_save or [])
    # PEFT cannot train a layer both whole and by rows.
    by_rows = [name for name in layer_names if not name.endswith(tuple(saved))]
    if tied and by_rows != layer_names:
        # PEFT 0.22 ties the copies only if it finds a name that it knows, which GPT-2's `wte` is not.
        others = [module for module in saved if not any(name.endswith(module) for name in layer_names)]
        config.modules_to_save, config.ensure_weight_tying = [*others, *layer_names], True
        config.trainable_token_indices = None
        return
    given = config.trainable_token_indices or {}
    rows = {name: list(ids) for name in by_rows}
    for key, indices in (given if isinstance(given, dict) else {layer_names[0]: given}).items():
        name = next((name for name in layer_names if name.endswith(key)), key)
        if name in by_rows or name not in layer_names:
            name = layer_names[0] if tied and name in layer_names else name
            rows[name] = sorted({*rows.get(name, []), *indices})
    if tied:
        del rows[layer_names[1]]
    config.trainable_token_indices = rows[layer_names[0]] if tied and len(rows) == 1 else rows or None


def _initial_rows(known_rows: Tensor, count: int, vectors: Tensor | None) -> Tensor:
    """Draw rows around the known ones' mean. `resize_token_embeddings` would start them all but identical."""
    width = known_rows.size(1)
    directions = torch.randn(count, width)
    if vectors is not None:
        centred = vectors.detach().float().cpu() - vectors.detach().float().cpu().mean(dim=0)
        projected = centred @ torch.randn(vectors.size(1), width)
        own_share = 0.3
        directions[: len(vectors)] *= own_share
        directions[: len(vectors)] += projected / projected.std().clamp(min=1e-12)
    std, mean = torch.std_mean(known_rows.float(), dim=0)
    return (mean + 0.5 * std * directions.to(std.device)).to(known_rows.dtype)
