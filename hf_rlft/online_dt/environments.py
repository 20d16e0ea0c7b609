"""An environment as data and models describe it, and making one from that."""

import json
import sys
import warnings
from dataclasses import asdict, dataclass
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium
from pydantic import TypeAdapter, ValidationError

from hf_rlft.data.storage import FORMAT_VERSION, check_version
from hf_rlft.errors import InputError, suggest
from hf_rlft.online_dt.spaces import Spaces
from hf_rlft.runs.user_code import require_trust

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


@dataclass(frozen=True)
class Environment:
    """
    Attributes:
        reference_scores: The returns that count as 0 and 100, if any are known.
    """

    id: str
    kwargs: dict[str, Any]
    max_episode_steps: int
    spaces: Spaces
    reference_scores: tuple[float, float] | None

    @classmethod
    def describe(
        cls,
        id: str,
        kwargs: dict[str, Any] | None = None,
        max_episode_steps: int | None = None,
        reference_scores: tuple[float, float] | None = None,
    ) -> "Environment":
        # Through JSON, as they will be stored.
        kwargs = json.loads(json.dumps({key: value for key, value in (kwargs or {}).items() if key != "render_mode"}))
        with _make(id, kwargs, max_episode_steps) as env:
            spec: Any = env.spec
            spaces = Spaces.of(env.observation_space, env.action_space)
        if spec.max_episode_steps is None:
            raise InputError(f"{id} has no time limit, so an episode might never end. Set `prepare.max_episode_steps`.")
        module, colon, _ = id.rpartition(":")
        scores = reference_scores or (None if spec.namespace else _D4RL_SCORES.get(spec.name.partition("_")[0]))
        return cls(module + colon + spec.id, kwargs, spec.max_episode_steps, spaces, scores)

    @classmethod
    def from_json(cls, text: str) -> "Environment":
        try:
            content = json.loads(text)
            check_version(content.pop("format_version", None), "The description of the environment")
            return _ADAPTER.validate_python(content)
        except (AttributeError, TypeError, json.JSONDecodeError, ValidationError):
            raise InputError("The description of the environment is damaged. Make the data or model again.") from None

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    def make(self, **kwargs: Any) -> gymnasium.Env:
        env = _make(self.id, self.kwargs | kwargs, self.max_episode_steps)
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


def uses_mujoco(env: gymnasium.Env) -> bool:
    return type(getattr(env.unwrapped, "model", None)).__name__ == "MjModel"


def names_environment(name: str) -> bool:
    """Whether a name is to be taken for an environment's id."""
    return name in gymnasium.registry or name.startswith(_ROBOTICS) or ":" in name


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
