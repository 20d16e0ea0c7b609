"""The settings for reading images and embedding their patches."""

from dataclasses import dataclass, fields
from math import inf

from hf_rlft.runs.keys import key


@dataclass
class EmbeddingConfig:
    """All that decides an image's features. Prepared data and models carry it, to treat new images alike."""

    patch_size: int = key(32, "A patch's side in pixels. For JPEG files, keep it a multiple of 16.", least=4)
    image_size: int | None = key(None, "Resize each image to a square with this side first.", least=8)
    edge_depth: int = key(2, "Lines of raw pixels kept along each side of a patch. 0 keeps none.", least=0)
    edge_bins: int = key(32, "Each line is averaged into this many pixels, if it has more.", least=4)
    encoder: str | None = key(None, "A vision model on the Hub or in a folder, whose features join the pixel edges.")
    encoder_features: str = key(
        "edges",
        "Its `pooled` output; or a layer's map, as a coarse `grid` or as its four `edges`.",
        choices=["pooled", "grid", "edges"],
    )
    encoder_layer: int = key(1, "Which of its hidden states gives that map. Negative counts from the last.")
    encoder_bins: int = key(2, "Cells along each side of that map.", least=1)
    encoder_input_size: int | None = key(None, "By default, the size that the model names, or the patch's.", least=4)
    image_mean: list[float] | None = key(None, "Of the encoder's input. By default, its image processor's.")
    image_std: list[float] | None = key(None, "Likewise.")
    goal_encoder: str | None = key(None, "A dual encoder, such as CLIP, for goals given as a photo or as text.")
    bands: list[int] | None = key(None, "The bands, from 1, to take as red, green and blue, or one to take as grey.")
    value_range: list[float] | None = key(None, "Black and white in deep images. By default, each image's own.")

    def __post_init__(self) -> None:
        self.edge_bins = min(self.edge_bins, self.patch_size)
        if not self.edge_depth and not self.encoder:
            raise ValueError("with `edge_depth: 0` and no `encoder`, a patch would have no features. Set one of them.")
        if self.edge_depth > self.patch_size:
            raise ValueError(f"`edge_depth` is {self.edge_depth}, but a patch has only {self.patch_size} lines.")
        if self.goal_encoder and (self.edge_depth or self.encoder_features != "pooled"):
            raise ValueError(
                "a photo or a text has no edges to compare, so `goal_encoder` needs `edge_depth: 0`, "
                "`encoder_features: pooled`, and an `encoder` that shares its space."
            )
        for name in ("image_mean", "image_std"):
            if (numbers := getattr(self, name)) is not None and len(numbers) != 3:
                raise ValueError(f"`{name}` needs three numbers, for red, green and blue.")
        if self.image_std is not None and min(self.image_std) <= 0:
            raise ValueError("`image_std` must be above 0.")
        if self.bands is not None and (len(self.bands) not in (1, 3) or min(self.bands) < 1):
            raise ValueError("`bands` needs one number or three, counted from 1, such as [3, 2, 1].")
        if (ends := self.value_range) is not None and not (len(ends) == 2 and -inf < ends[0] < ends[1] < inf):
            raise ValueError("`value_range` needs a low number and a higher one, such as [0, 3000].")

    @property
    def num_edge_features(self) -> int:
        return 4 * self.edge_depth * 3 * self.edge_bins


@dataclass
class GeoDataConfig(EmbeddingConfig):
    grid_size: int = key(5, "Patches along each side of a search area. Every image must hold one.", least=2)
    max_blank_share: float = key(0.5, "A patch is blank if more of it is white, black or transparent.", least=0)
    split_table: str | None = key(None, "A CSV file with `image_id` and `partition`, in place of split folders.")
    validation_share: float = key(0.15, "The share of images to validate on, where nothing names splits.", least=0)
    test_share: float = key(0.15, "The share of images to test on, likewise.", least=0)
    split_seed: int = key(0, "The seed of that split.", least=0)
    goals: str | None = key(None, "A CSV file of goals to evaluate on: `image`, `x`, `y`, and `photo` or `text`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.validation_share + self.test_share >= 1:
            raise ValueError("`validation_share` and `test_share` must add up to less than 1.")
        if self.goals and not self.goal_encoder:
            raise ValueError("`goals` needs a `goal_encoder`, such as openai/clip-vit-base-patch32.")
        if self.image_size and self.image_size < self.grid_size * self.patch_size:
            raise ValueError(f"`image_size` must be at least `grid_size` × `patch_size`, but is {self.image_size}.")

    @property
    def embedding(self) -> EmbeddingConfig:
        return EmbeddingConfig(**{own.name: getattr(self, own.name) for own in fields(EmbeddingConfig)})
