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

# Above this many rows, the ordinary matrix product is as fast as a batch of thin ones.
_FEW_ROWS = 64
_SLICE = 32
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


def decoding_layers(lm: PreTrainedModel, fold_adapters: bool, dtype: torch.dtype | None = None) -> Iterator[Patch]:
    """Stand-ins for a few rows at a time, without gradients.

    Args:
        fold_adapters: Whether to fold adapters into a copy of the weights, since folding in place cannot be undone
            exactly. Only fp32 layers are folded: in bf16 a small adapter would round away.
        dtype: A lower precision for a copy of the weights. Adapters are then not folded.
    """
    for layer in projections(lm.get_decoder()):
        base = layer.base_layer if type(layer) is lora.Linear else layer
        if (adapters := _adapters(layer)) is not None and _is_plain(base, adapters):
            weight = base.weight.T if isinstance(base, Conv1D) else base.weight
            while fold_adapters and dtype is None and adapters:
                down, up, scale = adapters.pop()
                weight = torch.addmm(weight, up, down, alpha=scale)
            yield layer, "forward", partial(_lora_forward, linear_for_few_rows(weight, base.bias, dtype), adapters)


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


def linear_for_few_rows(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Callable[[Tensor], Tensor]:
    """Return `x ↦ x @ weight.T + bias` for `x` of shape `(B, D)`.

    MKL rearranges a large weight on every call, which for a few rows takes as long as the product. It takes a batch of
    thin slices of the same memory as they are.
    """
    if dtype is not None:
        rounded = linear_for_few_rows(weight.to(dtype), None if bias is None else bias.to(dtype))
        return lambda rows: rounded(rows.to(dtype)).to(rows.dtype)
    ordinary = partial(nn.functional.linear, weight=weight, bias=bias)
    is_mkl = weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkl.is_available()
    whole = len(weight) // _SLICE * _SLICE
    if not (is_mkl and whole and weight.is_contiguous()) or torch.is_autocast_enabled("cpu"):
        return ordinary
    slices, rest = weight[:whole].view(-1, _SLICE, weight.size(1)).mT, weight[whole:]
    count, has_rest = len(slices), len(rest) > 0

    def product(rows: Tensor) -> Tensor:
        if rows.size(0) > _FEW_ROWS:
            return ordinary(rows)
        outputs = torch.bmm(rows.expand(count, -1, -1), slices).transpose(0, 1).reshape(-1, whole)
        if has_rest:
            outputs = torch.cat([outputs, rows @ rest.T], dim=1)
        return outputs if bias is None else outputs.add_(bias)

    return product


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


def _lora_forward(base: Callable[[Tensor], Tensor], adapters: list[_Adapter], inputs: Tensor) -> Tensor:
    """Add each update straight into the output, where PEFT writes three more tensors of that size."""
    *leading, width = inputs.shape
    rows = inputs.reshape(-1, width)
    outputs = base(rows)
    for down, up, scale in adapters:
        outputs.addmm_(nn.functional.linear(rows, down), up.T, alpha=scale)
    return outputs.view(*leading, -1)
