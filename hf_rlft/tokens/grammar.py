"""The shape of a valid output."""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AutoTokenizer, LogitsProcessor, PreTrainedTokenizerBase

from hf_rlft.data.storage import read_json, write_json
from hf_rlft.errors import InputError, prefixed, suggest
from hf_rlft.models.saving import GRAMMAR_FILE, model_folder
from hf_rlft.tokens.lark import KINDS, narrowed, read_source, to_lark
from hf_rlft.tokens.masks import Follower, Trace
from hf_rlft.tokens.matching import Matching, require_matchable
from hf_rlft.tokens.parts import Part, Parts
from hf_rlft.tokens.processor import GrammarLogitsProcessor
from hf_rlft.tokens.spelling import spelling_of

_NAMES = {"json_schema": "The JSON schema", "regex": "The pattern", "choices": "The choices"}
_MOST_KEPT = 10_000


class Grammar:
    """What every completion must look like, before it ends with the tokenizer's end-of-sequence token.

    It restricts sampling and the log-probabilities alike, so the policy that is trained is the one that was sampled.
    Make one with `from_json_schema`, `from_regex`, `from_choices` or `from_column`, or from a list of parts.

    A list of parts suits added tokens, since the LM head then skips every other token, and its state stays on the
    device. A part of variable length may share no token with what can follow it. The other kinds are matched on the
    host by llguidance, so an accelerator is waited for at each token. They may also end as a turn of the chat template
    does.

    A token that is the only one allowed has probability 1, so it needs no head. A causal LM reads a run of such tokens,
    such as a property's name, in the same pass as the token before it. Encoder-decoders, and models that keep their own
    cache, still take a pass for each. A mask takes one bit for each token of the vocabulary, and each distinct mask is
    kept once for a batch.

    Args:
        tokenizer: The model's tokenizer.
        parts: What a completion consists of, in order. Each part is a text, one token, or `(tokens, least, most)` for
            a run of that many tokens from a set. A token is its text in the vocabulary, or its id.

    Example:
        ```python
        Grammar(tokenizer, ["<Motion>", (codes, 4, 52), "</Motion>"])
        ```

    Attributes:
        max_length: The length of the longest completion, with its end-of-sequence token. Only a list of parts has
            one, and a trainer refuses a shorter `max_completion_length`.
        source: What it was made from, as plain data.
    """

    max_length: Any = None
    source: dict[str, Any]
    _rule: Any

    def __init__(self, tokenizer: PreTrainedTokenizerBase, parts: Sequence[Part]) -> None:
        self._start(tokenizer)
        self._rule = Parts(tokenizer, parts)
        self.max_length, self.source = self._rule.max_length, {"parts": self._rule.runs}

    @classmethod
    def from_json_schema(cls, tokenizer: PreTrainedTokenizerBase, schema: Any, after: str | None = None) -> Self:
        """Allow JSON that fits a schema, with its properties in the schema's order.

        The JSON is written as `json.dumps(..., ensure_ascii=False)` writes it. Completions for SFT must be written so
        too, and the trainer names the first row that is not. A keyword or a format that cannot be enforced is refused,
        such as `uniqueItems`, `not`, `if`, or a `oneOf` whose branches overlap.

        Args:
            tokenizer: The model's tokenizer.
            schema: A dict, its text, or a Pydantic model. An object gets only the properties that it names, unless
                it sets `additionalProperties` or the schema spreads its properties over parts, as `allOf` does.
            after: A marker such as `"</think>"`. The completion is free text up to and with the first one, and then
                has at most two spaces or line breaks before the JSON.
        """
        return cls._from_text(tokenizer, "json_schema", schema, after)

    @classmethod
    def from_regex(cls, tokenizer: PreTrainedTokenizerBase, pattern: Any, after: str | None = None) -> Self:
        r"""Allow text that `re.fullmatch` would match. `after` is as in `from_json_schema`.

        Patterns are Python's, so `\d` also matches the digits of other scripts. Write `[0-9]`, or compile with
        `re.ASCII`. Backreferences, look-arounds, `\b` and `re.VERBOSE` are refused.
        """
        return cls._from_text(tokenizer, "regex", pattern, after)

    @classmethod
    def from_choices(cls, tokenizer: PreTrainedTokenizerBase, texts: Iterable[str], after: str | None = None) -> Self:
        """Allow exactly one of these texts. `after` is as in `from_json_schema`."""
        return cls._from_text(tokenizer, "choices", texts, after)

    @classmethod
    def from_column(
        cls, tokenizer: PreTrainedTokenizerBase, column: str, kind: str = "json_schema", after: str | None = None
    ) -> Self:
        """Give each row of a dataset its own grammar, from one of its columns. A null leaves its row free.

        Args:
            tokenizer: The model's tokenizer.
            column: The name of the column.
            kind: What the column holds: `json_schema`, `regex` or `choices`. Give schemas as text, since `datasets`
                gives the dicts of a column each other's keys.
            after: As in `from_json_schema`.
        """
        if kind not in KINDS:
            raise InputError(f"`kind` is '{kind}'. {suggest(str(kind), KINDS)}")
        grammar = cls.__new__(cls)
        grammar._start(tokenizer, after)
        grammar._rule, grammar.source = Matching(tokenizer, []), {"column": column, "kind": kind, "after": after}
        return grammar

    @classmethod
    def from_pretrained(cls, folder: str | Path, tokenizer: PreTrainedTokenizerBase | None = None) -> Self:
        """Open the grammar of a model's folder, a run folder or a Hub id. By default, with the tokenizer beside it."""
        if not (path := model_folder(folder) / GRAMMAR_FILE).exists():
            raise InputError(f"{path}: the file is missing. A trainer writes it only if it was given a `grammar`.")
        stored, tokenizer = read_json(path), tokenizer or AutoTokenizer.from_pretrained(path.parent)
        with prefixed(f"{path}:"):
            if "parts" in stored:
                return cls(tokenizer, stored["parts"])
            if "column" in stored:
                return cls.from_column(tokenizer, stored["column"], stored.get("kind", ""), stored.get("after"))
            for kind in stored.keys() & KINDS:
                return cls._from_text(tokenizer, kind, stored[kind], stored.get("after"))
            raise InputError("holds no grammar. Restore the file.")

    def save_pretrained(self, folder: str | Path) -> None:
        """Write `grammar.json`, and the tokenizer if the folder has none."""
        if not ((folder := Path(folder)) / "tokenizer_config.json").exists():
            self.tokenizer.save_pretrained(folder)
        write_json(folder / GRAMMAR_FILE, self.source)

    def logits_processor(self, examples: Sequence[Mapping[str, Any]] | None = None) -> LogitsProcessor:
        """Return what makes transformers' `generate` follow this grammar.

        The processor serves batches, padding, several sequences and beams. It can serve several calls, unless one
        call's prompt is the previous call's prompt with one more token that the grammar allows.

        Args:
            examples: For a grammar from a column, the dataset's row of each prompt.
        """
        bound = self.for_examples(examples)
        num_examples = len(bound._rule.larks) if self.varies_by_row else None
        return GrammarLogitsProcessor(bound.follower, self.token_ids, self.eos_token_id, num_examples)

    @property
    def eos_token_id(self) -> int:
        return self._rule.end if isinstance(self._rule, Parts) else self.tokenizer.eos_token_id

    @property
    def end_token_ids(self) -> set[int]:
        """Text may also end with the token with which the tokenizer's chat template ends a turn."""
        return {self.eos_token_id} if isinstance(self._rule, Parts) else spelling_of(self.tokenizer).end_token_ids

    @property
    def varies_by_row(self) -> bool:
        return "column" in self.source

    def for_example(self, example: Mapping[str, Any]) -> "Grammar | None":
        """Return the grammar of one row of a dataset, or `None` if that row is free."""
        if not self.varies_by_row:
            return self
        column, kind, after = self.source.values()
        if column not in example:
            raise InputError(f"The grammar is read from the column '{column}'. {suggest(column, example)}")
        if example[column] is None:
            return None
        with prefixed(f"Column '{column}':"):
            if (key := json.dumps(source := read_source(kind, example[column]))) not in self._of_cells:
                if len(self._of_cells) >= _MOST_KEPT:
                    self._of_cells.clear()
                self._of_cells[key] = self._from_text(self.tokenizer, kind, source, after)
        return self._of_cells[key]

    def for_examples(self, examples: Sequence[Mapping[str, Any]] | None) -> "Grammar":
        """Return a grammar for a batch of these rows, each of which may be repeated a number of times in turn."""
        if not self.varies_by_row or (examples is None and self._rule.larks):
            return self
        if not examples:
            raise InputError(f"The grammar is read from the column '{self.source['column']}'. Pass `examples`.")
        return self.for_larks(self.larks_of(examples))

    def larks_of(self, examples: Iterable[Mapping[str, Any]]) -> list[str | None]:
        return [None if grammar is None else grammar.lark for grammar in map(self.for_example, examples)]

    def for_larks(self, larks: Sequence[str | None]) -> "Grammar":
        """As `for_examples`, given each row's `lark`."""
        bound = copy.copy(self)
        bound._rule = Matching(self.tokenizer, larks)
        return bound

    @property
    def lark(self) -> str:
        """The grammar in llguidance's dialect of Lark, which vLLM also reads."""
        return self._rule.lark if isinstance(self._rule, Parts) else self._rule.larks[0]

    @property
    def token_ids(self) -> Tensor | None:
        """For a list of parts, every token that can appear, sorted. The head skips the others."""
        return self._rule.token_ids

    def may_hold(self, token: int) -> bool:
        """Whether a completion could have this token. Text has no special token but its end."""
        if self.token_ids is not None:
            return token in self.token_ids
        return token == self.eos_token_id or token not in spelling_of(self.tokenizer).special_token_ids

    def masks(self, completion_ids: Tensor, mask: Tensor, width: int) -> Trace:
        """Follow completions `(B, T)` that are padded on the right, for a head with `width` rows."""
        return self._rule.trace(completion_ids, mask, width)

    def encode(self, text: str) -> list[int]:
        """Return the tokens in which a grammar over text would be sampled to give this completion, with its end.

        A space before it is dropped if the grammar has no place for one.
        """
        spelling = spelling_of(self.tokenizer)
        spaced = [f" {text}"] if spelling.drops_first_space and not text.startswith(" ") else []
        for way in (*spaced, text, text.removeprefix(" ")):
            with suppress(InputError):
                self.require_followed(ids := [*spelling.encode(way.encode()), self.eos_token_id])
                return ids
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.eos_token_id]

    def require_followed(self, completion_ids: list[int]) -> None:
        """Refuse a completion that breaks the grammar."""
        self._rule.require_followed(completion_ids)

    def follower(self, count: int, width: int, device: torch.device) -> Follower:
        """Start `count` rows, for a head with `width` rows."""
        return self._rule.follower(count, width, device)

    def allowed(self, states: Tensor) -> Tensor:
        """For a list of parts, return which of `token_ids` may come next, shape `(..., V)`. The first state is 0."""
        return ~self._parts.forbidden(states)

    def advance(self, states: Tensor, columns: Tensor) -> Tensor:
        """For a list of parts, return the states after these places in `token_ids`; −1 where one was not allowed."""
        return self._parts.advance(states, columns)

    def trace(self, completion_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """For a list of parts, return each token's place in `token_ids`, and the state before it."""
        return self._parts.trace(completion_ids, mask, len(self.tokenizer))[:2]

    @property
    def _parts(self) -> Parts:
        if not isinstance(self._rule, Parts):
            raise InputError("Only a list of parts has numbered states. Use `logits_processor`, or `masks`.")
        return self._rule

    @classmethod
    def _from_text(cls, tokenizer: PreTrainedTokenizerBase, kind: str, given: Any, after: str | None) -> Self:
        grammar = cls.__new__(cls)
        grammar._start(tokenizer, after)
        source = read_source(kind, given)
        if kind == "json_schema" and '"oneOf"' in json.dumps(source):
            # Narrowed, branches that overlap would seem not to.
            require_matchable(tokenizer, to_lark(tokenizer, kind, source, after), _NAMES[kind])
        lark = to_lark(tokenizer, kind, narrowed(source) if kind == "json_schema" else source, after)
        require_matchable(tokenizer, lark, _NAMES[kind])
        grammar._rule, grammar.source = Matching(tokenizer, [lark]), {kind: source, "after": after}
        return grammar

    def _start(self, tokenizer: PreTrainedTokenizerBase, after: str | None = None) -> None:
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise InputError(f"A grammar takes a tokenizer first, but got a {type(tokenizer).__name__}.")
        if tokenizer.eos_token_id is None:
            raise InputError("A grammar needs a tokenizer with an `eos_token`, to end completions with.")
        if after is not None and not (isinstance(after, str) and after and after != tokenizer.eos_token):
            raise InputError(f"`after` must be the text that ends the free part, such as '</think>', but is {after!r}.")
        self.tokenizer = tokenizer
        self._of_cells: dict[str, Grammar] = {}
