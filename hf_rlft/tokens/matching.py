"""Grammars over text, which llguidance matches on the host. It gives a mask with one bit for each token."""

import random
import re
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from hf_rlft.errors import InputError
from hf_rlft.tokens.masks import ALL_COLUMNS, Trace, unpack
from hf_rlft.tokens.spelling import Spelling, spelling_of

_LIMITS = LLParserLimits(verbose_errors=False)
_TRIAL_WALKS, _TRIAL_TOKENS = 3, 24


class Matching:
    """A grammar in Lark for each row, or one for them all. `None` leaves a row free."""

    token_ids = None

    def __init__(self, tokenizer: PreTrainedTokenizerBase, larks: Sequence[str | None]) -> None:
        self.tokenizer, self.larks = tokenizer, larks

    def trace(self, completion_ids: Tensor, mask: Tensor, width: int) -> Trace:
        reader, device = _Reader(self.tokenizer, width), completion_ids.device
        states, known = torch.zeros(completion_ids.shape, dtype=torch.long), dict[tuple, Tensor]()
        rows = zip(self._of_rows(len(mask)), completion_ids.tolist(), mask.sum(dim=1).tolist(), strict=True)
        for row, (lark, ids, length) in enumerate(rows):
            if (key := (lark, *ids[:length])) not in known:
                known[key] = torch.tensor(reader.read(lark, ids[:length]), dtype=torch.long)
            states[row, :length] = known[key]
        table = reader.packed(range(len(reader.masks))).to(device)
        is_forced = torch.tensor([mask.only >= 0 for mask in reader.masks])[states]
        return Trace(completion_ids, states.to(device), is_forced.to(device), partial(_forbidden, table, width))

    def follower(self, count: int, width: int, device: torch.device) -> "_Follower":
        return _Follower(_Reader(self.tokenizer, width), self._of_rows(count))

    def require_followed(self, ids: list[int]) -> None:
        if (lark := self.larks[0]) is not None:
            _require_followed(spelling := spelling_of(self.tokenizer), _compile(spelling, lark), ids)

    def _of_rows(self, count: int) -> list[str | None]:
        if not self.larks or count % len(self.larks):
            raise InputError(f"The grammar has {len(self.larks)} rows, but the batch has {count}. Give each its own.")
        return [lark for lark in self.larks for _ in range(count // len(self.larks))]


def require_matchable(tokenizer: PreTrainedTokenizerBase, lark: str, what: str) -> None:
    """Refuse a grammar that the engine cannot enforce in full, or that soon needs a character which no token has."""
    spelling = spelling_of(tokenizer)
    _, problems = LLMatcher.validate_grammar_with_warnings(lark, spelling.for_engine, limits=_LIMITS)
    if problems:
        raise InputError(f"{what} cannot be enforced: {_brief(problems[0])}. Change it, and check that in a reward.")
    if not any(byte.isascii() and byte.decode().isprintable() for byte in spelling.tokens[spelling.size :]):
        return
    reader, chance = _Reader(tokenizer, spelling.size), random.Random(0)
    for _ in range(_TRIAL_WALKS):
        matcher = reader.matcher(lark)
        for _ in range(_TRIAL_TOKENS):
            allowed = _allowed(reader.masks[reader.state(matcher)].packed)
            reader.take(matcher, int(chance.choice(allowed)))


class _Mask(NamedTuple):
    packed: bytes
    only: int


class _Reader:
    """Numbers the distinct masks that it meets, for a head of some width. Most tokens of a text share a few."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, width: int) -> None:
        self.spelling, self.width = spelling_of(tokenizer), width
        self.masks: list[_Mask] = []
        self._numbers: dict[bytes, int] = {}
        self._matchers: dict[str, LLMatcher] = {}
        self._real = np.packbits(np.arange(width) < self.spelling.size, bitorder="little")
        self.ended = self._add(np.packbits(np.arange(width) == self.spelling.eos_token_id, bitorder="little"))
        self._ends = np.packbits(np.isin(np.arange(width), list(self.spelling.end_token_ids)), bitorder="little")
        self.free = self._add(np.packbits(np.ones(width, dtype=bool), bitorder="little"))

    def matcher(self, lark: str) -> LLMatcher:
        if lark not in self._matchers:
            self._matchers[lark] = _compile(self.spelling, lark)
        return self._matchers[lark].deep_copy()

    def state(self, matcher: LLMatcher) -> int:
        """Return the number of a matcher's next mask."""
        given = matcher.compute_bitmask()
        _require_working(matcher)
        if given not in self._numbers:
            packed = np.frombuffer(given.ljust(len(self._real), b"\0"), np.uint8, len(self._real)) & self._real
            if not packed.any():
                needed = b"".join(self.spelling.tokens[token] for token in _allowed(given)[:8])
                raise InputError(
                    f"The grammar needs one of the characters {needed.decode(errors='backslashreplace')!r}, which the "
                    "tokenizer cannot write. Add them with `tokenizer.add_tokens` and resize the model, or change the "
                    "grammar."
                )
            may_end = (packed & self._ends).any()
            self._numbers[given] = self._add(packed | self._ends if may_end else packed)
        return self._numbers[given]

    def take(self, matcher: LLMatcher, token: int) -> None:
        if token not in self.spelling.end_token_ids:
            matcher.consume_token(token)

    def read(self, lark: str | None, ids: list[int]) -> list[int]:
        """Return the state before each token of a completion."""
        if lark is None:
            return [self.free] * len(ids)
        matcher, states, has_ended = self.matcher(lark), [], False
        for token in ids:
            state, has_ended = self.ended if has_ended else self.state(matcher), token in self.spelling.end_token_ids
            if not self.allows(state, token):
                _require_followed(self.spelling, self.matcher(lark), ids)
                # Where the text is forced, the engine allows one way to cut it. A dataset's text may be cut otherwise.
                packed = np.frombuffer(self.masks[state].packed, np.uint8).copy()
                packed[token // 8] |= 1 << token % 8
                state = self._add(packed)
            states.append(state)
            self.take(matcher, token)
        return states

    def allows(self, state: int, token: int) -> bool:
        return token < self.width and bool(self.masks[state].packed[token // 8] >> token % 8 & 1)

    def packed(self, states: Sequence[int]) -> Tensor:
        joined = bytearray().join(self.masks[state].packed for state in states)
        return torch.frombuffer(joined, dtype=torch.uint8).view(len(states), -1)

    def _add(self, packed: np.ndarray) -> int:
        allowed = _allowed(packed.tobytes()) if np.count_nonzero(packed) == 1 else np.empty(0)
        self.masks.append(_Mask(packed.tobytes(), int(allowed[0]) if len(allowed) == 1 else -1))
        return len(self.masks) - 1


class _Follower:
    device = torch.device("cpu")

    def __init__(self, reader: _Reader, larks: list[str | None]) -> None:
        self.reader = reader
        self.matchers = [None if lark is None else reader.matcher(lark) for lark in larks]
        self.states = [reader.free if matcher is None else reader.state(matcher) for matcher in self.matchers]

    def forbidden(self, device: torch.device) -> Tensor:
        return unpack(self.reader.packed(self.states).to(device), self.reader.width)

    def forced(self) -> Tensor:
        return torch.tensor([self.reader.masks[state].only for state in self.states])

    def advance(self, columns: Tensor, moves: Tensor) -> None:
        reader, tokens = self.reader, columns.tolist()
        for row in moves.nonzero().flatten().tolist():
            if (matcher := self.matchers[row]) is None:
                continue
            if tokens[row] in reader.spelling.end_token_ids or not reader.allows(self.states[row], tokens[row]):
                self.matchers[row], self.states[row] = None, reader.ended
            else:
                reader.take(matcher, tokens[row])
                self.states[row] = reader.state(matcher)

    def keep(self, rows: Tensor) -> None:
        kept = rows.tolist()
        self.states, self.matchers = [self.states[row] for row in kept], [self.matchers[row] for row in kept]
        if len(set(kept)) < len(kept):
            self.matchers = [matcher and matcher.deep_copy() for matcher in self.matchers]


def _compile(spelling: Spelling, lark: str) -> LLMatcher:
    _require_working(matcher := LLMatcher(spelling.for_engine, lark, log_level=0, limits=_LIMITS))
    return matcher


def _require_working(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise InputError(f"The grammar cannot be enforced: {_brief(matcher.get_error())}. Simplify it.")


def _require_followed(spelling: Spelling, matcher: LLMatcher, ids: list[int]) -> None:
    text = list(takewhile(lambda token: token not in spelling.end_token_ids, ids))
    # The engine cannot be given the model's spare rows.
    taken = matcher.try_consume_tokens(list(takewhile(lambda token: token < spelling.size, text)))
    ends_well = len(text) == len(ids) or (
        matcher.is_accepting() and set(ids[len(text) + 1 :]) <= {spelling.eos_token_id}
    )
    if taken < len(text) or not ends_well:
        before, rest = (
            spelling.tokenizer.decode([x for x in part if x < spelling.size]) for part in (ids[:taken], ids[taken:])
        )
        raise InputError(
            f"A completion breaks the grammar at {rest[:40]!r}, after {before[-60:]!r}. Fix the completion, or widen "
            "the grammar. Write JSON as `json.dumps(..., ensure_ascii=False)` does, in the order of the schema."
        )


def _forbidden(table: Tensor, width: int, states: Tensor, columns: slice = ALL_COLUMNS) -> Tensor:
    """`columns` must start at a multiple of 8."""
    start, stop, _ = columns.indices(width)
    return unpack(table[:, start // 8 : -(-stop // 8)][states], stop - start)


def _allowed(packed: bytes) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little"))


def _brief(message: str) -> str:
    """Drop the lines in which the engine quotes and points at our Lark, which the user did not write."""
    lines = [line.strip() for line in message.splitlines() if not re.match(r"\s*(\d* ?\||\^+$|$)", line)]
    return re.sub(r"at \d+\(\d+\): |\[(\\x\{\w+\}-?)+\]", "", " ".join(lines)).rstrip(".")[:400]
