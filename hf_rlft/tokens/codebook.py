"""Teaching a language model new tokens."""

import copy
from collections.abc import Sequence

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AddedToken, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import is_deepspeed_zero3_enabled

from hf_rlft.errors import InputError
from hf_rlft.tokens.rows import mend_token_rows


def add_codebook_tokens(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    tokens: Sequence[str],
    peft_config: LoraConfig | None = None,
    vectors: Tensor | None = None,
) -> PeftModel:
    """Add tokens to a causal LM and its tokenizer, in place, and return a model in which only they and a LoRA train.

    They are ordinary tokens, not special ones, so they survive TRL's decoding and reach the rewards. Save the model and
    the tokenizer to one folder, and `peft.AutoPeftModelForCausalLM` loads it.

    Args:
        model: With a tied head or its own.
        tokenizer: Must not hold any of the tokens yet.
        tokens: The codes, then any tags.
        peft_config: The adapter. By default, rank 16 on every attention and MLP projection.
        vectors: Shape `(N, D)` for any `D`: the codebook behind the first `N` tokens. Codes that are near each other
            then start with embeddings that are near each other.
    """
    if isinstance(model, PeftModel):
        raise InputError("The model already has an adapter. Merge it with `merge_and_unload()`, then add the tokens.")
    if is_deepspeed_zero3_enabled():
        raise InputError(
            "ZeRO-3 shards a model as it loads. Load it and add the tokens before making the trainer's config."
        )
    if isinstance(tokens, str) or not tokens or len(set(tokens)) != len(tokens):
        raise InputError("`tokens` must be a list of distinct strings, such as [f'<code_{i}>' for i in range(512)].")
    if taken := sorted(tokenizer.get_vocab().keys() & set(tokens)):
        raise InputError(f"The tokenizer already has {taken[:5]}. Choose other names, or start from a fresh tokenizer.")
    if vectors is not None and (vectors.ndim != 2 or len(vectors) > len(tokens)):
        raise InputError(f"`vectors` has shape {tuple(vectors.shape)}, but needs one row for each code.")

    num_known = len(tokenizer)
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in tokens])
    ids = tokenizer.convert_tokens_to_ids(list(tokens))
    # Some models have spare rows. PEFT's loader only ever grows the matrix, so we must not shrink it.
    if len(tokenizer) > model.get_input_embeddings().weight.size(0):
        model.resize_token_embeddings(len(tokenizer))

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = embedding.weight is head.weight
    with torch.no_grad():
        for layer in [embedding] if tied else [embedding, head]:
            layer.weight[ids] = _initial_rows(layer.weight[:num_known], len(ids), vectors)

    config = copy.deepcopy(peft_config) or LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    config.task_type = "CAUSAL_LM"
    names = {module: name for name, module in model.named_modules()}
    config.trainable_token_indices = ids if tied else {names[embedding]: ids, names[head]: ids}
    adapted = get_peft_model(model, config)
    mend_token_rows(adapted)
    return adapted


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
