"""Loading adapters, and the embedding rows that PEFT trains for added tokens. Every workaround is for PEFT 0.22."""

import sys
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from peft import PeftModel
from peft.tuners.lora import model as lora_model
from peft.tuners.trainable_tokens import layer as token_layer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from hf_rlft.compat.patching import patched
from hf_rlft.compat.sharding import is_sharded

_PLACES: WeakKeyDictionary[nn.Module, dict[tuple, Any]] = WeakKeyDictionary()


def without_importing_bitsandbytes() -> AbstractContextManager[None]:
    """PEFT spends a second importing it to look for its layers, of which there are none until it is imported."""
    names = [] if "bitsandbytes" in sys.modules else ["is_bnb_available", "is_bnb_4bit_available"]
    return patched([(lora_model, name, lambda: False) for name in names])


def has_token_rows(model: nn.Module) -> bool:
    return any(isinstance(module, TrainableTokensWrapper) for module in model.modules())


def mend_token_rows(model: nn.Module) -> None:
    """Make a model with trainable rows work under TRL's head, and save those rows instead of the whole matrix."""
    if not isinstance(model, PeftModel) or not has_token_rows(model):
        return
    head = model.get_output_embeddings()
    if isinstance(head, TrainableTokensWrapper):
        # Through `__dict__`, so that the bias is not registered, and saved, a second time.
        head.__dict__["bias"] = head.original_module.bias
    model.save_pretrained = partial(type(model).save_pretrained, model, save_embedding_layers=False)


def reading_rows_as_they_are(model: Any) -> AbstractContextManager[None]:
    """Around adding an adapter. Once ZeRO-3 is configured, PEFT takes every embedding for a shard on a CUDA device."""
    is_whole = isinstance(model, nn.Module) and not is_sharded(model)
    return patched([(token_layer, "check_deepspeed_zero3_enabled", lambda: False)] if is_whole else [])


def copy_token_rows(model: nn.Module, source: str, target: str) -> None:
    """Copy one adapter's rows to another."""
    for module in model.modules():
        if isinstance(module, TrainableTokensWrapper) and target in (
            rows := module.token_adapter.trainable_tokens_delta
        ):
            rows[target].data = rows[source].data.clone()


def select_rows(layer: nn.Module, ids: Tensor | None) -> Tensor:
    """Return `layer.weight[ids]` for an embedding or a head, or all of it, with the active adapter's rows in place.

    PEFT copies the whole matrix for this, and builds a gradient as large.
    """
    if not isinstance(layer, TrainableTokensWrapper):
        weight: Tensor = layer.weight  # type: ignore[assignment]
        return weight if ids is None else weight[ids]
    adapter = layer.token_adapter
    base = adapter.base_layer.weight
    rows = base if ids is None else base[ids]
    for name in [] if adapter.disable_adapters else adapter.active_adapters:
        if name in adapter.trainable_tokens_delta:
            # A copy, since the backward pass reads its shape, and ZeRO-3 may have released the weight by then.
            trained = adapter.trainable_tokens_delta[name].to(base.dtype, copy=True)
            indices, slots = _places(adapter, name, base)
            if ids is None:
                rows = rows.index_copy(0, indices, trained)
            else:
                slots = slots[ids]
                rows = torch.where(slots[..., None] >= 0, nn.functional.embedding(slots.clamp(min=0), trained), rows)
    return rows


def _places(adapter: Any, name: str, base: Tensor) -> tuple[Tensor, Tensor]:
    """Return the trained tokens, and each token's place among them or −1. Kept, since a copy to the device waits."""
    known, key = _PLACES.setdefault(adapter, {}), (name, base.device, len(base))
    if key not in known or known[key][0] != adapter.token_indices[name]:
        with torch.inference_mode(False):
            indices = torch.tensor(adapter.token_indices[name])
            slots = indices.new_full((len(base),), -1).index_copy(0, indices, torch.arange(len(indices)))
            known[key] = list(adapter.token_indices[name]), indices.to(base.device), slots.to(base.device)
    return known[key][1:]


def embed(layer: TrainableTokensWrapper, ids: Tensor) -> Tensor:
    """Do what `layer(ids)` does, at a cost that does not grow with the vocabulary."""
    rows = select_rows(layer, ids)
    scale = getattr(layer.original_module, "embed_scale", None)
    return rows if scale is None else rows * torch.as_tensor(scale).to(rows.dtype)
