"""Sampling for a whole split, and scoring the samples with a user's functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hf_rlft.motion.decoding import SharedDecoder
from hf_rlft.motion.modeling.lm import MotionLM, Subject
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import Measure
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows

# As `MotionLM.sample`: captions or codes, a seed and a temperature.
Sampler = Callable[[Sequence[Subject], int, float], list[str]]


def sample_in_batches(
    model: MotionLM,
    subjects: Sequence[Subject],
    seeds: tuple[int, ...],
    temperature: float,
    batch_size: int,
    sample: Sampler | None = None,
) -> list[str]:
    """Return a completion for each subject. A batch's seed does not depend on which process samples it."""

    def sample_batch(batch: Sequence[Subject], start: int) -> list[str]:
        seed = int(np.random.SeedSequence([*seeds, start]).generate_state(1)[0])
        return (sample or model.sample)(batch, seed, temperature)

    return map_batches(sample_batch, subjects, batch_size, model.lm)


def measure_user_scores(
    model: MotionLM, scorers: Scorers, rounds: Sequence[dict[str, Any]], completions: Sequence[list[str]]
) -> dict[str, Measure]:
    """Score each round's completions, one for each clip, with the columns that training would give."""
    if not scorers:
        return {}
    decoder = SharedDecoder(model.vqvae)
    scorers, scores = {metric: decoder.serving(scorer) for metric, scorer in scorers.items()}, []
    for columns, texts in zip(rounds, completions, strict=True):
        prompts = list(map(model.prompt, columns.get("caption") or columns["codes"]))
        ids = model.completion_ids(texts)
        scores.append(score_rows(scorers, {"prompts": prompts, "completions": texts, "completion_ids": ids, **columns}))
        scorers = {metric: scorers[metric] for metric in scores[-1]}
        decoder.forget()
    joined = {metric: np.concatenate([own[metric] for own in scores]) for metric in scorers}
    return mean_scores(joined, np.tile(np.arange(len(completions[0])), len(rounds)))
