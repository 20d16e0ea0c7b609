"""The rule for code that a run folder, a model or data names: it runs only if the user asks for it on this command.

The user asks by naming the function in a flag, or its module in an environment variable. A recipe that is given to
`hf-rlft run` is the command itself.
"""

import os

from hf_rlft.errors import InputError

VARIABLE = "HF_RLFT_TRUSTED_MODULES"


def is_trusted(name: str) -> bool:
    return name.partition(":")[0] in os.environ.get(VARIABLE, "").replace(",", " ").split()


def require_trust(name: str, flag: str | None = None) -> None:
    """Refuse a `module:name` that the user has not asked for. `flag` is one with which they could."""
    if not is_trusted(name):
        module = name.partition(":")[0]
        raise InputError(
            f"'{name}' would import the Python module '{module}', which runs its code. "
            f"If you trust that module, {f'give `--{flag}` yourself, or ' if flag else ''}set {VARIABLE}={module}."
        )
