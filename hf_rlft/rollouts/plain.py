"""The plain path: every row by itself, through the model's own `generate` and logits. The fast path answers to it."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, PreTrainedModel

from hf_rlft.rollouts.batches import Rows, SamplingSettings, ScoringSettings, pad_prompts
from hf_rlft.rollouts.head import TokenScores, score_logits
from hf_rlft.rollouts.patching import patched, without_dropout
from hf_rlft.tokens.grammar import Grammar


def score(model: nn.Module, rows: Rows, grammar: Grammar | None, settings: ScoringSettings) -> TokenScores:
    """Score each completion token. Results have shape `(B, C)`."""
    mask = torch.cat([rows.prompt_mask, rows.completion_mask], dim=1).long()
    width = rows.completion_ids.size(1)
    inputs = {"input_ids": torch.cat([rows.prompt_ids, rows.completion_ids], dim=1), "attention_mask": mask}
    if not settings.count_padding:
        inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
    logits = model(**inputs, use_cache=False, logits_to_keep=width + 1).logits[:, -width - 1 : -1]

    targets = rows.completion_ids
    if grammar is not None:
        targets, states = grammar.trace(rows.completion_ids, rows.completion_mask)
        logits = logits[..., grammar.token_ids.to(logits.device)].masked_fill(~grammar.allowed(states), -torch.inf)
    scores, _ = score_logits(logits.float() / settings.temperature, targets)
    return TokenScores(*(field.masked_fill(~rows.completion_mask.bool(), 0) for field in scores))


def sample(
    model: PreTrainedModel,
    prompts: Sequence[Sequence[int]],
    grammar: Grammar | None,
    settings: SamplingSettings,
    seed: int,
) -> list[list[int]]:
    """Sample one completion for each prompt, up to and with its end-of-sequence token."""
    ids, mask = pad_prompts(prompts, settings.pad_token_id, model.device)
    processors = LogitsProcessorList([] if grammar is None else [_FollowGrammar(grammar, ids.size(1))])
    lm = model.get_base_model() if hasattr(model, "get_base_model") else model
    with (
        torch.no_grad(),
        without_dropout(model),
        # Or the checkpoint's own settings would fill in those that we leave unset.
        patched([(target, "generation_config", GenerationConfig()) for target in {model, lm}]),
        torch.random.fork_rng([] if ids.device.type == "cpu" else [ids.device], device_type=ids.device.type),
    ):
        torch.manual_seed(seed)
        config = GenerationConfig(**asdict(settings), use_cache=True)
        output = model.generate(
            input_ids=ids, attention_mask=mask.long(), generation_config=config, logits_processor=processors
        )
    completions = output[:, ids.size(1) :].tolist()
    ends = [[index for index, token in enumerate(row) if token in settings.eos_token_id] for row in completions]
    return [row[: end[0] + 1] if end else row for row, end in zip(completions, ends, strict=True)]


class _FollowGrammar(LogitsProcessor):
    def __init__(self, grammar: Grammar, prompt_width: int) -> None:
        self.grammar = grammar
        self.prompt_width = prompt_width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        written = input_ids[:, self.prompt_width :]
        before_end = (written == self.grammar.eos_token_id).cumsum(dim=1) == 0
        # One more position, outside the mask, to learn the state that follows the last token.
        _, states = self.grammar.trace(nn.functional.pad(written, (0, 1)), nn.functional.pad(before_end, (0, 1)))
        allowed = torch.zeros_like(scores, dtype=torch.bool)
        allowed[:, self.grammar.token_ids.to(scores.device)] = self.grammar.allowed(states[:, -1])
        return scores.masked_fill(~allowed, -torch.inf)
