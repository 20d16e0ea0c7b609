"""Sampling on the fast path."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_rlft.compat.patching import patched, without_dropout
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts.backbone import rope_limit, vocabulary_size
from hf_rlft.rollouts.choosing import Chooser, Writer
from hf_rlft.rollouts.decoding import Decoder, History, OwnCacheDecoder, StaticShapes
from hf_rlft.rollouts.graphs import CapturedStep
from hf_rlft.rollouts.head import Head, score_logits
from hf_rlft.rollouts.input_hook import has_input_hook, hooked_decoding
from hf_rlft.rollouts.layers import decoding_layers, lean_layers
from hf_rlft.rollouts.products import HalfCopies
from hf_rlft.rollouts.reuse import KeptOutputs
from hf_rlft.rollouts.seq2seq import Seq2SeqDecoder, start_token
from hf_rlft.rollouts.settings import Guidance, SamplingSettings
from hf_rlft.tokens.grammar import Grammar

AnyDecoder = Decoder | OwnCacheDecoder | Seq2SeqDecoder
# An accelerator is asked which rows have ended only once in so many tokens, since the host has to wait for the answer.
TOKENS_BETWEEN_WAITS = 32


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
        capture: What replays a step as a graph, on an accelerator.
    """

    lm: PreTrainedModel
    grammar: Grammar | None = None
    fold_adapters: bool = False
    head_in_fp32: bool = False
    dtype: torch.dtype | None = None
    uses_own_cache: bool = False
    halves: HalfCopies | None = None
    capture: type[CapturedStep] | None = None

    @property
    def has_static_shapes(self) -> bool:
        """A CPU gains most from doing no spare work, and an accelerator from never waiting."""
        return self.capture is not None or self.lm.device.type != "cpu"

    def decoder(self, prompts: RolloutBatch, new_tokens: int, turn: Turn | None = None) -> AnyDecoder:
        if self.lm.config.is_encoder_decoder:
            return Seq2SeqDecoder(self.lm, prompts)
        if self.uses_own_cache:
            return OwnCacheDecoder(self.lm, prompts)
        # An input hook is Python, which a graph would not run again.
        static = StaticShapes(new_tokens, None if has_input_hook(self.lm) else self.capture)
        turn = turn or Turn()
        return Decoder(self.lm, prompts, turn.history, turn.kept, static if self.has_static_shapes else None)

    @contextmanager
    def decoding(
        self, prompts: RolloutBatch, head: Head, new_tokens: int, turn: Turn | None = None
    ) -> Iterator[tuple[AnyDecoder, Callable[[Tensor], None], Tensor]]:
        """Read the prompts. Yield their decoder, a function to call with the rows that go on, and the first states."""
        lm, decoder = self.lm, self.decoder(prompts, new_tokens, turn)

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
        lm, head, count = self.lm, Head(self.lm, self.grammar, self.head_in_fp32), len(prompts.prompt_ids)
        token_ids = torch.arange(len(head.weight), device=lm.device) if head.token_ids is None else head.token_ids
        # To `generate`, the tokens so far are the decoder's.
        seen = RolloutBatch.from_prompts([[start_token(lm)]] * count, lm.device) if self._is_seq2seq else prompts
        follower = None if self.grammar is None else self.grammar.follower(count, vocabulary_size(lm), lm.device)
        writer = Writer(settings, token_ids, seen, follower, turn.budgets if turn else None)
        chooser = Chooser(settings, token_ids, seen, seed)
        # Where the host has each token anyway, a run of forced tokens is read in one pass.
        takes_runs = writer.is_on_host and follower is not None and self._reads_runs and not guidance
        first = prompts
        if follower is not None and takes_runs:
            # They join the prompts, which a group shares.
            runs = zip(prompts.prompts(), writer.write_forced(), strict=True)
            first = RolloutBatch.from_prompts([prompt + run for prompt, run in runs], lm.device)
        deadline = time.monotonic() + (torch.inf if settings.max_time is None else settings.max_time)

        with self.decoding(first, head, settings.max_new_tokens, turn) as (decoder, keep, hidden):
            guides = [
                _Guide(scale, self.decoder(RolloutBatch.from_prompts(bases, lm.device), settings.max_new_tokens))
                for scale, bases in guidance
            ]
            for step in range(settings.max_new_tokens):
                logits = head.logits(hidden)
                for guide in guides:
                    logits = torch.lerp(head.logits(guide.hidden), logits, guide.scale)
                if follower is not None:
                    logits = logits.masked_fill_(follower.forbidden(logits.device), -torch.inf)
                unfiltered = None if turn is None else logits / settings.temperature
                columns = chooser.choose(logits, writer.written, step)
                scores = None if unfiltered is None else torch.stack(score_logits(unfiltered, columns)[0][:2], dim=1)
                writer.write(columns, scores)
                if step + 1 == settings.max_new_tokens or time.monotonic() > deadline:
                    break
                tokens = token_ids[columns]
                forced = writer.write_forced(only_ends=not takes_runs) if follower and writer.is_on_host else []
                if writer.is_on_host or (step + 1) % TOKENS_BETWEEN_WAITS == 0:
                    if not len(kept := writer.going_on.cpu().nonzero().squeeze(1)):
                        break
                    if self._pays_to_drop(len(kept), len(tokens), decoder):
                        forced, kept = [forced[row] for row in kept] if forced else [], kept.to(lm.device)
                        tokens = tokens[kept]
                        for part in (writer.keep, chooser.keep, keep, *(guide.decoder.keep for guide in guides)):
                            part(kept)
                if isinstance(decoder, Decoder) and any(forced):
                    hidden = decoder.read_runs([[x, *run] for x, run in zip(tokens.tolist(), forced, strict=True)])
                    continue
                moves = writer.going_on.to(lm.device)
                hidden = decoder.step(tokens, moves)
                for guide in guides:
                    guide.hidden = guide.decoder.step(tokens, moves)
            if isinstance(decoder, Decoder):
                decoder.remember(range(len(writer.going_on)))
            chooser.require_finite()
        if turn is not None:
            turn.scores = writer.scores.to(lm.device)
        completions = writer.completions.to(lm.device)
        return prompts.with_completions(completions.clamp(min=0), completions >= 0)

    @property
    def _is_seq2seq(self) -> bool:
        return self.lm.config.is_encoder_decoder

    @property
    def _reads_runs(self) -> bool:
        """Whether rows can take different numbers of tokens in one pass."""
        by_itself = self._is_seq2seq or self.uses_own_cache or has_input_hook(self.lm) or self.capture
        return not by_itself and rope_limit(self.lm)[0] is None

    def _pays_to_drop(self, going_on: int, rows: int, decoder: AnyDecoder) -> bool:
        """A graph would have to be recorded again, so it keeps rows that have ended until they are half of all."""
        return 2 * going_on <= rows if self.capture and isinstance(decoder, Decoder) else going_on < rows


class _Guide:
    """Reads each row's completion a second time, after the prompt that guidance pushes away from."""

    def __init__(self, scale: float, decoder: AnyDecoder) -> None:
        self.scale, self.decoder, self.hidden = scale, decoder, decoder.start()
