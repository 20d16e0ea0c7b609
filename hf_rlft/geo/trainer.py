"""Goal-aware supervised pretraining (GASP) on random walks, and PPO.

Episodes are numbered, and all of an episode's randomness follows from the seed and its number.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import StackDataset

from hf_rlft.data.storage import write_text
from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.errors import InputError
from hf_rlft.geo.configs import GASPConfig, GeoPPOConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks, check_distances, draw_tasks, episode_draws, fixed_tasks
from hf_rlft.geo.data.goals import Alteration
from hf_rlft.geo.data.settings import require_same_embedding
from hf_rlft.geo.evaluation.baselines import random_walk
from hf_rlft.geo.evaluation.results import EpisodeMeasure, play_agent
from hf_rlft.geo.modeling import AgentPolicy, GeoAgent, GeoAgentOutput
from hf_rlft.geo.rewards import Episodes, GeoSearchEnv, MoveReward, find_reward
from hf_rlft.objectives.ppo import (
    clipped_policy_loss,
    clipped_value_loss,
    explained_variance,
    generalized_advantages,
    whiten,
)
from hf_rlft.trainers.base import BaseTrainer, gather

logger = logging.getLogger(__name__)

Batch = dict[str, Tensor]
# Takes episodes' numbers, and returns their tasks and a draw from [0, 1) for each move.
DrawEpisodes = Callable[[Tensor], tuple[Tasks, Tensor]]
# The same in every stage and run, so that their validations compare.
_VALIDATION_SEED = 0


class EpisodeTrainer(BaseTrainer):
    """What both trainers share. The arguments that are not listed are `Trainer`'s.

    Args:
        train_dataset: A split from `load_data`. Episodes are drawn afresh on its images.
        eval_dataset: Another split, on whose images every evaluation plays the same episodes.
        env: In place of `train_dataset`: a `GeoSearchEnv`, or a function that makes one. The trainer plays whole
            batches on its areas, with its distances and its reward, and never calls `step`.
        reward: For PPO, in place of `args.reward`: a function or a name.
    """

    def __init__(
        self,
        model: GeoAgent,
        args: Any = None,
        data_collator: Callable[[list[Batch]], Batch] | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | dict[str, Dataset] | None = None,
        *,
        env: GeoSearchEnv | Callable[[], GeoSearchEnv] | None = None,
        reward: str | MoveReward | None = None,
        **kwargs: Any,
    ) -> None:
        args, config = self.checked_args(args), model.config
        if (env is None) == (train_dataset is None):
            raise InputError("The areas to train on come from `train_dataset` or from `env`. Pass exactly one.")
        self.env = None if env is None else _checked_env(env, model, args)
        self.atlas = self.env.atlas if self.env else Atlas.from_dataset(train_dataset, config.grid_size)
        self.distances = self.env.distances if self.env else args.distances
        for name in ("distances", "validation_distances"):
            check_distances(getattr(args, name), config.grid_size, config.budget, name)
        if config.embedding is None:
            model.fit_statistics(self.atlas)
        require_same_embedding(self.atlas.embedding, model.embedding, "The data", "the model's")
        if args.alteration and self.atlas.goal_pictures is None:
            logger.warning("The goals are not altered, since this prepared data holds no pixels. Prepare it again.")
        self.set_up(model, args, reward)

        count = args.max_steps * args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        self.draw_episodes = partial(
            _draw_episodes, self.atlas, self.distances, args.alteration, args.seed, config.budget
        )
        episodes = self.episode_dataset(self.atlas, count, self.draw_episodes)
        self._validation_images = None
        super().__init__(model, args, data_collator, episodes, eval_dataset, **kwargs)

    def set_up(self, model: GeoAgent, args: Any, reward: str | MoveReward | None) -> None:
        """Choose which weights train, and refuse the settings that this trainer could not honour."""
        raise NotImplementedError

    def episode_dataset(self, atlas: Atlas, count: int, draw: DrawEpisodes) -> Any:
        """Return a dataset with an example for each of `count` episodes."""
        raise NotImplementedError

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if (images := self.eval_split(eval_dataset)) is not self._validation_images:
            atlas, distances = self.model.atlas_of(images), self.args.validation_distances or self.distances
            tasks = fixed_tasks(atlas, distances, self.args.validation_episodes, _VALIDATION_SEED)
            tasks = atlas.altered(tasks, self.args.alteration, _VALIDATION_SEED, torch.arange(len(tasks)))
            self._validation = atlas, tasks
            self._validation_images = images
        atlas, tasks = self._validation
        draw = partial(_fixed_episodes, tasks, self.model.config.budget)
        return super().get_eval_dataloader(self.episode_dataset(atlas, len(tasks), draw))

    def measure(self) -> dict[str, EpisodeMeasure]:
        outcomes = play_agent(self.model, *self._validation, self.args.eval_batch_size)
        if self.args.logged_trajectories and self.args.should_save:
            path = Path(self.args.output_dir) / f"trajectories-{self.state.global_step}.jsonl"
            write_text(path, outcomes.trajectories(self.args.logged_trajectories))
        return outcomes.measures()


def _checked_env(given: Any, model: GeoAgent, args: Any) -> GeoSearchEnv:
    env = given() if callable(given) else given
    if any(getattr(type(env), name, None) is not getattr(GeoSearchEnv, name) for name in ("reset", "step")):
        raise InputError(
            f"`env` is a {type(env).__name__}. Pass a plain `GeoSearchEnv`: episodes are played in batches, so the "
            "`reset` and `step` of a wrapper or a subclass would never be called."
        )
    for name, value in {"grid_size": env.atlas.grid.size, "budget": env.budget}.items():
        if value != (built := getattr(model.config, name)):
            raise InputError(f"`env` has `{name}={value}`, but the agent was built for {built}. Make them the same.")
    if args.distances is not None and list(args.distances) != list(env.distances or ()):
        raise InputError(f"`env` has `distances={env.distances}`, but `args` has {args.distances}. Set them in `env`.")
    return env


def _draw_episodes(
    atlas: Atlas, distances: Any, alteration: Alteration, seed: int, budget: int, numbers: Tensor
) -> tuple[Tasks, Tensor]:
    draws = episode_draws(seed, numbers, 2 + budget)
    return atlas.altered(draw_tasks(atlas, distances, draws[:, :2]), alteration, seed, numbers), draws[:, 2:]


def _fixed_episodes(tasks: Tasks, budget: int, numbers: Tensor) -> tuple[Tasks, Tensor]:
    return tasks[numbers], episode_draws(_VALIDATION_SEED, numbers, budget)


@dataclass
class RandomWalks:
    """A dataset of random walks, each labelled with its goal's cell and with the moves that near it."""

    atlas: Atlas
    count: int
    draw: DrawEpisodes
    with_neighbours: bool = False

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, number: int) -> Batch:
        return self.__getitems__([range(self.count)[number]])[0]

    def __getitems__(self, numbers: list[int]) -> list[Batch]:
        atlas, (tasks, draws) = self.atlas, self.draw(torch.tensor(numbers))
        walks = Episodes(atlas.grid, draws.size(1), tasks.starts, tasks.goals).play(random_walk(draws))
        cells, goals = walks.cells[:, :-1], tasks.goals[:, None].expand(-1, walks.budget)
        columns = {"goal": atlas.goal_features(tasks), "patches": atlas.look(tasks.areas, cells), "cells": cells}
        columns |= {"best_actions": atlas.grid.best_actions(cells, goals).float(), "goals": goals, "mask": walks.mask}
        if self.with_neighbours:
            columns["neighbours"] = atlas.look(tasks.areas, atlas.grid.neighbours[tasks.goals])
            columns["is_neighbour"] = atlas.grid.legal[tasks.goals]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class GASPTrainer(EpisodeTrainer):
    """Along random walks, teaches the actor the moves that near the goal, and the agent's sight the goal's cell.

    Both are labels only, and no reward is used. Unlike the published code, this trains the actor itself, so PPO starts
    from that policy. Walks last the whole budget or end at the goal, since a walk's prefixes are the shorter walks.

    It takes `Trainer`'s arguments. The datasets are splits from `load_data`, and `env` may replace `train_dataset`, as
    for `GeoPPOTrainer`. A `data_collator` gets the labelled walks.
    """

    config_class = GASPConfig

    def set_up(self, model: GeoAgent, args: GASPConfig, reward: str | MoveReward | None) -> None:
        if reward is not None:
            raise InputError("Pretraining uses no reward. Pass `reward` to `GeoPPOTrainer`.")
        for name, value in args.agent_settings.items():
            value = min(value, max(0, model.config.edge_depth - 2)) if name == "max_shift" else value
            if value not in (getattr(GASPConfig, name), getattr(model.config, name)):
                raise InputError(f"`args` has `{name}={value}`, but the agent has not. Give it to `from_dataset`.")
        self.with_neighbours = bool(args.direction_weight) and model.sight is not None
        model.requires_grad_(True).critic.requires_grad_(False)

    def episode_dataset(self, atlas: Atlas, count: int, draw: DrawEpisodes) -> RandomWalks:
        return RandomWalks(atlas, count, draw, self.with_neighbours)

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        output = model(inputs["goal"], inputs["patches"], inputs["cells"], neighbours=inputs.get("neighbours"))
        labels = inputs["best_actions"]
        actions = functional.binary_cross_entropy_with_logits(output.logits, labels, reduction="none").mean(dim=-1)
        beliefs = -output.log_beliefs.gather(-1, inputs["goals"][..., None])[..., 0] * (self.model.sight is not None)
        # Means over the padding too, so that every walk's moves weigh the same in any batch on any process.
        action_loss, belief_loss = (actions * inputs["mask"]).mean(), (beliefs * inputs["mask"]).mean()
        if model.training:
            self.record_metrics(action_loss=action_loss, belief_loss=belief_loss)
        if output.direction_logits is None:
            return action_loss + belief_loss
        # Only one patch in eight of a walk lies beside the goal. From each neighbour, the way back is the opposite one.
        surprises = -output.direction_logits.log_softmax(dim=-1).roll(2, dims=-1).diagonal(dim1=1, dim2=2)
        direction_loss = (surprises * inputs["is_neighbour"]).mean()
        if model.training:
            self.record_metrics(direction_loss=direction_loss)
        return action_loss + belief_loss + self.args.direction_weight * direction_loss

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Any:
        return self.compute_loss(model, inputs), None, None


class GeoPPOTrainer(EpisodeTrainer):
    """Plays a round of episodes, then learns from it for `num_ppo_epochs` × `num_mini_batches` optimiser steps.

    The agent's sight stays as it was pretrained, so its beliefs stay probabilities, and are worked out only once.

    It takes `Trainer`'s arguments, with splits from `load_data` as the datasets, and two more. `reward` is a function
    or a name. `env`, in place of `train_dataset`, is a `GeoSearchEnv` or a function that makes one. The trainer takes
    its areas, distances and reward, and plays whole batches itself, so it refuses a wrapper or an overridden `step`.

    These differ from the published code. Moves off the grid are masked in the update too, so the first probability
    ratio is exactly 1. "Nearer" compares two Manhattan distances. A return ends with its episode, and nothing is
    bootstrapped when the moves run out. Training uses the full budget, and a distance that cannot be reached is
    refused.
    """

    config_class = GeoPPOConfig
    validates_loss = False

    def set_up(self, model: GeoAgent, args: GeoPPOConfig, reward: str | MoveReward | None) -> None:
        named = None if args.reward == GeoPPOConfig.reward else args.reward
        given = [find_reward(source) for source in (reward, self.env and self.env.reward, named) if source is not None]
        if any(other != given[0] for other in given):
            raise InputError("`reward`, `env` and `args.reward` do not name the same reward. Give it in one place.")
        self.reward = given[0] if given else find_reward(args.reward)
        model.requires_grad_(args.learning_rate > 0)
        model.actor.requires_grad_(True)
        model.critic.requires_grad_(True)
        if model.sight is not None:
            model.sight.requires_grad_(False)
        self._round: list[Batch] = []
        self._round_number = -1

    def episode_dataset(self, atlas: Atlas, count: int, draw: DrawEpisodes) -> Any:
        # Only the episodes' numbers, since `training_step` plays them with the policy of that moment.
        return StackDataset(number=range(count))  # type: ignore[arg-type]

    def parameter_groups(self) -> dict[nn.Module, float]:
        return {self.model.actor: self.args.actor_learning_rate, self.model.critic: self.args.critic_learning_rate}

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        decay, steps = self.args.learning_rate_decay_per_round, self.args.num_mini_batches * self.args.num_ppo_epochs
        if decay is not None and self.lr_scheduler is None:
            self.lr_scheduler: Any = LambdaLR(optimizer or self.optimizer, lambda step: decay ** (step // steps))
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        # A round is scored in the mode of the update, also just after an evaluation.
        model.train()
        batch = self._next_batch(int(inputs["number"][0]))
        return super().training_step(model, self._with_pictures(batch), *args, **kwargs)

    def compute_loss(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        (output, log_probs), mask = _score(model, inputs), inputs["mask"]
        log_probs, old_log_probs = log_probs[mask], inputs["log_probs"][mask]

        policy_loss = clipped_policy_loss(log_probs, old_log_probs, inputs["advantages"][mask], self.args.cliprange)
        value_loss = clipped_value_loss(
            output.state_values[mask], inputs["values"][mask], inputs["returns"][mask], self.args.cliprange_value
        )
        entropy = -(output.log_probs.exp() * output.log_probs).sum(dim=-1)[mask]
        ratio = (log_probs - old_log_probs).exp()
        self.record_metrics(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy, ratio=ratio)
        self.record_metrics(approx_kl=ratio - 1 - ratio.log(), clip_fraction=(ratio - 1).abs() > self.args.cliprange)
        losses = policy_loss + self.args.vf_coef * value_loss - self.args.entropy_coef * entropy
        return losses.sum() / inputs["mean_moves"]

    def _next_batch(self, number: int) -> Batch:
        args = self.args
        size, count = args.train_batch_size, args.num_mini_batches * args.gradient_accumulation_steps
        round_number, place = divmod(number // (size * args.world_size), count * args.num_ppo_epochs)
        if round_number != self._round_number:
            numbers = torch.arange(count * args.world_size * size).view(count, args.world_size, size)
            local_numbers = numbers[:, args.process_index].flatten() + round_number * numbers.numel()
            self._round, self._round_number = self._play_round(local_numbers), round_number
        return self._round[place % count]

    @torch.no_grad()
    def _play_round(self, numbers: Tensor) -> list[Batch]:
        args, (tasks, draws) = self.args, self.draw_episodes(numbers)
        policy = AgentPolicy(self.model, self.atlas, tasks, draws)
        episodes = policy.play()
        rewards, mask, values = episodes.rewards(self.reward), episodes.mask, policy.state_values

        # The agent knows how many moves are left, so nothing lies beyond its budget to bootstrap from.
        advantages, returns = generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        if args.whiten == "returns":
            returns = whiten(returns, gather(returns[mask]))
            advantages = returns - values
        elif args.whiten == "advantages":
            advantages = whiten(advantages, gather(advantages[mask]))
        all_values, all_returns = gather(values[mask]), gather(returns[mask])
        self.record_metrics(reward=rewards.sum(dim=1), reward_std=gather(rewards.sum(dim=1)).std(correction=0))
        self.record_metrics(success_ratio=episodes.terminated, truncated_ratio=episodes.truncated)
        self.record_metrics(episode_length=episodes.moves)
        self.record_metrics(explained_variance=explained_variance(all_values, all_returns))

        columns = {"areas": tasks.areas, "goals": tasks.goals, "cells": episodes.cells[:, :-1], "mask": mask}
        columns |= {"actions": episodes.actions, "log_beliefs": policy.log_beliefs}
        columns |= {"values": values, "advantages": advantages, "returns": returns}
        columns |= {} if tasks.changes is None else {"changes": tasks.changes}
        batches = [
            send_to_device({name: column[rows] for name, column in columns.items()}, args.device)
            for rows in torch.arange(len(numbers)).split(args.train_batch_size)
        ]
        for batch in batches:
            # Scored again as the update will, since the cache rounds differently and the first ratio must be 1.
            batch["log_probs"] = _score(self.model, self._with_pictures(batch))[1]
            # One divisor for the round, so that a move weighs the same in any batch on any process.
            batch["mean_moves"] = torch.tensor(len(all_values) / (len(batches) * args.world_size))
        return batches

    def _with_pictures(self, batch: Batch) -> Batch:
        """A round keeps cells and not their features, which would make it and each checkpoint far larger."""
        areas, cells = batch["areas"].cpu(), batch["cells"].cpu()
        changes = batch["changes"].cpu() if "changes" in batch else None
        goal = self.atlas.goal_features(Tasks(areas, cells[:, 0], batch["goals"].cpu(), changes=changes))
        return batch | send_to_device({"goal": goal, "patches": self.atlas.look(areas, cells)}, self.args.device)

    def save_extra_state(self, checkpoint: Path) -> None:
        save_buffer(self._round_path(checkpoint), self._round, self._round_number)

    def load_extra_state(self, checkpoint: Path) -> None:
        self._round, self._round_number = load_buffer(self._round_path(checkpoint), self.args.device)

    def _round_path(self, checkpoint: Path) -> Path:
        return checkpoint / f"rollouts-{self.args.process_index}.safetensors"


def _score(model: nn.Module, batch: Batch) -> tuple[GeoAgentOutput, Tensor]:
    """Return the agent's output, and the log-probabilities of the actions that were taken."""
    output = model(**{name: batch[name] for name in ("goal", "patches", "cells", "log_beliefs")})
    return output, output.log_probs.gather(-1, batch["actions"][..., None]).squeeze(-1)
