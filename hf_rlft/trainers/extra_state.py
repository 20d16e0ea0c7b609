"""State beside the weights and the optimiser, such as a buffer or a baseline, that a checkpoint must hold."""

from pathlib import Path

from transformers import Trainer


class ExtraStateTrainer(Trainer):
    """Gives a plain `Trainer` the two hooks that our GRPO trainer has. Every process calls both."""

    def save_extra_state(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def load_extra_state(self, checkpoint: Path) -> None:
        raise NotImplementedError

    def _save_rng_state(self, output_dir: str) -> None:
        # Of the steps of a save, this one runs on every process, once the folder is there.
        super()._save_rng_state(output_dir)
        self.save_extra_state(Path(output_dir))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.load_extra_state(Path(checkpoint))
