"""What both paths are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import StopStringCriteria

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
    """The settings of transformers' `GenerationConfig` that both paths follow, under the same names.

    `stop_strings` are ready for matching, which takes a tokenizer.
    """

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
    stop_strings: StopStringCriteria | None = None
    max_time: float | None = None


class Guidance(NamedTuple):
    """Classifier-free guidance: the logits become base + `scale` · (logits − base), where `prompts` give the base.

    It has a prompt for each row. Several are applied in turn.
    """

    scale: float
    prompts: Sequence[Sequence[int]]


@dataclass(frozen=True)
class ScoringSettings:
    """How log-probabilities are taken.

    Attributes:
        temperature: Divides the logits.
        count_padding: Whether positions count the padding before a prompt, as they do when TRL scores.
        entropy_gradient: Whether the loss depends on the entropies. If not, they may carry no gradient.
        other_head: Is given what the LM head reads for the tokens that count, shape `(N, D)`, inside the model's pass.
    """

    temperature: float = 1.0
    count_padding: bool = False
    entropy_gradient: bool = False
    other_head: Callable[[Tensor], Tensor] | None = None

    def with_other_head(self, states: Tensor, mask: Tensor | None = None) -> Tensor:
        """Run the other head, and return the states unchanged but tied to it, so that DDP knows that it was used."""
        if self.other_head is None:
            return states
        counted = states if mask is None else states[:, -mask.size(1) :][mask]
        return states + (0 * self.other_head(counted).sum()).to(states.dtype)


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
