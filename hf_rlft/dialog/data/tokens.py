"""A dialog as one list of tokens: the caption, then questions and answers, each closed by a marker.

Turn 0 is the caption. Round `t`, from 1, has the turns `2t − 1` and `2t`. A missing answer is a turn with no words.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_rlft.dialog.data.dataset import TEXT_COLUMNS, regions_of, settings_of, targets_of, texts_of
from hf_rlft.runs.processes import track
from hf_rlft.tokens.text import TextTokenizer

Dialog = list[int]
# A bot's number is also the marker that closes its turns. The caption closes as an answer does.
QUESTIONER, ANSWERER = 0, 1
BOTS = ("questioner", "answerer")
UNKNOWN = 2
FIRST_WORD = 3
PADDING = -1

_TEXTS_AT_ONCE = 10_000


def split_turns(dialog: Dialog) -> list[list[int]]:
    """Return the words of each finished turn."""
    turns: list[list[int]] = [[]]
    for token in dialog:
        if token in (QUESTIONER, ANSWERER):
            turns.append([])
        else:
            turns[-1].append(token)
    return turns[:-1]


def join_turns(turns: Sequence[Sequence[int]]) -> Dialog:
    return [token for number, words in enumerate(turns) for token in (*words, speaker_of(number))]


def speaker_of(turn: int) -> int:
    return QUESTIONER if turn % 2 else ANSWERER


def first_rounds(dialog: Dialog, rounds: int) -> Dialog:
    return join_turns(split_turns(dialog)[: 2 * rounds + 1])


def count_rounds(dialog: Dialog) -> int:
    return dialog.count(ANSWERER) - 1


def pad(rows: Sequence[Sequence[int]], device: torch.device, side: str = "right") -> Tensor:
    width = max(1, *map(len, rows))
    filled = np.full((len(rows), width), PADDING, np.int64)
    for padded, row in zip(filled, rows, strict=True):
        padded[slice(len(row)) if side == "right" else slice(width - len(row), width)] = row
    return torch.from_numpy(filled).to(device)


def unpad(tokens: Tensor) -> list[Dialog]:
    return [[token for token in row if token != PADDING] for row in tokens.tolist()]


class Layout:
    """Where the turns lie in whole rounds of `tokens`, shape `(B, L)` and padded on the right.

    Attributes:
        turns: Shape `(B, L)`: each token's turn.
        spoken: Shape `(B, L)`: how many tokens of that turn came before it.
        ends: Shape `(B, 2T + 1)`: each turn's marker. A short dialog repeats its last.
        rounds: Shape `(B, T)`: the rounds that each dialog has.
    """

    def __init__(self, tokens: Tensor) -> None:
        is_marker = (tokens == QUESTIONER) | (tokens == ANSWERER)
        counts = is_marker.sum(dim=1, keepdim=True)
        places = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
        numbers = torch.arange(int(counts.max()), device=tokens.device)
        self.turns = (is_marker.cumsum(dim=1) - is_marker.long()).minimum(counts - 1)
        markers_first = (~is_marker).long().argsort(dim=1, stable=True)
        self.ends = markers_first.gather(1, numbers.minimum(counts - 1))
        starts = torch.cat([torch.zeros_like(counts), self.ends[:, :-1] + 1], dim=1)
        self.spoken = places - starts.gather(1, self.turns)
        self.rounds = numbers[2::2] < counts

    def by_turn(self, values: Tensor) -> Tensor:
        """Sum values `(B, L)` over each turn, to `(B, 2T + 1)`."""
        return values.new_zeros(self.ends.shape).scatter_add(1, self.turns, values)


class Vocabulary:
    """The tokens that the bots know: the markers, then the `token_ids` of an LM's tokenizer. Text is in lower case."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int]) -> None:
        self.tokenizer, self.text_tokenizer, self.token_ids = tokenizer, TextTokenizer(tokenizer), list(token_ids)
        self._numbers = {token: number for number, token in enumerate(self.token_ids, start=FIRST_WORD)}

    @classmethod
    def of_texts(cls, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], min_count: int) -> "Vocabulary":
        counts, remaining, text_tokenizer = Counter[int](), iter(texts), TextTokenizer(tokenizer)
        while min_count and (some := list(islice(remaining, _TEXTS_AT_ONCE))):
            counts.update(chain.from_iterable(_tokenize(text_tokenizer, some)))
        words = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
        return cls(tokenizer, sorted(token for token in words if counts[token] >= min_count))

    def __len__(self) -> int:
        return FIRST_WORD + len(self.token_ids)

    @property
    def num_unknown(self) -> int:
        """How many of the tokenizer's tokens `UNKNOWN` stands for."""
        return max(1, len(self.tokenizer) - len(self.token_ids))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._numbers.get(token, UNKNOWN) for token in ids] for ids in _tokenize(self.text_tokenizer, texts)]

    def rows_of(self, table: Tensor) -> Tensor:
        """Return our tokens' rows of the LM's embedding table. The markers start as a question mark and a new line."""
        rows = torch.cat([table.new_zeros(FIRST_WORD, table.size(1)), table[self.token_ids]])
        for marker, text in ((QUESTIONER, "?"), (ANSWERER, "\n")):
            rows[marker] = table[self.tokenizer(f"a{text}", add_special_tokens=False)["input_ids"][-1]]
        rows[UNKNOWN] = rows[FIRST_WORD:].mean(dim=0)
        return rows

    def decode(self, words: Sequence[int]) -> str:
        known = [self.token_ids[word - FIRST_WORD] for word in words if word >= FIRST_WORD]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False).strip()

    def decode_turns(self, dialog: Dialog) -> list[str]:
        return [self.decode(words) for words in split_turns(dialog)]


def _tokenize(tokenizer: TextTokenizer, texts: Sequence[str]) -> list[list[int]]:
    # A word is then the same token at the start of a turn as within one.
    spaced = [f" {' '.join(text.lower().rstrip('? ').split())}".rstrip() for text in texts]
    return tokenizer.ids(spaced, add_special_tokens=False)


class Corpus:
    """A split as the bots read it: dialogs as tokens in memory, and regions left on the disk."""

    def __init__(self, rows: Dataset, vocabulary: Vocabulary) -> None:
        self.rows, self.settings, self.targets = rows, settings_of(rows), targets_of(rows)
        texts = track(rows.select_columns(TEXT_COLUMNS), "Tokenizing", len(rows))
        self.dialogs = [join_turns(vocabulary.encode(texts_of(row))) for row in texts]
        self._images = rows.select_columns("regions").with_format("numpy")

    def __len__(self) -> int:
        return len(self.dialogs)

    def __getitem__(self, place: int) -> dict[str, Any]:
        regions = regions_of(self._images[place], self.settings)
        return {"place": place, "input_ids": self.dialogs[place], "regions": torch.tensor(regions)}

    def regions(self, places: Sequence[int]) -> Tensor:
        return collate_dialogs([self[int(place)] for place in places])["regions"]


def collate_dialogs(examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Return a batch: its `places` in the split, `tokens` `(B, L)`, and `regions` `(B, K, D)` padded with zeros."""
    return {
        "places": torch.tensor([example["place"] for example in examples]),
        "tokens": pad([example["input_ids"] for example in examples], torch.device("cpu")),
        "regions": pad_sequence([example["regions"] for example in examples], batch_first=True),
    }
