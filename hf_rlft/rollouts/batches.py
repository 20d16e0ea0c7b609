"""What both paths are given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from hf_rlft.errors import InputError


class Rows(NamedTuple):
    """Prompts `(B, P)` padded on the left, and their completions `(B, C)` padded on the right."""

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor

    @classmethod
    def from_lists(
        cls, prompts: Sequence[Sequence[int]], completions: Sequence[Sequence[int]], device: torch.device
    ) -> "Rows":
        return cls(*pad_prompts(prompts, 0, device), *_pad(completions, 0, "right", device))


@dataclass(frozen=True)
class SamplingSettings:
    """The settings of transformers' `GenerationConfig` that both paths follow, under the same names."""

    max_new_tokens: int
    eos_token_id: Sequence[int]
    pad_token_id: int
    do_sample: bool = True
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    suppress_tokens: Sequence[int] | None = None


@dataclass(frozen=True)
class ScoringSettings:
    """How log-probabilities are taken.

    Attributes:
        temperature: Divides the logits.
        count_padding: Whether positions count the padding before a prompt, as they do when TRL scores.
        entropy_gradient: Whether the loss depends on the entropies. If not, they may carry no gradient.
    """

    temperature: float = 1.0
    count_padding: bool = False
    entropy_gradient: bool = False


def pad_prompts(prompts: Sequence[Sequence[int]], pad_token_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return ids and a mask, padded on the left."""
    if not all(prompts):
        raise InputError("A prompt has no tokens, so nothing predicts the first of its completion. Remove or fill it.")
    return _pad(prompts, pad_token_id, "left", device)


def _pad(rows: Sequence[Sequence[int]], value: int, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return padded.masked_fill(padded < 0, value), padded >= 0
