"""Pairs in the shapes that each stage trains on."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from datasets import Dataset, Features, List, Value

from hf_rlft.data.splits import stream_to_dataset
from hf_rlft.summarization.controls import ENTITIES, LENGTH_BIN, Controls, Request
from hf_rlft.summarization.data.entities import focus_on
from hf_rlft.summarization.modeling.summarizer import Summarizer
from hf_rlft.summarization.text import count_words, fragment_density

logger = logging.getLogger(__name__)

_BATCH_SIZE = 1024
_SUPERVISED_COLUMNS = Features(dict.fromkeys(["prompt_ids", "completion_ids"], List(Value("int32"))))
_RL_COLUMNS = Features(
    {
        **dict.fromkeys(["prompt", "reference_prompt", "id", "document", "summary", "style"], Value("string")),
        **dict.fromkeys(["length_bin", "length", "abstractiveness"], Value("int32")),
        "entities": List(Value("string")),
    }
)


def some(pairs: Dataset, count: int | None) -> Dataset:
    """Return at most `count` of the pairs, the same ones every time."""
    return pairs if count is None or count >= len(pairs) else pairs.shuffle(0, keep_in_memory=True).take(count)


def supervised_examples(model: Summarizer, pairs: Dataset, omit_share: float, seed: int) -> Dataset:
    """Return each reference, under the request that it obeys, as `prompt_ids` and `completion_ids`."""
    cuts = {"documents": 0, "summaries": 0}

    def tokenize(batch: dict[str, list[Any]], places: list[int]) -> dict[str, list[list[int]]]:
        rows = _targets(model.controls, batch)
        requests = [
            _omitting(
                model.controls.of_reference(row, exact=True),
                model.controls,
                omit_share,
                np.random.default_rng([seed, place]),
            )
            for row, place in zip(rows, places, strict=True)
        ]
        prompts, cut = model.write_prompts(batch["document"], requests)
        completions, limit = model.completion_ids([row["summary"] for row in rows]), model.settings.max_summary_length
        cuts["documents"] += cut
        cuts["summaries"] += sum(len(ids) > limit for ids in completions)
        return {
            "prompt_ids": model.text_tokenizer.ids(prompts),
            "completion_ids": [ids[:limit] for ids in completions],
        }

    examples = _map(pairs, tokenize, _SUPERVISED_COLUMNS)
    model.report_cuts(cuts["documents"], len(pairs))
    if cuts["summaries"]:
        logger.warning(
            "%d of %d references are longer than `max_summary_length`, so cut there.", cuts["summaries"], len(pairs)
        )
    return examples


def rl_examples(model: Summarizer, pairs: Dataset, at_random: bool, omit_share: float, seed: int) -> Dataset:
    """Return each document's `prompt` and request, with its reference and the prompt that this one obeys."""
    controls = model.controls

    def ask(batch: dict[str, list[Any]], places: list[int]) -> dict[str, list[Any]]:
        rows, requests = _targets(controls, batch), []
        for row, place in zip(rows, places, strict=True):
            generator = np.random.default_rng([seed, place])
            request = controls.at_random(row, generator) if at_random else controls.of_reference(row)
            requests.append(_omitting(request, controls, omit_share, generator))
        own_requests = [controls.of_reference(row, exact=True) for row in rows]
        return {
            "prompt": model.write_prompts(batch["document"], requests)[0],
            "reference_prompt": model.write_prompts(batch["document"], own_requests)[0],
            **{name: [row[name] for row in rows] for name in ("id", "document", "summary")},
            **request_columns(requests),
        }

    return _map(pairs, ask, _RL_COLUMNS)


def request_columns(requests: list[Request]) -> dict[str, list[Any]]:
    rows = [{**asdict(request), "entities": list(request.entities)} for request in requests]
    return {name: [row[name] for row in rows] for name in rows[0]}


def _targets(controls: Controls, batch: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """Return the rows. Under entity control, a reference keeps only the sentences about its entities."""
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
    for row in rows if ENTITIES in controls.names else []:
        summary = focus_on(row["entities"], row["summary"])
        row.update(summary=summary, length=count_words(summary), density=fragment_density(row["document"], summary))
    return rows


def _omitting(request: Request, controls: Controls, share: float, generator: np.random.Generator) -> Request:
    omitted = [name for name in controls.names if generator.random() < share]
    omitted += ["length"] * (LENGTH_BIN in omitted)
    return replace(request, **{name: getattr(Request(), name) for name in omitted})


def _map(pairs: Dataset, function: Callable[..., dict[str, list[Any]]], columns: Features) -> Dataset:
    """Map batches and their places. `Dataset.map` would hash the model, and write its cache beside the user's data."""

    def rows() -> Iterator[dict[str, Any]]:
        for start in range(0, len(pairs), _BATCH_SIZE):
            made = function(
                pairs[start : start + _BATCH_SIZE], list(range(start, min(start + _BATCH_SIZE, len(pairs))))
            )
            yield from (dict(zip(made, values, strict=True)) for values in zip(*made.values(), strict=True))

    return stream_to_dataset(rows(), columns)
