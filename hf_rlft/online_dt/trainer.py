"""Maximum likelihood on windows of episodes, with the entropy held above a target: first offline, then online."""

import copy
import logging
import math
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import default_data_collator
from transformers.training_args import OptimizerNames

from hf_rlft.data.storage import write_json
from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import turn_off_dropout
from hf_rlft.objectives.duals import Temperature
from hf_rlft.objectives.ppo import clipped_policy_loss
from hf_rlft.online_dt.configs import OfflineDTConfig, OnlineDTTrainingConfig
from hf_rlft.online_dt.data.steps import Steps
from hf_rlft.online_dt.evaluation import CURVE, Curve, measure_episodes, play_shared
from hf_rlft.online_dt.extensions import Critic, PlayedSteps, action_log_probs
from hf_rlft.online_dt.modeling import OnlineDT
from hf_rlft.online_dt.rewards.environment import Environment, EnvSource
from hf_rlft.online_dt.rewards.episodes import (
    ARRAYS,
    EXPLORATION_SEEDS,
    FIRST_HELD_OUT,
    Episode,
    environment_of,
    episodes_of,
    seeds_of,
)
from hf_rlft.runs.results import Measure
from hf_rlft.runs.user_code import asked_for
from hf_rlft.trainers.base import BaseTrainer
from hf_rlft.trainers.lamb import Lamb

logger = logging.getLogger(__name__)

_TEMPERATURE = "temperature.safetensors"
_REPLAY = "replay.safetensors"
_ROUND = "round-{}.safetensors"
_POLICY_GRADIENT = "policy_gradient.safetensors"
# A ratio past e³ is clipped or very rare, and one step with it would swamp its batch.
_MOST_LOG_RATIO = 3.0
_MOST_EPISODES_AT_ONCE = 32
_PLAYED = "played_"
_CPU = torch.device("cpu")


class OfflineDTTrainer(BaseTrainer):
    """Learns from logged episodes which actions go with which return. An evaluation plays new episodes.

    An update's windows and noise follow from the seed and its number, however many passes and processes share it.
    Unlike the published code, this masks padding in the entropy too, drops no logged episode, takes the time limit from
    the environment, and leaves biases and norms without weight decay.

    Args:
        data_collator: Takes a list of windows. Without one, a whole batch is cut at once, which is quicker.
        eval_dataset: The reset seeds of an evaluation. By default, the first of the validation range.
        env: The environment to play in, as an object, a factory or an id. By default, that of the data.
        kwargs: `Trainer`'s, such as `callbacks`.
    """

    OPTIMIZERS_NAME = "optimizers.safetensors"
    config_class = OfflineDTConfig
    validates_loss = False

    def __init__(
        self,
        model: OnlineDT,
        args: OfflineDTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Any = None,
        *,
        env: EnvSource | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        **kwargs: Any,
    ) -> None:
        args = self.checked_args(args or self.config_class("tmp_trainer"))
        self.environment = _choose_environment(model, train_dataset, env)
        _check_entropy(args, self.environment, "args")
        if eval_dataset is None:
            first = FIRST_HELD_OUT["validation"]
            eval_dataset = Dataset.from_dict({"seed": list(range(first, first + args.validation_episodes))})
        self._optimizer_name: str | None = "lamb" if args.uses_lamb else OptimizerNames(args.optim).value
        if optimizers[0] is not None or kwargs.get("optimizer_cls_and_kwargs"):
            self._optimizer_name = None
        elif args.uses_lamb:
            adam = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
            kwargs["optimizer_cls_and_kwargs"] = Lamb, adam
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, optimizers=optimizers, **kwargs)
        target = model.default_target_entropy if args.target_entropy is None else args.target_entropy
        if train_dataset is not None:
            self.use_episodes(logged := episodes_of(train_dataset))
            if args.target_entropy is None and args.entropy_from_data:
                target = model.target_entropy_for(logged)
        self.temperature = Temperature(args.initial_temperature, target, args.temperature_learning_rate)
        self._evaluated_split = eval_dataset
        # The mean negative log-likelihood and entropy of each pass of the update that is under way.
        self._terms: list[Tensor] = []
        self._earlier_updates = 0
        self._earlier_moments: list[dict[str, Tensor]] = []

    def use_episodes(self, episodes: Sequence[Episode]) -> None:
        """Cut the windows from these episodes from now on."""
        self.steps = Steps(episodes)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        start = copy.deepcopy(self.model.state_dict()) if self.args.may_keep_start else None
        output = super().train(*args, **kwargs)
        if start and self._start_is_best:
            stage = Path(self.args.output_dir).name
            logger.warning("%s: Training did not raise the validation return, so the start's weights are kept.", stage)
            self.model.load_state_dict(start)
        return output

    @property
    def _validations(self) -> list[dict[str, Any]]:
        # An evaluation after training may be of the kept weights, or on another split.
        lines = takewhile(lambda line: "train_runtime" not in line, self.state.log_history)
        return [line for line in lines if "eval_return" in line]

    @property
    def _start_is_best(self) -> bool:
        later = [line["eval_return"] for line in self._validations if line["step"]]
        return self.args.may_keep_start and bool(later) and self._validations[0]["eval_return"] > max(later)

    def get_train_dataloader(self) -> DataLoader:
        """It has no workers: a loader that read ahead would miss the episodes that a round adds."""
        if self.train_dataset is None:
            raise InputError('Training needs a `train_dataset`, such as `load_data(...)["train"]`.')
        passes: Any = range(self.args.max_steps * self.args.gradient_accumulation_steps)
        return DataLoader(passes, collate_fn=lambda numbers: self.draw_batch(numbers[0]))

    def draw_batch(self, number: int) -> dict[str, Tensor]:
        """Return this process's windows for a pass, with `noise`, and a `weight` for each step that is 0 on padding."""
        args, length = self.args, self.model.config.context_length
        update, place = divmod(number, args.gradient_accumulation_steps)
        shares, share = args.gradient_accumulation_steps * args.world_size, place * args.world_size + args.process_index
        # Mixed by `hash`, since torch keeps only the low 32 bits of a seed.
        generator = torch.Generator().manual_seed(hash((args.seed, update)))
        starts = self.steps.draw_starts(shares * args.train_batch_size, generator)
        noise = torch.randn(len(starts), length, self.model.action.size, generator=generator)
        mask = self.steps.mask(starts, length)
        # One divisor for the whole update, so that a step weighs the same in any pass on any process.
        batch = {"noise": noise.chunk(shares)[share], "weight": mask.chunk(shares)[share] * (shares / mask.sum())}
        batch |= self.steps.windows(starts.chunk(shares)[share], length)
        if self.data_collator is default_data_collator:
            return batch
        return self.data_collator([{name: batch[name][row] for name in batch} for row in range(args.train_batch_size)])

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = model(**{name: inputs[name] for name in Steps.COLUMNS})
        policy = self.model.distribution(outputs.logits)
        nll = -(policy.log_prob(self.model.encode_actions(inputs["actions"])) * inputs["weight"]).sum()
        entropy = (policy.entropy(inputs["noise"]) * inputs["weight"]).sum()
        self._latest_terms = torch.stack([nll, entropy]).detach()
        loss = nll - self.temperature.value * entropy
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """After the last pass of an update, the temperature moves too."""
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._terms.append(self._latest_terms)
        if len(self._terms) == self.args.gradient_accumulation_steps:
            nll, entropy = self.accelerator.reduce(torch.stack(self._terms).mean(dim=0), "mean").tolist()
            self._terms = []
            self.temperature.update(entropy)
            self.record_metrics(nll=nll, entropy=entropy, temperature=self.temperature.value)
        return loss

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        """A held-out split has seeds and no steps, so `measure` does the work."""
        self._evaluated_split = self.eval_split(eval_dataset)
        return DataLoader([0] * self.args.validation_episodes, self.args.eval_batch_size)  # type: ignore[arg-type]

    def measure(self) -> dict[str, Measure]:
        seeds = seeds_of(self._evaluated_split, self.args.validation_episodes, "validation_episodes")
        episodes = play_shared(self.model, seeds, self.args.eval_batch_size, environment=self.environment)
        return measure_episodes(episodes, self.environment)

    def save_extra_state(self, checkpoint: Path) -> None:
        if self.args.should_save:
            save_buffer(checkpoint / _TEMPERATURE, [self.temperature.state_dict()], self.state.global_step)

    def load_extra_state(self, checkpoint: Path) -> None:
        (state,), _ = load_buffer(checkpoint / _TEMPERATURE, _CPU)
        self.temperature.load_state_dict(state)

    def save_optimizers(self, folder: str | Path) -> None:
        """Save the temperature, the optimiser's moments and the number of updates, for a later trainer."""
        if self.args.should_save:
            moments = self.optimizer.state_dict()["state"] if self.optimizer and self._optimizer_name else {}
            records: list[dict[str, Any]] = [self.temperature.state_dict(), {"optim": self._optimizer_name}]
            records += [moments[index] for index in sorted(moments)]
            save_buffer(Path(folder) / self.OPTIMIZERS_NAME, records, self._earlier_updates + self.state.global_step)

    def load_optimizers(self, folder: str | Path) -> None:
        """Call before `train`, to go on from `save_optimizers`. What was given as `optimizers` is left as it is."""
        if not (path := Path(folder) / self.OPTIMIZERS_NAME).exists():
            raise InputError(f"{path}: the file is missing. Write it with the earlier trainer's `save_optimizers`.")
        (temperature, earlier, *moments), self._earlier_updates = load_buffer(path, _CPU)
        self.temperature.load_state_dict(temperature)
        if earlier["optim"] == self._optimizer_name:
            self._earlier_moments = moments
        else:
            name = earlier["optim"] or "a custom one"
            logger.warning("The optimiser starts afresh, since the earlier stage used another: %s.", name)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if self._earlier_moments:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(enumerate(self._earlier_moments))})
            self._earlier_moments = []
        return optimizer

    def create_scheduler(self, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        is_new = self.lr_scheduler is None
        scheduler = super().create_scheduler(self._earlier_updates + num_training_steps, *args, **kwargs)
        if is_new and self._earlier_updates and isinstance(scheduler, LambdaLR):
            scheduler.last_epoch = self._earlier_updates - 1
            # torch warns of a schedule that moves before its optimiser has.
            with warnings.catch_warnings(action="ignore"):
                scheduler.step()
        return scheduler


class OnlineDTTrainer(OfflineDTTrainer):
    """Each round plays some episodes with sampled actions, then makes `updates_per_round` updates.

    It takes the arguments of `OfflineDTTrainer`, and `train_dataset` fills its buffer. With `policy_gradient_weight`,
    PPO's loss on the latest round joins the likelihood, as TD3's does in Yan et al. (arXiv 2410.24108).

    Attributes:
        buffer: Whole episodes. It starts with the best logged ones, in order of rising return, and loses its first.
        latest: The episodes of the latest round.
        critic, played: For the policy gradient, if there is one.
    """

    config_class = OnlineDTTrainingConfig
    environment_steps = 0
    critic: Critic | None = None
    played: PlayedSteps | None = None

    def use_episodes(self, episodes: Sequence[Episode]) -> None:
        self.buffer = deque(sorted(episodes, key=lambda episode: episode.total_reward), self.args.replay_size)
        self.steps, self.latest = Steps(self.buffer), list(self.buffer)
        if self.args.policy_gradient_weight:
            self.critic = Critic(self.model, episodes, self.args)
            # The policy that is trained must be the one that played.
            turn_off_dropout(self.model)

    @property
    def exploration_target(self) -> float:
        if self.args.online_rtg is not None:
            return self.args.online_rtg
        asked = self.model.config.eval_rtg
        # A policy gradient improves the policy at the return that it played for.
        return asked if self.critic else asked + abs(asked)

    def explore(self, round_number: int) -> None:
        """Play a round's episodes, and add them to the buffer."""
        args, self.latest = self.args, self._play_round(round_number)
        self.environment_steps += sum(map(len, self.latest))
        kept = [*self.buffer, *self.latest]
        if args.replay_keeps == "best":
            kept.sort(key=lambda episode: episode.total_reward)
        self.buffer = deque(kept, args.replay_size)
        self.steps = Steps(self.buffer)
        if self.critic:
            advantages, explained = self.critic.judge(self.latest, round_number)
            self.played = PlayedSteps(self.latest, self.exploration_target, self.model.config.eval_context_length)
            self.played.score(self.model, advantages)
            self.record_metrics(explained_variance=explained)

    def _play_round(self, round_number: int) -> list[Episode]:
        args, generator, episodes = self.args, np.random.default_rng([self.args.seed, round_number]), list[Episode]()
        options = {"target_return": self.exploration_target, "sample": True, "environment": self.environment}
        left = budget = args.steps_per_round or 0
        # A few at a time, since they may last far longer than those before.
        while not episodes or left > budget / 4:
            count = min(round(left / fmean(map(len, episodes or self.latest))), _MOST_EPISODES_AT_ONCE)
            seeds = generator.integers(*EXPLORATION_SEEDS, size=max(count, 1 if episodes else args.episodes_per_round))
            episodes += play_shared(self.model, seeds.tolist(), args.eval_batch_size, **options)
            left = budget - sum(map(len, episodes))
        return episodes

    def draw_batch(self, number: int) -> dict[str, Tensor]:
        """With a policy gradient, also this process's share of some steps of the latest round."""
        args, batch = self.args, super().draw_batch(number)
        if self.played is None:
            return batch
        update, place = divmod(number, args.gradient_accumulation_steps)
        shape = (
            args.gradient_accumulation_steps,
            args.world_size,
            args.train_batch_size * args.played_steps_per_window,
        )
        rows = torch.randint(
            len(self.played.steps), shape, generator=torch.Generator().manual_seed(hash((args.seed, update, 0)))
        )
        return batch | {_PLAYED + name: x for name, x in self.played.batch(rows[place, args.process_index]).items()}

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
        if played := {name.removeprefix(_PLAYED): part for name, part in inputs.items() if name.startswith(_PLAYED)}:
            before = played["log_probs"]
            log_probs = action_log_probs(model, self.model, played).minimum(before + _MOST_LOG_RATIO)
            policy_loss = clipped_policy_loss(log_probs, before, played["advantages"], self.args.cliprange).mean()
            self.record_metrics(policy_loss=policy_loss, approx_kl=(before - log_probs).mean())
            loss = loss + self.args.policy_gradient_weight * policy_loss
        return (loss, outputs) if return_outputs else loss

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # Not in `get_batch_samples`: on a resume, that runs before the global random state is restored.
        round_number, place = divmod(self.state.global_step, self.args.updates_per_round)
        if place == 0:
            if not self._terms:
                self.explore(round_number)
            # The loader drew this update's batches before the round's episodes were played.
            inputs = self.draw_batch(self.state.global_step * self.args.gradient_accumulation_steps + len(self._terms))
        return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs["environment_steps"] = self.environment_steps
        if "loss" in logs:
            logs["reward"] = fmean(episode.total_reward for episode in self.latest)
            logs["truncated_ratio"] = fmean(not episode.terminated for episode in self.latest)
            returns = [float(episode.total_reward) for episode in self.buffer]
            logs["buffer_return"], logs["reward_std"] = fmean(returns), pstdev(returns)
        super().log(logs, *args, **kwargs)

    def curve(self) -> Curve:
        """Return the mean return of each validation, and whether its weights were the ones kept."""
        best = (self.args.load_best_model_at_end and self.state.best_global_step) or self.state.global_step
        return [
            {
                "environment_steps": line["environment_steps"],
                "updates": line["step"],
                "return": line["eval_return"],
                "kept": line["step"] == (0 if self._start_is_best else best),
            }
            for line in self._validations
        ]

    def save_final_model(self, folder: Path) -> None:
        super().save_final_model(folder)
        if self.args.should_save and (curve := self.curve()):
            write_json(folder / CURVE, {"points": curve})

    def save_extra_state(self, checkpoint: Path) -> None:
        super().save_extra_state(checkpoint)
        if self.args.should_save:
            save_buffer(checkpoint / _REPLAY, _as_records(self.buffer), self.environment_steps)
            for age, episodes in enumerate(reversed(self.critic.rounds) if self.critic else [self.latest]):
                save_buffer(checkpoint / _ROUND.format(age), _as_records(episodes), 0)
            if self.critic and self.played:
                save_buffer(
                    checkpoint / _POLICY_GRADIENT, [self.played.scores, *self.critic.state()], len(self.critic.rounds)
                )

    def load_extra_state(self, checkpoint: Path) -> None:
        super().load_extra_state(checkpoint)
        records, self.environment_steps = load_buffer(checkpoint / _REPLAY, _CPU)
        self.buffer = deque(_as_episodes(records), self.args.replay_size)
        self.steps, self.latest = Steps(self.buffer), list(self.buffer)[-self.args.episodes_per_round :]

        def stored_round(age: int) -> list[Episode]:
            return _as_episodes(load_buffer(checkpoint / _ROUND.format(age), _CPU)[0])

        # In the first release's checkpoints, the latest round is the end of the buffer.
        if (checkpoint / _ROUND.format(0)).exists():
            self.latest = stored_round(0)
        if self.critic:
            (scores, *state), rounds = load_buffer(checkpoint / _POLICY_GRADIENT, _CPU)
            self.critic.load_state(state)
            self.critic.rounds.extend(map(stored_round, reversed(range(rounds))))
            self.played = PlayedSteps(self.latest, self.exploration_target, self.model.config.eval_context_length)
            self.played.scores = scores


def _as_records(episodes: Iterable[Episode]) -> list[dict[str, Any]]:
    return [vars(episode) | {name: torch.tensor(getattr(episode, name)) for name in ARRAYS} for episode in episodes]


def _as_episodes(records: list[dict[str, Any]]) -> list[Episode]:
    return [Episode(**record | {name: record[name].numpy() for name in ARRAYS}) for record in records]


def check_recipe(splits: DatasetDict, configs: dict[str, Any]) -> None:
    """Refuse, before any training, a recipe that could not work on its data."""
    environment = environment_of(splits["train"])
    environment.make().close()
    episodes_of(splits["train"])
    for name, config in configs.items():
        if name == "evaluation":
            for split in {"validation", "test"} & splits.keys():
                seeds_of(splits[split], config.episodes, "evaluation.episodes")
            continue
        _check_entropy(config, environment, name)
        if name in ("further_offline", "online") and config.initial_temperature != OfflineDTConfig.initial_temperature:
            raise InputError(f"{name}.initial_temperature: the stage goes on with that of `offline`. Set it there.")
        if config.eval_strategy != "no" or config.eval_on_start:
            seeds_of(splits["validation"], config.validation_episodes, f"{name}.validation_episodes")
    for control in ("further_offline", "from_scratch"):
        if len({configs[name].max_steps for name in (control, "online") if name in configs}) > 1:
            logger.warning("`%s` and `online` differ in `max_steps`, so the first is no fair control.", control)


def _check_entropy(args: OfflineDTConfig, environment: Environment, section: str) -> None:
    action = environment.spaces.action
    # That of a uniform policy. Short of its target for ever, the temperature would grow without end.
    most = sum(map(math.log, action.choices or [2] * action.size))
    if args.target_entropy is not None and args.target_entropy >= most:
        raise InputError(f"{section}.target_entropy: no policy in {environment.id} can pass {most:.3f}. Lower it.")


def _choose_environment(model: OnlineDT, dataset: Dataset | None, env: EnvSource | None) -> Environment:
    chosen = logged = model.environment if dataset is None else environment_of(dataset)
    if env is not None and env not in (logged.source, logged.id):
        with asked_for(env):
            chosen = Environment.describe(env, None, None, logged.reference_scores, logged.max_episode_steps)
    for environment in (logged, chosen):
        if environment.spaces != model.environment.spaces:
            raise InputError(
                f"The spaces of {environment.id} are not those of the model's {model.environment.id}. "
                "Use a model, data and an `env` that have the same observations and actions."
            )
    return chosen
