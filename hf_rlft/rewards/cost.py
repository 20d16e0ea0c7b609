"""A score with a limit."""

import asyncio
import inspect
import math
import os
import threading
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Any

import torch

from hf_rlft.errors import InputError


@dataclass
class Cost:
    """Asks that the mean of `fn` stay at or below `limit`. The trainer learns a multiplier to make it so.

    Args:
        fn: Called as TRL calls a reward. A row whose cost is `None` is neither helped nor hurt by it.
        limit: In the units of `fn`.
        name: The name in logs and checkpoints. By default, the function's.
        initial_multiplier: At 1, the cost weighs as much as the reward.
        learning_rate: How far the multiplier moves in one batch of rollouts, for a violation of 1.
        damping: The proportional gain: a part of the multiplier that follows the violation at once.
        max_multiplier: The cap, which keeps a limit that cannot be met from growing the multiplier for ever.
        relative: Whether violations are measured against the cost's own scale, so that the gains suit any unit.
            `relative=False, damping=0` is plain dual ascent.
        hinge: Whether rows under the limit count as just at it, so cannot make up for those over it. The multiplier
            then never falls, and so is not damped.
    """

    fn: Callable[..., Any]
    limit: float
    _: KW_ONLY
    name: str = ""
    initial_multiplier: float = 0.0
    learning_rate: float = 0.06
    damping: float = 4.0
    max_multiplier: float = 10.0
    relative: bool = True
    hinge: bool = False

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise InputError(f"Cost needs a function, called as TRL calls a reward, but got {self.fn!r}.")
        named = self.fn.func if isinstance(self.fn, partial) else self.fn
        self.name = self.name or getattr(named, "__name__", type(named).__name__)
        if not math.isfinite(self.limit):
            raise InputError(f"Cost '{self.name}': `limit` must be a finite number, but is {self.limit}.")
        if not (self.learning_rate >= 0 and self.damping >= 0 and 0 <= self.initial_multiplier <= self.max_multiplier):
            raise InputError(
                f"Cost '{self.name}': `learning_rate`, `damping` and `initial_multiplier` must be 0 or more, and "
                "`initial_multiplier` at most `max_multiplier`."
            )

    def __call__(self, **columns: Any) -> list[float | None]:
        return awaited(self.fn(**columns))


def awaited(scores: Any) -> Any:
    """Return what a function returned or, if it is async, what it goes on to return."""
    if not inspect.isawaitable(scores):
        return scores
    has_gradients = torch.is_grad_enabled()

    async def wait() -> Any:
        with torch.set_grad_enabled(has_gradients):
            return await scores

    return asyncio.run_coroutine_threadsafe(wait(), _event_loop(os.getpid(), threading.get_ident())).result()


@cache
def _event_loop(process: int, caller: int) -> asyncio.AbstractEventLoop:
    """Return the loop that serves one thread. It lasts, because a client's connections and locks belong to one loop.

    It has its own thread, because the caller's may already run a loop, as a notebook's does.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="hf-rlft-rewards", daemon=True).start()
    return loop
