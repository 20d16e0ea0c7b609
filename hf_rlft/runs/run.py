"""What a stage is handed: the data, earlier outputs, and a way to train that saves, logs and resumes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import DatasetDict
from transformers import PrinterCallback, ProgressCallback, Trainer
from transformers.trainer import TRAINING_ARGS_NAME

from hf_rlft.compat.transformers_trainer import skip_remaining_steps
from hf_rlft.data.storage import MANIFEST, partial_path, read_json, whole_folder, write_json
from hf_rlft.models.adapters import point_to_own_base
from hf_rlft.models.saving import require_finite_weights
from hf_rlft.runs.checkpoints import (
    ResumeExactly,
    lines_logged,
    list_checkpoints,
    save_checkpoints_whole,
    set_damaged_aside,
)
from hf_rlft.runs.divergence import StopOnDivergence
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.interrupts import SaveOnSignal
from hf_rlft.runs.metrics import LogToFile, StageProgress
from hf_rlft.runs.processes import require_shared_inputs, shared_refusal
from hf_rlft.runs.timing import StageClock

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """One stage's view of its run. `stages` names all of the recipe's."""

    folder: RunFolder
    data: DatasetDict
    stage: str
    stages: Sequence[str] = ()
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self._clock = StageClock(self.folder.timing, self.stage)

    def output_of(self, stage: str) -> Path:
        return self.folder.output_of(stage)

    def train(self, trainer: Trainer) -> None:
        """Train from the stage's last whole checkpoint, or from the start."""
        require_shared_inputs(self.folder.path, self.data.num_rows)
        metrics = self.folder.metrics
        stage_dir = self.folder.path / self.stage
        if trainer.is_world_process_zero():
            has_costs = hasattr(trainer, "multipliers") and trainer.multipliers.costs
            set_damaged_aside(stage_dir, needed=["multipliers.json"] if has_costs else [])
        checkpoints = gather_object([list_checkpoints(stage_dir) if trainer.is_world_process_zero() else []])[0]
        if checkpoints:
            logger.info("%s: resuming from %s.", self.stage, checkpoints[-1].name)
            self._clock.resume()
        if trainer.is_world_process_zero():
            metrics.rewind(self.stage, lines_logged(checkpoints[-1]) if checkpoints else 0)

        trainer.remove_callback(PrinterCallback)
        progress = StageProgress(self.stage)
        if trainer.pop_callback(ProgressCallback) is not None:
            trainer.add_callback(progress)
        for callback in self.callbacks:
            trainer.add_callback(callback)
        trainer.add_callback(LogToFile(metrics, self.stage))
        # Before the next callback, which ends the process once a checkpoint is saved.
        trainer.add_callback(self._clock)
        trainer.add_callback(signals := SaveOnSignal(trainer.accelerator))
        save_checkpoints_whole(trainer, metrics)
        if checkpoints:
            trainer.add_callback(ResumeExactly(trainer, checkpoints[-1]))
        if trainer.args.max_steps == 0:
            skip_remaining_steps(trainer)
        with closing(progress), signals.listening(), StopOnDivergence(trainer, self.stage).watching():
            trainer.train(resume_from_checkpoint=str(checkpoints[-1]) if checkpoints else None)

    def save(self, write: Callable[[Path], None]) -> None:
        """Have one process write the stage's output to a folder. The stage is finished once that is whole."""
        with self._output() as folder:
            if PartialState().is_main_process:
                write(folder)

    def save_model(self, trainer: Trainer, add_files: Callable[[Path], None] | None = None) -> None:
        """Make what `trainer.save_model` writes the stage's output. One process may then add files to it."""
        with self._output() as folder:
            trainer.save_model(str(folder))
            if PartialState().is_main_process:
                # A pickle that nothing reads: the settings are in the recipe.
                (folder / TRAINING_ARGS_NAME).unlink(missing_ok=True)
                if add_files is not None:
                    add_files(folder)

    @contextmanager
    def _output(self) -> Iterator[Path]:
        final, is_main = self.output_of(self.stage), PartialState().is_main_process
        with shared_refusal(), whole_folder(final) if is_main else nullcontext(partial_path(final)) as folder:
            PartialState().wait_for_everyone()
            yield folder
            if is_main:
                require_finite_weights(folder, f"{self.stage} ended with a broken model, which is not saved")
                point_to_own_base(folder, final)
                if (folder / MANIFEST).exists():
                    write_json(folder / MANIFEST, read_json(folder / MANIFEST) | {"stage": self.stage})
                self._clock.write()
        PartialState().wait_for_everyone()
