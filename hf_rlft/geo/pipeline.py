"""Using a trained agent on a new image."""

import json
import logging
import os
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset
from PIL import Image
from torch import Tensor

from hf_rlft.data.images import read_raster
from hf_rlft.errors import InputError
from hf_rlft.geo.acting import AgentPolicy
from hf_rlft.geo.configs import GenerateConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks
from hf_rlft.geo.data.config import EmbeddingConfig, GeoDataConfig
from hf_rlft.geo.data.drawn import DRAWN, FIRST_UNUSED_SEED, draw_landscape
from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.images import Lattice, bands_left_out, clear_windows, read_goal_photo, to_rgb
from hf_rlft.geo.data.rows import read_preview
from hf_rlft.geo.data.tasks import fixed_tasks
from hf_rlft.geo.evaluation.rows import atlas_for
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.geo.modeling.saving import load_agent
from hf_rlft.geo.search import Search, output_format
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.system import Samples

logger = logging.getLogger(__name__)

_SAMPLES = 4
_NOWHERE = -1
_MAY_BE_DEEP = ("PNG", "TIFF", "JPEG2000")


class GeoSearch:
    """Searches an area of an aerial image for a goal."""

    def __init__(self, folder: Path) -> None:
        self.agent = load_agent(folder).to(PartialState().device)
        self.embedding = EmbeddingConfig(**self.agent.config.embedding)
        self._embedder = cache(self._load_embedder)

    def __call__(self, image: str | Path | Image.Image, seed: int | None = None, **settings: Any) -> Search:
        """
        Args:
            image: An image, its path, or `drawn` for a made-up one.
            seed: Picks whatever `settings` leave open.
            settings: The fields of `GenerateConfig`, such as `start`, `goal` and `goal_text`.
        """
        config = build_config(GenerateConfig, settings, "generate", {})
        size, generator = self.agent.config.grid_size, np.random.default_rng(None if seed is None else abs(seed))
        name = "The image" if isinstance(image, Image.Image) else image
        lattice = Lattice.cut(self._open(image, generator), self.embedding.patch_size, self.embedding.image_size)
        lattice.require_area(size, name)
        row, column = _choose_area(lattice, size, config, generator, name)
        area = Lattice(lattice.pixels[row : row + size, column : column + size].copy())
        start, goal = _choose_cells(size, config, generator)

        embedder = self._embedder(config.encoder, config.goal_encoder if _is_described(config) else None)
        shown, description = _described_goal(embedder, config) if _is_described(config) else (None, None)
        atlas = Atlas([str(name)], [np.zeros(area.shape, bool)], embedder(area.patches), size)
        if atlas.features.size(1) != self.agent.config.encoder_size + self.embedding.num_edge_features:
            raise InputError(
                f"encoder: '{embedder.config.encoder}' is not the one that the model trained on. Name that."
            )
        task = Tasks(torch.tensor([0]), torch.tensor([start]), torch.tensor([goal]), description)
        return _search(self.agent, atlas, task, area, (row, column), shown)

    def _open(self, image: str | Path | Image.Image, generator: np.random.Generator) -> Image.Image:
        if isinstance(image, Image.Image):
            # Pillow would load only the top 8 bits of deep colour. Until it has loaded, the file is all there is.
            is_unread = getattr(image, "tile", None) and image.tell() == 0 and image.format in _MAY_BE_DEEP
            if is_unread and Path(name := os.fsdecode(getattr(image, "filename", ""))).is_file():
                raster = read_raster(Path(name), self.embedding.bands)
                if self.embedding.bands or not isinstance(raster.pixels, Image.Image):
                    return to_rgb(raster.pixels, name, self.embedding.value_range)
            return to_rgb(image, value_range=self.embedding.value_range)
        if image == DRAWN and not Path(DRAWN).is_file():
            side = max(384, self.agent.config.grid_size * self.embedding.patch_size)
            return draw_landscape(int(generator.integers(FIRST_UNUSED_SEED, 2**31)), side)
        raster = read_raster(Path(image).expanduser(), self.embedding.bands)
        if raster.only_bands:
            logger.warning("Left out: %s of %s.", bands_left_out(raster), image)
        return to_rgb(raster.pixels, image, self.embedding.value_range)

    def _load_embedder(self, encoder: str | None, goal_encoder: str | None) -> Embedder:
        if encoder and not self.embedding.encoder:
            raise InputError("encoder: this model reads raw pixel edges alone, so has no encoder. Leave the flag out.")
        given = {name: value for name, value in {"encoder": encoder, "goal_encoder": goal_encoder}.items() if value}
        try:
            config = replace(self.embedding, **given)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"This model cannot take such a goal: {error} Train one on data prepared so.") from None
        return Embedder(config)


def _is_described(config: GenerateConfig) -> bool:
    return config.goal_photo is not None or config.goal_text is not None


def _described_goal(embedder: Embedder, config: GenerateConfig) -> tuple[Image.Image | str, Tensor]:
    if not embedder.config.goal_encoder:
        raise InputError("A photo or a text needs a dual encoder. Add `--goal_encoder NAME`, such as a CLIP model.")
    if config.goal_text is not None:
        return config.goal_text, embedder.goals.text(config.goal_text)[None]
    photo = read_goal_photo(Path(str(config.goal_photo)).expanduser())
    return photo, embedder.goals.photo(photo)[None]


def _choose_area(
    lattice: Lattice, size: int, config: GenerateConfig, generator: np.random.Generator, name: object
) -> tuple[int, int]:
    clear = clear_windows(lattice.blank(GeoDataConfig.max_blank_share), size)
    corners = np.argwhere(clear)
    for axis, (flag, place) in enumerate({"row": config.row, "column": config.column}.items()):
        if place is not None:
            if place >= clear.shape[axis]:
                raise InputError(
                    f"{flag}: an area of {name} can begin at 0 to {clear.shape[axis] - 1}, but not {place}."
                )
            corners = corners[corners[:, axis] == place]
    if config.row is not None and config.column is not None:
        return config.row, config.column
    if len(corners) == 0:
        raise InputError(f"{name}: every area has a blank patch. To search one anyway, give `--row` and `--column`.")
    row, column = generator.choice(corners).tolist()
    return row, column


def _choose_cells(size: int, config: GenerateConfig, generator: np.random.Generator) -> tuple[int, int]:
    for flag, cell in {"start": config.start, "goal": config.goal}.items():
        if cell is not None and cell >= size**2:
            raise InputError(f"{flag}: a {size}×{size} grid has the cells 0 to {size**2 - 1}, but not {cell}.")
    free = [cell for cell in generator.permutation(size**2).tolist() if cell not in (config.start, config.goal)]
    start = free[0] if config.start is None else config.start
    return start, (_NOWHERE if _is_described(config) else free[1]) if config.goal is None else config.goal


def _search(
    agent: GeoAgent,
    atlas: Atlas,
    task: Tasks,
    area: Lattice,
    corner: tuple[int, int],
    shown: Image.Image | str | None = None,
) -> Search:
    policy, goal = AgentPolicy(agent, atlas, task), int(task.goals)
    (path,) = policy.play().paths()
    beliefs = policy.log_beliefs[0, : len(path) - 1].exp().numpy()
    shown = Image.fromarray(area.patches[goal]) if shown is None else shown
    return Search(area, corner, path, None if goal == _NOWHERE else goal, shown, beliefs)


def generate(folder: Path, image: str, output: Path | None, seed: int | None, config: GenerateConfig) -> str:
    if output is not None:
        output_format(output)
    search = GeoSearch(folder)(image, seed, **asdict(config))
    if output is not None:
        search.save(output)
    return json.dumps(search.as_dict())


def samples(models: dict[str, Path], images: Dataset) -> Samples:
    """Draw each model's search on one task in each of a few images."""
    agents = {name: load_agent(folder) for name, folder in models.items()}
    images = images.select(np.unique(np.linspace(0, len(images) - 1, _SAMPLES).astype(int)))
    atlas = atlas_for(list(agents.values())[-1], images)
    tasks, size, drawn = fixed_tasks(atlas, None, len(images), seed=0), atlas.grid.size, Samples()
    for index, image in enumerate(images.select_columns(["id", "rows", "preview"])):
        task = tasks[index : index + 1]
        row, column = atlas.corners[task.areas[0]].tolist()
        area = Lattice(read_preview(image["preview"], image["rows"]).pixels[row : row + size, column : column + size])
        searches = {name: _search(agent, atlas, task, area, (row, column)) for name, agent in agents.items()}
        drawn.append((image["id"], {name: search.encode("PNG") for name, search in searches.items()}))
    return drawn
