"""The folder that a run writes, and finding the model that a run folder, a model folder or a Hub id names."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from hf_rlft.data.receipts import is_whole
from hf_rlft.data.storage import MANIFEST, check_version, read_json
from hf_rlft.data.textfiles import read_text
from hf_rlft.data.yaml_files import parse_yaml
from hf_rlft.errors import InputError
from hf_rlft.runs.hub_client import HUB_ID, hub_reason
from hf_rlft.runs.metrics import MetricsFile
from hf_rlft.runs.recipe import RECIPE_VERSION, Recipe, read_recipe
from hf_rlft.runs.system import System


class RunFolder:
    """The paths of a run.

    Attributes:
        recipe_as_run: A hidden copy of `recipe`, which shows whether that has been edited.
        timing: Each stage's time and hardware. A run of an earlier release has no such file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.recipe_as_run = path / ".recipe_as_run.yaml"
        self.timing = path / ".hf_rlft_timing.json"
        self.results = path / "results.json"
        self.report = path / "report.html"
        self.model = path / "model"
        self.metrics = MetricsFile(path / "metrics.jsonl")

    def output_of(self, stage: str) -> Path:
        """Return the folder of a stage's output."""
        return self.path / stage / "final"

    def is_finished(self, stage: str) -> bool:
        return is_whole(self.output_of(stage))

    def models(self, recipe: Recipe, system: System) -> dict[str, Path]:
        """Return the finished stages that made a model, in order."""
        names = [name for name in recipe.stages if system.stages[name].makes_model]
        return {name: self.output_of(name) for name in names if self.is_finished(name)}

    def recorded(self, path: Path | None = None) -> dict[str, Any]:
        path = path or self.recipe
        content = parse_yaml(read_text(path), path)
        check_version(content.get("format_version") if isinstance(content, dict) else None, path, RECIPE_VERSION)
        if isinstance(content.get("data_fingerprint"), float):
            # PyYAML writes a digest such as `12e345` without quotes, and YAML 1.2 takes that for a number.
            content["data_fingerprint"] = parse_yaml(read_text(path), path, as_text=True)["data_fingerprint"]
        return content


@dataclass(frozen=True)
class SavedModel:
    """A model folder.

    Attributes:
        stage: The one that made it.
        run: The run that was named, if one was.
    """

    folder: Path
    system: str
    stage: str
    run: RunFolder | None

    def recipe(self) -> Recipe:
        """Return the recipe that made the model, or an empty one if it has none."""
        path = self.folder / "recipe.json" if self.run is None else self.run.recipe
        return read_recipe(str(path)) if path.exists() else Recipe(self.system, stages={})


def find_model(name: str | Path, revision: str | None = None) -> SavedModel:
    folder, run = Path(name).expanduser(), None
    if folder.exists() and revision is not None:
        raise InputError(f"{name} is a folder here, and only a Hub model has revisions. Leave out `revision`.")
    if not folder.exists():
        if not HUB_ID.fullmatch(str(name)) or folder.parent.exists():
            raise InputError(f"{name}: there is no such folder. Name a run folder, a model folder or a Hub id.")
        folder = _download(str(name), revision)
    if RunFolder(folder).recipe.exists():
        run = RunFolder(folder)
        run.recorded()
        folder = run.model
        if not is_whole(folder):
            raise InputError(f"{name} has no model yet. Give the same `hf-rlft run` command again to finish it.")
    manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
    if "stage" not in manifest:
        raise InputError(f"{name} is not a run folder or a model folder of hf-rlft: no {MANIFEST} describes a model.")
    return SavedModel(folder, manifest["system"], manifest["stage"], run)


def _download(repo_id: str, revision: str | None) -> Path:
    """Fetch the manifest first, so that a model which is not ours, or is too new, costs no download."""
    try:
        # The second is that of a whole run folder.
        for name in (MANIFEST, f"model/{MANIFEST}"):
            with suppress(RemoteEntryNotFoundError):
                read_json(Path(hf_hub_download(repo_id, name, revision=revision)))
                return Path(snapshot_download(repo_id, revision=revision))
    except InputError:
        raise
    except Exception as error:
        reason = hub_reason(error)
        raise InputError(f"'{repo_id}' is not a folder, nor a Hub model that can be fetched ({reason}).") from None
    raise InputError(f"{repo_id} is not a model of hf-rlft: it has no {MANIFEST}. Open it with transformers.")
