"""Endings that need a message, and no traceback."""

import difflib
from collections.abc import Iterable, Sequence

MOST_SHOWN = 10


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


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_SHOWN]) + (f" and {len(names) - MOST_SHOWN} more" if names[MOST_SHOWN:] else "")


def listing(headline: str, lines: Sequence[str]) -> str:
    """Return a headline, with the first of the lines indented below it."""
    more = [f"and {len(lines) - MOST_SHOWN} more"] if lines[MOST_SHOWN:] else []
    return "\n  ".join([headline, *lines[:MOST_SHOWN], *more])


def unusable(things: str, problems: Sequence[str]) -> InputError:
    """Return the error for the examples, such as "rows", that `--skip_invalid` would pass over."""
    listed = listing(f"{len(problems)} of the {things} cannot be used:", problems)
    return InputError(f"{listed}\nFix them, or add `--skip_invalid` to go on without them.")
