"""A feature head that reads words in place of the LM's state, so that it can be solved for on every dialog."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.ridge import fit_ridge, indicators
from hf_rlft.dialog.turns import Dialog, split_turns

_KINDS = (
    "",
    "yes yeah yep yup",
    "no nope not none 0 zero nobody",
    "1 one",
    "2 two",
    "3 three",
    "4 5 6 7 8 9 10 four five six seven eight nine ten few several many lots",
)
_KIND_OF_WORD = {word: kind for kind, words in enumerate(_KINDS) for word in words.split()}
_OTHER, _NO = 0, 2
# So that "i see 2" is of the kind of "2".
_WORDS_THAT_DECIDE = 3
# A word has weights for where it is said: the caption, an answer, a denial, or a question by its answer's kind.
_CAPTION, _ANSWER, _DENIAL, _QUESTION = range(4)
# Of a caption alone, beside its whole dialog. The last guess matters most.
_CAPTION_WEIGHT = 0.1


class WordHead(nn.Module):
    """Adds up a vector for each marked word that has been said, once however often, and one for each round."""

    weight: Tensor
    bias: Tensor
    kinds: Tensor

    def __init__(self, vocab_size: int, feature_size: int, rounds: int) -> None:
        super().__init__()
        self.vocab_size, self.rounds = vocab_size, rounds
        self._first_round = (_QUESTION + len(_KINDS)) * vocab_size
        self.register_buffer("weight", torch.zeros(self._first_round + rounds, feature_size))
        self.register_buffer("bias", torch.zeros(feature_size))
        self.register_buffer("kinds", torch.zeros(vocab_size, dtype=torch.long))

    def learn_kinds(self, words: Sequence[str]) -> None:
        """Take the text of every token."""
        self.kinds.copy_(torch.tensor([_KIND_OF_WORD.get(word, _OTHER) for word in words]))

    def forward(self, dialogs: Sequence[Dialog]) -> Tensor:
        """Return the guesses `(B, T + 1, D)`. A short dialog repeats its last."""
        news = self._news(dialogs)
        longest = max(map(len, news))
        bags = [bag for own in news for bag in [*own, *[[]] * (longest - len(own))]]
        features = self.kinds.new_tensor(list(chain.from_iterable(bags)))
        offsets = self.kinds.new_tensor([0, *map(len, bags[:-1])]).cumsum(dim=0)
        steps = functional.embedding_bag(features, self.weight, offsets, mode="sum")
        return self.bias + steps.view(len(dialogs), longest, -1).cumsum(dim=1)

    def fit(self, versions: Sequence[Sequence[Dialog]], targets: np.ndarray, penalties: Sequence[float]) -> None:
        """Solve for the least feature error.

        Args:
            versions: Lists that each hold a dialog for every target, and that weigh the same.
            penalties: The ridge on the caption's words, and on the others.
        """
        news = [self._news(dialogs) for dialogs in versions]
        rows = [own[0] for own in news[0]] + [list(chain.from_iterable(own)) for own in chain.from_iterable(news)]
        weights = np.repeat([_CAPTION_WEIGHT] + [(1 - _CAPTION_WEIGHT) / len(versions)] * len(versions), len(targets))
        ridge = np.where(np.arange(len(self.weight)) < self.vocab_size, *penalties)
        weight, bias = fit_ridge(indicators(rows, len(ridge)), np.tile(targets, (len(news) + 1, 1)), ridge, weights)
        self.weight.copy_(torch.from_numpy(weight))
        self.bias.copy_(torch.from_numpy(bias))

    def _news(self, dialogs: Sequence[Dialog]) -> list[list[list[int]]]:
        """Return, for the caption and each round of each dialog, the features that it is the first to have."""
        kinds, size, news = self.kinds.tolist(), self.vocab_size, []
        for dialog in dialogs:
            caption, *turns = split_turns(dialog)
            said = {_CAPTION * size + word for word in caption}
            news.append([sorted(said)])
            for number, (question, answer) in enumerate(zip(turns[::2], turns[1::2], strict=False)):
                kind = next((kinds[word] for word in answer[:_WORDS_THAT_DECIDE] if kinds[word]), _OTHER)
                features = {(_QUESTION + kind) * size + word for word in question}
                features |= {(_DENIAL if kind == _NO else _ANSWER) * size + word for word in answer}
                features.add(self._first_round + min(number, self.rounds - 1))
                news[-1].append(sorted(features - said))
                said |= features
        return news
