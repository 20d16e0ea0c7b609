"""Playing episodes, with one pass of the model for all that are still going."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from hf_rlft.errors import BrokenModel, InputError
from hf_rlft.online_dt.environments import Environment
from hf_rlft.online_dt.episodes import Episode
from hf_rlft.online_dt.modeling.transformer import OnlineDT
from hf_rlft.runs.processes import map_batches

# Takes which episodes are still going, their observations, their states and their last rewards. Returns their actions.
Act = Callable[[list[int], list[Any], np.ndarray, np.ndarray], np.ndarray]


class Actor:
    """Keeps the latest steps of several episodes that began together, and what is left of their target return.

    Args:
        noise_seeds: One for each episode, to sample its actions with. Without them it takes the likeliest.
    """

    def __init__(
        self, model: OnlineDT, count: int, target_return: float, noise_seeds: Sequence[int | None] | None = None
    ) -> None:
        self.model, self.step = model, 0
        self.remaining = np.full(count, target_return, dtype=np.float64)
        length = model.config.eval_context_length
        self._states = np.zeros((count, length, model.environment.spaces.state_size), np.float32)
        self._actions = np.full((count, length, model.action.size), model.action.low, np.float32)
        self._returns = np.zeros((count, length), np.float32)
        # Spawned, since an environment that is reset with the same seed draws from that seed's own stream.
        self._noise = [np.random.default_rng(seed).spawn(1)[0] for seed in noise_seeds or ()]

    @torch.inference_mode()
    def __call__(self, rows: list[int], observations: Any, states: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        self.remaining[rows] -= rewards
        for history in (self._states, self._actions, self._returns):
            history[:, :-1] = history[:, 1:]
        self._states[rows, -1], self._returns[rows, -1] = states, self.remaining[rows]
        self.step += 1

        length, device = min(self.step, self._returns.shape[1]), self.model.state_mean.device
        seen = (
            torch.from_numpy(own[rows, -length:]).to(device) for own in (self._states, self._actions, self._returns)
        )
        timesteps = torch.arange(self.step - length, self.step, device=device).expand(len(rows), -1)
        policy = self.model.distribution(self.model(*seen, timesteps).logits[:, -1])
        if self._noise:
            noise = np.stack([self._noise[row].standard_normal(self.model.action.size, np.float32) for row in rows])
            chosen = policy.sample(torch.from_numpy(noise).to(device))
        else:
            chosen = policy.mode()
        self._actions[rows, -1] = actions = self.model.decode_actions(chosen).cpu().numpy()
        if not np.isfinite(actions).all():
            raise BrokenModel("The model's actions are not numbers, so its training diverged. Lower `learning_rate`.")
        return actions


def play(model: OnlineDT, seeds: Sequence[int], target_return: float, sample: bool = False) -> list[Episode]:
    """Play an episode from each reset seed, all at once."""
    was_training = model.training
    try:
        actor = Actor(model.eval(), len(seeds), target_return, seeds if sample else None)
        return run_episodes(model.environment, seeds, actor)
    finally:
        model.train(was_training)


def play_shared(
    model: OnlineDT, seeds: Sequence[int], target_return: float, batch_size: int, sample: bool = False
) -> list[Episode]:
    """As `play`, with the batches shared out among the processes. Each gets all the episodes."""
    return map_batches(lambda batch, start: play(model, batch, target_return, sample), seeds, batch_size, model)


def run_episodes(environment: Environment, seeds: Sequence[int], act: Act) -> list[Episode]:
    """Gymnasium's vector environments cannot leave out one that has finished, so these are stepped from a list."""
    spaces, rows = environment.spaces, list(range(len(seeds)))
    steps: list[list[tuple[np.ndarray, np.ndarray, float]]] = [[] for _ in seeds]
    terminated = [False] * len(seeds)
    with ExitStack() as stack:
        envs = [stack.enter_context(environment.make()) for _ in seeds]
        observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        rewards = [0.0] * len(seeds)
        while rows:
            shown = [observations[row] for row in rows]
            states = spaces.states(shown)
            _require_finite(states, environment)
            actions, going = act(rows, shown, states, np.array([rewards[row] for row in rows])), []
            for row, state, action in zip(rows, states, actions, strict=True):
                # A copy, since an environment may change its action in place.
                observations[row], reward, ended, truncated, _ = envs[row].step(spaces.to_action(action.copy()))
                rewards[row], terminated[row] = float(reward), bool(ended)
                steps[row].append((state, action, rewards[row]))
                if not (ended or truncated):
                    going.append(row)
            _require_finite(rewards, environment)
            rows = going
    return list(map(_episode, steps, terminated, seeds))


def _episode(steps: list[tuple[np.ndarray, np.ndarray, float]], terminated: bool, seed: int) -> Episode:
    states, actions, rewards = (np.array(column, np.float32) for column in zip(*steps, strict=True))
    return Episode(states, actions, rewards, terminated, seed)


def _require_finite(values: Any, environment: Environment) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"{environment.id} gave an observation or a reward that is NaN or infinite. Fix it there.")
