"""A causal transformer over the goal and the history, with an actor and a critic."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, FalconConfig, FalconModel, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from hf_rlft.geo.grid import ACTIONS, grid_of
from hf_rlft.geo.modeling.sight import EDGE_SUMMARY_SIZE, Sight, summarize_edges

# Its exponential is exactly 0, and unlike −∞ it can be multiplied by 0.
_IMPOSSIBLE = -1e9
_ROWS_FOR_STATISTICS = 20_000


class GeoAgentConfig(PreTrainedConfig):
    """A patch's features are `encoder_size` from a vision model, then its pixel edges.

    `embedding` holds the settings with which they were made. The other keys are explained in `geo.configs`.
    """

    model_type = "hf_rlft_geo_agent"

    format_version: int = 1
    embedding: dict | None = None
    encoder_size: int = 0
    encoder_has_edges: bool = False
    edge_depth: int = 2
    edge_bins: int = 32
    grid_size: int = 5
    budget: int = 10
    hidden_size: int = 64
    num_hidden_layers: int = 2
    num_attention_heads: int = 2
    state_size: int | None = None
    head_size: int = 128
    sight_size: int = 32
    action_tokens: bool = False


@dataclass
class GeoAgentOutput(ModelOutput):
    """For each patch that was read.

    Attributes:
        logits: Shape `(B, T, 4)`, not masked.
        log_probs: Shape `(B, T, 4)`. A move off the grid has probability 0.
        state_values: Shape `(B, T)`.
        log_beliefs: Shape `(B, T, C)`: where the goal is thought to be.
    """

    logits: Tensor
    log_probs: Any = None
    state_values: Any = None
    log_beliefs: Any = None


class Memory:
    """What the agent keeps between moves: keys and values, and the evidence so far for each cell."""

    def __init__(self, backbone_config: FalconConfig) -> None:
        self.cache = DynamicCache(config=backbone_config)
        self.evidence: Tensor | None = None

    def keep(self, rows: Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.evidence = None if self.evidence is None else self.evidence[rows]


def _head(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


class GeoAgent(PreTrainedModel):
    """It is given the goal's picture and never the goal's cell."""

    config_class = GeoAgentConfig
    main_input_name = "patches"
    mean: Tensor
    std: Tensor

    def __init__(self, config: GeoAgentConfig) -> None:
        super().__init__(config)
        width, num_offsets = config.hidden_size, (2 * config.grid_size - 1) ** 2
        appearance_size = config.encoder_size + (EDGE_SUMMARY_SIZE if config.edge_depth else 0)
        self.register_buffer("mean", torch.zeros(appearance_size))
        self.register_buffer("std", torch.ones(appearance_size))
        edges_size = config.encoder_size if config.encoder_has_edges else 0
        self.sight = (
            Sight(appearance_size, edges_size, config.edge_depth, config.sight_size, num_offsets)
            if config.sight_size
            else None
        )
        self.picture = nn.Linear(appearance_size, width)
        self.belief = nn.Linear(num_offsets, width, bias=False) if config.sight_size else None
        self.step = nn.Embedding(config.budget, width)
        self.backbone = FalconModel(
            FalconConfig(
                # Its words are the cells, and then the actions.
                vocab_size=config.grid_size**2 + len(ACTIONS),
                hidden_size=width,
                num_hidden_layers=config.num_hidden_layers,
                num_attention_heads=config.num_attention_heads,
                initializer_range=width**-0.5,
                bos_token_id=None,
                eos_token_id=None,
            )
        )
        self.state = nn.Linear(width, config.state_size) if config.state_size else nn.Identity()
        self.actor = _head(config.state_size or width, config.head_size, len(ACTIONS))
        self.critic = _head(config.state_size or width, config.head_size, 1)
        # The parts of a token start at like sizes, so that the picture does not drown the rest.
        nn.init.normal_(self.picture.weight, std=0.5 * (width * appearance_size) ** -0.5)
        nn.init.normal_(self.step.weight, std=width**-0.5)
        if self.belief is not None:
            nn.init.normal_(self.belief.weight, std=2 * width**-0.5)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Keep what the constructors drew: transformers' 0.02 is too small for layers this narrow."""

    def fit_statistics(self, features: Tensor) -> None:
        """Standardise appearances as those of these patches."""
        sample = features[:: max(1, len(features) // _ROWS_FOR_STATISTICS)].float()
        std, self.mean = torch.std_mean(self._appearance(sample), dim=0)
        # A feature that hardly varies in training must not explode on a new image.
        self.std = std.clamp(min=0.01 * std.mean().item() + 1e-6)

    def forward(
        self,
        goal: Tensor,
        patches: Tensor,
        cells: Tensor,
        log_beliefs: Tensor | None = None,
        memory: Memory | None = None,
    ) -> GeoAgentOutput:
        """
        Args:
            goal: Shape `(B, features)`.
            patches: Shape `(B, T, features)`: those of the last `T` cells. The earlier ones are in `memory`.
            cells: Every cell so far, from the start.
            log_beliefs: An earlier output for these patches, to spare looking at them again.
        """
        grid, first = grid_of(self.config.grid_size), cells.size(1) - patches.size(1)
        here = cells[:, first:]
        offsets = grid.offsets.to(cells.device)[here]
        sought, seen = ((self._appearance(features) - self.mean) / self.std for features in (goal, patches))
        if log_beliefs is None:
            log_beliefs = self._believe(goal, patches, sought, seen, cells, offsets, memory)

        words = self.backbone.get_input_embeddings()
        tokens = self.picture(seen) + words(here) + self.step.weight[first : cells.size(1)]
        if self.belief is not None:
            # Centred on the agent, so that "next door on the left" is the same input in every cell.
            around = log_beliefs.new_zeros(*here.shape, grid.num_offsets)
            tokens = tokens + self.belief(around.scatter(-1, offsets, (log_beliefs.detach() / 2).exp()))
        stride = 2 if self.config.action_tokens else 1
        if self.config.action_tokens:
            arrivals = grid.neighbours.to(cells.device)[cells.roll(1, dims=1)[:, first:]] == here[..., None]
            actions = words(grid.num_cells + arrivals.int().argmax(dim=-1))
            # No action leads to the start.
            tokens = torch.stack([actions, tokens], dim=2).flatten(1, 2)[:, int(first == 0) :]
        if first == 0:
            tokens = torch.cat([self.picture(sought)[:, None], tokens], dim=1)

        cache = None if memory is None else memory.cache
        hidden = self.backbone(inputs_embeds=tokens, cache=cache, use_cache=cache is not None).last_hidden_state
        states = self.state(hidden[:, -1 - stride * (here.size(1) - 1) :: stride])
        logits = self.actor(states).float()
        # The one place that masks, so acting and updating cannot disagree.
        log_probs = logits.masked_fill(~grid.legal.to(cells.device)[here], _IMPOSSIBLE).log_softmax(dim=-1)
        return GeoAgentOutput(logits, log_probs, self.critic(states).squeeze(-1).float(), log_beliefs)

    def _believe(
        self,
        goal: Tensor,
        patches: Tensor,
        sought: Tensor,
        seen: Tensor,
        cells: Tensor,
        offsets: Tensor,
        memory: Memory | None,
    ) -> Tensor:
        """Add up each patch's evidence for each cell, and rule out the cells that were visited."""
        count = patches.size(1)
        visits = functional.one_hot(cells, self.config.grid_size**2).cumsum(dim=1)[:, -count:]
        evidence = torch.zeros(visits.shape, device=cells.device)
        if self.sight is not None:
            # A second look at a patch is no new evidence.
            is_new = visits.gather(-1, cells[:, -count:, None]).squeeze(-1) == 1
            rows = is_new.nonzero()[:, 0]
            by_offset = self.sight(seen[is_new], sought[rows], self._edges(patches[is_new]), self._edges(goal[rows]))
            evidence[is_new] = by_offset.gather(-1, offsets[is_new]).float()
        evidence = evidence.cumsum(dim=1)
        if memory is not None:
            evidence = memory.evidence = evidence + (0 if memory.evidence is None else memory.evidence[:, -1:])
        return evidence.masked_fill(visits > 0, _IMPOSSIBLE).log_softmax(dim=-1)

    def _edges(self, features: Tensor) -> Tensor:
        config = self.config
        return features[..., config.encoder_size :].unflatten(-1, (4, config.edge_depth, 3, config.edge_bins))

    def _appearance(self, features: Tensor) -> Tensor:
        if not self.config.edge_depth:
            return features
        return torch.cat([features[..., : self.config.encoder_size], summarize_edges(self._edges(features))], dim=-1)
