"""Greedy self-play on a split, and its figures: the image's rank, how varied the questions are, and true answers.

A tie always counts against the true image.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from sacrebleu import BLEU

from hf_rlft.dialog.data.english import ANSWER_KINDS, FILLERS, KIND_OF_WORD, NO, WORDS_THAT_DECIDE, YES, plain, plural
from hf_rlft.dialog.data.tokens import Corpus, Dialog, first_rounds, pad
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.play import play
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure

_GUESSES_AT_ONCE = 512

Questions = Sequence[Sequence[str]]


def self_play(bots: DialogBots, corpus: Corpus, batch_size: int) -> list[Dialog]:
    def games(places: Sequence[int], first: int) -> list[Dialog]:
        captions = [first_rounds(corpus.dialogs[place], 0) for place in places]
        return play(bots, captions, corpus.regions(places), 2 * bots.config.rounds)

    return map_batches(games, range(len(corpus)), batch_size, bots)


def ranks_by_round(bots: DialogBots, dialogs: Sequence[Dialog], targets: np.ndarray, batch_size: int) -> np.ndarray:
    """Return percentile ranks `(N, T + 1)`."""
    return percentile_ranks(guesses_by_round(bots, dialogs, batch_size), targets)


@torch.no_grad()
def guesses_by_round(bots: DialogBots, dialogs: Sequence[Dialog], batch_size: int) -> np.ndarray:
    """Return guesses `(N, T + 1, D)`, from the caption's on. A short dialog keeps its last."""

    def guesses(some: Sequence[Dialog], first: int) -> list[np.ndarray]:
        guessed = bots.guess(pad(some, bots.device))
        return list(guessed[:, torch.arange(bots.config.rounds + 1).clamp(max=guessed.size(1) - 1)].cpu().numpy())

    return np.stack(map_batches(guesses, dialogs, batch_size, bots))


def questions_of(bots: DialogBots, games: Sequence[Dialog]) -> list[list[str]]:
    return [bots.vocabulary.decode_turns(game)[1::2] for game in games]


def image_ranks(guesses: np.ndarray, pool: np.ndarray, true: np.ndarray) -> np.ndarray:
    """Return the rank of each `pool[true]`, by Euclidean distance from its guess. Shapes `(N, D)`, `(P, D)`, `(N,)`."""
    # Equal images must be at equal distances, which a matrix product does not promise.
    distinct, kinds, counts = np.unique(pool.astype(np.float64), axis=0, return_inverse=True, return_counts=True)
    lengths, ranks = np.square(distinct).sum(axis=1), []
    for first in range(0, len(guesses), _GUESSES_AT_ONCE):
        some = slice(first, first + _GUESSES_AT_ONCE)
        distances = lengths - 2 * guesses[some].astype(np.float64) @ distinct.T
        to_true = np.take_along_axis(distances, kinds.reshape(-1, 1)[true[some]], axis=1)
        ranks.append(~(distances > to_true) @ counts)
    return np.concatenate(ranks)


def percentile_ranks(guesses: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return 1 − rank / pool size for guesses `(N, D)` or `(N, T, D)`, with all the targets `(N, D)` as the pool."""
    true = np.repeat(np.arange(len(targets)), guesses[0].size // targets.shape[1])
    ranks = image_ranks(guesses.reshape(len(true), -1), targets, true)
    return 1 - ranks.reshape(guesses.shape[:-1]) / len(targets)


def measure_repeats(dialogs: Questions) -> dict[str, Measure]:
    distinct = np.array([len(set(map(plain, questions))) for questions in dialogs])
    repeated = 1 - distinct / np.array(list(map(len, dialogs)))
    return {"repeated_questions": Measure.mean(repeated, RATE), "distinct_questions": Measure.mean(distinct)}


def measure_novelty(dialogs: Questions, known: set[str]) -> Measure:
    """The share of questions that are not among the `known` ones."""
    return Measure.mean(np.array([np.mean([plain(text) not in known for text in asked]) for asked in dialogs]), RATE)


def measure_overlap(dialogs: Questions) -> Measure:
    """Each question's BLEU against the others of its dialog, which also catches a repeat in other words."""
    bleu = BLEU(tokenize="none", effective_order=True)

    def overlap(questions: list[str]) -> float:
        others = [questions[:place] + questions[place + 1 :] for place in range(len(questions))]
        scores = [bleu.sentence_score(text, rest).score for text, rest in zip(questions, others, strict=True) if rest]
        return sum(scores) / (100 * len(questions))

    return Measure.mean(np.array([overlap(list(map(plain, questions))) for questions in dialogs]), RATE)


def measure_truth(
    dialogs: Sequence[Sequence[str]], objects: Sequence[Sequence[str]], categories: Sequence[str]
) -> dict[str, Measure]:
    """Count the distinct true and false answers of a dialog to whether, or how many of, a category is there.

    No reward asks for true answers, and two bots can settle on a code instead.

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
        name: Measure.mean(np.array([judged.count(verdict) for judged in verdicts]))
        for name, verdict in (("true_answers", True), ("false_answers", False))
    }


def _topic(question: str) -> str:
    return " ".join(word for word in plain(question).split() if word not in FILLERS and word != "many")


def _kind(answer: str) -> int | None:
    words = plain(answer).split()[:WORDS_THAT_DECIDE]
    return next((KIND_OF_WORD[word] for word in words if word in KIND_OF_WORD), None)


def _agrees(kind: int, count: int) -> bool:
    return count > 0 if kind == YES else kind == min(NO + count, len(ANSWER_KINDS) - 1)
