"""A policy gradient beside the hindsight likelihood, for where relabelling alone stalls.

The likelihood learns from a whole episode's return, which says little of any one action. Yan et al. (NeurIPS 2024,
arXiv 2410.24108) add TD3's gradient for that reason. This adds PPO's, which also serves discrete actions.
`policy_gradient_weight` turns it on.
"""

from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn

from hf_rlft.objectives.ppo import explained_variance, whiten
from hf_rlft.online_dt.configs import OnlineDTTrainingConfig
from hf_rlft.online_dt.data.steps import Steps
from hf_rlft.online_dt.modeling import OnlineDT
from hf_rlft.online_dt.rewards.episodes import Episode

_WIDTH, _BATCH, _RATE = 128, 512, 2e-3
_ROUNDS_REMEMBERED = 3
# The critic's own targets look further ahead than the advantages do.
_TARGET_LAMBDA = 0.95
# Each sweep carries rewards some 20 steps further back.
_FIRST_SWEEPS, _SWEEPS = 8, 2
_FARTHEST_STATE = 10
_STEPS_AT_ONCE = 2048


def discounted_sums(values: np.ndarray, factor: float) -> np.ndarray:
    return lfilter([1], [1, -factor], values[::-1])[::-1].astype(np.float32)


class Critic:
    """The value of a state and its time. It is small, so every process fits the same one, on its CPU.

    Attributes:
        rounds: The episodes of the latest rounds, which it is fitted to.
    """

    def __init__(self, model: OnlineDT, logged: Sequence[Episode], args: OnlineDTTrainingConfig) -> None:
        self.logged, self.args, self.limit = logged, args, model.environment.max_episode_steps
        self.mean, self.std = model.state_mean.cpu().float(), model.state_std.cpu().float()
        values = np.concatenate([discounted_sums(episode.rewards, args.gamma) for episode in logged])
        self.scale = float(np.sqrt(np.square(values).mean())) or 1.0
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(args.seed)
            layers = nn.Linear(len(self.mean) + 1, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, 1)
        self.network = nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU(), layers[2], nn.Flatten(0))
        self.optimizer = torch.optim.Adam(self.network.parameters(), _RATE, fused=True)
        self.rounds: deque[Sequence[Episode]] = deque(maxlen=_ROUNDS_REMEMBERED)

    def judge(self, episodes: Sequence[Episode], round_number: int) -> tuple[Tensor, float]:
        """Return each step's whitened advantage, and the explained variance. Only then learn from the episodes."""
        generator = torch.Generator().manual_seed(hash((self.args.seed, round_number, 1)))
        if not self.rounds:
            self.fit(self.logged, [1.0, *[_TARGET_LAMBDA] * _FIRST_SWEEPS], generator)
        inputs = self.inputs(episodes)
        advantages, values = self.advantages(episodes, inputs, self.args.lam)
        explained = explained_variance(values, values + self.advantages(episodes, inputs, 1.0)[0])
        self.rounds.append(episodes)
        self.fit(list(chain(*self.rounds)), [_TARGET_LAMBDA] * _SWEEPS, generator)
        return whiten(advantages, advantages), float(explained.nan_to_num(0.0))

    def inputs(self, episodes: Sequence[Episode]) -> Tensor:
        columns = Steps(episodes).columns
        states = ((columns["states"] - self.mean) / self.std).clamp(-_FARTHEST_STATE, _FARTHEST_STATE)
        return torch.cat([states, columns["timesteps"][:, None] / self.limit], dim=1)

    @torch.no_grad()
    def advantages(self, episodes: Sequence[Episode], inputs: Tensor, lam: float) -> tuple[Tensor, Tensor]:
        """Return GAE's advantages, and the values, in units of `scale`."""
        values, gamma, parts = torch.cat(list(map(self.network, inputs.split(_STEPS_AT_ONCE)))), self.args.gamma, []
        for episode, own in zip(episodes, values.split(list(map(len, episodes))), strict=True):
            # No state is kept from beyond a time limit, so the last one stands in for it.
            following = np.append(own[1:].numpy(), 0 if episode.terminated else own[-1].item())
            parts.append(discounted_sums(episode.rewards / self.scale + gamma * following - own.numpy(), gamma * lam))
        return torch.from_numpy(np.concatenate(parts)), values

    def fit(self, episodes: Sequence[Episode], lambdas: Sequence[float], generator: torch.Generator) -> None:
        inputs = self.inputs(episodes)
        for lam in lambdas:
            targets = torch.add(*self.advantages(episodes, inputs, lam))
            for rows in torch.randint(len(inputs), (self.args.critic_steps, _BATCH), generator=generator):
                self.optimizer.zero_grad()
                nn.functional.mse_loss(self.network(inputs[rows]), targets[rows]).backward()
                self.optimizer.step()

    def state(self) -> list[dict[str, Any]]:
        return [self.network.state_dict(), *self.optimizer.state_dict()["state"].values()]

    def load_state(self, records: list[dict[str, Any]]) -> None:
        weights, *moments = records
        self.network.load_state_dict(weights)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(enumerate(moments))})


class PlayedSteps:
    """A round's steps as the policy saw them: with the return that it was asked for, and only the context that it had.

    Attributes:
        scores: For each step, its `advantages` and the `log_probs` of its action when it was played.
    """

    def __init__(self, episodes: Sequence[Episode], target_return: float, context_length: int) -> None:
        self.steps, self.context_length = Steps(episodes), context_length
        earned = np.concatenate([episode.rewards.cumsum(dtype=np.float64) - episode.rewards for episode in episodes])
        self.steps.columns["returns_to_go"] = torch.from_numpy(target_return - earned).float()
        self.scores: dict[str, Tensor] = {}

    def batch(self, rows: Tensor) -> dict[str, Tensor]:
        """Return windows that lead up to these steps, each step's place in its window, and its scores."""
        places = self.steps.columns["timesteps"][rows].clamp(max=self.context_length - 1)
        scores = {name: column[rows] for name, column in self.scores.items()}
        return self.steps.windows(rows - places, self.context_length) | {"places": places} | scores

    @torch.no_grad()
    def score(self, model: OnlineDT, advantages: Tensor) -> None:
        batches = (self.batch(rows) for rows in torch.arange(len(self.steps)).split(_STEPS_AT_ONCE))
        log_probs = [
            action_log_probs(model, model, {name: part.to(model.device) for name, part in batch.items()}).cpu()
            for batch in batches
        ]
        self.scores = {"advantages": advantages, "log_probs": torch.cat(log_probs)}


def action_log_probs(wrapped: nn.Module, model: OnlineDT, batch: dict[str, Tensor]) -> Tensor:
    """Return those of a `PlayedSteps.batch`. `wrapped` is the model as the trainer calls it."""
    logits = wrapped(**{name: batch[name] for name in Steps.COLUMNS}).logits
    at = torch.arange(len(logits), device=logits.device), batch["places"]
    return model.distribution(logits[at]).log_prob(model.encode_actions(batch["actions"][at]))
