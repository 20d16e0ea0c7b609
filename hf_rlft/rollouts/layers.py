"""Leaner stand-ins for some of a model's layers, with the same results."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from hf_rlft.compat.patching import Patch
from hf_rlft.compat.peft import embed
from hf_rlft.compat.transformers import is_dispatched
from hf_rlft.rollouts.products import HalfCopies, Product, linear_for_few_rows

# A, B and the scale.
_Adapter = tuple[Tensor, Tensor, float]


def lean_layers(lm: PreTrainedModel) -> Iterator[Patch]:
    """Stand-ins that make fewer passes over memory, with or without gradients."""
    if isinstance(embedding := lm.get_input_embeddings(), TrainableTokensWrapper):
        yield embedding, "forward", partial(embed, embedding)
    for layer in _own_layers(lm.base_model):
        if type(layer) is NewGELUActivation:
            yield layer, "forward", partial(nn.functional.gelu, approximate="tanh")
        elif type(layer) is lora.Linear and (adapters := _adapters(layer)) and _is_plain(layer.base_layer, adapters):
            yield layer, "forward", partial(_lora_forward, partial(_linear, layer.base_layer), adapters)


def decoding_layers(
    lm: PreTrainedModel, fold_adapters: bool, dtype: torch.dtype | None = None, halves: HalfCopies | None = None
) -> Iterator[Patch]:
    """Stand-ins for a few rows at a time, without gradients.

    Args:
        fold_adapters: Whether to fold adapters into a copy of the weights, since folding in place cannot be undone
            exactly. Only fp32 layers are folded: in bf16 a small adapter would round away.
        dtype: A lower precision for a copy of the weights. Adapters are then not folded.
        halves: Where these have a weight, it is used instead.
    """
    for layer in projections(lm.get_decoder()):
        base = layer.base_layer if type(layer) is lora.Linear else layer
        if (adapters := _adapters(layer)) is None or not _is_plain(base, adapters):
            continue
        product = halves.product(base.weight, base.bias) if halves and type(base) is nn.Linear else None
        if product is None:
            weight = base.weight.T if isinstance(base, Conv1D) else base.weight
            while fold_adapters and dtype is None and adapters:
                down, up, scale = adapters.pop()
                weight = torch.addmm(weight, up, down, alpha=scale)
            product = linear_for_few_rows(weight, base.bias, dtype)
        updates = [(down.T.contiguous(), (scale * up).T.contiguous()) for down, up, scale in adapters]
        yield layer, "forward", partial(_decoding_forward, product, updates)


def projections(module: nn.Module) -> Iterator[Any]:
    """Yield the outermost linear layers, with or without LoRA."""
    return (layer for layer in _own_layers(module) if type(layer) in (nn.Linear, Conv1D, lora.Linear))


def _own_layers(module: nn.Module) -> Iterator[Any]:
    """Yield a model's modules, without looking inside those that PEFT put there."""
    for child in module.children():
        yield child
        if not type(child).__module__.startswith("peft."):
            yield from _own_layers(child)


def _is_plain(base: Any, adapters: list[_Adapter]) -> bool:
    """Whether a layer is an ordinary linear one that, with its adapters, computes in fp32."""
    weights = [base.weight, *(weight for adapter in adapters for weight in adapter[:2])]
    return (
        type(base) in (nn.Linear, Conv1D)
        and all(type(weight) is nn.Parameter and weight.dtype == torch.float32 for weight in weights)
        and not is_dispatched(base)
        and not torch.is_autocast_enabled(base.weight.device.type)
    )


def _adapters(layer: Any) -> list[_Adapter] | None:
    """Return each adapter in use, or `None` if only PEFT knows how to apply one."""
    if type(layer) is not lora.Linear:
        return []
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    for name in names:
        dropout = layer.lora_dropout[name]
        if name in layer.lora_variant or layer.lora_bias[name] or (dropout.training and getattr(dropout, "p", 0)):
            return None
    if layer.merged:
        return None
    return [(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in names]


def _linear(layer: Any, rows: Tensor) -> Tensor:
    return nn.functional.linear(rows, layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)


def _decoding_forward(product: Product, updates: list[tuple[Tensor, Tensor]], inputs: Tensor) -> Tensor:
    rows = inputs.flatten(0, -2)
    outputs = product(rows)
    for down, up in updates:
        outputs.addmm_(rows.mm(down), up)
    return outputs.view(*inputs.shape[:-1], -1)


def _lora_forward(base: Callable[[Tensor], Tensor], adapters: list[_Adapter], inputs: Tensor) -> Tensor:
    """Add each update straight into the output, where PEFT writes three more tensors of that size."""
    *leading, width = inputs.shape
    rows = inputs.reshape(-1, width)
    outputs = base(rows)
    for down, up, scale in adapters:
        outputs.addmm_(nn.functional.linear(rows, down), up.T, alpha=scale)
    return outputs.view(*leading, -1)
