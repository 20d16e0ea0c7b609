"""Options to train the ranking head on, drawn from the training answers much as VisDial draws its own."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hf_rlft.dialog.modeling.ranker import option_scores
from hf_rlft.dialog.turns import Dialog, pad, split_turns

_COMMONEST, _NEAREST, _AT_RANDOM = 30, 50, 30
# The nearest questions are sought among this many rounds, from a random place in the first dialogs.
_SEARCHED, _MOST_DIALOGS = 10_000, 20_000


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
        """Return each round's cross-entropy, from the head's queries for all rounds and its vectors of `tokens`."""
        scores = option_scores(queries[*self.rounds], vectors, self.tokens, self.choices.clamp(min=0))
        return -functional.log_softmax(scores.masked_fill(self.choices < 0, -torch.inf), dim=1)[:, 0]


class Distractors:
    """Questions are near by the mean of their words' vectors, `words` of shape `(V, H)`."""

    def __init__(self, dialogs: Sequence[Dialog], words: Tensor) -> None:
        rounds = [own for dialog in dialogs[:_MOST_DIALOGS] for own in _answered(dialog)]
        self._words, self._answers = words.detach().cpu().clone(), [answer for _, _, answer in rounds]
        self._questions = self._vectors([question for _, question, _ in rounds])
        self._commonest = [answer for answer, _ in Counter(self._answers).most_common(_COMMONEST)]

    def draw(self, dialogs: Sequence[Dialog], seeds: Sequence[Sequence[int]], device: torch.device) -> Options:
        # The first is there so that a batch with no answers still has a shape.
        numbers: dict[tuple[int, ...], int] = {(0,): 0}
        width, choices, rounds = 1 + _COMMONEST + _NEAREST + _AT_RANDOM, [], []
        for row, (dialog, seed) in enumerate(zip(dialogs, seeds, strict=True)):
            generator, answered = np.random.default_rng(list(seed)), _answered(dialog)
            first = int(generator.integers(max(1, len(self._answers) - _SEARCHED)))
            nearness = self._vectors([own for _, own, _ in answered]) @ self._questions[first : first + _SEARCHED].T
            nearest = first + nearness.topk(min(_NEAREST, nearness.size(1))).indices
            for (number, _, answer), near in zip(answered, nearest.tolist(), strict=True):
                drawn = (generator.random(_AT_RANDOM if near else 0) * len(self._answers)).astype(int).tolist()
                options = dict.fromkeys([answer, *self._commonest, *(self._answers[at] for at in near + drawn)])
                own = [numbers.setdefault(option, len(numbers)) for option in options]
                choices.append(own + [-1] * (width - len(own)))
                rounds.append((row, number))
        chosen, places = (torch.tensor(own, dtype=torch.long, device=device) for own in (choices, rounds))
        return Options(pad(list(numbers), device), chosen.view(-1, width), places.view(-1, 2).T)

    def _vectors(self, questions: list[list[int]]) -> Tensor:
        tokens = torch.tensor(list(chain.from_iterable(questions)), dtype=torch.long)
        counts = torch.tensor(list(map(len, questions)), dtype=torch.long)
        return functional.normalize(functional.embedding_bag(tokens, self._words, counts.cumsum(dim=0) - counts))


def _answered(dialog: Dialog) -> list[tuple[int, list[int], tuple[int, ...]]]:
    """Return the number, the question and the answer of each round that has an answer."""
    turns = split_turns(dialog)
    rounds = enumerate(zip(turns[1::2], turns[2::2], strict=True))
    return [(number, question, tuple(answer)) for number, (question, answer) in rounds if answer]
