"""Rewards and costs for both tasks. Each is a TRL reward function, and a batch is decoded once for all of them."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from hf_rlft.motion.data.clips import mirror_words
from hf_rlft.motion.data.features import contact_speed, features_to_joints, foot_skating, pose_distance
from hf_rlft.motion.data.output import Motion
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder, split_words
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.rewards.cost import Cost, awaited
from hf_rlft.rewards.reward import Reward, Scores
from hf_rlft.rewards.text_models import Entailment, SentenceSimilarity
from hf_rlft.runs.scorers import Makers, Options

MOTIONS = "motions"
Grams = Counter[tuple[str, ...]]

_CIDER_ORDERS, _LENGTH_SIGMA = 4, 6.0
DEFAULT_REWARDS = {language.T2M: ["format", "consistency", "foot"], language.M2T: ["consistency"]}
REWARDS_WITHOUT_ENCODER = {language.T2M: ["format", "foot"], language.M2T: ["cider"]}
NEED_AN_ENCODER = ("consistency", "sides")
BUILT_IN = ("format", "consistency", "sides", "physical", "foot", "duration", "seam")
_OF_MODELS = ("model", "max_length")
# By task: each name, with the options that it takes beside the common ones.
REWARDS: dict[str, dict[str, tuple[str, ...]]] = {
    language.T2M: dict.fromkeys(BUILT_IN, ()),
    language.M2T: {"consistency": (), "cider": (), "semantic": _OF_MODELS, "coherence": _OF_MODELS},
}
COSTS: dict[str, dict[str, tuple[str, ...]]] = {language.T2M: {"foot_skating": ()}, language.M2T: {}}


class SharedDecoder:
    """Stands in for a VQ-VAE in rewards, and remembers what it has decoded until it is told to `forget`."""

    def __init__(self, vqvae: MotionVQVAE) -> None:
        self.vqvae, self.config, self.normalize = vqvae, vqvae.config, vqvae.normalize
        self._clips: dict[tuple[int, ...], np.ndarray] = {}

    @property
    def device(self) -> Any:
        return self.vqvae.device

    def decode(self, codes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return copies, so that a reward which changes its motions cannot change another's."""
        keys = list(map(tuple, codes))
        if new := [key for key in dict.fromkeys(keys) if key not in self._clips]:
            self._clips.update(zip(new, self.vqvae.decode(new), strict=True))
        return [self._clips[key].copy() for key in keys]

    def forget(self) -> None:
        self._clips.clear()

    def motions(self, columns: dict[str, Any]) -> list[Motion]:
        """Return the motion that each completion writes or, in captioning, the one that it describes."""
        parts = list(map(language.split_reasoning, columns["completions"]))
        codes = columns.get("codes") or list(map(language.read_codes, columns["completions"]))
        captions = columns.get("caption") or [answer for _, answer in parts]
        rows = zip(captions, codes, self.decode(codes), parts, strict=True)
        return [Motion(caption, list(ids), features, reasoning) for caption, ids, features, (reasoning, _) in rows]

    def serving(self, scorer: Callable[..., Any]) -> Callable[..., Any]:
        """Return a scorer that is also given `motions`, if it asks for them."""
        function = scorer.fn if isinstance(scorer, Cost) else scorer
        parameters = inspect.signature(function).parameters
        if MOTIONS not in (function.columns if isinstance(function, Reward) else parameters):
            return scorer
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

        def with_motions(**columns: Any) -> Any:
            columns[MOTIONS] = self.motions(columns)
            return awaited(
                function(**{name: values for name, values in columns.items() if takes_all or name in parameters})
            )

        return with_motions


Decoder = MotionVQVAE | SharedDecoder


class Format(Reward):
    """The reward `format`: 1 for a usable motion, which under the motion grammar is every completion.

    Without the grammar, a completion scores −1 if it has no codes, −0.5 if it has fewer than 4 or more than 52, and
    otherwise −0.3 × the share of its codes that are not in the codebook, if there are any.
    """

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

    name: str
    columns: tuple[str, ...] = ("completions",)

    def __init__(self, vqvae: Decoder) -> None:
        super().__init__(name=self.name, columns=self.columns, batch_size=256, device=vqvae.device)
        self.vqvae = vqvae

    def score(self, completions: list[str], **columns: list[str]) -> Scores:  # type: ignore[override]
        codes = [language.read_codes(completion) for completion in completions]
        rows = [row for row, ids in enumerate(codes) if ids and max(ids) < self.vqvae.config.codebook_size]
        if not rows:
            return [None] * len(completions)
        clips = self.vqvae.decode([codes[row] for row in rows])
        kept = {name: [values[row] for row in rows] for name, values in columns.items()}
        scores = dict(zip(rows, self.score_motions(clips, **kept), strict=True))
        return [scores.get(row) for row in range(len(completions))]

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        raise NotImplementedError


class Consistency(_MotionReward):
    """The reward `consistency`: the cosine between the embeddings of the `caption` column and of the motion.

    Args:
        vqvae: The VQ-VAE that decodes the completions.
        encoder: A trained `TextMotionEncoder`. It should not be the evaluator, or RL can tune the policy to its judge.
    """

    name = "consistency"
    columns = ("completions", "caption")

    def __init__(self, vqvae: Decoder, encoder: ContrastiveEncoder) -> None:
        super().__init__(vqvae)
        self.encoder = encoder

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return (
            (self.encoder.embed_captions(columns["caption"]) * self.encoder.embed_motions(clips)).sum(axis=1).tolist()
        )


class Sides(Consistency):
    """The reward `sides`: how much better a motion fits its caption than that caption with left and right swapped.

    A motion and its mirror differ little in `consistency`, so by that alone a policy is slow to learn which is meant.
    The score is 0 for a caption that names no side. No gain from this reward has been shown. It takes the arguments of
    `Consistency`.
    """

    name = "sides"

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        captions, scores = columns["caption"], np.zeros(len(clips))
        if rows := [row for row, caption in enumerate(captions) if mirror_words(caption) != caption]:
            written = self.encoder.embed_captions([captions[row] for row in rows])
            swapped = self.encoder.embed_captions([mirror_words(captions[row]) for row in rows])
            scores[rows] = ((written - swapped) * self.encoder.embed_motions([clips[row] for row in rows])).sum(axis=1)
        return scores.tolist()


class Physical(_MotionReward):
    """The reward `physical`: MoRL's penalty on large normalised features, steps and jerks.

    It knows nothing of feet and favours a frozen body, so the small recipes give it no weight and use `foot`.
    """

    name = "physical"

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        normalized = (self.vqvae.normalize(torch.from_numpy(clip).to(self.vqvae.device)) for clip in clips)
        return [physical_score(clip.cpu().numpy()) for clip in normalized]


class Foot(_MotionReward):
    """The reward `foot`: minus the toes' mean horizontal speed while they are under 5 cm, in metres a second.

    A motion that never touches the ground scores 0, which is the best score, so keep `consistency` beside it.
    """

    name = "foot"

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return [-contact_speed(features_to_joints(clip)) for clip in clips]


class FootSkating(_MotionReward):
    """The cost `foot_skating`: the share of steps in which a toe under 5 cm moves faster than 0.5 m/s.

    It equals the metric of that name. A low swinging toe counts, so real motion scores above 0. A limit holds on
    average over the training captions, so another split can end a little over it, and a limit far under the VQ-VAE's
    own skating is hard to meet.
    """

    name = "foot_skating"

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return [foot_skating(features_to_joints(clip)) for clip in clips]


class Duration(Reward):
    """The reward `duration`: minus the relative error of the length at which the model stops, down to −1.

    The length that was asked for is the column `num_codes`. Where that is 0, the score is `None`.
    """

    def __init__(self) -> None:
        super().__init__(name="duration", columns=["completions", "num_codes"], cache_size=0)

    def score(self, completions: list[str], num_codes: list[int]) -> Scores:  # type: ignore[override]
        pairs = zip(map(len, map(language.read_codes, completions)), num_codes, strict=True)
        return [-min(1.0, abs(found - asked) / asked) if asked else None for found, asked in pairs]


class Seam(_MotionReward):
    """The reward `seam`: minus the distance between the poses on the two sides of each join, in metres a joint.

    The joins are from the column `start_codes` to the motion, and from the motion to `end_codes`. Each part is decoded
    by itself, since the decoder would smooth a jump over. With neither column filled, the score is 0.
    """

    name = "seam"
    columns = ("completions", "start_codes", "end_codes")

    def score_motions(self, clips: list[np.ndarray], **columns: Any) -> Sequence[float]:
        scores = np.zeros(len(clips))
        for name in self.columns[1:]:
            rows = [row for row, codes in enumerate(columns[name]) if len(codes)]
            for row, given in zip(rows, self.vqvae.decode([columns[name][row] for row in rows]), strict=True):
                before, after = (given, clips[row]) if name == "start_codes" else (clips[row], given)
                scores[row] -= pose_distance(before[-1], after[0])
        return scores.tolist()


class CaptionConsistency(Reward):
    """The captioning reward `consistency`: the cosine between a caption and the motion in the `codes` column.

    It needs no reference caption, so it can also rank candidates. It takes the arguments of `Consistency`.
    """

    def __init__(self, vqvae: Decoder, encoder: ContrastiveEncoder) -> None:
        super().__init__(name="consistency", columns=["completions", "codes"], batch_size=256, device=vqvae.device)
        self.vqvae, self.encoder = vqvae, encoder

    def score(self, completions: list[str], codes: list[list[int]]) -> Scores:  # type: ignore[override]
        texts = self.encoder.embed_captions([language.split_reasoning(completion)[1] for completion in completions])
        return (texts * self.encoder.embed_motions(self.vqvae.decode(codes))).sum(axis=1).tolist()


class Semantic(Reward):
    """The captioning reward `semantic`: the mean cosine between a caption and each reference in `captions`.

    An empty caption scores 0.

    Args:
        **model: `model`, a sentence encoder that is by default `sentence-transformers/all-MiniLM-L6-v2`, and its
            `max_length` and `device`.
    """

    def __init__(self, **model: Any) -> None:
        super().__init__(name="semantic", columns=["completions", "captions"], batch_size=64)
        self.similarity = SentenceSimilarity(**model)

    def score(self, completions: list[str], captions: list[list[str]]) -> Scores:  # type: ignore[override]
        answers = [language.split_reasoning(completion)[1] for completion in completions]
        pairs = [(answer, caption) for answer, texts in zip(answers, captions, strict=True) for caption in texts]
        cosines = dict(zip(pairs, self.similarity(*zip(*pairs, strict=True)), strict=True))
        return [
            float(np.mean([cosines[answer, caption] for caption in texts])) if answer else 0.0
            for answer, texts in zip(answers, captions, strict=True)
        ]


class Consensus(Reward):
    """The captioning reward `cider`: a caption's CIDEr-D against the references in `captions`, from 0 to 10.

    Args:
        corpus: The captions of each training clip. An n-gram weighs less the more clips have it.
    """

    def __init__(self, corpus: Sequence[Sequence[str]]) -> None:
        super().__init__(name="cider", columns=["completions", "captions"])
        self.cider = Cider(corpus)

    def score(self, completions: list[str], captions: list[list[str]]) -> Scores:  # type: ignore[override]
        return list(map(self.cider, (language.split_reasoning(text)[1] for text in completions), captions))


class Coherence(Reward):
    """The captioning reward `coherence`: the probability that the reasoning entails the caption.

    It is 0 if either is empty. A caption that says less is easier to entail, so weigh this reward lightly.

    Args:
        **model: `model`, an NLI model that is by default `cross-encoder/nli-MiniLM2-L6-H768`, and its `max_length` and
            `device`.
    """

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
        "duration": lambda options: Duration(),
        "seam": lambda options: Seam(decoder(options)),
        "foot_skating": lambda options: FootSkating(decoder(options)),
    }


def physical_score(normalized: np.ndarray) -> float:
    """Return −Σ weight · tanh(mean excess over a limit), for the features and their first and second differences."""
    terms = ((0.6, 4.0), (0.25, 0.25), (0.15, 0.45))
    return -sum(
        weight * float(np.tanh(np.maximum(np.abs(np.diff(normalized, order, axis=0)) - limit, 0).mean()))
        for order, (weight, limit) in enumerate(terms)
    )


class Cider:
    """CIDEr-D, from 0 to 10 (arXiv 1411.5726). An n-gram weighs less the more clips of `corpus` have it."""

    def __init__(self, corpus: Sequence[Sequence[str]]) -> None:
        self._clips = len(corpus)
        self._clips_with: Grams = Counter(
            gram
            for texts in corpus
            for gram in {
                gram for text in texts for n in range(_CIDER_ORDERS) for gram in _grams(split_words(text), n + 1)
            }
        )

    def __call__(self, caption: str, references: Sequence[str]) -> float:
        text, others = split_words(caption), map(split_words, references)
        return 10 * float(
            np.mean([self._similarity(text, other, n + 1) for other in others for n in range(_CIDER_ORDERS)])
        )

    def _similarity(self, text: list[str], other: list[str], size: int) -> float:
        mine, theirs = self._weighted(text, size), self._weighted(other, size)
        # Clipped, so that repeating a rare word gains nothing.
        shared = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in mine.items() if gram in theirs)
        penalty = math.exp(-((len(text) - len(other)) ** 2) / (2 * _LENGTH_SIGMA**2))
        return penalty * shared / (math.hypot(*mine.values()) * math.hypot(*theirs.values()) or 1.0)

    def _weighted(self, text: list[str], size: int) -> dict[tuple[str, ...], float]:
        grams = _grams(text, size).items()
        return {gram: count * math.log(self._clips / max(self._clips_with[gram], 1)) for gram, count in grams}


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Return each caption's CIDEr-D, with these references as the corpus."""
    return np.array(list(map(Cider(references), captions, references)))


def _grams(words: list[str], size: int) -> Grams:
    return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))
