"""A patch's features: a vision model's, then the raw pixels along its edges."""

import json
from dataclasses import asdict, replace
from functools import cached_property

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.data.storage import FORMAT_VERSION, check_version
from hf_rlft.errors import InputError
from hf_rlft.geo.data.config import EmbeddingConfig
from hf_rlft.geo.data.encoders import GoalEncoder, PatchEncoder, four_sides


class Embedder:
    """`config` is the one given, with whatever was left to the encoder filled in."""

    def __init__(self, config: EmbeddingConfig) -> None:
        self.config, self._encoder = config, PatchEncoder(config) if config.encoder else None
        if (encoder := self._encoder) is not None:
            self.config = replace(
                config, encoder_input_size=encoder.input_size, image_mean=encoder.mean, image_std=encoder.std
            )

    def __call__(self, patches: np.ndarray) -> Tensor:
        """Take 8-bit pixels `(B, side, side, 3)`, and return `(B, features)` in half precision, as they are stored."""
        pixels, parts = torch.from_numpy(patches).permute(0, 3, 1, 2), []
        if self._encoder is not None:
            parts.append(self._encoder(pixels).half())
            if not parts[0].isfinite().all():
                raise InputError(f"encoder: '{self.config.encoder}' gives values past float16. Try another layer.")
        if self.config.edge_depth:
            parts.append(four_sides(pixels, self.config.edge_depth, self.config.edge_bins).flatten(1).half())
        return torch.cat(parts, dim=1)

    @cached_property
    def goals(self) -> GoalEncoder:
        side = self.config.patch_size
        return GoalEncoder(str(self.config.goal_encoder), self(np.zeros((1, side, side, 3), np.uint8)).size(1))


def describe(config: EmbeddingConfig, grid_size: int) -> str:
    """Return the `settings` of a row. Each row has them, since a dataset's metadata does not survive every format."""
    # Left out if unset, so that the rows keep the fingerprint by which a run of version 0.1.0 resumes.
    embedding = {name: own for name, own in asdict(config).items() if own or name not in ("bands", "value_range")}
    return json.dumps({"format_version": FORMAT_VERSION, "grid_size": grid_size, "embedding": embedding})


def settings_of(images: Dataset) -> tuple[EmbeddingConfig, int]:
    """Return how a split was embedded, and the grid size that it was prepared for."""
    if len(texts := set(images["settings"])) != 1:
        raise InputError("The images were not all prepared alike. Run `hf-rlft prepare geo` on all of them at once.")
    settings = json.loads(texts.pop())
    check_version(settings.get("format_version"), "The prepared data")
    return EmbeddingConfig(**settings["embedding"]), settings["grid_size"]


def require_same_embedding(found: EmbeddingConfig, expected: EmbeddingConfig, subject: str, other: str) -> None:
    for name, value in asdict(expected).items():
        if name != "goal_encoder" and getattr(found, name) != value:
            raise InputError(
                f"{subject} was prepared with `{name}: {getattr(found, name)}`, but {other} with `{name}: {value}`. "
                "Prepare the images again with the same settings."
            )
