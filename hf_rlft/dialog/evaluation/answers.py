"""Ranking the options of every round that has them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.dialog.data.corpus import Corpus
from hf_rlft.dialog.evaluation.options import OptionScorer
from hf_rlft.dialog.evaluation.ranks import answer_figures, answer_rank, ndcg
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.ranker import option_scores
from hf_rlft.dialog.turns import ANSWERER, Dialog, Layout, pad
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure

# For each dialog, by a round's number: its options' scores, a row for each image that was shown.
Scores = list[dict[int, np.ndarray]]

_COLUMNS = ["questions", "options", "gt_index", "relevance"]
# Far above the rounding between two passes over the same tokens.
_MARGIN = 0.01


def ranked_rounds(row: dict[str, Any]) -> list[int]:
    return [number for number, true in enumerate(row["gt_index"]) if true >= 0 or any(row["relevance"][number])]


def score_by_likelihood(bots: DialogBots, corpus: Corpus, count: int, seed: int) -> Scores:
    """Score the first dialogs' options with the right image, and with another dialog's."""
    rows, others = corpus.rows.select_columns(_COLUMNS), _other_images(len(corpus), seed)

    def scores(places: Sequence[int], place: int) -> Scores:
        return [_score_dialog(bots, corpus.dialogs[place], corpus.regions([place, others[place]]), rows[place])]

    return map_batches(scores, range(count), 1, bots)


@torch.no_grad()
def score_by_head(bots: DialogBots, corpus: Corpus, batch_size: int, seed: int) -> Scores:
    """Likewise for all dialogs, with one vector for each distinct option of a batch."""
    columns, others = corpus.rows.select_columns(_COLUMNS), _other_images(len(corpus), seed)

    def scores(places: Sequence[int], first: int) -> Scores:
        rows, tokens = [columns[place] for place in places], pad([corpus.dialogs[at] for at in places], bots.device)
        texts = sorted({"", *(text for row in rows for options in row["options"] for text in options)})
        # Options with the same tokens share a vector, so tie exactly.
        distinct, kinds = pad(bots.vocabulary.encode(texts), bots.device).unique(dim=0, return_inverse=True)
        numbers, vectors = dict(zip(texts, kinds.tolist(), strict=True)), bots.answerer.ranker.options(distinct)
        layout, states = Layout(tokens), bots.lm_of(ANSWERER).read(tokens)
        shown = (corpus.regions(own).to(bots.device) for own in (places, others[list(places)].tolist()))
        queries = torch.stack([bots.look(tokens, layout, states, regions)[2] for regions in shown], dim=2)

        def of_round(query: Tensor, options: list[str]) -> np.ndarray:
            choices = distinct.new_tensor([numbers[text] for text in options]).expand(len(query), -1)
            return option_scores(query, vectors, distinct, choices).cpu().numpy()

        pairs = zip(queries, rows, strict=True)
        return [{at: of_round(own[at], row["options"][at]) for at in ranked_rounds(row)} for own, row in pairs]

    return map_batches(scores, range(len(corpus)), batch_size, bots)


def _other_images(count: int, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(count)
    return np.roll(order, 1)[order.argsort()]


def _score_dialog(bots: DialogBots, dialog: Dialog, regions: Tensor, row: dict[str, Any]) -> dict[int, np.ndarray]:
    """An option whose first token is less likely than the whole true answer cannot outrank it, so keeps that bound."""
    if not (options := {number: bots.vocabulary.encode(row["options"][number]) for number in ranked_rounds(row)}):
        return {}
    scorer, scores = OptionScorer(bots, dialog, regions), {}
    bars = scorer([own[row["gt_index"][number]] for number, own in options.items()], list(options))
    for (number, own), bar in zip(options.items(), bars.T, strict=True):
        scores[number] = scorer.upper_bounds(own, number)
        # NDCG needs the whole order.
        needed = ~(scores[number] < bar[:, None] - _MARGIN).all(axis=0) | any(row["relevance"][number])
        scores[number][:, needed] = scorer([own[at] for at in np.flatnonzero(needed)], [number] * needed.sum())
    return scores


def measure_answers(dialogs: Dataset, scores: Scores, categories: list[str]) -> dict[str, Measure]:
    """The intervals resample whole dialogs. A metric that no round has is left out."""
    names = [re.escape(name.lower()) for name in categories] + ["people"] * ("person" in categories)
    names_object = re.compile(rf"\b({'|'.join(names)})(e?s)?\b" if names else "(?!)", re.IGNORECASE)
    values: dict[str, np.ndarray] = {}

    def count(name: str, place: int, value: float) -> None:
        values.setdefault(name, np.zeros((len(scores), 2)))[place] += value, 1

    for place, (own, row) in enumerate(zip(scores, dialogs.select_columns(_COLUMNS), strict=False)):
        for number, views in own.items():
            if (true := row["gt_index"][number]) >= 0:
                ranks = np.array([answer_rank(view, true) for view in views])
                for name, figures in answer_figures(ranks).items():
                    count(name, place, figures[0])
                if len(ranks) > 1:
                    count("mrr_shuffled", place, 1 / ranks[1])
                if names_object.search(row["questions"][number]):
                    count("object_mrr", place, 1 / ranks[0])
                    if len(ranks) > 1:
                        count("object_mrr_shuffled", place, 1 / ranks[1])
                        count("object_mrr_over_shuffled", place, 1 / ranks[0] - 1 / ranks[1])
            if any(row["relevance"][number]):
                count("ndcg", place, ndcg(views[0], np.array(row["relevance"][number])))
    return {name: _ratio(own[own[:, 1] > 0], name) for name, own in values.items()}


def _ratio(totals: np.ndarray, name: str) -> Measure:
    bounds = {"mean_rank": (1.0, np.inf), "object_mrr_over_shuffled": (-1.0, 1.0)}.get(name, RATE)
    return Measure(lambda rows: float(np.divide(*totals[rows].sum(axis=0))), len(totals), bounds)
