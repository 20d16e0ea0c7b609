"""Using a trained agent on a new image, and saving the search as JSON or as a picture."""

import io
import json
import logging
import os
import textwrap
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from datasets import Dataset
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from hf_rlft.data.images import read_raster
from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.errors import InputError
from hf_rlft.geo.configs import GenerateConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks, fixed_tasks
from hf_rlft.geo.data.embedding import Embedder
from hf_rlft.geo.data.images import Lattice, bands_left_out, clear_windows, draw_landscape, read_goal_photo, to_rgb
from hf_rlft.geo.data.loading import DRAWN, FIRST_UNUSED_SEED
from hf_rlft.geo.data.settings import GeoDataConfig
from hf_rlft.geo.extensions.recognition import likeness, name_goal
from hf_rlft.geo.modeling import AgentPolicy, GeoAgent
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.system import Pipeline, Samples

logger = logging.getLogger(__name__)

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".gif": "GIF", ".json": "JSON"}
_MAP, _PANEL, _MARGIN, _CAPTION = 480, 144, 12, 28
_PATH, _START, _GOAL, _INK = "#ffd400", "#00c8ff", "#ff2d55", "#1f2933"
_MILLISECONDS_A_MOVE = 600
_SAMPLES = 4
_NOWHERE = -1
_SIZE_TOLERANCE = 0.1
_MAY_BE_DEEP = ("PNG", "TIFF", "JPEG2000")


@dataclass
class Search:
    """What a call of `GeoSearch` returns. Cells are `row · size + column` within the area.

    Attributes:
        path: The cells that the agent went through, from its start.
        area: The patches that could be visited.
        corner: The row and column of the area's top left patch in its image.
        goal: Its cell, if that is known.
        shown: What the agent was given of the goal: a picture or a text.
        beliefs: Shape `(moves, C)`: the chance that the agent gave each cell before each move.
        believed_goal, confidence: For a `goal_image` whose cell is not known: the likeliest cell, and its chance if
            the goal is in the area at all.
    """

    area: Lattice
    corner: tuple[int, int]
    path: list[int]
    goal: int | None
    shown: Image.Image | str
    beliefs: np.ndarray
    believed_goal: int | None = None
    confidence: float | None = None

    @property
    def found(self) -> bool | None:
        return None if self.goal is None else self.path[-1] == self.goal

    def as_dict(self) -> dict[str, Any]:
        place = {"row": self.corner[0], "column": self.corner[1], "start": self.path[0], "goal": self.goal}
        named = {} if self.confidence is None else {"believed_goal": self.believed_goal, "confidence": self.confidence}
        return {**place, "path": self.path, "moves": len(self.path) - 1, "found": self.found, **named}

    def save(self, path: str | Path) -> None:
        """The extension picks the format: `.png` or `.jpg`, `.gif` for move by move, or `.json`."""
        write_output(Path(path), self.encode(_FORMATS[output_suffix(Path(path), _FORMATS, "a search")]))

    def encode(self, kind: str) -> bytes:
        if kind == "JSON":
            return (json.dumps(self.as_dict()) + "\n").encode()
        file = io.BytesIO()
        if kind == "GIF":
            first, *rest = map(self.draw, range(len(self.path)))
            durations = [_MILLISECONDS_A_MOVE] * len(rest) + [4 * _MILLISECONDS_A_MOVE]
            first.save(file, kind, save_all=True, append_images=rest, duration=durations, loop=0)
        else:
            self.draw(len(self.path) - 1).save(file, kind)
        return file.getvalue()

    def draw(self, moves: int) -> Image.Image:
        """Draw the path after some moves, beside the goal and the agent's belief."""
        page = Image.new("RGB", (_MAP + _PANEL + 2 * _MARGIN, _MAP + _CAPTION), "white")
        page.paste(self._map(self.path[: moves + 1]))
        pen, font, left = ImageDraw.Draw(page), ImageFont.load_default(14), _MAP + _MARGIN
        pen.text((left, 4), "goal", _INK, font)
        if isinstance(self.shown, str):
            pen.text((left, _CAPTION), textwrap.fill(self.shown, 18, max_lines=8), _INK, font)
        else:
            page.paste(ImageOps.fit(self.shown, (_PANEL, _PANEL)), (left, _CAPTION))
        step = min(moves, len(self.beliefs) - 1)
        pen.text((left, _PANEL + 2 * _CAPTION + 4), f"belief before move {step + 1}", _INK, font)
        grey = Image.fromarray((255 * self.beliefs[step] ** 0.5).astype(np.uint8).reshape(self.area.shape))
        belief = ImageOps.colorize(grey, "#eef1f4", _GOAL).resize((_PANEL, _PANEL), Image.Resampling.NEAREST)
        page.paste(belief, (left, _PANEL + 3 * _CAPTION))
        endings = {True: ": found", False: ": out of moves", None: ": out of moves; the goal's cell was not given"}
        if self.confidence is not None:
            endings[None] = (
                f": the goal is believed to be cell {self.believed_goal}, with confidence {self.confidence:.2f}"
            )
        pen.text((4, _MAP + 5), f"move {moves}{endings[self.found] * (moves == len(self.path) - 1)}", _INK, font)
        return page

    def _map(self, path: list[int]) -> Image.Image:
        size = self.area.shape[0]
        side, is_seen = _MAP / size, np.isin(np.arange(size**2), path).reshape(size, size, 1, 1, 1)
        dimmed = Lattice(np.where(is_seen, self.area.pixels, self.area.pixels // 2))
        image = dimmed.image().resize((_MAP, _MAP), Image.Resampling.BICUBIC)
        pen = ImageDraw.Draw(image)
        for line in side * np.arange(1, size):
            pen.line([line, 0, line, _MAP], "white")
            pen.line([0, line, _MAP, line], "white")
        if (marked := self.goal if self.confidence is None or path != self.path else self.believed_goal) is not None:
            top, left = (side * place for place in divmod(marked, size))
            pen.rectangle([left, top, left + side, top + side], outline=_GOAL, width=4)
        # Each point sits a little further along the diagonal, so that a way back does not hide the way out.
        shifts = 0.35 + 0.3 * np.arange(len(path)) / len(self.path)
        points = [(side * (at % size + by), side * (at // size + by)) for at, by in zip(path, shifts, strict=True)]
        pen.line(points, _INK, width=7, joint="curve")
        pen.line(points, _PATH, width=3, joint="curve")
        for number, point in enumerate(points):
            pen.circle(point, 9, _PATH if number else _START, _INK)
            pen.text(point, str(number), _INK, ImageFont.load_default(11), anchor="mm")
        return image


class GeoSearch:
    """Searches an area of an aerial image for a goal. `model` is an agent, or a name for `from_pretrained`."""

    def __init__(self, model: GeoAgent | str | Path) -> None:
        self.agent = model if isinstance(model, GeoAgent) else GeoAgent.from_pretrained(model).to(PartialState().device)
        self.embedding = self.agent.embedding
        self._embedder = cache(self._load_embedder)

    def __call__(self, image: str | Path | Image.Image, seed: int | None = None, **settings: Any) -> Search:
        """Search one area.

        Args:
            image: An image, its path, or `drawn` for a made-up one.
            seed: Picks whatever `settings` leave open.
            settings: The fields of `GenerateConfig`, such as `start`, `goal` and `goal_image`. That may be an image.
        """
        if isinstance(sought := settings.get("goal_image"), Path | Image.Image):
            settings["goal_image"] = str(sought)
        config = build_config(GenerateConfig, settings, "generate", {})
        size, generator = self.agent.config.grid_size, np.random.default_rng(None if seed is None else abs(seed))
        name = "The image" if isinstance(image, Image.Image) else image
        whole = self._open(image, generator)
        lattice = Lattice.cut(whole, self.embedding.patch_size, self.embedding.image_size)
        lattice.require_area(size, name)
        row, column = _choose_area(lattice, size, config, generator, name)
        area = lattice.window(row, column, size)
        start, goal = _choose_cells(size, config, generator)

        embedder = self._embedder(config.encoder, config.goal_encoder if config.describes_goal else None)
        shown, description = _described_goal(embedder, config) if config.describes_goal else (None, None)
        if sought is not None:
            if not self.embedding.value_range and _is_deep(sought):
                raise InputError(
                    "goal_image: it has more than 8 bits, so would be stretched unlike the image. Give both as 8-bit "
                    "pictures, or train on data that was prepared with `value_range`."
                )
            shown = self._as_patch(self._open(sought, generator), whole)
            description = embedder(np.array(shown)[None]).float()
            if lattice.shape != area.shape and None in (config.row, config.column):
                logger.warning(
                    "The area is drawn at random, so may not hold the goal. Place it with `row` and `column`."
                )
        atlas = Atlas([str(name)], [np.zeros(area.shape, bool)], embedder(area.patches), size, self.embedding)
        if atlas.features.size(1) != self.agent.config.encoder_size + self.embedding.num_edge_features:
            raise InputError(
                f"encoder: '{embedder.config.encoder}' is not the one that the model trained on. Name that."
            )
        task = Tasks(torch.tensor([0]), torch.tensor([start]), torch.tensor([goal]), description)
        search = _search(self.agent, atlas, task, area, (row, column), shown)
        return search if sought is None or search.goal is not None else _with_goal_named(search)

    def _as_patch(self, picture: Image.Image, searched: Image.Image) -> Image.Image:
        side, resized = self.embedding.patch_size, self.embedding.image_size
        width, height = (round(side * length / (resized or length)) for length in searched.size)
        if max(abs(picture.width / width - 1), abs(picture.height / height - 1)) > _SIZE_TOLERANCE:
            logger.warning(
                "The goal's picture has %d×%d pixels, and is taken to show one patch of ground, which in the image has "
                "%d×%d. If it shows more or less, crop it to that ground.",
                *(*picture.size, width, height),
            )
        return picture.resize((side, side), Image.Resampling.BICUBIC)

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
            config = replace(self.embedding, **given)
        except ValueError as error:
            raise InputError(f"This model cannot take such a goal: {error} Train one on data prepared so.") from None
        return Embedder(config)


def _is_deep(picture: str | Path | Image.Image) -> bool:
    if isinstance(picture, Image.Image):
        return picture.mode.startswith(("I", "F"))
    return not isinstance(read_raster(Path(picture).expanduser()).pixels, Image.Image)


def _described_goal(embedder: Embedder, config: GenerateConfig) -> tuple[Image.Image | str, Tensor]:
    if not embedder.config.goal_encoder:
        if embedder.config.edge_depth or embedder.config.encoder_features != "pooled":
            raise InputError(
                "This model cannot take a ground photo or a text. Give an aerial picture as `--goal_image`."
            )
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
    if config.goal is not None:
        return start, config.goal
    return start, _NOWHERE if config.describes_goal or config.goal_image is not None else free[1]


def _with_goal_named(search: Search) -> Search:
    """No move depends on a later one, so to cut the path short is to have stopped there."""
    alike = likeness(np.asarray(search.shown), search.area.patches[search.path])
    moves, cell, chance = name_goal(search.path, search.beliefs, alike)
    path, beliefs = search.path[: moves + 1], search.beliefs[: max(moves, 1)]
    return replace(search, path=path, beliefs=beliefs, believed_goal=cell, confidence=round(chance, 3))


def _search(
    agent: GeoAgent, atlas: Atlas, task: Tasks, area: Lattice, corner: tuple[int, int], shown: Any = None
) -> Search:
    policy, goal = AgentPolicy(agent, atlas, task), int(task.goals)
    (path,) = policy.play().paths()
    beliefs = policy.log_beliefs[0, : len(path) - 1].exp().numpy()
    shown = Image.fromarray(area.patches[goal]) if shown is None else shown
    return Search(area, corner, path, None if goal == _NOWHERE else goal, shown, beliefs)


def generate(folder: Path, image: str, output: Path | None, seed: int | None, config: GenerateConfig) -> str:
    """Run `hf-rlft generate`: save the search if there is an `output`, and return it as JSON."""
    output_suffix(output, _FORMATS, "a search")
    search = GeoSearch(folder)(image, seed, **asdict(config))
    if output is not None:
        search.save(output)
    return json.dumps(search.as_dict())


def report_samples(models: dict[str, Path], images: Dataset) -> Samples:
    """Draw each model's search on one task in each of a few images."""
    agents = {name: GeoAgent.from_pretrained(folder) for name, folder in models.items()}
    images = images.select(np.unique(np.linspace(0, len(images) - 1, _SAMPLES).astype(int)))
    atlas = list(agents.values())[-1].atlas_of(images)
    tasks, size, drawn = fixed_tasks(atlas, None, len(images), seed=0), atlas.grid.size, Samples()
    for index, image in enumerate(images.select_columns(["id", "rows", "preview"])):
        task = tasks[index : index + 1]
        row, column = atlas.corners[task.areas[0]].tolist()
        preview = Image.open(io.BytesIO(image["preview"]), formats=["JPEG"])
        area = Lattice.cut(preview, preview.height // image["rows"]).window(row, column, size)
        shown = Image.fromarray(atlas.goal_pixels(task)[0]) if atlas.has_pairs else None
        searches = {name: _search(agent, atlas, task, area, (row, column), shown) for name, agent in agents.items()}
        drawn.append((image["id"], {name: search.encode("PNG") for name, search in searches.items()}))
    return drawn


PIPELINE = Pipeline(GenerateConfig, load=GeoSearch, generate=generate)
