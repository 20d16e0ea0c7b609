"""A causal transformer over returns-to-go, states and actions, with a stochastic policy as its head."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GPT2Config, GPT2Model, PreTrainedConfig, PreTrainedModel, initialization
from transformers.utils import ModelOutput

from hf_rlft.online_dt.environments import Environment
from hf_rlft.online_dt.modeling.distributions import Categoricals, SquashedGaussian

_EPSILON = 1e-6


class OnlineDTConfig(PreTrainedConfig):
    """`environment` is an `Environment` as JSON. The other keys are explained in `online_dt.configs`."""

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


@dataclass
class OnlineDTOutput(ModelOutput):
    """`logits` has a row for each step, which `OnlineDT.distribution` reads."""

    logits: Tensor


class _NoPositions(nn.Module):
    def forward(self, positions: Tensor) -> Tensor:
        return positions.new_zeros(())


class _Head(nn.Linear):
    """Marks a layer whose weights start orthogonal."""


class OnlineDT(PreTrainedModel):
    """It takes everything in the environment's own units, and holds the statistics that scale them."""

    config_class = OnlineDTConfig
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

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, _Head):
            initialization.orthogonal_(module.weight)
            initialization.zeros_(module.bias)
        elif isinstance(module, nn.Linear | nn.Embedding):
            # As torch starts them. With transformers' zero bias, the norm would erase the size of a return.
            module.reset_parameters()
        else:
            super()._init_weights(module)

    def fit_statistics(self, states: Tensor) -> None:
        std, mean = torch.std_mean(states, dim=0, correction=0)
        self.state_mean.copy_(mean)
        # A number that never moves in the data may well move online, and would then be magnified a million times.
        self.state_std.copy_(torch.where(std < _EPSILON, 1.0, std + _EPSILON))

    @property
    def default_target_entropy(self) -> float:
        return 0.3 * sum(map(math.log, self.action.choices)) if self.action.discrete else -float(self.action.size)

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
            tokens = (
                tokens + self.embed_ordering(timesteps.clamp(max=self.embed_ordering.num_embeddings - 1))[:, :, None]
            )
        # Nothing reads the last action.
        hidden = self.backbone(inputs_embeds=self.norm(tokens.flatten(1, 2)[:, :-1])).last_hidden_state[:, 1::3]
        return OnlineDTOutput(logits=torch.cat([head(hidden) for head in self.heads], dim=-1).float())

    def distribution(self, logits: Tensor) -> SquashedGaussian | Categoricals:
        """Return the policy, over encoded actions."""
        if self.action.discrete:
            return Categoricals(logits, self.action.choices)
        return SquashedGaussian(*logits.chunk(2, dim=-1))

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
