"""Where a completion ends."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import StopStringCriteria

from hf_rlft.rollouts.batches import Rows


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

    def cut(self, prompts: Sequence[Sequence[int]], completions: Sequence[list[int]]) -> list[list[int]]:
        """Keep the tokens that the policy chose, up to and with its first stop."""
        rows = Rows.from_lists(prompts, completions, torch.device("cpu"))
        stops = torch.isin(rows.completion_ids, torch.tensor(self.token_ids, dtype=torch.long))
        if self.strings is not None:
            ids, start = torch.cat([rows.prompt_ids, rows.completion_ids], dim=1), rows.prompt_ids.size(1)
            for step in range(stops.size(1)):
                stops[:, step] |= self.strings(ids[:, : start + step + 1], None)
        lengths = (rows.completion_mask & (stops.cumsum(dim=1) - stops.long() == 0)).sum(dim=1).tolist()
        lengths = [length - (length == self.forced_length and length > 1) for length in lengths]
        return [completion[:length] for completion, length in zip(completions, lengths, strict=True)]

    def has_ended(self, prompt: Sequence[int], completion: Sequence[int]) -> bool:
        if completion[-1] in self.token_ids:
            return True
        return self.strings is not None and bool(self.strings(torch.tensor([[*prompt, *completion]]), None))
