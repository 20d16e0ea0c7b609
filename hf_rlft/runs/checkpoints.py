"""Checkpoints that appear whole or not at all, and resuming from one as if nothing had happened."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from hf_rlft.compat.patching import patched
from hf_rlft.compat.transformers import (
    restore_unlogged_loss,
    skip_remaining_steps,
    unlogged_loss,
    wrap_checkpoint_saving,
)
from hf_rlft.data.storage import publish, read_json, remove, write_json
from hf_rlft.runs.checkpoint_files import PROGRESS, list_checkpoints, read_state
from hf_rlft.runs.metrics import MetricsFile

logger = logging.getLogger(__name__)


def lines_logged(checkpoint: Path) -> int:
    """Return how many lines of metrics its stage had written when a checkpoint was saved."""
    return read_json(checkpoint / PROGRESS)["metrics_lines"]


def save_checkpoints_whole(trainer: Trainer, metrics: MetricsFile) -> None:
    """Make a trainer build each checkpoint out of sight, and prune old ones only once the new one is on the disk."""
    stage_dir = Path(trainer.args.output_dir)
    workshop = stage_dir / ".partial"
    # transformers would delete in place, and at the end even the newest.
    limit, trainer.args.save_total_limit = trainer.args.save_total_limit, None

    def save_whole(save_under: Callable[[Path], None]) -> None:
        state, name = trainer.state, f"checkpoint-{trainer.state.global_step}"
        if trainer.args.should_save:
            shutil.rmtree(workshop, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()
        try:
            # TRL would write a card into the stage's folder, over any README.md there.
            with patched([(trainer, "create_model_card", lambda **kwargs: None)]):
                save_under(workshop)
            trainer.accelerator.wait_for_everyone()
            progress = {"unlogged": gather_object([_unlogged(trainer)])}
            best = stage_dir / f"checkpoint-{state.best_global_step}"
            if best.name == name or best.exists():
                state.best_model_checkpoint = str(best)
            if trainer.args.should_save:
                state.save_to_json(str(workshop / name / TRAINER_STATE_NAME))
                # A pickle that nothing reads: the settings are in the recipe.
                (workshop / name / TRAINING_ARGS_NAME).unlink(missing_ok=True)
                write_json(workshop / name / PROGRESS, {**progress, "metrics_lines": metrics.count(stage_dir.name)})
                publish(workshop / name, stage_dir / name)
                _prune(stage_dir, limit, state.best_model_checkpoint)
        finally:
            if trainer.args.should_save:
                shutil.rmtree(workshop, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()

    wrap_checkpoint_saving(trainer, save_whole)
    trainer.add_callback(_SaveAfterTheEpoch())


class ResumeExactly(TrainerCallback):
    """Mends what transformers does differently after a resume, so that the steps and the log are an unbroken run's.

    It also brings the state in line with a run that has been moved or extended, or that logs or saves otherwise.
    """

    def __init__(self, trainer: Trainer, checkpoint: Path) -> None:
        self.trainer, self.stage_dir, self.saved = trainer, checkpoint.parent, read_state(checkpoint)
        self.unlogged = read_json(checkpoint / PROGRESS)["unlogged"][trainer.accelerator.process_index]
        trainer.args.eval_on_start = False

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        restore_unlogged_loss(self.trainer, self.unlogged)
        if "metrics" in self.unlogged:
            self.trainer.unlogged_metrics = self.unlogged["metrics"]
        if state.global_step >= state.max_steps:
            skip_remaining_steps(self.trainer)
        state.compute_steps(args, state.max_steps)
        if self.saved["best_model_checkpoint"] is not None:
            self._find_best(state)
        if state.max_steps != self.saved["max_steps"]:
            self._stretch_schedule(state, kwargs["lr_scheduler"], kwargs["optimizer"].param_groups)

    def _find_best(self, state: TrainerState) -> None:
        best = self.stage_dir / Path(self.saved["best_model_checkpoint"]).name
        if best in list_checkpoints(self.stage_dir):
            state.best_model_checkpoint = str(best)
        else:
            logger.warning("%s was the best checkpoint, but is gone. The best is chosen among those to come.", best)
            state.best_model_checkpoint = state.best_global_step = state.best_metric = None

    def _stretch_schedule(self, state: TrainerState, scheduler: Any, groups: list[dict[str, Any]]) -> None:
        """The optimiser comes back with the shorter schedule's rate, which at its end is often 0."""
        before = groups[0]["lr"]
        if isinstance(scheduler, LambdaLR):
            for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
                group["lr"] = base * factor(scheduler.last_epoch)
            scheduler._last_lr = [group["lr"] for group in groups]
        change = "stays at" if groups[0]["lr"] == before else f"jumps from {before:.3g} to"
        logger.warning(
            "%s: extended from %d to %d steps. From step %d it follows the longer run's schedule, so the learning rate "
            "%s %.3g. To train the longer run from its start, choose another `--output_dir`.",
            *(self.stage_dir.name, self.saved["max_steps"], state.max_steps, state.global_step),
            *(change, groups[0]["lr"]),
        )


def _unlogged(trainer: Trainer) -> dict[str, Any]:
    """Return what this process has gathered towards its next line of metrics."""
    unlogged = unlogged_loss(trainer)
    if hasattr(trainer, "unlogged_metrics"):
        unlogged["metrics"] = trainer.unlogged_metrics
    return unlogged


class _SaveAfterTheEpoch(TrainerCallback):
    """At an epoch's last step, waits for the epoch's own log and evaluation, which a resume from there would skip."""

    def __init__(self) -> None:
        self._waiting = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        ends_epoch = float(state.epoch).is_integer() or control.should_training_stop
        if control.should_save and ends_epoch and "epoch" in (args.eval_strategy, args.logging_strategy):
            self._waiting, control.should_save = True, False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_save |= self._waiting
        self._waiting = False


def _prune(stage_dir: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` checkpoints, among them the best and always the newest."""
    checkpoints = list_checkpoints(stage_dir)
    others = [path for path in checkpoints[:-1] if best is None or path.name != Path(best).name]
    for path in others[: max(0, len(checkpoints) - limit)] if limit else []:
        remove(path)
