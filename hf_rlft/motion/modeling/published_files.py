"""Finding and reading the files that T2M-GPT and HumanML3D publish, without running any code from them."""

import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from hf_rlft.errors import InputError
from hf_rlft.motion.data.arrays import read_array
from hf_rlft.motion.modeling.published_words import UNKNOWN

# From checkpoints/t2m/text_mot_match/model up to the folder that holds `checkpoints` and `glove`.
_LEVELS_SEARCHED = 5
_VECTORS, _WORD_IDS = "our_vab_data.npy", "our_vab_idx.pkl"


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain data is read")


def read_state_dicts(checkpoint: Path, names: Sequence[str], expected: str) -> dict[str, dict[str, Tensor]]:
    """Return the state dicts that a checkpoint holds under `names`. `expected` describes the right file."""
    if not checkpoint.is_file():
        raise InputError(f"{checkpoint}: there is no such file. Give the path of {expected}.")
    try:
        content = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception as error:
        # torch raises many kinds of error, and its message advises turning the safeguard off.
        raise InputError(
            f"{checkpoint}: is damaged, or holds more than tensors and plain data ({type(error).__name__}). "
            f"Download {expected} again."
        ) from None
    for name in names:
        state = content.get(name) if isinstance(content, dict) else None
        if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
            raise InputError(f"{checkpoint}: holds no weights under '{name}'. Give the path of {expected}.")
    # `DataParallel` adds the prefix.
    return {name: {str(key).removeprefix("module."): value for key, value in content[name].items()} for name in names}


def read_statistics(checkpoint: Path, meta: Path | None, usual: Sequence[str], width: int) -> dict[str, Tensor]:
    """Return a model's own `mean` and `std`.

    Args:
        meta: Their folder. By default, one beside the checkpoint, or else one of `usual` in a folder above it.
    """
    if meta is not None:
        candidates = [meta, meta / "meta", *([meta.parent] if meta.is_file() else [])]
    else:
        above = _folders_above(checkpoint)
        # Only in the model's own folder: a `meta` further up would be some other model's.
        own = above[:2] if above[0].name == "model" else above[:1]
        candidates = [folder / name for folder in own for name in ("meta", ".")]
        candidates += [folder / name for folder in above for name in usual]
    # By exact name: a data set's `Mean.npy` and `Std.npy` are a different pair.
    found = (path for path in candidates if path.is_dir() and {"mean.npy", "std.npy"} <= set(_names(path)))
    if (folder := next(found, None)) is None:
        raise InputError(
            f"{meta or checkpoint}: found no mean.npy and std.npy {'there' if meta else 'near it'}. The model needs "
            f"its own, not the data set's Mean.npy and Std.npy. Name their folder, such as {usual[0]}, as `meta`."
        )
    statistics = {name: read_array(folder / f"{name}.npy") for name in ("mean", "std")}
    for name, values in statistics.items():
        if values.shape != (width,):
            raise InputError(
                f"{folder / name}.npy: has the shape {values.shape}, but {checkpoint.name} has {width} features. "
                "Name the right folder as `meta`."
            )
        if not np.isfinite(values).all() or (name == "std" and values.min() <= 0):
            raise InputError(f"{folder / name}.npy: must be finite, and a std above 0. Download it again.")
    return {name: torch.from_numpy(values) for name, values in statistics.items()}


def read_glove(checkpoint: Path, glove: Path | None) -> tuple[list[str], Tensor]:
    """Return the words and their vectors, from the folder `glove`, by default one in a folder above the checkpoint."""
    if glove is None:
        candidates = [folder / "glove" for folder in _folders_above(checkpoint)] + [checkpoint.parent]
    else:
        candidates = [glove, glove / "glove", *([glove.parent] if glove.is_file() else [])]
    if (folder := next((path for path in candidates if (path / _VECTORS).exists()), None)) is None:
        raise InputError(
            f"{glove or checkpoint}: found no {_VECTORS} {'there' if glove else 'near it'}. "
            f"Name the folder that holds it and {_WORD_IDS} as `glove`."
        )
    vectors, word_ids = read_array(folder / _VECTORS), _read_plain_pickle(folder / _WORD_IDS)
    if vectors.ndim != 2 or not np.isfinite(vectors).all():
        raise InputError(f"{folder / _VECTORS}: needs a row of finite numbers for each word. Download it again.")
    if not (
        isinstance(word_ids, dict)
        and UNKNOWN in word_ids
        and all(type(word) is str and type(row) is int and 0 <= row < len(vectors) for word, row in word_ids.items())
    ):
        raise InputError(
            f"{folder / _WORD_IDS}: needs a dict from each word, and '{UNKNOWN}', to its row of {_VECTORS}. "
            "Download the two again."
        )
    return list(word_ids), torch.from_numpy(vectors[list(word_ids.values())])


def _read_plain_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file).load()
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing. Copy the `glove` folder whole.") from None
    except Exception as error:
        raise InputError(f"{path}: cannot be read ({error}). Download it again.") from None


def _folders_above(checkpoint: Path) -> list[Path]:
    return list(checkpoint.absolute().parents)[:_LEVELS_SEARCHED]


def _names(folder: Path) -> Iterator[str]:
    return (path.name for path in folder.glob("*.npy"))
