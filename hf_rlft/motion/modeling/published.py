"""Importing T2M-GPT's VQ-VAE and HumanML3D's evaluator, without running any code from their files.

Each keeps the mean and std that it was trained with.
"""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_rlft.data.storage import read_json
from hf_rlft.errors import InputError, prefixed
from hf_rlft.models.saving import require_files
from hf_rlft.motion.data.reading import read_array
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, Skeleton, skeleton_for
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder, SentenceMotionEncoder, TextMotionEncoder
from hf_rlft.motion.modeling.published_evaluator import UNKNOWN, PublishedEvaluator, PublishedEvaluatorConfig
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig

_VQVAE_FILE = "T2M-GPT's VQ-VAE, such as pretrained/VQVAE/net_last.pth"
_EVALUATOR_FILE = "the evaluator's text_mot_match/model/finest.tar"
_EVALUATOR_PARTS = ("movement_encoder", "motion_encoder", "text_encoder")
_CONTACT_COLUMNS = 4
# The published runs whose `meta` folders these models are used with.
_T2M_GPT_RUN = "VQVAEV3_CB1024_CMT_H1024_NRES3"
_EVALUATOR_RUNS = ("Comp_v6_KLD01", "Comp_v6_KLD005", _T2M_GPT_RUN)
# From checkpoints/t2m/text_mot_match/model up to the folder that holds `checkpoints` and `glove`.
_LEVELS_SEARCHED = 5
_VECTORS, _WORD_IDS = "our_vab_data.npy", "our_vab_idx.pkl"


def import_vqvae(checkpoint: Path, meta: Path | None = None) -> MotionVQVAE:
    """Return the VQ-VAE in a checkpoint of T2M-GPT's. The shapes of its weights give the sizes.

    No code in the file is run. This is tested on random weights with the published names and shapes, and has not been
    tried on the published weights themselves.

    Args:
        checkpoint: A file such as `pretrained/VQVAE/net_last.pth`.
        meta: The folder of the model's `mean.npy` and `std.npy`. By default, it is the checkpoint's own `meta`, or
            `checkpoints/t2m/VQVAEV3_CB1024_CMT_H1024_NRES3/meta` in a folder above it, with `kit` in place of `t2m` for
            KIT-ML.
    """
    checkpoint = Path(checkpoint).expanduser()
    published = read_state_dicts(checkpoint, ["net"], _VQVAE_FILE)["net"]
    weights = {key.removeprefix("vqvae.").replace(".model.", "."): value for key, value in published.items()}
    width, num_features, _ = _shape(checkpoint, weights, "encoder.0.weight", 3, _VQVAE_FILE)
    size, dim = _shape(checkpoint, weights, "quantizer.codebook", 2, _VQVAE_FILE)
    usual = _meta_folders(_skeleton(checkpoint, num_features), (_T2M_GPT_RUN,))
    weights |= read_statistics(checkpoint, _expanded(meta), usual, num_features)
    # They are not published. With none, further training would start by replacing the codebook.
    weights["quantizer.counts"] = torch.ones(size)

    config = MotionVQVAEConfig(num_features=num_features, hidden_size=width, codebook_size=size, codebook_dim=dim)
    return _with_weights(MotionVQVAE, config, weights, checkpoint, _VQVAE_FILE)


def import_evaluator(checkpoint: Path, glove: Path | None = None, meta: Path | None = None) -> PublishedEvaluator:
    """Return the published evaluator of HumanML3D or of KIT-ML, with which papers measure FID and R-precision.

    It reads the `lemma/POS` words of those data sets. For plain captions it guesses lemmas and tags from suffixes and
    word lists, and its figures then do not compare with papers'. No code in the files is run. As with `import_vqvae`,
    the published weights themselves have not been tried.

    Args:
        checkpoint: The file `text_mot_match/model/finest.tar`.
        glove: The folder of `our_vab_data.npy` and `our_vab_idx.pkl`. By default, it is `glove` in a folder above the
            checkpoint.
        meta: The folder of the model's `mean.npy` and `std.npy`. By default, it is the checkpoint's own `meta`, or that
            of `Comp_v6_KLD01`, `Comp_v6_KLD005` or T2M-GPT's run in a folder above it.
    """
    checkpoint = Path(checkpoint).expanduser()
    parts = read_state_dicts(checkpoint, _EVALUATOR_PARTS, _EVALUATOR_FILE)
    weights = {f"{part}.{key}": value for part, state in parts.items() for key, value in state.items()}
    movement_size, seen, _ = _shape(checkpoint, weights, "movement_encoder.main.0.weight", 3, _EVALUATOR_FILE)
    embedding_size, motion_size = _shape(checkpoint, weights, "motion_encoder.output_net.3.weight", 2, _EVALUATOR_FILE)
    text_size, word_size = _shape(checkpoint, weights, "text_encoder.input_emb.weight", 2, _EVALUATOR_FILE)
    skeleton = _skeleton(checkpoint, seen + _CONTACT_COLUMNS)
    usual = _meta_folders(skeleton, _EVALUATOR_RUNS)
    weights |= read_statistics(checkpoint, _expanded(meta), usual, skeleton.num_features)
    words, weights["word_vectors"] = read_glove(checkpoint, _expanded(glove))
    if (found := weights["word_vectors"].size(1)) != word_size:
        raise InputError(f"{checkpoint}: reads word vectors of {word_size}, but `glove` has {found}. Name its own.")

    config = PublishedEvaluatorConfig(
        words=words,
        num_features=skeleton.num_features,
        word_size=word_size,
        movement_size=movement_size,
        motion_hidden_size=motion_size,
        text_hidden_size=text_size,
        embedding_size=embedding_size,
    )
    return _with_weights(PublishedEvaluator, config, weights, checkpoint, _EVALUATOR_FILE)


def load_encoder(folder: str | Path) -> ContrastiveEncoder | PublishedEvaluator:
    """Load a saved text-motion encoder of any kind, such as a model folder's `evaluator` or `reward_encoder`."""
    require_files(Path(folder), "config.json")
    found = read_json(Path(folder) / "config.json").get("model_type")
    for kind in (TextMotionEncoder, SentenceMotionEncoder, PublishedEvaluator):
        if found == kind.config_class.model_type:
            return kind.from_pretrained(folder)
    raise InputError(f"{folder}: holds a '{found}' model, not a text-motion encoder.")


def _with_weights(
    kind: type[PreTrainedModel], config: object, weights: dict[str, Tensor], checkpoint: Path, expected: str
) -> PreTrainedModel:
    # Nothing is allocated until the shapes agree, and no random numbers are drawn.
    with torch.device("meta"):
        model = kind(config)
    needed = model.state_dict()
    for key in sorted(needed.keys() | weights.keys()):
        found, wanted = (tuple(state[key].shape) if key in state else "absent" for state in (weights, needed))
        if found != wanted:
            raise InputError(f"{checkpoint}: '{key}' is {found}, but should be {wanted}. Give the path of {expected}.")
        if not weights[key].isfinite().all():
            raise InputError(f"{checkpoint}: '{key}' holds NaN or infinity. Download {expected} again.")
    # Copies, as safetensors refuses the one storage in which cuDNN keeps all of a GRU's weights.
    model.load_state_dict({key: value.float().contiguous().clone() for key, value in weights.items()}, assign=True)
    return model.eval()


def _shape(checkpoint: Path, weights: dict[str, Tensor], key: str, dimensions: int, expected: str) -> torch.Size:
    if key not in weights or weights[key].dim() != dimensions or weights[key].numel() == 0:
        raise InputError(f"{checkpoint}: has no '{key}' of {dimensions} dimensions. Give the path of {expected}.")
    return weights[key].shape


def _skeleton(checkpoint: Path, num_features: int) -> Skeleton:
    with prefixed(f"{checkpoint}:"):
        return skeleton_for(num_features)


def _meta_folders(skeleton: Skeleton, runs: tuple[str, ...]) -> list[str]:
    data_set = {HUMANML3D: "t2m", KIT: "kit"}[skeleton]
    return [f"{start}{run}/meta" for start in (f"checkpoints/{data_set}/", f"{data_set}/", "") for run in runs]


def _expanded(path: Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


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
        nearby = above[:2] if above[0].name == "model" else above[:1]
        candidates = [folder / name for folder in nearby for name in ("meta", ".")]
        candidates += [folder / name for folder in above for name in usual]
    # By exact name: a data set's `Mean.npy` and `Std.npy` are a different pair.
    found = (path for path in candidates if {"mean.npy", "std.npy"} <= {file.name for file in path.glob("*.npy")})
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
