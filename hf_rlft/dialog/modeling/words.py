"""A feature head that reads words in place of the LM's state, so that it can be solved for on every dialog."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.english import ANSWER_KINDS, FILLERS, KIND_OF_WORD, NO, OTHER, WORDS_THAT_DECIDE
from hf_rlft.dialog.ridge import fit_ridge, indicators
from hf_rlft.dialog.turns import Dialog, split_turns

_FILLER = -1
# Fillers would share the weight of the words that they stand beside, and so pay the questioner for padding.
_KIND_OF_WORD = dict.fromkeys(FILLERS, _FILLER) | KIND_OF_WORD
# A word has weights for where it is said: the caption, an answer, a denial, or a question by its answer's kind.
_CAPTION, _ANSWER, _DENIAL, _QUESTION = range(4)
# Of a caption alone, beside its whole dialog. The last guess matters most.
_CAPTION_WEIGHT = 0.1
# Of a human dialog, beside a game.
_HUMAN_WEIGHT = 0.3


class WordHead(nn.Module):
    """Adds up a vector for each marked word that has been said, once however often, and one for each round."""

    weight: Tensor
    bias: Tensor
    kinds: Tensor

    def __init__(self, vocab_size: int, feature_size: int, rounds: int) -> None:
        super().__init__()
        self.vocab_size, self.rounds = vocab_size, rounds
        self._first_round = (_QUESTION + len(ANSWER_KINDS)) * vocab_size
        self.register_buffer("weight", torch.zeros(self._first_round + rounds, feature_size))
        self.register_buffer("bias", torch.zeros(feature_size))
        self.register_buffer("kinds", torch.zeros(vocab_size, dtype=torch.long))

    def learn_kinds(self, words: Sequence[str]) -> None:
        """Take the text of every token."""
        self.kinds.copy_(torch.tensor([_KIND_OF_WORD.get(word, OTHER) for word in words]))

    def forward(self, dialogs: Sequence[Dialog]) -> Tensor:
        """Return the guesses `(B, T + 1, D)`. A short dialog repeats its last."""
        news = self._news(dialogs)
        longest = max(map(len, news))
        bags = [bag for own in news for bag in [*own, *[[]] * (longest - len(own))]]
        features = self.kinds.new_tensor(list(chain.from_iterable(bags)))
        offsets = self.kinds.new_tensor([0, *map(len, bags[:-1])]).cumsum(dim=0)
        steps = functional.embedding_bag(features, self.weight, offsets, mode="sum")
        return self.bias + steps.view(len(dialogs), longest, -1).cumsum(dim=1)

    def fit(
        self, human: Sequence[Dialog], targets: np.ndarray, penalties: Sequence[float], games: Sequence[Dialog] = ()
    ) -> None:
        """Solve for the least feature error, on each target's caption, its human dialog and any game about it.

        Args:
            penalties: The ridge on the caption's words, and on the others.
        """
        size, count, news = len(self.weight), len(targets), self._news(human)
        captions, talks = [own[0] for own in news], [list(chain.from_iterable(own)) for own in news]
        rows, weights = [captions, talks], [_CAPTION_WEIGHT, 1 - _CAPTION_WEIGHT]
        if games:
            # People go over the caption's topic again, which takes weight from its words, and bots need not. So the
            # human dialogs get their own correction to those weights, which is then thrown away.
            corrected = [talk + [size + word for word in own] for own, talk in zip(captions, talks, strict=True)]
            played = [list(chain.from_iterable(own)) for own in self._news(games)]
            rows, weights = [captions, corrected, played], [_CAPTION_WEIGHT, _HUMAN_WEIGHT, 1 - _CAPTION_WEIGHT]
        features = np.arange(size + self.vocab_size)
        ridge = np.where((features < self.vocab_size) | (features >= size), *penalties)
        inputs = indicators(list(chain.from_iterable(rows)), len(ridge))
        weight, bias = fit_ridge(inputs, np.tile(targets, (len(rows), 1)), ridge, np.repeat(weights, count))
        self.weight.copy_(torch.from_numpy(weight[:size]))
        self.bias.copy_(torch.from_numpy(bias))

    def _news(self, dialogs: Sequence[Dialog]) -> list[list[list[int]]]:
        """Return, for the caption and each round of each dialog, the features that it is the first to have."""
        kinds, size, news = self.kinds.tolist(), self.vocab_size, []
        for dialog in dialogs:
            caption, *turns = split_turns(dialog)
            said = {_CAPTION * size + word for word in caption}
            news.append([sorted(said)])
            for number, (question, answer) in enumerate(zip(turns[::2], turns[1::2], strict=False)):
                kind = next((kinds[word] for word in answer[:WORDS_THAT_DECIDE] if kinds[word] > OTHER), OTHER)
                features = {(_QUESTION + kind) * size + word for word in question if kinds[word] != _FILLER}
                features |= {
                    (_DENIAL if kind == NO else _ANSWER) * size + word for word in answer if kinds[word] != _FILLER
                }
                features.add(self._first_round + min(number, self.rounds - 1))
                news[-1].append(sorted(features - said))
                said |= features
        return news
