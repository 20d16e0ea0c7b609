"""Writing schemas, patterns and choices in llguidance's dialect of Lark."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from hf_rlft.errors import InputError
from hf_rlft.tokens.spelling import spelling_of

KINDS = ("json_schema", "regex", "choices")
_ANY_TEXT = "/(?s:.*)/"
# As `json.dumps` writes. With free white space, a weak model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")


def read_source(kind: str, given: Any) -> Any:
    """Return a schema, a pattern or a list of choices as plain data, which JSON can hold."""
    if kind == "json_schema":
        return _read_schema(given)
    if kind == "regex":
        return _read_pattern(given)
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else []
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise InputError(f"Choices must be a list of texts, such as ['yes', 'no'], but are {given!r:.100}.")
    return sorted(set(texts))


def to_lark(tokenizer: PreTrainedTokenizerBase, kind: str, source: Any, after: str | None) -> str:
    """Return the grammar of what `read_source` gave, after free text up to the marker `after` if there is one."""
    if kind == "json_schema":
        body = f"%json {json.dumps(source | {'x-guidance': _JSON_STYLE | source.get('x-guidance', {})})}"
    else:
        body = f"/{_in_rust(source)}/" if kind == "regex" else " | ".join(map(_literal, source))
    # The engine is far quicker with a terminal, in capitals, than with a rule. JSON can only be a rule.
    name, rest = ("body", "rest") if kind == "json_schema" else ("BODY", "REST")
    if after is not None:
        # Chat templates put a blank line between reasoning and the answer.
        rules = [f"start: lead {rest}", f"{rest}: /[ \\n]{{1,2}}/? {name}", *_free_text(tokenizer, after)]
    elif not spelling_of(tokenizer).drops_first_space:
        rules = [f"start: {name}"]
    elif kind == "json_schema":
        rules = ['start: " "? body']
    else:
        rules = ["start: SPACED", 'SPACED: " " BODY | BODY & ~/ (?s:.*)/']
    return "\n".join([f"{name}: {body}", *rules])


def larks_as_tensor(larks: Sequence[str | None]) -> Tensor:
    """Return a row of bytes for each, so that a batch takes its grammars through shuffles and checkpoints."""
    rows = [torch.tensor(list((lark or "").encode()), dtype=torch.uint8) for lark in larks]
    return pad_sequence(rows, batch_first=True)


def larks_of_tensor(rows: Tensor) -> list[str | None]:
    return [row.tobytes().rstrip(b"\0").decode() or None for row in rows.cpu().numpy()]


def token_set(ids: Iterable[int]) -> str:
    return f"<[{','.join(f'{first}-{last}' for first, last in _ranges(sorted(ids)))}]>"


def _free_text(tokenizer: PreTrainedTokenizerBase, marker: str) -> list[str]:
    if (token := tokenizer.get_added_vocab().get(marker)) is None:
        return [f"lead[lazy]: {_ANY_TEXT} {_literal(marker)}"]
    return [f"lead: FREE? {token_set([token])}", f"FREE: /(?s:.+)/ & ~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})"]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _read_schema(given: Any) -> dict[str, Any]:
    try:
        given = given.model_json_schema() if hasattr(given, "model_json_schema") else given
        schema = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The JSON schema is not JSON ({error}). Give a dict, its text, or a Pydantic model."
        ) from None
    if not isinstance(schema, dict):
        raise InputError(f"A JSON schema must be a dict, its text, or a Pydantic model, but is {given!r:.100}.")
    if schema and not schema.keys() & {"type", "enum", "const", "$ref", "pattern", *_HOLD_SCHEMAS, "properties"}:
        raise InputError(
            f"The JSON schema has only the keys {list(schema)!r:.100}, so it would allow any JSON. Give the schema "
            "itself, such as {'type': 'object', 'properties': {...}}, and not an example or a wrapper around it."
        )
    return schema


def narrowed(schema: dict[str, Any]) -> dict[str, Any]:
    """Take a schema with `properties` for an object with only those, unless it says otherwise.

    JSON Schema itself would allow any other property, and any value that is no object.
    """
    closed = json.loads(json.dumps(schema))
    nodes = list(_subschemas(closed))
    for node in nodes:
        if "properties" in node:
            node.setdefault("type", "object")
    # Where an object's properties are spread over several schemas, closing each would rule out the others'.
    if not any(
        "allOf" in node or ("properties" in node and node.keys() & {"anyOf", "oneOf", "$ref"}) for node in nodes
    ):
        for node in nodes:
            named, required = node.get("properties"), node.get("required", [])
            is_whole = isinstance(named, dict) and isinstance(required, list) and all(map(named.__contains__, required))
            if named and is_whole and "minProperties" not in node:
                node.setdefault("additionalProperties", False)
    return closed


def _subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        named = [list(schema[key].values()) for key in _HOLD_NAMED_SCHEMAS if isinstance(schema.get(key), dict)]
        schema = [*named, *map(schema.get, _HOLD_SCHEMAS)]
    for part in schema if isinstance(schema, list) else []:
        yield from _subschemas(part)


def _read_pattern(given: Any) -> str:
    if isinstance(given, re.Pattern) and isinstance(given.pattern, str):
        flags = "".join(letter for letter in "aimsx" if given.flags & getattr(re, letter.upper()))
        given = f"(?{flags}){given.pattern}" if flags else given.pattern
    if not isinstance(given, str) or not given:
        raise InputError(f"A pattern must be a regular expression, as text, but is {given!r:.100}.")
    try:
        re.compile(given)
    except re.error as error:
        raise InputError(f"The pattern {given!r:.100} is not one of Python's `re`: {error}.") from None
    return given


def _in_rust(pattern: str) -> str:
    """Rewrite what Rust's dialect reads otherwise than `re` does, or Lark would take for the pattern's end."""
    if (flags := re.compile(pattern).flags) & re.VERBOSE:
        raise InputError("A verbose pattern cannot be enforced. Write it on one line, without `re.VERBOSE`.")

    def rewrite(match: re.Match[str]) -> str:
        found = match[0]
        if match["flags"]:
            return f"(?{others})" if (others := match["flags"].replace("a", "")) else ""
        if found[0] == "{":
            return found.replace("{,", "{0,") if match["count"] else "\\{"
        if found[-1] in "dDsSwW":
            return _character_class(found, flags & re.ASCII)
        if found[-1].isalnum():
            return "\\z" if found == "\\Z" else found
        return f"\\x{{{ord(found[-1]):x}}}"

    return re.sub(r"\\.|[/\n\r]|\{(?P<count>\d+\}|\d*,\d*\})?|\(\?(?P<flags>[aimsx]+)\)", rewrite, pattern, flags=re.S)


@cache
def _character_class(escape: str, flags: int) -> str:
    characters = "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))
    # By runs of characters, and not of code points: Rust negates a class wrongly if it is split at the surrogates.
    runs = re.findall(f"{escape}+", characters, flags)
    return "[" + "".join(f"\\x{{{ord(run[0]):x}}}-\\x{{{ord(run[-1]):x}}}" for run in runs) + "]"


def _ranges(numbers: Sequence[int]) -> Iterator[tuple[int, int]]:
    for _, run in groupby(range(len(numbers)), key=lambda place: numbers[place] - place):
        places = list(run)
        yield numbers[places[0]], numbers[places[-1]]
