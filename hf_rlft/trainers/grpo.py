"""GRPO: TRL's trainer on the fast path, with costs, a grammar and held-out metrics."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.trainer_utils import has_length

from hf_rlft.compat.patching import patched
from hf_rlft.compat.peft import copy_token_rows, has_token_rows, mend_token_rows, reading_rows_as_they_are
from hf_rlft.compat.sharding import is_sharded, sharding_our_way
from hf_rlft.compat.trl import GRPOSeams, loading_models
from hf_rlft.compat.trl_batches import (
    ENTROPY_KEY,
    LARK_KEY,
    Batch,
    batch_of,
    has_advantage,
    is_text,
    loss_mask,
    regroup,
)
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import load_reference
from hf_rlft.models.mapping import load_mapped
from hf_rlft.models.pretrained import turn_off_dropout
from hf_rlft.objectives.advantages import component_advantages, constrained_advantages, group_z_scores
from hf_rlft.rewards.cost import Cost
from hf_rlft.rewards.guards import Guards, describe
from hf_rlft.rollouts.backbone import rope_limit
from hf_rlft.rollouts.decoding import History
from hf_rlft.rollouts.input_hook import has_input_hook
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.sampling import Turn
from hf_rlft.rollouts.seq2seq import start_token
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings, Stops
from hf_rlft.rollouts.support import causal_lm
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.lark import larks_as_tensor, larks_of_tensor
from hf_rlft.trainers.base import BaseTrainer
from hf_rlft.trainers.caches import CacheLog
from hf_rlft.trainers.card import extend_card
from hf_rlft.trainers.checks import (
    require_enforceable,
    require_followed,
    require_grammar_cells,
    require_one_score,
    require_our_sampler,
    require_trainable,
    set_up_fast_path,
)
from hf_rlft.trainers.configs import GRPOConfig
from hf_rlft.trainers.generation import StopReader, clashes_with_grammar, ignored_settings, read_sampling_settings
from hf_rlft.trainers.memory import Copies, joint_passes
from hf_rlft.trainers.multipliers import Multipliers
from hf_rlft.trainers.refill import refill
from hf_rlft.trainers.sharding import gathering_obstacle, whole_weights
from hf_rlft.trainers.vllm_sampler import sampling_with_vllm

logger = logging.getLogger(__name__)


class GRPOTrainer(GRPOSeams, BaseTrainer):
    """A drop-in for `trl.GRPOTrainer` that reads each prompt once for its whole group.

    It takes all of TRL's arguments and the three below, with TRL's `GRPOConfig` or ours. A model in which nothing can
    train, such as an adapter loaded without `is_trainable=True`, is an error.

    **Encoder-decoders.** The model may be a T5, a BART or the like, whose source is then the prompt. Each distinct
    source is encoded once, and has one copy of its cross-attention keys and values. The checkpoint's own generation
    settings, such as beams and blocked repeats, are set aside, since they would not sample the policy. Its end tokens,
    `stop_strings` and `max_time` still hold. Tools, and whatever makes sampling fall back to TRL's samplers, are
    refused. T5, FLAN-T5, BART and Pegasus shapes are tested against their own loss and `generate`.

    **How a completion ends.** A completion has ended if its last token is an end token or completes one of the
    `stop_strings`. Both can be set in `generation_kwargs` or in the model's generation config, and the end tokens in
    `generation_kwargs` add to the model's and the tokenizer's. Any other completion is truncated, whether by
    `max_completion_length` or by `max_time`. That decides `completions/clipped_ratio`, the terminated lengths,
    `mask_truncated_completions` and PPO's `missing_eos_penalty`. Under vLLM, TRL's rule stands: the last token must be
    one of the model's end tokens, or padding.

    **Settings that are refused.** Each of these would change nothing, so it is an error when the trainer is made. With
    a `rollout_func`, which may read any of them itself, none is refused.

    - Without `use_vllm`: `vllm_structured_outputs_regex`, and any key of `generation_kwargs` that transformers does
      not have, such as vLLM's `stop`.
    - `max_length` in `generation_kwargs`, beside a `max_completion_length`.
    - A `decoder_start_token_id` that is not the model's.
    - `length_penalty` and `early_stopping`, without beams.
    - `top_k`, `top_p`, `min_p` and the other filters, with `do_sample=False`.
    - With continuous batching: `repetition_penalty`, `encoder_repetition_penalty`, `min_length`, `min_new_tokens`,
      `max_time`, `num_beams`, `forced_eos_token_id` and `token_healing`.
    - `chat_template_kwargs`, with prompts in plain text.

    **Small differences from TRL.**

    - Sampling has its own generator, seeded by `seed`, the process and the step.
    - In the update, the rows that share a prompt share its dropout mask. The expected gradient is the same, but its
      noise is correlated within a group. Sampling runs without dropout, where TRL leaves it on.
    - TRL samples a left-padded prompt from position 0, but scores it from the end of its padding, which is slightly
      off-policy for learned positions such as GPT-2's. We follow TRL to get its gradients, except under a grammar,
      where we score the positions that were sampled. With rotary positions the two are the same, so prompts that share
      a prefix are scored from position 0. Hunyuan normalises after its rotation, and can then differ from TRL.
    - `kl`, `entropy` and the clip ratios are means of micro-batch means, so regrouping the rows moves them a little.
    - A row that the update leaves out is logged with the entropy that our sampler saw. With tools, a refill or another
      sampler, it gets the mean of the rows that ran. It counts as no difference in the `sampling/*` metrics.
    - As in TRL, a router loss counts a shared token as often as it occurs, and dynamic and long RoPE get the
      frequencies of the batch's longest row.

    **Micro-batches.** TRL's shuffled rows are put back into groups within each optimiser step. Micro-batches with a
    long prefix in common go through the model at once, if that reads at most twice the tokens of one and takes less
    memory than TRL would. With `loss_type="bnpo"`, `top_entropy_quantile`, an entropy bonus, a router loss, or dynamic
    or long RoPE, the loss depends on which rows share a micro-batch. TRL's shuffle is then kept, so under gradient
    accumulation fewer rows share a prompt.

    **The self-check.** On its first batch the fast path is compared with the model's own logits. In fp32,
    log-probabilities may be off by 2e-4 on average. In lower precision they may be off by four times the model's own
    noise, which is how far they move when each embedding moves by one rounding. A job that fails goes to TRL's code
    or, with a grammar, added tokens or an encoder-decoder, to a plain path of ours. `trainer.rollouts.fallbacks` holds
    the reasons. Where only attention must be left to the model, the update still shares linear layers and MLPs but
    saves little memory, and sampling reads each distinct prompt once in each turn.
    `trainer.rollouts.partial_fallbacks` holds those reasons.

    **On a CPU.** In fp32 without checkpointing, three copies save time, where they take less memory than TRL's
    activations. Frozen weights that came from a 16-bit checkpoint are decoded from a 16-bit copy, with fp32
    arithmetic. Other weights get a copy with the adapters folded in. The update takes its linear layers' outputs from
    sampling, after checking each against its own input. On a CPU with no bf16 instructions, frozen bf16 weights are
    multiplied in fp32, and the result is rounded once.

    **On an accelerator.** None of this has run on a real one.

    - Sampling waits for the device once in 32 tokens, to learn which rows have ended. A grammar that is not a list of
      parts waits at every token, and a model's own layers may wait too, as some mixtures of experts do.
    - A sampling step's shapes are static until rows are dropped or the cache grows, by 256 tokens or more.
    - A LoRA layer on bf16 weights samples with three kernels, where PEFT's has seven. Its adapter is rounded to bf16
      for that, as autocast rounds it in the update.
    - Attention uses PyTorch's fused kernels. With a soft cap on its scores, as in Gemma 2, it uses plain products.
    - `torch_compile=True` compiles the update's MLPs and norms, once for all lengths, but nothing under ZeRO-3.

    Args:
        costs: Scores whose means must stay under their limits, each as a `Cost`.
        grammar: The shape of every completion. It restricts sampling and the log-probabilities alike.
        compute_metrics: Called once in each evaluation with all the held-out generations, as TRL calls a reward:
            `f(prompts, completions, completion_ids, **columns)`. It returns a dict of numbers, which are logged under
            `eval_` and can be the `metric_for_best_model`.
    """

    def __init__(
        self,
        *args: Any,
        costs: Cost | Sequence[Cost] | None = None,
        grammar: Grammar | None = None,
        compute_metrics: Callable[..., dict[str, float]] | None = None,
        **kwargs: Any,
    ) -> None:
        self.multipliers = Multipliers([costs] if isinstance(costs, Cost) else costs or [])
        # Before TRL adds its reference adapter, since switching back from that one unfreezes the other.
        if isinstance(model := args[0] if args else kwargs.get("model"), nn.Module) and not (
            kwargs.get("peft_config") or any(type(arg).__module__.startswith("peft.") for arg in args[1:])
        ):
            require_trainable(model)
        require_one_score(args[1] if len(args) > 1 else kwargs.get("reward_funcs"))
        config = args[2] if len(args) > 2 else kwargs.get("args")
        with (
            loading_models(load_mapped),
            sharding_our_way(config),
            reading_rows_as_they_are(model),
            sampling_with_vllm(self, grammar),
        ):
            super().__init__(*args, **kwargs)
        require_trainable(self.model)
        if self.args.disable_dropout:
            turn_off_dropout(self.model)
        mend_token_rows(self.model)
        # TRL 1.20 copies the adapter to "ref" by a pattern of names that misses the token rows.
        copy_token_rows(self.model, source="default", target="ref")
        # TRL's own config stands for our defaults.
        self.options = options = self.args if isinstance(self.args, GRPOConfig) else GRPOConfig
        if options.reference_adapter:
            load_reference(self.model, options.reference_adapter)
        if len(options.reward_normalization or self.reward_funcs) != len(self.reward_funcs):
            raise InputError(f"`reward_normalization` needs an entry for each of {self.reward_func_names}.")
        scorers = dict(zip(self.reward_func_names, self.reward_funcs, strict=True))
        self.caches = CacheLog(
            {cost.name: cost.fn for cost in self.multipliers.costs} | scorers, options.reset_reward_cache
        )
        self.add_callback(self.caches)

        self.grammar = grammar
        self.compute_generation_metrics = compute_metrics
        self.rollouts = Rollouts(self.model, grammar, head_in_fp32=self.args.cast_lm_head_to_fp32)
        self._guards = Guards()
        lm = causal_lm(self.model)
        # TRL samples and scores a causal LM from its token ids alone.
        self._is_beyond_trl = grammar is not None or lm.config.is_encoder_decoder or has_input_hook(lm)
        self._has_token_rows = has_token_rows(self.model)
        self._has_told_of_cuts = False
        self._held_out: list[dict[str, Any]] | None = None
        self._draws: Counter[tuple[int, bool]] = Counter()
        self._stop_reader = StopReader(self.text_tokenizer)
        self._turn, self._copies = Turn(), Copies(self.rollouts)
        self._first_prompts: set[tuple[int, ...]] | None = None
        self._choose_paths()
        # A `rollout_func` may read any setting itself.
        require_followed(self._ignored_settings() if self.rollout_func is None else {})

    def _ignored_settings(self) -> dict[str, str]:
        ignored = {}
        if not self.use_vllm:
            stored = self.model.generation_config
            ignored = ignored_settings(self.generation_kwargs, stored, self.use_transformers_continuous_batching)
            if self.args.vllm_structured_outputs_regex is not None:
                ignored["vllm_structured_outputs_regex"] = "only vLLM follows it. Set `use_vllm`, or pass a `grammar`."
        first: Batch = next(iter(self.train_dataset or []), {}) if self.chat_template_kwargs else {}
        if isinstance(first.get("prompt"), str):
            ignored["chat_template_kwargs"] = "the prompts are plain text. Remove it, or give them as messages."
        return ignored

    def _choose_paths(self) -> None:
        sampled_elsewhere = {
            "vLLM": self.use_vllm,
            "continuous batching": self.use_transformers_continuous_batching,
            "a `rollout_func`": self.rollout_func is not None,
        }
        obstacles = {
            "tools": self.tools,
            "a router loss (`router_aux_loss_coef`)": self.aux_loss_enabled and self.model.config.is_encoder_decoder,
        }
        if self.grammar is not None:
            require_enforceable(self.grammar, self.model, sampled_elsewhere | obstacles | {"vLLM": False})
            require_grammar_cells(
                self.grammar, {"train_dataset": self.train_dataset, "eval_dataset": self.eval_dataset}
            )
        elif self._is_beyond_trl:
            require_our_sampler(sampled_elsewhere | obstacles)

        fall_back = self.rollouts.fall_back
        fall_back(None if self.options.fast_path else "`fast_path` is false")
        set_up_fast_path(self, self.rollouts)
        for sampler, is_used in sampled_elsewhere.items():
            fall_back(f"{sampler} does it" if is_used else None, ["sampling"])
        self._sampling_settings()
        if self.options.refill_rounds and not has_length(self.train_dataset):
            raise InputError("`refill_rounds` draws prompts from anywhere in the dataset, so cannot take a stream.")
        if dtype := self.options.sampler_dtype:
            unmet = {
                "our sampler": "sampling" in self.rollouts.fallbacks,
                "an fp32 model, with `bf16` and `fp16` off": self.model.dtype != torch.float32
                or self.accelerator.mixed_precision != "no",
            }
            for need in filter(unmet.get, unmet):
                raise InputError(f"`sampler_dtype` needs {need}. Change that, or remove it.")
            self.rollouts.sampler.dtype = getattr(torch, dtype)
        self.rollouts.cuda_graphs = self.options.cuda_graphs

    def _sampling_settings(self) -> SamplingSettings | None:
        """Read anew for each batch, since a callback may change `generation_config`. `None` if we cannot follow it."""
        if self.use_vllm:
            return None
        settings, foreign = read_sampling_settings(*self._generation_settings(), self._stops())
        if self.grammar is not None:
            require_enforceable(self.grammar, self.model, clashes_with_grammar(self.grammar, settings, foreign))
        elif self._is_beyond_trl:
            require_our_sampler({f"the generation settings {foreign}": foreign})
        self.rollouts.fall_back(f"only `generate` follows {', '.join(foreign)}" if foreign else None, ["sampling"])
        return settings

    def _generation_settings(self) -> tuple[GenerationConfig, dict[str, Any]]:
        """Return the checkpoint's settings, and those that override them."""
        stored = self.model.generation_config
        if self._is_beyond_trl and (self.grammar is None or self.model.config.is_encoder_decoder):
            # A summarizer's checkpoint asks for beams and blocked repeats, which would not be the policy's own samples.
            stored = GenerationConfig(stop_strings=stored.stop_strings, max_time=stored.max_time)
        return stored, self.generation_kwargs | self.generation_config.to_diff_dict()

    def _stops(self) -> Stops:
        if self.use_vllm:
            return Stops(self.eos_token_ids)
        return self._stop_reader.read(*self._generation_settings(), self.eos_token_ids)

    def _decoder_prompts(self, prompt_ids: list[list[int]]) -> list[list[int]]:
        lm = causal_lm(self.model)
        return [[start_token(lm)]] * len(prompt_ids) if lm.config.is_encoder_decoder else prompt_ids

    def sample_with_trl(self, prompt_ids: list[list[int]], sample: Callable[[], list[list[int]]]) -> list[list[int]]:
        if self.options.sampler_dtype:
            raise InputError(
                f"`sampler_dtype` needs our sampler, but {self.rollouts.fallbacks['sampling']}. Remove it."
            )
        stops, lm = self._stops(), causal_lm(self.model)
        if self.use_transformers_continuous_batching:
            stops = replace(stops, forced_length=None)
        # `generate` needs a tokenizer for stop strings, and TRL gives it none.
        generate = partial(lm.generate, tokenizer=self.text_tokenizer)
        with patched([] if stops.strings is None else [(lm, "generate", generate)]):
            return stops.cut(RolloutBatch.from_lists(prompt_ids, sample(), torch.device("cpu"))).completions()

    def have_ended(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[bool]:
        stops = self._stops()
        if self.use_vllm or self.rollout_func is not None:
            # We have not cut these, so padding may follow their end.
            stops = replace(stops, token_ids=[*stops.token_ids, self.text_tokenizer.pad_token_id])
        return list(map(stops.has_ended, self._decoder_prompts(prompt_ids), completion_ids))

    def sample_completions(self, prompt_ids: list[list[int]], greedy: bool = False) -> list[list[int]] | None:
        if (settings := self._sampling_settings()) is None:
            return None
        settings = replace(settings, do_sample=False) if greedy else settings
        device = self.accelerator.device if is_sharded(self.model) else causal_lm(self.model).device
        prompts = RolloutBatch.from_prompts(prompt_ids, device, settings.pad_token_id)
        if "sampling" not in self.rollouts.fallbacks:
            self.rollouts.fall_back(gathering_obstacle(self), ["sampling"])
        self._copies.equip_sampler(self._tokens_in_trls_pass(prompt_ids), settings.max_new_tokens)
        with self.accelerator.autocast():
            is_fast = self.rollouts.is_fast("sampling", prompts)
            if not (is_fast or greedy or self._is_beyond_trl):
                return None
            with nullcontext() if is_fast and not is_sharded(self.model) else whole_weights(self):
                turn = None if greedy else self._next_turn(prompt_ids)
                grammar = self.grammar.for_larks(larks) if self.grammar and (larks := self.row_grammars(None)) else None
                sampled = self.rollouts.sample_batch(prompts, settings, self._next_seed(), turn=turn, grammar=grammar)
                return sampled.completions()

    def row_grammars(self, micro_batch: Batch | None) -> list[str | None] | None:
        if self.grammar is None or not self.grammar.varies_by_row:
            return None
        if micro_batch is None:
            return self.grammar.larks_of(self.rollout_inputs)
        return larks_of_tensor(micro_batch[LARK_KEY])

    def roll_out(self, inputs: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        batch, extra_scores = super().roll_out(inputs)
        if larks := self.row_grammars(None):
            batch[LARK_KEY] = larks_as_tensor(larks).to(self.accelerator.device)
        if self.grammar is not None and self.grammar.max_length is None:
            self._count_cut_completions(larks)
        return batch, extra_scores

    def _count_cut_completions(self, larks: list[str | None] | None) -> None:
        has_grammar = self.rollout_ended.new_tensor([lark is not None for lark in larks] if larks else True)
        is_cut = self.accelerator.gather((has_grammar & ~self.rollout_ended).long())
        self.record_count("completions/cut_in_grammar", count := int(is_cut.sum()))
        if count and not self._has_told_of_cuts:
            self._has_told_of_cuts = True
            logger.warning(
                "%d of %d completions reached `max_completion_length` before their grammar's end, so they may not "
                "parse. `completions/cut_in_grammar` counts them. Raise the limit, or bound the grammar.",
                count,
                len(is_cut),
            )

    @contextmanager
    def conversation(self) -> Iterator[None]:
        self._turn, self._first_prompts = Turn(History() if self.tools else None), set()
        try:
            yield
        finally:
            self._turn.history, self._turn.budgets, self._first_prompts = None, None, None

    def _next_turn(self, prompt_ids: list[list[int]]) -> Turn | None:
        """After a tool's answer, a row may write only what is left of its length, since TRL would cut the rest."""
        if (firsts := self._first_prompts) is None:
            return None
        if firsts:
            lengths = sorted(set(map(len, firsts)), reverse=True)
            starts = (next((n for n in lengths if tuple(ids[:n]) in firsts), len(ids)) for ids in prompt_ids)
            used = (len(ids) - start for ids, start in zip(prompt_ids, starts, strict=True))
            self._turn.budgets = [self.max_completion_length - count for count in used]
        else:
            firsts.update(map(tuple, prompt_ids))
            if self.model.training and not self.options.refill_rounds:
                tokens = self._tokens_in_trls_pass(prompt_ids)
                self._turn.kept = self._copies.keep_outputs(tokens, self.state.global_step)
        return self._turn

    def _tokens_in_trls_pass(self, prompt_ids: list[list[int]]) -> int:
        """Return how many tokens TRL's update would hold the activations of."""
        longest = max(map(len, prompt_ids)) + (self.max_completion_length or self.generation_config.max_new_tokens)
        return 0 if self.args.gradient_checkpointing else self.args.per_device_train_batch_size * longest

    def sampler_log_probs(self, completion_ids: list[list[int]]) -> list[list[float]] | None:
        if self._turn.scores is None or not self.options.sampler_dtype:
            return None
        return [row[: len(ids)] for row, ids in zip(self._turn.scores[..., 0].tolist(), completion_ids, strict=True)]

    def on_images(self) -> None:
        if self._is_beyond_trl or self.options.refill_rounds or self.options.sampler_dtype:
            raise InputError("A batch has images. Remove them, or the `grammar`, `refill_rounds` or `sampler_dtype`.")
        self.rollouts.fall_back("a batch that has any goes through TRL", ["images"])

    def make_rollouts(self, inputs: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        if self.options.refill_rounds and self.model.training:
            return self._refilled(inputs)
        batch, extra_scores = self.roll_out(inputs)
        if (scores := self._turn.scores) is not None and len(scores) == len(inputs) and not self.tools:
            batch[ENTROPY_KEY] = scores[..., 1].sum(dim=1) / batch["completion_mask"].sum(dim=1).clamp(min=1)
        return batch, extra_scores

    def _refilled(self, inputs: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        """Logs and multipliers see only the first draw, which no filter has chosen."""
        first = self.draw_rows(inputs, is_logged=True)
        rows, metrics = refill(
            first,
            self.num_generations,
            self.options.refill_rounds,
            lambda examples: self.draw_rows(self.local_rows(examples), is_logged=False),
            self.train_dataset,
            gather_object([[self._next_seed()]])[0],
            self.accelerator.num_processes,
        )
        self.record_metrics(**metrics)
        return self.batch_from(rows), torch.tensor([row.extra_scores for row in first], device=self.accelerator.device)

    def needed_tokens(self, inputs: Batch) -> Tensor | None:
        reads_every_row = self.beta or self.has_entropy_bonus or self.top_entropy_quantile < 1.0
        if reads_every_row or not (self.options.skip_zero_advantages and self.model.training):
            return loss_mask(inputs) if "tool_mask" in inputs else None
        return loss_mask(inputs) & has_advantage(inputs)[:, None]

    def _next_seed(self) -> int:
        """A seed that differs by process and call, and that a resumed run arrives at with no saved state."""
        moment = (self.state.global_step, self.model.training)
        self._draws = Counter({key: count for key, count in self._draws.items() if key[0] == moment[0]})
        self._draws[moment] += 1
        entropy = [self.args.seed, self.accelerator.process_index, *moment, self._draws[moment]]
        return int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def score_completions(self, model: nn.Module, rows: RolloutBatch, **options: Any) -> TokenScores | None:
        settings = ScoringSettings(
            temperature=self.temperature,
            # TRL samples a padded prompt from position 0, but scores it from the end of its padding. We follow it to
            # get its gradients. Beyond TRL there are none to match, so we score the positions that were sampled.
            count_padding=not self._is_beyond_trl,
            entropy_gradient=self.has_entropy_bonus,
            kept=self._copies.kept_outputs(self.state.global_step),
            **options,
        )
        with self.accelerator.autocast():
            # TRL's head knows no grammar, and reads trained token rows even while their adapter is off.
            if not self.rollouts.is_fast("scoring", rows) and not self._is_beyond_trl and not self._has_token_rows:
                return None
            return self.rollouts.score(model, self.accelerator.unwrap_model(model), rows, settings)

    def arrange_micro_batches(self, micro_batches: list[Batch]) -> list[Batch]:
        depends_on_partition = self.loss_type == "bnpo" or self.top_entropy_quantile < 1.0 or self.has_entropy_bonus
        if depends_on_partition or self._pass_depends_on_partition or "scoring" in self.rollouts.fallbacks:
            return micro_batches
        return regroup(micro_batches, self._span)

    @property
    def _pass_depends_on_partition(self) -> bool:
        return self.aux_loss_enabled or rope_limit(causal_lm(self.model))[0] is not None

    @property
    def _span(self) -> int:
        """An optimiser step begins at a multiple of this many micro-batches, in every pass over the rollouts."""
        return math.gcd(self.args.gradient_accumulation_steps, self.args.steps_per_generation)

    def micro_batches_in_a_pass(self, micro_batches: list[Batch]) -> int:
        by_itself = self._pass_depends_on_partition or self.model.config.is_encoder_decoder
        # DeepSpeed counts a backward pass for each.
        if self._span == 1 or by_itself or self.is_deepspeed_enabled:
            return 1
        with self.accelerator.autocast():
            is_fast = self.rollouts.is_fast("scoring", batch_of(micro_batches[0]))
        sizes = {1}
        if is_fast and is_text(micro_batches[0]):
            sizes |= joint_passes(self.rollouts, micro_batches, self._span, count_padding=not self._is_beyond_trl)
        return max(set.intersection(*gather_object([sizes])))

    def extra_scorers(self) -> dict[str, Callable[..., Any]]:
        return {cost.name: cost for cost in self.multipliers.costs}

    def guard(self, name: str, scorer: Any) -> Any:
        return self._guards.guard(name, scorer)

    def on_scored(self, columns: dict[str, list[Any]], rewards: Tensor, extra_scores: Tensor) -> None:
        for kind, names, scores in (
            ("Reward", self.reward_func_names, rewards),
            ("Cost", self.multipliers.names, extra_scores),
        ):
            if scores.isinf().any():
                row, column = scores.isinf().nonzero()[0].tolist()
                sample = describe({key: gather_object(columns[key]) for key in ("prompts", "completions")}, row)
                raise InputError(f"{kind} '{names[column]}' is infinite for {sample}. Return a finite number, or None.")
        for name, count in sum(gather_object([self._guards.nans]), Counter()).items():
            self.record_count(f"nans/{name}", count)
        self._guards.nans.clear()
        self.caches.count(self.model.training)
        if self._held_out is not None:
            rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            self._held_out += gather_object(rows)

    def compute_advantages(self, advantages: Tensor, extra_scores: Tensor) -> Tensor:
        group_size = self.num_generations if self.model.training else self.num_generations_eval
        if kinds := self.options.reward_normalization:
            advantages = self.local_rows(
                component_advantages(self.rollout_rewards, self.reward_weights, kinds, group_size)
            )
        if self.multipliers.costs:
            of_costs = self.local_rows(group_z_scores(extra_scores, group_size))
            advantages = constrained_advantages(advantages, of_costs, self.multipliers.values.to(advantages))
        return advantages

    def on_advantages(self, extra_scores: Tensor) -> None:
        multipliers, costs = self.multipliers, extra_scores
        # Only now: a multiplier that knew this batch would be high just when a rare cost shows, and over-punish it.
        if self.model.training and multipliers.costs:
            multipliers.update(costs)
        self.record_metrics(**multipliers.describe(costs))

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.caches.take())
        super().log(logs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._draws.clear()
        try:
            output = super().train(*args, **kwargs)
        finally:
            self._turn = Turn()
            self._copies.release()
        for message in self.multipliers.unmet_limits().values():
            logger.warning(message)
        return output

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._held_out = None if self.compute_generation_metrics is None else []
        try:
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
            rows = self._held_out
        finally:
            self._held_out = None
        if rows and self.compute_generation_metrics is not None:
            if has_length(dataloader.dataset):
                # With several processes, the last batch is filled up with repeats.
                rows = rows[: len(dataloader.dataset) * self.num_generations_eval]
            metrics = self.compute_generation_metrics(**{key: [row[key] for row in rows] for key in rows[0]})
            if not isinstance(metrics, dict):
                raise InputError(f"`compute_metrics` must return a dict of numbers, not a {type(metrics).__name__}.")
            prefix = f"{metric_key_prefix}_"
            output.metrics.update({prefix + name.removeprefix(prefix): float(value) for name, value in metrics.items()})
        return output

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write TRL's model card, with each cost, its limit and the grammar added."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            source = None if self.grammar is None else self.grammar.source
            extend_card(Path(self.args.output_dir, "README.md"), self.multipliers, source)

    def save_weights(self, folder: Path) -> None:
        patches = []
        if self.is_deepspeed_enabled and "ref" in (adapters := getattr(self.model, "peft_config", {})):
            # ZeRO-3 gathers only the weights that train. A resume copies the reference from the start again anyway.
            save = partial(self.model.save_pretrained, selected_adapters=[name for name in adapters if name != "ref"])
            patches.append((self.model, "save_pretrained", save))
        with patched(patches):
            super().save_weights(folder)
        if self.grammar is not None and self.args.should_save:
            self.grammar.save_pretrained(folder)

    def save_extra_state(self, checkpoint: Path) -> None:
        if self.multipliers.costs and self.args.should_save:
            self.multipliers.save(checkpoint)
        if self.caches.rewards and self.args.should_save:
            self.caches.save(checkpoint)

    def load_extra_state(self, checkpoint: Path) -> None:
        if self.multipliers.costs:
            self.multipliers.load(checkpoint)
        self.caches.load(checkpoint)
