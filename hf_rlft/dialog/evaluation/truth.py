"""Whether answers agree with the image. No reward asks that of them, and two bots can settle on a code instead."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from hf_rlft.dialog.english import ANSWER_KINDS, FILLERS, KIND_OF_WORD, NO, WORDS_THAT_DECIDE, YES, plural
from hf_rlft.dialog.rewards import plain
from hf_rlft.runs.results import Measure


def measure_truth(
    dialogs: Sequence[Sequence[str]], objects: Sequence[Sequence[str]], categories: Sequence[str]
) -> dict[str, Measure]:
    """Count the distinct true and false answers of a dialog to whether, or how many of, a category is there.

    Args:
        dialogs: The turns of each, from its caption on.
        objects: The category of each of its regions.
    """
    if not categories:
        return {}
    spellings = {_topic(spelling): name for name in categories for spelling in (plural(name), name)}
    verdicts = []
    for turns, present in zip(dialogs, map(Counter, objects), strict=True):
        rounds = zip(turns[1::2], turns[2::2], strict=False)
        claims = {(spellings.get(_topic(question)), _kind(answer)) for question, answer in rounds}
        verdicts.append([_agrees(kind, present[name]) for name, kind in claims if name and kind])
    return {
        name: Measure.mean(np.array([own.count(verdict) for own in verdicts]))
        for name, verdict in (("true_answers", True), ("false_answers", False))
    }


def _topic(question: str) -> str:
    return " ".join(word for word in plain(question).split() if word not in FILLERS and word != "many")


def _kind(answer: str) -> int | None:
    words = plain(answer).split()[:WORDS_THAT_DECIDE]
    return next((KIND_OF_WORD[word] for word in words if word in KIND_OF_WORD), None)


def _agrees(kind: int, count: int) -> bool:
    return count > 0 if kind == YES else kind == min(NO + count, len(ANSWER_KINDS) - 1)
