"""Reading each shared prefix once, then one token a row at a time."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from hf_rlft.compat.patching import patched
from hf_rlft.data.batches import RolloutBatch, TokenIds
from hf_rlft.rollouts.attention import Attention, LayerSettings, PackedAttention, Unsupported, by_token, gather
from hf_rlft.rollouts.backbone import backbone_of, rope_limit, run_backbone
from hf_rlft.rollouts.graphs import CapturedStep
from hf_rlft.rollouts.mixers import Arguments, Mixer, MixerState, Mixing, PackedMixing, repacked
from hf_rlft.rollouts.packing import Packing, Segment
from hf_rlft.rollouts.prefix_attention import Grid, LayerCache, as_bias, attend
from hf_rlft.rollouts.reuse import ROOT, KeptOutputs

_GROWTH, _STATIC_GROWTH = 32, 256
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


@dataclass(frozen=True)
class StaticShapes:
    """Asks that a step's tensors keep their shapes and addresses, until rows are dropped or the cache has to grow.

    Attributes:
        new_tokens: The most that a row will read.
        capture: What records a step and replays it, if anything.
    """

    new_tokens: int
    capture: type[CapturedStep] | None = None


class Decoder:
    """Gives the hidden state that predicts each row's next token. Rows with a common prefix share its keys and values.

    Use under `torch.no_grad`. `step` neither waits for the device nor copies to it.

    Args:
        history: What earlier turns have read. Each row is added to it as it ends.
        kept: Where to keep the linear layers' outputs, for the update.
    """

    # Of shape `(B, 1)`: each prompt's length, and how many tokens its row has read since.
    _lengths: Tensor
    _counts: Tensor
    # The positions of the shared keys `(U, P)` and of each row's own `(B, capacity)`, with −1 where there is none.
    _shared_positions: Tensor
    _positions: Tensor
    # Each row's own tokens since its prompt, in the places of their keys.
    _read: Tensor
    # How many of a row's own places the prompts take, and how many the longest row has filled.
    _own_width: int
    _width: int
    # Whether every row has filled that many.
    _is_in_step: bool
    _grid: Grid
    _captured: CapturedStep | None

    def __init__(
        self,
        lm: PreTrainedModel,
        prompts: RolloutBatch,
        history: History | None = None,
        kept: KeptOutputs | None = None,
        static: StaticShapes | None = None,
    ) -> None:
        self.lm, self.backbone, self._kept, self._static = lm, backbone_of(lm), kept, static
        if not self.backbone.hands_on_state:
            raise Unsupported("a layer cannot go on from a prefix's state")
        self._prompts = prompts.prompts()
        self._longest = max(map(len, self._prompts))
        self._rope_limit, self._rope_switches = rope_limit(lm)
        is_stretched = self._rope_limit is not None and self._longest > self._rope_limit
        self._history = None if is_stretched else history
        # A graph would keep the frequencies of the step that it recorded.
        self._capture = static.capture if static and self._rope_limit is None else None

    def start(self) -> Tensor:
        """Read the prompts. Returns shape `(B, D)`."""
        history = self._history or History()
        packing, self._ends = history.pack(self._prompts, self.lm.device)
        attention, mixing = PackedAttention(packing), PackedMixing(packing)
        shared_tokens, own_tokens = self._lay_out(packing)
        self._caches: list[LayerCache] = []
        self._states: list[MixerState] = []

        def attention_of_layer(query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
            query, key, value = by_token(query, key, value)
            if self._history is not None:
                call = len(self._caches)
                key = torch.cat([*history.keys.get(call, []), key])
                value = torch.cat([*history.values.get(call, []), value])
                history.keys[call], history.values[call] = [key], [value]
            parts = (gather(x, tokens).contiguous() for tokens in (shared_tokens, own_tokens) for x in (key, value))
            self._caches.append(LayerCache(*parts))
            return attention.attend(query, key, value, settings)

        def mix(mixer: Mixer, arguments: Arguments) -> Any:
            states = history.states.pop(len(self._states), {})
            output = mixing.in_segments(mixer, arguments, states, of_tips=True)
            self._states.append(MixerState.join([states[end] for end in self._ends]))
            return output

        hidden, first_row = self._run(attention_of_layer, mix, packing.input_ids, packing.position_ids)
        if self._kept:
            rows = ((end.path - packing.first + first_row).tolist() for end in self._ends)
            self._last_rows = list(map(partial(self._kept.link, ROOT), self._prompts, rows))
        return hidden[0, [end.start + end.length - 1 - packing.first for end in self._ends]]

    def step(self, tokens: Tensor, moves: Tensor | None = None) -> Tensor:
        """Read one more token for each row. Returns shape `(B, D)`.

        Args:
            moves: The rows that have not ended, with static shapes. The others are run too, but stay where they are.
        """
        moves = torch.ones_like(tokens, dtype=torch.bool) if moves is None else moves
        self._make_room(1)
        if self._rope_switches and self._longest - 1 == self._rope_limit:
            # The keys so far were rotated by the frequencies for short sequences.
            self._read.scatter_(1, self._own_width + self._counts, tokens[:, None])
            self._counts += moves[:, None]
            self._prompts = [prompt + read for prompt, read in zip(self._prompts, self._tokens_read(), strict=True)]
            self._history = None
            return self.start()
        if self._capture is None:
            return self._step(tokens, moves)
        self._captured = self._captured or self._capture()
        return self._captured(self._step, tokens, moves)

    def _step(self, tokens: Tensor, moves: Tensor) -> Tensor:
        ids, positions, slots = tokens[:, None], self._lengths + self._counts, self._own_width + self._counts
        self._read.scatter_(1, slots, ids)
        self._positions.scatter_(1, slots, positions)
        self._counts += moves[:, None]
        caches, states, attend_to = iter(self._caches), iter(self._states), self._attention_from(positions)

        def attention_of_layer(query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
            cache = next(caches)
            for kept, new in ((cache.keys, key), (cache.values, value)):
                if self._is_in_step:
                    kept[:, :, self._width - 1 : self._width] = new
                else:
                    kept.scatter_(2, slots[..., None, None].expand_as(new), new.to(kept.dtype))
            return attend_to(query, cache, settings)

        def mix(mixer: Mixer, arguments: Arguments) -> Any:
            state = next(states)
            if not (self._static and (self._capture or self._history)):
                return mixer.forward(arguments, state)
            # In place, for a graph. A row that has ended keeps its state, for the next turn.
            moved = MixerState({name: tensor.clone() for name, tensor in state.tensors.items()})
            output = mixer.forward(arguments, moved)
            for name, tensor in state.tensors.items():
                tensor.copy_(torch.where(moves.view(-1, *[1] * (tensor.ndim - 1)), moved.tensors[name], tensor))
            return output

        hidden, first_row = self._run(attention_of_layer, mix, ids, positions)
        if self._kept:
            self._link(ids.tolist(), first_row)
        return hidden[:, 0]

    def read_runs(self, runs: list[list[int]]) -> Tensor:
        """As `step`, for one or more tokens in each row. They are packed, so that a short run costs no padding."""
        sizes, device = list(map(len, runs)), self._counts.device
        self._make_room(max(sizes))
        self._is_in_step = self._is_in_step and min(sizes) == max(sizes)
        starts, lengths = [0, *accumulate(sizes)], torch.tensor(sizes)
        # Of shape `(B, longest run)`: the number of each packed token. A short run repeats its last.
        padded = torch.tensor(starts[:-1])[:, None] + torch.arange(max(sizes)).minimum(lengths[:, None] - 1)
        rows, offsets = (torch.arange(max(sizes)) < lengths[:, None]).nonzero().to(device).T
        ids, padded = torch.tensor([list(chain(*runs))], device=device), padded.to(device)
        counts = self._counts[rows, 0] + offsets
        positions, slots = self._lengths[rows, 0] + counts, self._own_width + counts
        self._read[rows, slots], self._positions[rows, slots] = ids[0], positions
        self._counts += lengths.to(device)[:, None]
        self._width = self._own_width + int(self._counts.max())
        caches, states, attend_to = iter(self._caches), iter(self._states), self._attention_from(positions[padded])

        def attention_of_layer(query: Tensor, key: Tensor, value: Tensor, settings: LayerSettings) -> Tensor:
            cache, (query, key, value) = next(caches), by_token(query, key, value)
            cache.keys[rows, :, slots], cache.values[rows, :, slots] = key, value
            return attend_to(gather(query, padded), cache, settings)[rows, offsets][None]

        # Padding would spoil a mixer's state, so it reads the runs of each length together.
        groups = [
            list(group) for _, group in groupby(sorted(range(len(runs)), key=sizes.__getitem__), sizes.__getitem__)
        ]

        def mix(mixer: Mixer, arguments: Arguments) -> Any:
            state, tokens = next(states), [padded[group, : sizes[group[0]]] for group in groups]
            parts = [state.select(padded.new_tensor(group)) for group in groups]
            outputs = [mixer.on_rows(arguments, *pair) for pair in zip(tokens, parts, strict=True)]
            joined = MixerState.join(parts).select(padded.new_tensor(list(chain(*groups))).argsort())
            state.tensors, self._captured = joined.tensors, None
            return repacked(outputs, torch.cat([part.flatten() for part in tokens]).argsort())

        hidden, first_row = self._run(attention_of_layer, mix, ids, positions[None])
        if self._kept:
            self._link(runs, first_row)
        return hidden[0, padded[:, -1]]

    def keep(self, rows: Tensor) -> None:
        """Go on with only these rows, in this order."""
        kept = rows.tolist()
        self.remember(set(range(len(self._ends))) - set(kept))
        self._prompts, self._ends = [self._prompts[row] for row in kept], [self._ends[row] for row in kept]
        self._read, self._positions = self._read[rows], self._positions[rows]
        self._lengths, self._counts = self._lengths[rows], self._counts[rows]
        if self._kept:
            self._last_rows = [self._last_rows[row] for row in kept]
        self._states = [state.select(rows) for state in self._states]
        for cache in self._caches:
            cache.keys, cache.values = cache.keys[rows], cache.values[rows]
        owners, num_prefixes = [self._grid.owners[row] for row in kept], self._grid.num_prefixes
        # Copying the shared keys pays only once many of them are finished with.
        if 2 * len(live := sorted(set(owners))) <= num_prefixes:
            owners, num_prefixes, prefixes = list(map(live.index, owners)), len(live), rows.new_tensor(live)
            self._shared_positions = self._shared_positions[prefixes]
            for cache in self._caches:
                cache.shared_keys, cache.shared_values = cache.shared_keys[prefixes], cache.shared_values[prefixes]
        self._grid, self._captured = Grid(owners, num_prefixes, rows.device), None

    def remember(self, ended: Iterable[int]) -> None:
        """Add what these rows have read since their prompts to the history, if there is one."""
        if (history := self._history) is None:
            return
        tokens = self._tokens_read()
        for row in sorted(ended):
            own = slice(self._own_width, self._own_width + len(tokens[row]))
            for call, cache in enumerate(self._caches):
                history.keys[call].append(cache.keys[row, :, own].transpose(0, 1).clone())
                history.values[call].append(cache.values[row, :, own].transpose(0, 1).clone())
            end = Segment(self._ends[row], history.size, len(tokens[row]), self._ends[row].end)
            history.size += end.length
            history.ends[(*self._prompts[row], *tokens[row])] = end
            for call, state in enumerate(self._states):
                history.states.setdefault(call, {})[end] = state.select(self._read.new_tensor([row]))

    def _tokens_read(self) -> list[list[int]]:
        rows = zip(self._read[:, self._own_width :].tolist(), self._counts[:, 0].tolist(), strict=True)
        return [tokens[:length] for tokens, length in rows]

    def _run(self, attention: Attention, mix: Mixing, ids: Tensor, positions: Tensor) -> tuple[Tensor, int]:
        """Return the hidden states, and the row of the first token among the kept outputs."""
        with (
            patched(self.backbone.patches(attention, mix, self._longest)),
            self._kept.keeping(ids) if self._kept else nullcontext(0) as first_row,
        ):
            return run_backbone(self.lm, ids, positions).last_hidden_state, first_row

    def _link(self, runs: list[list[int]], first_row: int) -> None:
        spans = pairwise(accumulate(map(len, runs), initial=first_row))
        rows = zip(self._last_rows, runs, spans, strict=True)
        self._last_rows = [self._kept.link(before, run, range(*span)) for before, run, span in rows]  # type: ignore[union-attr]

    def _make_room(self, count: int) -> None:
        """Let the longest row take so many more tokens."""
        self._longest += count
        self._width += count
        if (missing := self._width - self._positions.size(1)) > 0:
            growth = max(_GROWTH, self._width // 4)
            if self._static:
                growth = min(max(_STATIC_GROWTH, growth), self._static.new_tokens)
            room = max(missing, growth)
            self._positions, self._read = pad(self._positions, (0, room), value=-1), pad(self._read, (0, room))
            for cache in self._caches:
                cache.keys, cache.values = pad(cache.keys, (0, 0, 0, room)), pad(cache.values, (0, 0, 0, room))
            self._captured = None

    def _lay_out(self, packing: Packing) -> tuple[Tensor, Tensor]:
        """Split each prompt into a shared prefix and its own rest, at the level of the tree that keeps fewest keys."""

        def split(level: int) -> list[Segment | None]:
            return [end.lineage[:level][-1] if level else None for end in self._ends]

        def cost(prefixes: list[Segment | None]) -> int:
            widths = [prefix.end if prefix else 0 for prefix in prefixes]
            rest = max(end.end - width for end, width in zip(self._ends, widths, strict=True))
            return len(set(prefixes)) * max(widths) + len(widths) * rest + _SHARING_OVERHEAD * any(widths)

        def positions_of(spans: Iterable[tuple[int, int]]) -> Tensor:
            return pad_sequence([torch.arange(*span) for span in spans], batch_first=True, padding_value=-1)

        prefixes = min(map(split, range(1 + max(len(end.lineage) for end in self._ends))), key=cost)
        distinct = {prefix: number for number, prefix in enumerate(dict.fromkeys(prefixes))}
        widths = [prefix.end if prefix else 0 for prefix in prefixes]
        shared = positions_of((0, prefix.end if prefix else 0) for prefix in distinct)
        own = positions_of((width, end.end) for width, end in zip(widths, self._ends, strict=True))

        self._shared_positions, self._positions = shared.to(packing.device), own.to(packing.device)
        self._is_padded = bool((shared < 0).any()), bool((own < 0).any())
        self._lengths = torch.tensor([[end.end] for end in self._ends], device=packing.device)
        self._counts, self._read = torch.zeros_like(self._lengths), torch.zeros_like(self._positions)
        self._own_width = self._width = own.size(1)
        self._is_in_step = self._static is None
        self._grid = Grid([distinct[prefix] for prefix in prefixes], len(distinct), packing.device)
        self._captured = None
        paths = [prefix.path if prefix else torch.arange(0) for prefix in distinct]
        return packing.padded(paths), packing.padded([end.path[n:] for end, n in zip(self._ends, widths, strict=True)])

    def _attention_from(self, positions: Tensor) -> Callable[[Tensor, LayerCache, LayerSettings], Tensor]:
        """Return the attention of a pass, whose queries have these positions `(B, T)`. Its layers share their masks."""
        width, length = self._positions.size(1) if self._static else self._width, positions.size(1)
        known: dict[tuple[Any, ...], tuple[Tensor | None, Tensor | None]] = {}

        def biases(settings: LayerSettings, repeats: int, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
            queries, keys = positions.repeat(1, repeats)[:, None, :, None], self._shared_positions[:, None, None]
            is_local, shared, own = settings.is_local(keys.size(-1) + width), None, None
            if is_local or self._is_padded[0]:
                shared = as_bias(settings.hides(self._grid.by_prefix(queries), keys) if is_local else keys < 0, dtype)
            if is_local or self._is_padded[1] or length > 1 or not self._is_in_step:
                own = as_bias(settings.hides(queries, self._positions[:, None, None, :width]), dtype)
            return shared, own

        def attend_to(query: Tensor, cache: LayerCache, settings: LayerSettings) -> Tensor:
            rows, heads, _, size = query.shape
            key_heads, dtype = cache.keys.size(1), cache.values.dtype
            if (name := (settings.window, settings.chunk, heads // key_heads, dtype)) not in known:
                known[name] = biases(settings, *name[2:])
            query = query.reshape(rows, key_heads, -1, size).to(dtype)
            output = attend(query, cache, width, self._grid, known[name], settings)
            return output.reshape(rows, heads, length, -1).transpose(1, 2)

        return attend_to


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

    def step(self, tokens: Tensor, moves: Tensor | None = None) -> Tensor:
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
