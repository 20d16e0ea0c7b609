"""Attention over packed tokens, given to a model through transformers' registry with no change to its code."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from hf_rlft.compat.patching import Patch
from hf_rlft.compat.transformers import attention_implementation
from hf_rlft.rollouts.packing import Block, Packing

_NAME = "hf_rlft"
# Tensors that models pass on to attention, but that do not change its result.
_HARMLESS = frozenset({"position_ids", "cache_position"})


class Unsupported(Exception):
    """The fast path cannot give this model's results. The message says why."""


class LayerSettings(NamedTuple):
    scale: float
    dropout: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        """Take tensors of shape `(batch, heads, tokens, D)`, and return `(batch, tokens, heads, D)`."""


def run_backbone(lm: PreTrainedModel, input_ids: Tensor, position_ids: Tensor, attention: Attention) -> Tensor:
    """Return the last hidden states, with `attention` in place of the model's own. Call under `packed_attention`."""
    return lm.base_model(
        input_ids=input_ids, position_ids=position_ids, use_cache=False, hf_rlft_attention=attention
    ).last_hidden_state


def packed_attention(lm: PreTrainedModel) -> Patch:
    """Return the patch that sends the model's attention to `run_backbone`'s argument."""
    return attention_implementation(lm, _NAME)


def _dispatch(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    hf_rlft_attention: Attention | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if hf_rlft_attention is None:
        raise Unsupported("the model does not pass keyword arguments on to its attention")
    if attention_mask is not None or not getattr(layer, "is_causal", True):
        raise Unsupported("the model's attention is not plainly causal")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _HARMLESS:
            raise Unsupported(f"the model's attention takes `{name}`")
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(layer)
    settings = LayerSettings(query.size(-1) ** -0.5 if scaling is None else scaling, dropout, window or None, softcap)
    return hf_rlft_attention(layer, query, key, value, settings), None


def _configured_window(layer: Any) -> int | None:
    """Some models put their window only in the mask, which is not built for us."""
    config = layer.config.__dict__
    layer_types = config.get("layer_types")
    slides = layer_types is None or layer_types[layer.layer_idx] == "sliding_attention"
    return config.get("sliding_window") if slides else None


AttentionInterface.register(_NAME, _dispatch)


class PackedAttention:
    """Lets each packed token see its own prompt and its own completion so far."""

    def __init__(self, packing: Packing) -> None:
        self.blocks, self.results = packing.attention_plan
        self.layers: set[nn.Module] = set()
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        self.layers.add(layer)
        # Under autocast, rotary embeddings leave queries and keys wider than values.
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        outputs = [self._attend(block, query, key, value, settings) for block in self.blocks]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).index_select(0, self.results)[None]

    def _attend(self, block: Block, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        query, key, value = gather(query, block.queries), gather(key, block.keys), gather(value, block.keys)
        window = settings.window if settings.window and settings.window < key.size(2) else None
        is_causal = block.query_positions is None and window is None and settings.softcap is None
        mask = None if is_causal else self._mask(block, window, query.dtype)

        # Off the CPU, the fused kernels that take a mask or fp32 do not take grouped keys.
        if (repeats := query.size(1) // key.size(1)) > 1 and (settings.softcap or query.device.type != "cpu"):
            key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
        if settings.softcap and mask is not None:
            scores = torch.tanh(query @ key.mT * (settings.scale / settings.softcap)) * settings.softcap + mask
            weights = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype)
            output = nn.functional.dropout(weights, settings.dropout) @ value
        else:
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
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, block: Block, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return an additive mask. The layers share it, where a boolean one would be converted and kept by each."""
        name = (id(block), window, dtype)
        if name not in self._masks:
            keys = torch.arange(block.keys.size(1), device=block.keys.device)
            queries = keys[None] if block.query_positions is None else block.query_positions
            distances = queries[:, None, :, None] - keys
            hidden = (distances < 0) | (distances >= (window or len(keys)))
            self._masks[name] = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        return self._masks[name]


def gather(states: Tensor, tokens: Tensor) -> Tensor:
    """Turn packed states `(N, heads, D)` into `(n, heads, T, D)`, for token indices of shape `(n, T)`."""
    return states.index_select(0, tokens.flatten()).unflatten(0, tokens.shape).transpose(1, 2)
