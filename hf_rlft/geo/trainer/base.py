"""What both trainers share: numbered episodes in place of a dataset, and validation on fixed tasks."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hf_rlft.data.storage import write_text
from hf_rlft.geo.data.atlas import Atlas
from hf_rlft.geo.data.tasks import fixed_tasks
from hf_rlft.geo.evaluation.outcomes import EpisodeMeasure, play_agent
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.trainers.measuring import MeasuringTrainer
from hf_rlft.trainers.noting import NotingTrainer

# The same in every stage and run, so that their validations compare.
_VALIDATION_SEED = 0


def _collate(numbers: list[int]) -> dict[str, Tensor]:
    return {"numbers": torch.tensor(numbers)}


class EpisodeTrainer(MeasuringTrainer, NotingTrainer):
    """A batch is the `numbers` of its episodes, from which all their randomness follows."""

    def __init__(self, model: GeoAgent, args: Any, atlas: Atlas, validation_atlas: Atlas) -> None:
        self.atlas, self.validation_atlas = atlas, validation_atlas
        self.validation_tasks = fixed_tasks(
            validation_atlas, args.validation_distances, args.validation_episodes, _VALIDATION_SEED
        )
        episodes_in_a_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        super().__init__(
            model=model,
            args=args,
            data_collator=_collate,
            train_dataset=range(args.max_steps * episodes_in_a_step),
            eval_dataset=range(len(self.validation_tasks)),
            measure=self._validate,
        )

    def _validate(self) -> dict[str, EpisodeMeasure]:
        outcomes = play_agent(self.model, self.validation_atlas, self.validation_tasks, self.args.eval_batch_size)
        if self.args.logged_trajectories and self.args.should_save:
            path = Path(self.args.output_dir) / f"trajectories-{self.state.global_step}.jsonl"
            write_text(path, outcomes.trajectories(self.args.logged_trajectories))
        return outcomes.measures()
