"""Ranking the options of every round that has them. A tie always counts against the true answer."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.dialog.data.tokens import ANSWERER, UNKNOWN, Corpus, Dialog, Layout, pad
from hf_rlft.dialog.extensions.ranking_head import option_scores
from hf_rlft.dialog.modeling.bots import DialogBots
from hf_rlft.dialog.modeling.language_model import new_cache
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure

Option = Sequence[int]

# For each dialog, by a round's number: its options' scores, a row for each image that was shown.
Scores = list[dict[int, np.ndarray]]
_COLUMNS = ["questions", "options", "gt_index", "relevance"]
# Far above the rounding between two passes over the same tokens.
_MARGIN = 0.01


def answer_rank(scores: np.ndarray, true: int) -> int:
    """Count from 1. A score of NaN ties with every other."""
    return int((~(scores < scores[true])).sum())


def answer_figures(ranks: np.ndarray) -> dict[str, np.ndarray]:
    """Return a value for each rank, whose mean is the metric."""
    return {"mrr": 1 / ranks, **{f"recall_at_{k}": ranks <= k for k in (1, 5, 10)}, "mean_rank": ranks}


def ndcg(scores: np.ndarray, relevance: np.ndarray) -> float:
    """Over as many places as there are relevant options, of which there must be one."""
    count = int((relevance > 0).sum())
    discounts = 1 / np.log2(np.arange(count) + 2)
    ranked = relevance[np.lexsort((relevance, -scores))]
    return float(ranked[:count] @ discounts / (np.sort(relevance)[::-1][:count] @ discounts))


class OptionScorer:
    """Scores the options of one dialog under each of `V` images, `regions` of shape `(V, K, D)`.

    A score is the answerer's summed log-probability. The human history is read once. A round's options then go through
    in one pass as a tree, in which a common start is read once.
    """

    @torch.no_grad()
    def __init__(self, bots: DialogBots, dialog: Dialog, regions: Tensor) -> None:
        self.bots, self.lm, self.cache, views = bots, bots.lm_of(ANSWERER), new_cache(), len(regions)
        tokens = pad([dialog], bots.device)
        self.states = self.lm.read(tokens, cache=self.cache)[0]
        layout = Layout(tokens := tokens.expand(views, -1))
        self.contexts = bots.look(tokens, layout, self.states.expand(views, -1, -1), regions.to(bots.device))[1]
        self.question_ends = layout.ends[0, 1::2]

    @torch.no_grad()
    def __call__(self, options: Sequence[Option], rounds: Sequence[int]) -> np.ndarray:
        """Return shape `(V, N)`, for options that each answer the question of its own round, from 0."""
        # The first nodes are the ends of the questions.
        roots, device = len(self.question_ends), self.bots.device
        nodes: dict[tuple[int, int], int] = {}
        paths = []
        for option, number in zip(options, rounds, strict=True):
            paths.append(path := [number])
            for token in option:
                path.append(nodes.setdefault((path[-1], token), roots + len(nodes)))
        lineage, numbers = np.eye(roots + len(nodes), dtype=bool), list(range(roots))
        for (parent, _), node in nodes.items():
            lineage[node] |= lineage[parent]
            numbers.append(numbers[parent])

        states, node_rounds = self.states[self.question_ends], torch.tensor(numbers, device=device)
        if nodes:
            tokens = torch.tensor([[token for _, token in nodes]], device=device)
            ancestors = torch.from_numpy(lineage[roots:, roots:]).to(device)
            states = torch.cat([states, self._read_tree(tokens, ancestors, node_rounds[roots:])])
        steps, said = pad(paths, device), pad([[*option, ANSWERER] for option in options], device)
        scores = self._log_probs(states, node_rounds)[:, steps, said]
        return scores.masked_fill(steps < 0, 0).cpu().double().sum(dim=-1).numpy()

    @torch.no_grad()
    def upper_bounds(self, options: Sequence[Option], number: int) -> np.ndarray:
        """Return the log-probabilities `(V, N)` of the options' first tokens, which need no pass of the LM."""
        rounds = torch.tensor([number], device=self.bots.device)
        log_probs = self._log_probs(self.states[self.question_ends[rounds]], rounds)
        return log_probs[:, 0, [option[0] if option else ANSWERER for option in options]].cpu().double().numpy()

    def _read_tree(self, tokens: Tensor, ancestors: Tensor, rounds: Tensor) -> Tensor:
        ends = self.question_ends[rounds]
        history = torch.arange(len(self.states), device=ends.device) <= ends[:, None]
        visible = torch.cat([history, ancestors], dim=1)[None, None]
        mask = torch.zeros_like(visible, dtype=torch.float32).masked_fill(~visible, torch.finfo(torch.float32).min)
        positions = (ends + ancestors.sum(dim=1))[None]
        states = self.lm.read(tokens, cache=self.cache, attention_mask=mask, position_ids=positions)
        self.cache.crop(-tokens.size(1))
        return states[0]

    def _log_probs(self, states: Tensor, rounds: Tensor) -> Tensor:
        fused = self.bots.answerer.sight.fuse(states.expand(len(self.contexts), -1, -1), self.contexts[:, rounds])
        log_probs = self.lm.logits(fused.flatten(0, 1), ANSWERER).log_softmax(dim=-1).unflatten(0, fused.shape[:2])
        # One rare token must not get the probability of them all.
        log_probs[..., UNKNOWN] -= math.log(self.bots.vocabulary.num_unknown)
        return log_probs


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
        shown = (corpus.regions(images).to(bots.device) for images in (places, others[list(places)].tolist()))
        queries = torch.stack([bots.look(tokens, layout, states, regions)[2] for regions in shown], dim=2)

        def of_round(query: Tensor, options: list[str]) -> np.ndarray:
            choices = distinct.new_tensor([numbers[text] for text in options]).expand(len(query), -1)
            return option_scores(query, vectors, distinct, choices).cpu().numpy()

        pairs = zip(queries, rows, strict=True)
        return [{at: of_round(query[at], row["options"][at]) for at in ranked_rounds(row)} for query, row in pairs]

    return map_batches(scores, range(len(corpus)), batch_size, bots)


def _other_images(count: int, seed: int) -> np.ndarray:
    order = np.random.default_rng(seed).permutation(count)
    return np.roll(order, 1)[order.argsort()]


def _score_dialog(bots: DialogBots, dialog: Dialog, regions: Tensor, row: dict[str, Any]) -> dict[int, np.ndarray]:
    """An option whose first token is less likely than the whole true answer cannot outrank it, so keeps that bound."""
    if not (options := {number: bots.vocabulary.encode(row["options"][number]) for number in ranked_rounds(row)}):
        return {}
    scorer, scores = OptionScorer(bots, dialog, regions), {}
    bars = scorer([listed[row["gt_index"][number]] for number, listed in options.items()], list(options))
    for (number, listed), bar in zip(options.items(), bars.T, strict=True):
        scores[number] = scorer.upper_bounds(listed, number)
        # NDCG needs the whole order.
        needed = ~(scores[number] < bar[:, None] - _MARGIN).all(axis=0) | any(row["relevance"][number])
        scores[number][:, needed] = scorer([listed[at] for at in np.flatnonzero(needed)], [number] * needed.sum())
    return scores


def measure_answers(dialogs: Dataset, scores: Scores, categories: list[str]) -> dict[str, Measure]:
    """The intervals resample whole dialogs. A metric that no round has is left out."""
    names = [re.escape(name.lower()) for name in categories] + ["people"] * ("person" in categories)
    names_object = re.compile(rf"\b({'|'.join(names)})(e?s)?\b" if names else "(?!)", re.IGNORECASE)
    values: dict[str, np.ndarray] = {}

    def count(name: str, place: int, value: float) -> None:
        values.setdefault(name, np.zeros((len(scores), 2)))[place] += value, 1

    for place, (by_round, row) in enumerate(zip(scores, dialogs.select_columns(_COLUMNS), strict=False)):
        for number, views in by_round.items():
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
    bounds = {"mean_rank": (1.0, np.inf), "object_mrr_over_shuffled": (-1.0, 1.0)}
    counted = {name: sums[sums[:, 1] > 0] for name, sums in values.items()}
    return {name: Measure.ratio(sums[:, 0], sums[:, 1], bounds.get(name, RATE)) for name, sums in counted.items()}
