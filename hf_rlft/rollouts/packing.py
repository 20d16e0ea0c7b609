"""Laying out a batch so that each distinct prompt appears once."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from hf_rlft.data.batches import RolloutBatch


@dataclass
class Block:
    """A padded batch of attention problems, as indices into the packed tokens.

    Attributes:
        queries: Shape `(n, Tq)`.
        keys: Shape `(n, Tk)`: whole sequences, padded on the right.
        query_positions: Shape `(n, Tq)`, where each query stands in its sequence. `None` where the queries are the
            keys, so that attention is plainly causal.
    """

    queries: Tensor
    keys: Tensor
    query_positions: Tensor | None = None


class Packing:
    """One row of tokens with no padding: the distinct prompts, then each completion but for its last token.

    A completion's last token is predicted and never read, so it needs no place.

    Args:
        count_padding: Whether positions count the padding before a prompt, as they do when TRL scores.

    Attributes:
        input_ids: Shape `(1, N)`.
        position_ids: Shape `(1, N)`.
        owners: Shape `(B,)`: which distinct prompt each row has.
        prompt_tokens: Shape `(U, P')`: where each distinct prompt's tokens are, padded on the right.
        prompt_lengths: Shape `(U,)`.
        predictors: Shape `(B, C)`: the token whose output predicts each completion token.
    """

    def __init__(self, batch: RolloutBatch, count_padding: bool = False) -> None:
        prompt_ids, prompt_mask, completion_ids, completion_mask = batch
        prompts, self.owners = prompt_ids.masked_fill(~prompt_mask.bool(), -1).unique(dim=0, return_inverse=True)
        in_prompt = prompts >= 0
        self.prompt_lengths = in_prompt.sum(dim=1)
        self._prompt_starts = self.prompt_lengths.cumsum(0) - self.prompt_lengths
        self._row_prompt_lengths = self.prompt_lengths[self.owners]

        self._is_read = completion_mask[:, 1:].bool()
        self._read_lengths = self._is_read.sum(dim=1)
        self._completion_starts = self.prompt_lengths.sum() + self._read_lengths.cumsum(0) - self._read_lengths
        self.input_ids = torch.cat([prompts[in_prompt], completion_ids[:, :-1][self._is_read]])[None]

        padding = prompts.size(1) - self.prompt_lengths if count_padding else torch.zeros_like(self.prompt_lengths)
        prompt_positions = in_prompt.cumsum(dim=1) - 1 + padding[:, None]
        completion_positions = (self.prompt_lengths + padding)[self.owners, None] + self._range(self._is_read.size(1))
        self.position_ids = torch.cat([prompt_positions[in_prompt], completion_positions[self._is_read]])[None]

        self.prompt_tokens = self._spans(self._prompt_starts, self.prompt_lengths)
        self.predictors = self._tokens_at(self._row_prompt_lengths[:, None] - 1 + self._range(completion_ids.size(1)))

    @cached_property
    def attention_plan(self) -> tuple[list[Block], Tensor]:
        """The blocks of attention, and where each packed token's result lies among their flattened queries.

        The work is at most that of one row per completion, so it grows linearly with the size of a group.
        """
        prompt_width, read_width = self.prompt_tokens.size(1), int(self._read_lengths.max())
        in_prompt = self._range(prompt_width) < self.prompt_lengths[:, None]
        is_read = self._is_read[:, :read_width]
        prompt_block = Block(self.prompt_tokens, self.prompt_tokens)
        prompt_results = in_prompt.flatten().nonzero().squeeze(1)
        if read_width == 0:
            return [prompt_block], prompt_results

        rows, lengths = self._range(len(self.owners)), self._row_prompt_lengths + self._read_lengths
        width = int(lengths.max())
        sequences = self._tokens_at(self._range(width).expand(len(rows), -1))
        read_positions = self._row_prompt_lengths[:, None] + self._range(read_width)
        if prompt_width <= read_width or len(self.prompt_lengths) == len(rows):
            # A causal kernel skips half of the square, which saves more than attending to the prompt again costs.
            first_rows = torch.zeros_like(self.prompt_lengths).scatter_reduce(
                0, self.owners, rows, "amin", include_self=False
            )
            prompt_results = (first_rows[:, None] * width + self._range(prompt_width))[in_prompt]
            completion_results = (rows[:, None] * width + read_positions)[is_read]
            return [Block(sequences, sequences)], torch.cat([prompt_results, completion_results])

        queries = self._spans(self._completion_starts, self._read_lengths)
        # A padding query repeats its row's last position, so that it always has a key to attend to.
        query_positions = read_positions.minimum(lengths[:, None] - 1)
        completion_block = Block(queries, sequences, query_positions)
        completion_results = in_prompt.numel() + is_read.flatten().nonzero().squeeze(1)
        return [prompt_block, completion_block], torch.cat([prompt_results, completion_results])

    def _tokens_at(self, positions: Tensor) -> Tensor:
        """Return where each row's tokens at these positions are. Past a row's end, some token stands in."""
        prompt_lengths = self._row_prompt_lengths[:, None]
        tokens = torch.where(
            positions < prompt_lengths,
            self._prompt_starts[self.owners, None] + positions,
            self._completion_starts[:, None] + positions - prompt_lengths,
        )
        return tokens.clamp(max=self.input_ids.size(1) - 1)

    def _spans(self, starts: Tensor, lengths: Tensor) -> Tensor:
        return (starts[:, None] + self._range(int(lengths.max()))).clamp(max=self.input_ids.size(1) - 1)

    def _range(self, count: int) -> Tensor:
        return torch.arange(count, device=self.owners.device)
