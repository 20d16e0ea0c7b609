"""Choosing each row's next token, and writing it down, with no wait for the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts.settings import SamplingSettings
from hf_rlft.tokens.masks import Follower


class Chooser:
    """Draws a column of the logits for each row, with `generate`'s rules in `generate`'s order."""

    def __init__(self, settings: SamplingSettings, token_ids: Tensor, prompts: RolloutBatch, seed: int) -> None:
        self.settings, self._token_ids = settings, token_ids
        self._is_end = torch.isin(token_ids, token_ids.new_tensor(settings.eos_token_id))
        self._suppressed = torch.isin(token_ids, token_ids.new_tensor(settings.suppress_tokens or []))
        self._generator = torch.Generator(token_ids.device).manual_seed(seed)
        self._num_rows = len(prompts.prompt_ids)
        self._rows = torch.arange(self._num_rows, device=token_ids.device)
        self._prompts = prompts.prompt_ids.masked_fill(~prompts.prompt_mask, -1)
        self._is_finite = torch.ones((), dtype=torch.bool, device=token_ids.device)

        self._warpers = LogitsProcessorList()
        if settings.do_sample:
            if settings.temperature != 1.0:
                self._warpers.append(TemperatureLogitsWarper(float(settings.temperature)))
            if settings.top_k:
                self._warpers.append(TopKLogitsWarper(settings.top_k))
            if settings.top_p < 1.0:
                self._warpers.append(TopPLogitsWarper(settings.top_p))
            if settings.min_p is not None:
                self._warpers.append(MinPLogitsWarper(settings.min_p))

    def choose(self, logits: Tensor, written: Callable[[], Tensor], step: int) -> Tensor:
        """`written` gives what each row has written so far, padded with −1."""
        if (penalty := self.settings.repetition_penalty) != 1.0:
            seen = self._among(torch.cat([self._prompts[self._rows], written().to(logits.device)], dim=1))
            logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if step < self.settings.min_new_tokens:
            logits = logits.masked_fill_(self._is_end, -torch.inf)
        if self.settings.suppress_tokens:
            logits = logits.masked_fill_(self._suppressed, -torch.inf)
        for warper in self._warpers:
            logits = warper(None, logits)
        return self._draw(logits.softmax(dim=-1)) if self.settings.do_sample else logits.argmax(dim=-1)

    def keep(self, rows: Tensor) -> None:
        self._rows = self._rows[rows]

    def require_finite(self) -> None:
        if not self._is_finite:
            raise RuntimeError("The model's next-token probabilities hold NaN. Has training diverged?")

    def _among(self, ids: Tensor) -> Tensor:
        """Return which columns' tokens are among each row's ids."""
        width = len(self._token_ids)
        places = torch.searchsorted(self._token_ids, ids).clamp(max=width - 1)
        places = places.masked_fill(self._token_ids[places] != ids, width)
        return ids.new_zeros(len(ids), width + 1, dtype=torch.bool).scatter_(1, places, True)[:, :width]

    def _draw(self, probs: Tensor) -> Tensor:
        self._is_finite = self._is_finite & probs[:, 0].isfinite().all()
        if not probs.is_cpu:
            # This is `multinomial`'s own race, without the assertion that would take the device down with it.
            waits = torch.empty_like(probs).exponential_(generator=self._generator)
            return (probs / waits.clamp_(min=torch.finfo(probs.dtype).tiny)).argmax(dim=-1)
        self.require_finite()
        # `multinomial` draws a number for every token, which is slow on a CPU. This draws one for every row, finished
        # or not, so that a row's luck does not depend on the others. It lies in (0, 1], so misses impossible tokens.
        luck = 1 - torch.rand(self._num_rows, 1, generator=self._generator)[self._rows]
        cumulative = probs.cumsum(dim=-1)
        return torch.searchsorted(cumulative, luck * cumulative[:, -1:]).squeeze(1)


class Writer:
    """The completions so far, and which rows go on. It is on the host if the grammar's state is.

    Args:
        budgets: The most tokens that each row may write, if that is less than the settings allow.

    Attributes:
        completions: Shape `(B, C)`, padded with −1.
        scores: Shape `(B, C, 2)`. Those of a forced token are 0.
        going_on: For each row that has not been dropped, whether it has more to write.
    """

    def __init__(
        self,
        settings: SamplingSettings,
        token_ids: Tensor,
        prompts: RolloutBatch,
        follower: Follower | None,
        budgets: Sequence[int] | None,
    ) -> None:
        device, count = token_ids.device if follower is None else follower.device, len(prompts.prompt_ids)
        self.settings, self.follower, self.is_on_host = settings, follower, device.type == "cpu"
        self._token_ids, self._prompts = token_ids.to(device), prompts.prompt_ids.to(device)
        self._is_end = torch.isin(self._token_ids, self._token_ids.new_tensor(settings.eos_token_id))
        self.completions = torch.full((count, settings.max_new_tokens), -1, device=device)
        self.scores = torch.zeros(*self.completions.shape, 2, device=device)
        self._rows = torch.arange(count, device=device)
        self._lengths, self.going_on = torch.zeros_like(self._rows), torch.ones_like(self._rows, dtype=torch.bool)
        most = settings.max_new_tokens
        self._budgets = self._rows.new_tensor([min(max(budget, 1), most) for budget in budgets or [most] * count])
        self._num_drawn = 0

    def written(self) -> Tensor:
        return self.completions[self._rows]

    def write(self, columns: Tensor, scores: Tensor | None) -> None:
        """Add a drawn token to each row that goes on."""
        if scores is not None:
            scores, place = scores.to(self.scores.device), self._place()
            self.scores[place] = torch.where(self.going_on[:, None], scores, self.scores[place])
        self._append(columns.to(self._rows.device), self.going_on)
        self._num_drawn += 1
        if (stop_strings := self.settings.stop_strings) is not None:
            # They are refused beside a grammar, so every row that goes on has this length.
            so_far = torch.cat([self._prompts, self.completions[:, : self._num_drawn].clamp(min=0)], dim=1)
            self.going_on = self.going_on & ~stop_strings(so_far[self._rows], None)

    def write_forced(self, only_ends: bool = False) -> list[list[int]]:
        """On the host, add the tokens that are the only ones allowed. Return those of the rows that then go on."""
        runs: list[list[int]] = [[] for _ in range(len(self._rows))]
        while self.follower is not None:
            columns = self.follower.forced()
            moves = self.going_on & (columns >= 0) & (self._is_end[columns] | (not only_ends))
            if not moves.any():
                break
            self._append(columns.clamp(min=0), moves)
            for row, token in zip(
                moves.nonzero()[:, 0].tolist(), self._token_ids[columns[moves]].tolist(), strict=True
            ):
                runs[row].append(token)
        return [run if goes_on else [] for run, goes_on in zip(runs, self.going_on.tolist(), strict=True)]

    def keep(self, rows: Tensor) -> None:
        rows = rows.to(self._rows.device)
        self._rows, self._lengths, self._budgets = self._rows[rows], self._lengths[rows], self._budgets[rows]
        self.going_on = self.going_on[rows]
        if self.follower is not None:
            self.follower.keep(rows)

    def _place(self) -> tuple[Tensor, Tensor]:
        return self._rows, self._lengths.clamp(max=self.completions.size(1) - 1)

    def _append(self, columns: Tensor, moves: Tensor) -> None:
        place = self._place()
        self.completions[place] = torch.where(moves, self._token_ids[columns], self.completions[place])
        self._lengths = self._lengths + moves
        self.going_on = self.going_on & ~(moves & self._is_end[columns]) & (self._lengths < self._budgets)
        if self.follower is not None:
            self.follower.advance(columns, moves & self.going_on)
