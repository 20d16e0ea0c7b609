"""The agent: a causal transformer over the goal and the history, with an actor and a critic.

`AgentPolicy` plays episodes with the agent.
"""

import logging
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache, FalconConfig, FalconModel, PreTrainedConfig
from transformers.utils import ModelOutput

from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import ACTIONS, Atlas, Tasks, grid_of
from hf_rlft.geo.data.settings import EmbeddingConfig, require_same_embedding
from hf_rlft.geo.extensions.sight import Sight
from hf_rlft.geo.rewards import Episodes, draw_actions
from hf_rlft.models.saving import SystemModel

logger = logging.getLogger(__name__)

_COARSE_BINS = 4
_EDGE_SUMMARY_SIZE = 4 * 3 * (_COARSE_BINS + 1)
# Its exponential is exactly 0, and unlike −∞ it can be multiplied by 0.
_IMPOSSIBLE = -1e9
_ROWS_FOR_STATISTICS = 20_000


class GeoAgentConfig(PreTrainedConfig):
    """A patch's features are `encoder_size` from a vision model, then its pixel edges.

    `embedding` holds the settings with which they were made. The other keys are explained in `GASPConfig`.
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
    max_shift: int = 0


def summarize_edges(edges: Tensor) -> Tensor:
    """Return the coarse colours and the roughness of each side. `edges` has shape `(..., 4, depth, 3, bins)`."""
    lines = edges[..., 0, :, :]
    colours = functional.adaptive_avg_pool1d(lines.reshape(-1, 1, lines.size(-1)), _COARSE_BINS)
    roughness = lines.diff(dim=-1).abs().mean(dim=-1, keepdim=True).log1p()
    return torch.cat([colours.view(*lines.shape[:-1], _COARSE_BINS), roughness], dim=-1).flatten(-3)


@dataclass
class GeoAgentOutput(ModelOutput):
    """For each patch that was read.

    Attributes:
        logits: Shape `(B, T, 4)`, not masked.
        log_probs: Shape `(B, T, 4)`. A move off the grid has probability 0.
        state_values: Shape `(B, T)`.
        log_beliefs: Shape `(B, T, C)`: where the goal is thought to be.
        direction_logits: Shape `(B, N, 4)`, for any `neighbours`: which move leads from each to the goal.
    """

    logits: Tensor
    log_probs: Any = None
    state_values: Any = None
    log_beliefs: Any = None
    direction_logits: Any = None


class Memory:
    """What the agent keeps between moves: keys and values, and the evidence so far for each cell."""

    def __init__(self, backbone_config: FalconConfig) -> None:
        self.cache = DynamicCache(config=backbone_config)
        self.evidence: Tensor | None = None

    def keep(self, rows: Tensor) -> None:
        self.cache.batch_select_indices(rows)
        self.evidence = None if self.evidence is None else self.evidence[rows]


def _feature_sizes(atlas: Atlas) -> dict[str, int]:
    embedding = atlas.embedding
    encoder_size = atlas.features.size(1) - embedding.num_edge_features
    return {"encoder_size": encoder_size, "edge_depth": embedding.edge_depth, "edge_bins": embedding.edge_bins}


def _head(inputs: int, width: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    )


class GeoAgent(SystemModel):
    """The searching agent: a causal Falcon with an actor and a critic. It sees the goal's picture, never its cell.

    Make one with `from_dataset`. An agent that is made from a bare config is fitted to the data by its first trainer.

    Each cell and each step has a learnt embedding, because the published sine code is the same for all four corners.
    The sight scores every displacement from a visited patch to the goal. Those scores add up to a belief about the
    goal's cell, which joins each token. With only a goal token and pooled embeddings, the agent does no better than a
    blind sweep.
    """

    config_class = GeoAgentConfig
    system = "geo"
    mean: Tensor
    std: Tensor

    def __init__(self, config: GeoAgentConfig) -> None:
        super().__init__(config)
        if config.max_shift > max(0, config.edge_depth - 2):
            raise InputError(f"`max_shift={config.max_shift}` needs `edge_depth={config.max_shift + 2}`. Lower it.")
        width, num_offsets = config.hidden_size, (2 * config.grid_size - 1) ** 2
        appearance_size = config.encoder_size + (_EDGE_SUMMARY_SIZE if config.edge_depth else 0)
        self.register_buffer("mean", torch.zeros(appearance_size))
        self.register_buffer("std", torch.ones(appearance_size))
        self.sight = Sight(config, appearance_size, num_offsets) if config.sight_size else None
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

    @classmethod
    def from_dataset(cls, images: Dataset, grid_size: int | None = None, **settings: Any) -> Self:
        """Return an untrained agent for a split from `load_data`. `settings` are fields of `GeoAgentConfig`."""
        atlas = Atlas.from_dataset(images, grid_size)
        settings |= {"grid_size": atlas.grid.size, "encoder_has_edges": atlas.embedding.encoder_features == "edges"}
        if (wanted := settings.get("max_shift", 0)) > (most := max(0, atlas.embedding.edge_depth - 2)):
            logger.warning(
                "`max_shift` is lowered to %d. For %d, prepare the data with `edge_depth: %d`.",
                most,
                wanted,
                wanted + 2,
            )
            settings["max_shift"] = most
        agent = cls(GeoAgentConfig(**_feature_sizes(atlas), **settings))
        agent.fit_statistics(atlas)
        return agent

    def fit_statistics(self, atlas: Atlas) -> None:
        """Standardise appearances as those of these patches, and record how the patches were embedded."""
        for name, size in _feature_sizes(atlas).items():
            if getattr(self.config, name) != size:
                raise InputError(f"This data needs an agent with `{name}={size}`. Make one by `GeoAgent.from_dataset`.")
        self.config.embedding = asdict(atlas.embedding)
        sample = atlas.features[:: max(1, len(atlas.features) // _ROWS_FOR_STATISTICS)].float()
        std, self.mean = torch.std_mean(self._appearance(sample.to(self.device)), dim=0)
        # A feature that hardly varies in training must not explode on a new image.
        self.std = std.clamp(min=0.01 * std.mean().item() + 1e-6)

    @property
    def manifest_version(self) -> int:
        return 6 if self.config.max_shift else 1

    @property
    def embedding(self) -> EmbeddingConfig:
        return EmbeddingConfig(**self.config.embedding or {})

    def atlas_of(self, images: Dataset) -> Atlas:
        """Return the areas of a split, which must have been embedded as the training data was."""
        atlas = Atlas.from_dataset(images, self.config.grid_size)
        require_same_embedding(atlas.embedding, self.embedding, "The data", "the model's")
        return atlas

    def forward(
        self,
        goal: Tensor,
        patches: Tensor,
        cells: Tensor,
        log_beliefs: Tensor | None = None,
        memory: Memory | None = None,
        neighbours: Tensor | None = None,
    ) -> GeoAgentOutput:
        """Read the goal and some patches, and return what the agent would do after each.

        Args:
            goal: Shape `(B, features)`.
            patches: Shape `(B, T, features)`: those of the last `T` cells. The earlier ones are in `memory`.
            cells: Every cell so far, from the start.
            log_beliefs: An earlier output for these patches, to spare looking at them again.
            neighbours: Shape `(B, N, features)`: patches beside the goal, for pretraining the sight.
        """
        grid, first = grid_of(self.config.grid_size), cells.size(1) - patches.size(1)
        here = cells[:, first:]
        offsets = grid.offsets.to(cells.device)[here]
        sought, seen = ((self._appearance(features) - self.mean) / self.std for features in (goal, patches))
        if log_beliefs is None:
            log_beliefs = self._believe(goal, patches, sought, seen, cells, memory)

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
        directions = None if neighbours is None else self._directions(goal, sought, neighbours)
        return GeoAgentOutput(logits, log_probs, self.critic(states).squeeze(-1).float(), log_beliefs, directions)

    def _directions(self, goal: Tensor, sought: Tensor, neighbours: Tensor) -> Tensor:
        patches, count, grid = neighbours.flatten(0, 1), neighbours.size(1), grid_of(self.config.grid_size)
        goal, sought = (features.repeat_interleave(count, dim=0) for features in (goal, sought))
        seen = (self._appearance(patches) - self.mean) / self.std
        by_offset = self.sight(seen, sought, self._edges(patches), self._edges(goal))  # type: ignore[misc]
        return by_offset[:, grid.move_offsets.to(goal.device)].float().unflatten(0, (-1, count))

    def _believe(
        self, goal: Tensor, patches: Tensor, sought: Tensor, seen: Tensor, cells: Tensor, memory: Memory | None
    ) -> Tensor:
        """Add up each patch's evidence for each cell, and rule out the cells that were visited."""
        count, offsets = patches.size(1), grid_of(self.config.grid_size).offsets.to(cells.device)
        visits = functional.one_hot(cells, self.config.grid_size**2).cumsum(dim=1)[:, -count:]
        evidence = torch.zeros(visits.shape, device=cells.device)
        if self.sight is not None:
            # A second look at a patch is no new evidence.
            is_new = visits.gather(-1, cells[:, -count:, None]).squeeze(-1) == 1
            rows = is_new.nonzero()[:, 0]
            by_offset = self.sight(seen[is_new], sought[rows], self._edges(patches[is_new]), self._edges(goal[rows]))
            evidence[is_new] = by_offset.gather(-1, offsets[cells[:, -count:][is_new]]).float()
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


class AgentPolicy:
    """Plays one batch of tasks. It reads each patch once, and drops episodes from its cache as they end.

    Args:
        draws: Shape `(B, budget)`, from [0, 1), to sample actions with. Without them, it takes the likeliest.
        use_cache: If not, it reads the whole history again at each move.
        zeroed: Whether to show it zeros in place of every picture.

    Attributes:
        log_probs: Shape `(B, budget, 4)`, as it acted on them. `state_values` and `log_beliefs` are kept likewise.
    """

    def __init__(
        self,
        agent: GeoAgent,
        atlas: Atlas,
        tasks: Tasks,
        draws: Tensor | None = None,
        use_cache: bool = True,
        zeroed: bool = False,
    ) -> None:
        self.agent, self.atlas, self.tasks, self.draws, self.zeroed = agent, atlas, tasks, draws, zeroed
        self.memory = Memory(agent.backbone.config) if use_cache else None
        self.state_values = torch.zeros(len(tasks), agent.config.budget)
        self.log_probs = torch.zeros(*self.state_values.shape, 4)
        self.log_beliefs = torch.zeros(*self.state_values.shape, atlas.grid.num_cells)
        self._rows = torch.arange(len(tasks))
        self._goal = self._shown(atlas.goal_features(tasks))

    def play(self) -> Episodes:
        return Episodes(self.atlas.grid, self.agent.config.budget, self.tasks.starts, self.tasks.goals).play(self)

    @torch.no_grad()
    def __call__(self, episodes: Episodes) -> Tensor:
        rows, step = episodes.active, episodes.step
        if len(rows) < len(self._rows):
            kept = torch.searchsorted(self._rows, rows).to(self._goal.device)
            self._rows, self._goal = rows, self._goal[kept]
            if self.memory is not None:
                self.memory.keep(kept)

        cells = episodes.cells[rows, : step + 1]
        patches = self.atlas.look(self.tasks.areas[rows], cells if self.memory is None else cells[:, -1:])
        output = self.agent(self._goal, self._shown(patches), cells.to(self._goal.device), memory=self.memory)
        log_probs = self.log_probs[rows, step] = output.log_probs[:, -1].cpu()
        self.state_values[rows, step] = output.state_values[:, -1].cpu()
        self.log_beliefs[rows, step] = output.log_beliefs[:, -1].cpu()
        if self.draws is None:
            return log_probs.argmax(dim=-1)
        return draw_actions(log_probs.exp(), self.draws[rows, step])

    def _shown(self, features: Tensor) -> Tensor:
        return (torch.zeros_like(features) if self.zeroed else features).to(self.agent.device)
