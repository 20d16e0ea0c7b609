"""Options to train the ranking head on, drawn from the training answers much as VisDial draws its own."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_rlft.dialog.turns import Dialog, pad, split_turns

_COMMONEST, _OF_LIKE_QUESTIONS, _AT_RANDOM = 30, 40, 20
_WORDS_THAT_MAKE_ALIKE = 2


class Options(NamedTuple):
    """
    Attributes:
        tokens: Shape `(U, L)`: the distinct answers of a batch.
        choices: Shape `(N, C)`: each round's, among those. The first is true, and −1 stands for a repeat.
        rounds: Shape `(2, N)`: each round's row and number.
    """

    tokens: Tensor
    choices: Tensor
    rounds: Tensor

    def losses(self, queries: Tensor, vectors: Tensor) -> Tensor:
        """Return each round's cross-entropy, from the head's queries `(B, T, H)` and vectors `(U, H)`."""
        scores = (queries[*self.rounds] @ vectors.T).float().gather(1, self.choices.clamp(min=0))
        return -functional.log_softmax(scores.masked_fill(self.choices < 0, -torch.inf), dim=1)[:, 0]


class Distractors:
    def __init__(self, dialogs: Sequence[Dialog]) -> None:
        self._all: list[tuple[int, ...]] = []
        self._by_opening: dict[tuple[int, ...], list[tuple[int, ...]]] = defaultdict(list)
        for dialog in dialogs:
            for _, opening, answer in _answered(dialog):
                self._all.append(answer)
                self._by_opening[opening].append(answer)
        self._commonest = [answer for answer, _ in Counter(self._all).most_common(_COMMONEST)]

    def draw(self, dialogs: Sequence[Dialog], seeds: Sequence[Sequence[int]], device: torch.device) -> Options:
        # The first is there so that a batch with no answers still has a shape.
        numbers: dict[tuple[int, ...], int] = {(0,): 0}
        width, choices, rounds = 1 + _COMMONEST + _OF_LIKE_QUESTIONS + _AT_RANDOM, [], []
        for row, (dialog, seed) in enumerate(zip(dialogs, seeds, strict=True)):
            generator = np.random.default_rng(list(seed))
            for number, opening, answer in _answered(dialog):
                options = [answer, *self._commonest]
                for pool, count in ((self._by_opening.get(opening), _OF_LIKE_QUESTIONS), (self._all, _AT_RANDOM)):
                    options += [pool[at] for at in generator.integers(len(pool), size=count)] if pool else []
                own = [numbers.setdefault(option, len(numbers)) for option in dict.fromkeys(options)]
                choices.append(own + [-1] * (width - len(own)))
                rounds.append((row, number))
        places = (torch.tensor(own, dtype=torch.long, device=device) for own in (choices, rounds))
        return Options(pad(list(numbers), device), next(places).view(-1, width), next(places).view(-1, 2).T)


def _answered(dialog: Dialog) -> list[tuple[int, tuple[int, ...], tuple[int, ...]]]:
    """Return the number, the question's first words and the answer of each round that has one."""
    turns = split_turns(dialog)
    rounds = enumerate(zip(turns[1::2], turns[2::2], strict=True))
    return [
        (at, tuple(question[:_WORDS_THAT_MAKE_ALIKE]), tuple(answer)) for at, (question, answer) in rounds if answer
    ]
