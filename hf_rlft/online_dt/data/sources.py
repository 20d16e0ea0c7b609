"""Telling which kind of data a path or a name is."""

import re
from pathlib import Path

import gymnasium

from hf_rlft.errors import InputError, suggest
from hf_rlft.online_dt.data import minari_sets, tables
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.d4rl import read_d4rl
from hf_rlft.online_dt.data.recording import record
from hf_rlft.online_dt.environments import names_environment
from hf_rlft.runs.data import HUB_ID
from hf_rlft.runs.system import Data

_HDF5 = (".hdf5", ".h5", ".hdf")
_VERSIONED = re.compile(r"([\w.]+:)?([\w-]+/)*[\w-]+-v\d+")
_KINDS = "a D4RL .hdf5 file, a Minari dataset's folder, or a table of episodes (.parquet, .jsonl or `save_to_disk`)"


def read_raw(path: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    for folder in (path, path / "data"):
        if (folder / minari_sets.METADATA).is_file() and not _files(folder, but="main_data.hdf5"):
            return minari_sets.read_minari(folder, skip_invalid, config)
    if (path / "state.json").is_file():
        return tables.read_episodes(path, skip_invalid, config)
    if path.is_dir():
        found = _files(path)
        if len(found) > 1:
            raise InputError(f"{path} holds several datasets: {', '.join(own.name for own in found)}. Name one.")
        path = found[0] if found else path
    if path.is_file() and path.suffix.lower() in _HDF5:
        return read_d4rl(path, skip_invalid, config)
    if path.is_file() and path.suffix.lower() in tables.SUFFIXES:
        return tables.read_episodes(path, skip_invalid, config)
    pickle = " A pickle can run code, so is never read." if path.suffix.lower() in (".pkl", ".pickle") else ""
    raise InputError(f"{path} is no data that online_dt reads.{pickle} Name {_KINDS}.")


def read_named(name: str, skip_invalid: bool, config: EpisodeDataConfig) -> Data | None:
    """Record from an environment, or read a Minari dataset by its id."""
    if not _VERSIONED.fullmatch(name) and name not in gymnasium.registry:
        return None
    if names_environment(name):
        return record(name, skip_invalid, config)
    if not (folder := minari_sets.local_folder(name)).exists():
        if HUB_ID.fullmatch(name):
            return None
        if "/" not in name:
            raise InputError(
                f"'{name}' is no folder, Minari dataset or environment. {suggest(name, gymnasium.registry)}"
            )
        minari_sets.download(name)
    return minari_sets.read_minari(folder, skip_invalid, config)


def _files(folder: Path, but: str = "") -> list[Path]:
    files = (path for path in folder.iterdir() if path.suffix.lower() in (*_HDF5, *tables.SUFFIXES))
    return sorted(path for path in files if path.name != but and not path.name.startswith("."))
