"""The rows of the results: the prior, and each stage's bots."""

import logging
from pathlib import Path

import numpy as np
from accelerate import PartialState
from datasets import Dataset, DatasetDict

from hf_rlft.dialog.configs import EvaluationConfig
from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.data.rows import TEXT_COLUMNS, RegionSettings, regions_of, settings_of, targets_of
from hf_rlft.dialog.evaluation.answers import Scores, measure_answers, score_by_head, score_by_likelihood
from hf_rlft.dialog.evaluation.games import questions_of, ranks_by_round, self_play
from hf_rlft.dialog.evaluation.prior import guess_from_captions, score_by_frequency
from hf_rlft.dialog.evaluation.questions import Questions, measure_novelty, measure_overlap, measure_repeats
from hf_rlft.dialog.evaluation.ranks import percentile_ranks
from hf_rlft.dialog.evaluation.truth import measure_truth
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.saving import load_bots
from hf_rlft.dialog.modeling.vocabulary import texts_of
from hf_rlft.dialog.rewards import plain
from hf_rlft.dialog.trainer.costs import count_questions, question_columns
from hf_rlft.dialog.turns import Dialog
from hf_rlft.runs.results import RATE, Measure, Results, ResultsWithTables, summarize
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows

logger = logging.getLogger(__name__)

_BESIDE_THE_HEAD = ("mrr", "object_mrr_over_shuffled")


def evaluate(models: dict[str, Path], splits: DatasetDict, split: str, config: EvaluationConfig, seed: int) -> Results:
    dialogs, train = splits[split], splits.get("train")
    settings, targets = settings_of(dialogs), targets_of(dialogs)
    ranked = len(dialogs) if config.likelihood_dialogs is None else min(config.likelihood_dialogs, len(dialogs))
    categories = settings.categories
    named = dialogs.select_columns("regions").with_format("numpy") if categories else []
    objects = [settings.objects_in(regions_of(row, settings)) for row in named]
    all_bots = {name: load_bots(folder).to(PartialState().device) for name, folder in models.items()}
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
    known, prior = None, None
    if train:
        known = {plain(question) for questions in train["questions"] for question in questions}
        prior = percentile_ranks(guess_from_captions(train, dialogs["caption"]), targets)
        by_frequency = score_by_frequency(train, dialogs, seed)
        rows["prior"] = {
            "percentile_rank": Measure.mean(prior, RATE),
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
        played, human = (ranks_by_round(bots, own, targets, config.batch_size) for own in (games, corpus.dialogs))
        by_round |= {f"{name}, self-play": played, f"{name}, human dialogs": human}
        by_head = score_by_head(bots, corpus, config.batch_size, seed) if has_head else None
        rows[name] = {
            "percentile_rank": Measure.mean(played[:, -1], RATE),
            **({} if prior is None else {"percentile_rank_over_prior": Measure.mean(played[:, -1] - prior, (-1, 1))}),
            "caption_percentile_rank": Measure.mean(played[:, 0], RATE),
            "human_percentile_rank": Measure.mean(human[:, -1], RATE),
            **_measure_questions(questions_of(bots, games), known),
            **measure_truth(list(map(bots.vocabulary.decode_turns, games)), objects, categories),
            **answers(by_head, score_by_likelihood(bots, corpus, ranked, seed)),
            **_measure_user_scores(bots, games, train, user_scorers),
        }
    if ranked and not any("mrr" in row for row in rows.values()):
        logger.warning("No round of the %s split has options with a known answer, so there is no `mrr`.", split)
    results = {name: summarize(row, rows.get("sft") if name == "rl" else None) for name, row in rows.items()}
    return ResultsWithTables(results, {"Percentile rank by round": _table(by_round)})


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
    lines = [[str(number or "caption"), *(f"{mean:.3f}" for mean in own)] for number, own in enumerate(means)]
    return [["round", *by_round], *lines]
