"""An environment as data and models describe it, and making one from that.

Its spaces are plain data, so a model acts without its environment. Unlike `gymnasium.spaces.flatten`, they turn many
steps into rows of numbers at once, and say what does not fit.
"""

import json
import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from pydantic import TypeAdapter, ValidationError

from hf_rlft.data.storage import FORMAT_VERSION, check_version
from hf_rlft.errors import InputError, suggest
from hf_rlft.runs.user_code import require_trust

logger = logging.getLogger(__name__)

# An id, an object, or a factory: a function or a class that makes a new object at each call.
EnvSource = str | gymnasium.Env | Callable[[], gymnasium.Env]

# The returns of a random policy and of an expert, which D4RL scores as 0 and 100.
_D4RL_SCORES = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
    "AntMaze": (0.0, 1.0),
}
# Minari's own data names these with no module.
_ROBOTICS = ("AntMaze", "PointMaze", "AdroitHand", "FrankaKitchen")
# The paper's, for an object that states none.
_TIME_LIMIT = 1000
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
                "Give the environment a wrapper that makes it so."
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
        for key, part in inner:
            yield from _parts(part, (*path, key), with_bounds)
    elif isinstance(space, spaces.Box):
        bounds = (_numbers(space.low), _numbers(space.high)) if with_bounds else ()
        yield Part(path, space.shape, with_bounds and not np.issubdtype(space.dtype, np.floating), *bounds)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
        yield Part(path, np.shape(choices), True, _numbers(space.start), _numbers(space.start + choices - 1))
    elif isinstance(space, spaces.MultiBinary):
        yield Part(path, space.shape, True, _numbers(np.zeros(space.shape)), _numbers(np.ones(space.shape)))
    else:
        raise InputError(f"{space} has no fixed size. Give the environment a wrapper that leaves it out.")


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).astype(float).tolist())


@dataclass(frozen=True)
class Environment:
    """What data and models store about an environment. `describe` makes one.

    Attributes:
        id: A Gymnasium id, or `<ClassName>` for an environment that no id makes.
        reference_scores: The returns that count as 0 and 100, if any are known.
        source: The object or the factory that was described. It is never stored.
    """

    id: str
    kwargs: dict[str, Any]
    max_episode_steps: int
    spaces: Spaces
    reference_scores: tuple[float, float] | None
    source: Any = field(default=None, compare=False)

    @classmethod
    def describe(
        cls,
        source: EnvSource,
        kwargs: dict[str, Any] | None = None,
        max_episode_steps: int | None = None,
        reference_scores: tuple[float, float] | None = None,
        default_limit: int | None = None,
    ) -> "Environment":
        """`kwargs` go with an id. `default_limit` is for an environment that has no time limit."""
        if isinstance(source, str):
            with _make(source, _storable(kwargs or {}), max_episode_steps) as env:
                spec: Any = env.spec
            module, colon, _ = source.rpartition(":")
            id, limit, live = module + colon + spec.id, spec.max_episode_steps or default_limit, None
            if limit is None:
                raise InputError(
                    f"{source} has no time limit, so an episode might never end. Set `prepare.max_episode_steps`."
                )
        else:
            if kwargs:
                raise InputError("`env_kwargs` go with an id. Give them to the object or the factory yourself.")
            env, live = _try_out(source)
            spec = _faithful_spec(env)
            id, kwargs = (spec.id, spec.kwargs) if spec else (f"<{type(env.unwrapped).__name__}>", {})
            stated = env.has_wrapper_attr("_max_episode_steps") and env.get_wrapper_attr("_max_episode_steps")
            if not (limit := max_episode_steps or stated or default_limit):
                logger.warning("%s states no time limit, so `max_episode_steps` is %d.", id, limit := _TIME_LIMIT)
        known = _D4RL_SCORES.get(spec.name.partition("_")[0]) if spec and not spec.namespace else None
        layout = Spaces.of(env.observation_space, env.action_space)
        return cls(id, _storable(kwargs or {}), int(limit), layout, reference_scores or known, live)

    @classmethod
    def from_json(cls, text: str) -> "Environment":
        try:
            content = json.loads(text)
            check_version(content.pop("format_version", None), "The description of the environment")
            return _ADAPTER.validate_python(content | {"source": None})
        except (AttributeError, TypeError, json.JSONDecodeError, ValidationError):
            raise InputError("The description of the environment is damaged. Make the data or model again.") from None

    def to_json(self) -> str:
        stored = {name: value for name, value in vars(self).items() if name != "source"}
        return json.dumps({"format_version": FORMAT_VERSION, **stored}, default=asdict)

    def __deepcopy__(self, memo: Any) -> "Environment":
        # Datasets and models are copied with their attributes, and a user's object may not allow that.
        return self

    def make(self, **kwargs: Any) -> gymnasium.Env:
        if self.source is None or kwargs:
            env = _make(self.id, self.kwargs | kwargs, self.max_episode_steps)
        elif isinstance(self.source, gymnasium.Env):
            env = _Borrowed(self.source, self.max_episode_steps)
        else:
            env = TimeLimit(self.source(), self.max_episode_steps)
        if Spaces.of(env.observation_space, env.action_space) != self.spaces:
            raise InputError(
                f"{self.id} has other spaces here than where the data was prepared: {env.observation_space} and "
                f"{env.action_space}. Install the version of its package that was used then."
            )
        return env

    def normalize(self, returns: Any) -> Any:
        low, high = self.reference_scores or (float("nan"),) * 2
        return 100 * (returns - low) / (high - low)

    def versions(self) -> str:
        with self.make() as env:
            packages = ["gymnasium", *["mujoco"] * uses_mujoco(env)]
        return ", ".join(f"{package} {version(package)}" for package in packages)


_ADAPTER = TypeAdapter(Environment)


class _Borrowed(TimeLimit):
    def close(self) -> None:
        """A user's object stays open."""


def uses_mujoco(env: gymnasium.Env) -> bool:
    return type(getattr(env.unwrapped, "model", None)).__name__ == "MjModel"


def names_environment(name: str) -> bool:
    """Whether a name is to be taken for an environment's id."""
    return name in gymnasium.registry or name.startswith(_ROBOTICS) or ":" in name


def _storable(kwargs: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({key: value for key, value in kwargs.items() if key != "render_mode"}))


def _try_out(source: Any) -> tuple[gymnasium.Env, Any]:
    """Return an environment to read the spaces of, and the object or the factory to play in."""
    env = source() if callable(source) and not isinstance(source, gymnasium.Env) else source
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"{env!r} is not a `gymnasium.Env`. Give one, a function that makes one, or an id.")
    # `lambda: env` looks like a factory, but its episodes would all step the same object.
    if env is source or (other := source()).unwrapped is env.unwrapped:
        return env, env
    other.close()
    env.close()
    return env, source


def _faithful_spec(env: gymnasium.Env) -> Any:
    """Return the object's spec, if its id and its arguments can be stored and would make it again."""
    spec: Any = env.spec
    if getattr(spec, "id", None) not in gymnasium.registry or spec.additional_wrappers:
        return None
    return spec if all(isinstance(value, str | int | float | None) for value in spec.kwargs.values()) else None


def _make(id: str, kwargs: dict[str, Any], max_episode_steps: int | None) -> gymnasium.Env:
    name = _register(id)
    try:
        with warnings.catch_warnings():
            # Data fits the version that it was recorded on, however old.
            warnings.filterwarnings("ignore", message=".*is out of date")
            return gymnasium.make(name, max_episode_steps=max_episode_steps, disable_env_checker=True, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise InputError(f"{id}: {error} `pip install 'hf-rlft[online-dt]'` covers MuJoCo.") from None
    except Exception as error:
        raise InputError(
            f"{id} cannot be made with arguments {kwargs} ({error}). Check `prepare.env_id` and `prepare.env_kwargs`."
        ) from None


def _register(id: str) -> str:
    """Return an id with no module in it, which Gymnasium would import unasked."""
    module, _, name = id.rpartition(":")
    if name.startswith("<"):
        raise InputError(
            f"{id} was given as an object or a factory, which no file holds. Make it yourself, and give it to a "
            "trainer as `env=`. For the command, register it and name its id as the data."
        )
    if name.startswith("GymV2"):
        raise InputError(f"{name} imports whatever its arguments name. Register the environment under its own id.")
    if name not in gymnasium.registry and (module or name.startswith(_ROBOTICS)):
        if module:
            require_trust(id)
            if str(Path.cwd()) not in sys.path:
                sys.path.append(str(Path.cwd()))
        try:
            import_module(module or "gymnasium_robotics")
        except ImportError as error:
            advice = "Run from the folder that holds it." if module else "Run `pip install gymnasium-robotics`."
            raise InputError(f"{id} needs a module that cannot be imported ({error}). {advice}") from None
    if name not in gymnasium.registry:
        raise InputError(
            f"There is no environment '{name}'. {suggest(name, gymnasium.registry)} "
            "Name one of another package as `module:Id-v0` in `prepare.env_id`."
        )
    return name
