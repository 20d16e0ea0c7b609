"""Measuring motions against one split of clips."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

import numpy as np
from datasets import Dataset
from scipy.spatial.distance import cdist

from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.evaluation.embeddings import frechet_distance, mean_pair_distance, retrieval_hits
from hf_rlft.motion.evaluation.feet import contact_share, foot_skating
from hf_rlft.motion.evaluation.instructions import check_instructions
from hf_rlft.motion.evaluation.sampling import Sampler, measure_user_scores, sample_in_batches
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.runs.results import RATE, Measure
from hf_rlft.runs.user_scores import Scorers

_SHUFFLES = 10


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
                [own[(first + turn) % len(own)] for own, first in zip(texts, firsts, strict=True)]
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
            hits, joints = retrieval_hits(texts, motions, generator, _SHUFFLES), list(map(features_to_joints, clips))
            embeddings.append(motions)
            checks = list(map(check_instructions, written, joints))
            followed += [sum(own.values()) for own in checks]
            instructions += list(map(len, checks))
            per_clip.append(
                {
                    **{f"r_precision_top{rank}": hits[:, rank - 1] for rank in (1, 2, 3)},
                    "matching_score": np.linalg.norm(texts - motions, axis=1),
                    "foot_skating": [foot_skating(own) for own in joints],
                    "contact_share": [contact_share(own) for own in joints],
                    "length": [len(own) for own in joints],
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
        valid = [[language.is_valid(text, model.vqvae.config.codebook_size) for text in own] for own in completions]
        measures = self.measure(model.vqvae.decode([language.read_codes(text) for text in own]) for own in completions)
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
    for row, own in enumerate(codes):
        used[row, own] = True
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
