"""Uploading models and prepared data to the Hugging Face Hub."""

import json
import shlex
import tempfile
from pathlib import Path

from datasets import load_from_disk
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetCard,
    DatasetCardData,
    HfApi,
    constants,
    get_token,
)
from huggingface_hub.utils import HFValidationError, validate_repo_id

from hf_rlft.errors import InputError, Stopped
from hf_rlft.runs.card import MODEL_PLACEHOLDER
from hf_rlft.runs.storage import FORMAT_VERSION, MANIFEST, read_json

_SHARD_BYTES = 500 * 2**20


def check_access(repo_id: str) -> None:
    """Refuse now what would otherwise fail only when the training is over."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(f"'{repo_id}' cannot name a Hub repository. {error}") from None
    if constants.HF_HUB_OFFLINE:
        raise InputError("Nothing can be pushed while HF_HUB_OFFLINE is set. Unset it, or push later: `hf-rlft push`.")
    if get_token() is None:
        raise InputError("Pushing to the Hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    try:
        account = HfApi().whoami()
    except Exception as error:
        raise InputError(f"The Hub did not accept the token ({_first_line(error)}). Run `hf auth login`.") from None
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("The Hub token can only read. Log in with one that can write: `hf auth login`.")


def push_model(folder: Path, repo_id: str, private: bool) -> str:
    """Upload a model folder in one commit, with a card whose snippet names the repository. Returns its address."""
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }
    for path in folder.rglob("adapter_config.json") if (folder / "base").exists() else []:
        # It names that folder by its path on this machine.
        config = {**json.loads(path.read_text()), "base_model_name_or_path": "base"}
        files[path.relative_to(folder).as_posix()] = json.dumps(config).encode()
    return _push(files, folder, repo_id, "model", private)


def push_data(folder: Path, repo_id: str, private: bool) -> str:
    """Upload prepared data as Parquet in one commit, so that `datasets.load_dataset` opens it. Returns its address."""
    system = read_json(folder / MANIFEST)["system"]
    with tempfile.TemporaryDirectory() as scratch:
        files: dict[str, Path | bytes] = {}
        shards = []
        for name, split in load_from_disk(str(folder)).items():
            count = min(len(split), split.data.nbytes // _SHARD_BYTES + 1)
            paths = [f"data/{name}-{index:05}-of-{count:05}.parquet" for index in range(count)]
            for index, path in enumerate(paths):
                files[path] = Path(scratch) / Path(path).name
                split.shard(count, index).to_parquet(str(files[path]))
            shards.append({"split": name, "path": paths})
        metadata = DatasetCardData(tags=["hf-rlft", system], configs=[{"config_name": "default", "data_files": shards}])
        text = f"Prepared by hf-rlft for {system}. Use it with `hf-rlft run RECIPE --data {MODEL_PLACEHOLDER}`."
        files["README.md"] = str(DatasetCard(f"---\n{metadata.to_yaml()}\n---\n{text}\n")).encode()
        files[MANIFEST] = json.dumps({"format_version": FORMAT_VERSION, "system": system}).encode()
        return _push(files, folder, repo_id, "dataset", private)


def _push(files: dict[str, Path | bytes], folder: Path, repo_id: str, repo_type: str, private: bool) -> str:
    check_access(repo_id)
    api = HfApi()
    try:
        url = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True)
        if card := files.get("README.md"):
            card = card.read_bytes() if isinstance(card, Path) else card
            files["README.md"] = card.replace(MODEL_PLACEHOLDER.encode(), url.repo_id.encode())
        # What an earlier model left there, such as its own base, would be taken for a part of this one.
        stale = [
            CommitOperationDelete(name)
            for name in api.list_repo_files(url.repo_id, repo_type=repo_type)
            if name not in files and name.startswith(("base/", "data/"))
        ]
        added = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(url.repo_id, [*added, *stale], repo_type=repo_type, commit_message="Upload with hf-rlft")
    except Exception as error:
        command = shlex.join(["hf-rlft", "push", str(folder), repo_id])
        raise Stopped(f"The upload failed ({_first_line(error)}). Nothing is lost. To try again: {command}") from None
    return str(url)


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
