"""BLEU and CIDEr of captions, each against all of its clip's references, on lower-case words with no punctuation."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from sacrebleu import BLEU

from hf_rlft.motion.modeling.encoder import split_words

_ORDERS = 4
_LENGTH_SIGMA = 6.0
Grams = Counter[tuple[str, ...]]


def bleu_counts(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Return for each caption what corpus BLEU sums: 4 counts of matches, 4 of n-grams, and the two lengths."""
    metric, rows = BLEU(tokenize="none", effective_order=True), []
    for caption, own in zip(captions, references, strict=True):
        text, *others = (" ".join(split_words(text)) for text in (caption, *own))
        score = metric.sentence_score(text, others)
        rows.append([*score.counts, *score.totals, score.sys_len, score.ref_len])
    return np.array(rows)


def bleu(counts: np.ndarray, order: int) -> float:
    """Return corpus BLEU from 0 to 1, with no smoothing, for rows of `bleu_counts`."""
    total = counts.sum(axis=0).tolist()
    matches, grams = total[:order], total[_ORDERS : _ORDERS + order]
    return BLEU.compute_bleu(matches, grams, *total[-2:], smooth_method="none", max_ngram_order=order).score / 100  # type: ignore[misc]


class Cider:
    """CIDEr-D, from 0 to 10 (arXiv 1411.5726). An n-gram weighs less the more clips of `corpus` have it."""

    def __init__(self, corpus: Sequence[Sequence[str]]) -> None:
        self._clips = len(corpus)
        self._clips_with: Grams = Counter(
            gram
            for own in corpus
            for gram in {gram for text in own for n in range(_ORDERS) for gram in _grams(split_words(text), n + 1)}
        )

    def __call__(self, caption: str, references: Sequence[str]) -> float:
        text, others = split_words(caption), map(split_words, references)
        return 10 * float(np.mean([self._similarity(text, other, n + 1) for other in others for n in range(_ORDERS)]))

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
