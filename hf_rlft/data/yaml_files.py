"""Reading YAML 1.2, in which `1e-4` is a number, `no` and `1:30` are text, and `010` is ten."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError

MAX_YAML_BYTES = 256 * 2**10
MAX_YAML_DEPTH = 50
# In characters, with each alias written out: a few lines of aliases to aliases can stand for terabytes.
MAX_YAML_LENGTH = 1_000_000
_TOO_DEEP = f"values are nested more than {MAX_YAML_DEPTH} deep, or an alias is inside its own anchor"
# A line's indentation and its key, in which text from a web page has no-break spaces.
_LINE_START = re.compile(r"^[ \xa0-]*(?:[\w.-]+:[ \xa0]+)?", re.MULTILINE)


def read_yaml_text(path: Path) -> str:
    return _LINE_START.sub(lambda start: start[0].replace("\xa0", " "), read_text(path, MAX_YAML_BYTES))


def parse_yaml(text: str, source: object, as_text: bool = False) -> Any:
    """Return what a YAML text holds. `source` names it in errors, and `as_text` reads every plain word as text."""
    yaml = YAML(typ="base" if as_text else "safe", pure=True)
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _check(root, depth=0)
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Indent with spaces" if "'\\t'" in str(error.problem) else "Fix the YAML there"
        raise InputError(f"{source}{line}: {error.problem}. {advice}.") from None
    except ReaderError as error:
        number, found = text.count("\n", 0, error.position) + 1, text[error.position]
        raise InputError(f"{source}, line {number}: holds the control character {found!r}. Delete it.") from None
    except RecursionError:
        raise InputError(f"{source}: {_TOO_DEEP}. Flatten it.") from None
    except (YAMLError, AssertionError, LookupError, TypeError, ValueError) as error:
        # ruamel.yaml does not check that a value suits its tag, as in `!!bool maybe`.
        raise InputError(f"{source}: holds a value that YAML cannot read ({error!s:.200}). Put it in quotes.") from None


def _check(node: Node, depth: int) -> int:
    """Refuse repeated keys and what is past a limit, and return a node's length with its aliases written out."""
    if isinstance(node, ScalarNode):
        # Names such as `2025-01-31` and `0819` are text. PyYAML writes the second into recipe.yaml without quotes.
        kind = str(node.tag).removeprefix("tag:yaml.org,2002:")
        if kind == "timestamp" or (kind == "int" and re.match(r"0(o|\d*[89])", node.value)):
            node.tag = "tag:yaml.org,2002:str"
        return 1 + len(node.value)
    if depth >= MAX_YAML_DEPTH:
        raise MarkedYAMLError(problem=_TOO_DEEP, problem_mark=node.start_mark)
    length, keys = 1, dict[str, Node]()
    for child in chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value:
        if (length := length + _check(child, depth + 1)) > MAX_YAML_LENGTH:
            problem = f"with its aliases written out, this has over {MAX_YAML_LENGTH:,} characters"
            raise MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
    # ruamel.yaml skips this check in a mapping that has a `<<` key.
    for key, _ in node.value if isinstance(node, MappingNode) else []:
        if isinstance(key, ScalarNode) and keys.setdefault(key.value, key) is not key:
            raise MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
    return length
