"""Sampling on the fast path."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedModel,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_rlft.compat.patching import patched, without_dropout
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts.decoding import Decoder, History, OwnCacheDecoder
from hf_rlft.rollouts.head import Head, score_logits
from hf_rlft.rollouts.input_hook import hooked_decoding
from hf_rlft.rollouts.layers import decoding_layers, lean_layers
from hf_rlft.rollouts.products import HalfCopies
from hf_rlft.rollouts.reuse import KeptOutputs
from hf_rlft.rollouts.seq2seq import Seq2SeqDecoder, start_token
from hf_rlft.rollouts.settings import Guidance, SamplingSettings
from hf_rlft.tokens.grammar import Grammar

AnyDecoder = Decoder | OwnCacheDecoder | Seq2SeqDecoder


@dataclass
class Turn:
    """What a trainer tells the sampler, and learns from it, beside prompts and completions.

    Attributes:
        history: What earlier turns have read. This one adds to it.
        kept: Where to keep what the update can use again.
        budgets: The most tokens that each row may write.
        scores: Shape `(B, C, 2)`: each token's log-probability and entropy at the temperature, before any filter. Only
            the fast path fills it in.
    """

    history: History | None = None
    kept: KeptOutputs | None = None
    budgets: Sequence[int] | None = None
    scores: Tensor | None = None


@dataclass
class Sampler:
    """Samples on the fast path.

    Attributes:
        fold_adapters: Whether to fold adapters into a second copy of the weights, which makes each token quicker.
        dtype: A lower precision for the linear layers, once the prompts are read.
        uses_own_cache: Whether to leave the cache to the model, for layers whose state we cannot keep.
        halves: Copies of frozen weights that are kept from call to call.
    """

    lm: PreTrainedModel
    grammar: Grammar | None = None
    fold_adapters: bool = False
    head_in_fp32: bool = False
    dtype: torch.dtype | None = None
    uses_own_cache: bool = False
    halves: HalfCopies | None = None

    def decoder(self, prompts: RolloutBatch, turn: Turn | None = None) -> AnyDecoder:
        if self.lm.config.is_encoder_decoder:
            return Seq2SeqDecoder(self.lm, prompts)
        if self.uses_own_cache:
            return OwnCacheDecoder(self.lm, prompts)
        return Decoder(self.lm, prompts, turn.history, turn.kept) if turn else Decoder(self.lm, prompts)

    @contextmanager
    def decoding(
        self, prompts: RolloutBatch, head: Head, turn: Turn | None = None
    ) -> Iterator[tuple[AnyDecoder, Callable[[Tensor], None], Tensor]]:
        """Read the prompts. Yield their decoder, a function to call with the rows that go on, and the first states."""
        lm, decoder = self.lm, self.decoder(prompts, turn)

        def noting() -> AbstractContextManager[None]:
            return patched(turn.kept.noting(lm) if turn and turn.kept else [])

        with (
            torch.inference_mode(),
            without_dropout(lm),
            patched(lean_layers(lm)),
            hooked_decoding(lm, prompts) as keep_in_hook,
        ):

            def keep(rows: Tensor) -> None:
                decoder.keep(rows)
                keep_in_hook(rows)

            with noting():
                hidden = decoder.start()
            head.prepare_for_decoding(self.dtype, self.halves)
            with patched(decoding_layers(lm, self.fold_adapters, self.dtype, self.halves)), noting():
                yield decoder, keep, hidden

    @torch.no_grad()
    def sample(
        self,
        prompts: RolloutBatch,
        settings: SamplingSettings,
        seed: int,
        guidance: Sequence[Guidance] = (),
        turn: Turn | None = None,
    ) -> RolloutBatch:
        """Sample one completion for each prompt, up to and with its end-of-sequence token.

        Args:
            seed: The only source of randomness: torch's global generator is left alone.
        """
        lm, grammar, head = self.lm, self.grammar, Head(self.lm, self.grammar, self.head_in_fp32)
        token_ids = torch.arange(len(head.weight), device=lm.device) if head.token_ids is None else head.token_ids
        # To `generate`, the tokens so far are the decoder's.
        count, seen = len(prompts.prompt_ids), prompts
        if lm.config.is_encoder_decoder:
            seen = RolloutBatch.from_prompts([[start_token(lm)]] * count, lm.device)
        chooser = _Chooser(settings, token_ids, seen, seed)
        completions = prompts.prompt_ids.new_full((count, settings.max_new_tokens), -1)
        scores = torch.zeros(*completions.shape, 2, device=lm.device)
        budgets = completions.new_tensor(turn.budgets if turn and turn.budgets else [settings.max_new_tokens] * count)
        rows = torch.arange(count, device=lm.device)
        states = torch.zeros_like(rows)
        deadline = time.monotonic() + (torch.inf if settings.max_time is None else settings.max_time)

        with self.decoding(prompts, head, turn) as (decoder, keep, hidden):
            guides = [
                _Guide(each.scale, self.decoder(RolloutBatch.from_prompts(each.prompts, lm.device)))
                for each in guidance
            ]
            for step in range(settings.max_new_tokens):
                logits = head.logits(hidden, states)
                for guide in guides:
                    logits = guide.push(logits, head, states)
                unfiltered = None if turn is None else logits / settings.temperature
                columns = chooser.choose(logits, rows, step)
                tokens = completions[rows, step] = token_ids[columns]
                if unfiltered is not None:
                    scores[rows, step] = torch.stack(score_logits(unfiltered, columns)[0][:2], dim=1)
                if step + 1 == settings.max_new_tokens or time.monotonic() > deadline:
                    break
                going_on = ~chooser.is_end[columns] & (budgets[rows] > step + 1)
                if settings.stop_strings is not None:
                    so_far = torch.cat([seen.prompt_ids, completions[:, : step + 1]], dim=1)
                    going_on &= ~settings.stop_strings(so_far[rows], None)
                if grammar is not None:
                    states = grammar.advance(states, columns)
                    # A row that can only end needs no pass of the model to say so.
                    must_end = going_on & ~(grammar.allowed(states) & ~chooser.is_end).any(dim=1)
                    completions[rows[must_end], step + 1] = grammar.eos_token_id
                    going_on &= ~must_end
                if not going_on.all():
                    kept = going_on.nonzero().squeeze(1)
                    if len(kept) == 0:
                        break
                    rows, tokens, states = rows[kept], tokens[kept], states[kept]
                    keep(kept)
                    for guide in guides:
                        guide.decoder.keep(kept)
                hidden = decoder.step(tokens)
                for guide in guides:
                    guide.hidden = guide.decoder.step(tokens)
            if isinstance(decoder, Decoder):
                decoder.remember(range(len(rows)))
        if turn is not None:
            turn.scores = scores
        return prompts.with_completions(completions.clamp(min=0), completions >= 0)


class _Guide:
    """Reads each row's completion a second time, after the prompt that guidance pushes away from."""

    def __init__(self, scale: float, decoder: AnyDecoder) -> None:
        self.scale, self.decoder, self.hidden = scale, decoder, decoder.start()

    def push(self, logits: Tensor, head: Head, states: Tensor) -> Tensor:
        pushed = torch.lerp(head.logits(self.hidden, states), logits, self.scale)
        return torch.where(logits.isneginf(), logits, pushed)


class _Chooser:
    """Draws a column of the logits for each row, with `generate`'s rules in `generate`'s order."""

    def __init__(self, settings: SamplingSettings, token_ids: Tensor, prompts: RolloutBatch, seed: int) -> None:
        self.settings = settings
        self.is_end = torch.isin(token_ids, token_ids.new_tensor(settings.eos_token_id))
        self._suppressed = torch.isin(token_ids, token_ids.new_tensor(settings.suppress_tokens or []))
        self._generator = torch.Generator(token_ids.device).manual_seed(seed)
        self._num_rows = len(prompts.prompt_ids)
        self._seen = None
        if settings.repetition_penalty != 1.0:
            self._seen = torch.stack(
                [torch.isin(token_ids, ids) for ids in prompts.prompt_ids.masked_fill(~prompts.prompt_mask, -1)]
            )

        self._warpers = LogitsProcessorList()
        if settings.do_sample:
            if settings.temperature != 1.0:
                self._warpers.append(TemperatureLogitsWarper(float(settings.temperature)))
            if settings.top_k:
                self._warpers.append(TopKLogitsWarper(settings.top_k))
            if settings.top_p < 1.0:
                self._warpers.append(TopPLogitsWarper(settings.top_p))
            if settings.min_p is not None:
                self._warpers.append(MinPLogitsWarper(settings.min_p))

    def choose(self, logits: Tensor, rows: Tensor, step: int) -> Tensor:
        if self._seen is not None:
            penalty = self.settings.repetition_penalty
            logits = torch.where(self._seen[rows], torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if step < self.settings.min_new_tokens:
            logits = logits.masked_fill_(self.is_end, -torch.inf)
        if self.settings.suppress_tokens:
            logits = logits.masked_fill_(self._suppressed, -torch.inf)
        for warper in self._warpers:
            logits = warper(None, logits)

        columns = self._draw(logits.softmax(dim=-1), rows) if self.settings.do_sample else logits.argmax(dim=-1)
        if self._seen is not None:
            self._seen[rows, columns] = True
        return columns

    def _draw(self, probs: Tensor, rows: Tensor) -> Tensor:
        if probs.device.type != "cpu":
            return torch.multinomial(probs, 1, generator=self._generator).squeeze(1)
        # `multinomial` draws a number for every token, which is slow on a CPU. This draws one for every row, finished
        # or not, so that a row's luck does not depend on the others. It lies in (0, 1], so misses impossible tokens.
        luck = 1 - torch.rand(self._num_rows, 1, generator=self._generator)[rows]
        cumulative = probs.cumsum(dim=-1)
        if not cumulative[:, -1].isfinite().all():
            raise RuntimeError("The model's next-token probabilities hold NaN. Has training diverged?")
        return torch.searchsorted(cumulative, luck * cumulative[:, -1:]).squeeze(1)
