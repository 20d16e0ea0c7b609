"""Checkpoints that appear whole or not at all, and resuming from one as if nothing had happened."""

import re
import shutil
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import Trainer, TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from hf_rlft.rollouts.patching import patched
from hf_rlft.runs.metrics import MetricsFile
from hf_rlft.runs.storage import publish, read_json, remove, write_json

_PROGRESS = "progress.json"


def list_checkpoints(stage_dir: Path) -> list[Path]:
    """Return a stage's checkpoints, oldest first."""
    found = [path for path in stage_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def lines_logged(checkpoint: Path) -> int:
    """Return how many lines of metrics its stage had written when a checkpoint was saved."""
    return read_json(checkpoint / _PROGRESS)["metrics_lines"]


def save_checkpoints_whole(trainer: Trainer, metrics: MetricsFile) -> None:
    """Make a trainer build each checkpoint out of sight, and prune old ones only once the new one is on the disk."""
    save = trainer._save_checkpoint
    stage_dir = Path(trainer.args.output_dir)
    workshop = stage_dir / ".partial"
    # transformers would delete in place, and at the end even the newest.
    limit, trainer.args.save_total_limit = trainer.args.save_total_limit, None

    def save_whole(model: Any, trial: Any) -> None:
        state, name = trainer.state, f"checkpoint-{trainer.state.global_step}"
        if trainer.args.should_save:
            shutil.rmtree(workshop, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()
        try:
            with patched([(trainer, "_get_output_dir", lambda trial: str(workshop))]):
                save(model, trial)
            trainer.accelerator.wait_for_everyone()
            progress = {"unlogged": gather_object([_unlogged(trainer)])}
            best = stage_dir / f"checkpoint-{state.best_global_step}"
            if best.name == name or best.exists():
                state.best_model_checkpoint = str(best)
            if trainer.args.should_save:
                state.save_to_json(str(workshop / name / TRAINER_STATE_NAME))
                # A pickle that nothing reads: the settings are in the recipe.
                (workshop / name / TRAINING_ARGS_NAME).unlink(missing_ok=True)
                write_json(workshop / name / _PROGRESS, {**progress, "metrics_lines": metrics.count(stage_dir.name)})
                publish(workshop / name, stage_dir / name)
                _prune(stage_dir, limit, state.best_model_checkpoint)
        finally:
            if trainer.args.should_save:
                shutil.rmtree(workshop, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()

    trainer._save_checkpoint = save_whole
    trainer.add_callback(_SaveAfterTheEpoch())


def resume_exactly(trainer: Trainer, checkpoint: Path) -> None:
    """Mend what transformers does differently after a resume, so that the steps and the log are an unbroken run's."""
    progress, run_epoch = read_json(checkpoint / _PROGRESS), trainer._run_epoch
    trainer.args.eval_on_start = False
    unlogged = progress["unlogged"][trainer.accelerator.process_index]

    def run_remaining_steps(*args: Any, **kwargs: Any) -> None:
        trainer._run_epoch = run_epoch
        trainer._tr_loss += unlogged["loss"]
        trainer._globalstep_last_logged = unlogged["since_step"]
        if "metrics" in unlogged:
            trainer.unlogged_metrics = unlogged["metrics"]
        # From a checkpoint of the very last step, it would take one more.
        if trainer.state.global_step < trainer.state.max_steps:
            run_epoch(*args, **kwargs)
        else:
            trainer.control.should_training_stop = True

    trainer._run_epoch = run_remaining_steps


def _unlogged(trainer: Trainer) -> dict[str, Any]:
    """Return what this process has gathered towards its next line of metrics."""
    unlogged = {"loss": trainer._tr_loss.item(), "since_step": trainer._globalstep_last_logged}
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
