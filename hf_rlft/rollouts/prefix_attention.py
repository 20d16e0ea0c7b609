"""Attention while decoding: once over each shared prefix for all its rows, once over each row's own keys, then merged.

This is Hydragen's decomposition (arXiv 2402.05099). Queries have shape `(B, key heads, R, D)`: the heads that share a
key take the place of a query length, so no key is repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from hf_rlft.rollouts.attention import LayerSettings

# Finite, so that a query which sees none of a prefix gets no weight from it, and no NaN. It fits in fp16.
_HIDDEN = -3e4
# CUDA's kernel wants each row of a bias to start at a multiple of this.
_BIAS_ALIGNMENT = 16


@dataclass
class LayerCache:
    """Keys and values: `(U, heads, P, D)` for the shared prefixes, and `(B, heads, capacity, D)` for the rest."""

    shared_keys: Tensor
    shared_values: Tensor
    keys: Tensor
    values: Tensor


class Grid:
    """Gives each row a slot in a grid of prefixes × rows, so that one problem of attention serves a prefix's rows."""

    def __init__(self, owners: Sequence[int], num_prefixes: int, device: torch.device) -> None:
        counters = [count() for _ in range(num_prefixes)]
        ranks = [next(counters[owner]) for owner in owners]
        self.owners, self.num_prefixes, self._group = owners, num_prefixes, max(ranks, default=0) + 1
        slots = [owner * self._group + rank for owner, rank in zip(owners, ranks, strict=True)]
        self._is_full = slots == list(range(num_prefixes * self._group))
        places = torch.tensor(slots, dtype=torch.long)
        rows = places.new_zeros(num_prefixes * self._group).scatter_(0, places, torch.arange(len(slots)))
        self._slots, self._rows = places.to(device), rows.to(device)

    def by_prefix(self, rows: Tensor) -> Tensor:
        """Turn shape `(B, heads, R, X)` into `(U, heads, group × R, X)`."""
        grid = rows if self._is_full else rows.index_select(0, self._rows)
        return grid.unflatten(0, (-1, self._group)).transpose(1, 2).flatten(2, 3)

    def by_row(self, grid: Tensor) -> Tensor:
        rows = grid.unflatten(2, (self._group, -1)).transpose(1, 2).flatten(0, 1)
        return rows if self._is_full else rows.index_select(0, self._slots)


def as_bias(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Return what to add to the scores, given where a query cannot see a key."""
    width = hidden.size(-1)
    return (pad(hidden, (0, -width % _BIAS_ALIGNMENT)).to(dtype) * _HIDDEN)[..., :width]


def attend(
    query: Tensor,
    cache: LayerCache,
    width: int,
    grid: Grid,
    biases: tuple[Tensor | None, Tensor | None],
    settings: LayerSettings,
) -> Tensor:
    """Attend to each row's prefix and its first `width` keys. The biases are by prefix and by row."""
    keys, values, has_prefixes = cache.keys[:, :, :width], cache.values[:, :, :width], cache.shared_keys.size(2) > 0
    if not (has_prefixes or settings.softcap or settings.sinks is not None):
        return scaled_dot_product_attention(query, keys, values, biases[1], scale=settings.scale)

    output, log_sum = _partial_attention(query, keys, values, biases[1], settings)
    if has_prefixes:
        parts = _partial_attention(grid.by_prefix(query), cache.shared_keys, cache.shared_values, biases[0], settings)
        of_prefix, prefix_log_sum = map(grid.by_row, parts)
        output = output.float().lerp(of_prefix.float(), (prefix_log_sum - log_sum).sigmoid())
        if settings.sinks is not None:
            log_sum = torch.logaddexp(log_sum, prefix_log_sum)
    if settings.sinks is not None:
        sinks = settings.sinks.view(query.size(1), -1, 1, 1)
        output = output * (log_sum.unflatten(2, (sinks.size(1), -1)) - sinks).sigmoid().flatten(2, 3)
    return output.to(values.dtype)


def _partial_attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, settings: LayerSettings
) -> tuple[Tensor, Tensor]:
    """Return attention over some of the keys, and the log of its softmax's sum, shape `(..., 1)` in fp32."""
    if settings.softcap or not _has_fused_kernel(query.device, query.dtype, query.size(-1), values.size(-1)):
        return _by_products(query, keys, values, bias, settings.scale, settings.softcap)
    return _fused(query, keys, values, bias, settings.scale)


def _by_products(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    scores = (query * scale @ keys.mT).float()
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if bias is not None:
        scores = scores + bias
    return scores.softmax(dim=-1).to(values.dtype) @ values, scores.logsumexp(dim=-1, keepdim=True)


def _fused(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Call the kernel behind `scaled_dot_product_attention`, which itself does not return the sums."""
    if query.is_cpu:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, log_sum = kernel(query, keys, values, attn_mask=bias, scale=scale)
    else:
        bias = None if bias is None else bias.expand(*query.shape[:3], -1)
        kernel = torch.ops.aten._scaled_dot_product_efficient_attention
        output, log_sum, *_ = kernel(query, keys, values, bias, True, scale=scale)
    return output, log_sum[:, :, : query.size(2), None]


@cache
def _has_fused_kernel(device: torch.device, dtype: torch.dtype, key_size: int, value_size: int) -> bool:
    """Whether the kernel takes such heads, and gives what the products do. It is private, so it is tried first."""
    if device.type not in ("cpu", "cuda") or key_size != value_size:
        return False
    states = torch.randn(3, 2, 2, 5, key_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    bias = as_bias(torch.tensor([[False] * 5, [False] * 3 + [True] * 2], device=device)[:, None, None], dtype)
    arguments = (states[0], states[1], states[2], bias, key_size**-0.5)
    try:
        pairs = zip(_fused(*arguments), _by_products(*arguments), strict=True)
        return all(torch.allclose(found.float(), expected.float(), atol=0.1) for found, expected in pairs)
    except RuntimeError:
        return False
