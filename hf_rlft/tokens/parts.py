"""Grammars that are a list of parts. They have few states, so a table on the device serves them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_rlft.errors import InputError
from hf_rlft.tokens.lark import token_set
from hf_rlft.tokens.masks import ALL_COLUMNS, Trace
from hf_rlft.tokens.spelling import spelling_of

Token = str | int
Part = Token | tuple[Iterable[Token], int, int]


class _Run(NamedTuple):
    ids: frozenset[int]
    least: int
    most: int
    part: int


class _Tables(NamedTuple):
    """Tokens that belong to the same runs behave alike, so `next_states` needs only a column for each such kind."""

    next_states: Tensor
    kinds: Tensor
    forced: Tensor


class Parts:
    """The automaton of a list of parts. A completion starts in state 0, and state −1 allows only the end.

    Attributes:
        token_ids: Shape `(V,)`, sorted: every token that can appear.
        max_length: Of the longest completion, with its end-of-sequence token.
        runs: The parts as plain data, from which the same automaton can be made.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, parts: Sequence[Part]) -> None:
        if not _is_list(parts) or not parts:
            raise InputError(
                f"A grammar needs a list of parts, such as ['<a>', (codes, 1, 8), '</a>'], but got {parts!r:.100}. "
                "For a schema or a pattern, use `Grammar.from_json_schema` or `Grammar.from_regex`."
            )
        vocabulary, end = tokenizer.get_vocab(), tokenizer.eos_token_id
        runs = [
            _read_part(piece, number, vocabulary)
            for number, part in enumerate(parts, start=1)
            for piece in (
                _spell(tokenizer, part, number) if isinstance(part, str) and part not in vocabulary else [part]
            )
        ]
        self.end: int = end
        if any(end in run.ids for run in runs):
            raise InputError("Leave the end-of-sequence token out of a grammar's parts: it is added after the last.")
        self.runs = [(sorted(run.ids), run.least, run.most) for run in runs]
        runs.append(_Run(frozenset([end]), 1, 1, len(parts) + 1))

        ids = sorted(frozenset().union(*(run.ids for run in runs)))
        self.token_ids = torch.tensor(ids)
        self.max_length = sum(run.most for run in runs)
        numbers: dict[tuple[bool, ...], int] = {}
        kinds = torch.tensor([numbers.setdefault(tuple(i in run.ids for run in runs), len(numbers)) for i in ids])
        next_states = torch.tensor(_transitions(runs, list(numbers)))
        allowed = (next_states >= 0).long()
        a_column = kinds.new_zeros(len(numbers)).scatter_(0, kinds, torch.arange(len(ids)))
        forced = torch.where(allowed @ kinds.bincount() == 1, allowed @ a_column, -1)
        self._tables = {next_states.device: _Tables(next_states, kinds, forced)}

    @property
    def lark(self) -> str:
        return "start: " + " ".join(f"{token_set(ids)}{{{least},{most}}}" for ids, least, most in self.runs)

    def on(self, device: torch.device) -> _Tables:
        if device not in self._tables:
            with torch.inference_mode(False):
                self._tables[device] = _Tables(*(table.to(device) for table in self._tables[self.token_ids.device]))
        return self._tables[device]

    def forbidden(self, states: Tensor, columns: slice = ALL_COLUMNS) -> Tensor:
        tables = self.on(states.device)
        return (tables.next_states[states] < 0)[..., tables.kinds[columns]]

    def advance(self, states: Tensor, columns: Tensor) -> Tensor:
        """Return the states after one more token each; −1 where it was not allowed."""
        tables = self.on(states.device)
        return tables.next_states[states, tables.kinds[columns]]

    def trace(self, completion_ids: Tensor, mask: Tensor, width: int) -> Trace:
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
        columns, states = columns.to(completion_ids.device), states[:, :-1].to(completion_ids.device)
        return Trace(columns, states, self.on(states.device).forced[states] >= 0, self.forbidden)

    def require_followed(self, ids: list[int]) -> None:
        self.trace(torch.tensor([ids], dtype=torch.long), torch.ones(1, len(ids)), 0)

    def follower(self, count: int, width: int, device: torch.device) -> "_Follower":
        return _Follower(self, torch.zeros(count, dtype=torch.long, device=device))


class _Follower:
    def __init__(self, parts: Parts, states: Tensor) -> None:
        self.parts, self.states, self.device = parts, states, states.device

    def forbidden(self, device: torch.device) -> Tensor:
        return self.parts.forbidden(self.states).to(device)

    def forced(self) -> Tensor:
        return self.parts.on(self.device).forced[self.states]

    def advance(self, columns: Tensor, moves: Tensor) -> None:
        self.states = torch.where(moves, self.parts.advance(self.states, columns), self.states)

    def keep(self, rows: Tensor) -> None:
        self.states = self.states[rows]


def _spell(tokenizer: PreTrainedTokenizerBase, text: str, number: int) -> list[int]:
    """Return the tokens of a literal. After the first part, they lack the space that SentencePiece would put first."""
    ids, spelling = tokenizer.encode(text, add_special_tokens=False), spelling_of(tokenizer)
    if not ids or tokenizer.unk_token_id in ids:
        raise InputError(f"Grammar part {number}: the tokenizer cannot write {text!r}. Add it as a token first.")
    if number > 1 and spelling.tokens[ids[0]].startswith(b" ") and not text.startswith(" "):
        exact = spelling.encode(text.encode())
        return exact if max(exact) < spelling.size else ids
    return ids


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
        raise InputError(
            f"Grammar part {number} must be a text, a token, or (tokens, least, most) with two whole numbers."
        )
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
    return _Run(frozenset(ids), least, most, number)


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
                first, second = (runs[index].part for index, _ in matches[:2])
                raise InputError(
                    f"Grammar parts {first} and {second} share tokens, so it is unclear where "
                    "the first ends. Put a tag between them, or give the first a fixed length."
                )
            row.append(numbers[matches[0]] if matches else -1)
        table.append(row)
    return table
