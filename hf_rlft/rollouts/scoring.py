"""Log-probabilities on the fast path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import patched
from hf_rlft.compat.transformers import patched_through_backward
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.rollouts import seq2seq
from hf_rlft.rollouts.attention import PackedAttention, Unsupported, packed_attention, run_backbone
from hf_rlft.rollouts.head import Head
from hf_rlft.rollouts.input_hook import hooked_pass
from hf_rlft.rollouts.layers import lean_layers
from hf_rlft.rollouts.packing import Packing
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.tokens.grammar import Grammar


def score(
    model: nn.Module,
    lm: PreTrainedModel,
    batch: RolloutBatch,
    grammar: Grammar | None,
    settings: ScoringSettings,
    head_in_fp32: bool = False,
) -> TokenScores:
    """Score each completion token, reading each distinct prompt once. Results have shape `(B, C)`.

    Args:
        model: `lm` inside whatever wraps it. The call goes through the wrappers, so that they reduce gradients.
        lm: The transformers model.
    """
    mask, unpatched_forward = batch.completion_mask.bool(), lm.forward
    columns, states = (batch.completion_ids, None) if grammar is None else grammar.trace(batch.completion_ids, mask)

    def forward(*args: Any, **kwargs: Any) -> TokenScores:
        if lm.config.is_encoder_decoder:
            with patched_through_backward(lm, list(lean_layers(lm))):
                hidden = _decoder_states(lm, unpatched_forward, batch)
        else:
            hidden = _predicting_states(lm, batch, settings.count_padding)
        return Head(lm, grammar, head_in_fp32).score(
            settings.with_other_head(hidden),
            columns[mask],
            None if states is None else states[mask],
            settings.temperature,
            settings.entropy_gradient,
        )

    with patched([(lm, "forward", forward)]):
        scores = model(input_ids=batch.prompt_ids)
    return TokenScores(*(torch.zeros_like(mask, dtype=field.dtype).masked_scatter(mask, field) for field in scores))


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


def _predicting_states(lm: PreTrainedModel, batch: RolloutBatch, count_padding: bool) -> Tensor:
    """Return what a causal LM's head reads to predict each completion token that counts, shape `(N, D)`."""
    mask, packing = batch.completion_mask.bool(), Packing(batch, count_padding)
    attention = PackedAttention(packing)

    def packed(added: Tensor, width: int) -> Tensor:
        # A token sits at the position that predicts the next.
        added, places = added[:, :-1][mask[:, 1:]], packing.predictors[:, 1:][mask[:, 1:]]
        return added.new_zeros(width, added.size(1)).index_copy(0, places, added)[None]

    with patched_through_backward(lm, [packed_attention(lm), *lean_layers(lm)]), hooked_pass(lm, batch, packed):
        hidden = run_backbone(lm, packing.input_ids, packing.position_ids, attention)[0]
    if len(attention.layers) != lm.config.num_hidden_layers:
        raise Unsupported("some of the model's layers do not use transformers' attention interface")
    return hidden.index_select(0, packing.predictors[mask])
