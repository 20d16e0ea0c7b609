"""A bar with the time left, for the long steps that are no `Trainer`'s."""

import os
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")

_SECONDS_BEFORE_A_BAR = 2.0


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items. The first process shows a bar on stderr, once the step has proved not to be quick."""
    is_first = os.environ.get("RANK", "0") == "0"
    yield from tqdm(items, description, total, leave=False, delay=_SECONDS_BEFORE_A_BAR, disable=not is_first)
