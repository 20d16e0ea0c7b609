"""Log-probabilities on the fast path."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_rlft.rollouts.attention import PackedAttention, Unsupported, own_attention, run_backbone
from hf_rlft.rollouts.batches import Rows, ScoringSettings
from hf_rlft.rollouts.head import Head, TokenScores
from hf_rlft.rollouts.layers import lean_layers
from hf_rlft.rollouts.packing import Packing
from hf_rlft.rollouts.patching import patched, patched_through_backward
from hf_rlft.tokens.grammar import Grammar


def score(
    model: nn.Module,
    lm: PreTrainedModel,
    rows: Rows,
    grammar: Grammar | None,
    settings: ScoringSettings,
    head_in_fp32: bool = False,
) -> TokenScores:
    """Score each completion token, reading each distinct prompt once. Results have shape `(B, C)`.

    Args:
        model: `lm` inside whatever wraps it. The call goes through the wrappers, so that they reduce gradients.
        lm: The transformers model.
    """
    mask = rows.completion_mask.bool()
    packing = Packing(*rows, count_padding=settings.count_padding)
    columns, states = (rows.completion_ids, None) if grammar is None else grammar.trace(rows.completion_ids, mask)

    def forward(*args: Any, **kwargs: Any) -> TokenScores:
        attention = PackedAttention(packing)
        with patched_through_backward(lm, [own_attention(lm), *lean_layers(lm)]):
            hidden = run_backbone(lm, packing.input_ids, packing.position_ids, attention)[0]
        if len(attention.layers) != lm.config.num_hidden_layers:
            raise Unsupported("some of the model's layers do not use transformers' attention interface")
        return Head(lm, grammar, head_in_fp32).score(
            hidden.index_select(0, packing.predictors[mask]),
            columns[mask],
            None if states is None else states[mask],
            settings.temperature,
            settings.entropy_gradient,
        )

    with patched([(lm, "forward", forward)]):
        scores = model(input_ids=packing.input_ids)
    return TokenScores(*(torch.zeros_like(mask, dtype=field.dtype).masked_scatter(mask, field) for field in scores))
