"""Attention over packed tokens, given to a model through transformers' registry with no change to its code."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from hf_rlft.compat.patching import Patch
from hf_rlft.compat.transformers import attention_implementation
from hf_rlft.rollouts.packing import Block, Packing

_NAME = "hf_rlft"
# Tensors that models pass on to attention, but that do not change its result.
_HARMLESS = frozenset({"position_ids", "cache_position"})
# Fused kernels want a head's size to be a multiple of this.
_ALIGNMENT = 8


class Unsupported(Exception):
    """The fast path cannot give this model's results. The message says why."""


class LayerSettings(NamedTuple):
    """How one layer attends.

    Attributes:
        window: A query sees only this many of the latest tokens.
        chunk: A query sees only the tokens of its own chunk, which has this many.
        sinks: Shape `(heads,)`: a logit that takes part in each softmax, and has no value.
    """

    scale: float
    dropout: float
    window: int | None
    chunk: int | None
    softcap: float | None
    sinks: Tensor | None

    def hides(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return where a query cannot see a key, given their positions. A key at a negative position is padding."""
        hidden = (keys > queries) | (keys < 0)
        if self.window:
            hidden |= queries - keys >= self.window
        if self.chunk:
            hidden |= queries // self.chunk != keys // self.chunk
        return hidden

    def is_local(self, width: int) -> bool:
        """Whether a sequence of this many tokens has any that a later one cannot see."""
        return min(self.window or width, self.chunk or width) < width


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        """Take tensors of shape `(batch, heads, tokens, D)`, and return `(batch, tokens, heads, D)`."""


def attending(layers: list[nn.Module], configs: list[Any], attention: Attention) -> Iterator[Patch]:
    """Yield the patches that send these layers' attention to ours."""
    yield from (attention_implementation(config, _NAME) for config in configs)
    yield from ((layer, "hf_rlft_attention", attention) for layer in layers)


def _dispatch(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or not getattr(layer, "is_causal", True):
        raise Unsupported("the model's attention is not plainly causal")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _HARMLESS:
            raise Unsupported(f"the model's attention takes `{name}`")
    # Some models put their window only in the mask, which is not built for us.
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured(layer, "sliding_window", "sliding")
    chunk = _configured(layer, "attention_chunk_size", "chunked")
    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    settings = LayerSettings(scale, dropout, window or None, chunk, softcap, s_aux)
    return layer.hf_rlft_attention(query, key, value, settings), None


def _configured(layer: Any, name: str, layer_type: str) -> int | None:
    """Return a setting of the model's config, if it applies to this layer."""
    config = layer.config.__dict__
    if not config.get(name) or not config.get("layer_types"):
        return config.get(name)
    return config[name] if layer_type in config["layer_types"][layer.layer_idx] else None


AttentionInterface.register(_NAME, _dispatch)


class PackedAttention:
    """Lets each packed token see the tokens before it in its own sequence."""

    def __init__(self, packing: Packing) -> None:
        self.blocks, self.places = packing.attention_plan
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        return self.attend(*by_token(query, key, value), settings)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        """Take shapes `(N, heads, D)`. The keys and values begin with those of earlier passes."""
        outputs = []
        for block in self.blocks:
            queries, keys, values = gather(query, block.queries), gather(key, block.keys), gather(value, block.keys)
            outputs.append(self._attend(block, queries, keys, values, settings).transpose(1, 2).flatten(0, 1))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self.places)[None]

    def _attend(self, block: Block, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        is_causal = block.query_positions is None and not settings.is_local(key.size(2)) and not settings.softcap
        mask = None if is_causal else self._mask(block, settings, query.dtype)
        # Off the CPU, the fused kernels that take a mask or fp32 do not take grouped keys.
        if (repeats := query.size(1) // key.size(1)) > 1 and (settings.softcap or query.device.type != "cpu"):
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        if settings.softcap and mask is not None:
            scores = torch.tanh(query @ key.mT * (settings.scale / settings.softcap)) * settings.softcap + mask
            sinks = None if settings.sinks is None else settings.sinks[:, None, None]
            return nn.functional.dropout(softmax(scores, sinks).to(value.dtype), settings.dropout) @ value

        count, width = query.size(2), value.size(3)
        if settings.sinks is not None:
            query, key, value = _with_sink_token(query, key, value, settings.sinks / settings.scale, is_causal)
        output = scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=settings.dropout,
            is_causal=is_causal,
            scale=settings.scale,
            enable_gqa=query.size(1) != key.size(1),
        )
        return output if settings.sinks is None else output[:, :, -count:, :width]

    def _mask(self, block: Block, settings: LayerSettings, dtype: torch.dtype) -> Tensor:
        """Return an additive mask. The layers share it, where a boolean one would be converted and kept by each."""
        has_sink_token = settings.sinks is not None and not settings.softcap
        name = (id(block), settings.window, settings.chunk, has_sink_token, dtype)
        if name not in self._masks:
            keys = torch.arange(block.keys.size(1), device=block.keys.device)
            queries = keys[None] if block.query_positions is None else block.query_positions
            hidden = pad(settings.hides(queries[:, None, :, None], keys), (int(has_sink_token), 0))
            self._masks[name] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[name]


def _with_sink_token(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, is_causal: bool) -> tuple[Tensor, ...]:
    """Let a fused kernel serve sinks: a first token with no value, whose key meets each query in a new dimension."""
    logits = sinks.to(query.dtype)[:, None, None].expand(*query.shape[:-1], 1)
    query = pad(torch.cat([query, logits], dim=-1), (0, _ALIGNMENT - 1, int(is_causal), 0))
    key, value = (pad(states, (0, _ALIGNMENT, 1, 0)) for states in (key, value))
    key[:, :, 0, -_ALIGNMENT] = 1
    return query, key, value


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Return attention's weights in fp32. `sinks` broadcast to one column of the scores."""
    if sinks is None:
        return scores.softmax(dim=-1, dtype=torch.float32)
    column = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], dim=-1).softmax(dim=-1, dtype=torch.float32)[..., :-1]


def by_token(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Turn one packed row's states `(1, heads, N, D)` into `(N, heads, D)`."""
    # Under autocast, rotary embeddings leave queries and keys wider than values.
    query, key, value = (states.squeeze(0).transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return query, key, value


def gather(states: Tensor, tokens: Tensor) -> Tensor:
    """Turn packed states `(N, heads, D)` into `(n, heads, T, D)`, for numbers of tokens of shape `(n, T)`."""
    return states.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
