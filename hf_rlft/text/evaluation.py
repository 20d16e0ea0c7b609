"""Measuring the base model and each stage's on the same held-out prompts, under the same grammar and length limit."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset, DatasetDict
from transformers import StopStringCriteria
from trl.chat_template_utils import parse_response
from trl.data_utils import common_prefix_length

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.errors import InputError, suggest
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings, Stops
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure, ResultsWithTables, summarize
from hf_rlft.runs.scorers import build_scorer, short_name
from hf_rlft.runs.system import Samples
from hf_rlft.runs.user_code import is_trusted
from hf_rlft.runs.user_scores import Scorers, mean_scores, score_rows
from hf_rlft.text.configs import EvaluationConfig, TextScorerKeys
from hf_rlft.text.data.formats import Row, Text, sample_rows, text_of, with_prompt
from hf_rlft.text.modeling import DEFAULT_LENGTH, Source, Trained, end_tokens, positions, prompt_ids
from hf_rlft.tokens.grammar import Grammar

logger = logging.getLogger(__name__)

BASE = "base"
_REPORT_SAMPLES = 8
# Of a text whose loss is taken, as SFT's `max_length` is by default.
_MOST_TOKENS = 1024


class Completion(NamedTuple):
    ids: list[int]
    has_ended: bool


class TextEvaluator:
    """Measures models in memory: it completes some rows' prompts, and scores the completions.

    `evaluator(model)` returns each metric by its name, and a metric's `value` is its mean. Beside your scores, the
    metrics are `completion_tokens` and `truncated`.

    Args:
        rows: A split from `load_data`.
        tokenizer: The tokenizer of every model that is measured.
        scorers: Maps a metric's name to a function, which is called as TRL calls a reward.
        grammar: Every completion follows it.
        trained: How the model was prompted in training, which is a text trainer's attribute `trained`.
        max_completion_length: The most tokens in a completion. The default is the limit in `trained`, or else 256.
        temperature: The temperature of sampling. At 0, the likeliest token is taken.
        batch_size: The number of prompts that are completed at once.
        seed: The seed of sampling.
    """

    def __init__(
        self,
        rows: Dataset,
        tokenizer: Any,
        scorers: Scorers | None = None,
        grammar: Grammar | None = None,
        trained: Trained | None = None,
        max_completion_length: int | None = None,
        temperature: float = 0.0,
        batch_size: int = 32,
        seed: int = 0,
    ) -> None:
        self.rows: list[Row] = list(map(with_prompt, rows))
        self.tokenizer, self.scorers, self.grammar = tokenizer, scorers or {}, grammar
        self.trained = trained or Trained()
        self.limit = max_completion_length or self.trained.max_completion_length or DEFAULT_LENGTH
        self.temperature, self.batch_size, self.seed = temperature, batch_size, seed
        self.prompts: list[Text] = [row["prompt"] for row in self.rows if "prompt" in row]
        self.prompt_ids = prompt_ids(tokenizer, self.prompts, self.trained.chat_template_kwargs) if self.prompts else []

    def __call__(self, model: Any) -> dict[str, Measure]:
        """Return each metric by its name. `value` is its mean."""
        return self.measure(self.complete(model))

    @torch.no_grad()
    def complete(self, model: Any, alone: bool = False) -> list[Completion]:
        """Return the model's completion of each prompt.

        Every process must call this, and takes a share of the prompts, unless one process calls it with `alone`.
        """
        rollouts, strings = Rollouts(model.eval(), self.grammar), self.trained.stop_strings
        stops = Stops(
            end_tokens(model, self.tokenizer), StopStringCriteria(self.tokenizer, strings) if strings else None
        )
        settings = SamplingSettings(
            self._limit_for(model),
            stops.token_ids,
            self.tokenizer.pad_token_id,
            do_sample=self.temperature > 0,
            temperature=self.temperature or 1.0,
            stop_strings=stops.strings,
        )

        def sample(places: Sequence[int], start: int) -> list[Completion]:
            prompts, rows = [self.prompt_ids[place] for place in places], [self.rows[place] for place in places]
            written = rollouts.sample(prompts, settings, self.seed + start, examples=rows)
            return [Completion(ids, stops.has_ended(prompt, ids)) for prompt, ids in zip(prompts, written, strict=True)]

        order = sorted(range(len(self.prompts)), key=lambda place: len(self.prompt_ids[place]))
        written = sample(order, 0) if alone else map_batches(sample, order, self.batch_size, model)
        completions = dict(zip(order, written, strict=True))
        return [completions[place] for place in range(len(order))]

    def _limit_for(self, model: Any) -> int:
        room = positions(model.config) or math.inf
        longest = max(map(len, self.prompt_ids), default=0)
        if longest >= room:
            raise InputError(f"A held-out prompt has {longest} tokens, but the model has {room} positions. Shorten it.")
        return int(min(self.limit, room - (1 if model.config.is_encoder_decoder else longest)))

    def given(self, column: str) -> list[Completion]:
        """Return a column of texts as if a model had written them."""
        if not all(isinstance(row.get(column), str) for row in self.rows):
            raise InputError(
                f"`baselines` needs a column of texts, but names '{column}'. {suggest(column, self.rows[0])}"
            )
        encoded = self.tokenizer([row[column] for row in self.rows], add_special_tokens=False)["input_ids"]
        return [Completion([*ids, self.tokenizer.eos_token_id], True) for ids in encoded]

    def scores(self, completions: list[Completion]) -> dict[str, np.ndarray]:
        """Return each scorer's value for each completion. A scorer gets the same columns as in training."""
        if not completions:
            return {}
        names = [name for name in self.rows[0] if name not in ("prompt", "completion")]
        columns: dict[str, Any] = {name: [row.get(name) for row in self.rows] for name in names}
        ids = [completion.ids for completion in completions]
        columns |= {"prompts": self.prompts, "completions": list(map(self._decoded, self.prompt_ids, ids))}
        return score_rows(self.scorers, columns | {"completion_ids": ids})

    def _decoded(self, prompt: list[int], ids: list[int]) -> Text:
        is_plain = isinstance(self.prompts[0], str)
        if not is_plain and any(getattr(self.tokenizer, f"response_{kind}", None) for kind in ("template", "schema")):
            return [parse_response(self.tokenizer, ids, prefix=prompt)]
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return text if is_plain else [{"role": "assistant", "content": text}]

    def measure(self, completions: list[Completion], weights: dict[str, float] | None = None) -> dict[str, Measure]:
        """Return the metrics of these completions. `reward` is the weighted sum of the metrics in `weights`."""
        if not completions:
            return {}
        scores = self.scores(completions)
        if weights and weights.keys() <= scores.keys():
            parts = np.stack([weight * scores[metric] for metric, weight in weights.items()])
            scores = {"reward": np.where(np.isnan(parts).all(axis=0), np.nan, np.nansum(parts, axis=0)), **scores}
        return mean_scores(scores, range(len(completions))) | {
            "completion_tokens": Measure.mean(np.array([len(completion.ids) for completion in completions])),
            "truncated": Measure.mean(np.array([not completion.has_ended for completion in completions]), RATE),
        }

    @torch.no_grad()
    def loss(self, model: Any) -> dict[str, Measure]:
        """Return the cross-entropy for each token of the rows' own completions or texts, with no grammar."""
        most = min(_MOST_TOKENS, positions(model.config) or _MOST_TOKENS)
        pairs = [(prompt, ids[: most - len(prompt)]) for prompt, ids in self._references(model) if len(prompt) < most]
        if not (pairs := [pair for pair in pairs if pair[1]]):
            return {}
        rollouts = Rollouts(model.eval(), None)

        def score(batch: Sequence[Any], start: int) -> list[float]:
            rows = RolloutBatch.from_lists([pair[0] for pair in batch], [pair[1] for pair in batch], model.device)
            log_probs = rollouts.score(model, model, rows, ScoringSettings()).log_probs
            return (-log_probs * rows.completion_mask).sum(dim=1).tolist()

        sums = np.array(map_batches(score, pairs, self.batch_size, model))
        return {"loss": Measure.ratio(sums, np.array([len(ids) for _, ids in pairs]))}

    def _references(self, model: Any) -> Iterator[tuple[list[int], list[int]]]:
        """Yield each row's tokens as SFT reads them, cut where the part that is learned begins."""
        tokenizer = self.tokenizer
        for place, row in enumerate(self.rows):
            if "prompt" not in row:
                ids = tokenizer(row["text"] + tokenizer.eos_token, verbose=False)["input_ids"]
                yield ids[:1], ids[1:]
            elif row.get("completion") and model.config.is_encoder_decoder:
                yield self.prompt_ids[place], tokenizer(text_target=text_of(row["completion"]))["input_ids"]
            elif row.get("completion"):
                whole = row["prompt"] + row["completion"]
                if isinstance(whole, str):
                    ids = tokenizer(whole + tokenizer.eos_token, verbose=False)["input_ids"]
                else:
                    ids = tokenizer.apply_chat_template(whole, return_dict=False, **self.trained.chat_template_kwargs)
                start = max(1, common_prefix_length(self.prompt_ids[place], ids))
                yield ids[:start], ids[start:]


def evaluate_models(
    models: dict[str, Path], data: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> ResultsWithTables:
    """Return a run's results: the base model, and each stage's model with its gain over the model it started from.

    `hf-rlft run` and `hf-rlft evaluate` call this. `models` maps each stage's name to its model's folder.
    """
    scorers, weights, bounds = _scorers(config, list(models))
    if config.max_examples is not None and len(data[split]) > config.max_examples:
        logger.warning(
            "%d of %d rows are measured. See `evaluation.max_examples`.", config.max_examples, len(data[split])
        )
    settings = (config.max_completion_length, config.temperature, config.batch_size, seed)
    evaluator = _evaluator(models, sample_rows(data[split], config.max_examples), scorers, *settings)
    measured = {column: evaluator.measure(evaluator.given(column), weights) for column in config.baselines}
    results = {name: summarize(measures) for name, measures in measured.items()}
    cuts = [["model", "cut", "completions"]]
    for name, start, model in _in_turn(models, evaluator.tokenizer):
        completions = evaluator.complete(model)
        measured[name] = evaluator.measure(completions, weights)
        if "sft" in models and evaluator.grammar is None:
            measured[name] |= evaluator.loss(model)
        results[name] = summarize(measured[name], measured.get(start))
        cuts.append([name, str(sum(not completion.has_ended for completion in completions)), str(len(completions))])

    tables = {f"Completions cut at the limit of {evaluator.limit} tokens": cuts} if evaluator.prompts else {}
    if limits := [
        [metric.removeprefix("cost_"), bound, *(f"{row[metric]['value']:.4g}" for row in results.values())]
        for metric, bound in bounds.items()
        if all(metric in row for row in results.values())
    ]:
        tables["Each cost beside its limit"] = [["cost", "limit", *results], *limits]
    return ResultsWithTables(results, tables)


def report_samples(models: dict[str, Path], rows: Dataset) -> Samples:
    """Show a few prompts, picked at random, beside the likeliest completion of the base model and of each stage's."""
    evaluator = _evaluator(models, sample_rows(rows, _REPORT_SAMPLES), {})
    if not evaluator.prompts:
        return []
    columns = {"prompt": list(map(_shown, evaluator.prompts))}
    if "solution" in evaluator.rows[0]:
        columns["solution"] = [str(row["solution"]) for row in evaluator.rows]
    for name, _, model in _in_turn(models, evaluator.tokenizer):
        columns[name] = [
            evaluator.tokenizer.decode(ids, skip_special_tokens=True) + ("" if has_ended else " [cut at the limit]")
            for ids, has_ended in evaluator.complete(model, alone=True)
        ]
    places = range(len(evaluator.rows))
    return [(f"Prompt {place + 1}", {name: column[place] for name, column in columns.items()}) for place in places]


def _shown(prompt: Text) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn.get('content')}" for turn in prompt)


def _evaluator(models: dict[str, Path], rows: Dataset, scorers: Scorers, *settings: Any) -> TextEvaluator:
    source = Source.saved_in(last := list(models.values())[-1])
    return TextEvaluator(rows, source.tokenizer(), scorers, source.grammar(), Trained.read(last), *settings)


def _in_turn(models: dict[str, Path], tokenizer: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield each row's name, that of the row that it started from, and its model."""
    device, bases = PartialState().device, {name: Trained.read(folder).base for name, folder in models.items()}
    rows_by_folder = {str(folder.resolve()): name for name, folder in models.items()}
    try:
        if (base := next(iter(bases.values()))) is None:
            raise InputError("The model does not say what it started from.")
        model = Source(**base).load(tokenizer)
        if model.get_input_embeddings().weight.size(0) < len(tokenizer):
            raise InputError("Training added tokens, which the base model cannot read.")
    except InputError as error:
        logger.warning("There is no row `%s`. %s", BASE, error)
    else:
        yield BASE, "", model.to(device)
        del model
    for name, folder in models.items():
        start = (bases[name] or {}).get("name", "")
        yield name, rows_by_folder.get(start, BASE), Source.saved_in(folder).load().to(device)


def _scorers(config: EvaluationConfig, stages: list[str]) -> tuple[Scorers, dict[str, float], dict[str, str]]:
    """Return the functions by their metrics, the weights of those that make `reward`, and each cost's limit."""
    named, weights, bounds = {}, {}, {}
    for settings in (config.stages.get(stage, {}) for stage in stages):
        keys = TextScorerKeys(
            **{key: settings[key] for key in ("reward_funcs", "reward_options", "costs") if key in settings}
        )
        kinds = ["reward"] * len(keys.reward_funcs) + ["cost"] * len(keys.costs)
        for kind, (name, options) in zip(kinds, keys.scorer_options(), strict=True):
            if (
                ":" not in name
                or config.trusts_stages
                or is_trusted(name)
                or name in config.reward_funcs + config.costs
            ):
                named[f"{kind}_{short_name(name)}"] = (name, options, keys.makers())
            else:
                flag = "reward_funcs" if kind == "reward" else "costs"
                logger.warning("'%s' is not imported on a saved recipe's word. To measure it, add --%s.", name, flag)
        if metrics := [f"reward_{short_name(name)}" for name in keys.reward_funcs]:
            weights = dict(zip(metrics, settings.get("reward_weights") or [1.0] * len(metrics), strict=True))
        for name in keys.costs:
            [(kind, value)] = keys.cost_bound(name).items()
            bounds[f"cost_{short_name(name)}"] = f"{'at most' if kind == 'limit' else 'at least'} {value:g}"
    keys = config.named_scorers()
    for name, options in keys.scorer_options():
        for kind in ["reward"] * (name in config.reward_funcs) + ["cost"] * (name in config.costs):
            if (metric := f"{kind}_{short_name(name)}") in named and named[metric][0] != name:
                metric = f"{kind}_{name}"
            named.setdefault(metric, (name, options, keys.makers()))
    scorers = {}
    for metric, parts in named.items():
        try:
            scorers[metric] = build_scorer(*parts, PartialState().device)
        except InputError as error:
            # A shared model's recipe may name a classifier that only its author has.
            logger.warning("%s is left out of the results. %s", metric, error)
    return scorers, weights, bounds
