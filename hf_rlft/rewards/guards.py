"""Keeping a faulty reward or cost away from the weights, and saying which sample it failed on."""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn
from trl.trainer.utils import is_async_callable

from hf_rlft.errors import InputError
from hf_rlft.rewards.reward import NOT_SCORES

logger = logging.getLogger(__name__)


class Guards:
    """Wraps reward functions. A NaN is counted and, as in TRL, means that the score does not apply.

    Attributes:
        nans: How many each function has returned since this was last cleared.
    """

    def __init__(self) -> None:
        self.nans: Counter[str] = Counter()
        self._reported: set[str] = set()

    def guard(self, name: str, function: Any) -> Any:
        if isinstance(function, nn.Module):
            return function

        def guarded(**columns: Any) -> list[float | None]:
            try:
                scores = function(**columns)
            except Exception as error:
                raise _failure(name, error, columns, _failing_row(function, columns)) from error
            return self._checked(name, scores, columns)

        async def guarded_async(**columns: Any) -> list[float | None]:
            try:
                scores = await function(**columns)
            except Exception as error:
                raise _failure(name, error, columns, None) from error
            return self._checked(name, scores, columns)

        return guarded_async if is_async_callable(function) else guarded

    def _checked(self, name: str, scores: Any, columns: dict[str, Any]) -> list[float | None]:
        count = len(columns["prompts"])
        try:
            numbers = [None if score is None else float(score) for score in scores]
        except (TypeError, ValueError, RuntimeError):
            numbers = None
        numbers = None if isinstance(scores, NOT_SCORES) else numbers
        if numbers is None or len(numbers) != count:
            found = f"{scores!r:.100}" if numbers is None else f"{len(numbers)} scores"
            raise InputError(
                f"'{name}' returned {found} for a batch of {count} that begins with {describe(columns, 0)}. "
                "Return a list with one number, or None, for each completion."
            )
        rows = [row for row, number in enumerate(numbers) if number is not None and math.isnan(number)]
        self.nans[name] += len(rows)
        if rows and name not in self._reported:
            self._reported.add(name)
            logger.warning(
                "'%s' returned NaN for %s. It counts as None; see `nans/%s`.", name, describe(columns, rows[0]), name
            )
        return numbers


def describe(columns: dict[str, Any], row: int) -> str:
    return f"the prompt {columns['prompts'][row]!r:.300} with the completion {columns['completions'][row]!r:.300}"


def _failing_row(function: Callable[..., Any], columns: dict[str, Any]) -> int | None:
    """Find the sample by trying each alone. If all fail alone, the function may need a batch, so none is blamed."""
    count, failures = len(columns["prompts"]), []
    for row in range(count):
        alone = {k: v[row : row + 1] if isinstance(v, list) and len(v) == count else v for k, v in columns.items()}
        try:
            function(**alone)
        except Exception:
            failures.append(row)
        if failures and len(failures) <= row:
            return failures[0]
    return None


def _failure(name: str, error: Exception, columns: dict[str, Any], row: int | None) -> InputError:
    frame = inspect.trace()[-1]
    sample = describe(columns, row) if row is not None else f"a batch that begins with {describe(columns, 0)}"
    return InputError(
        f"'{name}' raised {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno}) on {sample}."
    )
