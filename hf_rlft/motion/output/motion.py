"""A decoded motion, as a pipeline returns it and as a reward is given it."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hf_rlft.data.storage import write_output
from hf_rlft.errors import InputError
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.output.bvh import to_bvh
from hf_rlft.motion.output.gif import render_gif

_FORMATS = (".gif", ".npy", ".bvh")


@dataclass(frozen=True)
class Motion:
    """A generated motion, at its skeleton's frame rate.

    Attributes:
        features: Not normalised. Shape `(T, 263)` for HumanML3D's skeleton.
        reasoning: What the model wrote before the motion, if it was trained to.
    """

    caption: str
    codes: list[int]
    features: np.ndarray
    reasoning: str = ""

    def __hash__(self) -> int:
        """Its features follow from its codes, so a reward's cache can tell motions apart without them."""
        return hash((self.caption, tuple(self.codes), self.reasoning))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Motion) and hash(self) == hash(other) and np.array_equal(self.features, other.features)

    @property
    def joints(self) -> np.ndarray:
        """Shape `(T, 22, 3)`, in metres with Y up, for HumanML3D's skeleton."""
        return features_to_joints(self.features)

    def save(self, path: str | Path) -> None:
        """Write an animation (`.gif`), the joints (`.npy`) or a skeleton with rotations (`.bvh`)."""
        path = Path(path)
        if (extension := motion_format(path)) == ".npy":
            np.save(array := io.BytesIO(), self.joints)
            content = array.getvalue()
        else:
            content = to_bvh(self.joints).encode() if extension == ".bvh" else render_gif(self.joints, self.caption)
        write_output(path, content)


def motion_format(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(
            f"{path}: a motion cannot be written as '{path.suffix}'. End the name in {', '.join(_FORMATS)}."
        )
    return path.suffix.lower()
