"""The agent as a policy."""

import torch
from torch import Tensor

from hf_rlft.geo.data.atlas import Atlas, Tasks
from hf_rlft.geo.episodes import Episodes, draw_actions
from hf_rlft.geo.modeling.agent import GeoAgent, Memory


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
