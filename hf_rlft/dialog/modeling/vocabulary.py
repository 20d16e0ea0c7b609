"""The tokens that the bots know: the markers, and those of an LM's tokenizer that training uses."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_rlft.dialog.turns import FIRST_WORD, UNKNOWN, Dialog, join_turns, split_turns
from hf_rlft.tokens.text import TextTokenizer

_TEXTS_AT_ONCE = 10_000


class Vocabulary:
    """Text is read in lower case. `token_ids` are the tokenizer's, for our tokens from `FIRST_WORD` on."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, token_ids: Sequence[int]) -> None:
        self.tokenizer, self.token_ids = tokenizer, list(token_ids)
        self._own = {token: number for number, token in enumerate(self.token_ids, start=FIRST_WORD)}

    @classmethod
    def of_texts(cls, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], min_count: int) -> "Vocabulary":
        counts, remaining, text_tokenizer = Counter[int](), iter(texts), TextTokenizer(tokenizer)
        while min_count and (some := list(islice(remaining, _TEXTS_AT_ONCE))):
            counts.update(chain.from_iterable(_tokenize(text_tokenizer, some)))
        words = set(range(len(tokenizer))) - set(tokenizer.all_special_ids)
        return cls(tokenizer, sorted(token for token in words if counts[token] >= min_count))

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.tokenizer)

    def __len__(self) -> int:
        return FIRST_WORD + len(self.token_ids)

    @property
    def num_unknown(self) -> int:
        """How many of the tokenizer's tokens `UNKNOWN` stands for."""
        return max(1, len(self.tokenizer) - len(self.token_ids))

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[self._own.get(token, UNKNOWN) for token in own] for own in _tokenize(self.text_tokenizer, texts)]

    def encode_dialog(self, row: dict[str, Any]) -> Dialog:
        return join_turns(self.encode(texts_of(row)))

    def decode(self, words: Sequence[int]) -> str:
        known = [self.token_ids[word - FIRST_WORD] for word in words if word >= FIRST_WORD]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False).strip()

    def decode_turns(self, dialog: Dialog) -> list[str]:
        return [self.decode(words) for words in split_turns(dialog)]


def texts_of(row: dict[str, Any]) -> list[str]:
    """Return the turns of a row of prepared data."""
    return [row["caption"], *chain.from_iterable(zip(row["questions"], row["answers"], strict=True))]


def _tokenize(tokenizer: TextTokenizer, texts: Sequence[str]) -> list[list[int]]:
    # A word is then the same token at the start of a turn as within one.
    spaced = [f" {' '.join(text.lower().rstrip('? ').split())}".rstrip() for text in texts]
    return tokenizer.ids(spaced, add_special_tokens=False)
