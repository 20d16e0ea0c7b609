"""D4RL's HDF5 files, and Minari's datasets by id or by folder."""

import io
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from accelerate.utils import patch_environment
from filelock import FileLock
from huggingface_hub import constants
from minari.storage import get_dataset_path

from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.dataset import EpisodeDataConfig, Logged, to_data
from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")
_BLOCK = 65_536

MINARI_METADATA = "metadata.json"
# Where a download is made, under Minari's root. Minari does not list hidden folders.
_STAGING = ".hf-rlft-download"
_WAY_OUT = "Copy it again. If it is a download that was cut short, move {} away, and name its id to download it anew."
# Minari checks much of a file with `assert`.
_DAMAGE = (AssertionError, AttributeError, KeyError, OSError, TypeError, ValueError)


def read_d4rl(path: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    """Read flat arrays with a row for each step, and episodes back to back."""
    try:
        # Room for the compressed chunks that consecutive episodes share.
        file = h5py.File(path, "r", rdcc_nbytes=64 * 2**20)
    except OSError as error:
        raise InputError(f"{path} cannot be read as HDF5 ({error}). Download or copy it again.") from None
    with file:
        _check_layout(file, path)
        named = file.attrs.get("env_id")
        environment = config.environment(path, named.decode() if isinstance(named, bytes) else named and str(named))
        episodes = _d4rl_episodes(file, path, environment.max_episode_steps)
        return to_data(episodes, environment, path, skip_invalid, config)


def _check_layout(file: h5py.File, path: Path) -> None:
    for name in (*_REQUIRED, *(name for name in _OPTIONAL if name in file)):
        array = file.get(name)
        if not isinstance(array, h5py.Dataset) or not array.shape or array.dtype.kind not in "biuf":
            advice = "Name the folder of a Minari dataset." if "episode_0" in file else f"It needs {_REQUIRED}."
            raise InputError(f"{path} has no array of numbers named `{name}`, so is not in D4RL's layout. {advice}")
        if len(array) != len(file["observations"]):
            raise InputError(
                f"{path}: `{name}` has {len(array)} rows, but `observations` has {len(file['observations'])}. "
                "Give every array a row for each step."
            )


def _d4rl_episodes(file: h5py.File, path: Path, time_limit: int) -> Iterator[Logged]:
    terminals = _flags(file, "terminals", path)
    ends = terminals | _resets(file)
    if "timeouts" in file:
        ends |= _flags(file, "timeouts", path)
    # The last episode may be unfinished.
    ends[-1:] = True
    if (ends[1:] & ends[:-1]).sum() > ends.sum() / 2:
        logger.warning("%s: most episodes have one step. `prepare.min_episode_length: 2` leaves those out.", path)
    arrays = [file[name] for name in ("observations", "actions", "rewards")]
    for first, end in pairwise([0, *(np.flatnonzero(ends) + 1).tolist()]):
        for start, stop in pairwise([*range(first, end, end if "timeouts" in file else time_limit), end]):
            place = f"{path}, the episode in rows {start} to {stop - 1}"
            observations, actions, rewards = (_read(array, start, stop, path) for array in arrays)
            yield Logged(place, observations, actions, rewards, bool(terminals[stop - 1]))


def _flags(file: h5py.File, name: str, path: Path) -> np.ndarray:
    flags = _read(file[name], 0, len(file[name]), path)
    if flags.size != len(flags) or not np.isin(flags, (0, 1)).all():
        raise InputError(f"{path}: `{name}` must be true or false in each row. Mend the file.")
    return flags.reshape(-1).astype(bool)


def _resets(file: h5py.File) -> np.ndarray:
    """Mark each row whose next observation is not the next row's, since some files have resets with no flag."""
    observations, following = file["observations"], file.get("next_observations")
    resets = np.zeros(len(observations), bool)
    if following is None or following.shape != observations.shape:
        return resets
    for start in range(0, len(resets) - 1, _BLOCK):
        stop = min(start + _BLOCK, len(resets) - 1)
        pair = _read(following, start, stop, file.filename), _read(observations, start + 1, stop + 1, file.filename)
        # NaN compares as no reset, and is refused with its episode.
        resets[start:stop] = (abs(np.subtract(*pair, dtype=np.float32)) > 1e-5).reshape(stop - start, -1).any(axis=1)
    return resets


def _read(array: Any, start: int, stop: int, path: object) -> np.ndarray:
    try:
        return array[start:stop]
    except OSError as error:
        raise InputError(f"{path}: `{array.name[1:]}` is damaged ({error}). Download or copy the file again.") from None


def minari_folder(dataset_id: str) -> Path:
    return Path(get_dataset_path(dataset_id)) / "data"


def download_minari(dataset_id: str) -> None:
    """Download beside Minari's datasets and then move in, since Minari takes any folder it finds for a whole one."""
    root = get_dataset_path()
    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        with FileLock(root / f"{_STAGING}.lock"):
            # Another process may have downloaded it while this one waited.
            if not minari_folder(dataset_id).exists():
                _download_through(root / _STAGING, dataset_id)
    except Exception as error:
        raise InputError(
            f"'{dataset_id}' is not a folder, nor a Minari dataset that is here or can be downloaded ({error}). "
            "Try again if the connection broke. `minari list remote` shows the ids."
        ) from None


def _download_through(staging: Path, dataset_id: str) -> None:
    logger.info("Downloading %s to %s.", dataset_id, staging.parent)
    # A process that was killed could not clear it.
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        # Minari would print that the dataset lies in the staging folder.
        with patch_environment(MINARI_DATASETS_PATH=str(staging)), redirect_stdout(io.StringIO()):
            minari.download_dataset(dataset_id)
        _move_new(staging, staging.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _move_new(source: Path, target: Path) -> None:
    """Move in what `target` lacks. A dataset's `data` arrives in one step, or not at all if there is one already."""
    for path in source.iterdir():
        if not (place := target / path.name).exists():
            path.rename(place)
        elif path.is_dir() and path.name != "data":
            _move_new(path, place)


def read_minari(folder: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    if not (path := folder / MINARI_METADATA).is_file():
        raise InputError(f"{path} is missing. {_WAY_OUT.format(folder)}")
    try:
        metadata = json.loads(read_text(path))
        # Without them, Minari would import whatever the file names as its entry point, to ask that.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InputError(f"{path} does not describe its spaces. Save the dataset again with Minari 0.5 or later.")
        environment, dataset = _minari_environment(metadata, path, config), minari.MinariDataset(folder)
    except InputError:
        raise
    except (*_DAMAGE, ImportError) as error:
        raise InputError(f"{folder} cannot be read by Minari ({error!r}). {_WAY_OUT.format(folder)}") from None
    return to_data(_minari_episodes(dataset, folder), environment, folder, skip_invalid, config)


def _minari_environment(metadata: dict[str, Any], path: Path, config: EpisodeDataConfig) -> Environment:
    """Only the id and the arguments are used. `recover_environment` would import the entry points too."""
    spec = json.loads(metadata.get("eval_env_spec") or metadata.get("env_spec") or "{}")
    if spec.get("additional_wrappers") and not config.env_id:
        names = ", ".join(wrapper["name"] for wrapper in spec["additional_wrappers"])
        raise InputError(
            f"{path}: the episodes were recorded through wrappers ({names}), which a file may not ask for. In "
            f"`prepare.env_id`, name an environment that is registered with them, or {spec['id']} to do without."
        )
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    scores = (float(low), float(high)) if low is not None and high is not None and low < high else None
    kwargs, recorded_with = spec.get("kwargs") or {}, json.loads(metadata.get("env_spec") or "{}").get("kwargs") or {}
    if kwargs.get("maze_map") and recorded_with.get("maze_map"):
        kwargs["maze_map"] = _maze_of_the_data(kwargs["maze_map"], recorded_with["maze_map"], path)
    return config.environment(path, spec.get("id"), kwargs, spec.get("max_episode_steps"), scores)


def _maze_of_the_data(for_evaluation: list[list[Any]], recorded: list[list[Any]], path: Path) -> list[list[Any]]:
    """Return a map with the recorded walls. Minari's U-maze for evaluation is turned by 180°.

    See https://github.com/Farama-Foundation/Minari/issues/304.
    """

    def walls(maze: list[list[Any]]) -> list[list[bool]]:
        return [[cell == 1 for cell in row] for row in maze]

    # These also mark the start and the goal, which the recorded map may not.
    for maze in (for_evaluation, [row[::-1] for row in reversed(for_evaluation)]):
        if walls(maze) == walls(recorded):
            return maze
    logger.warning("%s: the maze for evaluation has other walls than the recorded one, which is used instead.", path)
    return recorded


def _minari_episodes(dataset: minari.MinariDataset, folder: Path) -> Iterator[Logged]:
    try:
        notes = dataset.storage.get_episode_metadata(dataset.episode_indices)
        for episode, noted in zip(dataset.iterate_episodes(), notes, strict=True):
            steps = (episode.observations, episode.actions, episode.rewards)
            yield Logged(f"{folder}, episode {episode.id}", *steps, any(episode.terminations[-1:]), noted.get("seed"))
    except _DAMAGE as error:
        raise InputError(f"{folder}: an episode cannot be read ({error!r}). {_WAY_OUT.format(folder)}") from None
