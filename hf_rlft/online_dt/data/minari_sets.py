"""Minari's datasets, by id or by folder."""

import io
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import minari
from accelerate.utils import patch_environment
from filelock import FileLock
from huggingface_hub import constants
from minari.storage import get_dataset_path

from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.checking import Logged
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.rows import to_data
from hf_rlft.online_dt.environments import Environment
from hf_rlft.runs.system import Data

logger = logging.getLogger(__name__)

METADATA = "metadata.json"
# Where a download is made, under Minari's root. Minari does not list hidden folders.
_STAGING = ".hf-rlft-download"
_WAY_OUT = "Copy it again. If it is a download that was cut short, move {} away, and name its id to download it anew."
# Minari checks much of a file with `assert`.
_DAMAGE = (AssertionError, AttributeError, KeyError, OSError, TypeError, ValueError)


def local_folder(dataset_id: str) -> Path:
    return Path(get_dataset_path(dataset_id)) / "data"


def download(dataset_id: str) -> None:
    """Download beside Minari's datasets and then move in, since Minari takes any folder it finds for a whole one."""
    root = get_dataset_path()
    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        with FileLock(root / f"{_STAGING}.lock"):
            # Another process may have downloaded it while this one waited.
            if not local_folder(dataset_id).exists():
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
    if not (path := folder / METADATA).is_file():
        raise InputError(f"{path} is missing. {_WAY_OUT.format(folder)}")
    try:
        metadata = json.loads(read_text(path))
        # Without them, Minari would import whatever the file names as its entry point, to ask that.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InputError(f"{path} does not describe its spaces. Save the dataset again with Minari 0.5 or later.")
        environment, dataset = _environment(metadata, path, config), minari.MinariDataset(folder)
    except InputError:
        raise
    except (*_DAMAGE, ImportError) as error:
        raise InputError(f"{folder} cannot be read by Minari ({error!r}). {_WAY_OUT.format(folder)}") from None
    return to_data(_episodes(dataset, folder), environment, folder, skip_invalid, config)


def _environment(metadata: dict[str, Any], path: Path, config: EpisodeDataConfig) -> Environment:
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
    return config.environment(path, spec.get("id"), spec.get("kwargs"), spec.get("max_episode_steps"), scores)


def _episodes(dataset: minari.MinariDataset, folder: Path) -> Iterator[Logged]:
    try:
        notes = dataset.storage.get_episode_metadata(dataset.episode_indices)
        for episode, noted in zip(dataset.iterate_episodes(), notes, strict=True):
            steps = (episode.observations, episode.actions, episode.rewards)
            yield Logged(f"{folder}, episode {episode.id}", *steps, any(episode.terminations[-1:]), noted.get("seed"))
    except _DAMAGE as error:
        raise InputError(f"{folder}: an episode cannot be read ({error!r}). {_WAY_OUT.format(folder)}") from None
