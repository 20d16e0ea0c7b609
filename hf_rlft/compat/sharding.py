"""Every use of the private names of FSDP2, DeepSpeed's ZeRO-3, and the way in which Accelerate sets them up."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import accelerate.accelerator
import torch
from accelerate import DistributedType, PartialState
from accelerate.utils import fsdp_utils, is_peft_model, parse_flag_from_env
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from hf_rlft.compat.patching import Patch, patched

_IS_GATHERED = "hf_rlft_is_gathered"


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 or ZeRO-3 holds the weights now, so that every process must make the same passes."""
    if _IS_GATHERED in module.__dict__:
        return False
    return any(isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in module.parameters())


def gathers_by_module(module: nn.Module) -> bool:
    """Whether each call of a module's parts is a collective, and a weight is there only during its own module's."""
    if _IS_GATHERED in module.__dict__:
        return False
    return any(hasattr(weight, "ds_id") for weight in module.parameters())


def has_collectives_within(module: nn.Module) -> bool:
    has_units = _IS_GATHERED not in module.__dict__ and any(isinstance(part, FSDPModule) for part in module.modules())
    return has_units or gathers_by_module(module)


def gather_with_parent(module: nn.Module) -> None:
    """Have ZeRO-3 gather the weights of a module's parts when the module itself is called."""
    import deepspeed

    for part in module.children():
        for weight in part.parameters():
            deepspeed.zero.register_external_parameter(module, weight)


def bytes_of_shards(model: nn.Module) -> int:
    """Return the size of the sharded weights, once gathered."""
    sharded = (weight for weight in model.parameters() if isinstance(weight, DTensor) or hasattr(weight, "ds_id"))
    return sum(getattr(weight, "ds_numel", weight.numel()) * weight.element_size() for weight in sharded)


def marked_as_gathered(model: nn.Module) -> AbstractContextManager[None]:
    """Once the weights are whole, take off every hook that would make a pass a collective. TRL leaves the root's."""
    patches: list[Patch] = []
    for module in model.modules():
        patches.append((module, _IS_GATHERED, True))
        for name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(module, name)
            patches.append((module, name, type(hooks)((key, x) for key, x in hooks.items() if not _is_of_sharding(x))))
    return patched(patches)


@contextmanager
def gathered_from_fsdp2(model: nn.Module, dtype: torch.dtype | None) -> Iterator[None]:
    """Give a model whole copies of its weights, for passes without gradients."""
    for unit in model.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()
    whole: dict[Any, Any] = {
        weight: _whole(weight, dtype) for weight in model.parameters() if isinstance(weight, DTensor)
    }
    patches: list[Patch] = []
    for module in model.modules():
        patches.append((module, "_parameters", {name: whole.get(x, x) for name, x in module._parameters.items()}))
    if hasattr(type(model), "generate"):
        # `Trainer` has made it gather the root's weights.
        patches.append((model, "generate", type(model).generate.__get__(model)))  # type: ignore[attr-defined]
    with patched(patches):
        yield


def _whole(weight: DTensor, dtype: torch.dtype | None) -> nn.Parameter:
    shard: Any = weight.detach().to(dtype if dtype and weight.is_floating_point() else weight.dtype)
    return nn.Parameter(shard.to(weight.device_mesh.device_type).full_tensor(), weight.requires_grad)


def _is_of_sharding(hook: Any) -> bool:
    return getattr(hook, "__module__", "").startswith(("torch.distributed.fsdp", "deepspeed."))


def allow_fsdp_on_cpus() -> None:
    """Call before making an `Accelerator`. On CPUs it would ignore the launcher's FSDP, and silently run DDP."""
    if parse_flag_from_env("ACCELERATE_USE_FSDP") and PartialState().distributed_type == DistributedType.MULTI_CPU:
        PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU


@contextmanager
def sharding_our_way(args: TrainingArguments | None) -> Iterator[None]:
    """Around whatever hands a model to FSDP2 or DeepSpeed, or loads a checkpoint into it."""
    prepare = accelerate.accelerator.fsdp2_prepare_model

    def prepare_with_embeddings_in_the_root(accelerator: Any, model: nn.Module) -> nn.Module:
        # Accelerate 1.16 makes units of the embedding and the head. It misses that they share a weight when PEFT has
        # wrapped them, and that an encoder-decoder has more holders of it. The root also has them at hand for our head.
        with patched((model, f"get_{end}_embeddings", lambda: None) for end in ("input", "output")):
            return prepare(accelerator, model)

    load = fsdp_utils._set_model_state_dict

    def load_each_module_once(model: nn.Module, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        # A tied head shares the module of the added tokens' rows. torch 2.13 saves it twice, but loads only one name.
        firsts, names = dict(model.named_modules()), dict(model.named_modules(remove_duplicate=False))
        repeats = {name.removeprefix("_orig_mod.") for name in names.keys() - firsts if is_peft_model(model)}
        return load(
            model, {k: x for k, x in state_dict.items() if k.rpartition(".")[0] not in repeats}, *args, **kwargs
        )

    patches: list[Patch] = [
        (accelerate.accelerator, "fsdp2_prepare_model", prepare_with_embeddings_in_the_root),
        (fsdp_utils, "_set_model_state_dict", load_each_module_once),
    ]
    if getattr(getattr(args, "deepspeed_plugin", None), "zero_stage", 0) == 3:
        patches.append(_partitioning_first())
    with patched(patches):
        yield


def _partitioning_first() -> Patch:
    """DeepSpeed puts a whole model on the device before it partitions it, unless that has been done already."""
    import deepspeed

    initialize = deepspeed.initialize

    def partition_and_initialize(*args: Any, model: nn.Module, **kwargs: Any) -> Any:
        config = kwargs.get("config") or kwargs.get("config_params") or {}
        if (
            config.get("zero_optimization", {}).get("stage") == 3
            and kwargs.get("mpu") is None
            and not is_sharded(model)
        ):
            halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
            dtype = next((halves[name] for name in halves if config.get(name, {}).get("enabled") is True), None)
            device = torch.device(deepspeed.get_accelerator().current_device_name())
            buffer: Tensor
            for buffer in model.buffers():
                buffer.data = buffer.data.to(device)
            for weight in model.parameters() if dtype else []:
                weight.data = weight.data.to(dtype) if weight.is_floating_point() else weight.data
            deepspeed.zero.Init(module=model, config_dict_or_path=config, dtype=dtype or torch.float32)
        return initialize(*args, model=model, **kwargs)

    return deepspeed, "initialize", partition_and_initialize
