"""Reading each shared prefix once, then one token a row at a time."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from hf_rlft.compat.patching import patched
from hf_rlft.data.batches import RolloutBatch, TokenIds
from hf_rlft.rollouts.attention import Attention, LayerSettings, PackedAttention, Unsupported, by_token, gather, softmax
from hf_rlft.rollouts.backbone import backbone_of, rope_limit, run_backbone
from hf_rlft.rollouts.mixers import Arguments, Mixer, MixerState, Mixing, PackedMixing
from hf_rlft.rollouts.packing import Packing, Segment
from hf_rlft.rollouts.reuse import ROOT, KeptOutputs

_GROWTH = 32
# Attending to shared keys apart takes more operations, which cost as much as reading this many more keys.
_SHARING_OVERHEAD = 256


@dataclass
class History:
    """What a model has read, so that a later turn of a conversation need not read it again.

    Attributes:
        size: The number of tokens.
        keys, values: For each call of attention in a pass, pieces of shape `(tokens, heads, D)`.
        states: For each call of a mixer in a pass, its state at the end of some segments.
        ends: The last segment of each sequence that can be continued.
    """

    size: int = 0
    keys: dict[int, list[Tensor]] = field(default_factory=dict)
    values: dict[int, list[Tensor]] = field(default_factory=dict)
    states: dict[int, dict[Segment, MixerState]] = field(default_factory=dict)
    ends: dict[tuple[int, ...], Segment] = field(default_factory=dict)

    def pack(self, sequences: TokenIds, device: torch.device) -> tuple[Packing, list[Segment]]:
        """Pack what is new in these sequences. Also return the last segment of each."""
        packing, lengths = Packing(device, self.size), sorted(set(map(len, self.ends)), reverse=True)
        found: dict[tuple[int, ...], Segment] = {}
        for sequence in dict.fromkeys(map(tuple, sequences)):
            if known := next((n for n in lengths if n < len(sequence) and sequence[:n] in self.ends), 0):
                found[sequence] = packing.add(sequence[known:], self.ends[sequence[:known]])
        unknown = [sequence for sequence in map(tuple, sequences) if sequence not in found]
        found |= zip(unknown, packing.add_sharing(unknown), strict=True)
        self.size, self.ends = self.size + len(packing), {}
        return packing, [found[tuple(sequence)] for sequence in sequences]


@dataclass
class _LayerCache:
    """Keys and values: `(U, heads, P, D)` for the shared prefixes, and `(B, heads, capacity, D)` for the rest."""

    shared_keys: Tensor
    shared_values: Tensor
    keys: Tensor
    values: Tensor


class Decoder:
    """Gives the hidden state that predicts each row's next token. Rows with a common prefix share its keys and values.

    Use under `torch.no_grad`.

    Args:
        history: What earlier turns have read. Each row is added to it as it ends.
        kept: Where to keep the linear layers' outputs, for the update.
    """

    # For each row: its prompt's length, its keys' positions (−1 for padding), and the number of its shared prefix.
    _lengths: Tensor
    _positions: Tensor
    _owners: Sequence[int]
    _num_shared: int

    def __init__(
        self,
        lm: PreTrainedModel,
        prompts: RolloutBatch,
        history: History | None = None,
        kept: KeptOutputs | None = None,
    ) -> None:
        self.lm, self.backbone, self._kept = lm, backbone_of(lm), kept
        if not self.backbone.hands_on_state:
            raise Unsupported("a layer cannot go on from a prefix's state")
        self._prompts = prompts.prompts()
        self._longest = max(map(len, self._prompts))
        self._rope_limit, self._rope_switches = rope_limit(lm)
        is_stretched = self._rope_limit is not None and self._longest > self._rope_limit
        self._history = None if is_stretched else history

    def start(self) -> Tensor:
        """Read the prompts. Returns shape `(B, D)`."""
        history = self._history or History()
        packing, self._ends = history.pack(self._prompts, self.lm.device)
        attention, mixing = PackedAttention(packing), PackedMixing(packing)
        shared_tokens, own_tokens = self._lay_out(packing)
        self._caches: list[_LayerCache] = []
        self._states: list[MixerState] = []
        self._read = packing.input_ids.new_empty(len(self._prompts), 0)

        def attend(query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
            query, key, value = by_token(query, key, value)
            if self._history is not None:
                call = len(self._caches)
                key = torch.cat([*history.keys.get(call, []), key])
                value = torch.cat([*history.values.get(call, []), value])
                history.keys[call], history.values[call] = [key], [value]
            parts = (gather(x, tokens).contiguous() for tokens in (shared_tokens, own_tokens) for x in (key, value))
            self._caches.append(_LayerCache(*parts))
            return attention.attend(query, key, value, settings)

        def mix(mixer: Mixer, arguments: Arguments) -> Any:
            states = history.states.pop(len(self._states), {})
            output = mixing.in_segments(mixer, arguments, states, of_tips=True)
            self._states.append(MixerState.join([states[end] for end in self._ends]))
            return output

        hidden, first_row = self._run(attend, mix, packing.input_ids, packing.position_ids)
        if self._kept:
            rows = ((end.path - packing.first + first_row).tolist() for end in self._ends)
            self._last_rows = list(map(partial(self._kept.link, ROOT), self._prompts, rows))
        return hidden[0, [end.start + end.length - 1 - packing.first for end in self._ends]]

    def step(self, tokens: Tensor) -> Tensor:
        """Read one more token for each row that is left. Returns shape `(B, D)`."""
        self._read = torch.cat([self._read, tokens[:, None]], dim=1)
        self._longest += 1
        if self._rope_switches and self._longest - 1 == self._rope_limit:
            # The keys so far were rotated by the frequencies for short sequences.
            self._prompts = [prompt + read for prompt, read in zip(self._prompts, self._read.tolist(), strict=True)]
            self._history = None
            return self.start()
        positions = self._lengths + (self._read.size(1) - 1)
        self._positions = torch.cat([self._positions, positions], dim=1)
        self._masks: dict[tuple[int | None, int | None], Tensor | None] = {}
        caches, states = iter(self._caches), iter(self._states)

        def attend(query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
            return self._attend(next(caches), query, key, value, settings)

        def mix(mixer: Mixer, arguments: Arguments) -> Any:
            return mixer.forward(arguments, next(states))

        hidden, first_row = self._run(attend, mix, tokens[:, None], positions)
        if self._kept:
            pairs = enumerate(zip(self._last_rows, tokens.tolist(), strict=True), first_row)
            self._last_rows = [self._kept.link(before, [token], [row]) for row, (before, token) in pairs]
        return hidden[:, 0]

    def _run(self, attend: Attention, mix: Mixing, ids: Tensor, positions: Tensor) -> tuple[Tensor, int]:
        """Return the hidden states, and the row of the first token among the kept outputs."""
        with (
            patched(self.backbone.patches(attend, mix, self._longest)),
            self._kept.keeping(ids) if self._kept else nullcontext(0) as first_row,
        ):
            return run_backbone(self.lm, ids, positions).last_hidden_state, first_row

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, in this order."""
        kept = rows.tolist()
        self.remember(set(range(len(self._ends))) - set(kept))
        self._prompts, self._ends = [self._prompts[row] for row in kept], [self._ends[row] for row in kept]
        self._read, self._lengths, self._positions = self._read[rows], self._lengths[rows], self._positions[rows]
        if self._kept:
            self._last_rows = [self._last_rows[row] for row in kept]
        self._states = [state.select(rows) for state in self._states]
        owners = [self._owners[row] for row in kept]
        live = sorted(set(owners))
        # Copying the shared keys pays only once many of them are finished with.
        drop_shared = 2 * len(live) <= self._num_shared
        for cache in self._caches:
            cache.keys, cache.values = cache.keys[rows], cache.values[rows]
            if drop_shared:
                cache.shared_keys, cache.shared_values = cache.shared_keys[live], cache.shared_values[live]
        if drop_shared:
            owners, self._num_shared = [live.index(owner) for owner in owners], len(live)
        self._arrange(owners)

    def remember(self, ended: Iterable[int]) -> None:
        """Add what these rows have read since their prompts to the history, if there is one."""
        if (history := self._history) is None:
            return
        rows, length = sorted(ended), self._read.size(1)
        for call, cache in enumerate(self._caches):
            for pieces, states in ((history.keys, cache.keys), (history.values, cache.values)):
                own = states[rows, :, self._own_width : self._own_width + length]
                pieces[call].append(own.transpose(1, 2).flatten(0, 1))
        for row, read in zip(rows, self._read[rows].tolist(), strict=True):
            end = Segment(self._ends[row], history.size, length, self._ends[row].end)
            history.size += length
            history.ends[(*self._prompts[row], *read)] = end
            for call, state in enumerate(self._states):
                history.states.setdefault(call, {})[end] = state.select(self._read.new_tensor([row]))

    def _lay_out(self, packing: Packing) -> tuple[Tensor, Tensor]:
        """Split each prompt into a shared prefix and its own rest, at the level of the tree that keeps fewest keys."""

        def split(level: int) -> list[Segment | None]:
            return [end.lineage[:level][-1] if level else None for end in self._ends]

        def cost(prefixes: list[Segment | None]) -> int:
            widths = [prefix.end if prefix else 0 for prefix in prefixes]
            rest = max(end.end - width for end, width in zip(self._ends, widths, strict=True))
            return len(set(prefixes)) * max(widths) + len(widths) * rest + _SHARING_OVERHEAD * any(widths)

        prefixes = min(map(split, range(1 + max(len(end.lineage) for end in self._ends))), key=cost)
        distinct = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        widths = [prefix.end if prefix else 0 for prefix in prefixes]
        spans = [[torch.arange(width) for width in widths]]
        spans.append([torch.arange(width, end.end) for width, end in zip(widths, self._ends, strict=True)])
        positions = torch.cat([pad_sequence(rows, batch_first=True, padding_value=-1) for rows in spans], dim=1)

        self._positions, self._is_padded = positions.to(packing.device), bool((positions < 0).any())
        self._lengths = torch.tensor([[end.end] for end in self._ends], device=packing.device)
        self._own_width, self._num_shared = positions.size(1) - max(widths), len(distinct)
        self._arrange([distinct[prefix] for prefix in prefixes])
        shared = [prefix.path if prefix else torch.arange(0) for prefix in distinct]
        return packing.padded(shared), packing.padded([end.path[n:] for end, n in zip(self._ends, widths, strict=True)])

    def _arrange(self, owners: Sequence[int]) -> None:
        """Give each row a slot in a grid of prefixes × rows, so that one product serves all the rows of a prefix."""
        counters = [count() for _ in range(self._num_shared)]
        ranks = [next(counters[owner]) for owner in owners]
        self._owners, self._group = owners, max(ranks, default=0) + 1
        slots = [owner * self._group + rank for owner, rank in zip(owners, ranks, strict=True)]
        self._fills_grid = slots == list(range(self._num_shared * self._group))
        self._slots = self._lengths.new_tensor(slots)
        rows = torch.arange(len(slots), device=self._slots.device)
        self._slot_rows = rows.new_zeros(self._num_shared * self._group).scatter_(0, self._slots, rows)

    def _against_shared(self, rows: Tensor, shared: Tensor) -> Tensor:
        """Multiply `(B, heads, R, X)` by each row's own prefix in `(U, heads, X, Y)`, giving `(B, heads, R, Y)`."""
        grid = rows if self._fills_grid else rows.index_select(0, self._slot_rows)
        grid = grid.unflatten(0, (-1, self._group)).transpose(1, 2).flatten(2, 3)
        product = (grid @ shared).unflatten(2, (self._group, -1)).transpose(1, 2).flatten(0, 1)
        return product if self._fills_grid else product.index_select(0, self._slots)

    def _attend(self, cache: _LayerCache, query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
        width = self._own_width + self._read.size(1)
        if width > cache.keys.size(2):
            room = (0, 0, 0, max(_GROWTH, width // 4))
            cache.keys, cache.values = pad(cache.keys, room), pad(cache.values, room)
        keys, values = cache.keys[:, :, :width], cache.values[:, :, :width]
        keys[:, :, -1:], values[:, :, -1:] = key, value

        # The heads that share a key take the place of a query length, so no key is repeated.
        query = query.reshape(len(query), key.size(1), -1, query.size(-1)).to(value.dtype)
        visible, has_shared = self._visible(settings), cache.shared_keys.size(2) > 0
        if not (has_shared or settings.softcap or settings.sinks is not None):
            output = scaled_dot_product_attention(query, keys, values, visible, scale=settings.scale)
            return output.reshape(len(query), 1, -1, value.size(-1))

        query = query * settings.scale
        scores = query @ keys.mT
        if has_shared:
            scores = torch.cat([self._against_shared(query, cache.shared_keys.mT), scores], dim=-1)
        if settings.softcap:
            scores = torch.tanh(scores / settings.softcap) * settings.softcap
        if visible is not None:
            scores = torch.where(visible, scores, -torch.inf)
        sinks = None if settings.sinks is None else settings.sinks.view(key.size(1), -1, 1)
        weights = softmax(scores, sinks).to(value.dtype)
        output = weights[..., -width:] @ values
        if has_shared:
            output += self._against_shared(weights[..., :-width], cache.shared_values)
        return output.view(len(query), 1, -1, value.size(-1))

    def _visible(self, settings: LayerSettings) -> Tensor | None:
        """Return which keys this step's queries see, or `None` if all."""
        name = (settings.window, settings.chunk)
        if name not in self._masks:
            self._masks[name] = None
            if self._is_padded or settings.is_local(self._positions.size(1)):
                self._masks[name] = ~settings.hides(self._positions[:, -1:], self._positions)[:, None, None]
        return self._masks[name]


class OwnCacheDecoder:
    """As `Decoder`, for any model: it reads each distinct prompt once, and copies the model's own cache to the rows."""

    def __init__(self, lm: PreTrainedModel, prompts: RolloutBatch) -> None:
        self.lm = lm
        ids = prompts.prompt_ids.masked_fill(~prompts.prompt_mask.bool(), -1)
        self._ids, self._owners = ids.unique(dim=0, return_inverse=True)
        self._mask, self._cache = (self._ids >= 0).long(), None

    def start(self) -> Tensor:
        hidden = self._run(self._ids.clamp(min=0))
        self.keep(self._owners)
        return hidden[self._owners]

    def step(self, tokens: Tensor) -> Tensor:
        self._mask = pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def keep(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        self._cache.reorder_cache(rows)  # type: ignore[attr-defined]

    def _run(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.size(1) :]
        output = run_backbone(self.lm, ids, positions, attention_mask=self._mask, cache=self._cache, use_cache=True)
        self._cache = output.cache
        return output.last_hidden_state[:, -1]
