"""The settings for reading raw dialogs and images."""

from dataclasses import dataclass

from hf_rlft.runs.keys import key

DEFAULT_ENCODER = "microsoft/resnet-18"


@dataclass
class DialogDataConfig:
    encoder: str | None = key(None, "A vision model for the images. Unset: feature files, or with none a ResNet-18.")
    grid_size: int = key(3, "Its last map is pooled to this many regions a side.", least=1)
    image_size: int = key(224, "Images are resized to a square with this side.", least=8)
