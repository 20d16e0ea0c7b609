"""Finding a stage's intact checkpoints, saving one whole or not at all, and resuming as if nothing had happened."""

import json
import logging
import re
import shutil
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from safetensors import SafetensorError, safe_open
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from hf_rlft.compat.patching import patched
from hf_rlft.compat.transformers_trainer import (
    restore_unlogged_loss,
    skip_remaining_steps,
    unlogged_loss,
    wrap_checkpoint_saving,
)
from hf_rlft.data.receipts import (
    RECEIPT,
    altered_files,
    is_first_release_name,
    is_ours,
    is_whole,
    our_files,
    read_receipt,
)
from hf_rlft.data.storage import publish, read_json, remove, write_json
from hf_rlft.runs.metrics import MetricsFile

logger = logging.getLogger(__name__)

PROGRESS = "progress.json"
_DAMAGED = "damaged-"


def checkpoint_folders(stage_dir: Path, with_damaged: bool = False) -> list[Path]:
    """Return the folders that are named as a stage's checkpoints, oldest first."""
    pattern = rf"({_DAMAGED})?checkpoint-\d+" if with_damaged else r"checkpoint-\d+"
    found = [path for path in stage_dir.glob("*checkpoint-*") if re.fullmatch(pattern, path.name)]
    return sorted(found, key=lambda path: int(path.name.rpartition("-")[2]))


def list_checkpoints(stage_dir: Path) -> list[Path]:
    return [path for path in checkpoint_folders(stage_dir) if is_whole(path) and is_ours(path)]


def intact_checkpoints(stage_dir: Path) -> list[Path]:
    return [path for path in list_checkpoints(stage_dir) if find_damage(path) is None]


def read_state(checkpoint: Path) -> dict[str, Any]:
    return json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())


def set_damaged_aside(stage_dir: Path, needed: Collection[str] = ()) -> None:
    """Rename each checkpoint that has lost a file or a part of one, and say which file.

    Args:
        needed: Files that this trainer saves, beside those that every trainer does.
    """
    damaged = {path: damage for path in list_checkpoints(stage_dir) if (damage := find_damage(path, needed))}
    for checkpoint, damage in damaged.items():
        logger.warning("%s. The checkpoint is not used, and is now %s.", damage, set_aside(checkpoint).name)


def set_aside(checkpoint: Path) -> Path:
    remove(aside := checkpoint.with_name(_DAMAGED + checkpoint.name))
    remove(checkpoint, keep_at=aside)
    return aside


def find_damage(checkpoint: Path, needed: Collection[str] = ()) -> str | None:
    if read_receipt(checkpoint) is not None:
        faulty = altered_files(checkpoint)
    elif (checkpoint / RECEIPT).exists():
        faulty = [checkpoint / RECEIPT]
    else:
        faulty = [
            path for name in sorted({*needed, *_usual_files(checkpoint)}) if not _opens(path := checkpoint / name)
        ]
    if not faulty:
        return None
    return f"{faulty[0]} is {'cut short or changed' if faulty[0].exists() else 'missing'}"


def _usual_files(checkpoint: Path) -> set[str]:
    """For a checkpoint with no receipt: those that any has, and those that its stage's others have."""
    names = {name for other in list_checkpoints(checkpoint.parent) for name in our_files(other) if "/" not in name}
    # Such a checkpoint is of the first release, and its stage may since have gone on under a later one.
    names = set(filter(is_first_release_name, names))
    is_sharded = any(checkpoint.glob("global_step*")) or any(checkpoint.glob("*fsdp*"))
    names |= {TRAINER_STATE_NAME, PROGRESS} | (set() if is_sharded else {OPTIMIZER_NAME, SCHEDULER_NAME})
    return names | our_files(checkpoint)


def _opens(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, framework="pt")
    except (OSError, ValueError, SafetensorError):
        return False
    return zipfile.is_zipfile(path) if path.suffix in (".pt", ".pth") else path.exists()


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
