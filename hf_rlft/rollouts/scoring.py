"""Log-probabilities on the fast path."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import Patch, patched
from hf_rlft.compat.sharding import gather_with_parent, gathers_by_module
from hf_rlft.compat.transformers import patched_through_backward, router_loss
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.rollouts import seq2seq
from hf_rlft.rollouts.attention import PackedAttention
from hf_rlft.rollouts.backbone import backbone_of, run_backbone, vocabulary_size
from hf_rlft.rollouts.compiling import Regions, only_regions
from hf_rlft.rollouts.head import Head, read_targets
from hf_rlft.rollouts.input_hook import hooked_pass
from hf_rlft.rollouts.layers import lean_layers
from hf_rlft.rollouts.mixers import PackedMixing
from hf_rlft.rollouts.packing import Packing, Segment, pack_rollouts
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.rollouts.whole_rows import WholeRows
from hf_rlft.tokens.grammar import Grammar


@dataclass(frozen=True)
class Sharing:
    """How a causal LM's rows can share their tokens, as the self-check found.

    Attributes:
        padding: What the model makes of the padding before a prompt, when it is given no positions. It `counts` it, as
            GPT-2 does; `skips` it, as OPT does; or gives the same `either` way, as with rotary positions.
        needs_whole_rows: Whether its attention must be left to the model.
    """

    padding: Literal["counts", "skips", "either"] = "counts"
    needs_whole_rows: bool = False

    def pack(self, batch: RolloutBatch, count_padding: bool, read_last: bool = False) -> tuple[Packing, list[Segment]]:
        """Prompts of different lengths share a prefix only if they start at the same position."""
        ways = {"counts": [True], "skips": [False], "either": [True, False]}[self.padding] if count_padding else [False]
        return min((pack_rollouts(batch, way, read_last) for way in ways), key=lambda packed: len(packed[0]))


def score(
    model: nn.Module,
    lm: PreTrainedModel,
    batch: RolloutBatch,
    grammar: Grammar | None,
    settings: ScoringSettings,
    head_in_fp32: bool = False,
    sharing: Sharing | None = None,
    regions: Regions | None = None,
) -> TokenScores:
    """Score each completion token, reading each shared prefix once. Results have shape `(B, C)`.

    Args:
        model: `lm` inside whatever wraps it. The call goes through the wrappers, so that they reduce gradients.
        lm: The transformers model.
        regions: What compiles parts of it.
    """
    mask, unpatched_forward = batch.completion_mask.bool(), lm.forward
    targets, is_forced = read_targets(batch, grammar, vocabulary_size(lm), settings.candidates)
    scored = mask if settings.needed is None else mask & settings.needed
    lengths = batch.prompt_mask.sum(dim=1) + mask.sum(dim=1)
    longest = batch.prompt_ids.size(1) + mask.size(1) if settings.count_padding else int(lengths.max())
    read, wanted = batch._replace(completion_mask=mask), scored
    if settings.needed is not None and settings.on_router_loss is None:
        read, wanted = _only_what_leads_to(scored, batch)

    def forward(*args: Any, **kwargs: Any) -> TokenScores:
        # ZeRO-3's hooks, on every linear layer, would break each compiled region apart.
        layers = regions.patches(lm) if regions and not gathers_by_module(lm) else list(lean_layers(lm))
        if lm.config.is_encoder_decoder:
            with patched_through_backward(lm, layers):
                hidden = _decoder_states(lm, unpatched_forward, read)
        else:
            hidden = _predicting_states(lm, read, settings, sharing or Sharing(), longest, layers)
        hidden = settings.with_other_head(hidden if settings.needed is None else hidden[wanted[read.completion_mask]])
        return _within_head(lm, apply_head, hidden if grammar is None else hidden[chosen[scored]])

    def apply_head(hidden: Tensor) -> TokenScores:
        head = Head(lm, grammar, head_in_fp32)
        return head.score(hidden, targets.select(chosen), settings.temperature, settings.entropy_gradient)

    # A forced token has probability 1, and needs no head.
    chosen = scored & ~is_forced
    with patched([(lm, "forward", forward)]), only_regions(regions):
        scores = model(input_ids=batch.prompt_ids)
    scores = TokenScores(*(torch.zeros_like(mask, dtype=part.dtype).masked_scatter(chosen, part) for part in scores))
    return scores._replace(is_top1=scores.is_top1 | (scored & is_forced))


def _within_head(lm: PreTrainedModel, apply: Callable[[Tensor], TokenScores], hidden: Tensor) -> TokenScores:
    """ZeRO-3 gathers the head's weights only for a call of its module, so that call does our work."""
    if not gathers_by_module(layer := lm.get_output_embeddings()):
        return apply(hidden)
    gather_with_parent(layer)
    with patched([(layer, "forward", lambda states: tuple(apply(states)))]):
        return TokenScores(*layer(hidden))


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
    for band in seq2seq.length_bands(lm, batch.prompt_mask.sum(dim=1)):
        width = max(1, int(mask[band].sum(dim=1).max()))
        in_band = batch.select(band).with_completions(batch.completion_ids[band, :width], mask[band, :width])
        with hooked_pass(lm, in_band):
            parts.append(seq2seq.predicting_states(lm, forward, in_band))
        places.append(numbers[band][mask[band]])
    return torch.cat(parts).index_select(0, torch.cat(places).argsort())


def _predicting_states(
    lm: PreTrainedModel,
    batch: RolloutBatch,
    settings: ScoringSettings,
    sharing: Sharing,
    longest: int,
    layers: list[Patch],
) -> Tensor:
    """Return what a causal LM's head reads to predict each completion token that counts, shape `(N, D)`."""
    mask = batch.completion_mask
    packing, ends = sharing.pack(batch, settings.count_padding, read_last=settings.on_router_loss is not None)
    spans = zip(ends, batch.prompt_mask.sum(dim=1).tolist(), mask.sum(dim=1).tolist(), strict=True)
    predictors = torch.cat([end.path[start - 1 :][:length] for end, start, length in spans]).to(packing.device)

    rows = WholeRows(packing) if sharing.needs_whole_rows else None

    def laid_out(added: Tensor, width: int) -> Tensor:
        # A token sits at the position that predicts the next.
        places = torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, predictors)[:, 1:][mask[:, 1:]]
        packed = added.new_zeros(len(packing), added.size(2)).index_copy(0, places, added[:, :-1][mask[:, 1:]])[None]
        return rows.unpack(packed) if rows else packed

    if rows:
        patches, inputs = rows.patches(lm), rows.inputs(packing)
    else:
        patches = [*backbone_of(lm).patches(PackedAttention(packing), PackedMixing(packing), longest), *layers]
        inputs = {"input_ids": packing.input_ids, "position_ids": packing.position_ids}
        if settings.kept:
            with patched(patches):
                patches += settings.kept.reusing(lm, packing)
    with patched_through_backward(lm, patches), hooked_pass(lm, batch, laid_out):
        output = run_backbone(lm, **inputs, **settings.model_options)
    if settings.on_router_loss:
        counts = torch.cat([end.path for end in ends]).bincount(minlength=len(packing)).to(packing.device)
        if rows and output.router_logits and len(output.router_logits[0]) != len(packing):
            counts = counts.new_zeros(rows.tokens.numel()).index_copy(0, rows.places, counts)
        settings.on_router_loss(router_loss(lm, output, counts))
    return (rows.pack(output.last_hidden_state) if rows else output.last_hidden_state)[0].index_select(0, predictors)
