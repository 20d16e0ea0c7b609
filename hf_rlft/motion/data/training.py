"""Clips in the shapes that each stage trains on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Windows(torch.utils.data.Dataset[dict[str, Tensor]]):
    """Every run of `size` frames in the clips, `stride` frames apart."""

    def __init__(self, clips: Sequence[np.ndarray], size: int, stride: int = 1) -> None:
        self.clips, self.size, self.stride = clips, size, stride
        self._ends = np.cumsum([len(range(0, len(clip) - size + 1, stride)) for clip in clips])

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        clip = int(np.searchsorted(self._ends, index, side="right"))
        start = (index - (self._ends[clip - 1] if clip else 0)) * self.stride
        return {"features": torch.from_numpy(self.clips[clip][start : start + self.size])}


def caption_pairs(captions: Sequence[Sequence[str]], motions: Sequence[Any]) -> list[tuple[str, Any]]:
    """Pair each clip's motion, in any form, with each of its captions."""
    return [(caption, motion) for texts, motion in zip(captions, motions, strict=True) for caption in texts]
