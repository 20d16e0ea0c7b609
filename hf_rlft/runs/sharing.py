"""Sharing out the batches of an evaluation among the processes."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object
from torch import nn

from hf_rlft.rollouts.support import is_sharded
from hf_rlft.runs.progress import track

Output = TypeVar("Output")


def map_batches(
    function: Callable[[Any, int], Sequence[Output]], items: Sequence[Any], batch_size: int, model: nn.Module
) -> list[Output]:
    """Return the outputs for all items, on every process. `function` takes a batch and the place of its first item."""
    processes, starts = PartialState(), range(0, len(items), batch_size)
    # With sharded weights every pass of the model is a collective, so all processes must make the same ones.
    in_step = is_sharded(model)
    own = starts if in_step else starts[processes.process_index :: processes.num_processes]
    done = [(start, function(items[start : start + batch_size], start)) for start in track(own, "Evaluating")]
    batches = dict(done if in_step else gather_object(done))
    return [output for start in starts for output in batches[start]]
