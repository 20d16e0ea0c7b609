"""Minari's datasets, by id or by folder."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import minari
from huggingface_hub import constants
from minari.storage import get_dataset_path

from hf_rlft.errors import InputError
from hf_rlft.online_dt.data.checking import Logged
from hf_rlft.online_dt.data.config import EpisodeDataConfig
from hf_rlft.online_dt.data.rows import to_data
from hf_rlft.online_dt.environments import Environment
from hf_rlft.runs.system import Data
from hf_rlft.textfiles import read_text

METADATA = "metadata.json"
# Minari checks much of a file with `assert`.
_DAMAGE = (AssertionError, AttributeError, KeyError, OSError, TypeError, ValueError)


def local_folder(dataset_id: str) -> Path:
    return Path(get_dataset_path(dataset_id)) / "data"


def download(dataset_id: str) -> None:
    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        minari.download_dataset(dataset_id)
    except Exception as error:
        raise InputError(
            f"'{dataset_id}' is not a folder, nor a Minari dataset that is here or can be downloaded ({error}). "
            "`minari list remote` shows the ids."
        ) from None


def read_minari(folder: Path, skip_invalid: bool, config: EpisodeDataConfig) -> Data:
    path = folder / METADATA
    try:
        metadata = json.loads(read_text(path))
        # Without them, Minari would import whatever the file names as its entry point, to ask that.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise InputError(f"{path} does not describe its spaces. Save the dataset again with Minari 0.5 or later.")
        environment, dataset = _environment(metadata, path, config), minari.MinariDataset(folder)
    except InputError:
        raise
    except (*_DAMAGE, ImportError) as error:
        raise InputError(f"{folder} cannot be read by Minari ({error!r}). Download or copy it again.") from None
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
        raise InputError(f"{folder}: an episode cannot be read ({error!r}). Download or copy it again.") from None
