"""The baseline that sees no image and has no dialog."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
from datasets import Dataset

from hf_rlft.dialog.data.rows import targets_of
from hf_rlft.dialog.evaluation.answers import Scores, ranked_rounds
from hf_rlft.dialog.evaluation.ranks import percentile_ranks
from hf_rlft.dialog.rewards import plain
from hf_rlft.dialog.ridge import fit_ridge, indicators

_PENALTIES = (0.3, 1.0, 3.0, 10.0)
_MOST_HELD_OUT = 2000


def score_by_frequency(train: Dataset, dialogs: Dataset, seed: int) -> Scores:
    """Ties are broken at random. Counted against the true answer, they would weaken the baseline."""
    counts = Counter(answer.lower() for answers in train["answers"] for answer in answers)
    generator = np.random.default_rng(seed)

    def scores(options: list[str]) -> np.ndarray:
        return np.array([[counts[option.lower()] for option in options]]) + generator.random(len(options))

    rows = dialogs.select_columns(["options", "gt_index", "relevance"])
    return [{number: scores(row["options"][number]) for number in ranked_rounds(row)} for row in rows]


def guess_from_captions(train: Dataset, captions: Iterable[str]) -> np.ndarray:
    """Ridge regression from a caption's words, with the penalty that ranks a held-out part of `train` best."""
    known = sorted({word for caption in train["caption"] for word in plain(caption).split()})
    words = {word: number for number, word in enumerate(known)}
    inputs, asked = (
        indicators([sorted({words[w] for w in plain(text).split() if w in words}) for text in texts], len(words))
        for texts in (train["caption"], captions)
    )
    targets, held_out = targets_of(train), min(_MOST_HELD_OUT, len(train) // 5)

    def merit(penalty: float) -> float:
        weight, bias = fit_ridge(inputs[held_out:], targets[held_out:], np.full(len(words), penalty))
        return percentile_ranks(inputs[:held_out] @ weight + bias, targets[:held_out]).mean()

    weight, bias = fit_ridge(inputs, targets, np.full(len(words), max(_PENALTIES, key=merit) if held_out else 1.0))
    return asked @ weight + bias
