"""Frozen vision models, from the Hub or a folder."""

from typing import Any

import torch
import transformers
from accelerate import PartialState
from torch import Tensor
from transformers import AutoConfig, AutoModel, ImageProcessingMixin

from hf_rlft.errors import InputError


def load_vision_model(name: str, key: str) -> tuple[Any, bool]:
    """Return a model, and whether its pooling layer was trained. `key` is the setting that named it."""
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        # AutoModel would leave out the projection that aligns a lone CLIP tower with its text model.
        towers = [kind for kind in config.architectures or [] if kind.endswith("WithProjection")]
        kind = getattr(transformers, towers[0], AutoModel) if towers else AutoModel
        model, report = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    except (ImportError, OSError, ValueError) as error:
        raise InputError(f"{key}: '{name}' cannot be loaded: {str(error).strip().splitlines()[0]}") from None
    if model.main_input_name != "pixel_values" and not hasattr(model, "vision_model"):
        raise InputError(f"{key}: '{name}' takes no images. Name a vision model, such as microsoft/resnet-18.")
    # What a checkpoint lacks is random, and would differ at the next loading.
    if missing := [weight for weight in report["missing_keys"] if "pooler" not in weight]:
        raise InputError(f"{key}: '{name}' has no weights for '{min(missing)}'. Name a whole model.")
    return model.eval().to(PartialState().device), not report["missing_keys"]


def pixel_statistics(
    name: str, key: str, fix: str = "Save its image processor with it"
) -> tuple[list[float], list[float]]:
    """Return the mean and std of each channel. The processor itself would crop, and may need torchvision."""
    try:
        processor = ImageProcessingMixin.get_image_processor_dict(name)[0]
        return processor["image_mean"], processor["image_std"]
    except (KeyError, OSError):
        raise InputError(f"{key}: '{name}' does not say how to normalise images. {fix}.") from None


def as_maps(states: Tensor) -> Tensor:
    """Lay a vision transformer's tokens out as `(B, channels, H, W)`, without the class and register tokens."""
    if states.ndim == 4:
        return states
    side = int(states.size(1) ** 0.5)
    return states[:, -(side**2) :].mT.unflatten(2, (side, side))
