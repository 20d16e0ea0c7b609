"""The update takes its linear layers' outputs from sampling, which has just computed them with the same weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.compat.patching import Patch
from hf_rlft.rollouts.layers import Adapter, plain_projections
from hf_rlft.rollouts.packing import Packing

# How far a kept output may be from the true one, relative to its size. This is fp32's rounding.
_TOLERANCE = 1e-5
# One projection would let a wrong row pass about once in 100,000 times.
_PROJECTIONS = 4
ROOT = -1


class KeptOutputs:
    """The outputs of an fp32 model's linear layers, for each token that the sampler has read.

    Nothing is taken on trust. Each is checked against the update's own input by random projections (Freivalds'
    check), and computed again if it differs, as it would under dropout or other positions.
    """

    def __init__(self) -> None:
        self._table, self._columns = torch.empty(0, 0), dict[nn.Module, slice]()
        self._in_this_pass: dict[nn.Module, Tensor] = {}
        self.clear(0)

    def clear(self, capacity: int) -> None:
        """Forget all, and keep up to this many tokens from now on. The memory is used again."""
        self._capacity, self._size, self._filled = capacity, 0, 0
        # The row of each token, by the row of the token before it and its own id.
        self._rows: dict[tuple[int, int], int] = {}

    def noting(self, lm: PreTrainedModel) -> list[Patch]:
        """Return patches for the sampler, to apply after any other."""

        def note(layer: nn.Module, forward: Any, inputs: Tensor) -> Tensor:
            outputs = forward(inputs)
            if self._size <= self._capacity:
                self._in_this_pass[layer] = outputs
            return outputs

        return [(layer, "forward", partial(note, layer, layer.forward)) for layer in plain_projections(lm)]

    @contextmanager
    def keeping(self, ids: Tensor) -> Iterator[int]:
        """Around a pass over these tokens. Yields the row of the first."""
        start, self._size = self._size, self._size + ids.numel()
        yield start
        outputs, self._in_this_pass = self._in_this_pass, {}
        if self._size > self._capacity:
            return
        if start == 0:
            # A mixer or an expert may lay its tokens out otherwise.
            self._lay_out({layer: x.size(-1) for layer, x in outputs.items() if x.shape[:-1] == ids.shape})
        parts = [x for layer in self._columns if (x := outputs.get(layer)) is not None and x.shape[:-1] == ids.shape]
        if start == self._filled and parts and len(parts) == len(self._columns):
            torch.cat(parts, dim=-1, out=self._table[start : self._size].view(*ids.shape, -1))
            self._filled = self._size

    def link(self, before: int, ids: Sequence[int], rows: Sequence[int]) -> int:
        """Note the rows of some tokens, after the token in row `before`. Return the row of the last."""
        for token, row in zip(ids, rows, strict=True):
            before = self._rows.setdefault((before, token), row)
        return before

    def reusing(self, lm: PreTrainedModel, packing: Packing) -> list[Patch]:
        """Return patches for the update's pass over a packing."""
        ids, rows = packing.input_ids[0].tolist(), list[int]()
        for segment in packing.segments:
            row = rows[segment.parent.start + segment.parent.length - 1] if segment.parent else ROOT
            for token in ids[segment.start : segment.start + segment.length]:
                rows.append(row := self._rows.get((row, token), self._capacity))
        places = torch.tensor(rows)
        if 2 * (places < self._filled).sum() < len(rows):
            return []
        places = places.masked_fill(places >= self._filled, -1)
        return [
            (layer, "forward", partial(_reuse, layer.forward, self._table[:, self._columns[layer]], places, *parts))
            for layer, parts in plain_projections(lm).items()
            if layer in self._columns
        ]

    def _lay_out(self, widths: dict[nn.Module, int]) -> None:
        ends = torch.tensor(list(widths.values()), dtype=torch.long).cumsum(0).tolist()
        self._columns = {layer: slice(end - widths[layer], end) for layer, end in zip(widths, ends, strict=True)}
        if len(self._table) < self._capacity or self._table.size(1) != sum(widths.values()):
            with torch.inference_mode(False):
                self._table = torch.empty(self._capacity, sum(widths.values()))


def _reuse(
    forward: Any, table: Tensor, places: Tensor, weight: Tensor, bias: Tensor | None, adapters: list[Adapter], x: Tensor
) -> Tensor:
    if x.shape[:-1] != (1, len(places)):
        return forward(x)
    with torch.no_grad():
        known = table.index_select(0, places.clamp(min=0))
        probes = torch.randn(_PROJECTIONS, len(weight), generator=torch.Generator().manual_seed(0))
        directions = sum((scale * (probes @ up) @ down for down, up, scale in adapters), probes @ weight)
        errors = known @ probes.T - x[0] @ directions.T - (0.0 if bias is None else probes @ bias)
        is_right = (errors.square().mean(dim=1).sqrt() < _TOLERANCE * known.norm(dim=1)) & (places >= 0)
        if len(wrong := (~is_right).nonzero().squeeze(1)):
            known[wrong] = forward(x[0, wrong])
    factors = [factor for down, up, scale in adapters for factor in (down, scale * up)]
    return _WithLinearGradient.apply([known], x[0], weight, bias, *factors)[None]


class _WithLinearGradient(torch.autograd.Function):
    """Gives a known result the gradients of `x @ (weight + Σ up @ down).T + bias`."""

    @staticmethod
    def forward(context: Any, known: list[Tensor], x: Tensor, weight: Tensor, bias: Any, *factors: Tensor) -> Tensor:
        context.save_for_backward(x if factors or weight.requires_grad else None, weight, *factors)
        return known.pop()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight, *factors) = gradients, context.saved_tensors
        _, for_x, for_weight, for_bias, *_ = context.needs_input_grad
        of_x, of_factors = gradient @ weight if for_x else None, []
        for down, up in zip(factors[::2], factors[1::2], strict=True):
            narrow = gradient @ up
            of_factors += [narrow.T @ x, gradient.T @ (x @ down.T)]
            if of_x is not None:
                of_x.addmm_(narrow, down)
        return None, of_x, gradient.T @ x if for_weight else None, gradient.sum(0) if for_bias else None, *of_factors
