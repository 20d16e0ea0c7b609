"""A dialog as one list of tokens: the caption, then questions and answers, each closed by a marker.

Turn 0 is the caption. Round `t`, from 1, has the turns `2t − 1` and `2t`. A missing answer is a turn with no words.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Dialog = list[int]

# A bot's number is also the marker that closes its turns. The caption closes as an answer does.
QUESTIONER, ANSWERER = 0, 1
BOTS = ("questioner", "answerer")
UNKNOWN = 2
FIRST_WORD = 3
PADDING = -1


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
    for own, row in zip(filled, rows, strict=True):
        own[slice(len(row)) if side == "right" else slice(width - len(row), width)] = row
    return torch.from_numpy(filled).to(device)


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
