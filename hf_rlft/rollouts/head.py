"""The LM head, applied only where it is needed and over only the tokens that are allowed."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from hf_rlft.compat.peft import select_rows
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.rollouts.products import HalfCopies, linear_for_few_rows
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.masks import ALL_COLUMNS, Forbidden

# How many logits exist at once. A CPU gains nothing from more; a GPU needs large products to stay busy.
_CHUNK_LOGITS = {"cpu": 2**23}
_DEFAULT_CHUNK_LOGITS = 2**26
_BLOCK, _BLOCK_ROWS = 2048, 512


class Targets(NamedTuple):
    """Tokens to score, as columns of the head.

    Attributes:
        columns: Shape `(...)`.
        states: Shape `(...)`: the grammar's state before each, from which `forbidden` makes its mask.
        candidates: Shape `(..., K)`, padded with −1: the columns that a truncated sampler chose each from.
    """

    columns: Tensor
    states: Tensor | None = None
    candidates: Tensor | None = None
    forbidden: Forbidden | None = None

    def select(self, index: Tensor | slice) -> "Targets":
        return Targets(*(None if part is None else part[index] for part in self[:3]), self.forbidden)  # type: ignore[arg-type, call-arg]

    def restrict(self, logits: Tensor, columns: slice = ALL_COLUMNS) -> Tensor:
        """Put −∞ where the grammar forbids, in place."""
        if self.states is None or self.forbidden is None:
            return logits
        return logits.masked_fill_(self.forbidden(self.states, columns), -torch.inf)


def read_targets(
    batch: RolloutBatch, grammar: Grammar | None, width: int, candidates: Tensor | None
) -> tuple[Targets, Tensor]:
    """Return a batch's completions as targets, for a head with `width` rows, and which of them the grammar forced."""
    ids, mask = batch.completion_ids, batch.completion_mask.bool()
    if grammar is None:
        return Targets(ids, candidates=candidates), torch.zeros_like(mask)
    trace = grammar.masks(ids, mask, width)
    if candidates is not None and grammar.token_ids is not None:
        token_ids = grammar.token_ids.to(ids.device)
        places = torch.searchsorted(token_ids, candidates.contiguous())
        candidates = torch.where(torch.isin(candidates, token_ids), places, -1)
    return Targets(trace.columns, trace.states, candidates, trace.forbidden), trace.is_forced & mask


def score_logits(logits: Tensor, columns: Tensor, candidates: Tensor | None = None) -> tuple[TokenScores, Tensor]:
    """Score columns `(...)` under logits `(..., V)`, which are −∞ for forbidden tokens. Also return the softmax.

    As in TRL, candidates renormalise the log-probabilities, and not the entropies.
    """
    log_probs = logits.log_softmax(dim=-1)
    probs = log_probs.exp()
    chosen = log_probs.gather(-1, columns[..., None]).squeeze(-1)
    # The clamp keeps 0 × −∞ out of both the sum and its gradient.
    entropies = -torch.linalg.vecdot(probs, log_probs.clamp(min=-1e4))
    is_top1 = chosen >= log_probs.detach().amax(dim=-1)
    if candidates is not None:
        among = log_probs.gather(-1, candidates.clamp(min=0)).masked_fill(candidates < 0, -torch.inf)
        chosen = chosen - among.clamp(min=-1e4).logsumexp(dim=-1)
    return TokenScores(chosen, entropies, is_top1), probs


class Head:
    """Turns hidden states into logits for the grammar's columns, or for the whole vocabulary.

    Args:
        in_fp32: Whether to compute in fp32 whatever the model's precision, as TRL's `cast_lm_head_to_fp32` asks.
    """

    def __init__(self, lm: PreTrainedModel, grammar: Grammar | None, in_fp32: bool = False) -> None:
        layer = lm.get_output_embeddings()
        self.token_ids = None if grammar is None or grammar.token_ids is None else grammar.token_ids.to(lm.device)
        self.weight = select_rows(layer, self.token_ids)
        bias = getattr(layer, "bias", None) if not hasattr(layer, "token_adapter") else layer.original_module.bias
        if (final_bias := getattr(lm, "final_logits_bias", None)) is not None:
            bias = final_bias[0] if bias is None else bias + final_bias[0]
        self.bias = bias if bias is None or self.token_ids is None else bias[self.token_ids]
        self.scale = _logit_scale(config := lm.config.get_text_config(decoder=True))
        self.softcap = getattr(config, "final_logit_softcapping", None)
        self._in_fp32 = in_fp32
        if in_fp32:
            self.weight, self.bias = self.weight.float(), None if self.bias is None else self.bias.float()
        self._project: Callable[[Tensor], Tensor] = partial(nn.functional.linear, weight=self.weight, bias=self.bias)

    def prepare_for_decoding(self, dtype: torch.dtype | None = None, halves: HalfCopies | None = None) -> None:
        """Be quicker for a few rows at a time, without gradients, and perhaps in a lower precision."""
        product = halves.product([self.weight], self.bias) if halves else None
        self._project = product or linear_for_few_rows(self.weight, self.bias, None if self._in_fp32 else dtype)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Return fp32 logits `(N, V)` for hidden states `(N, D)`."""
        with self._precision():
            return self._scaled(self._project(hidden.to(self.weight.dtype)).float(), temperature)

    def _scaled(self, logits: Tensor, temperature: float) -> Tensor:
        if self.softcap:
            return torch.tanh(logits * (self.scale / self.softcap)) * (self.softcap / temperature)
        return logits if self.scale == temperature else logits.mul_(self.scale / temperature)

    def score(self, hidden: Tensor, targets: Targets, temperature: float, entropy_gradient: bool) -> TokenScores:
        """Score one column for each hidden state, holding a bounded number of logits at a time."""
        size = max(1, _CHUNK_LOGITS.get(hidden.device.type, _DEFAULT_CHUNK_LOGITS) // len(self.weight))
        trains_head = self.weight.requires_grad or (self.bias is not None and self.bias.requires_grad)
        needs_logits = torch.is_grad_enabled() and (trains_head or entropy_gradient or self.softcap)
        is_fp32_on_cpu = hidden.is_cpu and self.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        score_chunk: Callable[..., TokenScores] = self._score_chunk
        if needs_logits or targets.candidates is not None:
            if len(hidden) > size and torch.is_grad_enabled():
                score_chunk = partial(checkpoint, score_chunk, use_reentrant=False)
        elif is_fp32_on_cpu and len(hidden) and len(self.weight) > _BLOCK:
            score_chunk, size = self._score_by_blocks, _BLOCK_ROWS
        elif torch.is_grad_enabled():
            score_chunk = self._score_chunk_with_frozen_head
        # One chunk even for no tokens, so that the result is part of the graph and every process runs backward.
        chunks = [
            score_chunk(states, targets.select(slice(number * size, (number + 1) * size)), temperature)
            for number, states in enumerate(hidden.split(size))
        ]
        return TokenScores(*(torch.cat(field) for field in zip(*chunks, strict=True)))

    def _score_chunk(self, hidden: Tensor, targets: Targets, temperature: float) -> TokenScores:
        logits = targets.restrict(self.logits(hidden, temperature))
        return score_logits(logits, targets.columns, targets.candidates)[0]

    def _score_chunk_with_frozen_head(self, hidden: Tensor, targets: Targets, temperature: float) -> TokenScores:
        """∂ log p / ∂ hidden is W[target] − p @ W, known now. So no logit is kept or computed a second time."""
        with torch.no_grad(), self._precision():
            scores, probs = score_logits(targets.restrict(self.logits(hidden, temperature)), targets.columns)
            # Subtracting before the product keeps the small difference of a confident token in low precision.
            probs.scatter_add_(1, targets.columns[:, None], -torch.ones_like(probs[:, :1]))
            slopes = (probs.to(self.weight.dtype) @ self.weight).float() * (-self.scale / temperature)
        return _with_slopes(scores, hidden, slopes)

    def _score_by_blocks(self, hidden: Tensor, targets: Targets, temperature: float) -> TokenScores:
        """As with a frozen head, by a running softmax over blocks of the vocabulary that stay in the CPU's cache."""
        columns = targets.columns
        wants_slopes, states = hidden.requires_grad and torch.is_grad_enabled(), hidden.detach().float()
        peak, chosen = states.new_full((2, len(states), 1), torch.finfo(torch.float32).min / 2)
        # Sums over the tokens so far of e = exp(logit − peak), of e · (logit − peak), and of e · the token's weights.
        total, moment, mean_row = torch.zeros_like(peak), torch.zeros_like(peak), torch.zeros_like(states)
        for start in range(0, len(self.weight), _BLOCK):
            weight = self.weight.detach()[start : start + _BLOCK]
            bias = None if self.bias is None else self.bias.detach()[start : start + _BLOCK]
            logits = self._scaled(nn.functional.linear(states, weight, bias), temperature)
            logits, places = targets.restrict(logits, slice(start, start + _BLOCK)), columns[:, None] - start
            chosen = torch.where(places >= 0, logits.gather(1, places.clamp(0, len(weight) - 1)), chosen)
            fall = (peak - (peak := torch.maximum(peak, logits.amax(dim=1, keepdim=True)))).clamp(min=-1e4)
            terms, decay = logits.sub_(peak).clamp_(min=-1e4).exp(), fall.exp()
            moment = decay * (moment + total * fall) + logits.mul_(terms).sum(dim=1, keepdim=True)
            total = decay * total + terms.sum(dim=1, keepdim=True)
            if wants_slopes:
                mean_row.mul_(decay).addmm_(terms, weight)
        fields = chosen - peak - total.log(), total.log() - moment / total, chosen >= peak
        scores = TokenScores(*(field.squeeze(1) for field in fields))
        if not wants_slopes:
            return scores
        return _with_slopes(scores, hidden, (self.weight[columns] - mean_row / total) * (self.scale / temperature))

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.weight.device.type, enabled=False) if self._in_fp32 else nullcontext()


def _with_slopes(scores: TokenScores, hidden: Tensor, slopes: Tensor) -> TokenScores:
    """Give the log-probabilities these derivatives by the hidden states."""
    return scores._replace(log_probs=scores.log_probs + ((hidden - hidden.detach()) * slopes).sum(dim=-1))


def _logit_scale(config: Any) -> float:
    """Granite divides its logits, and others multiply them. The self-check catches any other habit."""
    factors = (
        getattr(config, name, None) or 1.0 for name in ("logit_scale", "output_multiplier", "lm_head_multiplier")
    )
    return math.prod(factors) / (getattr(config, "logits_scaling", None) or 1.0)
