"""Small modules that train inside a model, but that neither its own files nor its adapter's have a place for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hf_rlft.errors import InputError
from hf_rlft.trainers.permissions import following_the_umask
from hf_rlft.trainers.rates import OwnRatesTrainer
from hf_rlft.trainers.sharding import trained_weights

_FORMAT_VERSION = 1


class ExtraPart(NamedTuple):
    module: nn.Module
    learning_rate: float


class ExtraPartsTrainer(OwnRatesTrainer):
    """Gives each of `extra_parts()` its own rate, and saves and restores it as `NAME.safetensors`."""

    def extra_parts(self) -> dict[str, ExtraPart]:
        raise NotImplementedError

    def own_rates(self) -> dict[nn.Module, float]:
        return dict(self.extra_parts().values())

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        for name, part in self.extra_parts().items():
            weights = trained_weights(self, part.module)
            if self.args.should_save:
                with following_the_umask(self.args, output_dir):
                    save_part(name, weights, Path(output_dir or self.args.output_dir))

    def _load_from_checkpoint(self, checkpoint: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_checkpoint(checkpoint, *args, **kwargs)
        self._restore_parts(checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._restore_parts(self.state.best_model_checkpoint)

    def _restore_parts(self, checkpoint: str) -> None:
        # These two restore every weight that trains from files of their own.
        if not (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            for name, part in self.extra_parts().items():
                restore_part(name, part.module, Path(checkpoint))


def save_part(name: str, weights: Mapping[str, Tensor], folder: Path) -> None:
    save_file(dict(weights), folder / f"{name}.safetensors", metadata={"format_version": str(_FORMAT_VERSION)})


def restore_part(name: str, module: nn.Module, folder: Path) -> None:
    if not (path := folder / f"{name}.safetensors").exists():
        raise InputError(f"{path}: the file is missing. Name a whole folder that this kind of trainer wrote.")
    with safe_open(path, framework="pt") as file:
        if int((file.metadata() or {}).get("format_version", 1)) > _FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer hf-rlft. Upgrade to read it.")
        module.load_state_dict({key: file.get_tensor(key) for key in list(file.keys())})
