"""The grid of a search area, the areas that a split's images make, and the tasks that are drawn on them.

A cell is `row · size + column`, and `C` in a shape is the number of cells. No task is drawn by rejection.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor

from hf_rlft.errors import InputError
from hf_rlft.geo.data.goals import Alteration, GoalPictures
from hf_rlft.geo.data.images import clear_windows
from hf_rlft.geo.data.settings import EmbeddingConfig, settings_of

ACTIONS = ("up", "right", "down", "left")
_SHIFTS = ((-1, 0), (0, 1), (1, 0), (0, -1))
_ALTERATION_STREAM = 1


class Grid:
    """Tables to look cells up in.

    Attributes:
        neighbours: Shape `(C, 4)`: where each action leads. One that would leave the grid stays put.
        legal: Shape `(C, 4)`.
        distances: Shape `(C, C)`: Manhattan distances.
        offsets: Shape `(C, C)`: which of `num_offsets` displacements leads from the first cell to the second.
        move_offsets: Shape `(4,)`: the displacement that each action makes.
    """

    def __init__(self, size: int) -> None:
        self.size, self.num_cells, self.num_offsets = size, size**2, (2 * size - 1) ** 2
        cells = torch.arange(self.num_cells)
        self.places = torch.stack([cells // size, cells % size], dim=1)
        targets = self.places[:, None] + torch.tensor(_SHIFTS)
        self.legal = ((targets >= 0) & (targets < size)).all(dim=-1)
        self.neighbours = torch.where(self.legal, targets[..., 0] * size + targets[..., 1], cells[:, None])
        shifts = self.places[None] - self.places[:, None]
        self.distances = shifts.abs().sum(dim=-1)
        self.offsets = (shifts[..., 0] + size - 1) * (2 * size - 1) + shifts[..., 1] + size - 1
        self.move_offsets = self.num_offsets // 2 + torch.tensor(_SHIFTS) @ torch.tensor([2 * size - 1, 1])

    def best_actions(self, cells: Tensor, goals: Tensor) -> Tensor:
        """Return which of the four actions shorten the way from each cell to its goal."""
        return self.distances[self.neighbours[cells], goals[..., None]] < self.distances[cells, goals][..., None]

    def pair_probabilities(self, distances: Sequence[int] | None) -> np.ndarray:
        """Return the chance of each start and goal, shape `(C, C)`.

        Args:
            distances: One is drawn, and then a pair that far apart. `None` draws the goal uniformly.
        """
        check_distances(distances, self.size)
        apart = self.distances.numpy()
        kinds = [apart > 0] if distances is None else [apart == distance for distance in distances]
        return np.mean([kind / kind.sum() for kind in kinds], axis=0)


@cache
def grid_of(size: int) -> Grid:
    return Grid(size)


def check_distances(
    distances: Sequence[int] | None, size: int, budget: int | None = None, name: str = "distances"
) -> None:
    if distances is not None and len(distances) == 0:
        raise InputError(f"{name}: the list is empty. Name some distances, or leave it unset for a uniform goal.")
    for distance in distances or ():
        if not 1 <= distance <= 2 * (size - 1):
            raise InputError(
                f"{name}: a {size}×{size} grid holds distances from 1 to {2 * (size - 1)}, but not {distance}. "
                "Leave it out, or change `grid_size`."
            )
        if budget is not None and distance > budget:
            raise InputError(
                f"{name}: a goal {distance} moves away is out of reach in {budget}. Leave it out, or raise `budget`."
            )


@dataclass
class Tasks:
    """Areas of an atlas, each with two cells. All have shape `(B,)`.

    Attributes:
        descriptions: Shape `(B, features)`: a photo or a text to show in place of each goal's own patch.
        changes: From `Alteration.draw`: how each goal's picture differs from its patch.
    """

    areas: Tensor
    starts: Tensor
    goals: Tensor
    descriptions: Tensor | None = None
    changes: Tensor | None = None

    def __len__(self) -> int:
        return len(self.areas)

    def __getitem__(self, rows: slice | Tensor) -> "Tasks":
        return Tasks(**{name: column[rows] for name, column in vars(self).items() if column is not None})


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
        goal_pictures: Unset for data that was prepared before goals could be altered.
        grounds: Shape `(images,)`: a number that the two dates of a pair have in common.
    """

    def __init__(
        self,
        names: Sequence[str],
        blanks: Sequence[np.ndarray],
        features: Tensor,
        grid_size: int,
        embedding: EmbeddingConfig,
    ) -> None:
        corners = [torch.from_numpy(find_areas(*image, grid_size)) for image in zip(names, blanks, strict=True)]
        self.names, self.features, self.grid, self.embedding = list(names), features, grid_of(grid_size), embedding
        self.corners = torch.cat(corners)
        self.images = torch.repeat_interleave(torch.tensor([len(found) for found in corners]))
        self.goal_pictures: GoalPictures | None = None
        self.grounds, self.has_pairs = torch.arange(len(names)), False
        self.widths = torch.tensor([blank.shape[1] for blank in blanks])
        self._first_patches = torch.tensor([0, *(blank.size for blank in blanks)]).cumsum(dim=0)

    @classmethod
    def from_dataset(cls, images: Dataset, grid_size: int | None = None) -> "Atlas":
        if "settings" not in getattr(images, "features", ()) or len(images) == 0:
            raise InputError('Expected one split of geo data with an image in it, such as `load_data(...)["train"]`.')
        blanks, (embedding, prepared_for) = blanks_of(images), settings_of(images)
        flat = [row["features"][0].values.to_numpy() for row in images.select_columns("features").with_format("arrow")]
        features = torch.from_numpy(np.concatenate(flat)).view(sum(blank.size for blank in blanks), -1)
        atlas = cls(list(images["id"]), blanks, features, grid_size or prepared_for, embedding)
        if "goal_pixels" in images.column_names:
            atlas.goal_pictures, others = GoalPictures.from_dataset(images, embedding), list(images["goal_id"])
            atlas.grounds = torch.from_numpy(np.unique(list(map(min, atlas.names, others)), return_inverse=True)[1])
            atlas.has_pairs = others != atlas.names
        return atlas

    def look(self, areas: Tensor, cells: Tensor) -> Tensor:
        """Return the features `(B, T, features)` of cells `(B, T)` in areas `(B,)`."""
        images = self.images[areas, None]
        rows, columns = (self.corners[areas, None] + self.grid.places[cells]).unbind(dim=-1)
        patches = self._first_patches[images] + rows * self.widths[images] + columns
        return self.features.index_select(0, patches.flatten()).unflatten(0, cells.shape).float()

    def goal_features(self, tasks: Tasks) -> Tensor:
        if tasks.descriptions is not None:
            return tasks.descriptions
        if self.goal_pictures is None or not (self.has_pairs or tasks.changes is not None):
            return self.look(tasks.areas, tasks.goals[:, None])[:, 0]
        return self.goal_pictures.embed(self.goal_pixels(tasks)).float()

    def goal_pixels(self, tasks: Tasks) -> np.ndarray:
        places = self.corners[tasks.areas] + self.grid.places[tasks.goals]
        return self.require_pictures().cut(self.images[tasks.areas], places, tasks.changes)

    def require_pictures(self) -> GoalPictures:
        if self.goal_pictures is None:
            raise InputError("This prepared data holds no pixels to alter goals with. Run `hf-rlft prepare geo` again.")
        return self.goal_pictures

    def altered(self, tasks: Tasks, alteration: Alteration, seed: int, numbers: Tensor) -> Tasks:
        """Return the tasks with their goals' pictures changed, each as its episode's number decides."""
        if not alteration or self.goal_pictures is None:
            return tasks
        draws = episode_draws([seed, _ALTERATION_STREAM], numbers, alteration.DRAWS)
        return replace(tasks, changes=alteration.draw(draws, self.embedding.patch_size))


def episode_draws(seed: int | list[int], numbers: Tensor, width: int) -> Tensor:
    """Return `width` draws from [0, 1) for each numbered episode.

    They depend on the seed and the number alone, so neither a resume nor the number of processes can change them.
    """
    first, last = int(numbers.min()), int(numbers.max())
    generator = np.random.Generator(np.random.PCG64(seed).advance(first * width))
    return torch.from_numpy(generator.random((last - first + 1, width)))[numbers - first]


def draw_tasks(atlas: Atlas, distances: Sequence[int] | None, draws: Tensor) -> Tasks:
    """Turn draws `(B, 2)` into a uniform area each, and a pair of cells."""
    pairs = torch.from_numpy(_pick(atlas.grid.pair_probabilities(distances).flatten(), draws[:, 1].numpy()))
    return Tasks((draws[:, 0] * len(atlas.images)).long(), pairs // atlas.grid.num_cells, pairs % atlas.grid.num_cells)


def fixed_tasks(atlas: Atlas, distances: Sequence[int] | None, episodes: int, seed: int) -> Tasks:
    """Return at least `episodes` tasks, as many for each image, with pairs as evenly spread as their number allows."""
    generator, each = np.random.default_rng(seed), math.ceil(episodes / len(atlas.names))
    chances, areas, pairs = atlas.grid.pair_probabilities(distances).flatten(), [], []
    for image in range(len(atlas.names)):
        areas.append(np.resize(generator.permutation(np.flatnonzero(atlas.images == image)), each))
        order = generator.permutation(len(chances))
        # Systematic sampling: 600 tasks with a uniform goal are each pair of a 5×5 grid once.
        pairs.append(order[_pick(chances[order], (np.arange(each) + generator.random()) / each)])
    chosen = torch.from_numpy(np.concatenate(pairs))
    return Tasks(torch.from_numpy(np.concatenate(areas)), chosen // atlas.grid.num_cells, chosen % atlas.grid.num_cells)


def described_tasks(atlas: Atlas, images: Dataset, kind: str, episodes: int, seed: int) -> Tasks | None:
    """Return tasks for the goals of one kind that a table gave: a uniform area around each, and a uniform start."""
    goals, grid = [], atlas.grid
    for image, row in enumerate(images.select_columns(["goal_kinds", "goal_patches", "goal_features"])):
        features = torch.tensor(row["goal_features"]).view(len(row["goal_kinds"]), atlas.features.size(1))
        for goal_kind, patch, description in zip(row["goal_kinds"], row["goal_patches"], features, strict=True):
            places = torch.tensor(divmod(patch, int(atlas.widths[image]))) - atlas.corners
            around = ((atlas.images == image) & ((places >= 0) & (places < grid.size)).all(dim=1)).nonzero()[:, 0]
            if goal_kind == kind and len(around):
                goals.append((around, places[around, 0] * grid.size + places[around, 1], description))
    if not goals:
        return None
    generator, each, parts = torch.Generator().manual_seed(seed), math.ceil(episodes / len(goals)), []
    for around, cells, description in goals:
        picks = torch.randint(len(around), (each,), generator=generator)
        starts = (cells[picks] + torch.randint(1, grid.num_cells, (each,), generator=generator)) % grid.num_cells
        parts.append((around[picks], starts, cells[picks], description.expand(each, -1)))
    return Tasks(*(torch.cat(column) for column in zip(*parts, strict=True)))


def _pick(chances: np.ndarray, draws: np.ndarray) -> np.ndarray:
    ladder = chances.cumsum()
    return np.searchsorted(ladder, draws * ladder[-1], side="right")
