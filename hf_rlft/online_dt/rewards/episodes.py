"""Episodes: playing them, and reading them from a split.

A row of the `train` split is a logged episode. A row of `validation` or `test` is a seed to play from.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from datasets import Dataset, Features, List, Value

from hf_rlft.errors import InputError
from hf_rlft.online_dt.rewards.environment import Environment

# Reset seeds, in ranges that never meet. Recording counts up from 0, and all fit a 32-bit integer.
FIRST_HELD_OUT = {"validation": 1_000_000_000, "test": 1_100_000_000}
EXPLORATION_SEEDS = (1_200_000_000, 2**31)

ARRAYS = ("states", "actions", "rewards")
# An episode's arrays are flat, step after step: Arrow reads nested lists a row at a time, in Python.
COLUMNS = Features(
    {name: List(Value("float32")) for name in ARRAYS}
    | {"terminated": Value("bool"), "seed": Value("uint64"), "environment": Value("string")}
)

# Takes which episodes are still going, their observations, their states and their last rewards. Returns their actions.
Act = Callable[[list[int], list[Any], np.ndarray, np.ndarray], np.ndarray]
# Takes the seeds of some episodes, and returns what acts in them.
Behaviour = Callable[[Sequence[int]], Act]


@dataclass(frozen=True)
class Episode:
    """The arrays of one episode.

    It holds rewards, never the returns that a policy was told to aim for. That is the hindsight relabelling.

    Attributes:
        states: Shape `(T, S)`, not standardised.
        actions: Shape `(T, A)`, in the environment's units.
        rewards: Shape `(T,)`.
        terminated: Whether the task ended. If not, time ran out.
        seed: What the environment was reset with, if that is known.
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool = False
    seed: int | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def total_reward(self) -> float:
        return float(self.rewards.sum(dtype=np.float64))

    @property
    def returns_to_go(self) -> np.ndarray:
        return self.rewards[::-1].cumsum(dtype=np.float64)[::-1].astype(np.float32)

    def require_finite(self, place: str) -> None:
        for name, values in {"observations": self.states, "actions": self.actions, "rewards": self.rewards}.items():
            if not np.isfinite(values).all():
                step = np.argwhere(~np.isfinite(values))[0, 0]
                raise InputError(f"{place}: `{name}` is NaN or infinite at step {step}. Mend or remove the episode.")


def run_episodes(
    environment: Environment, seeds: Sequence[int], behaviour: Behaviour, at_once: int
) -> Iterator[Episode]:
    """Play an episode from each reset seed. A user's object is never copied, so it plays them in turn."""
    at_once = 1 if isinstance(environment.source, gymnasium.Env) else at_once
    for start in range(0, len(seeds), at_once):
        batch = seeds[start : start + at_once]
        yield from _run_together(environment, batch, behaviour(batch))


def _run_together(environment: Environment, seeds: Sequence[int], act: Act) -> list[Episode]:
    """Gymnasium's vector environments cannot leave out one that has finished, so these are stepped from a list."""
    spaces, rows = environment.spaces, list(range(len(seeds)))
    steps: list[list[tuple[np.ndarray, np.ndarray, float]]] = [[] for _ in seeds]
    terminated = [False] * len(seeds)
    with ExitStack() as stack:
        envs = [stack.enter_context(environment.make()) for _ in seeds]
        observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
        rewards = [0.0] * len(seeds)
        while rows:
            shown = [observations[row] for row in rows]
            states = spaces.states(shown)
            _require_finite(states, environment)
            actions, going = act(rows, shown, states, np.array([rewards[row] for row in rows])), []
            for row, state, action in zip(rows, states, actions, strict=True):
                # A copy, since an environment may change its action in place.
                observations[row], reward, ended, truncated, _ = envs[row].step(spaces.to_action(action.copy()))
                rewards[row], terminated[row] = float(reward), bool(ended)
                steps[row].append((state, action, rewards[row]))
                if not (ended or truncated):
                    going.append(row)
            _require_finite(rewards, environment)
            rows = going
    arrays = ([np.array(column, np.float32) for column in zip(*taken, strict=True)] for taken in steps)
    return [Episode(s, a, r, ended, seed) for (s, a, r), ended, seed in zip(arrays, terminated, seeds, strict=True)]


def _require_finite(values: Any, environment: Environment) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"{environment.id} gave an observation or a reward that is NaN or infinite. Fix it there.")


def environment_of(split: Dataset) -> Environment:
    if not set(COLUMNS) <= set(getattr(split, "features", ())):
        raise InputError('This is not a split from `load_data`. Use `load_data(episodes, env=...)["train"]`.')
    # `load_data` leaves the whole description there, with the object or the factory that a column cannot hold.
    if hasattr(split, "environment"):
        return split.environment
    descriptions = set(split.with_format("arrow")["environment"].to_pylist())
    if len(descriptions) != 1:
        raise InputError(
            f"A split's rows must be of one environment, but are of {len(descriptions)}. Prepare it again."
        )
    return Environment.from_json(descriptions.pop())


def episodes_of(split: Dataset) -> list[Episode]:
    """The arrays are views of the table, which stays on the disk."""
    spaces, table, episodes = environment_of(split).spaces, split.with_format("arrow")[:], []
    columns = zip(*(table[name] for name in (*ARRAYS, "terminated", "seed")), strict=True)
    for number, (*arrays, terminated, seed) in enumerate(columns):
        place = f"Row {number} of the prepared data"
        states, actions, rewards = (array.values.to_numpy(zero_copy_only=False) for array in arrays)
        steps = len(rewards)
        if not steps or (len(states), len(actions)) != (steps * spaces.state_size, steps * spaces.action.size):
            raise InputError(f"{place} does not fit its environment. Run `hf-rlft prepare` again.")
        episode = Episode(
            states.reshape(steps, -1), actions.reshape(steps, -1), rewards, terminated.as_py(), seed.as_py()
        )
        episode.require_finite(place)
        episodes.append(episode)
    return episodes


def best_episodes(split: Dataset, count: int | None = None) -> Dataset:
    """Return the `count` rows with the highest returns, or else all rows, in order of rising return."""
    order = np.argsort([episode.total_reward for episode in episodes_of(split)], kind="stable")
    best = split.select(order[-(count or len(order)) :], keep_in_memory=True)
    best.environment = environment_of(split)
    return best


def lasting_return(episodes: Sequence[Episode], limit: int) -> float:
    """Return what the best episode would have earned by the time limit, at what a further step is worth in the data.

    Where longer episodes earn no more, as when they end at a goal, that is its own return.
    """
    returns, lengths = np.array([(episode.total_reward, len(episode)) for episode in episodes]).T
    best, slope = returns.argmax(), np.polyfit(lengths, returns, 1)[0] if lengths.std() else 0.0
    # No more than its own typical step, which is nothing where the reward comes at a goal.
    worth = np.clip(slope, 0, max(np.median(episodes[best].rewards), 0))
    return float(returns[best] + worth * max(limit - lengths[best], 0))


def seeds_of(split: Dataset, wanted: int, key: str) -> list[int]:
    if wanted > len(split):
        raise InputError(
            f"{key} is {wanted}, but the split has {len(split)} seeds. Lower it, or raise `prepare.held_out_episodes`."
        )
    seeds = split.with_format("arrow")["seed"][:wanted].to_pylist()
    # Logged episodes may not say theirs.
    return [number if seed is None else seed for number, seed in enumerate(seeds)]
