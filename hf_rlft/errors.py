"""Endings that need a message, and no traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

MOST_SHOWN = 10
_MOST_CHOICES = 40


class InputError(ValueError):
    """A mistake in your files or arguments. The message says where it is and how to fix it.

    The command prints the message and exits with status 2.
    """


class BrokenModel(InputError):
    """A model's output is not finite. In training, that is divergence."""


class Stopped(Exception):
    """Work ended early through no mistake, and what was done is safe. The command exits with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class Diverged(Stopped):
    """A loss, a gradient or a weight is not finite. The message names the stage and the step.

    Nothing of that step is saved, so the checkpoints stay finite. Under `fp16`, the loss scaler may first skip up to 40
    steps in a row. The command exits with status 3.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message, status=3)


@contextmanager
def prefixed(place: str) -> Iterator[None]:
    """Begin the message of any `InputError` with the place where it arose."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place} {error}") from None


def suggest(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that points from a wrong name to a right one that is near it, or else lists the right ones."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.6)
    if nearest:
        return f"Did you mean '{by_lowercase[nearest[0]]}'?"
    return f"Choose from: {first_few(list(by_lowercase.values()), _MOST_CHOICES)}."


def first_few(names: Sequence[str], most: int = MOST_SHOWN) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def listing(headline: str, lines: Sequence[str]) -> str:
    """Return a headline, with the first of the lines indented below it."""
    more = [f"and {len(lines) - MOST_SHOWN} more"] if lines[MOST_SHOWN:] else []
    return "\n  ".join([headline, *lines[:MOST_SHOWN], *more])


def unusable(things: str, problems: Sequence[str]) -> InputError:
    """Return the error for the examples, such as "rows", that `--skip_invalid` would pass over."""
    listed = listing(f"{len(problems)} of the {things} cannot be used:", problems)
    return InputError(f"{listed}\nFix them, or add `--skip_invalid` to go on without them.")
