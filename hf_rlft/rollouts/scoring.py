"""Log-probabilities on the fast path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import patched
from hf_rlft.compat.transformers import patched_through_backward, router_loss
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.rollouts import seq2seq
from hf_rlft.rollouts.attention import PackedAttention
from hf_rlft.rollouts.backbone import backbone_of, run_backbone
from hf_rlft.rollouts.head import Head
from hf_rlft.rollouts.input_hook import hooked_pass
from hf_rlft.rollouts.layers import lean_layers
from hf_rlft.rollouts.mixers import PackedMixing
from hf_rlft.rollouts.packing import pack_rollouts
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.tokens.grammar import Grammar


def score(
    model: nn.Module,
    lm: PreTrainedModel,
    batch: RolloutBatch,
    grammar: Grammar | None,
    settings: ScoringSettings,
    head_in_fp32: bool = False,
    ignores_padding: bool = False,
) -> TokenScores:
    """Score each completion token, reading each shared prefix once. Results have shape `(B, C)`.

    Args:
        model: `lm` inside whatever wraps it. The call goes through the wrappers, so that they reduce gradients.
        lm: The transformers model.
        ignores_padding: Whether the model gives the same wherever a row starts, so that rows share all the more.
    """
    mask, unpatched_forward = batch.completion_mask.bool(), lm.forward
    columns, states = (batch.completion_ids, None) if grammar is None else grammar.trace(batch.completion_ids, mask)
    scored = mask if settings.needed is None else mask & settings.needed
    lengths = batch.prompt_mask.sum(dim=1) + mask.sum(dim=1)
    longest = batch.prompt_ids.size(1) + mask.size(1) if settings.count_padding else int(lengths.max())
    read, wanted = batch._replace(completion_mask=mask), scored
    if settings.needed is not None and settings.on_router_loss is None:
        read, wanted = _only_what_leads_to(scored, batch)

    def forward(*args: Any, **kwargs: Any) -> TokenScores:
        if lm.config.is_encoder_decoder:
            with patched_through_backward(lm, list(lean_layers(lm))):
                hidden = _decoder_states(lm, unpatched_forward, read)
        else:
            hidden = _predicting_states(lm, read, settings, settings.count_padding and not ignores_padding, longest)
        return Head(lm, grammar, head_in_fp32).score(
            settings.with_other_head(hidden if settings.needed is None else hidden[wanted[read.completion_mask]]),
            columns[scored],
            None if states is None else states[scored],
            settings.temperature,
            settings.entropy_gradient,
        )

    with patched([(lm, "forward", forward)]):
        scores = model(input_ids=batch.prompt_ids)
    return TokenScores(*(torch.zeros_like(mask, dtype=field.dtype).masked_scatter(scored, field) for field in scores))


def _only_what_leads_to(scored: Tensor, batch: RolloutBatch) -> tuple[RolloutBatch, Tensor]:
    """Drop the rows, and the ends of rows, that no scored token follows. Also return which tokens left are scored."""
    batch = batch._replace(completion_mask=scored.flip(1).cumsum(dim=1).flip(1) > 0)
    if len(rows := scored.any(dim=1).nonzero().squeeze(1)):
        return batch.select(rows), scored[rows]
    # One token still runs, so that each gradient is zero and not missing, as the optimiser and other processes expect.
    first = batch.select(slice(1))
    return first._replace(prompt_ids=first.prompt_ids[:, -1:], prompt_mask=first.prompt_mask[:, -1:]), scored[:1]


def _decoder_states(lm: PreTrainedModel, forward: Callable[..., Any], batch: RolloutBatch) -> Tensor:
    """As `_predicting_states`, for an encoder-decoder, which reads sources of like length together."""
    mask, parts, places = batch.completion_mask.bool(), [], []
    numbers = mask.flatten().cumsum(dim=0).view_as(mask)
    for band in seq2seq.length_bands(batch.prompt_mask.sum(dim=1)):
        width = max(1, int(mask[band].sum(dim=1).max()))
        in_band = batch.select(band).with_completions(batch.completion_ids[band, :width], mask[band, :width])
        with hooked_pass(lm, in_band):
            parts.append(seq2seq.predicting_states(lm, forward, in_band))
        places.append(numbers[band][mask[band]])
    return torch.cat(parts).index_select(0, torch.cat(places).argsort())


def _predicting_states(
    lm: PreTrainedModel, batch: RolloutBatch, settings: ScoringSettings, count_padding: bool, longest: int
) -> Tensor:
    """Return what a causal LM's head reads to predict each completion token that counts, shape `(N, D)`."""
    mask = batch.completion_mask
    packing, ends = pack_rollouts(batch, count_padding, read_last=settings.on_router_loss is not None)
    spans = zip(ends, batch.prompt_mask.sum(dim=1).tolist(), mask.sum(dim=1).tolist(), strict=True)
    predictors = torch.cat([end.path[start - 1 :][:length] for end, start, length in spans]).to(packing.device)

    def packed(added: Tensor, width: int) -> Tensor:
        # A token sits at the position that predicts the next.
        places = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, predictors)[:, 1:][mask[:, 1:]]
        return added.new_zeros(width, added.size(2)).index_copy(0, places, added[:, :-1][mask[:, 1:]])[None]

    patches = backbone_of(lm).patches(PackedAttention(packing), PackedMixing(packing), longest)
    with patched_through_backward(lm, [*patches, *lean_layers(lm)]), hooked_pass(lm, batch, packed):
        output = run_backbone(lm, packing.input_ids, packing.position_ids, **settings.model_options)
    if settings.on_router_loss:
        occurrences = torch.cat([end.path for end in ends]).bincount(minlength=len(packing))
        settings.on_router_loss(router_loss(lm, output, occurrences.to(packing.device)))
    return output.last_hidden_state[0].index_select(0, predictors)
