"""The most general way to share: the model reads whole rows, and only its linear layers and MLPs see packed tokens.

The model builds its own masks, so this serves attention that we cannot stand in for, such as sparse attention.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import Patch
from hf_rlft.rollouts.layers import is_projection
from hf_rlft.rollouts.packing import Packing

_MLP_NAMES = ("mlp", "feed_forward", "block_sparse_moe")


class WholeRows:
    """A row for each tip of a packing, padded on the right, where causal layers need no mask to ignore it."""

    def __init__(self, packing: Packing) -> None:
        paths = [tip.path for tip in packing.tips]
        self.tokens, self.places = packing.padded(paths), packing.places([paths])

    def unpack(self, packed: Tensor) -> Tensor:
        """Turn shape `(1, N, ...)` into `(n, T, ...)`."""
        return packed[0].index_select(0, self.tokens.flatten()).unflatten(0, self.tokens.shape)

    def pack(self, rows: Tensor) -> Tensor:
        return rows.flatten(0, 1).index_select(0, self.places)[None]

    def inputs(self, packing: Packing) -> dict[str, Tensor]:
        first = self.unpack(packing.position_ids)[:, :1]
        positions = first + torch.arange(self.tokens.size(1), device=first.device)
        ids = self.unpack(packing.input_ids)
        return {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}

    def patches(self, lm: PreTrainedModel) -> list[Patch]:
        return [(layer, "forward", partial(self._once, layer.forward)) for layer in _tokenwise(lm.get_decoder())]

    def _once(self, forward: Any, states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Rows with the same history have the same states, so any one of them stands for all."""
        if args or kwargs or states.shape[:2] != self.tokens.shape or states.ndim != 3:
            return forward(states, *args, **kwargs)
        output = forward(self.pack(states))
        packed = output[0] if isinstance(output, tuple) else output
        # Some mixtures of experts return their tokens flattened.
        rows = self.unpack(packed) if packed.ndim == 3 else self.unpack(packed[None]).flatten(0, 1)
        return (rows, *output[1:]) if isinstance(output, tuple) else rows


def _tokenwise(module: nn.Module) -> Iterator[nn.Module]:
    for name, child in module.named_children():
        if is_projection(child) or (name in _MLP_NAMES and not any(isinstance(x, nn.Conv1d) for x in child.modules())):
            yield child
        else:
            yield from _tokenwise(child)
