"""A bar with the time left, for the long steps that are no `Trainer`'s."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_SECONDS_BEFORE_A_BAR = 2.0
# A log file keeps every drawing of a bar.
SECONDS_BETWEEN_LOGGED_BARS = 30


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items. The first process shows a bar on stderr, once the step has proved not to be quick."""
    is_first = os.environ.get("RANK", "0") == "0"
    pause = 0.1 if sys.stderr.isatty() else SECONDS_BETWEEN_LOGGED_BARS
    timing = {"delay": _SECONDS_BEFORE_A_BAR, "mininterval": pause, "maxinterval": SECONDS_BETWEEN_LOGGED_BARS}
    yield from tqdm(items, description, total, leave=False, disable=not is_first, **timing)
