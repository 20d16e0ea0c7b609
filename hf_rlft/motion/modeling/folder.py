"""A motion model's folder: where its parts are, and how they are found and copied.

The text-to-motion adapter, the tokenizer and the manifest are at the top. The subfolders are `vqvae`, and any of
`captioning` (the second adapter), `evaluator`, `reward_encoder`, and a base model that has no name to be loaded by.
"""

import shutil
from pathlib import Path
from typing import Any

from hf_rlft.data.receipts import is_whole
from hf_rlft.data.storage import MANIFEST, read_json
from hf_rlft.errors import InputError
from hf_rlft.models.adapters import ADAPTER_CONFIG, BASE
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder
from hf_rlft.motion.modeling.language import M2T, T2M
from hf_rlft.motion.modeling.published import load_encoder
from hf_rlft.runs.folder import RunFolder, find_model

CAPTIONING, EVALUATOR, REWARD_ENCODER = "captioning", "evaluator", "reward_encoder"


def task_of(folder: Path) -> str:
    """Return the task that a model folder's last stage trained."""
    return read_json(folder / MANIFEST).get("task", T2M)


def models_for(task: str, models: dict[str, Path]) -> dict[str, Path]:
    """Return the models whose stage trained a task, or else the last, which may have it from an earlier run."""
    return {name: folder for name, folder in models.items() if task_of(folder) == task} or dict([*models.items()][-1:])


def adapter_folder(folder: Path, task: str) -> Path:
    return folder / CAPTIONING if task == M2T else folder


def find_adapter(name: str, task: str) -> Path:
    """Return the folder with a task's adapter, given a checkpoint, a run folder, a model folder or a Hub id."""
    is_checkpoint = (Path(name) / ADAPTER_CONFIG).exists() and not (Path(name) / MANIFEST).exists()
    folder = Path(name) if is_checkpoint else adapter_folder(find_model(name).folder, task)
    if not folder.exists():
        raise InputError(f"{name} has not learned to caption, so has no adapter for {task}.")
    return folder


def copy_other_parts(source: Path, folder: Path) -> dict[str, Any]:
    """Bring along the base, the encoders and the other task's adapter, and return the source's manifest."""
    hidden = shutil.ignore_patterns(".*")
    for path in [] if source.samefile(folder) else source.iterdir():
        target = folder / path.name
        if path.name in (BASE, CAPTIONING, EVALUATOR, REWARD_ENCODER):
            shutil.copytree(path, target, ignore=hidden, copy_function=shutil.copyfile, dirs_exist_ok=True)
        elif path.name in (ADAPTER_CONFIG, "adapter_model.safetensors"):
            shutil.copyfile(path, target)
    return read_json(source / MANIFEST)


def find_reward_encoder(model: Path | None) -> Path | None:
    """Return the encoder of the run around a model folder, which may have been redone since, or else the folder's."""
    runs = [] if model is None else [run for run in model.parents[:2] if RunFolder(run).recipe.exists()]
    homes = [
        *(RunFolder(run).output_of(REWARD_ENCODER) for run in runs),
        *([model / REWARD_ENCODER] if model else []),
    ]
    return next((home for home in homes if is_whole(home)), None)


def load_reward_encoder(model: Path | None) -> ContrastiveEncoder:
    if (home := find_reward_encoder(model)) is None:
        raise InputError(
            f"The rewards 'consistency' and 'sides' need a `{REWARD_ENCODER}`, and {model or 'the model'} has none. "
            "Name the model's run folder, add that stage to the recipe, or pass one to the trainer."
        )
    return load_encoder(home)


def pack_reward_encoder(folder: Path, final_path: Path, source: Path | None = None) -> None:
    """Copy the reward encoder, if there is one, into a model folder that a run is writing.

    Args:
        folder: Where the model is being written.
        final_path: The path that the folder will have in its run. That run's own encoder is preferred.
        source: The folder of the model that training started from, whose encoder is taken otherwise.
    """
    if home := find_reward_encoder(final_path) or find_reward_encoder(source):
        shutil.copytree(home, folder / REWARD_ENCODER, copy_function=shutil.copyfile, dirs_exist_ok=True)
