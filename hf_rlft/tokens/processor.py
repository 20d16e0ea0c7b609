"""A grammar in transformers' own `generate`."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_rlft.errors import InputError
from hf_rlft.tokens.masks import Follower


class GrammarLogitsProcessor(LogitsProcessor):
    """Takes the first `input_ids` of each call of `generate` for its prompts, and what follows for completions.

    Args:
        follow: Makes a follower, given a number of rows, the width of the logits and their device.
        token_ids: The tokens of the follower's columns, if they are not the whole vocabulary.
        num_examples: If the grammar varies by row, the number of prompts that it was made for.
    """

    supports_continuous_batching = False
    _follower: Follower

    def __init__(
        self,
        follow: Callable[[int, int, torch.device], Follower],
        token_ids: Tensor | None,
        eos_token_id: int,
        num_examples: int | None,
    ) -> None:
        self.follow, self.token_ids, self.eos_token_id, self.num_examples = (
            follow,
            token_ids,
            eos_token_id,
            num_examples,
        )
        self._prompts, self._forbidden = torch.empty(0, 0), torch.empty(0, 0)
        self._latest: list[tuple[int, ...]] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids = input_ids.cpu()
        written = [tuple(row) for row in ids[:, self._prompts.size(1) :].tolist()]
        if (parents := self._parents(ids, written)) is None:
            self._require_own_prompts(ids)
            self._prompts, written = ids, [()] * len(ids)
        if parents and len(written[0]) == len(self._latest[0]) + 1:
            self._follower.keep(torch.tensor(parents, device=self._follower.device))
            unread = ids[:, -1:]
        else:
            # A new call, or an assistant's tokens were taken back.
            self._follower, unread = (
                self.follow(len(ids), scores.size(1), scores.device),
                ids[:, self._prompts.size(1) :],
            )
        self._latest = written

        if self.token_ids is not None:
            unread = torch.searchsorted(self.token_ids, unread.contiguous()).clamp(max=len(self.token_ids) - 1)
        for columns in unread.to(self._follower.device).T:
            self._follower.advance(columns, torch.ones_like(columns, dtype=torch.bool))
        forbidden = self._follower.forbidden(scores.device)
        if self.token_ids is not None:
            everything = torch.ones_like(scores, dtype=torch.bool)
            forbidden = everything.index_copy_(1, self.token_ids.to(scores.device), forbidden)
        self._forbidden = forbidden
        scores = scores.masked_fill(forbidden, -torch.inf)
        # Where another setting has ruled out all that the grammar allows, the grammar wins.
        return scores.masked_fill(scores.isneginf().all(dim=1, keepdim=True) & ~forbidden, 0.0)

    def _parents(self, ids: Tensor, written: list[tuple[int, ...]]) -> list[int] | None:
        """Return the row of the last call that each row continues, as beams change places. `None` for new prompts."""
        width = self._prompts.size(1)
        if ids.size(1) <= width or not torch.equal(ids[:, :width], self._prompts):
            return None
        parents = []
        for row, tokens in enumerate(written):
            # Rows with the same tokens may have other grammars, so the nearest is taken.
            nearest = (other for away in range(len(ids)) for other in (row - away, row + away) if 0 <= other < len(ids))
            matches = (other for other in nearest if self._latest[other][: len(tokens) - 1] == tokens[:-1])
            if (
                parent := next((other for other in matches if torch.equal(*self._prompts[[row, other]])), None)
            ) is None:
                return None
            parents.append(parent)
        # `generate` is over once every row has ended, and writes no forbidden token. So these are longer prompts.
        if all(self.eos_token_id in tokens for tokens in written):
            return None
        is_next = len(written[0]) == len(self._latest[0]) + 1
        return None if is_next and self._forbidden[parents, ids[:, -1].tolist()].all() else parents

    def _require_own_prompts(self, ids: Tensor) -> None:
        if (count := self.num_examples) is None:
            return
        groups = ids.view(count, -1, ids.size(1)) if len(ids) % count == 0 else None
        is_another_call = len(self._prompts) and not torch.equal(ids, self._prompts)
        if groups is None or (groups != groups[:, :1]).any() or is_another_call:
            raise InputError(
                f"The logits processor was made for {count} examples, so it serves one batch of as many prompts. "
                "Make one for each call of `generate`."
            )
