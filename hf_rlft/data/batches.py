"""A batch of prompts with their completions."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hf_rlft.errors import InputError


class RolloutBatch(NamedTuple):
    """Prompts `(B, P)` padded on the left, and their completions `(B, C)` padded on the right."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor

    @classmethod
    def from_lists(
        cls, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]], device: torch.device
    ) -> "RolloutBatch":
        return cls(*pad_prompts(prompts, 0, device), *_pad(completions, 0, "right", device))


def pad_prompts(prompts: Sequence[Sequence[int]], pad_token_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return ids and a mask, padded on the left."""
    if not all(prompts):
        raise InputError("A prompt has no tokens, so nothing predicts the first of its completion. Remove or fill it.")
    return _pad(prompts, pad_token_id, "left", device)


def pad_on_the_right(ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's tokens to its start, since an encoder may count positions from there. Spare columns go."""
    order = (~mask.bool()).argsort(dim=1, stable=True)[:, : int(mask.sum(dim=1).max())]
    return ids.gather(1, order), mask.bool().gather(1, order)


def _pad(rows: Sequence[Sequence[int]], value: int, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return padded.masked_fill(padded < 0, value), padded >= 0


class TokenScores(NamedTuple):
    """Tensors of one shape, with a value for each completion token, and 0 for padding."""

    log_probs: Tensor
    entropies: Tensor
    is_top1: Tensor
