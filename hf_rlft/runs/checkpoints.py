"""Checkpoints that appear whole or not at all."""

import re
import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer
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

    def save_whole(model: Any, trial: Any) -> None:
        state, name = trainer.state, f"checkpoint-{trainer.state.global_step}"
        if trainer.args.should_save:
            shutil.rmtree(workshop, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()
        try:
            with patched([(trainer, "_get_output_dir", lambda trial: str(workshop))]):
                save(model, trial)
            trainer.accelerator.wait_for_everyone()
            best = stage_dir / f"checkpoint-{state.best_global_step}"
            if best.name == name or best.exists():
                state.best_model_checkpoint = str(best)
            if trainer.args.should_save:
                state.save_to_json(str(workshop / name / TRAINER_STATE_NAME))
                # A pickle that nothing reads: the settings are in the recipe.
                (workshop / name / TRAINING_ARGS_NAME).unlink(missing_ok=True)
                write_json(workshop / name / _PROGRESS, {"metrics_lines": metrics.count(stage_dir.name)})
                publish(workshop / name, stage_dir / name)
                _prune(stage_dir, trainer.args.save_total_limit, state.best_model_checkpoint)
        finally:
            if trainer.args.should_save:
                shutil.rmtree(workshop, ignore_errors=True)
        trainer.accelerator.wait_for_everyone()

    trainer._save_checkpoint = save_whole


def _prune(stage_dir: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` checkpoints, among them the best and always the newest."""
    checkpoints = list_checkpoints(stage_dir)
    others = [path for path in checkpoints[:-1] if best is None or path.name != Path(best).name]
    for path in others[: max(0, len(checkpoints) - limit)] if limit else []:
        remove(path)
