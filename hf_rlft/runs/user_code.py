"""The rule for code that a run folder, a model or data names: it runs only if the user asks for it on this command.

The user asks by naming the function in a flag, or its module in an environment variable. A recipe that is given to
`hf-rlft run` is the command itself.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.recipe import texts_in

VARIABLE = "HF_RLFT_TRUSTED_MODULES"
_ASKED_FOR: ContextVar[frozenset[str]] = ContextVar("asked_for", default=frozenset())


@contextmanager
def asked_for(settings: Any) -> Iterator[None]:
    """Within this, trust each `module:name` among the settings that the user has given."""
    token = _ASKED_FOR.set(_ASKED_FOR.get() | {text for _, text in texts_in(settings)})
    try:
        yield
    finally:
        _ASKED_FOR.reset(token)


def is_trusted(name: str) -> bool:
    listed = os.environ.get(VARIABLE, "").replace(",", " ").split()
    return name in _ASKED_FOR.get() or name.partition(":")[0] in listed


def require_trust(name: str, flag: str | None = None) -> None:
    """Refuse a `module:name` that the user has not asked for. `flag` is one with which they could."""
    if not is_trusted(name):
        module = name.partition(":")[0]
        raise InputError(
            f"'{name}' would import the Python module '{module}', which runs its code. "
            f"If you trust that module, {f'give `--{flag}` yourself, or ' if flag else ''}set {VARIABLE}={module}."
        )


def import_function(name: str) -> Callable[..., Any]:
    """Import a user's `module:function`, also from the working directory."""
    module_name, _, attribute = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = import_module(module_name)
    except (ImportError, SyntaxError, TypeError, ValueError) as error:
        raise InputError(f"'{name}' cannot be imported: {error}. Run from the folder that holds the module.") from None
    if not callable(function := getattr(module, attribute, None)):
        public = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"'{name}': the module has no function '{attribute}'. {suggest(attribute, public)}")
    return function
