"""A countdown of the length left, added to the decoder's input embeddings (after Kikuchi et al., arXiv 1609.09552).

`request_input="prefix"` leaves it out.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.summarization.data.controls import LENGTH, SPACED_WORDS, TOKENS
from hf_rlft.summarization.data.prompts import Prompts
from hf_rlft.summarization.extensions.copy_gate import CopyGate

_SCALES = (0.5, 2.0, 4.0, 8.0, 16.0)
_MOST_REMEMBERED = 2048

# Takes completions `(B, T)`, and gives the length that each has reached with each token.
Counter = Callable[[Tensor], Tensor]


class Countdown(nn.Module):
    """Gives an offset `(B, T, D)` for each completion token. It forces nothing: the model learns what to make of it.

    A requested abstractiveness adds a learned vector in the same way.

    Args:
        scale: The std of the embedding table, so that one learning rate suits any model.
        count: By default, it counts the words that follow white space.
        units_per_word: What is left is divided by this, so that the same features suit any unit.
        copy_gate: Adds an offset for the head, which makes the shape `(B, T, 2 · D)`.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Prompts,
        size: tuple[int, int],
        scale: float,
        count: Counter | None = None,
        units_per_word: float = 1.0,
        copy_gate: CopyGate | None = None,
    ) -> None:
        super().__init__()
        self.tokenizer, self.prompts, self.scale = tokenizer, prompts, scale
        self.levels = len(prompts.controls.density_edges) + 1
        self.weight = nn.Parameter(torch.zeros(len(_SCALES) + 1 + self.levels, size[1]))
        self.count, self.units_per_word = count or _TableCounter(_word_beginnings(tokenizer, size[0])), units_per_word
        self.copy_gate = copy_gate
        self._requests: dict[tuple[int, ...], tuple[int, int]] = {}
        self._latest: tuple[Tensor, Tensor, Tensor] | None = None

    def forward(self, rows: RolloutBatch) -> Tensor:
        ids = rows.completion_ids
        # Decoding passes the same prompts at each token, and must not wait for the host there.
        if self._latest is None or self._latest[0] is not rows.prompt_ids:
            prompts = zip(rows.prompt_ids.cpu(), rows.prompt_mask.cpu().bool(), strict=True)
            requests = ids.new_tensor([self._request(prompt[mask]) for prompt, mask in prompts])
            self._latest = rows.prompt_ids, requests, torch.tensor(_SCALES, device=ids.device)
        _, requests, scales = self._latest
        lengths, levels = requests.T
        left = (lengths[:, None] - self.count(ids)).float()[..., None] / self.units_per_word
        nearness = (-left.clamp(min=0) / scales).exp()
        features = torch.cat([nearness, (left / 30).clamp(-0.3, 1.5)], dim=-1)
        of_length = (features - 0.3) * (lengths >= 0)[:, None, None]
        of_level = (levels[:, None, None] == torch.arange(self.levels, device=ids.device)).expand(*ids.shape, -1)
        offsets = self.scale * torch.cat([of_length, of_level], dim=-1).to(self.weight.dtype) @ self.weight
        return offsets if self.copy_gate is None else torch.cat([offsets, self.copy_gate(rows)], dim=-1)

    def _request(self, prompt: Tensor) -> tuple[int, int]:
        """Return the length and the abstractiveness that a prompt asks for, each −1 if it does not."""
        tokens = tuple(prompt.tolist())
        if tokens not in self._requests:
            if len(self._requests) > _MOST_REMEMBERED:
                self._requests.clear()
            length, level = self.prompts.read(self.tokenizer.decode(tokens))
            self._requests[tokens] = (-1 if length is None else length, -1 if level is None else level)
        return self._requests[tokens]


def length_counter(tokenizer: PreTrainedTokenizerBase, prompts: Prompts, vocabulary_size: int) -> Counter:
    """Return what counts a model's completions in its unit."""
    controls = prompts.controls
    if controls.length_unit == TOKENS or not controls.takes(LENGTH):
        return _TableCounter(torch.ones(vocabulary_size, dtype=torch.bool))
    if controls.length_unit == SPACED_WORDS:
        # A reply in a chat has no space before its first word.
        return _TableCounter(_word_beginnings(tokenizer, vocabulary_size), first_counts=bool(prompts.chat_markup))
    return _TextCounter(tokenizer, controls.length_of)


class _TableCounter:
    """Counts the tokens that a table marks, on the device."""

    def __init__(self, counts: Tensor, first_counts: bool = False) -> None:
        self.counts, self.first_counts = counts, first_counts

    def __call__(self, ids: Tensor) -> Tensor:
        self.counts = self.counts.to(ids.device)
        counted = self.counts[ids]
        if self.first_counts:
            counted[:, :1].fill_(True)
        return counted.cumsum(dim=1)


class _TextCounter:
    """Counts the text so far, on the host. No table can: a dictionary's word, or a character, may span tokens."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, length_of: Callable[[str], int]) -> None:
        self.tokenizer, self.length_of = tokenizer, length_of
        self._latest: dict[tuple[int, ...], list[int]] = {}

    def __call__(self, ids: Tensor) -> Tensor:
        rows = [tuple(row) for row in ids.tolist()]
        self._latest = {row: self._lengths(row) for row in set(rows)}
        return ids.new_tensor([self._latest[row] for row in rows])

    def _lengths(self, row: tuple[int, ...]) -> list[int]:
        # In decoding, all but the last token were counted a step ago.
        lengths, padding = list(self._latest.get(row[:-1], ())), self.tokenizer.pad_token_id
        for place in range(len(lengths), len(row)):
            if lengths and row[place] == padding:
                lengths.append(lengths[-1])
            else:
                text = self.tokenizer.decode(row[: place + 1], skip_special_tokens=True)
                # The first bytes of a character are no text yet.
                lengths.append(self.length_of(text.rstrip("\N{REPLACEMENT CHARACTER}")))
        return lengths


def _word_beginnings(tokenizer: PreTrainedTokenizerBase, vocabulary_size: int) -> Tensor:
    """Return whether each token puts white space after a letter, whatever way the tokenizer has to mark that."""
    letter = tokenizer("a", add_special_tokens=False)["input_ids"][-1]
    pairs = [[letter, token] for token in range(min(len(tokenizer), vocabulary_size))]
    texts = tokenizer.batch_decode(pairs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    begins = torch.tensor([text.lstrip()[1:2].isspace() for text in texts])
    return nn.functional.pad(begins, (0, vocabulary_size - len(begins)))
