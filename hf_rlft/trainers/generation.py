"""Reading the sampling settings that TRL would hand to `generate`."""

from dataclasses import fields
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase, StopStringCriteria

from hf_rlft.compat.transformers import GENERATION_BOOKKEEPING
from hf_rlft.errors import InputError, suggest
from hf_rlft.rollouts.settings import SamplingSettings, Stops
from hf_rlft.tokens.grammar import Grammar

_FOLLOWED = {setting.name for setting in fields(SamplingSettings)}
# These do not change which tokens are drawn.
_IGNORED = {
    *GENERATION_BOOKKEEPING,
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
# What TRL's config has by default, and so asks for nothing.
_OFF = _NEUTRAL | {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, "min_new_tokens": 0}
_OFF |= {"length_penalty": 1.0, "early_stopping": False}
_VLLM_NAMES = {"stop": "stop_strings", "stop_token_ids": "eos_token_id", "max_tokens": "max_new_tokens"}
_NEED_BEAMS = {"length_penalty", "early_stopping"}
_NEED_SAMPLING = {"top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
# Continuous batching in transformers 5.27 drops these, or never reads them.
_NOT_IN_CONTINUOUS_BATCHING = {
    "encoder_repetition_penalty",
    "forced_eos_token_id",
    "max_time",
    "min_length",
    "min_new_tokens",
    "num_beams",
    "repetition_penalty",
    "token_healing",
}


def ignored_settings(given: dict[str, Any], stored: GenerationConfig, continuous_batching: bool) -> dict[str, str]:
    """Return each of the user's generation settings that would change nothing, with why and what to do."""
    asked = {name for name, value in given.items() if value is not None and _OFF.get(name) != value}
    known = {name for name in stored.to_dict() | GenerationConfig().to_dict() if not name.startswith("_")}
    ignored = {
        name: f"transformers has no such generation setting. {suggest(_VLLM_NAMES.get(name, name), sorted(known))}"
        for name in asked - known
    }
    if {"max_length", "max_new_tokens"} <= asked:
        ignored["max_length"] = "`max_completion_length` takes its place. Set that instead."
    if "decoder_start_token_id" in asked and given["decoder_start_token_id"] != stored.decoder_start_token_id:
        ignored["decoder_start_token_id"] = "it is the model's. Set it in an encoder-decoder's `generation_config`."
    if (given.get("num_beams") or stored.num_beams or 1) == 1:
        ignored |= dict.fromkeys(asked & _NEED_BEAMS, "it needs `num_beams` above 1. Remove it, and use a reward.")
    if given.get("do_sample") is False:
        ignored |= dict.fromkeys(asked & _NEED_SAMPLING, "`do_sample` is false. Remove one of the two.")
    if continuous_batching:
        reason = "continuous batching does not follow it. Remove it, or turn that off."
        ignored |= dict.fromkeys(asked & _NOT_IN_CONTINUOUS_BATCHING, reason)
    return ignored


class StopReader:
    """Reads the stops from generation settings. It keeps the stop strings, which are slow to prepare."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self._strings: dict[tuple[str, ...], StopStringCriteria | None] = {(): None}

    def read(self, stored: GenerationConfig, overrides: dict[str, Any], eos_token_ids: list[int]) -> Stops:
        """The model's end tokens always end a completion, as in TRL. Those in the settings add to them."""
        merged = stored.to_diff_dict() | {name: value for name, value in overrides.items() if value is not None}
        strings = _as_tuple(merged.get("stop_strings"))
        if strings not in self._strings:
            try:
                self._strings[strings] = StopStringCriteria(self.tokenizer, list(strings))
            except ValueError as error:
                raise InputError(
                    f"The tokenizer cannot match the `stop_strings` {list(strings)}: {error}. Change them, or name "
                    "tokens with `eos_token_id`."
                ) from error
        token_ids = list(dict.fromkeys([*eos_token_ids, *_as_tuple(merged.get("eos_token_id"))]))
        forced_length = merged.get("max_new_tokens") if merged.get("forced_eos_token_id") is not None else None
        return Stops(token_ids, self._strings[strings], forced_length)


def _as_tuple(value: Any) -> tuple:
    return () if value is None else (value,) if isinstance(value, int | str) else tuple(value)


def read_sampling_settings(
    checkpoint_config: GenerationConfig, overrides: dict[str, Any], stops: Stops
) -> tuple[SamplingSettings | None, list[str]]:
    """Merge the checkpoint's settings with TRL's.

    Returns:
        The settings, or `None` with the names of those that only `generate` can follow.
    """
    merged = {**checkpoint_config.to_diff_dict(), **overrides}
    merged = {name: value for name, value in merged.items() if value is not None and _NEUTRAL.get(name) != value}
    foreign = sorted(merged.keys() - _FOLLOWED - _IGNORED)
    foreign += [name for name in ("max_new_tokens", "pad_token_id") if name not in merged]
    if foreign:
        return None, foreign
    # Where `top_k` is unset, `generate` takes 50.
    followed = {"top_k": 50} | {name: merged[name] for name in _FOLLOWED & merged.keys()}
    followed |= {"eos_token_id": stops.token_ids, "stop_strings": stops.strings}
    return SamplingSettings(**followed), []  # type: ignore[arg-type]


def clashes_with_grammar(grammar: Grammar, settings: SamplingSettings | None, foreign: list[str]) -> dict[str, object]:
    """Return each way in which sampling could break a grammar, and whether it holds."""
    if settings is None:
        return {f"the generation settings {foreign}": True}
    ends_within = set(filter(grammar.may_hold, settings.eos_token_id))
    too_short = settings.max_new_tokens < (grammar.max_length or 0)
    return {
        "`min_new_tokens` or `suppress_tokens`": settings.min_new_tokens or settings.suppress_tokens,
        "`stop_strings` or `max_time`": settings.stop_strings or settings.max_time is not None,
        f"a `max_completion_length` under its longest output, {grammar.max_length} tokens": too_short,
        "a token that the generation config or `generation_kwargs` takes for an end": ends_within
        != {grammar.eos_token_id},
    }
