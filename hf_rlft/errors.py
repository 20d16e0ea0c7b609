"""Endings that need a message, and no traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the user's files or arguments. The command prints its message and exits with status 2."""


class Stopped(Exception):
    """Work ended early through no mistake, and what was done is safe. The command exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that points from a wrong name to the nearest right one."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.6 if len(by_lowercase) <= 12 else 0)
    if nearest:
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"Choose from: {', '.join(by_lowercase.values())}."
