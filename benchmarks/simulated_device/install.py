"""Importing this module makes the simulated device the process's accelerator."""

import ctypes
import os
import sys
import types
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from benchmarks.simulated_device.build import build

torch.utils.rename_privateuse1_backend("sim")
_BACKEND = ctypes.CDLL(build())
_BACKEND.register_hooks()
_KERNELS = torch.library.Library("aten", "IMPL")
DEVICE = torch.device("sim", 0)


@contextmanager
def host_waits() -> Iterator[Counter[tuple[str, str]]]:
    """Count what would make the host wait for a GPU, by its kind and by the innermost line of hf_rlft that led to it.

    The kinds are `item`, `to host`, `to device` (unless it is `non_blocking`), and operations such as `aten::nonzero`.
    """
    waits: Counter[tuple[str, str]] = Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def listener(kind: bytes) -> None:
        frame: Any = sys._getframe(1)
        while frame and "/hf_rlft/" not in frame.f_code.co_filename:
            frame = frame.f_back
        place = f"{frame.f_code.co_filename.rpartition('/hf_rlft/')[2]}:{frame.f_lineno}" if frame else ""
        waits[kind.decode(), place] += 1

    _BACKEND.set_listener(listener)
    try:
        yield waits
    finally:
        _BACKEND.set_listener(None)


def _ignore(*args: Any, **kwargs: Any) -> None:
    pass


def _gru_cell(input_gates: Any, hidden_gates: Any, state: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    """torch expects any device but the CPU to have this fused."""
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    (input_reset, input_update, input_new), (reset, update, new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    new = (input_new + (input_reset + reset).sigmoid() * new).tanh()
    return (new + (input_update + update).sigmoid() * (state - new)).to(state.dtype), state.new_empty(0)


def _tell_torch() -> None:
    module = types.ModuleType("torch.sim")
    vars(module).update(
        dict.fromkeys(["manual_seed", "manual_seed_all", "synchronize", "empty_cache", "set_device"], _ignore),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *args, **kwargs: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        current_device=lambda: 0,
        device_count=lambda: 1,
        device=lambda *args: nullcontext(),
        # Its default generator is the CPU's.
        get_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        set_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
        _utils=types.SimpleNamespace(_get_device_index=lambda *args, **kwargs: 0),
    )
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    torch.accelerator.empty_cache = _ignore
    _KERNELS.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    # `Module.to` must keep each Parameter, as it does for CUDA, or tied weights come apart.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _KERNELS.impl("_has_compatible_shallow_copy_type", lambda first, second: True, key)


def _tell_the_libraries() -> None:
    """They know only real devices by name."""
    import accelerate.accelerator
    import peft.utils.save_and_load
    import safetensors.torch
    import transformers.integrations.hub_kernels
    import transformers.training_args

    os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
    accelerate.state.PartialState.default_device = property(lambda self: DEVICE)
    # That variable is for transformers. Accelerate would follow it even under `use_cpu`.
    accelerate.state.PartialState.set_device = lambda self: setattr(
        self, "device", torch.device("cpu") if self._cpu else DEVICE
    )
    accelerate.accelerator.is_bf16_available = lambda *args: True
    accelerate.accelerator.get_grad_scaler = lambda *args, **kwargs: torch.amp.GradScaler("sim", **kwargs)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    transformers.integrations.hub_kernels.get_device_type = lambda device: "cpu"
    peft.utils.save_and_load.safe_load_file = lambda path, device="cpu", **kwargs: {
        name: weight.to(device) for name, weight in safetensors.torch.load_file(path).items()
    }


_tell_torch()
_tell_the_libraries()
