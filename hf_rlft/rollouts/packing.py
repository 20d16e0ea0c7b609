"""Laying out sequences as a prefix tree, so that tokens with the same history appear once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, takewhile
from operator import eq, itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_rlft.data.batches import RolloutBatch, TokenIds

# A shorter prefix is read again, which costs less than another level of the tree.
_LEAST_SHARED = 8
# One token alone would take a mixer's decoding kernel, which has no gradient.
LEAST_SEGMENT = 2


@dataclass(eq=False)
class Segment:
    """A run of tokens that several sequences may share.

    Attributes:
        parent: The segment that comes before it, if any.
        start: The number of its first token. Tokens are numbered in the order in which they were packed.
        depth: How many tokens come before it in its sequences.
    """

    parent: "Segment | None"
    start: int
    length: int
    depth: int

    @property
    def end(self) -> int:
        return self.depth + self.length

    @cached_property
    def lineage(self) -> list["Segment"]:
        """The segments from its root down to itself."""
        return [*(self.parent.lineage if self.parent else []), self]

    @cached_property
    def path(self) -> Tensor:
        """The numbers of its sequence's tokens, up to its own last."""
        tokens = torch.arange(self.start, self.start + self.length)
        return tokens if self.parent is None else torch.cat([self.parent.path, tokens])

    @property
    def tokens(self) -> Tensor:
        return self.path[self.depth :]


class Block(NamedTuple):
    """A padded batch of attention problems, as numbers of tokens.

    Attributes:
        queries: Shape `(n, Tq)`, counted from the first token of this pass.
        keys: Shape `(n, Tk)`: whole sequences, padded on the right.
        query_positions: Shape `(n, Tq)`, where each query stands in its sequence. `None` where the queries are the
            keys, so that attention is plainly causal.
    """

    queries: Tensor
    keys: Tensor
    query_positions: Tensor | None


class Packing:
    """One row of tokens with no padding, for one pass of a model. Add every segment before reading the tensors.

    Args:
        first: How many tokens earlier passes have read. New segments may continue theirs.
    """

    def __init__(self, device: torch.device, first: int = 0) -> None:
        self.device, self.first = device, first
        self.segments: list[Segment] = []
        self._ids: list[int] = []
        self._positions: list[int] = []

    def __len__(self) -> int:
        return len(self._ids)

    def add(self, ids: Sequence[int], parent: Segment | None = None, offset: int = 0) -> Segment:
        """Add tokens after a segment. `offset` is the position of the first token of their sequence."""
        if parent is not None and not ids:
            return parent
        segment = Segment(parent, self.first + len(self), len(ids), parent.end if parent else 0)
        self.segments.append(segment)
        self._ids += ids
        self._positions += range(offset + segment.depth, offset + segment.end)
        return segment

    def add_sharing(self, sequences: TokenIds, offset: int = 0) -> list[Segment]:
        """Add sequences, with each common prefix once. Return the last segment of each."""
        ends: dict[tuple[int, ...], Segment] = {}
        groups: list[tuple[list[tuple[int, ...]], Segment | None]] = [(sorted(set(map(tuple, sequences))), None)]
        while groups:
            group, parent = groups.pop()
            depth = parent.end if parent else 0
            if len(group) == 1:
                ends[group[0]] = self.add(group[0][depth:], parent, offset)
            elif group:
                common = sum(takewhile(bool, map(eq, group[0], group[-1])))
                shared = min(common, min(map(len, group)) - LEAST_SEGMENT)
                if shared - depth >= _LEAST_SHARED:
                    parent = self.add(group[0][depth:shared], parent, offset)
                branches = groupby(group, key=itemgetter(slice(common, common + 1)))
                groups += [(list(branch), parent) for _, branch in branches]
        return [ends[tuple(sequence)] for sequence in sequences]

    @cached_property
    def input_ids(self) -> Tensor:
        return torch.tensor([self._ids], device=self.device)

    @cached_property
    def position_ids(self) -> Tensor:
        return torch.tensor([self._positions], device=self.device)

    @cached_property
    def tips(self) -> list[Segment]:
        """The segments that no other continues."""
        parents = {segment.parent for segment in self.segments}
        return [segment for segment in self.segments if segment not in parents]

    def padded(self, rows: Sequence[Tensor]) -> Tensor:
        """Stack numbers of tokens, padded on the right with some token of this pass."""
        return pad_sequence(list(rows), batch_first=True, padding_value=self.first).to(self.device)

    def places(self, batches: Sequence[Sequence[Tensor]]) -> Tensor:
        """Return where each token of this pass first lies, once these batches of rows are padded and flattened."""
        padded = [pad_sequence(list(rows), batch_first=True, padding_value=-1) for rows in batches]
        tokens = torch.cat([rows.flatten() for rows in padded]) - self.first
        spots = (tokens >= 0).nonzero().squeeze(1)
        places = spots.new_zeros(len(self)).scatter_reduce(0, tokens[spots], spots, "amin", include_self=False)
        return places.to(self.device)

    @cached_property
    def attention_plan(self) -> tuple[list[Block], Tensor]:
        """The blocks of attention, and where each token's result lies among their flattened queries.

        The work is at most that of one row for each tip, so it grows linearly with the size of a group.
        """
        tips = set(self.tips)
        roots = [segment for segment in self.segments if segment.parent is None]
        inner = [segment for segment in self.segments if segment.parent is not None and segment not in tips]
        leaves = [segment for segment in self.tips if segment.parent is not None]
        plan = [(group, _work(group, True) <= _work(group, False)) for group in (roots, inner, leaves) if group]
        if _work(self.tips, True) <= sum(_work(*block) for block in plan):
            plan = [(self.tips, True)]

        blocks, queries = [], []
        for group, is_causal in plan:
            queries.append([segment.path if is_causal else segment.tokens for segment in group])
            positions = None
            if not is_causal:
                # A padding query stands at position 0, so that it has a key to attend to.
                spans = [torch.arange(segment.depth, segment.end) for segment in group]
                positions = pad_sequence(spans, batch_first=True).to(self.device)
            keys = self.padded([segment.path for segment in group])
            blocks.append(Block((self.padded(queries[-1]) - self.first).clamp(min=0), keys, positions))
        return blocks, self.places(queries)


def _work(segments: Sequence[Segment], is_causal: bool) -> float:
    """Count the pairs of a query and a key. A causal kernel reads the shared tokens again, but skips half of them."""
    width = max(segment.end for segment in segments)
    return len(segments) * width * (width / 2 if is_causal else max(segment.length for segment in segments))


def pack_rollouts(batch: RolloutBatch, count_padding: bool, read_last: bool = False) -> tuple[Packing, list[Segment]]:
    """Pack the prompts as a tree, with the completions as its leaves. Also return the last segment of each row.

    Args:
        count_padding: Whether positions count the padding before a prompt, as they do when TRL scores.
        read_last: Whether to pack each completion's last token, which predicts nothing.
    """
    packing, prompts = Packing(batch.prompt_ids.device), batch.prompts()
    offsets = [batch.prompt_ids.size(1) - len(prompt) if count_padding else 0 for prompt in prompts]
    parents: dict[int, Segment] = {}
    for offset in sorted(set(offsets)):
        rows = [row for row, of_row in enumerate(offsets) if of_row == offset]
        parents |= zip(rows, packing.add_sharing([prompts[row] for row in rows], offset), strict=True)
    return packing, [
        packing.add(completion if read_last else completion[:-1], parents[row], offsets[row])
        for row, completion in enumerate(batch.completions())
    ]
