"""Finding out whether the fast path gives a model's own results."""

from typing import NamedTuple

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hf_rlft.compat.patching import without_dropout
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain, sampling, scoring
from hf_rlft.rollouts.attention import Unsupported
from hf_rlft.rollouts.head import Head, score_logits
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.tokens.grammar import Grammar

_TOKENWISE_ADAPTERS = ("LORA", "IA3", "TRAINABLE_TOKENS")
_PROBE_TOKENS = 6


def causal_lm(model: nn.Module) -> PreTrainedModel:
    """Return the transformers model inside PEFT's wrapper, if there is one."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP2 or ZeRO-3 holds the weights."""
    return any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in model.parameters())


def structural_obstacle(model: nn.Module) -> str | None:
    """Say what rules out the fast path without running it.

    These are the things that a numerical check can miss: they may show only on long rows, on other batches, or once an
    adapter has moved from zero.
    """
    lm = causal_lm(model)
    if not isinstance(lm, PreTrainedModel) or not (
        lm.config.is_encoder_decoder or (lm.base_model is not lm and lm.config.get_text_config() is lm.config)
    ):
        return "the model is not a text-only causal LM"
    if other_types := set(getattr(lm.config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"the model has {', '.join(sorted(other_types))} layers"
    if any(isinstance(module, nn.Conv1d) for module in lm.modules()):
        return "the model mixes tokens outside attention"
    if any(kind in str(getattr(lm.config, "rope_parameters", "")) for kind in ("'dynamic'", "'longrope'")):
        return "the model's rotary embedding depends on the longest row of a batch"
    if is_sharded(lm):
        return "the weights are sharded"
    if getattr(lm, "is_loaded_in_8bit", False):
        return "8-bit layers round differently for each batch"
    if len({parameter.device for parameter in lm.parameters()}) > 1 or lm.device.type == "meta":
        return "the model is spread over several devices"
    for config in getattr(model, "peft_config", {}).values():
        reads_context = getattr(config, "alora_invocation_tokens", None) or getattr(config, "arrow_config", None)
        if config.peft_type not in _TOKENWISE_ADAPTERS or reads_context:
            return f"this {config.peft_type.value} adapter is not known to treat each token alone"
    return None


def probe_rows(batch: RolloutBatch, grammar: Grammar | None) -> RolloutBatch:
    """Make a small batch with what can go wrong in it: a shared prompt, padding, and completions of two lengths."""
    lengths = batch.prompt_mask.sum(dim=1)
    longest, shortest = (
        batch.prompt_ids[row, -int(lengths[row]) :].tolist() for row in (lengths.argmax(), lengths.argmin())
    )
    generator = torch.Generator().manual_seed(0)
    completions = []
    for length in (_PROBE_TOKENS, _PROBE_TOKENS, _PROBE_TOKENS // 2):
        if grammar is None:
            completions.append([longest[i] for i in torch.randint(len(longest), (length,), generator=generator)])
            continue
        state, tokens = torch.zeros(1, dtype=torch.long), []
        for _ in range(min(length, grammar.max_length)):
            column = torch.multinomial(grammar.allowed(state).float(), 1, generator=generator)[0]
            state = grammar.advance(state, column)
            tokens.append(int(grammar.token_ids[column]))
        completions.append(tokens)
    # Room for the completions is taken from the prompts, which may be as long as the model allows.
    longest, shortest = (prompt[: max(len(prompt) - _PROBE_TOKENS, _PROBE_TOKENS)] for prompt in (longest, shortest))
    return RolloutBatch.from_lists(
        [longest, longest, shortest[: max(1, len(shortest) - 1)]], completions, lengths.device
    )


class Verdict(NamedTuple):
    """Why each job is wrong on the fast path, or `None`.

    Attributes:
        counts_padding: Whether the model, given no positions, counts a row's padding. OPT reads them off the mask.
    """

    sampling: str | None
    scoring: str | None
    counts_padding: bool = True


@torch.no_grad()
def compare_paths(
    model: nn.Module, rows: RolloutBatch, grammar: Grammar | None, fold_adapters: bool, head_in_fp32: bool
) -> Verdict:
    """Run both paths on these rows."""
    lm, mask = causal_lm(model), rows.completion_mask
    low_precision = torch.is_autocast_enabled(lm.device.type) or any(p.dtype != torch.float32 for p in lm.parameters())

    def decode() -> Tensor:
        head = Head(lm, grammar, head_in_fp32)
        columns, states = (rows.completion_ids, None) if grammar is None else grammar.trace(rows.completion_ids, mask)
        steps = []
        with sampling.decoding(lm, rows, head, fold_adapters) as (decoder, _, hidden):
            for step in range(columns.size(1)):
                logits = head.logits(hidden, None if states is None else states[:, step])
                steps.append(score_logits(logits, columns[:, step])[0].log_probs)
                hidden = decoder.step(rows.completion_ids[:, step])
        return torch.stack(steps, dim=1)

    def fast_scores(count_padding: bool) -> Tensor:
        settings = ScoringSettings(count_padding=count_padding)
        return scoring.score(model, lm, rows, grammar, settings, head_in_fp32).log_probs

    def plain_scores(count_padding: bool) -> Tensor:
        return plain.score(model, rows, grammar, ScoringSettings(count_padding=count_padding)).log_probs

    def error(first: Tensor, second: Tensor) -> float:
        return float((first - second)[mask].abs().mean())

    def judge(difference: float) -> str | None:
        tolerance = 0.15 if low_precision else 2e-4
        return None if difference <= tolerance else f"its log-probabilities are off by {difference:.2g}"

    try:
        with without_dropout(model):
            unshifted, expected = fast_scores(False), plain_scores(False)
            in_sampling, in_scoring = judge(error(decode(), expected)), judge(error(unshifted, expected))
            as_trl_scores = plain_scores(True)
            if_counted, if_not = error(fast_scores(True), as_trl_scores), error(unshifted, as_trl_scores)
    except Unsupported as reason:
        return Verdict(str(reason), str(reason))
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as failure:
        if isinstance(failure, torch.OutOfMemoryError):
            raise
        message = f"it fails on this model with {type(failure).__name__}: {failure}"
        return Verdict(message, message)
    # Under rotary positions both fit. Rounding must not pick between them, or a resumed run might pick the other.
    counts_padding = if_counted <= 3 * if_not + 1e-4
    return Verdict(in_sampling, in_scoring or judge(if_counted if counts_padding else if_not), counts_padding)
