"""A split's patches in memory, and the areas that they make."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.errors import InputError
from hf_rlft.geo.data.embedding import settings_of
from hf_rlft.geo.data.images import clear_windows
from hf_rlft.geo.grid import grid_of


@dataclass
class Tasks:
    """Areas of an atlas, each with two cells. All have shape `(B,)`.

    Attributes:
        descriptions: Shape `(B, features)`: a photo or a text to show in place of each goal's own patch.
    """

    areas: Tensor
    starts: Tensor
    goals: Tensor
    descriptions: Tensor | None = None

    def __len__(self) -> int:
        return len(self.areas)

    def __getitem__(self, rows: slice) -> "Tasks":
        descriptions = None if self.descriptions is None else self.descriptions[rows]
        return Tasks(self.areas[rows], self.starts[rows], self.goals[rows], descriptions)


def find_areas(name: str, blank: np.ndarray, grid_size: int) -> np.ndarray:
    """Return the row and column of the top left patch of each window that has nothing blank."""
    if min(blank.shape) < grid_size:
        raise InputError(
            f"{name}: has {blank.shape[1]}×{blank.shape[0]} patches, too few for a {grid_size}×{grid_size} area. "
            "Lower `grid_size`, or prepare the images with a smaller `patch_size`."
        )
    if len(corners := np.argwhere(clear_windows(blank, grid_size))) == 0:
        raise InputError(
            f"{name}: every {grid_size}×{grid_size} area has a blank patch. "
            f"Use another image, or prepare the data with `grid_size: {grid_size}`, which leaves this one out."
        )
    return corners


def blanks_of(images: Dataset) -> list[np.ndarray]:
    rows = images.select_columns(["blank", "rows"]).with_format("numpy")
    return [row["blank"].reshape(row["rows"], -1) for row in rows]


class Atlas:
    """Every window of an image's lattice is an area.

    Attributes:
        features: Shape `(patches, features)`, image after image.
        images: Shape `(areas,)`: the image of each area, in order.
        corners: Shape `(areas, 2)`: the row and column of its top left patch in that image.
    """

    def __init__(self, names: Sequence[str], blanks: Sequence[np.ndarray], features: Tensor, grid_size: int) -> None:
        corners = [torch.from_numpy(find_areas(*image, grid_size)) for image in zip(names, blanks, strict=True)]
        self.names, self.features, self.grid = list(names), features, grid_of(grid_size)
        self.corners = torch.cat(corners)
        self.images = torch.repeat_interleave(torch.tensor([len(own) for own in corners]))
        self.widths = torch.tensor([blank.shape[1] for blank in blanks])
        self._first_patches = torch.tensor([0, *(blank.size for blank in blanks)]).cumsum(dim=0)

    @classmethod
    def from_dataset(cls, images: Dataset, grid_size: int | None = None) -> "Atlas":
        blanks = blanks_of(images)
        flat = [row["features"][0].values.to_numpy() for row in images.select_columns("features").with_format("arrow")]
        features = torch.from_numpy(np.concatenate(flat)).view(sum(blank.size for blank in blanks), -1)
        return cls(list(images["id"]), blanks, features, grid_size or settings_of(images)[1])

    def look(self, areas: Tensor, cells: Tensor) -> Tensor:
        """Return the features `(B, T, features)` of cells `(B, T)` in areas `(B,)`."""
        images = self.images[areas, None]
        rows, columns = (self.corners[areas, None] + self.grid.places[cells]).unbind(dim=-1)
        patches = self._first_patches[images] + rows * self.widths[images] + columns
        return self.features.index_select(0, patches.flatten()).unflatten(0, cells.shape).float()

    def goal_features(self, tasks: Tasks) -> Tensor:
        return self.look(tasks.areas, tasks.goals[:, None])[:, 0] if tasks.descriptions is None else tasks.descriptions
