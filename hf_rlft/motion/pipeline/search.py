"""Sampling as a user has asked: once, or as the best of several candidates, which is Chain-of-Motion."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from hf_rlft.errors import InputError, suggest
from hf_rlft.motion import rewards
from hf_rlft.motion.modeling.language import M2T, T2M, Layout, Request, Subject, as_request, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM, Sampler
from hf_rlft.motion.pipeline.settings import ChainConfig, GenerateConfig
from hf_rlft.motion.rewards import SharedDecoder
from hf_rlft.runs.scorers import Options, build_scorer
from hf_rlft.runs.user_code import import_function

BATCH_SIZE = 256
# A small model often misses the pose that it should arrive at, so the nearest of so many tries is taken.
_TRIES_TO_ARRIVE = 8
_DEFAULT_WEIGHTS = {T2M: {"consistency": 1.0, "foot": 0.1}, M2T: {"consistency": 1.0}}
_NEED_THE_ANSWER = ("semantic", "cider")


def sample_as_asked(
    model: MotionLM, subjects: Sequence[Subject], seed: int, temperature: float, config: GenerateConfig
) -> list[str]:
    """Return a completion for each subject."""
    if not temperature >= 0:
        raise InputError(f"`temperature` must be 0 or more, but is {temperature}.")
    if config.guidance_scale not in (None, 1) and model.layout.task == M2T:
        raise InputError("`guidance_scale` is for making motions, not captions. Remove it.")
    completions: dict[int, str] = {}
    has_ends = [isinstance(subject, Request) and bool(subject.end_codes) for subject in subjects]
    for has_end in dict.fromkeys(has_ends):
        sample = _sampler(model, config, has_end and temperature > 0)
        rows = [row for row in range(len(subjects)) if has_ends[row] == has_end]
        for first in range(0, len(rows), BATCH_SIZE):
            batch = rows[first : first + BATCH_SIZE]
            written = sample([subjects[row] for row in batch], (seed + batch[0]) % 2**32, temperature)
            completions.update(zip(batch, written, strict=True))
    return [completions[row] for row in range(len(subjects))]


def _sampler(model: MotionLM, config: GenerateConfig, must_arrive: bool) -> Sampler:
    options: dict[str, Any] = {"guidance_scale": config.guidance_scale, "top_k": config.top_k, "top_p": config.top_p}
    search: ChainConfig = config
    if must_arrive and config.chain_of_motion:
        search = replace(config, chain_rewards={"seam": 1.0} | (config.chain_rewards or _DEFAULT_WEIGHTS[T2M]))
    elif must_arrive:
        search = ChainConfig(True, rounds=1, candidates=_TRIES_TO_ARRIVE, chain_rewards={"seam": 1.0})
    return (
        ChainOfMotion(model, search, **options).sample if search.chain_of_motion else partial(model.sample, **options)
    )


class ChainOfMotion:
    """Samples candidates, keeps the one with the highest weighted sum of rewards, and refines its reasoning.

    The rewards see only the input.

    Args:
        filters: `top_k` and `top_p`.
    """

    def __init__(
        self, model: MotionLM, config: ChainConfig, guidance_scale: float | None = None, **filters: Any
    ) -> None:
        self._sample: Callable[..., list[str]] = partial(model.sample, guidance_scale=guidance_scale, **filters)
        self.model, self.config, task = model, config, model.layout.task
        self.weights = config.chain_rewards or _DEFAULT_WEIGHTS[task]
        check_chain_rewards(self.weights, model.layout)
        self.decoder = SharedDecoder(model.vqvae)
        makers = rewards.makers(task, self.decoder, model.require_reward_encoder)
        scorers = (build_scorer(name, Options(), makers, model.vqvae.device) for name in self.weights)
        self.rewards = list(map(self.decoder.serving, scorers))

    def sample(self, subjects: Sequence[Subject], seed: int, temperature: float = 1.0) -> list[str]:
        """Return the best completion for each caption or, under `m2t`, each motion's codes."""
        if not temperature > 0:
            raise InputError("At a temperature of 0 all candidates are the same. Raise it.")
        size, generator = max(1, BATCH_SIZE // self.config.candidates), np.random.default_rng(seed)
        batches = (subjects[start : start + size] for start in range(0, len(subjects), size))
        return [best for batch in batches for best in self._search(batch, generator, temperature)]

    def _search(self, subjects: Sequence[Subject], generator: np.random.Generator, temperature: float) -> list[str]:
        count = self.config.candidates
        best, best_scores = [""] * len(subjects), np.full(len(subjects), -np.inf)
        repeated = [subject for subject in subjects for _ in range(count)]
        for _ in range(self.config.rounds):
            drafts = [split_reasoning(completion)[0] for completion in best for _ in range(count)]
            completions = self._sample(repeated, int(generator.integers(2**31)), temperature, drafts)
            for row, scores in enumerate(self._score(repeated, completions).reshape(-1, count)):
                if scores.max() > best_scores[row]:
                    best[row], best_scores[row] = completions[row * count + scores.argmax()], scores.max()
        return best

    def _score(self, subjects: list[Subject], completions: list[str]) -> np.ndarray:
        columns: dict[str, Any] = {"prompts": list(map(self.model.prompt, subjects)), "completions": completions}
        rows = [asdict(as_request(one)) if self.model.layout.task == T2M else {"codes": one} for one in subjects]
        columns |= {name: [row[name] for row in rows] for name in rows[0]}
        scores = np.array([reward(**columns) for reward in self.rewards], dtype=float)
        self.decoder.forget()
        return np.array(list(self.weights.values())) @ np.nan_to_num(scores)


def check_chain_rewards(weights: dict[str, float], layout: Layout) -> None:
    task = layout.task
    known = [name for name in rewards.REWARDS[task] if name not in _NEED_THE_ANSWER]
    for name in weights:
        if name in _NEED_THE_ANSWER:
            raise InputError(
                f"chain_rewards: '{name}' compares with the right answer. Use `consistency` or `coherence`."
            )
        if name == "coherence" and not layout.max_reasoning_length:
            raise InputError("chain_rewards: 'coherence' judges reasoning, and this model writes none. Remove it.")
        if ":" in name:
            import_function(name)
        elif name not in known:
            raise InputError(f"chain_rewards: there is no reward '{name}' for {task}. {suggest(name, known)}")
