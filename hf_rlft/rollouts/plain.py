"""The plain path: every row by itself, through the model's own `generate` and logits. The fast path answers to it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    UnbatchedClassifierFreeGuidanceLogitsProcessor,
)

from hf_rlft.compat.patching import patched, without_dropout
from hf_rlft.compat.sharding import is_sharded
from hf_rlft.compat.transformers import router_loss
from hf_rlft.data.batches import RolloutBatch, TokenScores, pad_on_the_right
from hf_rlft.rollouts.head import read_targets, score_logits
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

    logits = output.logits[:, -counts.size(1) :][:, :width]
    targets, _ = read_targets(rows, grammar, logits.size(-1), settings.candidates)
    if grammar is not None and grammar.token_ids is not None:
        logits = logits[..., grammar.token_ids.to(logits.device)]
    logits = targets.restrict(logits.to(mask.device).float() / settings.temperature)
    scores, _ = score_logits(logits, targets.columns, targets.candidates)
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
    processors = LogitsProcessorList([] if grammar is None else [grammar.logits_processor()])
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
            synced_gpus=is_sharded(lm),
            stopping_criteria=StoppingCriteriaList(filter(None, [settings.stop_strings])),
        )
    # To `generate`, the tokens so far are the decoder's.
    seen = RolloutBatch(output[:, :width], mask, output[:, width:], torch.ones_like(output[:, width:]).bool())
    return prompts.with_completions(*Stops(settings.eos_token_id, settings.stop_strings).cut(seen)[2:])


def _inner(model: nn.Module) -> Any:
    """Return the transformers model inside the wrappers of PEFT, DDP and DeepSpeed."""
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))
