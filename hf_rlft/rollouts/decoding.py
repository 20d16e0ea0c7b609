"""Reading each distinct prompt once, then one token a row at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts.attention import LayerSettings, PackedAttention, gather, run_backbone
from hf_rlft.rollouts.packing import Packing

_GROWTH = 32


@dataclass
class _LayerCache:
    """Keys and values: `(U, heads, P, D)` for the prompts, and `(B, heads, capacity, D)` for the rows' own tokens."""

    prompt_keys: Tensor
    prompt_values: Tensor
    keys: Tensor
    values: Tensor


class Decoder:
    """Gives the hidden state that predicts each row's next token. The rows of a prompt share its keys and values.

    Use under `packed_attention` and `torch.no_grad`.
    """

    def __init__(self, lm: PreTrainedModel, prompts: RolloutBatch) -> None:
        self.lm = lm
        self._packing = Packing(prompts.with_completions(torch.ones_like(prompts.prompt_ids[:, :1])))
        self._caches: dict[nn.Module, _LayerCache] = {}
        self._owners = self._packing.owners
        self._lengths = self._packing.prompt_lengths
        self._written = 0
        self._masks: dict[int | None, Tensor | None] = {}
        self._arrange()

    def start(self) -> Tensor:
        """Read the prompts. Returns shape `(B, D)`."""
        packing, packed = self._packing, PackedAttention(self._packing)

        def read(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
            keys, values = (gather(x[0].transpose(0, 1), packing.prompt_tokens).to(value.dtype) for x in (key, value))
            empty = (x.new_empty(len(self._owners), x.size(1), 0, x.size(3)) for x in (keys, values))
            self._caches[layer] = _LayerCache(keys.contiguous(), values.contiguous(), *empty)
            return packed(layer, query, key, value, settings)

        return run_backbone(self.lm, packing.input_ids, packing.position_ids, read)[0, packing.predictors[:, 0]]

    def step(self, tokens: Tensor) -> Tensor:
        """Read one more token for each row that is left. Returns shape `(B, D)`."""
        positions = self._lengths[self._owners] + self._written
        self._written += 1
        self._masks.clear()
        return run_backbone(self.lm, tokens[:, None], positions[:, None], self._attend)[:, 0]

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, in this order."""
        self._owners = self._owners[rows]
        live, owners = self._owners.unique(return_inverse=True)
        # Copying the prompts' keys pays only once many of them are finished with.
        drop_prompts = 2 * len(live) <= len(self._lengths)
        for cache in self._caches.values():
            cache.keys, cache.values = cache.keys[rows], cache.values[rows]
            if drop_prompts:
                cache.prompt_keys, cache.prompt_values = cache.prompt_keys[live], cache.prompt_values[live]
        if drop_prompts:
            self._owners, self._lengths = owners, self._lengths[live]
        self._arrange()

    def _arrange(self) -> None:
        """Give each row a slot in a grid of prompts × rows, so that one product serves all the rows of a prompt."""
        counts = self._owners.bincount(minlength=len(self._lengths))
        self._group = int(counts.max())
        owners, order = self._owners.sort(stable=True)
        ranks = torch.arange(len(owners), device=owners.device) - (counts.cumsum(0) - counts)[owners]
        self._slots = torch.empty_like(order).scatter_(0, order, owners * self._group + ranks)
        self._slot_rows = order.new_zeros(len(counts) * self._group).scatter_(0, self._slots[order], order)

    def _against_prompts(self, rows: Tensor, prompts: Tensor) -> Tensor:
        """Multiply `(B, heads, R, X)` by each row's own prompt in `(U, heads, X, Y)`, giving `(B, heads, R, Y)`."""
        grid = rows if len(prompts) == 1 else rows.index_select(0, self._slot_rows)
        grid = grid.unflatten(0, (-1, self._group)).transpose(1, 2).flatten(2, 3)
        product = (grid @ prompts).unflatten(2, (self._group, -1)).transpose(1, 2).flatten(0, 1)
        return product if len(prompts) == 1 else product.index_select(0, self._slots)

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        cache, written = self._caches[layer], self._written
        if written > cache.keys.size(2):
            room = (0, 0, 0, max(_GROWTH, written // 4))
            cache.keys, cache.values = nn.functional.pad(cache.keys, room), nn.functional.pad(cache.values, room)
        cache.keys[:, :, written - 1 : written] = key
        cache.values[:, :, written - 1 : written] = value

        # The heads that share a key take the place of a query length, so no key is repeated.
        query = (query * settings.scale).reshape(len(query), key.size(1), -1, query.size(-1)).to(value.dtype)
        prompt_scores = self._against_prompts(query, cache.prompt_keys.mT)
        scores = torch.cat([prompt_scores, query @ cache.keys[:, :, :written].mT], dim=-1)
        if settings.softcap:
            scores = torch.tanh(scores / settings.softcap) * settings.softcap
        if (hidden := self._hidden_keys(cache.prompt_keys.size(2), settings.window)) is not None:
            scores.masked_fill_(hidden, -torch.inf)
        weights = scores.softmax(dim=-1, dtype=torch.float32).to(value.dtype)
        output = weights[..., -written:] @ cache.values[:, :, :written]
        output += self._against_prompts(weights[..., :-written], cache.prompt_values)
        return output.view(len(query), 1, -1, value.size(-1))

    def _hidden_keys(self, prompt_width: int, window: int | None) -> Tensor | None:
        """Return where this step's queries meet padding or leave the window, or `None` if nowhere."""
        if window not in self._masks:
            lengths = self._lengths[self._owners, None]
            prompt, written = (torch.arange(count, device=lengths.device) for count in (prompt_width, self._written))
            newest = lengths + self._written - 1
            hidden = torch.cat([prompt >= lengths, torch.zeros_like(lengths + written, dtype=torch.bool)], dim=1)
            if window is not None:
                hidden |= torch.cat([newest - prompt, newest - lengths - written], dim=1) >= window
            self._masks[window] = hidden[:, None, None] if hidden.any() else None
        return self._masks[window]
