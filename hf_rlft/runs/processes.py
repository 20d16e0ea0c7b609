"""What the launcher asked for, and how each stage takes it."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, patch_environment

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
