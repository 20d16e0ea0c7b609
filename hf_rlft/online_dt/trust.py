"""Which modules a name in a file may import. Data, models and their recipes can come from anyone."""

import os

from hf_rlft.errors import InputError

VARIABLE = "HF_RLFT_TRUSTED_MODULES"


def require_trust(module: str, asker: str) -> None:
    if module not in os.environ.get(VARIABLE, "").replace(",", " ").split():
        raise InputError(
            f"'{asker}' would import the Python module '{module}', which runs its code. "
            f"If you trust that module, set {VARIABLE}={module}."
        )
