"""Telling which kind of data a source is. Tables of episodes are read here, and environments are recorded."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, load_from_disk
from pyarrow import parquet

from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.errors import InputError, suggest
from hf_rlft.online_dt.data.dataset import EpisodeDataConfig, Logged, to_data
from hf_rlft.online_dt.data.files import MINARI_METADATA, download_minari, minari_folder, read_d4rl, read_minari
from hf_rlft.online_dt.modeling import Actor, OnlineDT
from hf_rlft.online_dt.rewards.environment import Environment, EnvSource, Spaces, names_environment
from hf_rlft.online_dt.rewards.episodes import COLUMNS, Act, Behaviour, run_episodes
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.hub_client import HUB_ID
from hf_rlft.runs.system import Data, DataReader
from hf_rlft.runs.user_code import asked_for, import_function, require_trust

logger = logging.getLogger(__name__)

_TABLES = (".parquet", ".jsonl")
_HDF5 = (".hdf5", ".h5", ".hdf")
_VERSIONED = re.compile(r"([\w.]+:)?([\w-]+/)*[\w-]+-v\d+")
_KINDS = "a D4RL .hdf5 file, a Minari dataset's folder, or a table of episodes (.parquet, .jsonl or `save_to_disk`)"
_REQUIRED = ("observations", "actions", "rewards")
_ENDINGS = ("terminations", "terminals", "dones")

# Where each row is, and the row or why it cannot be parsed.
Rows = Iterator[tuple[str, Any]]


@dataclass
class _PythonDataConfig(EpisodeDataConfig):
    """From Python, these two may be objects."""

    env_id: Any = None
    policy: Any = "random"


def load_data(source: Any, env: EnvSource | None = None, skip_invalid: bool = False, **options: Any) -> DatasetDict:
    """Return a `train` split of episodes, and `validation` and `test` splits of reset seeds.

    Args:
        source: An environment to record episodes in, as an object, a factory or an id. Or episodes, as a `Dataset` or
            a list of dicts, each with `observations`, `actions` and `rewards`. Or anything else that `--data` takes.
        env: The environment that the episodes come from, if they do not name it. An id or a factory plays several
            episodes at once. An object plays one at a time, and is never copied or closed. Without a `TimeLimit`
            wrapper, episodes are cut off at `max_episode_steps`, which is then 1,000 by default. A split loses an
            object or a factory when it is saved or filtered, so give `env` to the trainer then. A saved model acts
            without it, but `make_env`, `hf-rlft generate` and `hf-rlft evaluate` need an id.
        skip_invalid: Whether to leave out episodes that do not fit the environment, in place of refusing them.
        options: The keys of a recipe's `prepare`. `policy` may also be a model, or a function of an observation.
    """
    options |= {} if env is None else {"env_id": env}
    if isinstance(source, str | os.PathLike):
        return load_splits(replace(READER, data_config=_PythonDataConfig), os.fspath(source), skip_invalid, **options)
    config = build_config(_PythonDataConfig, options, "load_data", {})
    with asked_for(options):
        data = _read_object(source, skip_invalid, config)
    for line in data.left_out:
        logger.warning("Left out: %s", line)
    return data.splits


def _read_object(source: Any, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    if isinstance(source, gymnasium.Env) or callable(source):
        return _record(source, skip_invalid, config)
    if isinstance(source, Dataset | DatasetDict):
        return _convert(DatasetDict(train=source) if isinstance(source, Dataset) else source, skip_invalid, config)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(f"A {type(source).__name__} is no data. Give a `gymnasium.Env`, a list of episodes or a path.")
    return _from_rows(((f"Episode {index}", row) for index, row in enumerate(source)), "The list", skip_invalid, config)


def _read_path(path: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    for folder in (path, path / "data"):
        if (folder / MINARI_METADATA).is_file() and not _files(folder, but="main_data.hdf5"):
            return read_minari(folder, skip_invalid, config)
    if (path / "state.json").is_file():
        return _from_rows(_file_rows(path), path, skip_invalid, config)
    if path.is_dir():
        found = _files(path)
        if len(found) > 1:
            raise InputError(f"{path} holds several datasets: {', '.join(file.name for file in found)}. Name one.")
        path = found[0] if found else path
    if path.is_file() and path.suffix.lower() in _HDF5:
        return read_d4rl(path, skip_invalid, config)
    if path.is_file() and path.suffix.lower() in _TABLES:
        return _from_rows(_file_rows(path), path, skip_invalid, config)
    pickle = " A pickle can run code, so is never read." if path.suffix.lower() in (".pkl", ".pickle") else ""
    raise InputError(f"{path} is no data that online_dt reads.{pickle} Name {_KINDS}.")


def _read_named(name: str, skip_invalid: bool, config: EpisodeDataConfig) -> Data | None:
    """Record from an environment, or read a Minari dataset by its id."""
    if not _VERSIONED.fullmatch(name) and name not in gymnasium.registry:
        return None
    if names_environment(name):
        return _record(name, skip_invalid, config)
    if not (folder := minari_folder(name)).exists():
        if HUB_ID.fullmatch(name):
            return None
        if "/" not in name:
            raise InputError(
                f"'{name}' is no folder, Minari dataset or environment. {suggest(name, gymnasium.registry)}"
            )
        download_minari(name)
    return read_minari(folder, skip_invalid, config)


def _files(folder: Path, but: str = "") -> list[Path]:
    files = (path for path in folder.iterdir() if path.suffix.lower() in (*_HDF5, *_TABLES))
    return sorted(path for path in files if path.name != but and not path.name.startswith("."))


def _convert(splits: DatasetDict, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    if "train" not in splits and len(splits) != 1:
        raise InputError(f"The table has the splits {list(splits)}. Name the one to learn from `train`.")
    name = "train" if "train" in splits else next(iter(splits))
    data = _from_rows(_dataset_rows(splits[name], f"The '{name}' split"), "The table", skip_invalid, config)
    unused = [f"the '{other}' split, since models are measured on fresh episodes." for other in splits if other != name]
    return Data(data.splits, data.left_out + unused)


def _from_rows(rows: Rows, source: object, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    leading = []
    for place, row in rows:
        leading.append((place, row))
        if isinstance(row, dict):
            break
    if not leading:
        raise InputError(f"{source} has no rows. Give it one for each episode.")
    named = row.get("env_id") if isinstance(row, dict) else None
    # A wrong column says more than a missing environment would.
    if isinstance(first := _logged(*leading[0], named), InputError) and not skip_invalid:
        raise first
    episodes = (_logged(place, row, named) for place, row in chain(leading, rows))
    return to_data(episodes, config.environment(source, named and str(named)), source, skip_invalid, config)


def _logged(place: str, row: Any, env_id: Any) -> Logged | InputError:
    if not isinstance(row, dict):
        return row if isinstance(row, InputError) else InputError(f"{place}: write an episode as an object.")
    if missing := [column for column in _REQUIRED if column not in row]:
        return InputError(f"{place} has no `{missing[0]}`. A row is an episode, with lists named {_REQUIRED}.")
    if row.get("env_id") != env_id:
        return InputError(f"{place} is of {row.get('env_id')}, but the first row is of {env_id}. Keep to one.")
    if not isinstance(rewards := [] if row["rewards"] is None else row["rewards"], Sized):
        return InputError(f"{place} holds a single step. Group the steps, so that each row is a whole episode.")
    endings = next((row[name] for name in _ENDINGS if name in row), False)
    return Logged(place, row["observations"], row["actions"], rewards, bool(np.any(endings)))


def _dataset_rows(table: Dataset, source: object) -> Rows:
    used = [name for name in table.column_names if name in (*_REQUIRED, *_ENDINGS, "env_id")]
    for number, row in enumerate(table.select_columns(used or table.column_names).with_format(None)):
        yield f"{source}, row {number}", row


def _file_rows(path: Path) -> Rows:
    try:
        if path.is_dir():
            yield from _dataset_rows(load_from_disk(str(path)), path)
        elif path.suffix.lower() == ".jsonl":
            yield from read_json_rows(path)
        else:
            rows = (row for batch in parquet.ParquetFile(path).iter_batches(batch_size=16) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read ({error}). Save or copy it again.") from None


def _record(source: EnvSource, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    """Play `config.episodes` episodes, from the reset seeds 0, 1, 2 and so on."""
    environment = config.environment(source, source)
    episodes = run_episodes(environment, range(config.episodes), *_behaviour(config.policy, environment))
    return to_data(episodes, environment, environment.id, skip_invalid, config, is_recorded=True)


def _behaviour(policy: Any, environment: Environment) -> tuple[Behaviour, int]:
    """Also returns how many episodes it can play at once."""
    # What `hf_rlft.load` returns holds its model.
    model = getattr(policy, "model", policy)
    if policy == "random":
        return lambda seeds: _at_random(environment.spaces, seeds), 16
    if isinstance(policy, str) and ":" in policy and not policy[1:].startswith((":\\", ":/")):
        require_trust(policy)
        policy = import_function(policy)
    if isinstance(policy, str | os.PathLike):
        saved = find_model(os.fspath(policy))
        model = OnlineDT.from_pretrained(saved.folder) if saved.system == OnlineDT.system else None
    elif callable(policy) and not isinstance(model, OnlineDT):
        # One at a time, since a user's function may keep a state.
        return lambda seeds: _by_function(policy, environment.spaces), 1
    if not isinstance(model, OnlineDT) or model.environment.spaces != environment.spaces:
        name = policy if isinstance(policy, str) else f"this {type(policy).__name__}"
        raise InputError(f"prepare.policy: {name} cannot act in {environment.id}. Name a model that was trained there.")
    return lambda seeds: Actor(model.eval(), len(seeds), model.config.eval_rtg, seeds), 16


def _at_random(spaces: Spaces, seeds: Sequence[int]) -> Act:
    generators = [np.random.default_rng(seed).spawn(1)[0] for seed in seeds]
    low, high = np.array(spaces.action.low), np.array(spaces.action.high) + spaces.action.discrete

    def act(rows: list[int], *seen: Any) -> np.ndarray:
        draws = np.array([generators[row].uniform(low, high) for row in rows])
        return (np.floor(draws) if spaces.action.discrete else draws).astype(np.float32)

    return act


def _by_function(function: Callable[[Any], Any], spaces: Spaces) -> Act:
    def act(rows: list[int], observations: list[Any], *seen: Any) -> np.ndarray:
        chosen = [function(observation) for observation in observations]
        try:
            actions = spaces.action.rows(chosen, "its action")
            if spaces.action.discrete:
                spaces.action.one_hot(actions, "its action")
            elif not np.isfinite(actions).all():
                raise InputError("its action is NaN or infinite")
        except InputError as error:
            name = getattr(function, "__name__", function)
            raise InputError(f"prepare.policy, {name}: {error}. Return an action of the environment.") from None
        # What is stored is what the environment is given.
        return actions.clip(spaces.action.low, spaces.action.high).astype(np.float32)

    return act


def _drifting_cartpole() -> DatasetDict:
    """Return the demo's data: CartPole, played by a controller with a flaw."""
    # The gains are on the pole's angle and its rate, and never on the cart. The controller holds the pole `lean` from
    # upright, so the cart speeds up and leaves the track, with or without the noise.
    gains, lean, generator = np.array([0.0, 0.0, 20.0, 3.0]), 0.12, np.random.default_rng(0).spawn(1)[0]

    def act(rows: list[int], observations: Any, states: np.ndarray, rewards: Any) -> np.ndarray:
        pushes = states @ gains - gains[2] * lean + generator.logistic(size=len(rows))
        return (pushes > 0).astype(np.float32)[:, None]

    environment = Environment.describe("CartPole-v1")
    episodes = run_episodes(environment, range(100), lambda seeds: act, at_once=100)
    return to_data(episodes, environment, environment.id, False, EpisodeDataConfig(), is_recorded=True).splits


READER = DataReader(
    name="online_dt",
    data_config=EpisodeDataConfig,
    built_in_data={"drifting_cartpole": _drifting_cartpole},
    read_raw=_read_path,
    columns=tuple(COLUMNS),
    convert=_convert,
    read_named=_read_named,
)
