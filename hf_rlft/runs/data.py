"""Opening whatever `--data` names, and saving prepared data."""

import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict, Json, List, load_dataset, load_from_disk
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from hf_rlft.data.receipts import is_whole, our_files, require_unedited
from hf_rlft.data.storage import MANIFEST, read_json, whole_folder, write_json
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.hub_client import HUB_ID
from hf_rlft.runs.processes import track
from hf_rlft.runs.system import Data, DataReader, System
from hf_rlft.runs.user_code import asked_for

logger = logging.getLogger(__name__)

_DATASET = "dataset_dict.json"
_VERSION_OF_LATER_COLUMNS = 6


def load_splits(reader: DataReader, source: str | Path, skip_invalid: bool = False, **options: Any) -> DatasetDict:
    """Open data for a system's `load_data`."""
    options = {name: str(value) if isinstance(value, Path) else value for name, value in options.items()}
    with asked_for([str(source), options]):
        return open_data(reader, str(source), skip_invalid, options).splits


def open_data(
    system: DataReader | System, source: str | None, skip_invalid: bool = False, settings: dict[str, Any] | None = None
) -> Data:
    """Open prepared data, raw files, built-in data or a Hub dataset. `settings` are those of `prepare`."""
    config = build_config(system.data_config, settings or {}, "prepare", {})
    if not source:
        raise InputError("No data was named. Add `--data PATH`.")
    path = Path(source).expanduser()
    if source in system.built_in_data:
        return Data(system.built_in_data[source](), [])
    if (path / _DATASET).exists():
        data = _open_prepared(system, path)
        if system.convert and not (path / MANIFEST).exists() and _lacks_columns(system, data):
            data = _reported(system.convert(data.splits, skip_invalid, config))
        elif settings:
            logger.warning("%s is prepared already, so `prepare` (%s) does not apply.", source, ", ".join(settings))
    elif path.exists():
        data = _reported(system.read_raw(path, skip_invalid, config))
    elif system.read_named and (named := system.read_named(source, skip_invalid, config)):
        data = _reported(named)
    elif HUB_ID.fullmatch(source) and not path.parent.exists():
        # `hub_config` is for the raw data that a recipe was written for.
        is_prepared = _is_pushed_data(system, source)
        hub_config = None if is_prepared else getattr(config, "hub_config", None)
        try:
            data = Data(load_dataset(source, hub_config), [])
        except Exception as error:
            raise InputError(f"'{source}' is not a folder, nor a Hub dataset that can be loaded ({error}).") from None
        if system.convert and not is_prepared and _lacks_columns(system, data):
            data = _reported(system.convert(data.splits, skip_invalid, config))
    else:
        raise InputError(f"{source}: there is no such folder.")

    for name, split in data.splits.items():
        if missing := [column for column in system.columns if column not in split.column_names]:
            raise InputError(f"{source}: '{name}' has no column '{missing[0]}'. Make the data with `hf-rlft prepare`.")
    return data


def _lacks_columns(system: DataReader | System, data: Data) -> bool:
    """A system that names no columns cannot tell its own data by them, so reads any."""
    return not system.columns or any(set(system.columns) - set(split.column_names) for split in data.splits.values())


def _reported(data: Data) -> Data:
    for line in data.left_out:
        logger.warning("Left out: %s", line)
    return data


def prepare(
    system: System,
    source: str,
    output_dir: Path,
    skip_invalid: bool,
    overwrite: bool,
    settings: dict[str, Any] | None = None,
) -> Data:
    """Read a source once, and save it so that `datasets.load_from_disk` opens it."""
    if output_dir.exists() and (not output_dir.is_dir() or any(output_dir.iterdir())):
        ours = our_files(output_dir)
        if not output_dir.is_dir() or (_DATASET not in ours and is_whole(output_dir)):
            raise InputError(
                f"{output_dir} is not an empty folder, nor data that hf-rlft prepared. Choose another `--output_dir`."
            )
        if (read := Path(source).expanduser().resolve()) == output_dir.resolve() or any(
            read in (path := output_dir.resolve() / name, path.parent) for name in ours
        ):
            raise InputError(f"{source} is the source, and would be replaced. Choose another `--output_dir`.")
        if not overwrite:
            raise InputError(f"{output_dir} already holds prepared data. Add `--overwrite` to replace it.")
        require_unedited(output_dir)
    with asked_for([source, settings]):
        data = open_data(system, source, skip_invalid, settings)
    with whole_folder(output_dir.resolve()) as folder:
        data.splits.save_to_disk(str(folder))
        version = {"format_version": _VERSION_OF_LATER_COLUMNS} if system.later_columns else {}
        write_json(folder / MANIFEST, {**version, "system": system.name, "left_out": data.left_out})
    return data


def fingerprint(splits: DatasetDict, ignored: tuple[str, ...] = ()) -> str:
    """Return a digest of the rows, the same wherever and however they are stored."""
    digest = hashlib.sha256()
    if ignored:
        splits = {name: x.remove_columns(list({*ignored} & {*x.column_names})) for name, x in splits.items()}
    for name in sorted(splits):
        digest.update(name.encode())
        # NumPy has no array for these.
        nested = [column for column, feature in splits[name].features.items() if _has_objects(feature)]
        arrays = [column for column in splits[name].column_names if column not in nested]
        for row in track(splits[name].with_format("numpy", arrays, output_all_columns=True), f"Checking {name}"):
            for column in sorted(row):
                value = np.asarray(repr(row[column]) if column in nested else row[column])
                digest.update(value.tobytes() if value.dtype.kind in "biuf" else repr(value.tolist()).encode())
    return digest.hexdigest()[:16]


def _has_objects(feature: Any) -> bool:
    return isinstance(feature, dict | Json) or (isinstance(feature, List) and _has_objects(feature.feature))


def _is_pushed_data(system: DataReader | System, repo_id: str) -> bool:
    try:
        manifest = Path(hf_hub_download(repo_id, MANIFEST, repo_type="dataset"))
    except (EntryNotFoundError, HfHubHTTPError, ValueError):
        # If the repository itself is at fault, `load_dataset` says how.
        return False
    _read_manifest(system, manifest, repo_id)
    return True


def _read_manifest(system: DataReader | System, path: Path, source: object) -> dict[str, Any]:
    manifest = read_json(path) if path.exists() else {}
    if manifest.get("system", system.name) != system.name:
        raise InputError(f"{source} was prepared for {manifest['system']}, not for {system.name}.")
    return manifest


def _open_prepared(system: DataReader | System, path: Path) -> Data:
    manifest = _read_manifest(system, path / MANIFEST, path)
    if not is_whole(path):
        raise InputError(f"{path}: `prepare` was interrupted. Run it again, with `--overwrite`.")
    try:
        return Data(load_from_disk(str(path)), manifest.get("left_out", []))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: the prepared data is damaged ({error}). Delete it, and prepare it again.") from None
