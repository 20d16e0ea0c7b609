"""Replaying a step of decoding as a CUDA graph, which spares the host its many small launches."""

import gc
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

# A graph's memory is used again only by a graph in the same pool, and a pool lasts only while it has a graph.
_LATEST_GRAPHS: dict[int, torch.cuda.CUDAGraph] = {}


class CapturedStep:
    """Runs one function of tensors whose shapes, and whose other tensors' addresses, do not change.

    The first call runs as usual, so that whatever is set up lazily is ready. The second is recorded, unless the first
    waited for the device. It does not keep the function, whose owner and its cache would then wait for the collector.
    """

    def __init__(self) -> None:
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], None] | None = None
        self._waits = False

    def __call__(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._waits:
            return function(*inputs)
        if not self._inputs:
            self._inputs = [given.clone() for given in inputs]
            output, self._waits = self.rehearse(lambda: function(*inputs))
            return output
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer.copy_(given)
        if self._replay is None:
            self._output, self._replay = self.record(lambda: function(*self._inputs))
        else:
            self._replay()
        # Another graph in the pool may use its memory.
        return self._output.clone()

    def rehearse(self, run: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Run once. Return the result, and whether the host waited for the device, which a graph cannot record."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = run()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = [warning for warning in caught if "synchronizing CUDA operation" in str(warning.message)]
        if waits:
            _report_wait(waits[0].filename, waits[0].lineno)
        return output, bool(waits)

    def record(self, run: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        """Run once. Return the result, and a function that does the same work on the same memory again."""
        graph, device = torch.cuda.CUDAGraph(), self._inputs[0].device
        latest, stream = _LATEST_GRAPHS.get(device.index), _side_stream(device)
        # `torch.cuda.graph` would also empty the allocator's cache, which the update would have to fill again.
        with torch.cuda.stream(stream), _without_collection():
            # Other threads, such as a data loader's, may go on using the device.
            graph.capture_begin(latest.pool() if latest else None, capture_error_mode="thread_local")
            try:
                output = run()
            finally:
                graph.capture_end()
        _LATEST_GRAPHS[device.index] = graph
        graph.replay()
        return output, graph.replay


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph, as the collector might, would spoil the one that is being recorded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded."""
    return torch.cuda.Stream(device)


@cache
def _report_wait(file: str, line: int) -> None:
    logger.info("Sampling is not replayed as a CUDA graph, since %s:%d waits for the device.", file, line)
