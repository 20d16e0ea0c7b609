"""Every use of the private names of TRL's GRPO trainer, turned into hooks with names of our own.

When TRL moves one of these, `tests/test_compat.py` fails with its name, and only this file changes.
"""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, PreTrainedTokenizerBase
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from trl.trainer import grpo_trainer, sft_trainer

from hf_rlft.compat.patching import Patch, patched
from hf_rlft.compat.trl_batches import (
    CANDIDATES_KEY,
    ENTROPY_KEY,
    SAMPLER_KEY,
    Batch,
    batch_of,
    has_advantage,
    join,
    loss_mask,
)
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.objectives.advantages import group_advantages

_TOGETHER_KEY = "scored_together"


class DrawnRow(NamedTuple):
    """A completion with its scores, before TRL has made a batch of it. `generated` is its part of TRL's lists."""

    example: dict[str, Any]
    generated: tuple[Any, ...]
    rewards: list[float]
    extra_scores: list[float]
    has_ended: bool
    has_advantage: bool


class _NeverTooFew(int):
    def __lt__(self, other: int) -> bool:
        return False


@contextmanager
def allowing_one_generation(config: Any) -> Iterator[None]:
    """Around a config's `__post_init__`, for a trainer whose baseline needs no group. TRL asks for 2 or more."""
    if (count := config.num_generations) == 1:
        config.num_generations = _NeverTooFew(1)
    yield
    config.num_generations = count


def loading_models(through: Callable[[Callable[[str], Any], str, object], Any]) -> AbstractContextManager[None]:
    """Around a trainer's `__init__`, to load each model that it is given by name as `through(load, name, options)`."""
    load = grpo_trainer.create_model_from_path

    def load_whole(name: str, **kwargs: Any) -> Any:
        options = {key: kwargs[key] for key in ("revision", "trust_remote_code") if key in kwargs}
        # TRL loads the class that a checkpoint names, which for BART's has no head.
        if AutoConfig.from_pretrained(name, **options).is_encoder_decoder:
            kwargs.setdefault("architecture", AutoModelForSeq2SeqLM)
        return through(partial(load, **kwargs), name, kwargs)

    return patched((module, "create_model_from_path", load_whole) for module in (grpo_trainer, sft_trainer))


def is_encoder_decoder(model: Any, args: Any) -> bool:
    """Whether a trainer's `model`, which may be a name that TRL has yet to load, is an encoder-decoder."""
    if not isinstance(model, str):
        return model.config.is_encoder_decoder
    given = {"trust_remote_code": getattr(args, "trust_remote_code", False)}
    given |= getattr(args, "model_init_kwargs", None) or {}
    options = {key: given[key] for key in ("revision", "trust_remote_code") if key in given}
    return AutoConfig.from_pretrained(model, **options).is_encoder_decoder


class UnloggedMetrics:
    """Lets a checkpoint keep what TRL has gathered towards its next log."""

    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    @property
    def unlogged_metrics(self) -> dict[str, Any]:
        # JSON has no NaN.
        values = {
            name: [None if math.isnan(x) else x for x in series] for name, series in self._metrics["train"].items()
        }
        return {"values": values, "tokens": self._total_train_tokens}

    @unlogged_metrics.setter
    def unlogged_metrics(self, stored: dict[str, Any]) -> None:
        for name, series in stored["values"].items():
            self._metrics["train"][name] = [math.nan if x is None else x for x in series]
        self._total_train_tokens = stored["tokens"]


class GRPOSeams(UnloggedMetrics, trl.GRPOTrainer):
    """TRL's trainer, calling the hooks below. A hook that returns `None` leaves its job to TRL."""

    _train_sampler: Any = None
    _loss_inputs: Batch | None = None
    _micro_batch: Batch | None = None
    _in_a_pass: int | None = None
    _latest_entropy: Tensor | float = math.nan
    _step: int

    # Hooks

    def tokenize_prompts(self, prompts: list[Any]) -> list[list[int]] | None:
        """Return the tokens of the prompts of `rollout_inputs`."""
        return None

    def sample_completions(self, prompt_ids: list[list[int]]) -> list[list[int]] | None:
        raise NotImplementedError

    def sampler_log_probs(self, completion_ids: list[list[int]]) -> list[list[float]] | None:
        """Return those of the completions just sampled, if the loss should correct for the sampler as for vLLM."""
        raise NotImplementedError

    def conversation(self) -> AbstractContextManager[None]:
        """Return a context for the sampling of one batch, through all its turns."""
        raise NotImplementedError

    def on_images(self) -> None:
        """Called for a batch that is more than text, which TRL samples and scores."""
        raise NotImplementedError

    def sample_with_trl(self, prompt_ids: list[list[int]], sample: Callable[[], list[list[int]]]) -> list[list[int]]:
        """Call TRL's sampler, and return its completions or a prefix of each."""
        raise NotImplementedError

    def have_ended(self, prompt_ids: list[list[int]], completion_ids: list[list[int]]) -> list[bool]:
        """Whether each completion ended by itself, and so was not truncated."""
        raise NotImplementedError

    def score_completions(self, model: nn.Module, rows: RolloutBatch, **options: Any) -> TokenScores | None:
        """`options` are fields of `ScoringSettings`."""
        raise NotImplementedError

    def row_grammars(self, micro_batch: Batch | None) -> list[str | None] | None:
        """Return each row's grammar in a micro-batch, or else in `rollout_inputs`, if that varies by row."""
        raise NotImplementedError

    def needed_tokens(self, inputs: Batch) -> Tensor | None:
        """Return the tokens of a micro-batch that can reach the gradient of TRL's loss, if not all of them can."""
        raise NotImplementedError

    def make_rollouts(self, inputs: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        """Return `roll_out`'s batch, and the extra scores of the completions that were sampled for these inputs."""
        raise NotImplementedError

    def extra_scorers(self) -> dict[str, Callable[..., Any]]:
        """Functions that TRL should call as it calls rewards, but keep out of the reward."""
        raise NotImplementedError

    def guard(self, name: str, scorer: Any) -> Any:
        """Return what to call in place of a reward or an extra scorer."""
        raise NotImplementedError

    def on_scored(self, columns: dict[str, list[Any]], rewards: Tensor, extra_scores: Tensor) -> None:
        """See this process's rollouts, and every process's scores, each of shape `(B, K)`."""
        raise NotImplementedError

    def compute_advantages(self, advantages: Tensor, extra_scores: Tensor) -> Tensor:
        """Return an advantage for each row or token, given TRL's for this process and every process's extra scores.

        It may read `rollout_inputs`, `rollout_batch` and `rollout_ended`, which are this process's, and
        `rollout_rewards`, which are every process's. Tensors that it adds to the batch reach the loss.
        """
        raise NotImplementedError

    def on_advantages(self, extra_scores: Tensor) -> None:
        raise NotImplementedError

    def arrange_micro_batches(self, micro_batches: list[Batch]) -> list[Batch]:
        """Rearrange a new batch of rollouts. Each micro-batch has its rows' original places under `row`."""
        raise NotImplementedError

    def micro_batches_in_a_pass(self, micro_batches: list[Batch]) -> int:
        """Return how many consecutive ones to score at once. It must be the same on every process."""
        raise NotImplementedError

    # What the hooks may ask

    @property
    def text_tokenizer(self) -> PreTrainedTokenizerBase:
        return self._tokenizer

    @property
    def has_entropy_bonus(self) -> bool:
        return self._entropy_bonus_enabled

    def record_metrics(self, **metrics: Tensor | float) -> None:
        """Put each value in the next log of training or of evaluation, which shows their mean."""
        for name, value in metrics.items():
            # Widened on the host, since a device may have no float64.
            on_host = value.cpu() if isinstance(value, Tensor) else value
            self._current_metrics[name] += torch.as_tensor(on_host, dtype=torch.float64).flatten().tolist()

    def record_count(self, name: str, count: int) -> None:
        """Add to a sum that the next log shows."""
        self._current_metrics[name][:] = [sum(self._current_metrics[name]) + count]

    @property
    def _current_metrics(self) -> dict[str, list[float]]:
        return self._metrics["train" if self.model.training else "eval"]

    def local_rows(self, gathered: Any) -> Any:
        """Return this process's share of every process's rows, in a tensor or a list."""
        size = len(gathered) // self.accelerator.num_processes
        return gathered[self.accelerator.process_index * size :][:size]

    def tokens_in_a_step(self, in_the_rollouts: Tensor) -> Tensor:
        """Return what to divide a micro-batch's sum over tokens by, for a mean over the optimiser step's tokens."""
        share = self.current_gradient_accumulation_steps / self.args.steps_per_generation if self.model.training else 1
        return in_the_rollouts.clamp(min=1) * share / self.accelerator.num_processes

    def rewards_of(self, completion_ids: list[list[int]]) -> Tensor:
        """Return every process's rewards `(B, K)` for other completions of the latest rollouts' plain-text prompts."""
        completions = self.processing_class.batch_decode(completion_ids, skip_special_tokens=True)
        with patched([(self, "reward_funcs", list(map(self.guard, self.reward_func_names, self.reward_funcs)))]):
            prompts = [row["prompt"] for row in self.rollout_inputs]
            return super()._calculate_rewards(self.rollout_inputs, prompts, completions, completion_ids)

    def roll_out(self, inputs: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        """Sample, reward and score. Return the batch with its advantages, and every process's extra scores."""
        self.rollout_inputs: list[dict[str, Any]] = inputs
        calculate, self._micro_batch = self._calculate_rewards, None

        def note_rewards(*args: Any, **kwargs: Any) -> Tensor:
            # From outside, so as to see what a subclass makes of them.
            self.rollout_rewards: Tensor = calculate(*args, **kwargs)
            return self.rollout_rewards

        with patched([(self, "_calculate_rewards", note_rewards), (self, "mask_truncated_completions", False)]):
            batch = self.rollout_batch = super()._generate_and_score_completions(inputs)
        if self.mask_truncated_completions:
            self._mask_truncated(batch)
        advantages = self.compute_advantages(self._exact_advantages(), self._extra_scores)
        # So that the table of completions shows what was trained on.
        lengths = batch["completion_mask"].sum(dim=1).clamp(min=1)
        of_rows = advantages if advantages.ndim == 1 else advantages.sum(dim=1) / lengths
        logged, everyone = self._logs["advantages"], self.accelerator.gather(of_rows).tolist()
        for back in range(1, min(len(logged), len(everyone)) + 1):
            logged[-back] = everyone[-back]
        return {**batch, "advantages": advantages}, self._extra_scores

    def draw_rows(self, inputs: list[dict[str, Any]], is_logged: bool) -> list[DrawnRow]:
        """As `roll_out`, with no pass of the model to score. Returns every process's rows."""
        generate = self._generate
        generated: list[tuple[Any, ...]] = []

        def note(prompts: list[Any]) -> Any:
            output = generate(prompts)
            generated.extend(zip(prompts, *(part or [None] * len(prompts) for part in output[:6]), strict=True))
            return output

        def unscored(model: nn.Module, ids: Tensor, mask: Tensor, width: int, **kwargs: Any) -> Any:
            return ids.new_zeros(len(ids), width, dtype=torch.float32), None, None

        patches = [(self, "_generate", note), (self, "_get_per_token_logps_and_entropies", unscored)]
        with patched([*patches, *([] if is_logged else self._unlogged())]):
            batch, extra_scores = self.roll_out(inputs)
        columns: tuple[Any, ...] = (
            [{**example, "prompt": row[0]} for example, row in zip(inputs, generated, strict=True)],
            [row[1:] for row in generated],
            *(self.local_rows(scores).tolist() for scores in (self.rollout_rewards, extra_scores)),
            self.rollout_ended.tolist(),
            has_advantage(batch).tolist(),
        )
        return gather_object([DrawnRow(*row) for row in zip(*columns, strict=True)])

    def batch_from(self, rows: list[DrawnRow]) -> Batch:
        """Return what `roll_out` would, had the processes sampled these rows. It logs nothing."""
        own, device = self.local_rows(rows), self.accelerator.device
        parts = [None if part[0] is None else list(part) for part in zip(*(row.generated for row in own), strict=True)]
        self.rollout_ended = torch.tensor([row.has_ended for row in own], device=device)
        self._extra_scores = torch.tensor([row.extra_scores for row in rows], device=device)
        rewards = torch.tensor([row.rewards for row in rows], device=device)
        patches: list[Patch] = [
            (self, "_generate", lambda prompts: (*parts, {}, None, [])),
            (self, "_calculate_rewards", lambda *args: rewards),
            # Their episodes are over, and must not be reset.
            *((self, name, None) for name in ("environment_factories", "environments", "tools")),
        ]
        with patched([*patches, *self._unlogged()]):
            return self.roll_out([row.example for row in own])[0]

    def _unlogged(self) -> list[Patch]:
        return [(self, name, copy.deepcopy(getattr(self, name))) for name in ("_metrics", "_logs")]

    # Corrections to TRL's results

    def _correct_metric(self, name: str, value: float) -> None:
        self._current_metrics[name][-1] = value

    def _exact_advantages(self) -> Tensor:
        """TRL's hold the rounding of each group's mean, which AdamW would make a full step of."""
        size = self.num_generations if self.model.training else self.num_generations_eval
        normalize_first = self.multi_objective_aggregation == "normalize_then_sum"
        advantages, std = group_advantages(
            self.rollout_rewards, self.reward_weights, size, self.scale_rewards, normalize_first
        )
        self._correct_metric("frac_reward_zero_std", float((std <= 1e-8).float().mean()))
        return self.local_rows(advantages)

    def _mask_truncated(self, batch: Batch) -> None:
        for key in batch.keys() & {"completion_mask", "tool_mask"}:
            batch[key] = batch[key] * self.rollout_ended[:, None]
        batch["num_items_in_batch"] = self.accelerator.gather(loss_mask(batch).sum()).sum()

    # TRL's seams

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        if (prompt_ids := self.tokenize_prompts(prompts)) is not None:
            return prompt_ids, None, {}
        return super()._tokenize_prompts(prompts)

    def _generate_single_turn(self, prompt_ids: Any, images: Any, multimodal_fields: Any, *args: Any, **kw: Any) -> Any:
        if images is not None or not all(name.endswith("token_type_ids") for name in multimodal_fields):
            self.on_images()
        elif (completion_ids := self.sample_completions(prompt_ids)) is not None:
            return completion_ids, self.sampler_log_probs(completion_ids), None
        generate = partial(super()._generate_single_turn, prompt_ids, images, multimodal_fields, *args, **kw)
        # Only vLLM gives log-probabilities and candidate sets, and it ends its own completions.
        return generate() if self.use_vllm else (self.sample_with_trl(prompt_ids, lambda: generate()[0]), None, None)

    def _generate(self, prompts: Any) -> Any:
        with self.conversation():
            prompt_ids, completion_ids, tool_mask, *_ = output = super()._generate(prompts)
        # TRL tells a truncated completion by its last token alone.
        self.rollout_ended = torch.tensor(self.have_ended(prompt_ids, completion_ids), device=self.accelerator.device)
        counts = list(map(len, completion_ids) if tool_mask is None else map(sum, tool_mask))
        ended = self.accelerator.gather(self.rollout_ended.long()).bool()
        lengths = self.accelerator.gather(torch.tensor(counts, device=self.accelerator.device)).float()
        self._correct_metric("completions/clipped_ratio", float((~ended).float().mean()))
        terminated = lengths[ended] if ended.any() else lengths.new_zeros(1)
        for kind in ("mean", "min", "max"):
            self._correct_metric(f"completions/{kind}_terminated_length", float(getattr(terminated, kind)()))
        return output

    def _get_per_token_logps_and_entropies(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **extras: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if all(value is None or name == CANDIDATES_KEY for name, value in extras.items()):
            size, width, inputs = batch_size or len(input_ids), logits_to_keep, self._loss_inputs
            router_losses: list[Tensor] = []
            options: dict[str, Any] = {"on_router_loss": router_losses.append} if compute_aux_loss else {}
            if inputs is not None and (needed := self.needed_tokens(inputs)) is not None:
                options["needed"] = needed
            by_row = {"candidates": extras.get(CANDIDATES_KEY), "larks": self.row_grammars(self._micro_batch)}
            rows = RolloutBatch(
                input_ids[:, :-width], attention_mask[:, :-width], input_ids[:, -width:], attention_mask[:, -width:]
            )
            chunks = []
            for chunk in (slice(start, start + size) for start in range(0, len(input_ids), size)):
                of_chunk = {name: values[chunk] for name, values in by_row.items() if values is not None}
                chunks.append(self.score_completions(model, rows.select(chunk), **options, **of_chunk))
            if scored := [chunk for chunk in chunks if chunk is not None]:
                log_probs, entropies, _ = (torch.cat(field) for field in zip(*scored, strict=True))
                if inputs is not None and "needed" in options:
                    log_probs, entropies = self._with_stand_ins(inputs, options["needed"], log_probs, entropies)
                router_loss = torch.stack(router_losses).mean() if router_losses else None
                return log_probs, entropies if compute_entropy else None, router_loss
        return super()._get_per_token_logps_and_entropies(
            model, input_ids, attention_mask, logits_to_keep, batch_size, compute_entropy, compute_aux_loss, **extras
        )

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        extra, count = self.extra_scorers(), len(self.reward_funcs)
        names, scorers = [*self.reward_func_names, *extra], [*self.reward_funcs, *extra.values()]
        with patched(
            [
                (self, "reward_funcs", list(map(self.guard, names, scorers))),
                (self, "reward_func_names", names),
                (self, "reward_processing_classes", self.reward_processing_classes + [None] * len(extra)),
            ]
        ):
            scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        rewards, self._extra_scores = scores[:, :count].contiguous(), scores[:, count:].contiguous()
        columns = {key: [row[key] for row in inputs] for key in inputs[0] if key not in ("prompt", "completion")}
        columns.update(prompts=prompts, completions=completions, completion_ids=completion_ids_list)
        self.on_scored(columns, rewards, self._extra_scores)
        return rewards

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch, extra_scores = self.make_rollouts(inputs)
        self.on_advantages(extra_scores)
        return {**batch, "row": torch.arange(len(batch["advantages"]), device=batch["advantages"].device)}

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        previous = self.__dict__["_buffered_inputs"]
        inputs = super()._prepare_inputs(generation_batch)
        self._micro_batch = self._next_micro_batch(previous) if self.model.training else inputs
        return self._micro_batch

    def _next_micro_batch(self, previous: list[Batch] | None) -> Batch:
        if self.__dict__["_buffered_inputs"] is not previous:
            self._buffered_inputs: list[Batch] = self.arrange_micro_batches(self._buffered_inputs)
            self._in_a_pass = None
        if self._in_a_pass is None:
            own = (
                getattr(type(self), name) is getattr(GRPOSeams, name) for name in ("compute_loss", "_prepare_inputs")
            )
            is_ours = self._has_trls_loss and all(own)
            self._in_a_pass = self.micro_batches_in_a_pass(self._buffered_inputs) if is_ours else 1
        end = self._step % self.args.steps_per_generation + 1
        if self._in_a_pass == 1:
            return self._buffered_inputs[end - 1]
        # The last of them takes the losses of all, since only its backward pass may be the one that reduces gradients.
        together = [] if end % self._in_a_pass else self._buffered_inputs[end - self._in_a_pass : end]
        return {**self._buffered_inputs[end - 1], _TOGETHER_KEY: together}

    @property
    def _has_trls_loss(self) -> bool:
        """A subclass's own loss may read any token's scores."""
        return type(self)._compute_loss is trl.GRPOTrainer._compute_loss

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        if (together := inputs.get(_TOGETHER_KEY)) is None:
            return self._trls_loss(model, inputs, [], *args, **kwargs)
        loss = torch.zeros((), device=self.accelerator.device, requires_grad=True)
        if not together:
            return loss
        rows = batch_of(joined := join(together))
        with patched([(self, "_loss_inputs", joined), (self, "_micro_batch", joined)]):
            ids, mask, width = torch.cat(rows[::2], dim=1), torch.cat(rows[1::2], dim=1), rows.completion_ids.size(1)
            scores: Any = self._get_per_token_logps_and_entropies(
                model, ids, mask, width, compute_entropy=True, sampling_mask=joined.get(CANDIDATES_KEY)
            )
        for batch, *parts in zip(together, *(field.chunk(len(together)) for field in scores[:2]), strict=True):
            own = *(part[:, : batch["completion_ids"].size(1)] for part in parts), None
            scored = (self, "_get_per_token_logps_and_entropies", lambda *args, own=own, **kwargs: own)
            loss = loss + self._trls_loss(model, batch, [scored], *args, **kwargs)
        return loss

    def _knows_its_sampler(self, inputs: Batch) -> bool:
        """TRL's loss does not read what a `rollout_func` gives for log-probabilities, unless vLLM is on."""
        return SAMPLER_KEY in inputs and (self.use_vllm or self.rollout_func is None)

    def _with_stand_ins(
        self, inputs: Batch, needed: Tensor, log_probs: Tensor, entropies: Tensor
    ) -> tuple[Tensor, ...]:
        """Fill in the tokens that were not scored, so that their ratios are 1 and the logged entropy holds."""
        skipped = loss_mask(inputs) & ~needed
        if "old_per_token_logps" in inputs:
            log_probs = torch.where(needed, log_probs, inputs["old_per_token_logps"])
        elif self._knows_its_sampler(inputs):
            log_probs = torch.where(skipped, inputs[SAMPLER_KEY].nan_to_num(), log_probs)
        if needed.any():
            self._latest_entropy = entropies[needed].mean()
        stand_ins = inputs[ENTROPY_KEY][:, None] if ENTROPY_KEY in inputs else self._latest_entropy
        return log_probs, torch.where(skipped, stand_ins, entropies)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # A call that was interrupted has left these in the middle of an optimiser step.
        self._step, self.__dict__["_buffered_inputs"], self._in_a_pass = 0, None, None
        return super().train(*args, **kwargs)

    def _trls_loss(self, model: nn.Module, inputs: Batch, patches: list[Patch], *args: Any, **kwargs: Any) -> Tensor:
        if inputs["advantages"].ndim == 2:
            # TRL has cut the micro-batch's own tensors to its longest completion.
            inputs = {**inputs, "advantages": inputs["advantages"][:, : inputs["completion_mask"].size(1)]}
        patches.append((self, "_loss_inputs", inputs if self._has_trls_loss else None))
        if self._knows_its_sampler(inputs):
            # TRL corrects for its sampler only under vLLM.
            patches.append((self, "use_vllm", True))
        with patched(patches):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        # First, so that it is there when the checkpoint is pushed.
        checkpoint = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        if not self.args.save_only_model:
            is_spent = self._step % (self.args.steps_per_generation * self.num_iterations) == 0
            save_buffer(self._buffer_path(checkpoint), [] if is_spent else self._buffered_inputs, self._step)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self.args.ignore_data_skip:
            return
        if (path := self._buffer_path(Path(checkpoint))).exists():
            self._buffered_inputs, self._step = load_buffer(path, self.accelerator.device)
        # TRL's sampler draws each epoch's order from one generator, which a new process starts afresh.
        for _ in range(int(self.state.epoch or 0) if self._train_sampler is not None else 0):
            next(iter(self._train_sampler), None)

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        self._train_sampler = super()._get_train_sampler(dataset)
        return self._train_sampler

    def _buffer_path(self, checkpoint: Path) -> Path:
        """Named for how it was batched, so that a resume with other batches finds none, and samples anew."""
        args = self.args
        sizes = (args.per_device_train_batch_size, args.gradient_accumulation_steps, args.steps_per_generation)
        layout = "x".join(map(str, (args.world_size, *sizes, self.num_iterations)))
        return checkpoint / f"rollouts-{layout}-{self.accelerator.process_index}.safetensors"
