"""Replaying a step of decoding as a CUDA graph, which spares the host its many small launches."""

from collections.abc import Callable

import torch
from torch import Tensor


class CapturedStep:
    """Stands in for a function of tensors whose shapes, and whose other tensors' addresses, do not change.

    The first call runs as usual, so that whatever is set up lazily is ready. The second is recorded. Each result is
    overwritten by the next call.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], None] | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        if not self._inputs:
            self._inputs = [given.clone() for given in inputs]
            return self.function(*inputs)
        for buffer, given in zip(self._inputs, inputs, strict=True):
            buffer.copy_(given)
        if self._replay is None:
            self._output, self._replay = self.record(lambda: self.function(*self._inputs))
        else:
            self._replay()
        return self._output

    def record(self, run: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        """Run once. Return the result, and a function that does the same work on the same memory again."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a data loader's, may go on using the device.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = run()
        graph.replay()
        return output, graph.replay
