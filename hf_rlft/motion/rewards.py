"""Rewards for text to motion. Each is a TRL reward function of the completion's text."""

from collections.abc import Sequence

import numpy as np
import torch

from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.evaluation.feet import contact_speed
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.encoder import TextMotionEncoder
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.rewards.reward import Reward, Scores

BUILT_IN = ("format", "consistency", "physical", "foot")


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

    def __init__(self, name: str, vqvae: MotionVQVAE, columns: Sequence[str] = ("completions",)) -> None:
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

    def __init__(self, vqvae: MotionVQVAE, encoder: TextMotionEncoder) -> None:
        super().__init__("consistency", vqvae, columns=["completions", "caption"])
        self.encoder = encoder

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return (
            (self.encoder.embed_captions(columns["caption"]) * self.encoder.embed_motions(clips)).sum(axis=1).tolist()
        )


class Physical(_MotionReward):
    """MoRL's penalty on large normalised features, steps and jerks. It knows no feet, and favours a frozen body."""

    def __init__(self, vqvae: MotionVQVAE) -> None:
        super().__init__("physical", vqvae)

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        normalized = (self.vqvae.normalize(torch.from_numpy(clip).to(self.vqvae.device)) for clip in clips)
        return [physical_score(clip.cpu().numpy()) for clip in normalized]


class Foot(_MotionReward):
    """Minus the toes' horizontal speed while they touch the ground, in metres a second."""

    def __init__(self, vqvae: MotionVQVAE) -> None:
        super().__init__("foot", vqvae)

    def score_motions(self, clips: list[np.ndarray], **columns: list[str]) -> Sequence[float]:
        return [-contact_speed(features_to_joints(clip)) for clip in clips]


def physical_score(normalized: np.ndarray) -> float:
    """Return −Σ weight · tanh(mean excess over a limit), for the features and their first and second differences."""
    terms = ((0.6, 4.0), (0.25, 0.25), (0.15, 0.45))
    return -sum(
        weight * float(np.tanh(np.maximum(np.abs(np.diff(normalized, order, axis=0)) - limit, 0).mean()))
        for order, (weight, limit) in enumerate(terms)
    )
