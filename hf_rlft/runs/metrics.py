"""`metrics.jsonl`, and what a person sees while it is written."""

import json
import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerState

from hf_rlft.data.storage import write_text
from hf_rlft.runs.processes import bar_pace


class MetricsFile:
    """A line of JSON for each log step of each stage."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        records = []
        for line in self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else []:
            # A kill can cut the last line short. It is written again after the resume.
            with suppress(json.JSONDecodeError):
                records.append(json.loads(line))
        return records

    def count(self, stage: str) -> int:
        return sum(record["stage"] == stage for record in self.read())

    def append(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        record = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def rewind(self, stage: str, lines: int) -> None:
        """Keep only a stage's first lines: the rest are of steps that will be taken again."""
        seen: Counter[str] = Counter()
        kept = []
        for record in self.read():
            seen[record["stage"]] += 1
            if record["stage"] != stage or seen[stage] <= lines:
                kept.append(json.dumps(record) + "\n")
        write_text(self.path, "".join(kept))


class LogToFile(TrainerCallback):
    def __init__(self, metrics: MetricsFile, stage: str) -> None:
        self.metrics = metrics
        self.stage = stage

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # A short trial would otherwise log nothing, and its report could judge neither limits nor warning signs.
        if args.logging_strategy == "steps" and state.global_step == state.max_steps < state.logging_steps:
            control.should_log = True

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        # The closing summary covers only the time since the last resume, so would mislead.
        if state.is_world_process_zero and "train_runtime" not in logs:
            self.metrics.append({"stage": self.stage, "step": state.global_step, **logs})


class StageProgress(ProgressCallback):
    """The trainer's bar, named for the stage, with the latest loss or reward beside it instead of a line a step."""

    def __init__(self, stage: str) -> None:
        super().__init__()
        self.stage = stage

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        # The parent's bar draws itself before it can be named.
        if state.is_world_process_zero:
            self.training_bar = tqdm(total=state.max_steps, desc=self.stage, dynamic_ncols=True, **bar_pace())
        self.current_step = 0

    def close(self) -> None:
        """So that the message of a stage that stops early begins on a line of its own."""
        if self.training_bar is not None:
            self.training_bar.close()

    def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        name = "reward" if "reward" in logs else "loss"
        if self.training_bar is not None and logs.get(name) is not None:
            self.training_bar.set_postfix({name: f"{logs[name]:.3g}"}, refresh=False)
