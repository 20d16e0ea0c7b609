"""A simulated accelerator, `sim`, for finding on a CPU what would break on a GPU or a Mac.

It is a real torch backend, so its tensors are plain `torch.Tensor`s. As CUDA does, it refuses tensors and generators of
another device and `.numpy()`, and it autocasts by CUDA's lists of operations. As Apple's MPS does, it refuses float64.
It has no fused attention, Triton, CUDA graphs or NCCL, and says nothing about speed or memory.

A process with `HF_RLFT_SIMULATED_DEVICE=1` gets it from `find_device`, and Accelerate and transformers then take it for
their GPU. That cannot be undone, so it needs a process of its own.
"""

import os

import torch

VARIABLE = "HF_RLFT_SIMULATED_DEVICE"


def find_device() -> torch.device:
    """Return the simulated device if it is asked for, or else the real accelerator, or else the CPU."""
    if os.environ.get(VARIABLE) == "1":
        from benchmarks.simulated_device.install import DEVICE

        return DEVICE
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
