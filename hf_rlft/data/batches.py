"""A batch of prompts with their completions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_rlft.errors import InputError

TokenIds = Sequence[Sequence[int]]


class RolloutBatch(NamedTuple):
    """Prompts `(B, P)` padded on the left, and their completions `(B, C)` padded on the right.

    It moves one way. Lists of token ids become a batch with no completions, sampling fills those in, and scoring reads
    them. Only a tokenizer or TRL is given lists again.
    """

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor

    @classmethod
    def from_prompts(cls, prompts: TokenIds, device: torch.device, pad_token_id: int = 0) -> "RolloutBatch":
        if not all(prompts):
            raise InputError("A prompt has no tokens, so nothing predicts its completion. Remove or fill it.")
        ids, mask = _pad(prompts, pad_token_id, "left", device)
        return cls(ids, mask, ids[:, :0], mask[:, :0])

    @classmethod
    def from_lists(cls, prompts: TokenIds, completions: TokenIds, device: torch.device) -> "RolloutBatch":
        return cls.from_prompts(prompts, device).with_completions(*_pad(completions, 0, "right", device))

    def with_completions(self, ids: Tensor, mask: Tensor | None = None) -> "RolloutBatch":
        """With no mask, every token counts."""
        return self._replace(completion_ids=ids, completion_mask=torch.ones_like(ids).bool() if mask is None else mask)

    def select(self, rows: Tensor | slice) -> "RolloutBatch":
        return RolloutBatch(*(part[rows] for part in self))

    def prompts(self) -> list[list[int]]:
        lengths = self.prompt_mask.sum(dim=1).tolist()
        return [ids[len(ids) - length :] for ids, length in zip(self.prompt_ids.tolist(), lengths, strict=True)]

    def completions(self) -> list[list[int]]:
        lengths = self.completion_mask.sum(dim=1).tolist()
        return [ids[:length] for ids, length in zip(self.completion_ids.tolist(), lengths, strict=True)]


def pad_on_the_right(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's tokens to its start, since an encoder may count positions from there. Spare columns go."""
    order = (~mask.bool()).argsort(dim=1, stable=True)[:, : int(mask.sum(dim=1).max())]
    return ids.gather(1, order), mask.bool().gather(1, order)


def _pad(rows: TokenIds, value: int, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return padded.masked_fill(padded < 0, value), padded >= 0


class TokenScores(NamedTuple):
    """Tensors of one shape, with a value for each completion token, and 0 for padding."""

    log_probs: Tensor
    entropies: Tensor
    is_top1: Tensor
