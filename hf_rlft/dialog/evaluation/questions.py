"""How varied the questions of a dialog are."""

from collections.abc import Sequence

import numpy as np
from sacrebleu import BLEU

from hf_rlft.dialog.rewards import plain
from hf_rlft.runs.results import RATE, Measure

Questions = Sequence[Sequence[str]]


def measure_repeats(dialogs: Questions) -> dict[str, Measure]:
    distinct = np.array([len(set(map(plain, questions))) for questions in dialogs])
    repeated = 1 - distinct / np.array(list(map(len, dialogs)))
    return {"repeated_questions": Measure.mean(repeated, RATE), "distinct_questions": Measure.mean(distinct)}


def measure_novelty(dialogs: Questions, known: set[str]) -> Measure:
    """The share of questions that are not among the `known` ones."""
    return Measure.mean(np.array([np.mean([plain(own) not in known for own in asked]) for asked in dialogs]), RATE)


def measure_overlap(dialogs: Questions) -> Measure:
    """Each question's BLEU against the others of its dialog, which also catches a repeat in other words."""
    bleu = BLEU(tokenize="none", effective_order=True)

    def overlap(questions: list[str]) -> float:
        others = [questions[:place] + questions[place + 1 :] for place in range(len(questions))]
        scores = [bleu.sentence_score(own, rest).score for own, rest in zip(questions, others, strict=True) if rest]
        return sum(scores) / (100 * len(questions))

    return Measure.mean(np.array([overlap(list(map(plain, questions))) for questions in dialogs]), RATE)
