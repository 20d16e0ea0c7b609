"""PPO for language models: the GRPO trainer's rollouts, rewards and clipped loss, with a value head and GAE."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from trl.models.utils import disable_gradient_checkpointing

from hf_rlft.compat.patching import patched
from hf_rlft.compat.trl_batches import CANDIDATES_KEY, Batch, batch_of, loss_mask
from hf_rlft.data.batches import RolloutBatch, TokenScores
from hf_rlft.errors import InputError
from hf_rlft.objectives.advantages import constrained_advantages, group_z_scores
from hf_rlft.objectives.centering import exact_mean
from hf_rlft.objectives.ppo import clipped_value_loss, explained_variance, generalized_advantages, whiten
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.rollouts.support import causal_lm
from hf_rlft.trainers.base import ExtraPart
from hf_rlft.trainers.configs import PPOConfig
from hf_rlft.trainers.grpo import GRPOTrainer


class PPOTrainer(GRPOTrainer):
    """PPO with the arguments of `GRPOTrainer`, and a `PPOConfig` as `args`.

    1. It samples `num_generations` completions for each prompt.
    2. Each token's reward is −`kl_coef` times its KL to the reference. The last token also gets the weighted sum of the
       reward functions. The loss has no KL term of its own, so the penalty is charged once.
    3. Generalized advantage estimation gives each token an advantage and a return. Advantages are whitened over every
       process's tokens, and are exactly 0 if they agree. The baseline is the value head, so equal rewards give
       advantages until the head has learned them.
    4. Each cost is z-scored in its group, or in the batch if a prompt has one completion, and is weighted by its
       multiplier.
    5. For `num_ppo_epochs` passes, the loss is the clipped policy loss plus `vf_coef` times the clipped value loss.

    The value head is one linear layer on the policy's last hidden states. It starts at zero, and is saved beside the
    model as `value_head.safetensors`. With tools, only the tokens that the policy wrote are steps, so a tool's answer
    neither discounts a reward nor trains the critic. A batch with images is refused.
    """

    def __init__(
        self, model: Any, reward_funcs: Any = None, args: PPOConfig | None = None, *rest: Any, **kwargs: Any
    ) -> None:
        if not isinstance(args := args or PPOConfig(), PPOConfig):
            raise InputError(f"`args` must be an `hf_rlft.PPOConfig`, but is a {type(args).__name__}.")
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        lm = causal_lm(self.model)
        head = lm.get_output_embeddings()
        # Inside the model, so that whatever wraps that also reduces, shards and steps the head.
        self.value_head = ValueHead(getattr(head, "original_module", head).in_features).to(_device_of(head, lm))
        lm.value_head = self.value_head
        self._values: list[Tensor] = []

    def extra_parts(self) -> dict[str, ExtraPart]:
        return {"value_head": ExtraPart(self.value_head, self.args.value_learning_rate)}

    def on_images(self) -> None:
        raise InputError("A batch has images, which PPO does not take. Use GRPO.")

    def needed_tokens(self, inputs: Batch) -> None:
        """The value loss reads every row."""

    def score_completions(self, model: nn.Module, rows: RolloutBatch, **options: Any) -> TokenScores:
        """Also note each token's value: that of the state before it."""
        mask = rows.completion_mask.bool()

        def note_values(states: Tensor) -> Tensor:
            values = self.value_head(states)
            self._values.append(
                values.new_zeros(mask.shape, device=mask.device).masked_scatter(mask, values.to(mask.device))
            )
            return values

        settings = ScoringSettings(
            self.temperature,
            entropy_gradient=self.has_entropy_bonus,
            kept=self._copies.kept_outputs(self.state.global_step),
            **options,
        )
        if model is not self.ref_model:
            settings = replace(settings, other_head=note_values)
        with self.accelerator.autocast():
            return self.rollouts.score(model, self.accelerator.unwrap_model(model), rows, settings)

    @torch.no_grad()
    def compute_advantages(self, advantages: Tensor, extra_scores: Tensor) -> Tensor:
        batch, rewards = self.rollout_batch, self.rollout_rewards
        args, mask = self.args, loss_mask(batch)
        values = self._old_values(batch)
        log_ratios = batch.pop("ref_per_token_logps", batch["old_per_token_logps"]) - batch["old_per_token_logps"]
        kl = mask * (-log_ratios if args.kl_estimator == "k1" else log_ratios.expm1() - log_ratios)

        token_rewards = -args.kl_coef * kl
        last = (mask * torch.arange(mask.size(1), device=mask.device)).amax(dim=1, keepdim=True)
        token_rewards.scatter_add_(1, last, self._scores(rewards)[:, None])
        if args.whiten_rewards:
            token_rewards = whiten(token_rewards, self._gather_masked(token_rewards, mask), shift_mean=False)
        advantages, returns = generalized_advantages(token_rewards, values, mask, args.gamma, args.lam)
        if args.whiten_advantages:
            advantages = whiten(advantages, self._gather_masked(advantages, mask))
        if self.multipliers.costs:
            # With one completion for a prompt, a cost can only be compared with the rest of the batch.
            size = self.num_generations if self.model.training else self.num_generations_eval
            of_costs = self.local_rows(group_z_scores(extra_scores, size if size > 1 else len(extra_scores)))
            advantages = constrained_advantages(advantages, of_costs[:, None], self.multipliers.values.to(advantages))

        batch.update(own_values=values, own_returns=returns)
        fit = explained_variance(self._gather_masked(values, mask), self._gather_masked(returns, mask))
        self.record_metrics(explained_variance=float(fit))
        self.record_metrics(kl=float(self._gather_masked(kl, mask).mean()))
        return advantages * mask

    def _old_values(self, batch: Batch) -> Tensor:
        """Return the values at sampling time, from TRL's pass for the old log-probabilities if it made one."""
        rows, args = batch_of(batch), self.args
        if "old_per_token_logps" not in batch:
            self._values.clear()
            size = args.per_device_train_batch_size if self.model.training else args.per_device_eval_batch_size
            chunks = (slice(start, start + size) for start in range(0, len(rows.prompt_ids), size))
            by_row: dict[str, Any] = {"larks": self.row_grammars(None), "candidates": batch.get(CANDIDATES_KEY)}
            by_row = {name: values for name, values in by_row.items() if values is not None}
            with disable_gradient_checkpointing(self.model, args.gradient_checkpointing_kwargs):
                scores = [
                    self.score_completions(self.model, rows.select(x), **{name: by_row[name][x] for name in by_row})
                    for x in chunks
                ]
            batch["old_per_token_logps"] = torch.cat([of_chunk.log_probs for of_chunk in scores])
        # A pass with the reference adapter may have followed.
        values = torch.cat(self._values)[: len(rows.prompt_ids)]
        self._values.clear()
        return values

    def _scores(self, rewards: Tensor) -> Tensor:
        """Return each row's weighted reward. A row that no reward applies to gets the mean of the others."""
        scores = (rewards * self.reward_weights.to(rewards)).nansum(dim=1)
        unscored = rewards.isnan().all(dim=1)
        scores = self.local_rows(torch.where(unscored, exact_mean(scores[~unscored]).nan_to_num(0.0), scores))
        return scores - (self.args.missing_eos_penalty or 0.0) * ~self.rollout_ended

    def _gather_masked(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return every process's values where its mask is true, in one flat tensor."""
        padded = self.accelerator.pad_across_processes(values[mask], pad_index=torch.inf)
        return (gathered := self.accelerator.gather(padded))[~gathered.isinf()]

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        mask = loss_mask(inputs)
        # TRL has cut the micro-batch's own tensors to its longest completion.
        old_values, returns = (inputs[key][:, : mask.size(1)] for key in ("own_values", "own_returns"))
        with patched([(self, "beta", 0.0)]):
            policy_loss = super().compute_loss(model, inputs, *args, **kwargs)
        errors = clipped_value_loss(self._values.pop(), old_values, returns, self.args.cliprange_value)
        self.record_metrics(value_loss=float(self._gather_masked(errors.detach(), mask).mean()))
        return policy_loss + self.args.vf_coef * (errors * mask).sum() / self.tokens_in_a_step(
            inputs["num_items_in_batch"]
        )


def _device_of(head: nn.Module, lm: Any) -> torch.device:
    """A `device_map` may have put the LM head on another device than the first, or off them all."""
    device = next(head.parameters()).device
    return lm.device if device.type == "meta" else device


class ValueHead(nn.Linear):
    """Starts at zero, so that the first advantages are the rewards', and not noise."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, device="meta")
        self.weight, self.bias = nn.Parameter(torch.zeros(1, width)), nn.Parameter(torch.zeros(1))

    def forward(self, states: Tensor) -> Tensor:
        # Some LMs' states have a few huge entries, which would drown the rest unless squashed. Normalised, a step of
        # Adam then moves a value alike in every model.
        normalized = nn.functional.layer_norm(states.float().asinh(), (self.in_features,)) / self.in_features**0.5
        return super().forward(normalized.to(self.weight)).float().squeeze(-1)
