"""Rewards and costs for both tasks. Each is a TRL reward function of the completion's text."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.mirror import mirror_words
from hf_rlft.motion.decoding import SharedDecoder
from hf_rlft.motion.evaluation.feet import contact_speed, foot_skating
from hf_rlft.motion.evaluation.ngrams import Cider
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.rewards.reward import Reward, Scores
from hf_rlft.rewards.text_models import Entailment, SentenceSimilarity
from hf_rlft.runs.scorers import Makers, Options

Decoder = MotionVQVAE | SharedDecoder

BUILT_IN = ("format", "consistency", "sides", "physical", "foot")
_OF_MODELS = ("model", "max_length")
# By task: each name, with the options that it takes beside the common ones.
REWARDS: dict[str, dict[str, tuple[str, ...]]] = {
    language.T2M: dict.fromkeys(BUILT_IN, ()),
    language.M2T: {"consistency": (), "cider": (), "semantic": _OF_MODELS, "coherence": _OF_MODELS},
}
COSTS: dict[str, dict[str, tuple[str, ...]]] = {language.T2M: {"foot_skating": ()}, language.M2T: {}}


class Format(Reward):
    """1 for a usable motion. −1 with no codes, −0.5 with too few or many, else −0.3 × the share of unknown codes."""

    def __init__(self, codebook_size: int) -> None:
        super().__init__(name="format", columns=["completions"], cache_size=0)
        self.codebook_size = codebook_size

    def score(self, completions: list[str]) -> Scores:  # type: ignore[override]
        return [self._score(language.read_codes(completion)) for completion in completions]

    def _score(self, codes: list[int]) -> float:
        if not codes:
            return -1.0
        if not language.MIN_CODES <= len(codes) <= language.MAX_CODES:
            return -0.5
        unknown = sum(code >= self.codebook_size for code in codes)
        return -0.3 * unknown / len(codes) if unknown else 1.0


class _MotionReward(Reward):
    """Scores the decoded motion. A completion that cannot be decoded gets `None`, and only `Format` judges it."""

    def __init__(self, name: str, vqvae: Decoder, columns: Sequence[str] = ("completions",)) -> None:
        super().__init__(name=name, columns=columns, batch_size=256, device=vqvae.device)
        self.vqvae = vqvae

    def score(self, completions: list[str], **columns: list[str]) -> Scores:  # type: ignore[override]
        codes = [language.read_codes(completion) for completion in completions]
        rows = [row for row, own in enumerate(codes) if own and max(own) < self.vqvae.config.codebook_size]
        if not rows:
            return [None] * len(completions)
        clips = self.vqvae.decode([codes[row] for row in rows])
        kept = {name: [values[row] for row in rows] for name, values in columns.items()}
        scores = dict(zip(rows, self.score_motions(clips, **kept), strict=True))
        return [scores.get(row) for row in range(len(completions))]

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        raise NotImplementedError


class Consistency(_MotionReward):
    """The cosine between the `caption` column and the motion, under an encoder that is not the judge."""

    def __init__(self, vqvae: Decoder, encoder: ContrastiveEncoder) -> None:
        super().__init__("consistency", vqvae, columns=["completions", "caption"])
        self.encoder = encoder

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return (
            (self.encoder.embed_captions(columns["caption"]) * self.encoder.embed_motions(clips)).sum(axis=1).tolist()
        )


class Sides(Consistency):
    """How much better the motion fits its caption than that caption with left and right swapped.

    A motion and its mirror differ little in `consistency`, so by that alone a policy is slow to learn which is meant.
    """

    def __init__(self, vqvae: Decoder, encoder: ContrastiveEncoder) -> None:
        super().__init__(vqvae, encoder)
        self.__name__ = "sides"

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        captions, scores = columns["caption"], np.zeros(len(clips))
        if rows := [row for row, caption in enumerate(captions) if mirror_words(caption) != caption]:
            written = self.encoder.embed_captions([captions[row] for row in rows])
            swapped = self.encoder.embed_captions([mirror_words(captions[row]) for row in rows])
            scores[rows] = ((written - swapped) * self.encoder.embed_motions([clips[row] for row in rows])).sum(axis=1)
        return scores.tolist()


class Physical(_MotionReward):
    """MoRL's penalty on large normalised features, steps and jerks. It knows no feet, and favours a frozen body."""

    def __init__(self, vqvae: Decoder) -> None:
        super().__init__("physical", vqvae)

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        normalized = (self.vqvae.normalize(torch.from_numpy(clip).to(self.vqvae.device)) for clip in clips)
        return [physical_score(clip.cpu().numpy()) for clip in normalized]


class Foot(_MotionReward):
    """Minus the toes' horizontal speed while they touch the ground, in metres a second."""

    def __init__(self, vqvae: Decoder) -> None:
        super().__init__("foot", vqvae)

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return [-contact_speed(features_to_joints(clip)) for clip in clips]


class FootSkating(_MotionReward):
    """A cost: the share of steps in which a toe slides, as the metric counts it."""

    def __init__(self, vqvae: Decoder) -> None:
        super().__init__("foot_skating", vqvae)

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return [foot_skating(features_to_joints(clip)) for clip in clips]


class CaptionConsistency(Reward):
    """The cosine between the answer and the motion in the `codes` column. It needs no reference caption."""

    def __init__(self, vqvae: Decoder, encoder: ContrastiveEncoder) -> None:
        super().__init__(name="consistency", columns=["completions", "codes"], batch_size=256, device=vqvae.device)
        self.vqvae, self.encoder = vqvae, encoder

    def score(self, completions: list[str], codes: list[list[int]]) -> Scores:  # type: ignore[override]
        texts = self.encoder.embed_captions([language.split_reasoning(completion)[1] for completion in completions])
        return (texts * self.encoder.embed_motions(self.vqvae.decode(codes))).sum(axis=1).tolist()


class Semantic(Reward):
    """The mean cosine between the answer and each of the `captions` column, under a sentence encoder. 0 if empty."""

    def __init__(self, **model: Any) -> None:
        super().__init__(name="semantic", columns=["completions", "captions"], batch_size=64)
        self.similarity = SentenceSimilarity(**model)

    def score(self, completions: list[str], captions: list[list[str]]) -> Scores:  # type: ignore[override]
        answers = [language.split_reasoning(completion)[1] for completion in completions]
        pairs = [(answer, caption) for answer, own in zip(answers, captions, strict=True) for caption in own]
        cosines = dict(zip(pairs, self.similarity(*zip(*pairs, strict=True)), strict=True))
        return [
            float(np.mean([cosines[answer, caption] for caption in own])) if answer else 0.0
            for answer, own in zip(answers, captions, strict=True)
        ]


class Consensus(Reward):
    """The answer's CIDEr-D against the `captions` column, with the training captions as the corpus."""

    def __init__(self, corpus: Sequence[Sequence[str]]) -> None:
        super().__init__(name="cider", columns=["completions", "captions"])
        self.cider = Cider(corpus)

    def score(self, completions: list[str], captions: list[list[str]]) -> Scores:  # type: ignore[override]
        return list(map(self.cider, (language.split_reasoning(text)[1] for text in completions), captions))


class Coherence(Reward):
    """The probability that the reasoning entails the answer, under an NLI model. 0 if either is empty."""

    def __init__(self, **model: Any) -> None:
        super().__init__(name="coherence", columns=["completions"], batch_size=64)
        self.entailment = Entailment(**model)

    def score(self, completions: list[str]) -> Scores:  # type: ignore[override]
        pairs = [language.split_reasoning(completion) for completion in completions]
        whole = [pair for pair in pairs if all(pair)]
        known = dict(zip(whole, self.entailment([pair[0] for pair in whole], [pair[1] for pair in whole]), strict=True))
        return [known.get(pair, 0.0) for pair in pairs]


def makers(
    task: str,
    shared: SharedDecoder,
    load_encoder: Callable[[], ContrastiveEncoder],
    corpus: Sequence[Sequence[str]] = (),
) -> Makers:
    """Return what makes each of a task's rewards and costs. A model is loaded only if it is asked for."""

    def decoder(options: Options) -> Decoder:
        return shared if options.device == str(shared.device) else copy.deepcopy(shared.vqvae).to(options.device)

    @cache
    def encoder(device: str) -> ContrastiveEncoder:
        return load_encoder().to(device)

    if task == language.M2T:
        return {
            "consistency": lambda options: CaptionConsistency(decoder(options), encoder(options.device)),
            "cider": lambda options: Consensus(corpus),
            "semantic": lambda options: Semantic(**options.of_model()),
            "coherence": lambda options: Coherence(**options.of_model()),
        }
    return {
        "format": lambda options: Format(shared.config.codebook_size),
        "consistency": lambda options: Consistency(decoder(options), encoder(options.device)),
        "sides": lambda options: Sides(decoder(options), encoder(options.device)),
        "physical": lambda options: Physical(decoder(options)),
        "foot": lambda options: Foot(decoder(options)),
        "foot_skating": lambda options: FootSkating(decoder(options)),
    }


def physical_score(normalized: np.ndarray) -> float:
    """Return −Σ weight · tanh(mean excess over a limit), for the features and their first and second differences."""
    terms = ((0.6, 4.0), (0.25, 0.25), (0.15, 0.45))
    return -sum(
        weight * float(np.tanh(np.maximum(np.abs(np.diff(normalized, order, axis=0)) - limit, 0).mean()))
        for order, (weight, limit) in enumerate(terms)
    )
