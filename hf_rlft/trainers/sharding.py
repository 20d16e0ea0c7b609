"""Working with a trainer's model when DeepSpeed or FSDP has spread its weights over the processes."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import psutil
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import Trainer
from trl.distributed import DistributedBackend
from trl.models import unwrap_model_for_generation

from hf_rlft.compat.sharding import bytes_of_shards, gathered_from_fsdp2, is_sharded, marked_as_gathered

# Sampling needs room for keys, values and logits beside the weights.
_HEADROOM = 1.25


def has_sharded_weights(trainer: Trainer) -> bool:
    return trainer.is_fsdp_enabled or DistributedBackend(trainer.accelerator).is_zero3


def gathering_obstacle(trainer: Trainer) -> str | None:
    """Say why each process cannot have all the weights at once. Every process must call this."""
    if not is_sharded(trainer.model):
        return None
    if not getattr(trainer.args, "ds3_gather_for_generation", True):
        return "`ds3_gather_for_generation` is false, so the weights stay sharded"
    if DistributedBackend(trainer.accelerator).fsdp_version == 1:
        return "FSDP1 holds the weights"
    needed, free = (
        _HEADROOM * bytes_of_shards(trainer.model),
        min(gather_object([_free_bytes(trainer.accelerator.device)])),
    )
    if needed > free:
        return f"the whole weights and room to sample need {needed / 1e9:.3g} GB, and only {free / 1e9:.3g} GB are free"
    return None


def _free_bytes(device: torch.device) -> float:
    if device.type == "cpu":
        return psutil.virtual_memory().available / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cached = torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()
    return getattr(torch, device.type).mem_get_info()[0] + cached


@contextmanager
def whole_weights(trainer: Trainer) -> Iterator[None]:
    """For passes without gradients: gather sharded weights once, if they fit. Every process must enter.

    `is_sharded` then tells whether the processes must still keep in step.
    """
    model, backend = trainer.model, DistributedBackend(trainer.accelerator)
    gathers = is_sharded(model) and gathering_obstacle(trainer) is None
    with ExitStack() as stack:
        unwrapping = unwrap_model_for_generation(
            trainer.model_wrapped,
            trainer.accelerator,
            gather_deepspeed3_params=gathers,
            gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
        )
        stack.enter_context(unwrapping)
        stack.enter_context(backend.summon_full_params(trainer.model_wrapped, recurse=False))
        if gathers and backend.fsdp_version == 2:
            policy = trainer.accelerator.state.fsdp_plugin.mixed_precision_policy
            stack.enter_context(gathered_from_fsdp2(model, policy and policy.param_dtype))
        if gathers:
            stack.enter_context(marked_as_gathered(model))
        yield


def whole_if_sharded(trainer: Trainer) -> AbstractContextManager[None]:
    return whole_weights(trainer) if is_sharded(trainer.model) else nullcontext()


def trained_weights(trainer: Trainer, part: nn.Module | None = None) -> dict[str, Tensor]:
    """Return a whole copy of each parameter that trains, in the model or a part of it. Every process must call this."""
    weights = (part or trainer.model).named_parameters()
    return whole_copies(trainer, {name: weight for name, weight in weights if weight.requires_grad})


def whole_copies(trainer: Trainer, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    with DistributedBackend(trainer.accelerator).gather_params(list(weights.values())):
        whole = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in weights.items()}
        return {name: weight.detach().to("cpu", copy=True) for name, weight in whole.items()}
