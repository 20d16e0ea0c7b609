"""Leaner stand-ins for the layers that PEFT wraps, with the same results."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_rlft.rollouts.patching import Patch
from hf_rlft.tokens.rows import embed

# Above this many rows, the ordinary matrix product is as fast as oneDNN's on packed weights.
_FEW_ROWS = 64


def lean_embedding(lm: PreTrainedModel) -> Iterator[Patch]:
    layer = lm.get_input_embeddings()
    if isinstance(layer, TrainableTokensWrapper):
        yield layer, "forward", partial(embed, layer)


def lean_projections(lm: PreTrainedModel, rows: int, copy_weights: bool) -> Iterator[Patch]:
    """Stand-ins for decoding `rows` tokens at a time, without gradients.

    Args:
        copy_weights: Whether there is room for a second copy of the weights. Adapters are then folded into the copy,
            if it is fp32. In bf16 a small adapter would round away, and folding in place could not be undone exactly.
    """
    for layer in projections(lm.base_model):
        base = layer.base_layer if isinstance(layer, lora.Linear) else layer
        adapters = _adapters(layer)
        if adapters is None:
            continue
        if copy_weights and is_exact_in_fp32(base):
            weight = base.weight.T if isinstance(base, Conv1D) else base.weight
            for down, up, scale in adapters:
                weight = torch.addmm(weight, up.float(), down.float(), alpha=scale)
            yield layer, "forward", linear_for_few_rows(weight, base.bias, rows)
        elif layer is not base:
            yield layer, "forward", partial(_lora_forward, base, adapters)


def projections(module: nn.Module) -> Iterator[Any]:
    """Yield the outermost linear layers, with or without LoRA. Other adapters' layers are left to PEFT."""
    for child in module.children():
        if type(child) in (nn.Linear, Conv1D, lora.Linear):
            yield child
        elif not type(child).__module__.startswith("peft."):
            yield from projections(child)


def is_exact_in_fp32(layer: Any) -> bool:
    """Whether a layer is an ordinary linear one that computes in fp32."""
    return (
        type(layer) in (nn.Linear, Conv1D)
        and type(layer.weight) is nn.Parameter
        and layer.weight.dtype == torch.float32
        and "forward" not in layer.__dict__
        and not torch.is_autocast_enabled(layer.weight.device.type)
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


def _adapters(layer: Any) -> list[tuple[Tensor, Tensor, float]] | None:
    """Return A, B and the scale of each adapter in use, or `None` if only PEFT knows how to apply one."""
    if not isinstance(layer, lora.Linear):
        return []
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.merged or any(name in layer.lora_variant or layer.lora_B[name].bias is not None for name in names):
        return None
    return [(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]) for name in names]


def _lora_forward(base: nn.Module, adapters: list[tuple[Tensor, Tensor, float]], inputs: Tensor) -> Tensor:
    outputs = base(inputs)
    dtype = outputs.dtype
    for down, up, scale in adapters:
        update = nn.functional.linear(nn.functional.linear(inputs.to(down.dtype), down), up)
        outputs = torch.add(outputs, update, alpha=scale)
    return outputs.to(dtype)
