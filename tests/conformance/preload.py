"""Every import that a run needs, for a process that others are forked from."""

from hf_rlft.rewards.rouge import rouge
from hf_rlft.systems import SYSTEMS, get_system

for name in SYSTEMS:
    get_system(name)
rouge("", "")
