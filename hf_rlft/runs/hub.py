"""Uploading models and prepared data to the Hugging Face Hub."""

import hashlib
import json
import logging
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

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
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import HFValidationError, validate_repo_id

from hf_rlft.data.receipts import is_first_release_name, require_complete
from hf_rlft.data.storage import FORMAT_VERSION, MANIFEST, read_json
from hf_rlft.errors import InputError, Stopped, first_few
from hf_rlft.models.adapters import ADAPTER_CONFIG, BASE, adapter_config_with_base
from hf_rlft.models.saving import require_finite_weights
from hf_rlft.runs.card import MODEL_PLACEHOLDER
from hf_rlft.runs.hub_client import hub_reason
from hf_rlft.runs.recipe import texts_in

logger = logging.getLogger(__name__)

Files = dict[str, Path | bytes]

_SHARD_BYTES = 500 * 2**20
# A file that people edit on the Hub is small, and is fetched to see whether they have.
_MOST_EDITED_BYTES = 2**20
_BINARY = (".safetensors", ".parquet")
_PUSHED = ".hf_rlft_pushed.json"
_CARD, _SECOND_CARD = "README.md", "hf_rlft_card.md"
# Beside one of ours, another model's would decide what the id loads.
_MODEL_FILES = re.compile(rf"(adapter_)?(config\.json|model\.safetensors)|tokenizer(_config)?\.json|{BASE}/.*")
_FIRST_RELEASE_SHARD = re.compile(r"data/(train|validation|test)-\d{5}-of-\d{5}\.parquet")


class Repository(NamedTuple):
    """A repository that may be pushed to, with the files in it that we pushed, and the others."""

    id: str
    url: str
    ours: set[str]
    others: set[str]


def check_token(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
    except HFValidationError as error:
        raise InputError(f"'{repo_id}' cannot name a Hub repository. {error}") from None
    if constants.HF_HUB_OFFLINE:
        raise InputError("Nothing can be pushed while HF_HUB_OFFLINE is set. Unset it, or push later: `hf-rlft push`.")
    if get_token() is None:
        raise InputError("Pushing to the Hub needs a token. Run `hf auth login`, or set HF_TOKEN.")
    with _explained("The Hub did not accept the token", "Run `hf auth login`."):
        account = HfApi().whoami()
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError("The Hub token can only read. Log in with one that can write: `hf auth login`.")


def open_repository(repo_id: str, repo_type: str, private: bool) -> Repository:
    """Create a repository if it is not there, and refuse now whatever would stop an upload to it."""
    api = HfApi()
    with _explained(f"The Hub refuses writing to {repo_id}", "Name a repository that your token may write to."):
        url = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True)
        try:
            api.auth_check(url.repo_id, repo_type=repo_type, write=True)
        except HfHubHTTPError as error:
            # A mirror of the Hub may lack this check.
            if error.response.status_code != 404:
                raise
        is_private = api.repo_info(url.repo_id, repo_type=repo_type).private
        present = set(api.list_repo_files(url.repo_id, repo_type=repo_type))
        ours = _pushed_files(api, url.repo_id, repo_type, present)
    if private and is_private is False:
        raise InputError(
            f"{url.repo_id} is public, but a private repository was asked for. Choose another, or publish there on "
            "purpose: add `--public` to `hf-rlft push`, or `--hub_private_repo false` to a run."
        )
    if is_private and not private:
        logger.warning("%s is private, and stays so. Its settings on the Hub can make it public.", url.repo_id)
    repository = Repository(url.repo_id, str(url), ours, present - ours)
    _require_none(repository, set(filter(_MODEL_FILES.fullmatch, repository.others)) if repo_type == "model" else set())
    return repository


def push_model(folder: Path, repo_id: str, private: bool) -> str:
    """Upload a model folder in one commit, with a card whose snippet names the repository. Returns its address."""
    require_finite_weights(folder, f"{folder} is not pushed")
    require_complete(folder, "Restore it before you push.")
    files: Files = {
        path.relative_to(folder).as_posix(): path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }
    for path in folder.rglob(ADAPTER_CONFIG) if (folder / BASE).exists() else []:
        # It names that folder by its path on this machine.
        files[path.relative_to(folder).as_posix()] = adapter_config_with_base(path, BASE).encode()
    for name in filter(re.compile(rf"(.*/)?((adapter_)?config\.json|{MANIFEST})").fullmatch, files):
        for key, text in texts_in(json.loads(_content(files[name]))):
            if len(text) > 1 and Path(text).is_absolute() and "\n" not in text:
                logger.warning("%s: `%s` is %s, which other machines will not have.", name, key, text)
    return _push(files, folder, repo_id, "model", private)


def push_data(folder: Path, repo_id: str, private: bool) -> str:
    """Upload prepared data as Parquet in one commit, so that `datasets.load_dataset` opens it. Returns its address."""
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a dataset that hf-rlft did not prepare. Run `hf-rlft prepare` on it first.")
    system = read_json(folder / MANIFEST)["system"]
    with tempfile.TemporaryDirectory() as scratch:
        files: Files = {}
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
        files[_CARD] = str(DatasetCard(f"---\n{metadata.to_yaml()}\n---\n{text}\n")).encode()
        files[MANIFEST] = json.dumps({"format_version": FORMAT_VERSION, "system": system}).encode()
        return _push(files, folder, repo_id, "dataset", private)


def _push(files: Files, folder: Path, repo_id: str, repo_type: str, private: bool) -> str:
    command = shlex.join(["hf-rlft", "push", str(folder), repo_id, *([] if private else ["--public"])])
    try:
        check_token(repo_id)
        repository = open_repository(repo_id, repo_type, private)
    except Stopped as error:
        raise Stopped(f"{error} Nothing is lost. The command is: {command}") from None
    if _CARD in files:
        card = _content(files.pop(_CARD)).replace(MODEL_PLACEHOLDER.encode(), repository.id.encode())
        # A dataset's card says which files are its splits, so no other can stand in for it.
        if _CARD in repository.others and repo_type == "model":
            logger.warning("%s keeps its own %s. This model's card is %s.", repository.id, _CARD, _SECOND_CARD)
            files[_SECOND_CARD] = card
        else:
            files[_CARD] = card
    _require_none(repository, files.keys() & repository.others)
    digests = {name: _digest(file) for name, file in sorted(files.items())}
    files[_PUSHED] = json.dumps({"format_version": FORMAT_VERSION, "files": digests}, indent=1).encode()
    # What an earlier push left, such as an adapter, would be taken for a part of this one.
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationAdd(name, content) for name, content in files.items()),
        *map(CommitOperationDelete, sorted(repository.ours - files.keys())),
    ]
    try:
        HfApi().create_commit(repository.id, operations, repo_type=repo_type, commit_message="Upload with hf-rlft")
    except Exception as error:
        raise Stopped(f"The upload failed ({hub_reason(error)}). Nothing is lost. To try again: {command}") from None
    return repository.url


def _pushed_files(api: HfApi, repo_id: str, repo_type: str, present: set[str]) -> set[str]:
    """Return the files of a repository that we pushed. One that has been edited since no longer counts."""

    def fetch(name: str) -> Path:
        return Path(api.hf_hub_download(repo_id, name, repo_type=repo_type))

    if _PUSHED in present:
        pushed = {name: digest for name, digest in read_json(fetch(_PUSHED))["files"].items() if name in present}
        return {_PUSHED} | {name for name, digest in pushed.items() if not digest or digest == _digest(fetch(name))}
    if MANIFEST not in present:
        return set()
    # The first release kept no record.
    ours = set(filter(is_first_release_name, present))
    ours |= set(filter(_FIRST_RELEASE_SHARD.fullmatch, present)) if repo_type == "dataset" else set()
    is_our_card = _CARD in present and re.search(rb"(Trained with|Prepared by) hf-rlft", fetch(_CARD).read_bytes())
    return ours if is_our_card else ours - {_CARD}


def _require_none(repository: Repository, clashes: set[str]) -> None:
    if clashes:
        raise InputError(
            f"{repository.id} holds {first_few(sorted(clashes))}, which hf-rlft did not push, or which was edited "
            "there, so it will not be replaced. Choose another repository, or delete that there."
        )


@contextmanager
def _explained(refusal: str, advice: str) -> Iterator[None]:
    """Tell the Hub's refusal, which the user can mend, from its being out of reach."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in (400, 401, 402, 403, 404):
            raise InputError(f"{refusal} ({hub_reason(error)}). {advice}") from None
        raise Stopped(f"The Hub is not answering ({hub_reason(error)}). Try again later.") from None


def _digest(file: Path | bytes) -> str | None:
    is_data = isinstance(file, Path) and (file.stat().st_size > _MOST_EDITED_BYTES or file.suffix in _BINARY)
    return None if is_data else hashlib.sha256(_content(file)).hexdigest()


def _content(file: Path | bytes) -> bytes:
    return file.read_bytes() if isinstance(file, Path) else file
