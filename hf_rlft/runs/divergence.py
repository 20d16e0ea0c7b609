"""Stopping at the first loss, gradient or weight that is not finite."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback

from hf_rlft.compat.patching import patched
from hf_rlft.compat.transformers_trainer import watch_grad_norm
from hf_rlft.errors import BrokenModel, Diverged, InputError
from hf_rlft.runs.checkpoints import list_checkpoints, set_aside

# A loss scaler starts at 2**16 or 2**32, and halves at each overflow. After this many in a row, the scale is not why.
_MOST_OVERFLOWS = 40
# How torch, NumPy and SciPy refuse to sample from, or to factorise, what a broken model gives them.
_ABOUT_NAN = re.compile(r"(?<![\w/.-])(nan|inf)s?(?![\w/-])|non-finite|not finite", re.IGNORECASE)


class StopOnDivergence(TrainerCallback):
    """Raises `Diverged` on every process, before anything of a bad step is logged or saved."""

    def __init__(self, trainer: Trainer, stage: str) -> None:
        self.trainer, self.stage = trainer, stage
        self._losses: list[Tensor] = []
        self._overflows = 0
        self._buffers: list[str] = []
        self._last_batch: tuple[dict[str, Any], dict[str, Any]] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around `trainer.train`."""
        trainer = self.trainer
        compute_loss = trainer.compute_loss

        def noting_loss(model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            if not model.training:
                return compute_loss(model, inputs, *args, **kwargs)
            self._last_batch = dict(inputs), kwargs
            self._losses.append((loss := compute_loss(model, inputs, *args, **kwargs)).detach().sum())
            return loss

        # First, since other callbacks go on to use the weights.
        trainer.callback_handler.callbacks.insert(0, self)
        has_trained = False
        try:
            with patched([(trainer, "compute_loss", noting_loss), watch_grad_norm(trainer, self._check_update)]):
                yield
            has_trained = True
            self._check_last_update()
        except (ArithmeticError, RuntimeError, ValueError) as error:
            is_about_nan = not isinstance(error, InputError) and _ABOUT_NAN.search(str(error))
            # Before the first step, nothing can have diverged.
            if not (is_about_nan or isinstance(error, BrokenModel)) or (step := trainer.state.global_step) == 0:
                raise
            last = Path(trainer.args.output_dir) / f"checkpoint-{step}"
            if has_trained and trainer.is_world_process_zero() and last.exists():
                # Or the same command again would resume from it, take no step, and succeed.
                set_aside(last)
            raise self._diverged(f"the model's output ({str(error).splitlines()[0]:.120})", step) from error

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # A mask may hold infinities on purpose.
        buffers = self.trainer.model.named_buffers()
        self._buffers = [name for name, buffer in buffers if buffer.is_floating_point() and buffer.isfinite().all()]

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = self.trainer.model
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        shards = [x.to_local() if isinstance(x, DTensor) else getattr(x, "ds_tensor", x) for x in weights]
        tensors = [x for x in (*shards, *map(model.get_buffer, self._buffers)) if x.numel()]
        with torch.no_grad():
            norms = torch.stack([torch.linalg.vector_norm(x, dtype=torch.float32).to(args.device) for x in tensors])
        # Squared, since a layer norm would turn weights whose square overflows into zeros, and hide them.
        if self._on_any_process(norms.square())[0]:
            raise self._diverged("a weight", state.global_step + 1)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if self._on_any_process(torch.tensor(metrics.get("eval_loss", 0.0)))[0]:
            raise self._diverged("the validation loss", state.global_step)

    def _check_update(self, grad_norm: Tensor | float | None) -> None:
        # A trainer's step need not call `compute_loss`.
        losses, self._losses = torch.stack(self._losses) if self._losses else torch.zeros(1), []
        bad_loss, bad_gradient = self._on_any_process(losses, torch.as_tensor(0.0 if grad_norm is None else grad_norm))
        self._overflows = self._overflows + 1 if bad_gradient else 0
        is_scaled = self.trainer.accelerator.mixed_precision == "fp16"
        if bad_loss or self._overflows > (_MOST_OVERFLOWS if is_scaled else 0):
            raise self._diverged("the loss" if bad_loss else "the gradient", self.trainer.state.global_step + 1)

    def _check_last_update(self) -> None:
        """No further step would show that it left weights which are finite, but whose outputs are not."""
        if self._last_batch is None:
            return
        trainer, (inputs, kwargs) = self.trainer, self._last_batch
        # A pass in training mode moves running statistics, such as a codebook.
        buffers = {name: buffer.clone() for name, buffer in trainer.model.named_buffers()}
        trainer.model_wrapped.train()
        with torch.no_grad(), trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(trainer.model_wrapped, inputs, **kwargs)
            for name, buffer in buffers.items():
                trainer.model.get_buffer(name).copy_(buffer)
        if self._on_any_process(loss)[0]:
            raise BrokenModel("its loss on the last batch")

    def _on_any_process(self, *tensors: Tensor) -> list[bool]:
        """Return for each tensor whether it is not finite on some process."""
        accelerator = self.trainer.accelerator
        whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]
        faults = torch.stack([(~x.isfinite()).any().int().to(accelerator.device) for x in whole])
        return accelerator.reduce(faults, "sum").bool().tolist()

    def _diverged(self, what: str, step: int) -> Diverged:
        checkpoints = list_checkpoints(Path(self.trainer.args.output_dir))
        kept = f"The last checkpoint with finite weights is {checkpoints[-1]}." if checkpoints else "It saved nothing."
        return Diverged(
            f"{self.stage} diverged at step {step}: {what} is not finite. {kept} "
            f"Try a lower `--{self.stage}.learning_rate`{', with `--overwrite`' if checkpoints else ''}."
        )
