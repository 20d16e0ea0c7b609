"""A feature head that reads words in place of the LM's state, so that ridge regression can solve it on every dialog.

`feature_head: words` makes it the questioner's head. `LatestGames` is the callback that refits it in self-play.
"""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional
from transformers import TrainerCallback

from hf_rlft.data.tensor_files import load_buffer, save_buffer
from hf_rlft.dialog.data.english import ANSWER_KINDS, FILLERS, KIND_OF_WORD, NO, OTHER, WORDS_THAT_DECIDE
from hf_rlft.dialog.data.tokens import Corpus, Dialog, first_rounds, split_turns

_FILLER = -1
# Fillers would share the weight of the words that they stand beside, and so pay the questioner for padding.
_KIND_OF_WORD = dict.fromkeys(FILLERS, _FILLER) | KIND_OF_WORD
# A word has weights for where it is said: the caption, an answer, a denial, or a question by its answer's kind.
_CAPTION, _ANSWER, _DENIAL, _QUESTION = range(4)
# Of a caption alone, beside its whole dialog. The last guess matters most.
_CAPTION_WEIGHT = 0.1
# Of a human dialog, beside a game.
_HUMAN_WEIGHT = 0.3

_GAMES_FILE = "games.safetensors"

_MOST_ITERATIONS = 200
_TOLERANCE = 3e-3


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
        by_round = self._new_features(dialogs)
        longest = max(map(len, by_round))
        bags = [bag for rounds in by_round for bag in [*rounds, *[[]] * (longest - len(rounds))]]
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
        size, count, by_round = len(self.weight), len(targets), self._new_features(human)
        captions, talks = [bags[0] for bags in by_round], [list(chain.from_iterable(bags)) for bags in by_round]
        rows, weights = [captions, talks], [_CAPTION_WEIGHT, 1 - _CAPTION_WEIGHT]
        if games:
            # People go over the caption's topic again, which takes weight from its words, and bots need not. So the
            # human dialogs get their own correction to those weights, which is then thrown away.
            corrected = [talk + [size + word for word in words] for words, talk in zip(captions, talks, strict=True)]
            played = [list(chain.from_iterable(bags)) for bags in self._new_features(games)]
            rows, weights = [captions, corrected, played], [_CAPTION_WEIGHT, _HUMAN_WEIGHT, 1 - _CAPTION_WEIGHT]
        features = np.arange(size + self.vocab_size)
        ridge = np.where((features < self.vocab_size) | (features >= size), *penalties)
        inputs = indicators(list(chain.from_iterable(rows)), len(ridge))
        weight, bias = fit_ridge(inputs, np.tile(targets, (len(rows), 1)), ridge, np.repeat(weights, count))
        self.weight.copy_(torch.from_numpy(weight[:size]))
        self.bias.copy_(torch.from_numpy(bias))

    def _new_features(self, dialogs: Sequence[Dialog]) -> list[list[list[int]]]:
        """Return, for the caption and each round of each dialog, the features that it is the first to have."""
        kinds, size, by_round = self.kinds.tolist(), self.vocab_size, []
        for dialog in dialogs:
            caption, *turns = split_turns(dialog)
            said = {_CAPTION * size + word for word in caption}
            by_round.append([sorted(said)])
            for number, (question, answer) in enumerate(zip(turns[::2], turns[1::2], strict=False)):
                kind = next((kinds[word] for word in answer[:WORDS_THAT_DECIDE] if kinds[word] > OTHER), OTHER)
                features = {(_QUESTION + kind) * size + word for word in question if kinds[word] != _FILLER}
                features |= {
                    (_DENIAL if kind == NO else _ANSWER) * size + word for word in answer if kinds[word] != _FILLER
                }
                features.add(self._first_round + min(number, self.rounds - 1))
                by_round[-1].append(sorted(features - said))
                said |= features
        return by_round


class LatestGames(TrainerCallback):
    """Keeps each image's latest game, and every `refit_steps` solves for the head on those and the human dialogs.

    With the human ones, a question that the bots have not yet taken up still earns what it is worth.
    """

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.games = corpus, [first_rounds(dialog, 0) for dialog in corpus.dialogs]

    def add(self, places: Sequence[int], games: Sequence[Dialog]) -> None:
        for place, game in gather_object(list(zip(places, games, strict=True))):
            self.games[place] = game

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.global_step % args.refit_steps == 0 or state.global_step == state.max_steps:
            model.questioner.head.fit(self.corpus.dialogs, self.corpus.targets, model.config.word_penalties, self.games)

    def save(self, checkpoint: Path) -> None:
        tokens = torch.tensor(list(chain.from_iterable(self.games)), dtype=torch.int32)
        save_buffer(
            checkpoint / _GAMES_FILE, [{"tokens": tokens, "lengths": torch.tensor(list(map(len, self.games)))}], 0
        )

    def load(self, checkpoint: Path) -> None:
        (stored,), _ = load_buffer(checkpoint / _GAMES_FILE, torch.device("cpu"))
        self.games = [game.tolist() for game in stored["tokens"].split(stored["lengths"].tolist())]


def indicators(rows: Sequence[Sequence[int]], num_features: int) -> sparse.csr_matrix:
    """Return a matrix with a 1 for each feature of each row."""
    starts = np.cumsum([0, *map(len, rows)])
    columns = np.fromiter(chain.from_iterable(rows), np.int64)
    return sparse.csr_matrix((np.ones(len(columns), np.float32), columns, starts), (len(rows), num_features))


def fit_ridge(
    inputs: sparse.csr_matrix, targets: np.ndarray, penalties: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise Σ weight · ‖x W + b − y‖² + Σ penalty · ‖W's row‖², by conjugate gradients.

    Args:
        inputs: Shape `(N, F)`, of zeros and ones.
        targets: Shape `(N, D)`.
        penalties: Shape `(F,)`, above 0.
        weights: Shape `(N,)`. By default, ones.

    Returns:
        W, shape `(F, D)`, and b, shape `(D,)`.
    """
    weight = (np.ones(len(targets)) if weights is None else weights).astype(np.float32)[:, None]
    used = np.flatnonzero(inputs.getnnz(axis=0))
    inputs, penalty = inputs[:, used], penalties[used, None].astype(np.float32)

    def mean(rows: np.ndarray) -> np.ndarray:
        return (weight * rows).sum(axis=0) / weight.sum()

    def pulled_back(rows: np.ndarray) -> np.ndarray:
        return inputs.T @ (weight * (rows - mean(rows)))

    residual = pulled_back(targets.astype(np.float32))
    diagonal, goal = inputs.T @ weight + penalty, _TOLERANCE * np.linalg.norm(residual)
    solution, direction, size = np.zeros_like(residual), residual / diagonal, _dot(residual, residual / diagonal)
    for _ in range(_MOST_ITERATIONS):
        if np.linalg.norm(residual) <= goal:
            break
        curved = pulled_back(inputs @ direction) + penalty * direction
        step = size / _dot(direction, curved)
        solution += step * direction
        residual -= step * curved
        scaled = residual / diagonal
        size, previous = _dot(residual, scaled), size
        direction = scaled + size / previous * direction
    whole = np.zeros((len(penalties), targets.shape[1]), np.float32)
    whole[used] = solution
    return whole, mean(targets - inputs @ solution).astype(np.float32)


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each column. The floor is for one that is solved already."""
    return np.maximum(np.einsum("fd,fd->d", first, second), np.float32(1e-30))
