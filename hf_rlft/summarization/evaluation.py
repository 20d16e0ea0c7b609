"""Measuring summaries: obedience under requests spread over all bins, and ROUGE under the reference's own."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from datasets import Dataset, DatasetDict

from hf_rlft.data.segmentation import is_unspaced, sentences
from hf_rlft.data.storage import MANIFEST, read_json
from hf_rlft.rewards.rouge import rouge
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure, Results, ResultsWithTables, summarize
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows
from hf_rlft.summarization.configs import EvaluationConfig
from hf_rlft.summarization.data.controls import (
    ABSTRACTIVENESS,
    ENTITIES,
    LENGTH,
    LENGTH_BIN,
    SPACED_WORDS,
    TOKENS,
    Controls,
    Request,
)
from hf_rlft.summarization.data.reading import sample_pairs
from hf_rlft.summarization.data.text import count_words, fragment_density, is_finished, lead, repeated_trigram_share
from hf_rlft.summarization.modeling import Output, Summarizer
from hf_rlft.summarization.rewards.faults import breaks, missing_entities, padding, stutters
from hf_rlft.summarization.rewards.scorers import COSTS, Unsupported, make_scorer
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

logger = logging.getLogger(__name__)

Table = list[list[str]]
# What is also measured under lengths that take no notice of the document, if a model's own do.
_OF_ANY_LENGTH = ("control_accuracy", "repeated_trigrams", "filler", "unsupported")


class SummaryEvaluator:
    """Measures a `Summarizer` in memory on a split.

    `evaluator(model)` returns each metric by its name, and a metric's `value` is its mean. Each document is summarized
    greedily under two requests. Nothing is cut or kept from repeating, and a summary that reaches the token limit does
    not obey.

    - The first request is the next in a rotation through all bins, with one to three of the document's own entities. It
      gives `control_accuracy` and every other metric but ROUGE.
    - The second is the request that the document's reference obeys, and it gives ROUGE. That is `rouge-score`'s F1 with
      stemming on text whose letters are a to z. That library drops other letters, so reads `Müller` and `Möller` as the
      same, where we keep both whole. Only English endings are stemmed.

    Args:
        controls: The `controls` of the summarizer.
        pairs: A split from `load_data`.
        batch_size: The number of summaries that are written at once.
        num_beams: The number of beams. A model with a countdown takes only 1.
        judge: The NLI model that gives the metric `unsupported`, which is otherwise left out.
        judged_words: The judge reads only as many documents as take about this many words, the same ones every time.
    """

    def __init__(
        self,
        controls: Controls,
        pairs: Dataset,
        batch_size: int = 32,
        num_beams: int = 1,
        judge: Unsupported | None = None,
        judged_words: int | None = None,
    ) -> None:
        self.controls, self.batch_size, self.num_beams, self.judge = controls, batch_size, num_beams, judge
        self.documents, self.references = list(pairs["document"]), list(pairs["summary"])
        self.judged = _rows_within(judged_words, self.documents, self.references)
        self.requests = [controls.in_rotation(row, turn) for turn, row in enumerate(pairs)]
        self.reference_requests = [controls.of_reference(row) for row in pairs]
        asked = [request.columns() for request in self.requests]
        # What rewards and costs read, as in training.
        self.columns = {"id": list(pairs["id"]), "document": self.documents, "summary": self.references}
        self.columns |= {name: [row[name] for row in asked] for name in asked[0]}

    def __call__(self, model: Summarizer) -> dict[str, Measure]:
        """Return each metric by its name. `value` is its mean."""
        return self.measure(*self.summarize(model.eval()))

    def summarize(self, model: Summarizer, known: dict[str, Output] | None = None) -> tuple[list[Output], list[Output]]:
        """Return the greedy summaries under both requests. Nothing is cut, forced to stop or kept from repeating.

        Args:
            known: What this model has already written, by its prompt. New summaries are added to it.
        """
        prompts, _ = model.write_prompts(self.documents * 2, self.requests + self.reference_requests)
        known = {} if known is None else known
        distinct = sorted(set(prompts) - known.keys(), key=lambda prompt: (len(prompt), prompt))
        written = map_batches(
            lambda batch, _: model.decode(batch, num_beams=self.num_beams), distinct, self.batch_size, model.lm
        )
        known.update(zip(distinct, written, strict=True))
        outputs = [known[prompt] for prompt in prompts]
        return outputs[: len(self.documents)], outputs[len(self.documents) :]

    def measure_references(self) -> dict[str, Measure]:
        """Measure the references as a model's summaries, each under the request that it obeys."""
        outputs = [Output(reference, True) for reference in self.references]
        return self.measure(outputs, outputs, self.reference_requests)

    def measure(
        self, outputs: list[Output], like_references: list[Output], requests: list[Request] | None = None
    ) -> dict[str, Measure]:
        """Return the metrics of one summary for each document.

        Args:
            outputs: The summaries under the rotation's requests, or under `requests`.
            like_references: The summaries under the references' requests, which give ROUGE.
            requests: The requests of `outputs`, if they are not the rotation's.
        """
        texts, names, requests = [output.text for output in outputs], self.controls.names, requests or self.requests
        met = map(self.controls.obeyed, requests, self.documents, texts)
        obeyed = [
            {name: is_met and output.has_ended for name, is_met in row.items()}
            for row, output in zip(met, outputs, strict=True)
        ]
        rates: dict[str, list[Any]] = {"control_accuracy": [all(row.values()) if row else None for row in obeyed]}
        if len(names) > 1:
            rates |= {f"{name}_accuracy": [row.get(name) for row in obeyed] for name in names}
        if ENTITIES in names:
            missing = map(missing_entities, texts, (list(request.entities) for request in requests))
            rates["entity_coverage"] = [None if share is None else 1 - share for share in missing]
        rates["repeated_trigrams"] = [bool(repeated_trigram_share(text)) for text in texts]
        rates["finished"] = [output.has_ended and is_finished(output.text) for output in outputs]
        open_words = set(self.controls.open_words)
        rates["fragments"] = [bool(breaks(open_words, text, self.controls.needs_full_stop)) for text in texts]
        rates["repeated_words"] = [bool(stutters(open_words, text)) for text in texts]
        rates["filler"] = [bool(padding(open_words, *pair)) for pair in zip(self.documents, texts, strict=True)]
        if self.judge is not None:
            documents, summaries = ([column[row] for row in self.judged] for column in (self.documents, texts))
            rates["unsupported"] = self.judge(documents, summaries, document=documents)
        for name, kind in (("rouge_1", "rouge1"), ("rouge_2", "rouge2"), ("rouge_l", "rougeL")):
            pairs = zip(like_references, self.references, strict=True)
            rates[name] = [rouge(output.text, reference, kind) for output, reference in pairs]
        amounts = {"words": [count_words(text) for text in texts]}
        lengths = amounts[self.controls.unit_name] = [self.controls.length_of(text) for text in texts]
        if LENGTH in names:
            amounts["length_error"] = list(abs(np.subtract(lengths, [request.length or 0 for request in requests])))
        return _means(rates, RATE) | _means(amounts, (0.0, math.inf))

    def measure_costs(self, outputs: list[Output], costs: dict[str, Any]) -> dict[str, Measure]:
        """Return the mean of each of these costs as the metric `cost_NAME`."""
        texts = [output.text for output in outputs]
        values = {f"cost_{name}": cost(self.documents, texts, **self.columns) for name, cost in costs.items()}
        return _means(values, (-math.inf, math.inf))

    def measure_user_scores(self, model: Summarizer, outputs: list[Output], scorers: Scorers) -> dict[str, Measure]:
        """Call a user's functions with the columns that they had in training."""
        if not scorers:
            return {}
        texts = [output.text for output in outputs]
        ids = zip(model.completion_ids(texts), outputs, strict=True)
        columns = {
            "prompts": model.write_prompts(self.documents, self.requests)[0],
            "reference_prompt": model.write_prompts(self.documents, self.reference_requests)[0],
            "completions": texts,
            "completion_ids": [tokens if output.has_ended else tokens[:-1] for tokens, output in ids],
        }
        return mean_scores(score_rows(scorers, columns | self.columns), range(len(texts)))

    def confusions(self, row: str, outputs: list[Output]) -> dict[str, Table]:
        """Count, for each bin that was requested, the outputs in each bin. Those that did not end stand apart."""
        controls, tables = self.controls, {}
        if LENGTH_BIN in controls.names:
            got = [controls.length_bin(controls.length_of(output.text)) for output in outputs]
            asked, title = self.columns[LENGTH_BIN], f"{row}: {controls.unit_name} requested and got"
            tables[title] = _confusion(controls.length_labels(), asked, got, outputs)
        if ABSTRACTIVENESS in controls.names:
            densities = map(fragment_density, self.documents, (output.text for output in outputs))
            labels = [f"bin {level}" for level in range(len(controls.density_edges) + 1)]
            got, asked = list(map(controls.abstractiveness, densities)), self.columns[ABSTRACTIVENESS]
            tables[f"{row}: abstractiveness requested and got"] = _confusion(labels, asked, got, outputs)
        return tables


def evaluate_models(
    models: dict[str, Path], data: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> ResultsWithTables:
    """Return a run's results: each stage's model, the references, and the documents' first three sentences or turns.

    `hf-rlft run` and `hf-rlft evaluate` call this. `models` maps each stage's name to its model's folder.
    """
    device, last = PartialState().device, [*models.values()][-1]
    manifest, pairs = read_json(last / MANIFEST), sample_pairs(data[split], config.max_examples)
    controls, limits = Controls.from_stored(manifest["controls"]), manifest["settings"]["costs"]
    if controls.length_unit == TOKENS:
        controls = replace(controls, tokenizer=TextTokenizer(load_tokenizer(last)))
    if controls.length_unit == SPACED_WORDS and 2 * sum(map(is_unspaced, pairs["summary"])) > len(pairs):
        logger.warning(
            "This model counts words by the spaces between them, and these summaries are in a script without spaces, "
            "so its lengths mean little. Train a model on this data."
        )
    config.check_judge(limits["unsupported"].get("model", Unsupported.DEFAULT) if "unsupported" in limits else None)
    judge = Unsupported(config.unsupported_model, device=str(device)) if config.unsupported_model else None
    how = pairs, config.batch_size, config.num_beams, judge, config.unsupported_words
    evaluator, costs = SummaryEvaluator(controls, *how), {}
    for name in filter(COSTS.__contains__, limits):
        options = {key: value for key, value in limits[name].items() if key not in ("limit", "at_least", "in_training")}
        costs[name] = make_scorer(name, controls, **options, device=str(device))
    any_length = SummaryEvaluator(controls.for_any_length(), *how) if controls.supported_lengths else None
    user_scorers = config.user_scorers(models)

    leads = [Output(lead(document), True) for document in evaluator.documents]
    baselines, start = {"reference": evaluator.measure_references(), "lead": evaluator.measure(leads, leads)}, None
    results = {name: summarize(measures) for name, measures in baselines.items()}
    tables: dict[str, Table] = {}
    for name, folder in models.items():
        model = Summarizer.from_pretrained(folder).to(device)
        if start is None:
            model.report_cuts(model.write_prompts(evaluator.documents, evaluator.requests)[1], len(evaluator.documents))
        written: dict[str, Output] = {}
        outputs, like_references = evaluator.summarize(model, written)
        measures = evaluator.measure(outputs, like_references) | evaluator.measure_costs(outputs, costs)
        measures |= evaluator.measure_user_scores(model, outputs, user_scorers)
        if any_length is not None:
            others = any_length.measure(*any_length.summarize(model, written))
            measures |= {f"{metric}_any_length": others[metric] for metric in _OF_ANY_LENGTH if metric in others}
        results[name], start = summarize(measures, start), measures
        tables |= evaluator.confusions(name, outputs)
    if limits:
        tables["Each cost beside its limit"] = _cost_table(limits, {name: results[name] for name in models})
    return ResultsWithTables(results, tables)


def _rows_within(words: int | None, documents: list[str], references: list[str]) -> list[int]:
    """Pick rows at random until an NLI model would have read so many words: a document again for each sentence."""
    rows, read = [], 0
    for row in np.random.default_rng(0).permutation(len(documents)).tolist():
        if words is not None and read >= words:
            break
        rows.append(row)
        read += count_words(documents[row]) * len(sentences(references[row]))
    return rows


def _cost_table(limits: dict[str, dict[str, Any]], results: Results) -> Table:
    table = [["cost", "limit", *results, "last training samples"]]
    for name, cost in limits.items():
        metric = f"cost_{name.removeprefix('own ')}"
        means = [*(row.get(metric, {}).get("value") for row in results.values()), cost.get("in_training")]
        bound = f"{cost['limit']:g}" if "limit" in cost else f"at least {cost['at_least']:g}"
        table.append([name, bound, *("" if mean is None else f"{mean:.4f}" for mean in means)])
    return table


def _means(values: dict[str, list[Any]], bounds: tuple[float, float]) -> dict[str, Measure]:
    """`None` marks a document that a metric does not apply to, which depends only on the request."""
    known = {name: [value for value in column if value is not None] for name, column in values.items()}
    return {name: Measure.mean(np.array(column, dtype=float), bounds) for name, column in known.items() if column}


def _confusion(labels: list[str], asked: list[Any], got: list[int], outputs: list[Output]) -> Table:
    counts = np.zeros((len(labels), len(labels) + 1), dtype=int)
    np.add.at(counts, (asked, [n if output.has_ended else -1 for n, output in zip(got, outputs, strict=True)]), 1)
    lines = ([label, *map(str, line)] for label, line in zip(labels, counts, strict=True))
    return [["requested", *labels, "not ended"], *lines]
