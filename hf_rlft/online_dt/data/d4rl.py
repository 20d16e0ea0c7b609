"""D4RL's HDF5 files: flat arrays with a row for each step, and episodes back to back."""

import logging
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.checking import Logged
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.rows import to_data
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")
_BLOCK = 65_536


def read_d4rl(path: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    try:
        # Room for the compressed chunks that consecutive episodes share.
        file = h5py.File(path, "r", rdcc_nbytes=64 * 2**20)
    except OSError as error:
        raise InputError(f"{path} cannot be read as HDF5 ({error}). Download or copy it again.") from None
    with file:
        _check_layout(file, path)
        named = file.attrs.get("env_id")
        environment = config.environment(path, named.decode() if isinstance(named, bytes) else named and str(named))
        return to_data(_episodes(file, path, environment.max_episode_steps), environment, path, skip_invalid, config)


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


def _episodes(file: h5py.File, path: Path, time_limit: int) -> Iterator[Logged]:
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
