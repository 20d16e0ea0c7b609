"""A system's own model, and the folder that it is saved in."""

from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModel

from hf_rlft.compat.transformers import ModelSeams
from hf_rlft.data.storage import MANIFEST, following_the_umask, read_json, write_json
from hf_rlft.errors import Diverged, InputError

# In a manifest, the system that opens a plain language model.
TEXT = "text"
GRAMMAR_FILE = "grammar.json"
_ADVICE = "Copy the model's folder whole."


class SystemModel(ModelSeams):
    """A `PreTrainedModel` of ours. A subclass is registered with `AutoModel`, and loads whole or not at all.

    Its config must have a `format_version`, and a `model_type` that begins with `hf_rlft_`.

    Attributes:
        system: The system whose pipeline `hf_rlft.load` puts around it. `None` for a part, such as a VQ-VAE.
    """

    system: ClassVar[str | None] = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        config = cls.config_class
        if config is not None and config is not super(cls, cls).config_class:
            AutoConfig.register(config.model_type, config, exist_ok=True)
            AutoModel.register(config, cls, exist_ok=True)

    @property
    def manifest_version(self) -> int:
        """The lowest that describes this model."""
        return 1

    def save_extra_files(self, folder: Path) -> None:
        """Override to save what is neither config nor weights, such as a tokenizer."""

    def load_extra_files(self, folder: Path) -> None:
        """Restore what `save_extra_files` wrote."""

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **kwargs: Any) -> None:
        """Save the model, with all that it needs, to a folder that `from_pretrained` and `hf_rlft.load` open."""
        folder = Path(save_directory)
        if is_main_process:
            folder.mkdir(parents=True, exist_ok=True)
            self.save_extra_files(folder)
            if self.system is not None:
                write_manifest(folder, self.system, format_version=self.manifest_version)
        with following_the_umask(folder, is_main_process):
            super().save_pretrained(str(folder), is_main_process=is_main_process, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, *args: Any, **kwargs: Any) -> Self:
        """Open a model folder, a run folder or a Hub id, in float32 unless `dtype` says otherwise.

        A folder that lacks a weight is refused, where transformers would fill the weight in at random.
        """
        hub_options = {name: kwargs.pop(name) for name in ("revision", "token", "cache_dir") if name in kwargs}
        folder = model_folder(pretrained_model_name_or_path, **hub_options) / (kwargs.pop("subfolder", None) or "")
        require_files(folder, "config.json")
        if (found := read_json(folder / "config.json").get("model_type")) != cls.config_class.model_type:
            raise InputError(f"{folder} holds a '{found}' model, not a {cls.__name__}.")
        if not (weights := folder / "model.safetensors").exists() and not any(folder.glob("model*.index.json")):
            raise InputError(f"{weights}: the file is missing. {_ADVICE}")
        options = {"dtype": torch.float32, **kwargs, "use_safetensors": True, "output_loading_info": True}
        try:
            model, report = super().from_pretrained(folder, *args, **options)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise InputError(f"{weights}: cannot be loaded ({str(error).splitlines()[0]}). {_ADVICE}") from None
        if report["missing_keys"]:
            raise InputError(f"{weights}: lacks '{min(report['missing_keys'])}'. {_ADVICE}")
        model.load_extra_files(folder)
        return (model, report) if kwargs.get("output_loading_info") else model  # type: ignore[return-value]


def model_folder(name: str | Path, **hub_options: Any) -> Path:
    """Return the model's folder, given that, a run folder or a Hub id. The options are `snapshot_download`'s."""
    if not (folder := Path(name).expanduser()).exists():
        try:
            folder = Path(snapshot_download(str(name), **hub_options))
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"'{name}' is not a folder, nor a Hub model that can be fetched ({reason}).") from None
    return folder / "model" if (folder / "recipe.yaml").exists() else folder


def require_files(folder: Path, *names: str) -> None:
    for name in names:
        if not (folder / name).exists():
            raise InputError(f"{folder / name}: the file is missing. {_ADVICE}")


def write_manifest(folder: Path, system: str, **settings: Any) -> None:
    """Say which system opens a model folder. `stage` names its row of results, and a run sets that to its own."""
    write_json(folder / MANIFEST, {"system": system, "stage": "model", **settings})


def require_finite_weights(folder: Path, refusal: str) -> None:
    """Raise `Diverged` if a folder holds a weight that is not finite. `refusal` says what will not be done."""
    for path in sorted(folder.rglob("*.safetensors")):
        try:
            opened = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise InputError(f"{refusal}: {path} is damaged ({error}). Restore the file.") from None
        with opened as file:
            for name in file.keys():  # noqa: SIM118
                if (weight := file.get_tensor(name)).is_floating_point() and not weight.float().isfinite().all():
                    raise Diverged(f"{refusal}: '{name}' in {path.relative_to(folder)} is not finite.")
