"""The rows of the results: each stage's bots, and `prior`, the baseline that sees no image and has no dialog."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from accelerate import PartialState
from datasets import Dataset, DatasetDict

from hf_rlft.dialog.configs import EvaluationConfig
from hf_rlft.dialog.data.dataset import TEXT_COLUMNS, RegionSettings, objects_of, settings_of, targets_of, texts_of
from hf_rlft.dialog.data.english import plain
from hf_rlft.dialog.data.tokens import Corpus, Dialog
from hf_rlft.dialog.evaluation.answers import Scores, measure_answers, ranked_rounds, score_by_head, score_by_likelihood
from hf_rlft.dialog.evaluation.controls import best_script, play_script, with_other_answers
from hf_rlft.dialog.evaluation.games import (
    Questions,
    guesses_by_round,
    measure_novelty,
    measure_overlap,
    measure_repeats,
    measure_truth,
    percentile_ranks,
    questions_of,
    ranks_by_round,
    self_play,
)
from hf_rlft.dialog.extensions.similar_images import SimilarImages
from hf_rlft.dialog.extensions.word_head import fit_ridge, indicators
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.rewards import count_questions, question_columns
from hf_rlft.runs.results import RATE, Measure, Results, ResultsWithTables, summarize
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows

logger = logging.getLogger(__name__)

_BESIDE_THE_HEAD = ("mrr", "object_mrr_over_shuffled")

_PENALTIES = (0.3, 1.0, 3.0, 10.0)
_MOST_HELD_OUT = 2000
_SCRIPT_IMAGES = 500


def evaluate_models(
    models: dict[str, Path], splits: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> Results:
    """Measure the baseline, and each of the saved `models` by its row's name, on one split."""
    dialogs, train = splits[split], splits.get("train")
    settings, targets = settings_of(dialogs), targets_of(dialogs)
    ranked = len(dialogs) if config.likelihood_dialogs is None else min(config.likelihood_dialogs, len(dialogs))
    categories, objects = settings.categories, objects_of(dialogs)
    all_bots = {name: DialogBots.from_pretrained(folder).to(PartialState().device) for name, folder in models.items()}
    for bots in all_bots.values():
        settings.require_same(RegionSettings(**bots.config.regions), "The data", "the model")

    has_head = any(bots.config.ranking_head for bots in all_bots.values())

    def answers(by_head: Scores | None, by_likelihood: Scores) -> dict[str, Measure]:
        """With a ranking head, the figures are its own, and a few by likelihood stand beside them."""
        likely = measure_answers(dialogs, by_likelihood, categories)
        if by_head is None:
            return likely
        beside = {f"likelihood_{name}": likely[name] for name in _BESIDE_THE_HEAD if name in likely}
        return measure_answers(dialogs, by_head, categories) | beside

    rows: dict[str, dict[str, Measure]] = {}
    by_round: dict[str, np.ndarray] = {}
    tables: dict[str, list[list[str]]] = {}
    known, prior, similar = None, None, None
    if train:
        known = {plain(question) for questions in train["questions"] for question in questions}
        from_captions = guess_from_captions(train, dialogs["caption"])
        prior, similar = percentile_ranks(from_captions, targets), SimilarImages(from_captions, targets)
        by_frequency = score_by_frequency(train, dialogs, seed)
        rows["prior"] = {
            "percentile_rank": Measure.mean(prior, RATE),
            "similar_percentile_rank": Measure.mean(similar.percentile_ranks(from_captions), RATE),
            # The prior asks nothing, so it shows the humans' figures.
            **_measure_questions(list(dialogs["questions"]), known),
            **measure_truth(list(map(texts_of, dialogs.select_columns(TEXT_COLUMNS))), objects, categories),
            **answers(by_frequency if has_head else None, by_frequency[:ranked]),
        }
    else:
        logger.warning("The data has no train split, so there is no `prior` and no `novel_questions`.")

    user_scorers = config.user_scorers(models)
    for name, bots in all_bots.items():
        corpus = Corpus(dialogs, bots.vocabulary)
        games = self_play(bots, corpus, config.batch_size)
        guesses = guesses_by_round(bots, games, config.batch_size)
        played, human = (
            percentile_ranks(guesses, targets),
            ranks_by_round(bots, corpus.dialogs, targets, config.batch_size),
        )
        controls = {"other_answers": with_other_answers(games)}
        if train and config.script_candidates and name == list(all_bots)[-1]:
            unseen = (split != "validation" and splits.get("validation")) or train
            some = Corpus(unseen.take(min(_SCRIPT_IMAGES, len(unseen))), bots.vocabulary)
            script = best_script(bots, some, config.script_candidates, config.batch_size)
            controls["script"] = play_script(bots, corpus, script, config.batch_size)
            tables["The best fixed script"] = [["question"], *([bots.vocabulary.decode(words)] for words in script)]
        last = {
            kind: ranks_by_round(bots, talks, targets, config.batch_size)[:, -1] for kind, talks in controls.items()
        }
        rivals = {"prior": prior, "refit": by_round["refit, self-play"][:, -1] if "refit" in rows else None}
        rivals["script"] = last.get("script")
        by_round |= {f"{name}, self-play": played, f"{name}, human dialogs": human}
        by_head = score_by_head(bots, corpus, config.batch_size, seed) if has_head else None
        rows[name] = {
            "percentile_rank": Measure.mean(played[:, -1], RATE),
            **{
                f"percentile_rank_over_{rival}": Measure.mean(played[:, -1] - ranks, (-1, 1))
                for rival, ranks in rivals.items()
                if ranks is not None
            },
            **(
                {"similar_percentile_rank": Measure.mean(similar.percentile_ranks(guesses[:, -1]), RATE)}
                if similar
                else {}
            ),
            **{f"{kind}_percentile_rank": Measure.mean(ranks, RATE) for kind, ranks in last.items()},
            "caption_percentile_rank": Measure.mean(played[:, 0], RATE),
            "human_percentile_rank": Measure.mean(human[:, -1], RATE),
            **_measure_questions(questions_of(bots, games), known),
            **measure_truth(list(map(bots.vocabulary.decode_turns, games)), objects, categories),
            **answers(by_head, score_by_likelihood(bots, corpus, ranked, seed)),
            **_measure_user_scores(bots, games, train, user_scorers),
        }
    if ranked and not any("mrr" in row for row in rows.values()):
        logger.warning("No round of the %s split has options with a known answer, so there is no `mrr`.", split)
    results = {name: summarize(row, rows.get("sft") if name in ("refit", "rl") else None) for name, row in rows.items()}
    return ResultsWithTables(results, {"Percentile rank by round": _table(by_round), **tables})


def _measure_questions(questions: Questions, known: set[str] | None) -> dict[str, Measure]:
    novelty = {} if known is None else {"novel_questions": measure_novelty(questions, known)}
    return {**measure_repeats(questions), **novelty, "question_overlap": measure_overlap(questions)}


def _measure_user_scores(
    bots: DialogBots, games: list[Dialog], train: Dataset | None, scorers: Scorers
) -> dict[str, Measure]:
    """Score every question of the games, as training scores those that it samples."""
    if not scorers:
        return {}
    asked = count_questions(bots.vocabulary, Corpus(train, bots.vocabulary).dialogs if train else [])
    texts = list(map(bots.vocabulary.decode_turns, games))
    places = [(game, end) for game, turns in enumerate(texts) for end in range(2, len(turns) + 1, 2)]
    columns = question_columns([texts[game][:end] for game, end in places], asked)
    return mean_scores(score_rows(scorers, columns, as_trl=False), [game for game, _ in places])


def _table(by_round: dict[str, np.ndarray]) -> list[list[str]]:
    means = np.stack([ranks.mean(axis=0) for ranks in by_round.values()], axis=1)
    lines = [[str(number or "caption"), *(f"{mean:.3f}" for mean in row)] for number, row in enumerate(means)]
    return [["round", *by_round], *lines]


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
