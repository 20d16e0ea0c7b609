"""How completions are sampled, ended and scored, on either path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import StopStringCriteria

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts.reuse import KeptOutputs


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
        needed: Shape `(B, C)`: the tokens whose scores anything reads. The others' may be left at 0.
        on_router_loss: Is given the load-balancing loss of a mixture of experts, over every row's every token.
        kept: What sampling these rows has computed already.
        candidates: Shape `(B, C, K)`, padded with −1: the tokens that vLLM's top-k or top-p left to choose from.
        larks: Each row's grammar, if that varies by row.
    """

    temperature: float = 1.0
    count_padding: bool = False
    entropy_gradient: bool = False
    other_head: Callable[[Tensor], Tensor] | None = None
    needed: Tensor | None = None
    on_router_loss: Callable[[Tensor], None] | None = None
    kept: KeptOutputs | None = None
    candidates: Tensor | None = None
    larks: Sequence[str | None] | None = None

    @property
    def model_options(self) -> dict[str, Any]:
        return {"output_router_logits": True} if self.on_router_loss else {}

    def with_other_head(self, states: Tensor, mask: Tensor | None = None) -> Tensor:
        """Run the other head, and return the states unchanged but tied to it, so that DDP knows that it was used."""
        if self.other_head is None:
            return states
        counted = states if mask is None else states[:, -mask.size(1) :][mask.to(states.device)]
        return states + (0 * self.other_head(counted).sum()).to(states)


@dataclass(frozen=True)
class Stops:
    """The ways in which a policy can end a completion. One that ends in any other way was truncated.

    Attributes:
        strings: As in `generate`, a string may begin in the prompt, and the token that completes it is kept.
        forced_length: The length at which `generate` writes an end token itself, if it does.
    """

    token_ids: Sequence[int]
    strings: StopStringCriteria | None = None
    forced_length: int | None = None

    def cut(self, batch: RolloutBatch) -> RolloutBatch:
        """Keep the tokens that the policy chose, up to and with its first stop."""
        written = batch.completion_ids
        stops = torch.isin(written, written.new_tensor(self.token_ids))
        if self.strings is not None:
            ids, start = torch.cat([batch.prompt_ids, written], dim=1), batch.prompt_ids.size(1)
            for step in range(stops.size(1)):
                stops[:, step] |= self.strings(ids[:, : start + step + 1], None)
        mask = batch.completion_mask & (stops.cumsum(dim=1) - stops.long() == 0)
        if self.forced_length is not None and 1 < self.forced_length <= mask.size(1):
            mask[mask.sum(dim=1) == self.forced_length, self.forced_length - 1] = False
        return batch.with_completions(written, mask)

    def has_ended(self, prompt: Sequence[int], completion: Sequence[int]) -> bool:
        if completion[-1] in self.token_ids:
            return True
        return self.strings is not None and bool(self.strings(torch.tensor([[*prompt, *completion]]), None))
