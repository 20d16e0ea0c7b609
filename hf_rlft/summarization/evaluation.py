"""Measuring summaries: obedience under requests spread over all bins, and ROUGE under the reference's own."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from datasets import Dataset, DatasetDict

from hf_rlft.data.storage import MANIFEST, read_json
from hf_rlft.rewards.rouge import rouge
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure, Results, ResultsWithTables, summarize
from hf_rlft.runs.scorers import Options, build_scorer
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows
from hf_rlft.summarization import rewards
from hf_rlft.summarization.configs import EvaluationConfig
from hf_rlft.summarization.controls import ABSTRACTIVENESS, ENTITIES, LENGTH, LENGTH_BIN, Controls
from hf_rlft.summarization.examples import request_columns, some
from hf_rlft.summarization.modeling.summarizer import Output, Summarizer
from hf_rlft.summarization.text import count_words, fragment_density, is_finished, lead, repeated_trigram_share

Table = list[list[str]]


class Judge:
    """Holds a split, with two requests for each document: the next in a rotation, and its reference's own."""

    def __init__(self, controls: Controls, pairs: Dataset, batch_size: int, num_beams: int = 1) -> None:
        self.controls, self.batch_size, self.num_beams = controls, batch_size, num_beams
        self.ids = list(pairs["id"])
        self.documents, self.references = list(pairs["document"]), list(pairs["summary"])
        self.requests = [controls.in_rotation(row, turn) for turn, row in enumerate(pairs)]
        self.own_requests = [controls.of_reference(row) for row in pairs]

    def summarize(self, model: Summarizer) -> tuple[list[Output], list[Output]]:
        """Return the greedy summaries under both requests. Nothing is cut, forced to stop or kept from repeating."""
        prompts, _ = model.write_prompts(self.documents * 2, self.requests + self.own_requests)
        distinct = sorted(set(prompts), key=lambda prompt: (len(prompt), prompt))
        written = map_batches(
            lambda batch, _: model.decode(batch, num_beams=self.num_beams), distinct, self.batch_size, model.lm
        )
        outputs = [*map(dict(zip(distinct, written, strict=True)).__getitem__, prompts)]
        return outputs[: len(self.documents)], outputs[len(self.documents) :]

    def measure(self, outputs: list[Output], own_outputs: list[Output]) -> dict[str, Measure]:
        texts, names = [output.text for output in outputs], self.controls.names
        obeyed = [
            {
                name: met and output.has_ended
                for name, met in self.controls.obeyed(request, document, output.text).items()
            }
            for request, document, output in zip(self.requests, self.documents, outputs, strict=True)
        ]
        rates: dict[str, list[Any]] = {"control_accuracy": [all(own.values()) if own else None for own in obeyed]}
        if len(names) > 1:
            rates |= {f"{name}_accuracy": [own.get(name) for own in obeyed] for name in names}
        if ENTITIES in names:
            missing = map(rewards.missing_entities, texts, (list(request.entities) for request in self.requests))
            rates["entity_coverage"] = [None if share is None else 1 - share for share in missing]
        rates["repeated_trigrams"] = [bool(repeated_trigram_share(text)) for text in texts]
        rates["finished"] = [output.has_ended and is_finished(output.text) for output in outputs]
        open_words = set(self.controls.open_words)
        rates["fragments"] = [rewards.fragments(open_words, text) for text in texts]
        for name, kind in (("rouge_1", "rouge1"), ("rouge_2", "rouge2"), ("rouge_l", "rougeL")):
            rates[name] = [
                rouge(own.text, other, kind) for own, other in zip(own_outputs, self.references, strict=True)
            ]
        amounts = {"words": [count_words(text) for text in texts]}
        if LENGTH in names:
            amounts["length_error"] = [
                abs(words - (own.length or 0)) for words, own in zip(amounts["words"], self.requests, strict=True)
            ]
        return _means(rates, RATE) | _means(amounts, (0.0, math.inf))

    def measure_costs(self, outputs: list[Output], costs: dict[str, Any]) -> dict[str, Measure]:
        columns = {"document": self.documents, "summary": self.references, **request_columns(self.requests)}
        texts = [output.text for output in outputs]
        values = {f"cost_{name}": cost(self.documents, texts, **columns) for name, cost in costs.items()}
        return _means(values, (-math.inf, math.inf))

    def measure_user_scores(self, model: Summarizer, outputs: list[Output], scorers: Scorers) -> dict[str, Measure]:
        """Call a user's functions with the columns that they had in training."""
        if not scorers:
            return {}
        texts = [output.text for output in outputs]
        ids = (
            own if output.has_ended else own[:-1]
            for own, output in zip(model.completion_ids(texts), outputs, strict=True)
        )
        columns = {
            "prompts": model.write_prompts(self.documents, self.requests)[0],
            "reference_prompt": model.write_prompts(self.documents, self.own_requests)[0],
            "completions": texts,
            "completion_ids": list(ids),
            "id": self.ids,
            "document": self.documents,
            "summary": self.references,
            **request_columns(self.requests),
        }
        return mean_scores(score_rows(scorers, columns), range(len(texts)))

    def confusions(self, row: str, outputs: list[Output]) -> dict[str, Table]:
        """Count, for each bin that was requested, the outputs in each bin. Those that did not end stand apart."""
        controls, tables = self.controls, {}
        if LENGTH_BIN in controls.names:
            got = [controls.length_bin(count_words(output.text)) for output in outputs]
            asked = [request.length_bin for request in self.requests]
            tables[f"{row}: words requested and got"] = _confusion(controls.length_labels(), asked, got, outputs)
        if ABSTRACTIVENESS in controls.names:
            densities = map(fragment_density, self.documents, (output.text for output in outputs))
            labels = [f"bin {level}" for level in range(len(controls.density_edges) + 1)]
            got, asked = list(map(controls.abstractiveness, densities)), [own.abstractiveness for own in self.requests]
            tables[f"{row}: abstractiveness requested and got"] = _confusion(labels, asked, got, outputs)
        return tables


def evaluate(
    models: dict[str, Path], data: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> ResultsWithTables:
    """Measure the models beside the documents' first three sentences or turns, which are not cut to any length."""
    device, manifest = PartialState().device, read_json([*models.values()][-1] / MANIFEST)
    controls, limits = Controls(**manifest["controls"]), manifest["settings"]["costs"]
    judge, makers = (
        Judge(controls, some(data[split], config.max_examples), config.batch_size, config.num_beams),
        rewards.makers(controls),
    )
    options = {
        name: Options(**{key: own[key] for key in own if key not in ("limit", "in_training")})
        for name, own in limits.items()
        if name in makers
    }
    costs = {name: build_scorer(name, own, makers, device) for name, own in options.items()}

    user_scorers = config.user_scorers(models)

    leads = [Output(lead(document), True) for document in judge.documents]
    results, start = {"lead": summarize(judge.measure(leads, leads))}, None
    tables: dict[str, Table] = {}
    for name, folder in models.items():
        model = Summarizer.from_pretrained(folder)
        model.lm.to(device)
        if start is None:
            model.report_cuts(model.write_prompts(judge.documents, judge.requests)[1], len(judge.documents))
        outputs, own_outputs = judge.summarize(model)
        measures = judge.measure(outputs, own_outputs) | judge.measure_costs(outputs, costs)
        measures |= judge.measure_user_scores(model, outputs, user_scorers)
        results[name], start = summarize(measures, start), measures
        tables |= judge.confusions(name, outputs)
    if limits:
        tables["Each cost beside its limit"] = _cost_table(limits, {name: results[name] for name in models})
    return ResultsWithTables(results, tables)


def _cost_table(limits: dict[str, dict[str, Any]], results: Results) -> Table:
    table = [["cost", "limit", *results, "last training samples"]]
    for name, own in limits.items():
        metric = f"cost_{name.removeprefix('own ')}"
        means = [*(row.get(metric, {}).get("value") for row in results.values()), own.get("in_training")]
        table.append([name, f"{own['limit']:g}", *("" if mean is None else f"{mean:.4f}" for mean in means)])
    return table


def _means(values: dict[str, list[Any]], bounds: tuple[float, float]) -> dict[str, Measure]:
    """`None` marks a document that a metric does not apply to, which depends only on the request."""
    known = {name: np.array([value for value in own if value is not None], dtype=float) for name, own in values.items()}
    return {name: Measure.mean(own, bounds) for name, own in known.items() if len(own)}


def _confusion(labels: list[str], asked: list[Any], got: list[int], outputs: list[Output]) -> Table:
    counts = np.zeros((len(labels), len(labels) + 1), dtype=int)
    np.add.at(counts, (asked, [own if output.has_ended else -1 for own, output in zip(got, outputs, strict=True)]), 1)
    return [
        ["requested", *labels, "not ended"],
        *([label, *map(str, line)] for label, line in zip(labels, counts, strict=True)),
    ]
