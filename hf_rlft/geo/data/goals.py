"""A table of goals that are ground photos or text."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hf_rlft.data.tables import read_table
from hf_rlft.data.textfiles import plain_phrase
from hf_rlft.errors import InputError
from hf_rlft.geo.data.layout import ImageNames

GOAL_KINDS = ("photo", "text")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[ \xa0\u202f](?=\d{3}(?!\d))")
# 1,200 and 1.200 each mean two things, by the writer's country.
_AMBIGUOUS = re.compile(r"[1-9]\.\d{3}|\d+,\d{3}")


@dataclass(frozen=True)
class Goal:
    """`content` is a text or a photo's path. `point` is in pixels from the top left, or `None` for the centre."""

    kind: str
    content: str
    point: tuple[float, float] | None
    where: str


def read_goals(path: Path, names: ImageNames) -> dict[str, list[Goal]]:
    """Return the goals of each image, by its name."""
    goals: dict[str, list[Goal]] = defaultdict(list)
    for line, row in read_table(path, ("image", "image_id", "x", "y", *GOAL_KINDS)):
        where = f"{path}, line {line}"
        if (image := row.get("image", row.get("image_id"))) is None or row.keys().isdisjoint(GOAL_KINDS):
            raise InputError(f"{path}: has the columns {', '.join(row)}. It needs `image`, and `photo` or `text`.")
        if not (contents := {kind: row[kind] for kind in GOAL_KINDS if row.get(kind)}):
            raise InputError(f"{where}: has neither a photo nor a text. Add one, or delete the line.")
        if "photo" in contents:
            contents["photo"] = str(path.parent / contents["photo"].replace("\\", "/"))
        if "text" in contents:
            contents["text"] = plain_phrase(contents["text"], where)
        point = _point(row.get("x", ""), row.get("y", ""), where)
        goals[names.find(image, where)] += [Goal(kind, content, point, where) for kind, content in contents.items()]
    if not goals:
        raise InputError(f"{path}: has no rows. Write a line for each goal.")
    return goals


def _point(x: str, y: str, where: str) -> tuple[float, float] | None:
    if not x and not y:
        return None
    x, y = (_THOUSANDS_SPACE.sub("", cell) for cell in (x, y))
    if not all(_NUMBER.fullmatch(cell) and not _AMBIGUOUS.fullmatch(cell) for cell in (x, y)):
        raise InputError(f"{where}: x is '{x[:40]}' and y is '{y[:40]}'. Write both in pixels, such as 1200 or 37.5.")
    return float(x.replace(",", ".")), float(y.replace(",", "."))
