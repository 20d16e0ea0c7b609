"""The plain path: every row by itself, through the model's own `generate` and logits. The fast path answers to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from hf_rlft.compat.patching import patched, without_dropout
from hf_rlft.compat.transformers import router_loss
from hf_rlft.data.batches import RolloutBatch, TokenScores, pad_on_the_right
from hf_rlft.rollouts.head import score_logits
from hf_rlft.rollouts.input_hook import hooked_decoding, hooked_pass
from hf_rlft.rollouts.seq2seq import decoder_inputs, start_token
from hf_rlft.rollouts.settings import Guidance, SamplingSettings, ScoringSettings, Stops
from hf_rlft.tokens.grammar import Grammar


def score(model: nn.Module, rows: RolloutBatch, grammar: Grammar | None, settings: ScoringSettings) -> TokenScores:
    """Score each completion token. Results have shape `(B, C)`."""
    lm, width = _inner(model), rows.completion_ids.size(1)
    inputs: dict[str, Any]
    if lm.config.is_encoder_decoder:
        ids, mask = pad_on_the_right(rows.prompt_ids, rows.prompt_mask)
        inputs = {
            "input_ids": ids,
            "attention_mask": mask.long(),
            "decoder_input_ids": decoder_inputs(lm, rows.completion_ids),
        }
        counts = rows.completion_mask.bool()
    else:
        mask = torch.cat([rows.prompt_mask, rows.completion_mask], dim=1).long()
        ids = torch.cat([rows.prompt_ids, rows.completion_ids], dim=1)
        inputs = {"input_ids": ids, "attention_mask": mask, "logits_to_keep": width + 1}
        if not settings.count_padding:
            inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)
        # The last position predicts nothing.
        counts = nn.functional.pad(rows.completion_mask.bool(), (0, 1))
    with (
        hooked_pass(lm, rows),
        lm.get_output_embeddings().register_forward_pre_hook(lambda _, args: settings.with_other_head(args[0], counts)),
    ):
        output = model(**inputs, **settings.model_options, use_cache=False)
    if settings.on_router_loss:
        settings.on_router_loss(router_loss(lm, output, mask))

    logits, targets = output.logits[:, -counts.size(1) :][:, :width], rows.completion_ids
    if grammar is not None:
        targets, states = grammar.trace(rows.completion_ids, rows.completion_mask)
        logits = logits[..., grammar.token_ids.to(logits.device)].masked_fill(~grammar.allowed(states), -torch.inf)
    scores, _ = score_logits(logits.float() / settings.temperature, targets)
    return TokenScores(*(field.masked_fill(~rows.completion_mask.bool(), 0) for field in scores))


def sample(
    model: PreTrainedModel,
    prompts: RolloutBatch,
    grammar: Grammar | None,
    settings: SamplingSettings,
    seed: int,
    num_beams: int = 1,
    guidance: Sequence[Guidance] = (),
) -> RolloutBatch:
    """Sample one completion for each prompt, up to and with its end-of-sequence token."""
    if any(len(set(map(len, bases))) > 1 for _, bases in guidance):
        # transformers' guidance gives padded prompts the wrong positions, so each row goes by itself.
        written = []
        for row, mask in enumerate(prompts.prompt_mask.bool()):
            alone = RolloutBatch(prompts.prompt_ids[row, mask][None], mask[mask][None], *prompts.select(slice(1))[2:])
            of_row = [Guidance(scale, [bases[row]]) for scale, bases in guidance]
            done = sample(model, alone, grammar, settings, seed + row, num_beams, of_row)
            written.append(done.completion_ids[done.completion_mask])
        ids = nn.utils.rnn.pad_sequence(written, batch_first=True, padding_value=-1)
        return prompts.with_completions(ids.clamp(min=0), ids >= 0)
    lm, ids, mask = _inner(model), prompts.prompt_ids, prompts.prompt_mask
    width, start = ids.size(1), None
    if lm.config.is_encoder_decoder:
        (ids, mask), width, start = pad_on_the_right(ids, mask), 1, start_token(lm)
    processors = LogitsProcessorList([] if grammar is None else [_FollowGrammar(grammar, width)])
    processors[:0] = [
        UnbatchedClassifierFreeGuidanceLogitsProcessor(scale, lm, ids.new_tensor(bases)) for scale, bases in guidance
    ]
    with (
        hooked_decoding(lm, prompts),
        torch.no_grad(),
        without_dropout(model),
        # Or the checkpoint's own settings would fill in those that we leave unset.
        patched([(target, "generation_config", GenerationConfig()) for target in {model, lm}]),
        torch.random.fork_rng([] if ids.device.type == "cpu" else [ids.device], device_type=ids.device.type),
    ):
        torch.manual_seed(seed)
        options = {**vars(settings), "stop_strings": None, "num_beams": num_beams, "decoder_start_token_id": start}
        output = model.generate(
            input_ids=ids,
            attention_mask=mask.long(),
            generation_config=GenerationConfig(**options, use_cache=True),
            logits_processor=processors,
            stopping_criteria=StoppingCriteriaList(filter(None, [settings.stop_strings])),
        )
    # To `generate`, the tokens so far are the decoder's.
    seen = RolloutBatch(output[:, :width], mask, output[:, width:], torch.ones_like(output[:, width:]).bool())
    return prompts.with_completions(*Stops(settings.eos_token_id, settings.stop_strings).cut(seen)[2:])


def _inner(model: nn.Module) -> Any:
    """Return the transformers model inside the wrappers of PEFT, DDP and DeepSpeed."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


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
