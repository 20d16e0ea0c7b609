"""Supervised fine-tuning with a weight for each sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hf_rlft.errors import InputError
from hf_rlft.objectives.sample_weights import sample_weights
from hf_rlft.rollouts.batches import Rows, ScoringSettings
from hf_rlft.rollouts.head import TokenScores
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.rows import mend_token_rows
from hf_rlft.trainers.checks import require_enforceable, require_trainable, trainer_obstacle
from hf_rlft.trainers.sft_config import WeightedSFTConfig
from hf_rlft.trainers.trl_seams import Batch, SFTSeams

_SCORE_COLUMNS = ("sample_weight", "reward", "advantage")
_TOKEN_WEIGHTS = "token_weights"


class WeightedSFTTrainer(SFTSeams):
    """`trl.SFTTrainer`, with the loss Σ weight · cross-entropy / number of labelled tokens.

    A row's weight comes from its `sample_weight`, else its `reward`, else its `advantage`, by the rules in
    `WeightedSFTConfig`. With none of those columns the loss is TRL's. `mean_token_accuracy` is logged, unweighted.
    In a tokenized dataset, a column `token_weights` gives each of `input_ids` a further weight.

    Args:
        grammar: The shape of every completion. The loss and the accuracy are then over the allowed tokens only, as they
            will be in sampling, and the head skips the rest of the vocabulary.
    """

    kept_columns = (*_SCORE_COLUMNS, _TOKEN_WEIGHTS)
    data_collator: Callable[[list[Batch]], Batch]

    def __init__(self, *args: Any, grammar: Grammar | None = None, **kwargs: Any) -> None:
        dataset = args[3] if len(args) > 3 else kwargs.get("train_dataset")
        # Looked at first, since packing drops the columns.
        columns: Batch = {} if dataset is None else next(iter(dataset), {})
        super().__init__(*args, **kwargs)
        require_trainable(self.model)
        mend_token_rows(self.model)
        # TRL's own config stands for our defaults.
        self._rules = self.args if isinstance(self.args, WeightedSFTConfig) else WeightedSFTConfig
        obstacles: dict[str, object] = {
            "`packing` or `padding_free`": self.args.packing or self.args.eval_packing or self.padding_free,
            "`label_smoothing_factor`": self.label_smoother is not None,
            "a `compute_loss_func`": callable(self.compute_loss_func),
        }
        has_scores = self._rules.use_sample_weights and any(name in columns for name in _SCORE_COLUMNS)
        if has_scores or _TOKEN_WEIGHTS in columns:
            for obstacle, holds in {**obstacles, "`loss_type='dft'`": self.args.loss_type == "dft"}.items():
                if holds:
                    fix = "set `use_sample_weights=False`" if has_scores else f"remove `{_TOKEN_WEIGHTS}`"
                    raise InputError(f"Sample weights do not work with {obstacle}. Change that, or {fix}.")
            self.data_collator = _CollatorWithWeights(self.data_collator, has_scores)

        self.grammar = grammar
        self.rollouts = Rollouts(self.model, grammar)
        if grammar is not None:
            obstacles["a router loss (`router_aux_loss_coef`)"] = self.aux_loss_enabled
            require_enforceable(grammar, self.model, obstacles)
            self.rollouts.fall_back(trainer_obstacle(self))

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        inputs, weights, rules = dict(inputs), None, self._rules
        if (scores := inputs.pop("sample_scores", None)) is not None:
            if rules.normalize_reward:
                scores = self.accelerator.gather(scores)
            weights = sample_weights(scores, rules.reward_clip, rules.normalize_reward, rules.min_sample_weight)
            if rules.normalize_reward:
                weights = weights.chunk(self.accelerator.num_processes)[self.accelerator.process_index]
            weights = weights[:, None]
        if (of_tokens := inputs.pop(_TOKEN_WEIGHTS, None)) is not None:
            weights = of_tokens[:, 1:] * (1.0 if weights is None else weights)
        return self.loss_with(model, inputs, weights, return_outputs=return_outputs, **kwargs)

    def score_labels(self, model: nn.Module, inputs: Batch) -> TokenScores | None:
        if self.grammar is None:
            return None
        ids, labelled = inputs["input_ids"], inputs["labels"] != -100
        in_prompt = (labelled.cumsum(dim=1) == 0) & inputs["attention_mask"].bool()
        if not torch.equal(in_prompt | labelled, inputs["attention_mask"].bool()) or not in_prompt.any(dim=1).all():
            raise InputError(
                "With a grammar, each row must be a prompt and then one completion, and only that labelled."
            )
        prompts, completions = (
            [row[kept].tolist() for row, kept in zip(ids, mask, strict=True)] for mask in (in_prompt, labelled)
        )
        rows = Rows.from_lists(prompts, completions, ids.device)
        with self.accelerator.autocast():
            scores = self.rollouts.score(model, self.accelerator.unwrap_model(model), rows, ScoringSettings())
        places = labelled[:, 1:]
        return TokenScores(
            *(field.new_zeros(places.shape).masked_scatter(places, field[rows.completion_mask]) for field in scores)
        )


@dataclass
class _CollatorWithWeights:
    collator: Callable[[list[Batch]], Batch]
    has_scores: bool

    def __call__(self, examples: list[Batch]) -> Batch:
        ours = WeightedSFTTrainer.kept_columns
        batch = self.collator([{key: row[key] for key in row if key not in ours} for row in examples])
        if self.has_scores:
            batch["sample_scores"] = torch.tensor([_score(example) for example in examples])
        if _TOKEN_WEIGHTS in examples[0]:
            batch[_TOKEN_WEIGHTS] = torch.zeros(batch["input_ids"].shape)
            for weights, mask, row in zip(batch[_TOKEN_WEIGHTS], batch["attention_mask"].bool(), examples, strict=True):
                if len(row[_TOKEN_WEIGHTS]) != mask.sum():
                    raise InputError(f"`{_TOKEN_WEIGHTS}` needs a weight for each token, and no row may be truncated.")
                weights[mask] = torch.tensor(row[_TOKEN_WEIGHTS], dtype=weights.dtype)
        return batch


def _score(example: Batch) -> float:
    """Return the first score that a row has, or NaN. A column can be there and hold nulls."""
    for name in _SCORE_COLUMNS:
        value = example.get(name)
        try:
            score = math.nan if value is None else float(value)
        except (TypeError, ValueError):
            score = math.inf
        if math.isinf(score):
            raise InputError(f"The column '{name}' holds {value!r}, but needs a finite number or a null.")
        if not math.isnan(score):
            return score
    return math.nan
