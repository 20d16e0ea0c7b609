"""What both trainers share: numbered episodes in place of a dataset, and validation on fixed tasks."""

from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from hf_rlft.geo.data.atlas import Atlas
from hf_rlft.geo.data.tasks import fixed_tasks
from hf_rlft.geo.evaluation.outcomes import EpisodeMeasure, play_agent
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.runs.storage import write_text
from hf_rlft.trainers.measuring import MeasuringTrainer

# The same in every stage and run, so that their validations compare.
_VALIDATION_SEED = 0


def _collate(numbers: list[int]) -> dict[str, Tensor]:
    return {"numbers": torch.tensor(numbers)}


class EpisodeTrainer(MeasuringTrainer):
    """A batch is the `numbers` of its episodes, from which all their randomness follows.

    Attributes:
        unlogged_metrics: The sum and count of each metric since the last log. A run keeps them in its checkpoints.
    """

    def __init__(self, model: GeoAgent, args: Any, atlas: Atlas, validation_atlas: Atlas) -> None:
        self.atlas, self.validation_atlas = atlas, validation_atlas
        self.validation_tasks = fixed_tasks(
            validation_atlas, args.validation_distances, args.validation_episodes, _VALIDATION_SEED
        )
        self.unlogged_metrics: dict[str, list[float]] = {}
        episodes_in_a_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        super().__init__(
            model=model,
            args=args,
            data_collator=_collate,
            train_dataset=range(args.max_steps * episodes_in_a_step),
            eval_dataset=range(len(self.validation_tasks)),
            measure=self._validate,
        )

    def note(self, **metrics: Tensor) -> None:
        """Count each number of each tensor towards the mean in the next log."""
        for name, values in metrics.items():
            total, count = self.unlogged_metrics.get(name, (0.0, 0))
            self.unlogged_metrics[name] = [total + values.detach().double().sum().item(), count + values.numel()]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            everyone, self.unlogged_metrics = gather_object([self.unlogged_metrics]), {}
            for name in sorted(everyone[0]):
                total, count = (sum(own[name][part] for own in everyone) for part in (0, 1))
                logs[name] = total / count if count else float("nan")
        super().log(logs, *args, **kwargs)

    def _validate(self) -> dict[str, EpisodeMeasure]:
        outcomes = play_agent(self.model, self.validation_atlas, self.validation_tasks, self.args.eval_batch_size)
        if self.args.logged_trajectories and self.args.should_save:
            path = Path(self.args.output_dir) / f"trajectories-{self.state.global_step}.jsonl"
            write_text(path, outcomes.trajectories(self.args.logged_trajectories))
        return outcomes.measures()
