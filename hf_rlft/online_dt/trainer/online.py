"""The same updates, on a buffer that the policy refills by acting."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch

from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.online_dt.acting import play_shared
from hf_rlft.online_dt.configs import OnlineConfig
from hf_rlft.online_dt.episodes import Episode, Steps
from hf_rlft.online_dt.modeling.saving import Curve
from hf_rlft.online_dt.modeling.transformer import OnlineDT
from hf_rlft.online_dt.replay import ReplayBuffer
from hf_rlft.online_dt.seeds import exploration_seeds
from hf_rlft.online_dt.trainer.offline import OfflineTrainer

_REPLAY = "replay.safetensors"


class OnlineTrainer(OfflineTrainer):
    """Each round plays `episodes_per_round` episodes with sampled actions, then makes `updates_per_round` updates."""

    def __init__(
        self, model: OnlineDT, args: OnlineConfig, episodes: Sequence[Episode], validation_seeds: Sequence[int]
    ) -> None:
        self.buffer = ReplayBuffer(episodes, args.replay_size)
        self.environment_steps = 0
        super().__init__(model, args, self.buffer.episodes, validation_seeds)

    def before_update(self) -> None:
        args, asked = self.args, self.model.config.eval_rtg
        round_number, place = divmod(self.state.global_step, args.updates_per_round)
        if place == 0:
            target = asked + abs(asked) if args.online_rtg is None else args.online_rtg
            seeds = exploration_seeds(args.seed, round_number, args.episodes_per_round)
            episodes = play_shared(self.model, seeds, target, args.eval_batch_size, sample=True)
            self.environment_steps += sum(map(len, episodes))
            self.buffer.add(episodes)
            self.steps = Steps(self.buffer.episodes)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs["environment_steps"] = self.environment_steps
        if "loss" in logs:
            latest = list(self.buffer.episodes)[-self.args.episodes_per_round :]
            logs["reward"] = fmean(episode.total_reward for episode in latest)
            logs["truncated_ratio"] = fmean(not episode.terminated for episode in latest)
            returns = [float(episode.total_reward) for episode in self.buffer.episodes]
            logs["buffer_return"], logs["reward_std"] = fmean(returns), pstdev(returns)
        super().log(logs, *args, **kwargs)

    def curve(self) -> Curve:
        """Return the mean return of each validation, and whether its weights were the ones kept."""
        kept = self.args.load_best_model_at_end and self.state.best_global_step
        return [
            {
                "environment_steps": line["environment_steps"],
                "updates": line["step"],
                "return": line["eval_return"],
                "kept": line["step"] == (kept or self.state.global_step),
            }
            for line in self.state.log_history
            if "eval_return" in line
        ]

    def save_extra_state(self, checkpoint: Path) -> None:
        super().save_extra_state(checkpoint)
        if self.args.should_save:
            save_buffer(checkpoint / _REPLAY, self.buffer.records(), self.environment_steps)

    def load_extra_state(self, checkpoint: Path) -> None:
        super().load_extra_state(checkpoint)
        records, self.environment_steps = load_buffer(checkpoint / _REPLAY, torch.device("cpu"))
        self.buffer.restore(records)
        self.steps = Steps(self.buffer.episodes)
