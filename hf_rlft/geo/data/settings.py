"""The settings for reading images and embedding their patches, and how prepared data records them."""

import json
from dataclasses import asdict, dataclass, fields
from math import inf

from datasets import Dataset

from hf_rlft.data.splits import check_shares
from hf_rlft.data.storage import FORMAT_VERSION, check_version
from hf_rlft.errors import InputError
from hf_rlft.runs.keys import key


@dataclass
class EmbeddingConfig:
    """All that decides an image's features. Prepared data and models carry it, to treat new images alike."""

    patch_size: int = key(32, "A patch is this many pixels wide. For JPEG files, use a multiple of 16.", least=4)
    image_size: int | None = key(None, "Each image is first resized to a square with this side.", least=8)
    edge_depth: int = key(2, "A patch's features keep this many lines of raw pixels along each side.", least=0)
    edge_bins: int = key(32, "Each of those lines is averaged down to at most this many pixels.", least=4)
    encoder: str | None = key(None, "This vision model, a Hub id or a folder, adds features to each patch.")
    encoder_features: str = key(
        "edges",
        "The encoder gives its `pooled` output, or a layer's feature map as a coarse `grid` or as four `edges`.",
        choices=["pooled", "grid", "edges"],
    )
    encoder_layer: int = key(1, "This hidden state is the feature map. A negative index counts from the last.")
    encoder_bins: int = key(2, "The feature map is averaged down to this many cells along each side.", least=1)
    encoder_input_size: int | None = key(
        None, "Patches are resized to this side, not the encoder's usual one.", least=4
    )
    image_mean: list[float] | None = key(None, "This mean replaces that of the encoder's image processor.")
    image_std: list[float] | None = key(None, "This standard deviation replaces that of the image processor.")
    goal_encoder: str | None = key(None, "This dual encoder, such as CLIP, embeds goals that are photos or text.")
    bands: list[int] | None = key(None, "These bands, counted from 1, are red, green and blue. One band is grey.")
    value_range: list[float] | None = key(None, "These values are black and white in images of more than 8 bits.")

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
    """The keys of a recipe's `prepare`, and the options of `load_data`. Prepared data and models carry them.

    With JPEG files, keep `patch_size` a multiple of 16, or the phase of the file's blocks could tell where a patch
    lies. An `encoder`'s patches are resized and never cropped.

    **Bands.** Without `bands`, the reader takes those that the file names red, green and blue, or else the first three,
    or the first of two. `bands` applies to every TIFF, JPEG 2000 and 16-bit PNG file.

    **Contrast.** Values of more than 8 bits are spread linearly over 1 to 254, on one scale for all three bands. The
    scale runs between the image's 0.5th and 99.5th percentiles, unless `value_range` gives its ends. An image that lies
    wholly outside that range is an error. A goal photo ignores both keys.

    **No data.** A pixel is blank if the file's no-data value, mask or alpha band says so, if all its bands are 0, NaN,
    or −9999 and below, or if it has its type's highest value. Only the named file is opened, so a VRT mosaic is refused
    and `.aux.xml`, `.msk` and `.ovr` files are not read. An image may have up to 178 million pixels. The published
    `.npy` embeddings are pickles, and are not read.

    **Photos and text as goals** need `encoder_features: pooled`, `edge_depth: 0`, and a `goal_encoder` that shares the
    `encoder`'s space. Training always uses aerial goals. To measure the others, name a table in `goals` with the
    columns `image`, `x` and `y` (pixels from the top left, or empty for the centre), and `photo` (a path from the
    table's folder) or `text`. The results then have `photo_` and `text_` metrics.
    """

    grid_size: int = key(5, "A search area has this many patches along each side.", least=2)
    max_blank_share: float = key(0.5, "A patch is blank if more of it is white, black or transparent.", least=0)
    split_table: str | None = key(None, "This CSV file of `image_id` and `partition` sets each image's split.")
    validation_share: float = key(0.15, "This share of the images is for validation, if none has a split.", least=0)
    test_share: float = key(0.15, "This share of the images is for testing, if none has a split.", least=0)
    split_seed: int = key(0, "This seed decides the random split.", least=0)
    dates: list[str | int] = key(
        ["before", "after"], "Images of one name in folders with these two names are the same ground on two dates."
    )
    goals: str | None = key(None, "This CSV file lists goals to evaluate on: `image`, `x`, `y`, `photo`, `text`.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_shares(self.validation_share, self.test_share)
        if len({str(name).lower() for name in self.dates}) != len(self.dates) or len(self.dates) not in (0, 2):
            raise ValueError("`dates` needs the names of two folders, such as [before, after], or none.")
        if self.goals and not self.goal_encoder:
            raise ValueError("`goals` needs a `goal_encoder`, such as openai/clip-vit-base-patch32.")
        if self.image_size and self.image_size < self.grid_size * self.patch_size:
            raise ValueError(f"`image_size` must be at least `grid_size` × `patch_size`, but is {self.image_size}.")

    @property
    def embedding(self) -> EmbeddingConfig:
        return EmbeddingConfig(**{setting.name: getattr(self, setting.name) for setting in fields(EmbeddingConfig)})


def describe(config: EmbeddingConfig, grid_size: int, dates: list | None = None) -> str:
    """Return the `settings` of a row. Each row has them, since a dataset's metadata does not survive every format."""
    # Left out if unset, so that the rows keep the fingerprint by which a run of version 0.1.0 resumes.
    embedding = {name: value for name, value in asdict(config).items() if value or name not in ("bands", "value_range")}
    settings = {"format_version": FORMAT_VERSION, "grid_size": grid_size, "embedding": embedding}
    return json.dumps(settings | ({"dates": dates} if dates else {}))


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
