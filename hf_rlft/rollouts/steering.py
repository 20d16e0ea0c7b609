"""Models that add something of their own, such as a countdown, to the embedding of each completion token.

Such a model has a module `steering`.
It takes `RolloutBatch`, and returns shape `(B, C, D)`, where position `t` depends only on
the prompt and on the completion up to and with token `t`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hf_rlft.data.batches import RolloutBatch


def is_steered(lm: nn.Module) -> bool:
    return hasattr(lm, "steering")


@contextmanager
def steered(lm: Any, offsets: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """On each pass of the decoder, add `offsets(input_ids)` to its embeddings. It does nothing to a plain model."""
    if not is_steered(lm):
        yield
        return
    decoder = lm.get_decoder()

    def embed(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]] | None:
        ids = args[0] if args else kwargs["input_ids"]
        if (added := offsets(ids)) is None:
            return None
        embeddings = decoder.get_input_embeddings()(ids)
        args, kwargs = ((None, *args[1:]), kwargs) if args else (args, {**kwargs, "input_ids": None})
        return args, {**kwargs, "inputs_embeds": embeddings + added.to(embeddings.dtype)}

    with decoder.register_forward_pre_hook(embed, with_kwargs=True):
        yield


def offsets_at_the_end(lm: Any, rows: RolloutBatch, drop_last: bool = False) -> Callable[[Tensor], Tensor]:
    """For a pass whose inputs end with the completions, or with all but their last column."""

    def offsets(ids: Tensor) -> Tensor:
        added = lm.steering(rows)[:, : -1 if drop_last else None]
        return nn.functional.pad(added, (0, 0, ids.size(1) - added.size(1), 0))

    return offsets


class StepOffsets:
    """For decoding: the first pass reads no completion token, and each later one reads the next of every row."""

    def __init__(self, lm: Any, prompt_ids: Tensor, prompt_mask: Tensor) -> None:
        self._lm, self._has_started = lm, False
        self._parts = [prompt_ids, prompt_mask, prompt_ids[:, :0]]

    def __call__(self, ids: Tensor) -> Tensor | None:
        if not self._has_started:
            self._has_started = True
            return None
        written = self._parts[2] = torch.cat([self._parts[2], ids[:, -1:]], dim=1)
        return self._lm.steering(RolloutBatch(self._parts[0], self._parts[1], written, torch.ones_like(written)))[
            :, -1:
        ]

    def keep(self, rows: Tensor) -> None:
        self._parts = [part[rows] for part in self._parts]
