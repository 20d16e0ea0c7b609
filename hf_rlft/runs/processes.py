"""Working on several processes: what the launcher asked for, sharing out batches, and one progress bar."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object, patch_environment
from torch import nn
from tqdm.auto import tqdm

from hf_rlft.compat.sharding import is_sharded
from hf_rlft.errors import InputError, Stopped


def launcher_settings(shards: bool) -> AbstractContextManager[None]:
    """Build and run a stage under this.

    Args:
        shards: Whether the stage's model may be sharded. A small one is copied to every process, whatever the launcher.
    """
    if shards:
        return nullcontext()
    return patch_environment(ACCELERATE_USE_DEEPSPEED="false", ACCELERATE_USE_FSDP="false")


def device_defaults(wants_cpu: bool) -> dict[str, Any]:
    """Return the training arguments that a machine with no accelerator needs."""
    if torch.accelerator.is_available() and not wants_cpu:
        return {}
    # `use_cpu` would silently skip DeepSpeed, and with no backend named it would misread the world size.
    uses_deepspeed = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
    device = {"ddp_backend": "gloo"} if uses_deepspeed else {"use_cpu": True}
    return {**device, "bf16": False, "dataloader_pin_memory": False}


@contextmanager
def shared_refusal() -> Iterator[None]:
    """Raise the main process's `InputError` or `Stopped` on every process, so that none waits for one that has gone."""
    raised: list[Exception | None] = [None]
    try:
        yield
    except (InputError, Stopped) as error:
        raised[0] = error
    if PartialState().num_processes > 1:
        broadcast_object_list(raised)
    if raised[0] is not None:
        raise raised[0]


# NFS may go on denying a new file for this long.
_SECONDS_TO_SEE_A_FILE = 60


def require_shared_inputs(folder: Path, rows: dict[str, int]) -> None:
    """Refuse processes that see different run folders, or splits of different sizes. Each must call this."""
    if (processes := PartialState()).num_processes == 1:
        return
    # The first process holds this file's lock, and nothing else reads what is in it.
    mark, token = folder / ".lock", secrets.token_hex()
    if processes.is_main_process:
        mark.write_text(token)
    token, deadline = gather_object([token])[0], time.monotonic() + _SECONDS_TO_SEE_A_FILE
    while not (is_shared := mark.exists() and mark.read_text() == token) and time.monotonic() < deadline:
        time.sleep(0.5)

    views = gather_object([(is_shared, folder, rows)])
    for rank, (is_shared, own_folder, own_rows) in enumerate(views):
        if not is_shared:
            raise InputError(
                f"Process {rank} does not see the first one's files in {own_folder}. Give every node an "
                "`--output_dir` on a file system that all of them share."
            )
        if own_rows != views[0][2]:
            raise InputError(
                f"The processes have read different data: the first has the rows {views[0][2]}, and process {rank} "
                f"has {own_rows}. Give every node the same `--data`."
            )


Item = TypeVar("Item")

_SECONDS_BEFORE_A_BAR = 2.0
# A log file keeps every drawing of a bar.
_SECONDS_BETWEEN_LOGGED_BARS = 30


def bar_pace() -> dict[str, Any]:
    """Return tqdm's arguments for a bar that is redrawn often in a terminal, and seldom in a log."""
    pause = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
    return {"mininterval": pause, "maxinterval": _SECONDS_BETWEEN_LOGGED_BARS}


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items. The first process shows a bar on stderr, once the step has proved not to be quick."""
    is_first = os.environ.get("RANK", "0") == "0"
    timing = {"delay": _SECONDS_BEFORE_A_BAR, **bar_pace()}
    yield from tqdm(items, description, total, leave=False, disable=not is_first, **timing)


Output = TypeVar("Output")


def map_batches(
    function: Callable[[Any, int], Sequence[Output]], items: Sequence[Any], batch_size: int, model: nn.Module
) -> list[Output]:
    """Return the outputs for all items, on every process. `function` takes a batch and the place of its first item."""
    processes, starts = PartialState(), range(0, len(items), batch_size)
    # With sharded weights every pass of the model is a collective, so all processes must make the same ones.
    in_step = is_sharded(model)
    local_starts = starts if in_step else starts[processes.process_index :: processes.num_processes]
    done = [(start, function(items[start : start + batch_size], start)) for start in track(local_starts, "Evaluating")]
    batches = dict(done if in_step else gather_object(done))
    return [output for start in starts for output in batches[start]]
