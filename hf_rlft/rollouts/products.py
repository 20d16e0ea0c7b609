"""Matrix products that are quicker on a CPU than torch's own, with the same results."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

Product = Callable[[Tensor], Tensor]
# Above this many rows, the ordinary matrix product is as fast as a batch of thin ones.
_FEW_ROWS = 64
_SLICE = 32
_ROWS_TO_REPAY_WIDENING = 16


def linear_for_few_rows(weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None) -> Product:
    """Return `x ↦ x @ weight.T + bias` for `x` of shape `(B, D)`, without gradients, perhaps in a lower precision.

    MKL rearranges a large weight on every call, which for a few rows takes as long as the product. It takes a batch of
    thin slices of the same memory as they are.
    """
    if dtype is not None:
        rounded = linear_for_few_rows(weight.to(dtype), None if bias is None else bias.to(dtype))
        return lambda rows: rounded(rows.to(dtype)).to(rows.dtype)
    ordinary = partial(nn.functional.linear, weight=weight, bias=bias)
    whole = len(weight) // _SLICE * _SLICE
    if not (_is_fp32_on_cpu(weight) and torch.backends.mkl.is_available() and whole and weight.is_contiguous()):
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


class HalfCopies:
    """Frozen fp32 weights that came from a 16-bit checkpoint, kept in 16 bits again, so that half as much is read.

    FBGEMM widens them as it reads, and computes in fp32. So the result is the fp32 one.
    """

    def __init__(self) -> None:
        self._copies = WeakIdKeyDictionary()

    def product(self, weights: Sequence[Tensor], bias: Tensor | None) -> Product | None:
        """As `linear_for_few_rows` for these weights, one above the other, or `None` if they have no such copy."""
        are_frozen = all(type(x) is nn.Parameter and not x.requires_grad and _is_fp32_on_cpu(x) for x in weights)
        if not are_frozen or torch.backends.quantized.engine not in ("x86", "fbgemm"):
            return None
        # Merging an adapter writes through `.data`, which no counter notes. It would change these entries.
        sample = torch.cat([weight.flatten()[:: (weight.numel() // 256) | 1] for weight in weights])
        if weights[0] not in self._copies or not torch.equal(self._copies[weights[0]][0], sample):
            whole = torch.cat(list(weights)) if len(weights) > 1 else weights[0]
            # Only weights under 2**-17 may have lost bits, and that must weigh less than fp32's own rounding.
            fits = all((x - x.half()).norm() <= torch.finfo(x.dtype).eps * x.norm() for x in whole.chunk(16))
            self._copies[weights[0]] = sample, torch.ops.quantized.linear_prepack_fp16(whole) if fits else None
        if (packed := self._copies[weights[0]][1]) is None:
            return None
        multiply = torch.ops.quantized.linear_dynamic_fp16.default
        return (lambda rows: multiply(rows, packed)) if bias is None else lambda rows: multiply(rows, packed).add_(bias)


def is_emulated(weight: Tensor) -> bool:
    """Whether this is a frozen bf16 weight on a CPU with no kernels for that, where torch is 10 to 70 times slower."""
    is_bf16 = weight.is_cpu and weight.dtype == torch.bfloat16 and not weight.requires_grad
    return is_bf16 and torch.backends.mkldnn.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def widened_linear(layer: Any, inputs: Tensor) -> Tensor:
    """Do what a layer that `is_emulated` does. Products in bf16 add up in fp32 too, and round once."""
    if inputs[..., 0].numel() <= _ROWS_TO_REPAY_WIDENING:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    return _WidenedLinear.apply(inputs.bfloat16(), layer.weight, layer.bias)


class _WidenedLinear(torch.autograd.Function):
    """Keeps no fp32 copy of the weight for the backward pass."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        with torch.autocast("cpu", enabled=False):
            return nn.functional.linear(
                inputs.float(), weight.float(), None if bias is None else bias.float()
            ).bfloat16()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        wide = gradients[0].float()
        of_bias = wide.flatten(0, -2).sum(dim=0) if context.needs_input_grad[2] else None
        return (wide @ context.saved_tensors[0].float()).bfloat16(), None, of_bias


def _is_fp32_on_cpu(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
