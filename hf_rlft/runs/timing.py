"""How long each stage of a run trained, and on what hardware.

The record is one file in the run folder. It differs from run to run, so it has no place in the metrics, the results or
a model. Nor is it in a checkpoint, where it would pass for a user's file if the checkpoint lost its receipt.
"""

import platform
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import TrainerCallback, TrainerState

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.errors import InputError


@dataclass(frozen=True)
class Timing:
    """One stage's record.

    Attributes:
        seconds: By the clock on the wall. What a killed process did after its last checkpoint does not count.
        hardware: One entry for each kind of machine that the stage ran on.
        is_whole: False if the stage went on from a checkpoint, but had no record to go on from.
    """

    seconds: float = 0.0
    steps: int = 0
    hardware: list[str] = field(default_factory=list)
    is_whole: bool = True


def read_timings(path: Path) -> dict[str, Timing]:
    """Return the records by stage. No run depends on them, so a file that is missing or damaged has none."""
    with suppress(InputError, KeyError, TypeError):
        return {stage: Timing(**stored) for stage, stored in read_json(path)["stages"].items()} if path.exists() else {}
    return {}


class StageClock(TrainerCallback):
    """Runs from the moment that it is made, and writes its stage's record at each checkpoint."""

    def __init__(self, path: Path, stage: str) -> None:
        self.path, self.stage = path, stage
        self._started, self._before = time.monotonic(), Timing()
        self._steps, self._device = 0, torch.device("cpu")

    def resume(self) -> None:
        """Add to the stage's record, in place of replacing it."""
        self._before = read_timings(self.path).get(self.stage, Timing(is_whole=False))

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._steps, self._device = state.global_step, args.device
        if state.is_world_process_zero:
            self.write()

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self._steps, self._device = state.global_step, args.device

    def write(self) -> None:
        timing = replace(
            self._before,
            seconds=round(self._before.seconds + time.monotonic() - self._started, 2),
            steps=self._steps,
            hardware=list(dict.fromkeys([*self._before.hardware, _hardware(self._device)])),
        )
        timings = read_timings(self.path) | {self.stage: timing}
        write_json(self.path, {"stages": {stage: asdict(record) for stage, record in timings.items()}})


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
