"""A tree of joints as animation files hold it, and the local transforms that move it."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation


def slerp(start: Rotation, end: Rotation, share: np.ndarray | float) -> Rotation:
    """Turn a share of the shorter way from one set of rotations to another, at a constant speed."""
    return start * Rotation.from_rotvec((start.inv() * end).as_rotvec() * np.reshape(share, (-1, 1)))


@dataclass(frozen=True)
class Animation:
    """Each joint's place and rotation relative to its parent.

    Attributes:
        translations: Shape `(T, J, 3)`.
        rotations: `T` rotations for each joint.
    """

    translations: np.ndarray
    rotations: list[Rotation]
    fps: float = 1.0

    def __len__(self) -> int:
        return len(self.translations)

    def resampled(self, fps: float | None, loops: bool = False) -> "Animation":
        """Return an animation that lasts as long.

        Frames within the last old frame's time carry its step on. If it `loops`, they turn towards the first frame.
        """
        if fps is None or fps == self.fps:
            return self
        times = np.arange(max(1, round(len(self) * fps / self.fps))) * self.fps / fps
        before = np.minimum(times.astype(int), max(len(self) - 2, 0))
        after, share = np.minimum(before + 1, len(self) - 1), times - before
        steps = self.translations[after] - self.translations[before]
        translations = self.translations[before] + share[:, None, None] * steps
        if loops:
            before, after, share = times.astype(int), (times.astype(int) + 1) % len(self), times % 1
        rotations = [slerp(rotation[before], rotation[after], share) for rotation in self.rotations]
        return Animation(translations, rotations, fps)


@dataclass(frozen=True)
class Rig:
    """Named joints in their rest pose.

    Attributes:
        parents: −1 for a root. A parent comes before its children.
        rest: One frame.
        scales: Of each joint's children, shape `(J,)`. By default, 1.
    """

    names: list[str]
    parents: list[int]
    rest: Animation
    scales: np.ndarray | None = None

    @classmethod
    def from_offsets(cls, names: list[str], parents: list[int], offsets: np.ndarray) -> "Rig":
        return cls(names, parents, Animation(offsets[None], [Rotation.identity(1)] * len(names)))

    def children(self, joint: int) -> list[int]:
        return [child for child, parent in enumerate(self.parents) if parent == joint]

    def world_scales(self) -> np.ndarray:
        scales = np.ones(len(self.names)) if self.scales is None else self.scales.copy()
        for joint, parent in enumerate(self.parents):
            scales[joint] *= scales[parent] if parent >= 0 else 1
        return scales

    def play(self, animation: Animation) -> tuple[np.ndarray, list[Rotation]]:
        """Return the joints' world positions `(T, J, 3)` and world rotations: forward kinematics."""
        positions, rotations, scales = animation.translations.copy(), list(animation.rotations), self.world_scales()
        for joint, parent in enumerate(self.parents):
            if parent >= 0:
                offsets = rotations[parent].apply(positions[:, joint]) * scales[parent]
                positions[:, joint] = positions[:, parent] + offsets
                rotations[joint] = rotations[parent] * rotations[joint]
        return positions, rotations


def from_world(parents: list[int], positions: np.ndarray, rotations: list[Rotation], fps: float) -> Animation:
    """Undo `Rig.play`, for a rig with no scales."""
    translations, local = positions.copy(), list(rotations)
    for joint, parent in enumerate(parents):
        if parent >= 0:
            translations[:, joint] = rotations[parent].inv().apply(positions[:, joint] - positions[:, parent])
            local[joint] = rotations[parent].inv() * rotations[joint]
    return Animation(translations, local, fps)
