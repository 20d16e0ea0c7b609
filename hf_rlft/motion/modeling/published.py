"""Importing T2M-GPT's VQ-VAE and HumanML3D's evaluator. Each keeps the mean and std that it was trained with."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_rlft.data.storage import read_json
from hf_rlft.errors import InputError
from hf_rlft.models.saving import load_model
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, Skeleton, skeleton_for
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder, TextMotionEncoder
from hf_rlft.motion.modeling.published_evaluator import PublishedEvaluator, PublishedEvaluatorConfig
from hf_rlft.motion.modeling.published_files import read_glove, read_state_dicts, read_statistics
from hf_rlft.motion.modeling.sentence_encoder import SentenceMotionEncoder
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig

__all__ = ["PublishedEvaluator", "PublishedEvaluatorConfig", "import_evaluator", "import_vqvae", "load_encoder"]

_VQVAE_FILE = "T2M-GPT's VQ-VAE, such as pretrained/VQVAE/net_last.pth"
_EVALUATOR_FILE = "the evaluator's text_mot_match/model/finest.tar"
_EVALUATOR_PARTS = ("movement_encoder", "motion_encoder", "text_encoder")
_CONTACT_COLUMNS = 4
# The published runs whose `meta` folders these models are used with.
_T2M_GPT_RUN = "VQVAEV3_CB1024_CMT_H1024_NRES3"
_EVALUATOR_RUNS = ("Comp_v6_KLD01", "Comp_v6_KLD005", _T2M_GPT_RUN)


def import_vqvae(checkpoint: Path, meta: Path | None = None) -> MotionVQVAE:
    """Read T2M-GPT's checkpoint, whose shapes give the sizes.

    Args:
        meta: The folder of its `mean.npy` and `std.npy`. By default it is sought near the checkpoint.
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
    """Read the evaluator's `finest.tar`, of HumanML3D or of KIT-ML.

    Args:
        glove: The folder of `our_vab_data.npy` and `our_vab_idx.pkl`. By default it is sought near the checkpoint.
        meta: The folder of its `mean.npy` and `std.npy`, likewise.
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


def load_encoder(folder: Path) -> ContrastiveEncoder | PublishedEvaluator:
    """Load a saved encoder of any kind."""
    folder = Path(folder)
    for name in ("config.json", "model.safetensors"):
        if not (folder / name).exists():
            raise InputError(f"{folder / name}: the file is missing. Copy the model's folder whole.")
    config = read_json(folder / "config.json")
    if config.get("model_type") == SentenceMotionEncoder.config_class.model_type:
        # Now and not on first use, since under ZeRO-3 a model that is loaded during training is sharded.
        return load_model(SentenceMotionEncoder, folder).with_sentence_model()
    for kind in (TextMotionEncoder, PublishedEvaluator):
        if config.get("model_type") == kind.config_class.model_type:
            return kind.from_pretrained(folder, dtype=torch.float32)
    raise InputError(f"{folder}: holds a '{config.get('model_type')}' model, not a text-motion encoder.")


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
    try:
        return skeleton_for(num_features)
    except InputError as error:
        raise InputError(f"{checkpoint}: {error}") from None


def _meta_folders(skeleton: Skeleton, runs: tuple[str, ...]) -> list[str]:
    data_set = {HUMANML3D: "t2m", KIT: "kit"}[skeleton]
    return [f"{start}{run}/meta" for start in (f"checkpoints/{data_set}/", f"{data_set}/", "") for run in runs]


def _expanded(path: Path | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
