"""Gymnasium's spaces as plain data, and their values as rows of numbers.

A model carries these, so it acts without its environment. Unlike `gymnasium.spaces.flatten`, they take many steps at
once, and say what does not fit.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from hf_rlft.errors import InputError

# These hold all the steps of each part. Anything else holds the steps one by one.
_BY_PART: Any = (Mapping, tuple)


@dataclass(frozen=True)
class Part:
    """One array of an observation, or an action.

    Attributes:
        path: The keys and indices that lead to it through dicts and tuples.
        low: The least value of each number. Empty for a continuous observation, as `high` is.
    """

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    discrete: bool
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def choices(self) -> list[int]:
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)] if self.discrete else []

    def rows(self, steps: Any, name: str) -> np.ndarray:
        """Return this part of some steps, with shape `(T, size)`."""
        for key in self.path:
            name = f"{name}[{key!r}]"
            try:
                steps = steps[key] if isinstance(steps, _BY_PART) else [step[key] for step in steps]
            except (IndexError, KeyError, TypeError):
                raise InputError(f"{name} is missing, but the environment has it") from None
        try:
            values = np.array(steps, dtype=np.float32)
        except (TypeError, ValueError):
            raise InputError(f"{name} must be numbers, with shape {self.shape} at every step") from None
        if values.ndim == 0 or values.shape[1:] not in (self.shape, (self.size,), *[()] * (self.size == 1)):
            raise InputError(f"{name} has shape {values.shape[1:]} at each step, but the environment has {self.shape}")
        return values.reshape(len(values), self.size)

    def one_hot(self, rows: np.ndarray, name: str) -> np.ndarray:
        columns = [
            column[:, None] == np.arange(low, high + 1)
            for column, low, high in zip(rows.T, self.low, self.high, strict=True)
        ]
        if not all(column.any(axis=1).all() for column in columns):
            raise InputError(f"{name} must be whole numbers from {list(self.low)} to {list(self.high)}")
        return np.concatenate(columns, axis=1, dtype=np.float32)


@dataclass(frozen=True)
class Spaces:
    """A state is an observation's parts side by side, with keys in sorted order and discrete parts one-hot."""

    observation: tuple[Part, ...]
    action: Part

    @classmethod
    def of(cls, observation_space: spaces.Space, action_space: spaces.Space) -> "Spaces":
        (action, *others) = _parts(action_space, (), with_bounds=True)
        if others or action.path or not np.isfinite([action.low, action.high]).all():
            raise InputError(
                f"The action space is {action_space}, but must be discrete or one box with finite bounds. "
                "Register the environment with a wrapper that makes it so."
            )
        return cls(tuple(_parts(observation_space, (), with_bounds=False)), action)

    @property
    def state_size(self) -> int:
        return sum(sum(part.choices) or part.size for part in self.observation)

    def states(self, observations: Any) -> np.ndarray:
        """Return the observations of some steps with shape `(T, state_size)`."""
        columns = []
        for part in self.observation:
            rows = part.rows(observations, "`observations`")
            columns.append(part.one_hot(rows, "`observations`") if part.discrete else rows)
        if len({len(column) for column in columns}) > 1:
            raise InputError("the parts of `observations` have different numbers of steps")
        return np.concatenate(columns, axis=1)

    def to_action(self, row: np.ndarray) -> Any:
        """Return a row of numbers as the environment's `step` takes it."""
        if not self.action.discrete:
            return row.reshape(self.action.shape)
        return row.astype(np.int64).reshape(self.action.shape) if self.action.shape else int(row[0])


def _parts(space: spaces.Space, path: tuple[str | int, ...], with_bounds: bool) -> Iterator[Part]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner: Any = sorted(space.spaces.items()) if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, own in inner:
            yield from _parts(own, (*path, key), with_bounds)
    elif isinstance(space, spaces.Box):
        bounds = (_numbers(space.low), _numbers(space.high)) if with_bounds else ()
        yield Part(path, space.shape, with_bounds and not np.issubdtype(space.dtype, np.floating), *bounds)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield Part(path, np.shape(choices), True, _numbers(space.start), _numbers(space.start + choices - 1))
    elif isinstance(space, spaces.MultiBinary):
        yield Part(path, space.shape, True, _numbers(np.zeros(space.shape)), _numbers(np.ones(space.shape)))
    else:
        raise InputError(f"{space} has no fixed size. Register the environment with a wrapper that leaves it out.")


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).astype(float).tolist())
