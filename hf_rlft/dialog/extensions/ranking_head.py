"""A head that scores an option by a dot product, so that ranking needs no pass of the LM over the options.

`ranking_head: true` adds it to the answerer. It trains against options drawn from the training answers, much as
VisDial's are.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hf_rlft.dialog.data.tokens import PADDING, Dialog, pad, split_turns

_LONGEST = 12
# What an option's word starts out earning for being in the question, and in the history. Common words learn their own.
_ECHO_START = (1.0, 0.4)
_ECHO_UNIT = 3.0

_COMMONEST, _NEAREST, _AT_RANDOM = 30, 50, 30
# The nearest questions are sought among this many rounds, from a random place in the first dialogs.
_SEARCHED, _MOST_DIALOGS = 10_000, 20_000


class Ranker(nn.Module):
    def __init__(self, vocab_size: int, state_size: int, context_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocab_size, state_size)
        self.lengths = nn.Embedding(_LONGEST + 1, state_size)
        self.echoes = nn.Parameter(torch.tensor(_ECHO_START)[:, None].repeat(1, vocab_size) / _ECHO_UNIT)
        self.option = _network(3 * state_size, state_size)
        self.query = _network(2 * state_size + context_size, state_size)

    def options(self, tokens: Tensor) -> Tensor:
        """Return a vector `(N, H)` for each option `(N, L)`, from its words, its first word and its length."""
        counts = (real := tokens != PADDING).sum(dim=1)
        bags = functional.embedding_bag(tokens[real], self.words.weight, counts.cumsum(dim=0) - counts, mode="mean")
        parts = [
            _standard(bags),
            _standard(self.words(tokens[:, 0].clamp(min=0))),
            self.lengths(counts.clamp(max=_LONGEST)),
        ]
        return self.option(torch.cat(parts, dim=-1))

    def queries(self, states: Tensor, questions: Tensor, histories: Tensor, contexts: Tensor) -> Tensor:
        """Return a vector, and then what each word of the vocabulary earns, `(N, H + V)`.

        Args:
            states: Shape `(N, H)`: the LM's after each question.
            questions: Shape `(N, L)`, padded, as are the `histories` before them.
            contexts: What was seen.
        """
        bags = (self.words(questions.clamp(min=0)) * (questions != PADDING)[..., None]).sum(dim=1)
        vectors = self.query(torch.cat([_standard(states), _standard(bags), contexts], dim=-1))
        nothing = self.echoes.new_zeros(len(states), self.echoes.size(1))
        said = torch.stack([nothing.scatter(1, tokens.clamp(min=0), 1) for tokens in (questions, histories)], dim=1)
        return torch.cat([vectors, _ECHO_UNIT * (said * self.echoes).sum(dim=1)], dim=-1)


def option_scores(queries: Tensor, vectors: Tensor, tokens: Tensor, choices: Tensor) -> Tensor:
    """Return the scores `(N, C)` of `choices` among options with `vectors` `(U, H)` and `tokens` `(U, L)`."""
    query, echoes, words = queries[:, None, : vectors.size(1)], queries[:, vectors.size(1) :], tokens[choices]
    echoed = echoes.gather(1, words.clamp(min=0).flatten(1)).view_as(words) * (words != PADDING)
    return (query * vectors[choices]).sum(dim=-1).float() + echoed.sum(dim=-1)


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 2 * outputs), nn.GELU(), nn.Linear(2 * outputs, outputs))


def _standard(vectors: Tensor) -> Tensor:
    return functional.layer_norm(vectors, vectors.shape[-1:])


@dataclass
class Options:
    """The options of a batch's rounds.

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
        rounds = [answered for dialog in dialogs[:_MOST_DIALOGS] for answered in _answered(dialog)]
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
            nearness = self._vectors([asked for _, asked, _ in answered]) @ self._questions[first : first + _SEARCHED].T
            nearest = first + nearness.topk(min(_NEAREST, nearness.size(1))).indices
            for (number, _, answer), near in zip(answered, nearest.tolist(), strict=True):
                drawn = (generator.random(_AT_RANDOM if near else 0) * len(self._answers)).astype(int).tolist()
                options = dict.fromkeys([answer, *self._commonest, *(self._answers[at] for at in near + drawn)])
                listed = [numbers.setdefault(option, len(numbers)) for option in options]
                choices.append(listed + [-1] * (width - len(listed)))
                rounds.append((row, number))
        chosen, places = (torch.tensor(part, dtype=torch.long, device=device) for part in (choices, rounds))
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
