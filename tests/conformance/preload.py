"""What every run pays for once, for a process that makes many runs or that others are forked from. Import it first."""

import gc
import os
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec


def _import_everything():
    import torch
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    from hf_rlft.api import SYSTEMS, get_system
    from hf_rlft.rewards.rouge import rouge
    from tests.conformance.runs import few_resamples

    for name in SYSTEMS:
        get_system(name)
    for name in ("t5", "llama"):
        import_module(f"transformers.models.{name}.modeling_{name}")
    rouge("", "")
    # The first model that is loaded or saved compiles the patterns of every architecture.
    get_checkpoint_conversion_mapping("llama")
    # Every trainer imports it, through Accelerate. With a GPU it would start CUDA, which does not survive a fork.
    if find_spec("deepspeed") and torch.accelerator.current_accelerator() is None:
        # The marks are for a profiler.
        import_module("deepspeed.utils.nvtx").enable_nvtx = False
    # As in the two `conftest.py`.
    _held.enter_context(few_resamples())
    os.fsync = lambda descriptor: None


_held = ExitStack()
gc.disable()
_import_everything()
# Every trainer collects garbage as it starts, and would walk through all these modules each time.
gc.freeze()
gc.enable()
