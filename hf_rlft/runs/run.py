"""What a stage is handed: the data, earlier outputs, and a way to train that saves, logs and resumes."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import DatasetDict
from transformers import PrinterCallback, ProgressCallback, Trainer

from hf_rlft.runs.checkpoint_files import list_checkpoints, set_damaged_aside
from hf_rlft.runs.checkpoints import lines_logged, resume_exactly, save_checkpoints_whole
from hf_rlft.runs.divergence import StopOnDivergence, require_finite_weights
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.interrupts import SaveOnSignal
from hf_rlft.runs.metrics import LogToFile, StageProgress
from hf_rlft.runs.processes import shared_refusal
from hf_rlft.runs.storage import whole_folder

logger = logging.getLogger(__name__)


class Run:
    """One stage's view of its run. `stages` names all of the recipe's."""

    def __init__(self, folder: RunFolder, data: DatasetDict, stage: str, stages: Sequence[str] = ()) -> None:
        self.stages = stages
        self.data = data
        self.stage = stage
        self._folder = folder

    def output_of(self, stage: str) -> Path:
        return self._folder.output_of(stage)

    def train(self, trainer: Trainer) -> None:
        """Train from the stage's last whole checkpoint, or from the start."""
        metrics = self._folder.metrics
        stage_dir = self._folder.path / self.stage
        if trainer.is_world_process_zero():
            has_costs = hasattr(trainer, "multipliers") and trainer.multipliers.costs
            set_damaged_aside(stage_dir, needed=["multipliers.json"] if has_costs else [])
        checkpoints = gather_object([list_checkpoints(stage_dir) if trainer.is_world_process_zero() else []])[0]
        if checkpoints:
            logger.info("%s: resuming from %s.", self.stage, checkpoints[-1].name)
        if trainer.is_world_process_zero():
            metrics.rewind(self.stage, lines_logged(checkpoints[-1]) if checkpoints else 0)

        trainer.remove_callback(PrinterCallback)
        progress = StageProgress(self.stage)
        if trainer.pop_callback(ProgressCallback) is not None:
            trainer.add_callback(progress)
        trainer.add_callback(LogToFile(metrics, self.stage))
        trainer.add_callback(signals := SaveOnSignal(trainer.accelerator))
        save_checkpoints_whole(trainer, metrics)
        if checkpoints:
            resume_exactly(trainer, checkpoints[-1])
        with closing(progress), signals.listening(), StopOnDivergence(trainer, self.stage).watching():
            trainer.train(resume_from_checkpoint=str(checkpoints[-1]) if checkpoints else None)

    def save(self, write: Callable[[Path], None]) -> None:
        """Have one process write the stage's output to a folder. The stage is finished once that is whole."""
        with shared_refusal():
            if PartialState().is_main_process:
                with whole_folder(self.output_of(self.stage)) as folder:
                    write(folder)
                    require_finite_weights(folder, f"{self.stage} ended with a broken model, which is not saved")
        PartialState().wait_for_everyone()
