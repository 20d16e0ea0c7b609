"""Finding what `MODEL` names: a run folder, a model folder or a Hub id."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from hf_rlft.errors import InputError
from hf_rlft.runs.data import HUB_ID
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import Recipe, read_recipe
from hf_rlft.runs.storage import MANIFEST, read_json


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


def find_model(name: str | Path) -> SavedModel:
    folder, run = Path(name).expanduser(), None
    if not folder.exists():
        if not HUB_ID.fullmatch(str(name)) or folder.parent.exists():
            raise InputError(f"{name}: there is no such folder. Name a run folder, a model folder or a Hub id.")
        try:
            folder = Path(snapshot_download(str(name)))
        except Exception as error:
            raise InputError(f"'{name}' is not a folder, nor a Hub model that can be fetched ({error}).") from None
    if RunFolder(folder).recipe.exists():
        run = RunFolder(folder)
        run.recorded()
        folder = run.model
        if not folder.exists():
            raise InputError(f"{name} has no model yet. Give the same `hf-rlft run` command again to finish it.")
    manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
    if "stage" not in manifest:
        raise InputError(f"{name} is not a run folder or a model folder of hf-rlft: no {MANIFEST} describes a model.")
    return SavedModel(folder, manifest["system"], manifest["stage"], run)
