"""A key-value cache that grows in place. Copying it at every token would cost more than a small LM does."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

_SPARE_TOKENS = 64


class _RoomyLayer(DynamicLayer):
    """`keys` and `values` are views of the start of two larger tensors."""

    keys: Tensor
    values: Tensor
    _rooms: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        start, added = self.get_seq_length(), (key_states, value_states)
        end = start + key_states.size(2)
        if not self._rooms or end > self._rooms[0].size(2):
            self._rooms = tuple(new.new_empty(*new.shape[:2], end + _SPARE_TOKENS, new.size(3)) for new in added)
            for room, old in zip(self._rooms, (self.keys, self.values), strict=True) if start else ():
                room[:, :, :start] = old
        for room, new in zip(self._rooms, added, strict=True):
            room[:, :, start:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values

    def batch_select_indices(self, indices: Tensor) -> None:
        super().batch_select_indices(indices)
        self._rooms = ()


def new_cache() -> Cache:
    return Cache(layer_class_to_replicate=_RoomyLayer)
