"""Supervised fine-tuning with a weight for each sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_rlft.compat.peft import mend_token_rows
from hf_rlft.compat.trl import is_encoder_decoder, loading_models
from hf_rlft.compat.trl_batches import LARK_KEY, Batch
from hf_rlft.compat.trl_sft import SFTSeams
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.errors import InputError, prefixed
from hf_rlft.models.mapping import load_mapped
from hf_rlft.objectives.advantages import sample_weights
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.seq2seq import decoder_inputs
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.rollouts.support import causal_lm
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.lark import larks_as_tensor, larks_of_tensor
from hf_rlft.trainers.base import BaseTrainer
from hf_rlft.trainers.checks import numbered_rows, require_enforceable, require_trainable, set_up_fast_path
from hf_rlft.trainers.configs import WeightedSFTConfig

TOKEN_WEIGHTS = "token_weights"
_SCORE_COLUMNS = ("sample_weight", "reward", "advantage")


class WeightedSFTTrainer(SFTSeams, BaseTrainer):
    """`trl.SFTTrainer`, with the loss Σ weight · cross-entropy / number of labelled tokens.

    A row's weight comes from its `sample_weight`, else its `reward`, else its `advantage`, by the rules in
    `WeightedSFTConfig`. With none of those columns the loss is TRL's. `mean_token_accuracy` is logged, unweighted.
    In a tokenized dataset, a column `token_weights` gives each of `labels` a further weight. Weights are refused with
    packing, `padding_free`, label smoothing, `loss_type="dft"` or a `compute_loss_func`.

    **Encoder-decoders.** The model may be a T5, a BART or the like, loaded or by name. The encoder reads the prompt
    alone, and the completion is the labels. Weights, grammars, adapters and evaluation work as for a causal LM. The
    dataset has one of three forms.

    - `prompt` and `completion` are plain text. Each is tokenized by itself, with the tokenizer's special tokens, and
      the completion ends with the end-of-sequence token.
    - `input_ids` and `labels` are the source and the target, as `Seq2SeqTrainer` takes them.
    - `input_ids` holds both, with `labels` of −100 over the prompt or with a `completion_mask`. The tokens are split
      where the completion begins.

    `max_length` cuts the source and the target separately, and the target always keeps its start. An encoder-decoder
    is refused with conversations, a lone `text` column, a `formatting_func`, packing, `padding_free`,
    `assistant_only_loss`, `completion_only_loss=False`, label smoothing or a router loss.

    Args:
        grammar: The shape of every completion. The loss and the accuracy are then over the allowed tokens only, as they
            will be in sampling, and the head skips the rest of the vocabulary.
    """

    kept_columns: tuple[str, ...] = (*_SCORE_COLUMNS, TOKEN_WEIGHTS)
    data_collator: Callable[[list[Batch]], Batch]

    def __init__(self, *args: Any, grammar: Grammar | None = None, **kwargs: Any) -> None:
        dataset = args[3] if len(args) > 3 else kwargs.get("train_dataset")
        # Looked at first, since packing drops the columns.
        columns: Batch = {} if dataset is None else next(iter(dataset), {})
        given = dict(zip(("model", "args"), args, strict=False)) | kwargs
        self._is_seq2seq, self.grammar = is_encoder_decoder(given["model"], given.get("args")), grammar
        if self._is_seq2seq:
            _require_apart(given.get("args"), kwargs.get("formatting_func"))
        with loading_models(load_mapped):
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
        if has_scores or TOKEN_WEIGHTS in columns:
            for obstacle, holds in {**obstacles, "`loss_type='dft'`": self.args.loss_type == "dft"}.items():
                if holds:
                    fix = "set `use_sample_weights=False`" if has_scores else f"remove `{TOKEN_WEIGHTS}`"
                    raise InputError(f"Sample weights do not work with {obstacle}. Change that, or {fix}.")
            self.data_collator = _CollatorWithWeights(self.data_collator, has_scores, self._is_seq2seq)

        self.rollouts = Rollouts(self.model, grammar)
        if grammar is not None:
            obstacles["a router loss (`router_aux_loss_coef`)"] = self.aux_loss_enabled
            require_enforceable(grammar, self.model, obstacles)
            self._require_followed(grammar)
            if grammar.varies_by_row:
                self.kept_columns = (*self.kept_columns, grammar.source["column"])
                self.data_collator = _CollatorWithGrammars(self.data_collator, grammar)
        if grammar is not None or self._is_seq2seq:
            set_up_fast_path(self, self.rollouts)
        if self._is_seq2seq:
            if self.aux_loss_enabled:
                raise InputError("An encoder-decoder cannot train with a router loss. Set `router_aux_loss_coef=0`.")
            # The loss is ours, and is a mean over the whole step's tokens whatever `forward` takes.
            self.model_accepts_loss_kwargs = True

    def _require_followed(self, grammar: Grammar) -> None:
        """Check the completions now, against a grammar over text. A stream's are checked as they come."""
        datasets = {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
        for place, example in numbered_rows(datasets) if grammar.token_ids is None else []:
            with prefixed(place):
                labels = [token for token in example.get("labels", []) if token != -100]
                # A row with no prompt gets its own message, at the first step.
                has_prompt = self._is_seq2seq or len(labels) < len(example.get("input_ids", []))
                if (of_row := grammar.for_example(example)) is not None and has_prompt:
                    of_row.require_followed(self._up_to_its_end(labels))

    def _up_to_its_end(self, completion: list[int]) -> list[int]:
        """Drop the line break that a chat template puts after the end, which is never sampled."""
        if self.grammar is None or not (ends := self.grammar.end_token_ids.intersection(completion)):
            return completion
        end = min(map(completion.index, ends)) + 1
        return completion if self.grammar.tokenizer.decode(completion[end:]).strip() else completion[:end]

    def save_weights(self, folder: Path) -> None:
        super().save_weights(folder)
        if self.grammar is not None and self.args.should_save:
            self.grammar.save_pretrained(folder)

    def before_preparing(self, dataset: Any, tokenizer: PreTrainedTokenizerBase, args: Any) -> Any:
        if isinstance(self.grammar, Grammar) and self.grammar.token_ids is None:
            given = {"tokenizer": tokenizer, "grammar": self.grammar, "is_seq2seq": self._is_seq2seq}
            dataset = dataset.map(_as_sampled, fn_kwargs=given)
        if not self._is_seq2seq:
            return dataset
        options = {
            "tokenizer": tokenizer,
            "max_length": args.max_length,
            "keep_end": args.truncation_mode == "keep_end",
        }
        return dataset.map(source_and_target, fn_kwargs=options)

    def compute_loss(self, model: nn.Module, inputs: Batch, return_outputs: bool = False, **kwargs: Any) -> Any:
        inputs, weights, rules = dict(inputs), None, self._rules
        self._larks = larks_of_tensor(inputs.pop(LARK_KEY)) if LARK_KEY in inputs else None
        if (scores := inputs.pop("sample_scores", None)) is not None:
            if rules.normalize_reward:
                scores = self.accelerator.gather(scores)
            weights = sample_weights(scores, rules.reward_clip, rules.normalize_reward, rules.min_sample_weight)
            if rules.normalize_reward:
                weights = weights.chunk(self.accelerator.num_processes)[self.accelerator.process_index]
            weights = weights[:, None]
        if (of_tokens := inputs.pop(TOKEN_WEIGHTS, None)) is not None:
            weights = (of_tokens if self._is_seq2seq else of_tokens[:, 1:]) * (1.0 if weights is None else weights)
        if self._is_seq2seq:
            # For TRL's passes without labels, which give the logits to `compute_metrics` and `compute_loss_func`.
            inputs["decoder_input_ids"] = decoder_inputs(causal_lm(self.model), inputs["labels"].clamp(min=0))
        return self.loss_with(model, inputs, weights, return_outputs=return_outputs, **kwargs)

    def score_labels(self, model: nn.Module, inputs: Batch) -> TokenScores | None:
        if self.grammar is None and not self._is_seq2seq:
            return None
        ids, attended, labelled = inputs["input_ids"], inputs["attention_mask"].bool(), inputs["labels"] != -100
        if self._is_seq2seq:
            in_prompt, places = attended, labelled
            is_whole = torch.equal(labelled, labelled.cumprod(dim=1).bool())
        else:
            in_prompt, places = (labelled.cumsum(dim=1) == 0) & attended, labelled[:, 1:]
            is_whole = torch.equal(in_prompt | labelled, attended)
        if not is_whole or not in_prompt.any(dim=1).all():
            raise InputError(
                f"With {'an encoder-decoder' if self._is_seq2seq else 'a grammar'}, each row must be a prompt and then "
                "one completion, and only that labelled."
            )
        prompts, completions = (
            [row[kept].tolist() for row, kept in zip(tokens, mask, strict=True)]
            for tokens, mask in ((ids, in_prompt), (inputs["labels"], labelled))
        )
        rows = RolloutBatch.from_lists(prompts, list(map(self._up_to_its_end, completions)), ids.device)
        past_end = places & (places.cumsum(dim=1) > rows.completion_mask.sum(dim=1, keepdim=True))
        places = places & ~past_end
        with self.accelerator.autocast():
            settings = ScoringSettings(larks=self._larks)
            scores = self.rollouts.score(model, self.accelerator.unwrap_model(model), rows, settings)
        scores = TokenScores(
            *(field.new_zeros(places.shape).masked_scatter(places, field[rows.completion_mask]) for field in scores)
        )
        # What follows the end counts as right, as a forced token does.
        return scores._replace(is_top1=scores.is_top1 | past_end)


def _require_apart(args: Any, formatting_func: Any) -> None:
    """Refuse the settings that need a prompt and its completion in one sequence."""
    obstacles = {
        f"`{name}`": getattr(args, name, None)
        for name in ("packing", "eval_packing", "padding_free", "assistant_only_loss", "label_smoothing_factor")
    }
    obstacles["`completion_only_loss=False`"] = getattr(args, "completion_only_loss", None) is False
    obstacles["a `formatting_func`"] = formatting_func
    for obstacle, holds in obstacles.items():
        if holds:
            raise InputError(
                f"An encoder-decoder cannot train with {obstacle}, which TRL applies to a prompt and its completion "
                "as one sequence. Remove it."
            )


@dataclass
class _CollatorWithWeights:
    collator: Callable[[list[Batch]], Batch]
    has_scores: bool
    is_seq2seq: bool

    def __call__(self, examples: list[Batch]) -> Batch:
        ours = WeightedSFTTrainer.kept_columns
        batch = self.collator([{key: row[key] for key in row if key not in ours} for row in examples])
        if self.has_scores:
            batch["sample_scores"] = torch.tensor([sample_score(example) for example in examples])
        if TOKEN_WEIGHTS in examples[0]:
            masks = batch["labels"] != -100 if self.is_seq2seq else batch["attention_mask"].bool()
            batch[TOKEN_WEIGHTS] = torch.zeros(masks.shape)
            for weights, mask, row in zip(batch[TOKEN_WEIGHTS], masks, examples, strict=True):
                if len(row[TOKEN_WEIGHTS]) != mask.sum():
                    raise InputError(f"`{TOKEN_WEIGHTS}` needs a weight for each token, and no row may be truncated.")
                weights[mask] = torch.tensor(row[TOKEN_WEIGHTS], dtype=weights.dtype)
        return batch


@dataclass
class _CollatorWithGrammars:
    collator: Callable[[list[Batch]], Batch]
    grammar: Grammar

    def __call__(self, examples: list[Batch]) -> Batch:
        column = self.grammar.source["column"]
        batch = self.collator([{key: row[key] for key in row if key != column} for row in examples])
        return {**batch, LARK_KEY: larks_as_tensor(self.grammar.larks_of(examples))}


def _as_sampled(example: Batch, tokenizer: PreTrainedTokenizerBase, grammar: Grammar, is_seq2seq: bool) -> Batch:
    """Tokenize a plain completion apart from its prompt, as sampling writes it. TRL would let the two merge."""
    if "input_ids" in example or not all(isinstance(example.get(key), str) for key in ("prompt", "completion")):
        return {}
    prompt, text = tokenizer(example["prompt"])["input_ids"], example["completion"].removesuffix(tokenizer.eos_token)
    if (of_row := grammar.for_example(example)) is None:
        completion = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
    else:
        completion = of_row.encode(text)
    if is_seq2seq:
        return {"input_ids": prompt, "labels": completion}
    return {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}


def sample_score(example: Batch) -> float:
    """Return the first score that a row has, or NaN. A column can be there and hold nulls."""
    for name in _SCORE_COLUMNS:
        value = example.get(name)
        try:
            score = math.nan if value is None else float(value)
        except (OverflowError, TypeError, ValueError):
            score = math.inf
        if math.isinf(score):
            raise InputError(f"The column '{name}' holds {value!r:.40}, but needs a finite number or a null.")
        if not math.isnan(score):
            return score
    return math.nan


def source_and_target(
    example: dict[str, Any], tokenizer: PreTrainedTokenizerBase, max_length: int | None, keep_end: bool
) -> dict[str, Any]:
    """Read texts, tokens that are already apart, or tokens that are joined as TRL joins them for a causal LM."""
    eos, weights = tokenizer.eos_token_id, example.get(TOKEN_WEIGHTS)
    if "input_ids" in example and ("labels" in example or "completion_mask" in example):
        source, target = example["input_ids"], example.get("labels")
        if target is None:
            target = [
                token if counts else -100 for token, counts in zip(source, example["completion_mask"], strict=True)
            ]
        # Joined tokens leave the prompt unlabelled.
        if start := next((place for place, token in enumerate(target) if token != -100), len(target)):
            source, target, weights = source[:start], target[start:], None if weights is None else weights[start:]
    elif isinstance(example.get("prompt"), str) and isinstance(example.get("completion"), str):
        source = tokenizer(example["prompt"])["input_ids"]
        text = example["completion"].removesuffix(tokenizer.eos_token or "")
        target = tokenizer(text_target=text)["input_ids"]
        # mBART's tokenizer puts a language's code after the end.
        target += [] if eos is None or eos in target[-2:] else [eos]
    else:
        raise InputError(
            "An encoder-decoder needs the columns `prompt` and `completion`, as plain text, or `input_ids` and "
            f"`labels`. A row has {example!r:.200}."
        )

    if max_length is not None and len(source) > max_length:
        # The encoder keeps its end mark, as it does when a tokenizer truncates.
        mark = [eos] if source[-1] == eos else []
        source = source[-max_length:] if keep_end else [*source[: max_length - len(mark)], *mark]
    pair = {"input_ids": source, "labels": target[:max_length]}
    return pair if weights is None else {**pair, TOKEN_WEIGHTS: weights[:max_length]}
