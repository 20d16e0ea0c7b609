"""The prepared table. A row of `train` is a logged episode; one of `validation` or `test` is a seed to play from."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict, Features, List, Value

from hf_rlft.data.splits import stream_to_dataset
from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.checking import Checker, Logged, require_finite
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.environments import Environment
from hf_rlft.online_dt.episodes import Episode
from hf_rlft.online_dt.seeds import FIRST_HELD_OUT
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data

# An episode's arrays are flat, step after step: Arrow reads nested lists a row at a time, in Python.
_ARRAYS = ("states", "actions", "rewards")
COLUMNS = Features(
    {
        **{name: List(Value("float32")) for name in _ARRAYS},
        "terminated": Value("bool"),
        "seed": Value("uint64"),
        "environment": Value("string"),
    }
)


def to_data(
    episodes: Iterable[Logged | Episode | InputError],
    environment: Environment,
    source: object,
    skip_invalid: bool,
    config: EpisodeDataConfig,
) -> Data:
    checker, description, used = Checker(environment, config, skip_invalid), environment.to_json(), set()

    def rows(episodes: Iterable[Episode]) -> Iterator[dict[str, Any]]:
        for episode in episodes:
            used.add(episode.seed)
            arrays = {name: getattr(episode, name).ravel() for name in _ARRAYS}
            yield vars(episode) | arrays | {"environment": description}

    checked = checker(track(episodes, "Episodes"))
    if (first := next(checked, None)) is None:
        raise InputError(f"{source} has no episode to learn from. {' '.join(checker.left_out[:1])}".strip())
    splits, nothing = {"train": stream_to_dataset(rows(chain([first], checked)), COLUMNS)}, np.zeros(0, np.float32)
    for split, start in FIRST_HELD_OUT.items():
        seeds = islice((seed for seed in count(start) if seed not in used), config.held_out_episodes)
        splits[split] = stream_to_dataset(
            rows(Episode(nothing, nothing, nothing, seed=seed) for seed in seeds), COLUMNS
        )
    return Data(DatasetDict(splits), checker.left_out)


def environment_of(split: Dataset) -> Environment:
    descriptions = set(split.with_format("arrow")["environment"].to_pylist())
    if len(descriptions) != 1:
        raise InputError(
            f"A split's rows must be of one environment, but are of {len(descriptions)}. Prepare it again."
        )
    return Environment.from_json(descriptions.pop())


def episodes_of(split: Dataset) -> list[Episode]:
    """The arrays are views of the table, which stays on the disk."""
    spaces, table, episodes = environment_of(split).spaces, split.with_format("arrow")[:], []
    columns = zip(*(table[name] for name in (*_ARRAYS, "terminated", "seed")), strict=True)
    for number, (*arrays, terminated, seed) in enumerate(columns):
        place = f"Row {number} of the prepared data"
        states, actions, rewards = (own.values.to_numpy(zero_copy_only=False) for own in arrays)
        steps = len(rewards)
        if not steps or (len(states), len(actions)) != (steps * spaces.state_size, steps * spaces.action.size):
            raise InputError(f"{place} does not fit its environment. Run `hf-rlft prepare` again.")
        episode = Episode(
            states.reshape(steps, -1), actions.reshape(steps, -1), rewards, terminated.as_py(), seed.as_py()
        )
        require_finite(episode, place)
        episodes.append(episode)
    return episodes


def seeds_of(split: Dataset, wanted: int, key: str) -> list[int]:
    if wanted > len(split):
        raise InputError(
            f"{key} is {wanted}, but the split has {len(split)} seeds. Lower it, or raise `prepare.held_out_episodes`."
        )
    seeds = split.with_format("arrow")["seed"][:wanted].to_pylist()
    # Logged episodes may not say theirs.
    return [number if seed is None else seed for number, seed in enumerate(seeds)]
