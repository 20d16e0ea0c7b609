"""A recorded motion on any skeleton, as it stands in its file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

# Appended to a joint's name, for the tip that a BVH file gives it as an `End Site`.
END_SITE = "/End Site"


@dataclass(frozen=True)
class Capture:
    """World positions, in the file's own unit and axes.

    Attributes:
        parents: −1 for a root. A parent comes before its children.
        positions: Shape `(T, J, 3)`.
        zero_pose: Shape `(J, 3)`, with no joint turned.
    """

    path: Path
    names: list[str]
    parents: list[int]
    positions: np.ndarray
    zero_pose: np.ndarray
    fps: float

    def ancestors(self, joint: int) -> list[int]:
        """Return a joint's parent, that one's parent, and so on."""
        found = []
        while (joint := self.parents[joint]) >= 0:
            found.append(joint)
        return found
