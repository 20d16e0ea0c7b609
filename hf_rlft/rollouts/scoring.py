"""Log-probabilities on the fast path."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import patched
from hf_rlft.compat.transformers import patched_through_backward
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.rollouts import seq2seq
from hf_rlft.rollouts.attention import PackedAttention, Unsupported, own_attention, run_backbone
from hf_rlft.rollouts.head import Head
from hf_rlft.rollouts.layers import lean_layers
from hf_rlft.rollouts.packing import Packing
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.rollouts.steering import steered
from hf_rlft.tokens.grammar import Grammar


def score(
    model: nn.Module,
    lm: PreTrainedModel,
    rows: RolloutBatch,
    grammar: Grammar | None,
    settings: ScoringSettings,
    head_in_fp32: bool = False,
) -> TokenScores:
    """Score each completion token, reading each distinct prompt once. Results have shape `(B, C)`.

    Args:
        model: `lm` inside whatever wraps it. The call goes through the wrappers, so that they reduce gradients.
        lm: The transformers model.
    """
    mask, own_forward = rows.completion_mask.bool(), lm.forward
    columns, states = (rows.completion_ids, None) if grammar is None else grammar.trace(rows.completion_ids, mask)

    def forward(*args: Any, **kwargs: Any) -> TokenScores:
        if lm.config.is_encoder_decoder:
            with patched_through_backward(lm, list(lean_layers(lm))):
                hidden = seq2seq.predicting_states(lm, own_forward, rows)
        else:
            hidden = _predicting_states(lm, rows, settings.count_padding)
        return Head(lm, grammar, head_in_fp32).score(
            settings.with_other_head(hidden),
            columns[mask],
            None if states is None else states[mask],
            settings.temperature,
            settings.entropy_gradient,
        )

    with patched([(lm, "forward", forward)]):
        scores = model(input_ids=rows.prompt_ids)
    return TokenScores(*(torch.zeros_like(mask, dtype=field.dtype).masked_scatter(mask, field) for field in scores))


def _predicting_states(lm: PreTrainedModel, rows: RolloutBatch, count_padding: bool) -> Tensor:
    """Return what a causal LM's head reads to predict each completion token that counts, shape `(N, D)`."""
    mask, packing = rows.completion_mask.bool(), Packing(*rows, count_padding=count_padding)
    attention = PackedAttention(packing)

    def offsets(ids: Tensor) -> Tensor:
        # A token sits at the position that predicts the next.
        added, places = lm.steering(rows)[:, :-1][mask[:, 1:]], packing.predictors[:, 1:][mask[:, 1:]]
        return added.new_zeros(ids.size(1), added.size(1)).index_copy(0, places, added)[None]

    with patched_through_backward(lm, [own_attention(lm), *lean_layers(lm)]), steered(lm, offsets):
        hidden = run_backbone(lm, packing.input_ids, packing.position_ids, attention)[0]
    if len(attention.layers) != lm.config.num_hidden_layers:
        raise Unsupported("some of the model's layers do not use transformers' attention interface")
    return hidden.index_select(0, packing.predictors[mask])
