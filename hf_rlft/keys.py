"""Declaring and checking the keys of a config."""

import copy
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import field, fields
from typing import Any

from hf_rlft.errors import InputError


class _Metadata(ChainMap[str, Any]):
    """`HfArgumentParser` hands argparse every item that a field's metadata lists, so our own rules are not listed."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.maps[0])

    def __len__(self) -> int:
        return len(self.maps[0])


def key(default: Any, help: str, **rules: Any) -> Any:
    """Declare a recipe key. `choices` and `least` are checked with the recipe. `formerly` is its old name."""
    metadata = _Metadata({"help": help}, rules)
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


def check_keys(config: Any) -> None:
    """Check the `choices` and the `least` of a config's keys, as a recipe's are."""
    for declared in fields(config):
        name, value, rules = declared.name, getattr(config, declared.name, None), declared.metadata
        if "choices" in rules and isinstance(value, str) and value not in rules["choices"]:
            raise InputError(f"`{name}` is '{value}'. Choose from {list(rules['choices'])}.")
        if "least" in rules and isinstance(value, int | float) and value < rules["least"]:
            raise InputError(f"`{name}` is {value}, but must be at least {rules['least']}.")
