"""The trainers of both stages: likelihood, and the constrained policy gradient (Chan et al., arXiv 2108.03405).

Each takes a `Summarizer`, and splits from `load_data`. Its `model` is then the summarizer's language model.
"""

import copy
import inspect
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from datasets import Dataset, Features, List, Value
from peft import PeftModel
from torch import Tensor, nn
from transformers import Seq2SeqTrainer

from hf_rlft.compat.trl_batches import EXTRA_PREFIX, Batch, batch_of
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.data.storage import write_json
from hf_rlft.data.streaming import stream_to_dataset
from hf_rlft.errors import InputError
from hf_rlft.objectives.advantages import constrained_advantages, self_critical_advantages
from hf_rlft.rewards.cost import Cost
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.runs.results import Measure
from hf_rlft.summarization.configs import ConstrainedSummarizationConfig, SummarizationSFTConfig
from hf_rlft.summarization.data.controls import ENTITIES
from hf_rlft.summarization.data.reading import sample_pairs
from hf_rlft.summarization.data.text import focus_on, fragment_density
from hf_rlft.summarization.evaluation import SummaryEvaluator
from hf_rlft.summarization.modeling import COUNTDOWN, Summarizer
from hf_rlft.summarization.rewards.blame import content_finder, fault_finders, tokens_at_fault
from hf_rlft.summarization.rewards.scorers import costs_of_references, makers
from hf_rlft.trainers.base import BaseTrainer, ExtraPart, as_list
from hf_rlft.trainers.checks import set_up_fast_path
from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.sharding import whole_copies

logger = logging.getLogger(__name__)

_CHAT_MARKUP = "chat_markup.json"
_REFERENCE_KEYS = [f"{EXTRA_PREFIX}reference_{name}" for name in RolloutBatch._fields]
_REFERENCE_TOKENS = f"{EXTRA_PREFIX}reference_tokens"
# TRL's own evaluation gives the held-out rewards and costs of samples, for which a few prompts are enough.
_HELD_OUT_PROMPTS = 32
_SFT_COLUMNS = Features(dict.fromkeys(["prompt_ids", "completion_ids"], List(Value("int32"))))
_RL_COLUMNS = Features(
    dict.fromkeys(["prompt", "reference_prompt", "id", "document", "summary", "style"], Value("string"))
    | dict.fromkeys(["length_bin", "length", "abstractiveness"], Value("int32"))
    | {"entities": List(Value("string"))}
)


class SummarizerTrainer(BaseTrainer):
    """What both trainers share."""

    def set_up(self, model: Summarizer, args: Any) -> Any:
        """Return the trainer's config, having frozen what it says."""
        if not isinstance(model, Summarizer):
            raise InputError(f"`model` must be a `Summarizer`, but is a {type(model).__name__}.")
        self.summarizer, args = model, self.checked_args(args)
        model.freeze(args.freeze_embeddings, args.frozen_layers, args.freeze_encoder)
        return args

    def negative_log_likelihood(self, model: nn.Module, rows: RolloutBatch) -> Tensor:
        with self.accelerator.autocast():
            scores = self.rollouts.score(model, self.accelerator.unwrap_model(model), rows, ScoringSettings())
        return -(scores.log_probs * self._token_weights(rows)).sum()

    def _token_weights(self, rows: RolloutBatch) -> Tensor | float:
        """Greedy decoding prefers a stock phrase to any one of the facts that could follow. Weights offset that."""
        if (weight := self.args.content_weight) == 1:
            return 1.0
        tokenizer = self.summarizer.tokenizer
        read = [{"document": text} for text in tokenizer.batch_decode(rows.prompts(), skip_special_tokens=True)]
        finder = content_finder(self.summarizer.controls)
        is_content = tokens_at_fault(tokenizer, rows.completion_ids, rows.completion_mask, read, [finder])[..., 0]
        return 1 + (weight - 1) * is_content

    def measure(self) -> dict[str, Measure]:
        return SummaryEvaluator(self.summarizer.controls, self._validated)(self.summarizer)

    def extra_parts(self) -> dict[str, ExtraPart]:
        countdown = self.summarizer.countdown
        return {} if countdown is None else {COUNTDOWN: ExtraPart(countdown, self.args.countdown_learning_rate)}

    def save_final_model(self, folder: Path) -> None:
        weights = whole_copies(self, self.summarizer.stored_weights())
        self.summarizer.save_pretrained(folder, self.args.should_save, weights)


class SummarizationSFTTrainer(SummarizerTrainer):
    """Teaches a `Summarizer` each reference, under the request that the reference obeys.

    Other keywords, such as `callbacks` and `optimizers`, go to transformers' `Trainer`. The trainer's own `model` is
    the summarizer's `lm`.

    Args:
        model: The summarizer, which is trained in place.
        args: The settings of training.
        data_collator: Turns rows of `prompt_ids` and `completion_ids` into the fields of a `RolloutBatch`.
        train_dataset: A split from `load_data`.
        eval_dataset: A split from `load_data`, or several by name.
    """

    config_class = SummarizationSFTConfig

    def __init__(
        self,
        model: Summarizer,
        args: SummarizationSFTConfig | None = None,
        data_collator: Callable[[list[Batch]], Batch] | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        **kwargs: Any,
    ) -> None:
        args = self.set_up(model, args)
        args.settle_best_metric(model.controls)
        examples = train_dataset and sft_examples(model, train_dataset, args.omit_share, args.seed)
        kwargs["processing_class"] = model.tokenizer
        super().__init__(model.lm, args, data_collator or _collate, examples, eval_dataset, **kwargs)
        self.model_accepts_loss_kwargs, self.rollouts, model.is_as_saved = True, model.rollouts, False
        set_up_fast_path(self, self.rollouts)
        if args.generation_config is not None:
            self.model.generation_config = Seq2SeqTrainer.load_generation_config(args.generation_config)

    def save_extra_state(self, checkpoint: Path) -> None:
        super().save_extra_state(checkpoint)
        if self.args.should_save and (markup := self.summarizer.settings.chat_markup):
            write_json(checkpoint / _CHAT_MARKUP, {"chat_markup": markup})

    @staticmethod
    def had_chat_template(checkpoint: Path) -> bool:
        """Whether the training that saved this checkpoint put its prompts into a chat template."""
        return (checkpoint / _CHAT_MARKUP).exists()

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Batch], Tensor]:
        batches, _ = super().get_batch_samples(*args, **kwargs)
        return batches, self._count_tokens(batches)

    def _count_tokens(self, batches: list[Batch]) -> Tensor:
        count = sum(batch["completion_mask"].sum() for batch in batches)
        return self.accelerator.reduce(torch.as_tensor(count, device=self.args.device), "sum")

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        rows, total = batch_of(inputs), num_items_in_batch
        count = rows.completion_mask.sum() if total is None else total / self.accelerator.num_processes
        loss = self.negative_log_likelihood(model, rows) / count
        return (loss, {}) if return_outputs else loss

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Tensor, None, None]:
        inputs = send_to_device(inputs, self.args.device)
        return self.compute_loss(model, inputs, num_items_in_batch=self._count_tokens([inputs])), None, None

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> Any:
        self._validated = sample_pairs(self.eval_split(eval_dataset), self.args.validation_examples)
        return super().get_eval_dataloader(sft_examples(self.summarizer, self._validated, 0, self.args.seed, False))


class ConstrainedSummarizationTrainer(SummarizerTrainer, GRPOTrainer):
    """A `GRPOTrainer` that teaches a `Summarizer` to obey requests, by holding costs to their limits.

    The method is the constrained MDP of Chan, Wang and King (arXiv 2108.03405). Your own reward or cost gets each
    summary with no white space around it, the columns `document`, `summary` and `id`, and the fields of `Request`.
    Other keywords, such as `callbacks` and `optimizers`, go to `GRPOTrainer`.

    With `token_blame`, these tokens take the blame for a cost:

    - For `repeated_trigrams`, `repeated_words`, `stray_words` and `fragments`, it is the word that repeats or strays,
      or the place where a sentence breaks off.
    - For `filler`, it is each word of the sentence. Under a length bin, it is also the sentence's first word if the
      summary was already long enough, and otherwise the full stop before it.
    - For `length_bin`, if `filler` is a cost too, it is the last full stop and the end token of a short summary, and
      the first word of the sentence that made a summary too long, or the word at which its only sentence overruns. A
      small model ends a sentence a few words short, and then only a stub such as "Ada will come." fits. Blaming the
      full stop teaches it to go on with the sentence.
    - For `abstractiveness`, each word that goes on with a copied run gets a quarter: as blame where the summary copies
      too much, and as credit where it copies too little, unless it completes a repeat.

    We differ from the paper in these ways:

    - Requests are drawn at random, since a model can ignore them if it meets only its references' own. `requests:
      reference` is the paper's way.
    - The baseline is the group's mean, and each cost is z-scored in its group, since a request unlike the reference
      lowers every sample's reward. `advantage_baseline: greedy` is the paper's r − Σ λc − r(greedy).
    - Multipliers are damped, since the paper's Adam steps need tens of thousands of batches. A limit is tied to its
      cost by name, since the paper's README swaps two limits.
    - The hinge applies to each cost, since a sum over costs would let one hide another.
    - Punctuation is part of the word that it touches, and bins come from the data. The paper's edges and its divisor of
      10 fit only tokenised CNN/DailyMail.
    - A copied fragment can start at the document's first word, which the paper's code misses. Entities match whole
      words, where that code finds "Al" in "also".
    - Under entity control, a reference keeps the sentences that name an entity or go on from one with a pronoun, which
      needs no coreference model.

    Args:
        model: The summarizer, which is trained in place.
        args: The settings of training.
        train_dataset: A split from `load_data`.
        eval_dataset: A split from `load_data`, or several by name.
        reward_funcs: Rewards as in TRL, added to those that `args` names. With none in either place, the reward is
            `rouge_l`.
        costs: Costs that are added to those that `args` names.
    """

    config_class = ConstrainedSummarizationConfig

    def __init__(
        self,
        model: Summarizer,
        args: ConstrainedSummarizationConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        reward_funcs: Any = None,
        costs: Cost | Sequence[Cost] | None = None,
        **kwargs: Any,
    ) -> None:
        args = self.set_up(model, args)
        if train_dataset is None:
            raise InputError("The trainer needs a `train_dataset`. Pass the 'train' split of `load_data`.")
        has_adapter = isinstance(model.lm, PeftModel)
        args.check_fits(model.controls, has_adapter, len(train_dataset))
        args.max_completion_length = args.max_completion_length or model.settings.max_summary_length
        named = args.named_scorers(has_other_rewards=bool(reward_funcs))
        if args.max_reference_cost is not None:
            named.costs = _without_habits_of_references(named.costs, args.max_reference_cost, model, train_dataset)
        named_rewards, named_costs = named.build_scorers(makers(model.controls), args.device)
        self._limits = named.cost_limits() | {f"own {cost.name}": cost.bound for cost in as_list(costs)}
        starting_countdown = copy.deepcopy(model.countdown) if args.beta else None
        with _named_for_its_weights(model) if args.beta and not (has_adapter or model.is_as_saved) else nullcontext():
            super().__init__(
                model=model.lm,
                reward_funcs=named_rewards + as_list(reward_funcs),
                costs=named_costs + as_list(costs),
                args=args,
                train_dataset=rl_examples(model, train_dataset, args.requests == "random", args.omit_share, args.seed),
                eval_dataset=eval_dataset,
                processing_class=model.tokenizer,
                **kwargs,
            )
        model.is_as_saved = False
        if self.ref_model is not None and starting_countdown is not None:
            reference = self.accelerator.unwrap_model(self.ref_model)
            # Not as a submodule, which DeepSpeed and FSDP would miss among those that they have prepared.
            reference.__dict__["steering"] = starting_countdown.to(self.accelerator.device)

    def tokenize_prompts(self, prompts: list[str]) -> list[list[int]]:
        return self.summarizer.prompt_ids(prompts)

    def guard(self, name: str, scorer: Any) -> Any:
        """Give rewards and costs each summary as a user gets it, without the space that leads its first token."""
        if isinstance(guarded := super().guard(name, scorer), nn.Module):
            return guarded

        def score(completions: list[str], **columns: Any) -> Any:
            return guarded(completions=[text.strip() for text in completions], **columns)

        async def score_async(**columns: Any) -> Any:
            return await score(**columns)

        return score_async if inspect.iscoroutinefunction(guarded) else score

    def compute_advantages(self, advantages: Tensor, extra_scores: Tensor) -> Tensor:
        if self.args.likelihood_weight:
            self._add_references(self.rollout_batch)
        if self.args.advantage_baseline == "group":
            advantages = super().compute_advantages(advantages, extra_scores)
        else:
            advantages = self._against_greedy(extra_scores)
        return self._with_blame(advantages) if self.args.token_blame else advantages

    def _with_blame(self, advantages: Tensor) -> Tensor:
        """Return `(B, T)`. Spread over a whole summary, the blame for one word is lost in noise."""
        *_, ids, mask = batch_of(self.rollout_batch)
        controls, multipliers = self.summarizer.controls, self.multipliers.values.to(advantages)
        finders = fault_finders(controls, self.multipliers.names)
        faults = tokens_at_fault(self.text_tokenizer, ids, mask, self.rollout_inputs, finders, with_spaces=True)
        faults = faults.to(advantages)
        blame = constrained_advantages(torch.zeros_like(ids), self.args.token_blame * faults, multipliers)
        return (advantages[:, None] + blame) * mask

    def _against_greedy(self, extra_scores: Tensor) -> Tensor:
        prompts, rewards = [row["prompt"] for row in self.rollout_inputs], self.rollout_rewards
        distinct = list(dict.fromkeys(prompts))
        written = self.sample_completions(self.tokenize_prompts(distinct), greedy=True) or []
        greedy = dict(zip(distinct, written, strict=True))
        sampled, baselines = (
            (scores * self.reward_weights.to(scores)).nansum(dim=1).masked_fill(scores.isnan().all(dim=1), torch.nan)
            for scores in (rewards, self.rewards_of([greedy[prompt] for prompt in prompts]))
        )
        self.record_metrics(greedy_reward=float(baselines.nanmean()))
        multipliers = self.multipliers.values.to(rewards)
        return self.local_rows(self_critical_advantages(sampled, baselines, extra_scores, multipliers))

    def _add_references(self, batch: Batch) -> None:
        """Give the first row of each group its reference, under the request that the reference obeys."""
        inputs, limit = self.rollout_inputs, self.summarizer.settings.max_summary_length
        prompts = self.tokenize_prompts([row["reference_prompt"] for row in inputs])
        completions = [ids[:limit] for ids in self.summarizer.completion_ids([row["summary"] for row in inputs])]
        rows = RolloutBatch.from_lists(prompts, completions, self.accelerator.device)
        places = self.accelerator.process_index * len(inputs) + torch.arange(len(inputs))
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        rows.completion_mask[places % group_size > 0] = False
        batch.update(zip(_REFERENCE_KEYS, rows, strict=True))
        batch[_REFERENCE_TOKENS] = self.accelerator.reduce(rows.completion_mask.sum(), "sum").repeat(len(inputs))

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if not (weight := self.args.likelihood_weight):
            return loss
        rows = RolloutBatch(*(inputs[key] for key in _REFERENCE_KEYS))
        # At least one row, so that every process makes the pass.
        kept = rows.completion_mask.any(dim=1)
        kept[0] |= ~kept.any()
        total = self.negative_log_likelihood(model, RolloutBatch(*(part[kept] for part in rows)))
        return (1 - weight) * loss + weight * (total / self.tokens_in_a_step(inputs[_REFERENCE_TOKENS][0]))

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> Any:
        pairs, args = self.eval_split(eval_dataset), self.args
        self._validated, few = sample_pairs(pairs, args.validation_examples), sample_pairs(pairs, _HELD_OUT_PROMPTS)
        return super().get_eval_dataloader(rl_examples(self.summarizer, few, args.requests == "random", 0, args.seed))

    def save_final_model(self, folder: Path) -> None:
        self.summarizer.settings.costs = {
            name: {**settings, "in_training": None if math.isnan(mean) else mean}
            for (name, settings), mean in zip(self._limits.items(), self.multipliers.recent_means(), strict=True)
        }
        super().save_final_model(folder)


def sft_examples(model: Summarizer, pairs: Dataset, omit_share: float, seed: int, warn: bool = True) -> Dataset:
    """Return each reference, under the request that it obeys, as `prompt_ids` and `completion_ids`."""
    controls, limit = model.controls, model.settings.max_summary_length

    def examples() -> Iterator[Batch]:
        cut_documents = cut_summaries = 0
        for rows in _in_batches(model, pairs, seed):
            requests = [controls.omitting(row["reference_request"], omit_share, row["generator"]) for row in rows]
            prompts, cut = model.write_prompts([row["document"] for row in rows], requests)
            cut_documents += cut
            completions = model.completion_ids([row["summary"] for row in rows])
            for prompt, completion in zip(model.prompt_ids(prompts), completions, strict=True):
                cut_summaries += len(completion) > limit
                yield {"prompt_ids": prompt, "completion_ids": completion[:limit]}
        model.report_cuts(cut_documents if warn else 0, len(pairs))
        if warn and cut_summaries:
            logger.warning(
                "%d of %d references are over `max_summary_length`, so cut there.", cut_summaries, len(pairs)
            )

    return stream_to_dataset(examples(), _SFT_COLUMNS)


def rl_examples(model: Summarizer, pairs: Dataset, at_random: bool, omit_share: float, seed: int) -> Dataset:
    """Return each document's `prompt` and request, with its reference and the prompt that the reference obeys."""
    controls = model.controls

    def examples() -> Iterator[Batch]:
        for rows in _in_batches(model, pairs, seed):
            documents, requests = [row["document"] for row in rows], []
            for row in rows:
                request = controls.at_random(row, row["generator"]) if at_random else controls.of_reference(row)
                requests.append(controls.omitting(request, omit_share, row["generator"]))
            prompts, _ = model.write_prompts(documents, requests)
            of_references, _ = model.write_prompts(documents, [row["reference_request"] for row in rows])
            for row, request, prompt, of_reference in zip(rows, requests, prompts, of_references, strict=True):
                kept = {name: row[name] for name in ("id", "document", "summary")}
                yield {"prompt": prompt, "reference_prompt": of_reference, **kept, **request.columns()}

    return stream_to_dataset(examples(), _RL_COLUMNS)


def _in_batches(model: Summarizer, pairs: Dataset, seed: int, size: int = 1024) -> Iterator[list[Batch]]:
    """Yield rows, each with its `reference_request` and a random `generator`. `Dataset.map` would hash the model."""
    for start in range(0, len(pairs), size):
        batch = pairs[start : start + size]
        rows = [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        for place, row in enumerate(rows, start):
            if ENTITIES in model.controls.names:
                # A reference keeps only the sentences about its entities.
                kept = focus_on(row["entities"], row["summary"])
                row.update(summary=kept, density=fragment_density(row["document"], kept))
            row["reference_request"] = model.controls.of_reference(row, exact=True)
            row["generator"] = np.random.default_rng([seed, place])
        yield rows


def _collate(examples: list[Batch]) -> Batch:
    prompts, completions = ([example[key] for example in examples] for key in _SFT_COLUMNS)
    return RolloutBatch.from_lists(prompts, completions, torch.device("cpu"))._asdict()


@contextmanager
def _named_for_its_weights(model: Summarizer) -> Iterator[None]:
    """TRL loads the reference by the model's name, which would give the base model and not what SFT made of it."""
    config, name = model.lm.config, model.lm.config.name_or_path
    with TemporaryDirectory() as config.name_or_path:
        try:
            model.save_pretrained(config.name_or_path)
            yield
        finally:
            config.name_or_path = name


def _without_habits_of_references(
    costs: dict[str, Any], most: float, model: Summarizer, pairs: Dataset
) -> dict[str, Any]:
    """No good summary avoids such a cost, so a model escapes into nonsense, such as words too short to count."""
    habits = {name: mean for name, mean in costs_of_references(costs, model.controls, pairs).items() if mean > most}
    for name, mean in habits.items():
        logger.warning("The cost '%s' is left out, since the references themselves score %.2f on it.", name, mean)
    return {name: settings for name, settings in costs.items() if name not in habits}
