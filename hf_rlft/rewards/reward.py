"""A reward function with a name, batching and a cache."""

import asyncio
import inspect
import os
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence, Set
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_rlft.errors import InputError, suggest

Scores = list[float | None]
# These can be iterated and have a length, but would give keys, no order, or digits.
NOT_SCORES = (Mapping, Set, str, bytes)


class CacheInfo(NamedTuple):
    """Rows that needed no scoring, rows that did, and the scores that are held now."""

    hits: int
    misses: int
    size: int


class Reward:
    """A TRL reward function that scores each distinct input once, in batches.

    Wrap a function, or subclass and override `score`. The result works in TRL's `GRPOTrainer` as well as in ours.

    The function, or `score`, may be async. Calling the `Reward` waits for it, one batch at a time, on an event loop
    that lasts, so the function can keep a client between batches. To run several async rewards at the same time as
    each other, pass them to the trainer without `Reward`.

    Our trainers log `cache/NAME/hits`, `misses` and `hit_rate` for each interval of training, the same over the whole
    run as `total_hits` and so on, and the cache's `size`. In stock TRL, call `cache_info`. Checkpoints keep the counts
    but not the scores, so that a reward which you mend before a resume is not answered from its old cache.

    Args:
        fn: Takes one list for each of `columns`, by keyword, and returns a score or `None` for each row.
        name: The name in the logs. By default, the function's or the subclass's.
        columns: All that the score depends on: `prompts`, `completions`, `completion_ids` or dataset columns. They are
            the cache's key, and `fn` sees nothing else, so a cached score cannot be stale.
        batch_size: The most rows in one call of `fn`. `None` is no limit.
        cache_size: How many of the most recently used scores are kept. Use 0 for a score that is random or changes.
        device: Where `fn` runs, if it is a `torch.nn.Module`. Subclasses find it in `self.device`.
    """

    def __init__(
        self,
        fn: Callable[..., Sequence[float | None] | Awaitable[Sequence[float | None]]] | None = None,
        *,
        name: str | None = None,
        columns: Sequence[str] = ("prompts", "completions"),
        batch_size: int | None = None,
        cache_size: int = 4096,
        device: str | torch.device | None = None,
    ) -> None:
        if fn is None and type(self).score is Reward.score:
            raise InputError("Reward needs a function, or a subclass that overrides `score`.")
        if isinstance(columns, str) or not columns or cache_size < 0 or (batch_size is not None and batch_size < 1):
            raise InputError("Reward needs a list of `columns`, a `batch_size` above 0, and a `cache_size` from 0.")
        self.fn = fn.to(device) if isinstance(fn, torch.nn.Module) and device is not None else fn
        self.__name__ = name or getattr(fn, "__name__", type(self if fn is None else fn).__name__)
        self.columns = tuple(columns)
        self.batch_size = batch_size
        self.cache_size = cache_size
        self.device = device
        self._cache: OrderedDict[Hashable, float | None] = OrderedDict()
        self._hits = self._misses = 0

    def cache_info(self) -> CacheInfo:
        """Count what the cache has done since it was last reset. A row that repeats within a call is a hit."""
        return CacheInfo(self._hits, self._misses, len(self._cache))

    def reset_cache(self, keep_scores: bool = False) -> None:
        """Set the counts of hits and misses to zero, and forget the cached scores unless `keep_scores` is true."""
        self._hits = self._misses = 0
        if not keep_scores:
            self._cache.clear()

    def score(self, **columns: list[Any]) -> Sequence[float | None] | Awaitable[Sequence[float | None]]:
        """Score one batch of rows that the cache does not hold."""
        assert self.fn is not None
        return self.fn(**columns)

    def __call__(self, prompts: list[Any], completions: list[Any], **columns: Any) -> Scores:
        given = {"prompts": prompts, "completions": completions, **columns}
        for column in self.columns:
            if column not in given:
                raise InputError(f"Reward '{self.__name__}' needs a column '{column}'. {suggest(column, given)}")
        keys: list[Hashable] = list(range(len(completions)))
        if self.cache_size:
            keys = [_as_key([given[column][row] for column in self.columns]) for row in range(len(completions))]

        scores = {key: self._cache[key] for key in keys if key in self._cache}
        missing = {key: row for row, key in enumerate(keys) if key not in scores}
        pending = iter(missing)
        while batch := list(islice(pending, self.batch_size)):
            rows = {name: [given[name][missing[key]] for key in batch] for name in self.columns}
            with torch.no_grad():
                values = awaited(self.score(**rows))
            if isinstance(values, NOT_SCORES):
                raise InputError(
                    f"Reward '{self.__name__}' gave a {type(values).__name__}. Return a list with a score for each row."
                )
            if len(values) != len(batch):
                raise InputError(f"Reward '{self.__name__}' gave {len(values)} scores for {len(batch)} rows.")
            scores.update(zip(batch, (None if value is None else float(value) for value in values), strict=True))

        self._hits += len(keys) - len(missing)
        self._misses += len(missing)
        for key, value in scores.items():
            self._cache[key] = value
            self._cache.move_to_end(key)
        while len(self._cache) > self.cache_size:
            self._cache.popitem(last=False)
        return [scores[key] for key in keys]


def _as_key(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | torch.Tensor):
        return _as_key(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(_as_key(item) for item in value)
    if isinstance(value, dict):
        return frozenset((key, _as_key(item)) for key, item in value.items())
    if not isinstance(value, Hashable):
        raise InputError(f"A {type(value).__name__} cannot key a reward's cache. Pass `cache_size=0`.")
    # 1, 1.0 and True are equal as keys, but need not score alike.
    return type(value), value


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
