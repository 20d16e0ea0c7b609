"""Reading the sampling settings that TRL would hand to `generate`."""

from dataclasses import fields
from typing import Any

from transformers import GenerationConfig

from hf_rlft.rollouts.batches import SamplingSettings
from hf_rlft.tokens.grammar import Grammar

_FOLLOWED = {setting.name for setting in fields(SamplingSettings)}
# These do not change which tokens are drawn.
_IGNORED = {
    "_commit_hash",
    "_from_model_config",
    "bos_token_id",
    "cache_config",
    "cache_implementation",
    "compile_config",
    "decoder_start_token_id",
    "disable_compile",
    "max_length",
    "output_attentions",
    "output_hidden_states",
    "transformers_version",
    "use_cache",
}
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "min_length": 0, "no_repeat_ngram_size": 0, "typical_p": 1.0}


def read_sampling_settings(
    checkpoint_config: GenerationConfig, overrides: dict[str, Any], eos_token_ids: list[int]
) -> tuple[SamplingSettings | None, list[str]]:
    """Merge the checkpoint's settings with TRL's.

    Returns:
        The settings, or `None` with the names of those that only `generate` can follow.
    """
    merged = {**checkpoint_config.to_diff_dict(), **overrides}
    merged = {name: value for name, value in merged.items() if value is not None and _NEUTRAL.get(name) != value}
    foreign = sorted(merged.keys() - _FOLLOWED - _IGNORED)
    stops = merged.get("eos_token_id", eos_token_ids)
    # TRL cuts completions at its own end tokens, whichever ones `generate` stopped at.
    if set([stops] if isinstance(stops, int) else stops) != set(eos_token_ids):
        foreign.append("eos_token_id")
    foreign += [name for name in ("max_new_tokens", "pad_token_id") if name not in merged]
    if foreign:
        return None, foreign
    # Where `top_k` is unset, `generate` takes 50.
    followed = {"top_k": 50} | {name: merged[name] for name in _FOLLOWED & merged.keys()}
    return SamplingSettings(**{**followed, "eos_token_id": eos_token_ids}), []  # type: ignore[arg-type]


def clashes_with_grammar(grammar: Grammar, settings: SamplingSettings | None, foreign: list[str]) -> dict[str, object]:
    """Return each way in which sampling could break a grammar, and whether it holds."""
    if settings is None:
        return {f"the generation settings {foreign}": True}
    ends_within = set(settings.eos_token_id) & set(grammar.token_ids.tolist())
    too_short = settings.max_new_tokens < grammar.max_length
    return {
        "`min_new_tokens` or `suppress_tokens`": settings.min_new_tokens or settings.suppress_tokens,
        f"a `max_completion_length` under its longest output, {grammar.max_length} tokens": too_short,
        "a token that the model's generation config takes for an end": ends_within != {grammar.eos_token_id},
    }
