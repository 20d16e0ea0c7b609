"""Goal-aware supervised pretraining: along a random walk, name the actions that lead towards the goal."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.geo.configs import GASPConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks
from hf_rlft.geo.data.tasks import draw_tasks, episode_draws
from hf_rlft.geo.episodes import Episodes
from hf_rlft.geo.evaluation.baselines import random_walk
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.geo.trainer.base import EpisodeTrainer


class GASPTrainer(EpisodeTrainer):
    """Teaches the actor the best actions, and the agent's sight the goal's cell. Both are labels only."""

    def __init__(self, model: GeoAgent, args: GASPConfig, atlas: Atlas, validation_atlas: Atlas) -> None:
        model.requires_grad_(True).critic.requires_grad_(False)
        super().__init__(model, args, atlas, validation_atlas)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        draws = episode_draws(self.args.seed, inputs["numbers"].cpu(), 2 + self.model.config.budget)
        tasks = draw_tasks(self.atlas, self.args.distances, draws[:, :2])
        action_loss, belief_loss = self._losses(model, self.atlas, tasks, draws[:, 2:])
        self.note(action_loss=action_loss, belief_loss=belief_loss)
        return action_loss + belief_loss

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        numbers, fixed = inputs["numbers"].cpu(), self.validation_tasks
        tasks = Tasks(fixed.areas[numbers], fixed.starts[numbers], fixed.goals[numbers])
        draws = episode_draws(0, numbers, self.model.config.budget)
        action_loss, belief_loss = self._losses(model, self.validation_atlas, tasks, draws)
        return action_loss + belief_loss, None, None

    def _losses(self, model: nn.Module, atlas: Atlas, tasks: Tasks, draws: Tensor) -> tuple[Tensor, Tensor]:
        walks = Episodes(atlas.grid, draws.size(1), tasks.starts, tasks.goals).play(random_walk(draws))
        cells, goals = walks.cells[:, :-1], tasks.goals[:, None].expand(-1, walks.budget)
        shown = {"goal": atlas.goal_features(tasks), "patches": atlas.look(tasks.areas, cells), "cells": cells}
        output = model(**self._prepare_input(shown))
        labels, goals, mask = self._prepare_input([atlas.grid.best_actions(cells, goals).float(), goals, walks.mask])
        actions = functional.binary_cross_entropy_with_logits(output.logits, labels, reduction="none").mean(dim=-1)
        beliefs = -output.log_beliefs.gather(-1, goals[..., None]).squeeze(-1) * (self.model.sight is not None)
        # Means over the padding too, so that every walk's moves weigh the same in any batch on any process.
        return (actions * mask).mean(), (beliefs * mask).mean()
