"""The trainers of both stages: likelihood, and the constrained policy gradient (Chan et al., arXiv 2108.03405)."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Seq2SeqTrainer

from hf_rlft.compat.trl import EXTRA_PREFIX, Batch, batch_of
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.objectives.advantages import constrained_advantages, self_critical_advantages
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.summarization.faults import tokens_at_fault
from hf_rlft.summarization.modeling.summarizer import COUNTDOWN, Summarizer
from hf_rlft.summarization.rewards import fault_finders
from hf_rlft.trainers.base import ExtraPart
from hf_rlft.trainers.checks import trainer_obstacle
from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.measuring import MeasuringTrainer

_REFERENCE_KEYS = [f"{EXTRA_PREFIX}reference_{name}" for name in RolloutBatch._fields]


class _SummarizerTrainer(MeasuringTrainer):
    def __init__(self, summarizer: Summarizer, **kwargs: Any) -> None:
        self.summarizer = summarizer
        super().__init__(model=summarizer.lm, processing_class=summarizer.tokenizer, **kwargs)

    def extra_parts(self) -> dict[str, ExtraPart]:
        countdown = self.summarizer.countdown
        return {} if countdown is None else {COUNTDOWN: ExtraPart(countdown, self.args.countdown_learning_rate)}


class LikelihoodTrainer(_SummarizerTrainer, Seq2SeqTrainer):
    """Scores the references just as the next stage scores samples, for an encoder-decoder or a causal LM alike."""

    def __init__(self, summarizer: Summarizer, **kwargs: Any) -> None:
        super().__init__(summarizer, data_collator=_collate, **kwargs)
        self.label_names, self.model_accepts_loss_kwargs = ["labels"], True
        self.rollouts = summarizer.rollouts
        self.rollouts.fall_back(trainer_obstacle(self))

    def _get_num_items_in_batch(self, batches: list[Batch], device: torch.device) -> Tensor:
        count = sum(batch["completion_mask"].sum() for batch in batches)
        return self.accelerator.reduce(torch.as_tensor(count, device=device), "sum")

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        rows = batch_of(inputs)
        with self.accelerator.autocast():
            scores = self.rollouts.score(model, self.accelerator.unwrap_model(model), rows, ScoringSettings())
        count = (
            rows.completion_mask.sum()
            if num_items_in_batch is None
            else num_items_in_batch / self.accelerator.num_processes
        )
        loss = -scores.log_probs.sum() / count
        return (loss, {}) if return_outputs else loss


class ConstrainedTrainer(_SummarizerTrainer, GRPOTrainer):
    """`GRPOTrainer`, with the paper's greedy baseline and its likelihood term as options."""

    def __init__(self, summarizer: Summarizer, **kwargs: Any) -> None:
        starting_countdown = copy.deepcopy(summarizer.countdown) if kwargs["args"].beta else None
        super().__init__(summarizer, **kwargs)
        if self.ref_model is not None and starting_countdown is not None:
            reference = self.accelerator.unwrap_model(self.ref_model)
            # Not as a submodule, which DeepSpeed and FSDP would miss among those that they have prepared.
            reference.__dict__["steering"] = starting_countdown.to(self.accelerator.device)

    def tokenize_prompts(self, prompts: list[str]) -> list[list[int]]:
        return self.summarizer.text_tokenizer.ids(prompts)

    def compute_advantages(self, advantages: Tensor, extra_scores: Tensor) -> Tensor:
        if self.args.likelihood_weight:
            self._add_references(self.rollout_batch)
        if self.args.baseline == "group":
            advantages = super().compute_advantages(advantages, extra_scores)
        else:
            advantages = self._against_greedy(extra_scores)
        return self._with_blame(advantages) if self.args.token_blame else advantages

    def _with_blame(self, advantages: Tensor) -> Tensor:
        """Return `(B, T)`. Spread over a whole summary, the blame for one word is lost in noise."""
        ids, mask = self.rollout_batch["completion_ids"], self.rollout_batch["completion_mask"]
        controls, multipliers = self.summarizer.controls, self.multipliers.values.to(advantages)
        finders = fault_finders(controls, self.multipliers.names)
        faults = tokens_at_fault(self.text_tokenizer, ids, mask, self.rollout_inputs, finders).to(advantages)
        blame = constrained_advantages(torch.zeros_like(ids), self.args.token_blame * faults, multipliers)
        return (advantages[:, None] + blame) * mask

    def _against_greedy(self, extra_scores: Tensor) -> Tensor:
        batch, rewards = self.rollout_batch, self.rollout_rewards
        prompts = [
            tuple(ids[mask.bool()].tolist())
            for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)
        ]
        distinct = list(dict.fromkeys(prompts))
        greedy = dict(zip(distinct, self.sample_completions(list(map(list, distinct)), greedy=True) or [], strict=True))
        weights = self.reward_weights.to(rewards)
        sampled, baselines = (
            (own * weights).nansum(dim=1).masked_fill(own.isnan().all(dim=1), torch.nan)
            for own in (rewards, self.rewards_of([greedy[p] for p in prompts]))
        )
        self.record_metrics(greedy_reward=float(baselines.nanmean()))
        return self.local_rows(
            self_critical_advantages(sampled, baselines, extra_scores, self.multipliers.values.to(rewards))
        )

    def _add_references(self, batch: Batch) -> None:
        """Give the first row of each group its reference, under the request that the reference obeys."""
        inputs, limit = self.rollout_inputs, self.summarizer.settings.max_summary_length
        prompts = self.tokenize_prompts([row["reference_prompt"] for row in inputs])
        completions = [ids[:limit] for ids in self.summarizer.completion_ids([row["summary"] for row in inputs])]
        rows = RolloutBatch.from_lists(prompts, completions, self.accelerator.device)
        places = self.accelerator.process_index * len(inputs) + torch.arange(len(inputs))
        rows.completion_mask[
            places % (self.num_generations if self.model.training else self.num_generations_eval) > 0
        ] = False
        batch.update(zip(_REFERENCE_KEYS, rows, strict=True))
        batch[f"{EXTRA_PREFIX}reference_tokens"] = self.accelerator.reduce(rows.completion_mask.sum(), "sum").repeat(
            len(inputs)
        )

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if not (weight := self.args.likelihood_weight):
            return loss
        rows = RolloutBatch(*(inputs[key] for key in _REFERENCE_KEYS))
        # At least one row, so that every process makes the pass.
        kept = rows.completion_mask.any(dim=1)
        kept[0] |= ~kept.any()
        with self.accelerator.autocast():
            scores = self.rollouts.score(
                model,
                self.accelerator.unwrap_model(model),
                RolloutBatch(*(part[kept] for part in rows)),
                ScoringSettings(),
            )
        likelihood_loss = -scores.log_probs.sum() / self.tokens_in_a_step(inputs[f"{EXTRA_PREFIX}reference_tokens"][0])
        return (1 - weight) * loss + weight * likelihood_loss


def _collate(examples: list[Batch]) -> Batch:
    prompts, completions = ([example[key] for example in examples] for key in ("prompt_ids", "completion_ids"))
    rows = RolloutBatch.from_lists(prompts, completions, torch.device("cpu"))
    # `Trainer` takes a loss in validation only for a batch with labels.
    return {**rows._asdict(), "labels": rows.completion_ids}
