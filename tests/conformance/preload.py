"""Every import that a run needs, for a process that makes many runs or that others are forked from."""

import gc
import os
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec

import torch

from hf_rlft.api import SYSTEMS, get_system
from hf_rlft.rewards.rouge import rouge
from tests.conformance.runs import few_resamples

for name in SYSTEMS:
    get_system(name)
rouge("", "")
# Every trainer imports it, through Accelerate. With a GPU it would start CUDA, which does not survive a fork.
if find_spec("deepspeed") and torch.accelerator.current_accelerator() is None:
    import_module("deepspeed")
# As in the two `conftest.py`.
(_held := ExitStack()).enter_context(few_resamples())
os.fsync = lambda descriptor: None
# Every trainer collects garbage as it starts, and would walk through all these modules each time.
gc.freeze()
