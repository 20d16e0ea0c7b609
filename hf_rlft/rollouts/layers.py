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

from hf_rlft.rollouts.patching import Patch
from hf_rlft.tokens.rows import embed

# Above this many rows, the ordinary matrix product is as fast as oneDNN's on packed weights.
_FEW_ROWS = 64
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
            yield layer, "forward", partial(_lora_forward, layer.base_layer, adapters)


def folded_projections(lm: PreTrainedModel, rows: int) -> Iterator[Patch]:
    """Stand-ins for decoding `rows` tokens at a time, on a second copy of the weights with the adapters folded in.

    Only fp32 layers get one. In bf16 a small adapter would round away, and folding in place cannot be undone exactly.
    """
    for layer in projections(lm.base_model):
        base = layer.base_layer if type(layer) is lora.Linear else layer
        if (adapters := _adapters(layer)) is not None and _is_plain(base, adapters):
            weight = base.weight.T if isinstance(base, Conv1D) else base.weight
            for down, up, scale in adapters:
                weight = torch.addmm(weight, up, down, alpha=scale)
            yield layer, "forward", linear_for_few_rows(weight, base.bias, rows)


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
        and not hasattr(base, "_hf_hook")
        and not torch.is_autocast_enabled(base.weight.device.type)
    )


def linear_for_few_rows(weight: Tensor, bias: Tensor | None, rows: int) -> Callable[[Tensor], Tensor]:
    """Return `x ↦ x @ weight.T + bias` for fp32, with no gradient.

    A CPU's matrix product rearranges the weight on every call, which for a few rows takes as long as the product. This
    rearranges it once, as `torch.compile` does for frozen weights.
    """
    can_pack = weight.device.type == "cpu" and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    if not can_pack or rows > _FEW_ROWS:
        return partial(nn.functional.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), rows)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: product(inputs, packed, bias, "none", [], "")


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


def _lora_forward(base: Any, adapters: list[_Adapter], inputs: Tensor) -> Tensor:
    """Add each update straight into the output, where PEFT writes three more tensors of that size."""
    rows = inputs.reshape(-1, inputs.size(-1))
    outputs = nn.functional.linear(rows, base.weight.T if isinstance(base, Conv1D) else base.weight, base.bias)
    for down, up, scale in adapters:
        outputs.addmm_(nn.functional.linear(rows, down), up.T, alpha=scale)
    return outputs.view(*inputs.shape[:-1], outputs.size(-1))
