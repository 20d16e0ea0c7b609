"""Choosing between the fast path and the plain one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from accelerate.utils import gather_object
from torch import nn

from hf_rlft.compat.sharding import is_sharded
from hf_rlft.data.batches import RolloutBatch, TokenIds, TokenScores
from hf_rlft.rollouts import plain, scoring, support
from hf_rlft.rollouts.backbone import backbone_of
from hf_rlft.rollouts.compiling import Regions, only_regions
from hf_rlft.rollouts.graphs import CapturedStep
from hf_rlft.rollouts.sampling import Sampler, Turn
from hf_rlft.rollouts.settings import Guidance, SamplingSettings, ScoringSettings
from hf_rlft.tokens.grammar import Grammar

logger = logging.getLogger(__name__)

# Attention copies keys and values for each row. They are at most about an eighth of what a token keeps.
_STATES_PER_KEY_AND_VALUE = 8
_JOBS = ("sampling", "scoring")


class Rollouts:
    """Samples from and scores with one model: on the fast path where that is right, else on the plain one.

    Args:
        model: A causal LM or an encoder-decoder, with or without PEFT's wrapper.
        grammar: Restricts both sampling and scoring.
        fold_adapters: Whether sampling folds adapters into a second copy of the weights.
        head_in_fp32: Whether the head computes in fp32 whatever the model's precision.

    Attributes:
        fallbacks: For `sampling` and `scoring`, why it left the fast path. Empty while neither has.
        partial_fallbacks: The same for a job that stayed on it, but leaves attention or its cache to the model.
        regions: What compiles parts of the model for scoring, if anything.
        cuda_graphs: Whether, on CUDA, sampling replays its steps as graphs.
        gathered: Gives a context in which sharded weights are whole, if they can be. The self-check runs in it.
    """

    def __init__(
        self, model: nn.Module, grammar: Grammar | None, fold_adapters: bool = False, head_in_fp32: bool = False
    ) -> None:
        self.model = model
        self.grammar = grammar
        self.sampler = Sampler(support.causal_lm(model), grammar, fold_adapters, head_in_fp32)
        self.fallbacks: dict[str, str] = {}
        self.partial_fallbacks: dict[str, str] = {}
        self._checked = False
        self.sharing = scoring.Sharing()
        self.regions: Regions | None = None
        self.cuda_graphs = False
        self.gathered: Callable[[], AbstractContextManager[None]] = nullcontext

    def fall_back(self, reason: str | None, jobs: Sequence[str] = _JOBS) -> None:
        """Leave the fast path for these jobs, if there is a reason, and say so once."""
        jobs = [job for job in jobs if job not in self.fallbacks]
        if reason is not None and jobs:
            self.fallbacks.update(dict.fromkeys(jobs, reason))
            logger.warning("The fast path is off for %s: %s.", " and ".join(jobs), reason)

    def is_fast(self, job: str, batch: RolloutBatch) -> bool:
        """Whether a job is on the fast path. The first call checks the fast path on this batch's prompts."""
        if not self._checked and job not in self.fallbacks:
            self._checked = True
            if is_sharded(self.model):
                # One verdict for all, or their passes would differ.
                batch = RolloutBatch.from_prompts(gather_object([batch.prompts()])[0], batch.prompt_ids.device)
            with self.gathered(), only_regions(self.regions):
                self._check(batch)
        return job not in self.fallbacks

    def sample(
        self,
        prompts: TokenIds,
        settings: SamplingSettings,
        *args: Any,
        examples: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> list[list[int]]:
        """As `sample_batch`, from a tokenizer's ids and back. A grammar from a column reads it in `examples`."""
        batch = RolloutBatch.from_prompts(prompts, support.causal_lm(self.model).device, settings.pad_token_id)
        kwargs["grammar"] = self.grammar and self.grammar.for_examples(examples)
        return self.sample_batch(batch, settings, *args, **kwargs).completions()

    def sample_batch(
        self,
        prompts: RolloutBatch,
        settings: SamplingSettings,
        seed: int,
        guidance: Sequence[Guidance] = (),
        num_beams: int = 1,
        turn: Turn | None = None,
        grammar: Grammar | None = None,
    ) -> RolloutBatch:
        """Sample one completion for each prompt. Repeat a prompt to get a group.

        Args:
            guidance: For causal LMs.
            grammar: That of these rows, if ours varies by row.
        """
        grammar = grammar or self.grammar
        if num_beams > 1 or is_sharded(self.model) or not self.is_fast("sampling", prompts):
            return plain.sample(self.model, prompts, grammar, settings, seed, num_beams, guidance)
        capture = CapturedStep if self.cuda_graphs and prompts.prompt_ids.is_cuda else None
        return replace(self.sampler, grammar=grammar, capture=capture).sample(prompts, settings, seed, guidance, turn)

    def score(
        self, wrapped: nn.Module, model: nn.Module, batch: RolloutBatch, settings: ScoringSettings
    ) -> TokenScores:
        """Score completions with `model`, ours or a reference of the same kind, called through `wrapped`."""
        grammar = self.grammar.for_larks(settings.larks) if self.grammar and settings.larks else self.grammar
        if not self.is_fast("scoring", batch):
            return plain.score(wrapped, batch, grammar, settings)
        how = grammar, settings, self.sampler.head_in_fp32, self.sharing, self.regions
        return scoring.score(wrapped, support.causal_lm(model), batch, *how)

    def count_tokens(self, batch: RolloutBatch, count_padding: bool) -> tuple[int, int]:
        """Return how many tokens a causal LM reads to score this batch, and the memory that takes, in tokens."""
        whole = batch.prompt_ids.numel() + batch.completion_ids.numel()
        if self.sharing.needs_whole_rows or not backbone_of(self.sampler.lm).hands_on_state:
            return whole, whole
        packed = len(self.sharing.pack(batch, count_padding)[0])
        return packed, packed + whole // _STATES_PER_KEY_AND_VALUE

    def _check(self, batch: RolloutBatch) -> None:
        if obstacle := support.structural_obstacle(self.model):
            self.fall_back(obstacle)
            return
        verdict = support.SelfCheck(self.model, batch, self.sampler).run()
        self.sharing, self.sampler.uses_own_cache = verdict.sharing, "sampling" in verdict.general
        reasons = {job: reason for job in _JOBS if (reason := getattr(verdict, job)) and job not in self.fallbacks}
        self.partial_fallbacks = {job: reasons.pop(job) for job in verdict.general if job in reasons}
        for job, reason in self.partial_fallbacks.items():
            logger.warning("The fast path shares less in %s: %s.", job, reason)
        for reason in dict.fromkeys(reasons.values()):
            self.fall_back(reason, [job for job in reasons if reasons[job] == reason])
