"""Every use of the private names of transformers' `Trainer`, which a model that only generates need not import."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from hf_rlft.compat.patching import Patch, patched
from hf_rlft.compat.sharding import allow_fsdp_on_cpus, sharding_our_way


class TrainerSeams(Trainer):
    """`Trainer`, calling the hooks below on every process."""

    _is_checkpointing = False

    def save_weights(self, folder: Path) -> None:
        """Write what `Trainer` itself does. This is a checkpoint's model."""
        super().save_model(str(folder), _internal_call=True)

    def save_final_model(self, folder: Path) -> None:
        """Write a folder that `hf_rlft.load` opens."""
        raise NotImplementedError

    def on_weights_loaded(self, checkpoint: Path) -> None:
        """Called on a resume, and when the best checkpoint is loaded at the end."""

    def save_extra_state(self, checkpoint: Path) -> None:
        """Save what a resume needs beside the weights and the optimiser, such as a buffer or a baseline."""

    def load_extra_state(self, checkpoint: Path) -> None:
        """Restore what `save_extra_state` wrote."""

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        save = self.save_weights if self._is_checkpointing else self.save_final_model
        save(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def create_accelerator_and_postprocess(self) -> None:
        allow_fsdp_on_cpus()
        super().create_accelerator_and_postprocess()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        with sharding_our_way(self.args):
            return super()._prepare_for_training(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        checkpoint = Path(self._get_output_dir(trial)) / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        checkpoint.mkdir(parents=True, exist_ok=True)
        # First, so that it is there when the checkpoint is pushed.
        self.save_extra_state(checkpoint)
        with patched([(self, "_is_checkpointing", True)]):
            super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.load_extra_state(Path(checkpoint))

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(checkpoint, *args, **kwargs)
        self.on_weights_loaded(Path(checkpoint))

    def _load_best_model(self) -> None:
        with sharding_our_way(self.args):
            super()._load_best_model()
        self.on_weights_loaded(Path(self.state.best_model_checkpoint))


def wrap_checkpoint_saving(trainer: Trainer, wrapper: Callable[[Callable[[Path], None]], None]) -> None:
    """Have `wrapper` called for each checkpoint. It is given a function that saves the checkpoint under a folder."""
    save = trainer._save_checkpoint

    def wrapped(model: nn.Module, trial: Any) -> None:
        def save_under(folder: Path) -> None:
            with patched([(trainer, "_get_output_dir", lambda trial: str(folder))]):
                save(model, trial)

        wrapper(save_under)

    trainer._save_checkpoint = wrapped


def unlogged_loss(trainer: Trainer) -> dict[str, Any]:
    """Return the sum of this process's losses since its last log, and the step of that log."""
    return {"loss": trainer._tr_loss.item(), "since_step": trainer._globalstep_last_logged}


def restore_unlogged_loss(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Call when training has begun."""
    trainer._tr_loss += saved["loss"]
    trainer._globalstep_last_logged = saved["since_step"]


def skip_remaining_steps(trainer: Trainer) -> None:
    """For `max_steps` of 0, or a resume from the very last step. In both, transformers would take one more."""
    trainer._run_epoch = lambda *args, **kwargs: setattr(trainer.control, "should_training_stop", True)


def watch_grad_norm(trainer: Trainer, watch: Callable[[Any], None]) -> Patch:
    """Return a patch that shows each step's gradient norm to `watch`, before the optimiser uses the gradient."""
    get_grad_norm = trainer._get_grad_norm

    def watched(*args: Any, **kwargs: Any) -> Any:
        watch(norm := get_grad_norm(*args, **kwargs))
        return norm

    return trainer, "_get_grad_norm", watched


def avoid_data_parallel(args: TrainingArguments) -> None:
    """Have a process that sees several GPUs use only the first, as `Trainer` itself does for a split model."""
    args._n_gpu = min(args.n_gpu, 1)
