"""Sampling motions for one split of clips, and measuring them by HumanML3D's metrics on embeddings `(N, D)`."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.spatial.distance import cdist, pdist

from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import contact_share, features_to_joints, foot_skating
from hf_rlft.motion.evaluation.instructions import check_instructions
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.lm import MotionLM, Sampler
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.motion.rewards import SharedDecoder
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows

# R-precision is the mean over this many ways to draw its pools.
SHUFFLES = 10
POOL_SIZE = 32


class Judge:
    """Holds a split, with one caption for each clip in each of `repeats` rounds.

    Every model meets the same captions, pools and random numbers, so differences between models are paired.
    """

    def __init__(self, evaluator: ContrastiveEncoder, clips: Dataset, repeats: int, seed: int, batch_size: int) -> None:
        if len(clips) < 2:
            raise InputError(f"A split needs 2 clips or more to be measured, but this one has {len(clips)}.")
        self.evaluator, self.seed, self.batch_size = evaluator, seed, batch_size
        self.ids, self.clips = list(clips["id"]), list(iter_features(clips))
        self.real = evaluator.embed_motions(self.clips)
        # The rounds go through each clip's captions in turn, from a random one.
        firsts = np.random.default_rng(seed).integers(2**16, size=len(clips))
        self.rounds, self._as_read = (
            [
                [options[(first + turn) % len(options)] for options, first in zip(texts, firsts, strict=True)]
                for turn in range(repeats)
            ]
            for texts in (list(clips["captions"]), _as_read_by(evaluator, clips))
        )

    def measure(self, rounds: Iterable[Sequence[np.ndarray]]) -> dict[str, Measure]:
        """Measure one motion for each clip in each round."""
        generator = np.random.default_rng(self.seed)
        embeddings, per_clip = [], []
        followed, instructions = np.zeros((2, len(self.clips)))
        for written, captions, clips in zip(self.rounds, self._as_read, rounds, strict=True):
            texts, motions = self.evaluator.embed_captions(captions), self.evaluator.embed_motions(clips)
            hits, joints = retrieval_hits(texts, motions, generator, SHUFFLES), list(map(features_to_joints, clips))
            embeddings.append(motions)
            checks = list(map(check_instructions, written, joints))
            followed += [sum(check.values()) for check in checks]
            instructions += list(map(len, checks))
            per_clip.append(
                {
                    **{f"r_precision_top{rank}": hits[:, rank - 1] for rank in (1, 2, 3)},
                    "matching_score": np.linalg.norm(texts - motions, axis=1),
                    "foot_skating": [foot_skating(clip) for clip in joints],
                    "contact_share": [contact_share(clip) for clip in joints],
                    "length": [len(clip) for clip in joints],
                }
            )
        measures = {"fid": self.fid(embeddings), "diversity": _diversity(embeddings)}
        for name in per_clip[0]:
            values = np.mean([scores[name] for scores in per_clip], axis=0)
            measures[name] = (
                Measure.mean(values) if name in ("matching_score", "length") else Measure.mean(values, RATE)
            )
        if instructions.any():
            measures["instruction_accuracy"] = Measure.ratio(followed, instructions, RATE)
        return measures

    def fid(self, rounds: Sequence[np.ndarray]) -> Measure:
        """Each round is compared by itself, since FID depends on how many motions there are."""
        return Measure(
            lambda rows: float(np.mean([frechet_distance(motions[rows], self.real[rows]) for motions in rounds])),
            len(self.real),
        )

    def measure_model(
        self, model: MotionLM, temperature: float, sample: Sampler | None = None, user_scorers: Scorers | None = None
    ) -> dict[str, Measure]:
        """Measure a model's own samples, or those that `sample` picks from it."""
        completions = [
            sample_in_batches(model, captions, (self.seed, turn), temperature, self.batch_size, sample)
            for turn, captions in enumerate(self.rounds)
        ]
        valid = [[language.is_valid(text, model.vqvae.config.codebook_size) for text in texts] for texts in completions]
        measures = self.measure(
            model.vqvae.decode([language.read_codes(text) for text in texts]) for texts in completions
        )
        rounds = [{"caption": captions, "id": self.ids} for captions in self.rounds]
        of_users = measure_user_scores(model, user_scorers or {}, rounds, completions)
        return {**measures, "valid_rate": Measure.mean(np.mean(valid, axis=0), RATE), **of_users}

    def multimodality(
        self, model: MotionLM, temperature: float, num_captions: int, num_samples: int, sample: Sampler | None = None
    ) -> Measure:
        """How far apart the motions for one caption are."""
        captions = np.random.default_rng(self.seed).permutation(self.rounds[0])[:num_captions].tolist()
        repeated = [caption for caption in captions for _ in range(num_samples)]
        completions = sample_in_batches(
            model, repeated, (self.seed, len(self.rounds)), temperature, self.batch_size, sample
        )
        motions = self.evaluator.embed_motions(model.vqvae.decode([language.read_codes(text) for text in completions]))
        return Measure.mean(np.array([mean_pair_distance(group) for group in np.split(motions, len(captions))]))


def measure_vqvae(vqvae: MotionVQVAE, clips: Sequence[np.ndarray]) -> tuple[list[np.ndarray], dict[str, Measure]]:
    """Return the clips after a round trip, the mean root-relative joint error, and the share of codes used."""
    codes = vqvae.encode(clips)
    rebuilt = vqvae.decode(codes)
    errors = []
    for pair in zip(clips, rebuilt, strict=True):
        # In each frame's own heading, so that a drift of the path is not counted in every later pose.
        real, copy = (features_to_joints(clip * (np.arange(clip.shape[1]) > 0)) for clip in pair)
        errors.append(np.linalg.norm((real - real[:, :1]) - (copy - copy[:, :1]), axis=-1)[:, 1:].mean())
    used = np.zeros((len(clips), vqvae.config.codebook_size), dtype=bool)
    for row, clip_codes in enumerate(codes):
        used[row, clip_codes] = True
    use = Measure(lambda rows: float(used[rows].any(axis=0).mean()), len(clips), RATE)
    return rebuilt, {"reconstruction_error": Measure.mean(np.array(errors)), "codebook_use": use}


def _as_read_by(evaluator: ContrastiveEncoder, clips: Dataset) -> list[list[str]]:
    """Return each clip's captions, as `lemma/POS` words if the evaluator reads those and the data has them."""
    if not evaluator.reads_tags or "tagged_captions" not in clips.column_names:
        return list(clips["captions"])
    pairs = zip(clips["tagged_captions"], clips["captions"], strict=True)
    return [[tags or text for tags, text in zip_longest(tagged, plain)] for tagged, plain in pairs]


def _diversity(rounds: Sequence[np.ndarray]) -> Measure:
    """The mean distance between the motions of two different clips."""
    count = len(rounds[0])
    distances = sum(cdist(motions, motions) for motions in rounds) / len(rounds)

    def statistic(rows: np.ndarray) -> float:
        weights = np.bincount(rows, minlength=count).astype(float)
        return float(weights @ distances @ weights / max(count**2 - weights @ weights, 1))

    return Measure(statistic, count)


def sample_in_batches(
    model: MotionLM,
    subjects: Sequence[language.Subject],
    seeds: tuple[int, ...],
    temperature: float,
    batch_size: int,
    sample: Sampler | None = None,
) -> list[str]:
    """Return a completion for each subject. A batch's seed does not depend on which process samples it."""

    def sample_batch(batch: Sequence[language.Subject], start: int) -> list[str]:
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
    joined = {metric: np.concatenate([of_round[metric] for of_round in scores]) for metric in scorers}
    return mean_scores(joined, np.tile(np.arange(len(completions[0])), len(rounds)))


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return |μ₁ − μ₂|² + tr(Σ₁ + Σ₂ − 2(Σ₁Σ₂)^½)."""
    one, other = (np.atleast_2d(np.cov(rows, rowvar=False)) for rows in (first, second))
    # Σ₁Σ₂ has the eigenvalues of a symmetric matrix, which stay real where a covariance is singular.
    values, vectors = np.linalg.eigh(one)
    root = vectors * np.sqrt(values.clip(min=0))
    shared = np.sqrt(np.linalg.eigvalsh(root.T @ other @ root).clip(min=0)).sum()
    distance = np.square(first.mean(axis=0) - second.mean(axis=0)).sum() + one.trace() + other.trace() - 2 * shared
    return max(float(distance), 0.0)


def retrieval_hits(texts: np.ndarray, motions: np.ndarray, generator: np.random.Generator, shuffles: int) -> np.ndarray:
    """Return how often each caption's own motion is among the 1, 2 and 3 nearest in a pool of 32, shape `(N, 3)`.

    The last pool is filled up with other motions, so every caption counts. A tie counts as its chance of a hit.
    """
    count, size = len(texts), min(POOL_SIZE, len(texts))
    hits = np.zeros((count, 3))
    for _ in range(shuffles):
        order = generator.permutation(count)
        for start in range(0, count, size):
            pool, queries = order[np.arange(start, start + size) % count], order[start : start + size]
            distances = cdist(texts[queries], motions[pool])
            gaps = distances - distances.diagonal()[:, None]
            nearer, tied = (gaps < -1e-6).sum(axis=1), (np.abs(gaps) <= 1e-6).sum(axis=1)
            hits[queries] += ((np.arange(1, 4) - nearer[:, None]) / tied[:, None]).clip(0, 1)
    return hits / shuffles


def mean_pair_distance(embeddings: np.ndarray) -> float:
    """Return the mean distance between two of the rows: what the protocol's random pairs estimate."""
    return float(pdist(embeddings).mean())
