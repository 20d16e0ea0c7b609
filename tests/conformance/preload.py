"""Every import that a run needs, for a process that makes many runs or that others are forked from."""

import gc

from hf_rlft.api import SYSTEMS, get_system
from hf_rlft.rewards.rouge import rouge

for name in SYSTEMS:
    get_system(name)
rouge("", "")
# Every trainer collects garbage as it starts, and would walk through all these modules each time.
gc.freeze()
