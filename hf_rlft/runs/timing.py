"""How long a stage trained, and on what hardware. Checkpoints keep the count, so a resumed stage adds up."""

import platform
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import Trainer

from hf_rlft.compat.transformers_trainer import wrap_checkpoint_saving
from hf_rlft.data.storage import read_json, write_json

_FILE = "timing.json"


@dataclass(frozen=True)
class Timing:
    """What `timing.json` holds, in a checkpoint or in a stage's output.

    Attributes:
        seconds: By the clock on the wall. Steps that were lost with a killed process do not count.
        hardware: One entry for each kind of machine that the stage ran on.
        is_whole: False if the stage went on from a checkpoint that had no count.
    """

    seconds: float = 0.0
    steps: int = 0
    hardware: list[str] = field(default_factory=list)
    is_whole: bool = True


def read_timing(folder: Path) -> Timing | None:
    if not (folder / _FILE).exists():
        return None
    stored = read_json(folder / _FILE)
    return Timing(**{name: stored[name] for name in asdict(Timing())})


def forget_timing(model: Path) -> None:
    """A model gets shared, and is made of stages' outputs, whose timings are of use only to the run."""
    for path in list(model.rglob(_FILE)):
        path.unlink()


class StageClock:
    """Runs from the moment that it is made."""

    def __init__(self) -> None:
        self._started, self._before = time.monotonic(), Timing()
        self._trainer: Trainer | None = None

    def follow(self, trainer: Trainer, checkpoint: Path | None) -> None:
        """Go on from a checkpoint's count, and write the count into each checkpoint to come.

        Call it before `save_checkpoints_whole`, which builds each checkpoint in `.partial` and then gives it a receipt.
        """
        self._trainer = trainer
        if checkpoint is not None and trainer.args.should_save:
            self._before = read_timing(checkpoint) or Timing(is_whole=False)

        def save_with_timing(save_under: Callable[[Path], None]) -> None:
            save_under(parent := Path(trainer.args.output_dir, ".partial"))
            if trainer.args.should_save:
                self.write(parent / f"checkpoint-{trainer.state.global_step}")

        wrap_checkpoint_saving(trainer, save_with_timing)

    def write(self, folder: Path) -> None:
        device = PartialState().device if self._trainer is None else self._trainer.args.device
        timing = replace(
            self._before,
            seconds=round(self._before.seconds + time.monotonic() - self._started, 2),
            steps=0 if self._trainer is None else self._trainer.state.global_step,
            hardware=list(dict.fromkeys([*self._before.hardware, _hardware(device)])),
        )
        write_json(folder / _FILE, asdict(timing))


def _hardware(device: torch.device) -> str:
    if device.type == "cpu":
        threads = torch.get_num_threads()
        name = f"{_processor()} (CPU, {threads} thread{'s' * (threads > 1)})"
    else:
        name = device.type
        # Only some kinds of accelerator tell their name.
        with suppress(Exception):
            name = torch.get_device_module(device).get_device_name(device)
    return name if (count := PartialState().num_processes) == 1 else f"{count} processes, each on {name}"


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()
