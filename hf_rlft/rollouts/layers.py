"""Leaner stand-ins for some of a model's layers, with the same results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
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
from hf_rlft.compat.sharding import gather_with_parent, gathers_by_module, is_sharded
from hf_rlft.compat.transformers import is_dispatched
from hf_rlft.rollouts.products import HalfCopies, Product, is_emulated, linear_for_few_rows, widened_linear

_SIBLINGS = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
# A, B and the scale.
Adapter = tuple[Tensor, Tensor, float]


def lean_layers(lm: PreTrainedModel) -> Iterator[Patch]:
    """Stand-ins that make fewer passes over memory, with or without gradients."""
    if isinstance(embedding := lm.get_input_embeddings(), TrainableTokensWrapper):
        if gathers_by_module(embedding):
            gather_with_parent(embedding)
        yield embedding, "forward", partial(embed, embedding)
    for layer in [] if is_sharded(lm) else _own_layers(lm.base_model):
        if type(layer) is NewGELUActivation:
            yield layer, "forward", partial(nn.functional.gelu, approximate="tanh")
        elif type(layer) is lora.Linear and (adapters := _adapters(layer)) and _is_plain(layer.base_layer, adapters):
            yield layer, "forward", partial(_lora_forward, partial(_linear, layer.base_layer), adapters)
        elif type(base := _base(layer)) is nn.Linear and is_emulated(base.weight) and not is_dispatched(base):
            yield base, "forward", partial(widened_linear, base)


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
    plain = plain_projections(lm)
    for layers in _readers_of_one_input(lm, plain) if halves else []:
        bases = list(map(_base, layers))
        biases = [base.weight.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases]
        bias = None if all(base.bias is None for base in bases) else torch.cat(biases)
        if halves and (product := halves.product([base.weight for base in bases], bias)):
            joint = _JointProduct(product, bases, [plain.pop(layer)[2] for layer in layers])
            yield from ((layer, "forward", partial(joint.part, number)) for number, layer in enumerate(layers))
    for layer, (weight, bias, adapters) in plain.items():
        while fold_adapters and dtype is None and adapters:
            down, up, scale = adapters.pop()
            weight = torch.addmm(weight, up, down, alpha=scale)
        yield layer, "forward", partial(_lora_forward, linear_for_few_rows(weight, bias, dtype), adapters)
    yield from _bf16_lora_layers(lm)


def _bf16_lora_layers(lm: PreTrainedModel) -> Iterator[Patch]:
    """On an accelerator a step's time goes by its number of kernels, of which PEFT has seven for a layer, and this 3.

    The adapters are rounded to bf16, as autocast rounds them in the update.
    """
    for layer in [] if lm.device.type == "cpu" else projections(lm.get_decoder()):
        if (adapters := _adapters(layer)) and _is_plain(base := _base(layer), [], torch.bfloat16):
            rounded = [(down.bfloat16(), up.bfloat16(), scale) for down, up, scale in adapters]
            yield layer, "forward", partial(_bf16_lora_forward, base, rounded)


def _bf16_lora_forward(base: Any, adapters: list[Adapter], inputs: Tensor) -> Tensor:
    return _lora_forward(partial(_linear, base), adapters, inputs.bfloat16())


def plain_projections(lm: PreTrainedModel) -> dict[nn.Module, tuple[Tensor, Tensor | None, list[Adapter]]]:
    """Return the weight, bias and adapters of each of the decoder's linear layers that computes in fp32."""
    return {
        layer: (base.weight.T if isinstance(base, Conv1D) else base.weight, base.bias, adapters)
        for layer in projections(lm.get_decoder())
        if (adapters := _adapters(layer)) is not None and _is_plain(base := _base(layer), adapters)
    }


def _readers_of_one_input(lm: PreTrainedModel, layers: Iterable[Any]) -> list[list[Any]]:
    """Group linear layers that by their names read the same input. A wrong guess costs time, and nothing else."""
    names, groups = {module: name for name, module in lm.named_modules()}, defaultdict(list)
    for layer in layers:
        parent, _, name = names[layer].rpartition(".")
        if type(base := _base(layer)) is nn.Linear:
            groups[parent, _SIBLINGS.get(name, name), base.in_features].append(layer)
    return list(groups.values())


class _JointProduct:
    """Several linear layers and their adapters as one, since with few rows each operation's overhead counts."""

    def __init__(self, product: Product, bases: list[nn.Linear], adapters: list[list[Adapter]]) -> None:
        self._product, self._widths = product, [base.out_features for base in bases]
        ups = [
            torch.cat([base.weight[:, :0], *(scale * up for _, up, scale in own)], dim=1)
            for base, own in zip(bases, adapters, strict=True)
        ]
        downs = [down for own in adapters for down, _, _ in own]
        self._update = (torch.cat(downs).T.contiguous(), torch.block_diag(*ups).T.contiguous()) if downs else None
        self._inputs: Tensor | None = None

    def part(self, number: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs:
            rows = inputs.flatten(0, -2)
            outputs = self._product(rows)
            if self._update:
                outputs.addmm_(rows.mm(self._update[0]), self._update[1])
            self._inputs, self._parts = inputs, outputs.view(*inputs.shape[:-1], -1).split_with_sizes(self._widths, -1)
        return self._parts[number]


def _base(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def projections(module: nn.Module) -> Iterator[Any]:
    """Yield the outermost linear layers, with or without LoRA."""
    return filter(is_projection, _own_layers(module))


def is_projection(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, Conv1D, lora.Linear)


def _own_layers(module: nn.Module) -> Iterator[Any]:
    """Yield a model's modules, without looking inside those that PEFT put there."""
    for child in module.children():
        yield child
        if not type(child).__module__.startswith("peft."):
            yield from _own_layers(child)


def _is_plain(base: Any, adapters: list[Adapter], dtype: torch.dtype = torch.float32) -> bool:
    """Whether a layer is an ordinary linear one that, with its adapters, computes in this precision."""
    weights = [base.weight, *(weight for adapter in adapters for weight in adapter[:2])]
    return (
        type(base) in (nn.Linear, Conv1D)
        and all(type(weight) is nn.Parameter and weight.dtype == dtype for weight in weights)
        and not is_dispatched(base)
        and (
            not torch.is_autocast_enabled(device := base.weight.device.type)
            or torch.get_autocast_dtype(device) == dtype
        )
    )


def _adapters(layer: Any) -> list[Adapter] | None:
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


def _lora_forward(base: Callable[[Tensor], Tensor], adapters: list[Adapter], inputs: Tensor) -> Tensor:
    """Add each update straight into the output, where PEFT writes three more tensors of that size."""
    *leading, width = inputs.shape
    rows = inputs.reshape(-1, width)
    outputs = base(rows)
    for down, up, scale in adapters:
        outputs.addmm_(nn.functional.linear(rows, down), up.T, alpha=scale)
    return outputs.view(*leading, -1)
