"""A causal transformer over returns-to-go, states and actions, the policy at its head, and acting with it.

Actions and noise have shape `(..., A)`, and densities are summed over `A`. Each sample is a function of standard normal
noise that the caller draws, so it is the same on any device or process.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2Config, GPT2Model, PreTrainedConfig, initialization
from transformers.utils import ModelOutput

from hf_rlft.errors import BrokenModel
from hf_rlft.models.saving import SystemModel
from hf_rlft.online_dt.configs import AUTO, ModelKeys
from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.online_dt.rewards.episodes import Episode, environment_of, episodes_of, lasting_return, run_episodes

_EPSILON = 1e-6
_EDGE = 1 - 1e-6
_LOG_STD_RANGE, _CLIPPED_LOG_STD_RANGE = (-5.0, 2.0), (-4.0, 0.5)
_UNIT_ENTROPY = math.log(2 * math.pi * math.e) / 2
_FAR_TAIL = 5.0
# With more of the logged actions than this on a bound, they were clipped.
_CLIPPED_SHARE = 0.01
# Of the logged actions' spread. Where that is 0.6, as in MuJoCo's tasks, this gives the paper's −1 a dimension.
_EXPLORATION_SPREAD = 0.15


class SquashedGaussian:
    """tanh(u) with u ~ N(μ, σ²), over (−1, 1)."""

    def __init__(self, mean: Tensor, unbounded_log_std: Tensor) -> None:
        least, most = _LOG_STD_RANGE
        self.mean, self.log_std = mean, least + (most - least) / 2 * (unbounded_log_std.tanh() + 1)

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def sample(self, noise: Tensor) -> Tensor:
        return (self.mean + self.log_std.exp() * noise).tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        unsquashed = actions.clamp(-_EDGE, _EDGE).atanh()
        return self._log_prob(unsquashed, (unsquashed - self.mean) / self.log_std.exp())

    def entropy(self, noise: Tensor) -> Tensor:
        """Estimate it from one reparameterised sample, which never goes through tanh and back: that would saturate."""
        return -self._log_prob(self.mean + self.log_std.exp() * noise, noise)

    def _log_prob(self, unsquashed: Tensor, standardised: Tensor) -> Tensor:
        gaussian = -standardised.square() / 2 - self.log_std - math.log(2 * math.pi) / 2
        log_slope = 2 * (math.log(2) - unsquashed - functional.softplus(-2 * unsquashed))
        return (gaussian - log_slope).sum(dim=-1)


class ClippedGaussian:
    """u ~ N(μ, σ²), clipped to [−1, 1]. An action on a bound has the probability of the whole tail beyond it.

    To `SquashedGaussian` such an action is an outlier at infinity, which it can only fit with a σ that ruins its play.
    """

    def __init__(self, mean: Tensor, unbounded_log_std: Tensor) -> None:
        least, most = _CLIPPED_LOG_STD_RANGE
        self.mean, self.log_std = mean, least + (most - least) / 2 * (unbounded_log_std.tanh() + 1)

    def mode(self) -> Tensor:
        return self.mean.clamp(-1, 1)

    def sample(self, noise: Tensor) -> Tensor:
        return (self.mean + self.log_std.exp() * noise).clamp(-1, 1)

    def log_prob(self, actions: Tensor) -> Tensor:
        standardised = (actions - self.mean) / self.log_std.exp()
        within = -standardised.square() / 2 - self.log_std - math.log(2 * math.pi) / 2
        beyond = _log_tail(standardised * actions.sign())
        return torch.where(actions.abs() >= _EDGE, beyond, within).sum(dim=-1)

    def entropy(self, noise: Tensor) -> Tensor:
        """That before clipping, so it needs none of the noise."""
        return (self.log_std + _UNIT_ENTROPY).sum(dim=-1)


def _log_tail(standardised: Tensor) -> Tensor:
    """log P(u > x) for a standard normal u. A Mac's GPU has no `log_ndtr`, and `erfc` underflows far out."""
    near, far = standardised.clamp(max=_FAR_TAIL), standardised.clamp(min=_FAR_TAIL)
    return (torch.erfc(near / math.sqrt(2)) / 2).log() - (far.square() - _FAR_TAIL**2) / 2 - (far / _FAR_TAIL).log()


class Categoricals:
    """An independent choice for each dimension of the action, numbered from 0."""

    def __init__(self, logits: Tensor, choices: list[int]) -> None:
        self.log_probs = [part.log_softmax(dim=-1) for part in logits.split(choices, dim=-1)]

    def mode(self) -> Tensor:
        return torch.stack([part.argmax(dim=-1) for part in self.log_probs], dim=-1)

    def sample(self, noise: Tensor) -> Tensor:
        uniform = torch.special.ndtr(noise).split(1, dim=-1)
        passed = [part.exp().cumsum(dim=-1)[..., :-1] < u for part, u in zip(self.log_probs, uniform, strict=True)]
        return torch.stack([part.sum(dim=-1) for part in passed], dim=-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        taken = [part.gather(-1, index) for part, index in zip(self.log_probs, actions.split(1, dim=-1), strict=True)]
        return torch.cat(taken, dim=-1).sum(dim=-1)

    def entropy(self, noise: Tensor) -> Tensor:
        """It is exact, so needs none of the noise."""
        log_probs = torch.cat(self.log_probs, dim=-1)
        return -(log_probs.exp() * log_probs).sum(dim=-1)


class OnlineDTConfig(PreTrainedConfig):
    """The config of `OnlineDT`, whose keys are those of the `offline` stage.

    `environment` is `Environment.describe(env).to_json()`.
    """

    model_type = "hf_rlft_online_dt"

    format_version: int = 1
    environment: str = ""
    hidden_size: int = 512
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    dropout: float | int = 0.1
    ordering: bool = False
    context_length: int = 20
    eval_context_length: int = 5
    return_scale: float | int = 0.001
    eval_rtg: float | int = 0.0
    action_head: str = "tanh"


@dataclass
class OnlineDTOutput(ModelOutput):
    """`logits` has a row for each step, which `OnlineDT.distribution` reads."""

    logits: Tensor


class _NoPositions(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        return positions.new_zeros(())


class _Head(nn.Linear):
    """Marks a layer whose weights start orthogonal."""


class OnlineDT(SystemModel):
    """A GPT-2 over returns-to-go, states and actions, with a policy at its head. Make one with `from_dataset`.

    It takes everything in the environment's own units, and holds the statistics that scale them. Unlike the published
    model, each dimension of an action spans its own bounds, discrete actions have a categorical head, and a number of
    the state that never moves in the data is not scaled.
    """

    config_class = OnlineDTConfig
    system = "online_dt"
    main_input_name = "states"
    supports_gradient_checkpointing = True
    state_mean: Tensor
    state_std: Tensor
    action_low: Tensor
    action_high: Tensor

    def __init__(self, config: OnlineDTConfig) -> None:
        super().__init__(config)
        self.environment = Environment.from_json(config.environment)
        width, state_size = config.hidden_size, self.environment.spaces.state_size
        self.action = action = self.environment.spaces.action
        self.register_buffer("state_mean", torch.zeros(state_size))
        self.register_buffer("state_std", torch.ones(state_size))
        self.register_buffer("action_low", torch.tensor(action.low))
        self.register_buffer("action_high", torch.tensor(action.high))

        action_width = sum(action.choices) or action.size
        self.embed_return = nn.Linear(1, width)
        self.embed_state = nn.Linear(state_size, width)
        self.embed_action = nn.Linear(action_width, width)
        self.embed_ordering = nn.Embedding(self.environment.max_episode_steps, width) if config.ordering else None
        self.norm = nn.LayerNorm(width)
        self.backbone = GPT2Model(
            GPT2Config(
                n_embd=width,
                n_layer=config.num_hidden_layers,
                n_head=config.num_attention_heads,
                activation_function="relu",
                **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.dropout),
                **dict.fromkeys(("vocab_size", "n_positions"), 1),
                **dict.fromkeys(("bos_token_id", "eos_token_id")),
                use_cache=False,
            )
        )
        # There are no words, and no positions but `ordering`. Tables that were merely frozen would thaw on loading.
        self.backbone.wte, self.backbone.wpe = nn.Identity(), _NoPositions()
        self.heads = nn.ModuleList(_Head(width, action_width) for _ in range(1 if action.discrete else 2))
        self.post_init()

    @classmethod
    def from_dataset(cls, dataset: Dataset, **settings: Any) -> Self:
        """Return a new model whose spaces, scales and target return suit a split. `settings` are `ModelKeys`."""
        keys, environment, episodes = ModelKeys(**settings), environment_of(dataset), episodes_of(dataset)
        returns = [episode.total_reward for episode in episodes]
        extends = vars(keys).pop("extend_eval_rtg")
        best = lasting_return(episodes, environment.max_episode_steps) if extends else max(returns)
        keys.eval_rtg = best if keys.eval_rtg is None else keys.eval_rtg
        keys.return_scale = keys.return_scale or 1 / (max(map(abs, [*returns, keys.eval_rtg])) or 1)
        model = cls(OnlineDTConfig(environment=environment.to_json(), **vars(keys)))
        model.environment = environment
        model.fit_statistics(torch.from_numpy(np.concatenate([episode.states for episode in episodes])))
        if keys.action_head == AUTO:
            on_a_bound = (model.encoded_actions_of(episodes).abs() >= _EDGE).float().mean()
            model.config.action_head = (
                "clipped" if on_a_bound > _CLIPPED_SHARE and not model.action.discrete else "tanh"
            )
        return model

    def untrained_copy(self, **changes: Any) -> Self:
        """Return a model with new weights, and with this one's statistics and its config but for `changes`."""
        model = type(self)(OnlineDTConfig(**self.config.to_dict() | changes))
        model.environment, model.state_mean, model.state_std = self.environment, self.state_mean, self.state_std
        return model

    @property
    def manifest_version(self) -> int:
        return 6 if self.config.action_head == "clipped" else 1

    def initialize_module(self, module: nn.Module) -> None:
        if isinstance(module, _Head):
            initialization.orthogonal_(module.weight)
            initialization.zeros_(module.bias)
        elif isinstance(module, nn.Linear | nn.Embedding):
            # As torch starts them. With transformers' zero bias, the norm would erase the size of a return.
            module.reset_parameters()
        else:
            self.initialize_as_transformers_does(module)

    def fit_statistics(self, states: Tensor) -> None:
        std, mean = torch.std_mean(states, dim=0, correction=0)
        self.state_mean.copy_(mean)
        # A number that never moves in the data may well move online, and would then be magnified a million times.
        self.state_std.copy_(torch.where(std < _EPSILON, 1.0, std + _EPSILON))

    @property
    def default_target_entropy(self) -> float:
        return 0.3 * sum(map(math.log, self.action.choices)) if self.action.discrete else -float(self.action.size)

    def target_entropy_for(self, episodes: Sequence[Episode]) -> float:
        """As `default_target_entropy`, for the part of the action space that these episodes use."""
        actions = self.encoded_actions_of(episodes)
        if self.action.discrete:
            return 0.3 * sum(float(torch.special.entr(x.bincount() / len(x)).sum()) for x in actions.unbind(dim=1))
        spreads = (_EXPLORATION_SPREAD * actions.std(dim=0, correction=0)).clamp(min=0.02)
        return float((spreads.log() + _UNIT_ENTROPY).sum())

    def encoded_actions_of(self, episodes: Sequence[Episode]) -> Tensor:
        actions = torch.from_numpy(np.concatenate([episode.actions for episode in episodes]))
        return self.encode_actions(actions.to(self.action_low.device)).cpu()

    def forward(self, states: Tensor, actions: Tensor, returns_to_go: Tensor, timesteps: Tensor) -> OnlineDTOutput:
        """
        Args:
            states: Shape `(B, T, S)`.
            actions: Shape `(B, T, A)`. A step's output does not depend on its own action.
            returns_to_go: Shape `(B, T)`.
            timesteps: Shape `(B, T)`: each step's index in its episode.
        """
        actions = self.encode_actions(actions)
        if self.action.discrete:
            one_hots = map(functional.one_hot, actions.unbind(dim=-1), self.action.choices)
            actions = torch.cat(list(one_hots), dim=-1).to(states.dtype)
        kinds = [
            self.embed_return(returns_to_go[..., None] * self.config.return_scale),
            self.embed_state((states - self.state_mean) / self.state_std),
            self.embed_action(actions),
        ]
        tokens = torch.stack(kinds, dim=2)
        if self.embed_ordering is not None:
            last = self.embed_ordering.num_embeddings - 1
            tokens = tokens + self.embed_ordering(timesteps.clamp(max=last))[:, :, None]
        # Nothing reads the last action.
        hidden = self.backbone(inputs_embeds=self.norm(tokens.flatten(1, 2)[:, :-1])).last_hidden_state[:, 1::3]
        return OnlineDTOutput(logits=torch.cat([head(hidden) for head in self.heads], dim=-1).float())

    def distribution(self, logits: Tensor) -> SquashedGaussian | ClippedGaussian | Categoricals:
        """Return the policy, over encoded actions."""
        if self.action.discrete:
            return Categoricals(logits, self.action.choices)
        return (ClippedGaussian if self.config.action_head == "clipped" else SquashedGaussian)(*logits.chunk(2, dim=-1))

    def encode_actions(self, actions: Tensor) -> Tensor:
        """Map each dimension's bounds to (−1, 1), or number its choices from 0."""
        if self.action.discrete:
            return (actions - self.action_low).long()
        half = (self.action_high - self.action_low) / 2
        return (actions - (self.action_low + half)) / half.clamp(min=torch.finfo(half.dtype).tiny)

    def decode_actions(self, encoded: Tensor) -> Tensor:
        if self.action.discrete:
            return encoded + self.action_low
        half = (self.action_high - self.action_low) / 2
        return (self.action_low + half + encoded * half).clamp(self.action_low, self.action_high)

    def play(
        self,
        seeds: Sequence[int],
        target_return: float | None = None,
        sample: bool = False,
        environment: Environment | None = None,
    ) -> list[Episode]:
        """Play an episode from each reset seed, with one pass of the model for all that are still going.

        Args:
            target_return: By default, the config's `eval_rtg`.
            sample: Whether to sample the actions, in place of taking the likeliest.
            environment: By default, the one that the model was made for.
        """
        target, was_training = self.config.eval_rtg if target_return is None else target_return, self.training

        def behaviour(batch: Sequence[int]) -> Actor:
            return Actor(self.eval(), len(batch), target, batch if sample else None)

        try:
            return list(run_episodes(environment or self.environment, seeds, behaviour, len(seeds) or 1))
        finally:
            self.train(was_training)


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
        for history in (histories := (self._states, self._actions, self._returns)):
            history[:, :-1] = history[:, 1:]
        self._states[rows, -1], self._returns[rows, -1] = states, self.remaining[rows]
        self.step += 1

        length, device = min(self.step, self._returns.shape[1]), self.model.state_mean.device
        seen = (torch.from_numpy(history[rows, -length:]).to(device) for history in histories)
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
