"""PPO on batches of episodes."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.geo.acting import AgentPolicy
from hf_rlft.geo.configs import GeoPPOConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks
from hf_rlft.geo.data.tasks import draw_tasks, episode_draws
from hf_rlft.geo.modeling.agent import GeoAgent, GeoAgentOutput
from hf_rlft.geo.rewards import find_reward
from hf_rlft.geo.trainer.base import EpisodeTrainer
from hf_rlft.objectives.ppo import (
    clipped_policy_loss,
    clipped_value_loss,
    explained_variance,
    generalized_advantages,
    whiten,
)
from hf_rlft.trainers.extra_state import ExtraStateTrainer
from hf_rlft.trainers.noting import from_everyone
from hf_rlft.trainers.rates import OwnRatesTrainer

Batch = dict[str, Tensor]


class GeoPPOTrainer(EpisodeTrainer, OwnRatesTrainer, ExtraStateTrainer):
    """Plays a round of episodes, then learns from it for `num_ppo_epochs` × `num_mini_batches` optimiser steps.

    The agent's sight stays as it was pretrained, so its beliefs stay probabilities, and are worked out only once.
    """

    validates_loss = False

    def __init__(self, model: GeoAgent, args: GeoPPOConfig, atlas: Atlas, validation_atlas: Atlas) -> None:
        model.requires_grad_(args.learning_rate > 0)
        model.actor.requires_grad_(True)
        model.critic.requires_grad_(True)
        if model.sight is not None:
            model.sight.requires_grad_(False)
        super().__init__(model, args, atlas, validation_atlas)
        self.reward = find_reward(args.reward)
        self._round: list[Batch] = []
        self._round_number = -1

    def own_rates(self) -> dict[nn.Module, float]:
        return {self.model.actor: self.args.actor_learning_rate, self.model.critic: self.args.critic_learning_rate}

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        decay, steps = self.args.learning_rate_decay, self.args.num_mini_batches * self.args.num_ppo_epochs
        if decay is not None and self.lr_scheduler is None:
            self.lr_scheduler: Any = LambdaLR(optimizer or self.optimizer, lambda step: decay ** (step // steps))
        return super().create_scheduler(num_training_steps, optimizer)

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        batch = self._next_batch(int(inputs["numbers"][0]))
        output, mask = self._score(model, batch), batch["mask"]
        log_probs, old_log_probs = _taken(output, batch)[mask], batch["log_probs"][mask]

        policy_loss = clipped_policy_loss(log_probs, old_log_probs, batch["advantages"][mask], self.args.cliprange)
        value_loss = clipped_value_loss(
            output.state_values[mask], batch["values"][mask], batch["returns"][mask], self.args.cliprange_value
        )
        entropy = -(output.log_probs.exp() * output.log_probs).sum(dim=-1)[mask]
        ratio = (log_probs - old_log_probs).exp()
        self.note(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, ratio=ratio)
        self.note(approx_kl=ratio - 1 - ratio.log(), clip_fraction=(ratio - 1).abs() > self.args.cliprange)
        losses = policy_loss + self.args.vf_coef * value_loss - self.args.entropy_coef * entropy
        return losses.sum() / batch["mean_moves"]

    def _next_batch(self, number: int) -> Batch:
        args = self.args
        size, count = args.train_batch_size, args.num_mini_batches * args.gradient_accumulation_steps
        round_number, place = divmod(number // (size * args.world_size), count * args.num_ppo_epochs)
        if round_number != self._round_number:
            numbers = torch.arange(count * args.world_size * size).view(count, args.world_size, size)
            own = numbers[:, args.process_index].flatten() + round_number * numbers.numel()
            self._round, self._round_number = self._play_round(own), round_number
        return self._round[place % count]

    @torch.no_grad()
    def _play_round(self, numbers: Tensor) -> list[Batch]:
        args = self.args
        draws = episode_draws(args.seed, numbers, 2 + self.model.config.budget)
        tasks = draw_tasks(self.atlas, args.distances, draws[:, :2])
        policy = AgentPolicy(self.model, self.atlas, tasks, draws[:, 2:])
        episodes = policy.play()
        rewards, mask, values = episodes.rewards(self.reward), episodes.mask, policy.state_values

        # The agent knows how many moves are left, so nothing lies beyond its budget to bootstrap from.
        advantages, returns = generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        if args.whiten == "returns":
            returns = whiten(returns, from_everyone(returns[mask]))
            advantages = returns - values
        elif args.whiten == "advantages":
            advantages = whiten(advantages, from_everyone(advantages[mask]))
        all_values, all_returns = from_everyone(values[mask]), from_everyone(returns[mask])
        self.note(reward=rewards.sum(dim=1), success_ratio=episodes.terminated, truncated_ratio=episodes.truncated)
        self.note(reward_std=from_everyone(rewards.sum(dim=1)).std(correction=0))
        self.note(episode_length=episodes.moves, explained_variance=explained_variance(all_values, all_returns))

        columns = {"areas": tasks.areas, "goals": tasks.goals, "cells": episodes.cells[:, :-1], "mask": mask}
        columns |= {"actions": episodes.actions, "log_beliefs": policy.log_beliefs}
        columns |= {"values": values, "advantages": advantages, "returns": returns}
        batches = [
            self._prepare_input({name: column[rows] for name, column in columns.items()})
            for rows in torch.arange(len(numbers)).split(args.train_batch_size)
        ]
        for batch in batches:
            # Scored again as the update will, since the cache rounds differently and the first ratio must be 1.
            batch["log_probs"] = _taken(self._score(self.model, batch), batch)
            # One divisor for the round, so that a move weighs the same in any batch on any process.
            batch["mean_moves"] = torch.tensor(len(all_values) / (len(batches) * args.world_size))
        return batches

    def _score(self, model: nn.Module, batch: Batch) -> GeoAgentOutput:
        areas, cells = batch["areas"].cpu(), batch["cells"].cpu()
        goal = self.atlas.goal_features(Tasks(areas, cells[:, 0], batch["goals"].cpu()))
        shown = self._prepare_input({"goal": goal, "patches": self.atlas.look(areas, cells)})
        return model(**shown, cells=batch["cells"], log_beliefs=batch["log_beliefs"])

    def save_extra_state(self, checkpoint: Path) -> None:
        save_buffer(self._round_path(checkpoint), self._round, self._round_number)

    def load_extra_state(self, checkpoint: Path) -> None:
        self._round, self._round_number = load_buffer(self._round_path(checkpoint), self.args.device)

    def _round_path(self, checkpoint: Path) -> Path:
        return checkpoint / f"rollouts-{self.args.process_index}.safetensors"


def _taken(output: GeoAgentOutput, batch: Batch) -> Tensor:
    return output.log_probs.gather(-1, batch["actions"][..., None]).squeeze(-1)
