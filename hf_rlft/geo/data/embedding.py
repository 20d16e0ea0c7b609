"""A patch's features, which are a frozen vision model's and the raw pixels along its edges; and a goal's features."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from hf_rlft.data.textfiles import refuse_file_name
from hf_rlft.errors import InputError
from hf_rlft.geo.data.settings import EmbeddingConfig
from hf_rlft.models.vision import as_maps, load_vision_model, pixel_statistics
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

_PIXELS_IN_A_BATCH = 2**20


def four_sides(maps: Tensor, depth: int, bins: int) -> Tensor:
    """Return the borders of maps `(B, channels, H, W)`, as `(B, 4, depth, channels, bins)`.

    Sides come in the order of the actions, and lines from the outside in. Each runs rightwards or downwards, so that
    opposite sides line up.
    """
    turned = maps.mT
    sides = [maps[:, :, :depth], turned[:, :, -depth:].flip(2), maps[:, :, -depth:].flip(2), turned[:, :, :depth]]
    lines = functional.adaptive_avg_pool2d(torch.cat(sides, dim=2).float(), (4 * depth, bins))
    return lines.transpose(1, 2).unflatten(1, (4, depth))


class PatchEncoder:
    """Patches are resized whole, since the crop of an image processor would cut their edges off."""

    def __init__(self, config: EmbeddingConfig, key: str = "encoder") -> None:
        self.config, self.name, self.key = config, str(config.encoder), key
        self.model, self._has_pooler = load_vision_model(self.name, key)
        self._tower = getattr(self.model, "vision_model", self.model)
        named = getattr(self._tower.config, "image_size", None)
        self.input_size = config.encoder_input_size or (named if isinstance(named, int) else config.patch_size)
        self.mean, self.std = self._statistics()

    def _statistics(self) -> tuple[list[float], list[float]]:
        if self.config.image_mean and self.config.image_std:
            return self.config.image_mean, self.config.image_std
        fix = "Set `image_mean` and `image_std`" if self.key == "encoder" else "Save its image processor with it"
        mean, std = pixel_statistics(self.name, self.key, fix)
        return self.config.image_mean or mean, self.config.image_std or std

    @torch.no_grad()
    def __call__(self, patches: Tensor) -> Tensor:
        """Take 8-bit pixels `(B, 3, side, side)`, and return `(B, features)`."""
        batches = patches.split(max(1, _PIXELS_IN_A_BATCH // self.input_size**2))
        return torch.cat([self._embed(batch.to(self.model.device)).flatten(1).cpu() for batch in batches])

    def _embed(self, patches: Tensor) -> Tensor:
        pixels = functional.interpolate(patches / 255, self.input_size, mode="bicubic", antialias=True)
        pixels = (pixels - pixels.new_tensor(self.mean)[:, None, None]) / pixels.new_tensor(self.std)[:, None, None]
        try:
            if self.config.encoder_features == "pooled":
                return self._pooled(pixels)
            states = self._tower(pixel_values=pixels, output_hidden_states=True).hidden_states
        except ValueError as error:
            raise InputError(
                f"{self.key}: '{self.name}' refuses the patches ({error}) Check `encoder_input_size`."
            ) from None
        layer, bins = self.config.encoder_layer, self.config.encoder_bins
        if not -len(states) <= layer < len(states):
            raise InputError(f"encoder_layer: '{self.name}' has hidden states 0 to {len(states) - 1}, but not {layer}.")
        maps = as_maps(states[layer])
        if self.config.encoder_features == "grid":
            return functional.adaptive_avg_pool2d(maps, bins)
        return four_sides(maps, 1, bins)

    def _pooled(self, pixels: Tensor) -> Tensor:
        # A dual encoder's space is one of directions.
        if hasattr(self.model, "get_image_features"):
            return functional.normalize(self.model.get_image_features(pixel_values=pixels).pooler_output)
        output = self.model(pixel_values=pixels)
        if "image_embeds" in output:
            return functional.normalize(output.image_embeds)
        if self._has_pooler and "pooler_output" in output:
            return output.pooler_output
        return as_maps(output.last_hidden_state).mean(dim=(2, 3))


class GoalEncoder:
    """Embeds photos and text into the space of the patches, which has `size` dimensions."""

    def __init__(self, name: str, size: int) -> None:
        self._images = PatchEncoder(EmbeddingConfig(encoder=name, encoder_features="pooled"), key="goal_encoder")
        self.name, self.size, self.model = name, size, self._images.model
        if not hasattr(self.model, "get_text_features"):
            raise InputError(f"goal_encoder: '{name}' does not embed text. Name a dual encoder, such as a CLIP model.")
        self._tokenizer = TextTokenizer(load_tokenizer(name, "goal_encoder"))

    def photo(self, image: Image.Image) -> Tensor:
        square = ImageOps.fit(image, (self._images.input_size,) * 2)
        pixels = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8).view(1, *square.size, 3)
        return self._checked(self._images(pixels.permute(0, 3, 1, 2))[0])

    @torch.no_grad()
    def text(self, text: str) -> Tensor:
        refuse_file_name(text, "The goal's text")
        longest = self.model.config.text_config.max_position_embeddings
        # SigLIP reads its answer off the last position, so was trained with this padding. CLIP ignores it.
        tokens = self._tokenizer([text], padding="max_length", max_length=longest, return_tensors="pt")
        if (length := tokens["input_ids"].size(1)) > longest:
            raise InputError(f"The text '{text[:40]}…' has {length} tokens, but '{self.name}' reads {longest}. Cut it.")
        output = self.model.get_text_features(**tokens.to(self.model.device))
        return self._checked(functional.normalize(output.pooler_output)[0].cpu())

    def _checked(self, features: Tensor) -> Tensor:
        if len(features) != self.size:
            raise InputError(
                f"goal_encoder: '{self.name}' gives {len(features)} features, but a patch has {self.size}. "
                "Name the dual encoder that `encoder` is aligned with."
            )
        return features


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
