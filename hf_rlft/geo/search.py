"""One finished search, as JSON or as a picture."""

import io
import json
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from hf_rlft.data.storage import write_output
from hf_rlft.errors import InputError
from hf_rlft.geo.data.images import Lattice

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".gif": "GIF", ".json": "JSON"}
_MAP, _PANEL, _MARGIN, _CAPTION = 480, 144, 12, 28
_PATH, _START, _GOAL, _INK = "#ffd400", "#00c8ff", "#ff2d55", "#1f2933"
_MILLISECONDS_A_MOVE = 600


def output_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"{path}: a search cannot be saved as '{path.suffix}'. Choose from: {', '.join(_FORMATS)}.")
    return _FORMATS[path.suffix.lower()]


@dataclass
class Search:
    """Cells are `row · size + column` within the area.

    Attributes:
        area: The patches that could be visited.
        corner: The row and column of the area's top left patch in its image.
        goal: Its cell, if that is known.
        shown: What the agent was given of the goal: a picture or a text.
        beliefs: Shape `(moves, C)`: the chance that the agent gave each cell before each move.
    """

    area: Lattice
    corner: tuple[int, int]
    path: list[int]
    goal: int | None
    shown: Image.Image | str
    beliefs: np.ndarray

    @property
    def found(self) -> bool | None:
        return None if self.goal is None else self.path[-1] == self.goal

    def as_dict(self) -> dict[str, Any]:
        place = {"row": self.corner[0], "column": self.corner[1], "start": self.path[0], "goal": self.goal}
        return {**place, "path": self.path, "moves": len(self.path) - 1, "found": self.found}

    def save(self, path: str | Path) -> None:
        """The extension picks the format: `.png` or `.jpg`, `.gif` for move by move, or `.json`."""
        write_output(Path(path), self.encode(output_format(Path(path))))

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
        if self.goal is not None:
            top, left = (side * place for place in divmod(self.goal, size))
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
