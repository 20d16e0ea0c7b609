"""Supervised examples for an encoder-decoder: `input_ids` are the source, and `labels` are the target."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_rlft.errors import InputError

TOKEN_WEIGHTS = "token_weights"


def source_and_target(
    example: dict[str, Any], tokenizer: PreTrainedTokenizerBase, max_length: int | None, keep_end: bool
) -> dict[str, Any]:
    """Read texts, tokens that are already apart, or tokens that are joined as TRL joins them for a causal LM."""
    eos, weights = tokenizer.eos_token_id, example.get(TOKEN_WEIGHTS)
    if "input_ids" in example and ("labels" in example or "completion_mask" in example):
        source, target = example["input_ids"], example.get("labels")
        if target is None:
            target = [
                token if counts else -100 for token, counts in zip(source, example["completion_mask"], strict=True)
            ]
        # Joined tokens leave the prompt unlabelled.
        if start := next((place for place, token in enumerate(target) if token != -100), len(target)):
            source, target, weights = source[:start], target[start:], None if weights is None else weights[start:]
    elif isinstance(example.get("prompt"), str) and isinstance(example.get("completion"), str):
        source = tokenizer(example["prompt"])["input_ids"]
        target = tokenizer(text_target=example["completion"].removesuffix(tokenizer.eos_token or ""))["input_ids"]
        # mBART's tokenizer puts a language's code after the end.
        target += [] if eos is None or eos in target[-2:] else [eos]
    else:
        raise InputError(
            "An encoder-decoder needs the columns `prompt` and `completion`, as plain text, or `input_ids` and "
            f"`labels`. A row has {example!r:.200}."
        )

    if max_length is not None and len(source) > max_length:
        # The encoder keeps its end mark, as it does when a tokenizer truncates.
        mark = [eos] if source[-1] == eos else []
        source = source[-max_length:] if keep_end else [*source[: max_length - len(mark)], *mark]
    pair = {"input_ids": source, "labels": target[:max_length]}
    return pair if weights is None else {**pair, TOKEN_WEIGHTS: weights[:max_length]}
