"""A table of goals that are ground photos or text."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from hf_rlft.errors import InputError
from hf_rlft.geo.data.layout import ImageNames
from hf_rlft.tables import read_table

GOAL_KINDS = ("photo", "text")


@dataclass(frozen=True)
class Goal:
    """`content` is a text or a photo's path. `point` is in pixels from the top left, or `None` for the centre."""

    kind: str
    content: str
    point: tuple[float, float] | None
    where: str


def read_goals(path: Path, names: ImageNames) -> dict[str, list[Goal]]:
    """Return the goals of each image, by its name."""
    goals = defaultdict(list)
    for line, row in read_table(path, ("image", "image_id", "x", "y", *GOAL_KINDS)):
        where = f"{path}, line {line}"
        if (image := row.get("image", row.get("image_id"))) is None or row.keys().isdisjoint(GOAL_KINDS):
            raise InputError(f"{path}: has the columns {', '.join(row)}. It needs `image`, and `photo` or `text`.")
        if not (contents := {kind: row[kind] for kind in GOAL_KINDS if row.get(kind)}):
            raise InputError(f"{where}: has neither a photo nor a text. Add one, or delete the line.")
        if "photo" in contents:
            contents["photo"] = str(path.parent / contents["photo"].replace("\\", "/"))
        point = _point(row.get("x", ""), row.get("y", ""), where)
        goals[names.find(image, where)] += [Goal(kind, content, point, where) for kind, content in contents.items()]
    if not goals:
        raise InputError(f"{path}: has no rows. Write a line for each goal.")
    return goals


def _point(x: str, y: str, where: str) -> tuple[float, float] | None:
    try:
        return (float(x), float(y)) if x or y else None
    except ValueError:
        raise InputError(f"{where}: x is '{x}' and y is '{y}'. Write both in pixels, such as 1200 or 37.5.") from None
