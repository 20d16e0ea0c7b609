"""Saving and stopping on SIGTERM or Ctrl-C."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState

from hf_rlft.errors import Stopped

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class SaveOnSignal(TrainerCallback):
    """Finishes the step, saves a checkpoint and raises `Stopped`. A signal to any process stops them all."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._received = 0
        self._agreed = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main_thread = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._receive) for number in _SIGNALS if is_main_thread}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: Any) -> None:
        # A launcher passes Ctrl-C on to processes that have had it already, so only a lone one takes a second as haste.
        if self._received and number == signal.SIGINT and self.accelerator.num_processes == 1:
            raise KeyboardInterrupt
        if not self._received:
            logger.warning("Saving after this step, then stopping.")
        self._received = number

    def _agree(self) -> int:
        received = torch.tensor([self._received], device=self.accelerator.device)
        self._agreed = int(self.accelerator.gather(received).max())
        return self._agreed

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        control.should_save |= bool(self._agree())

    def on_save(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self._agree():
            raise Stopped(f"Saved at step {state.global_step}.", status=128 + self._agreed)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._agree():
            raise Stopped("Stopped at the end of a stage.", status=128 + self._agreed)
