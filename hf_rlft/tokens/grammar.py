"""The shape of a valid output."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_rlft.errors import InputError

Token = str | int
Part = Token | tuple[Iterable[Token], int, int]


class _Run(NamedTuple):
    ids: frozenset[int]
    least: int
    most: int


class Grammar:
    """A sequence of parts that every completion follows, and then ends.

    It restricts sampling and the log-probabilities alike, so the policy that is trained is the one that was sampled.

    Args:
        tokenizer: Gives the tokens their ids. Its end-of-sequence token follows the last part.
        parts: Each is one token, or `(tokens, least, most)` for a run of that many tokens from a set. A token is its
            text in the vocabulary, or its id.

    Example:
        ```python
        Grammar(tokenizer, ["<Motion>", (codes, 4, 52), "</Motion>"])
        ```

    Attributes:
        token_ids: Shape `(V,)`, sorted: every token that can appear. "Columns" below are indices into it.
        max_length: Of the longest completion, with its end-of-sequence token.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, parts: Sequence[Part]) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("A grammar needs a tokenizer with an `eos_token`, to end completions with.")
        if not _is_list(parts) or not parts:
            raise InputError(
                f"A grammar needs a list of parts, such as ['<a>', (codes, 1, 8), '</a>'], but got {parts!r:.100}. "
                "It does not read a JSON schema or a regular expression."
            )
        self.eos_token_id: int = tokenizer.eos_token_id
        vocabulary = tokenizer.get_vocab()
        runs = [_read_part(part, number, vocabulary) for number, part in enumerate(parts, start=1)]
        if any(self.eos_token_id in run.ids for run in runs):
            raise InputError("Leave the end-of-sequence token out of a grammar's parts: it is added after the last.")
        runs.append(_Run(frozenset([self.eos_token_id]), 1, 1))

        ids = sorted(frozenset().union(*(run.ids for run in runs)))
        self.token_ids = torch.tensor(ids)
        self.max_length = sum(run.most for run in runs)
        # Tokens that belong to the same runs behave alike, so the table needs only a column for each such kind.
        kinds: dict[tuple[bool, ...], int] = {}
        self._kinds = torch.tensor([kinds.setdefault(tuple(i in run.ids for run in runs), len(kinds)) for i in ids])
        self._next_states = torch.tensor(_transitions(runs, list(kinds)))

    def allowed(self, states: Tensor) -> Tensor:
        """Return which columns may come next, shape `(..., V)`. A completion starts in state 0."""
        return (self._next_states.to(states.device)[states] >= 0)[..., self._kinds.to(states.device)]

    def advance(self, states: Tensor, columns: Tensor) -> Tensor:
        """Return the states after one more token each; −1 where it was not allowed."""
        return self._next_states.to(states.device)[states, self._kinds.to(states.device)[columns]]

    def trace(self, completion_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's column, and the state before it. All shapes are `(B, T)`, padded on the right."""
        ids, counts = completion_ids.cpu().contiguous(), mask.cpu().bool()
        columns = torch.searchsorted(self.token_ids, ids).clamp(max=len(self.token_ids) - 1)
        known = self.token_ids[columns] == ids
        states = torch.zeros(len(ids), ids.size(1) + 1, dtype=torch.long)
        for step in range(ids.size(1)):
            following = self.advance(states[:, step], columns[:, step])
            broken = counts[:, step] & ~(known[:, step] & (following >= 0))
            if broken.any():
                row = int(broken.nonzero()[0])
                raise InputError(
                    f"The completion {ids[row][counts[row]].tolist()} breaks the grammar at token {step + 1}. "
                    "Fix the completion, or widen the grammar."
                )
            states[:, step + 1] = torch.where(counts[:, step], following, states[:, step])
        return columns.to(completion_ids.device), states[:, :-1].to(completion_ids.device)


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_token(value: object) -> bool:
    if isinstance(value, Tensor):
        value = value.tolist()
    return isinstance(value, str | Integral) and not isinstance(value, bool)


def _is_collection(tokens: object) -> bool:
    """A dict counts only if it is a vocabulary, from tokens to their ids."""
    if isinstance(tokens, Mapping):
        return all(isinstance(value, int) for value in tokens.values())
    return isinstance(tokens, Iterable) and not isinstance(tokens, str | bytes)


def _read_part(part: Any, number: int, vocabulary: dict[str, int]) -> _Run:
    if _is_token(part):
        part = ([part], 1, 1)
    if not (_is_list(part) and len(part) == 3 and _is_collection(part[0]) and all(type(n) is int for n in part[1:])):
        raise InputError(f"Grammar part {number} must be one token, or (tokens, least, most) with two whole numbers.")
    tokens, least, most = list(part[0]), part[1], part[2]
    if not all(map(_is_token, tokens)):
        raise InputError(f"Grammar part {number} has {tokens!r:.100}. Give each token as its text, or as its id.")
    if not tokens or not 0 <= least <= most or most < 1:
        raise InputError(f"Grammar part {number} needs some tokens, 0 ≤ least ≤ most, and most ≥ 1.")
    ids = [vocabulary.get(token, -1) if isinstance(token, str) else int(token) for token in tokens]
    known_ids = set(vocabulary.values())
    for token, token_id in zip(tokens, ids, strict=True):
        if token_id not in known_ids:
            raise InputError(f"Grammar part {number}: {token!r} is not one token of the tokenizer. Add it first.")
    return _Run(frozenset(ids), least, most)


def _transitions(runs: list[_Run], kinds: list[tuple[bool, ...]]) -> list[list[int]]:
    """Return the next state for each state and kind of token. A state is a run and how much of it is written."""
    states = [(0, 0)] + [(index, count) for index, run in enumerate(runs) for count in range(1, run.most + 1)]
    numbers = {state: number for number, state in enumerate(states)}
    table = []
    for index, count in states:
        moves = [(index, count + 1)] if count < runs[index].most else []
        while count >= runs[index].least and index + 1 < len(runs):
            index, count = index + 1, 0
            moves.append((index, 1))
        # After the end only the end is allowed, so that padding never meets an empty distribution.
        moves = moves or [states[-1]]
        row = []
        for kind in kinds:
            matches = [move for move in moves if kind[move[0]]]
            if len(matches) > 1:
                raise InputError(
                    f"Grammar parts {matches[0][0] + 1} and {matches[1][0] + 1} share tokens, so it is unclear where "
                    "the first ends. Put a tag between them, or give the first a fixed length."
                )
            row.append(numbers[matches[0]] if matches else -1)
        table.append(row)
    return table
