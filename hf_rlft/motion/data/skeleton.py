"""Directions and turns, and the two skeletons that features describe.

Vectors have shape `(..., 3)`. Joints are in metres, Y up, facing +Z with the left at +X. The constants at the end are
HumanML3D's.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.errors import InputError

Chain = tuple[int, ...]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def turn(vectors: np.ndarray, angles: np.ndarray | float) -> np.ndarray:
    """Turn vectors about Y. The angles broadcast against the leading dimensions."""
    x, y, z = np.moveaxis(vectors, -1, 0)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([cos * x + sin * z, y, cos * z - sin * x], axis=-1)


def body_frame(leftwards: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return the matrices `(..., 3, 3)` that take +X to `leftwards`, and +Y as near to `above` as they then can."""
    x = unit(leftwards)
    z = unit(np.cross(x, above))
    return np.stack([x, np.cross(z, x), z], axis=-1)


def shortest_arc(source: np.ndarray, target: np.ndarray) -> Rotation:
    """Return the least rotations that take one set of directions to another."""
    source, target = np.broadcast_arrays(unit(source), unit(target))
    axes, scalars = np.cross(source, target), 1 + (source * target).sum(axis=-1, keepdims=True)
    # Between opposite directions, any perpendicular axis will do.
    perpendicular = np.cross(source, np.eye(3)[np.abs(source).argmin(axis=-1)])
    return Rotation.from_quat(np.concatenate([np.where(scalars < 1e-12, perpendicular, axes), scalars], axis=-1))


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A data set's joints, and the conventions of its features.

    Attributes:
        frame_counts: The lengths of the clips that the data set's protocol keeps.
        units_per_metre: Of the features.
        contact_squared_step: A foot joint is in contact while its squared step, in the features' units, is under this.
        rest_directions: Of the bone that ends at each joint. They are only a convention of the features.
        t_pose_directions: The same for a standing body with its arms out.
        bone_lengths: In metres.
        has_standard_lengths: Whether `bone_lengths` are the data set's own. Otherwise they are only typical ones.
        chains: The right leg, the left leg, the spine, the right arm and the left arm, each from the torso outwards.
    """

    name: str
    fps: float
    frame_counts: range = field(repr=False)
    units_per_metre: float = field(repr=False)
    contact_squared_step: float = field(repr=False)
    joint_names: list[str] = field(repr=False)
    parents: list[int] = field(repr=False)
    rest_directions: np.ndarray = field(repr=False)
    t_pose_directions: np.ndarray = field(repr=False)
    bone_lengths: np.ndarray = field(repr=False)
    has_standard_lengths: bool = field(repr=False)
    chains: tuple[Chain, Chain, Chain, Chain, Chain] = field(repr=False)

    @property
    def num_joints(self) -> int:
        return len(self.parents)

    @property
    def num_features(self) -> int:
        return self.contacts.stop

    @property
    def positions(self) -> slice:
        return slice(4, 4 + 3 * (self.num_joints - 1))

    @property
    def rotations(self) -> slice:
        return slice(self.positions.stop, self.positions.stop + 6 * (self.num_joints - 1))

    @property
    def velocities(self) -> slice:
        return slice(self.rotations.stop, self.rotations.stop + 3 * self.num_joints)

    @property
    def contacts(self) -> slice:
        return slice(self.velocities.stop, self.velocities.stop + 4)

    @property
    def toes(self) -> list[int]:
        """The left leg's last joint, then the right one's."""
        return [self.chains[1][-1], self.chains[0][-1]]

    @property
    def contact_joints(self) -> list[int]:
        return [*self.chains[1][-2:], *self.chains[0][-2:]]

    @property
    def leg(self) -> list[int]:
        """The right thigh and shin, whose length is a body's size."""
        return [self.joint("RightLeg"), self.joint("RightFoot")]

    @property
    def mirrored_joints(self) -> list[int]:
        """Each joint's counterpart on the other side."""
        return [
            self.joint(name.replace("Left", "Right") if "Left" in name else name.replace("Right", "Left"))
            for name in self.joint_names
        ]

    def joint(self, name: str) -> int:
        return self.joint_names.index(name)


def _columns(joints: Sequence[tuple[str, int, np.ndarray, float]], t_pose: Mapping[int, Any]) -> dict[str, Any]:
    names, parents, directions, lengths = zip(*joints, strict=True)
    return {
        "joint_names": list(names),
        "parents": list(parents),
        "rest_directions": np.array(directions),
        "t_pose_directions": unit(np.array([t_pose.get(j, rest) for j, rest in enumerate(directions)], dtype=float)),
        "bone_lengths": np.array(lengths),
    }


# Name, parent, rest direction of the bone that ends at the joint, and that bone's standard length.
_X, _Y, _Z = np.eye(3)
_JOINTS = [
    ("Hips", -1, 0 * _Y, 0.0),
    ("LeftUpLeg", 0, _X, 0.103074),
    ("RightUpLeg", 0, -_X, 0.109883),
    ("Spine", 0, _Y, 0.131568),
    ("LeftLeg", 1, -_Y, 0.393623),
    ("RightLeg", 2, -_Y, 0.390188),
    ("Spine1", 3, _Y, 0.143190),
    ("LeftFoot", 4, -_Y, 0.432433),
    ("RightFoot", 5, -_Y, 0.425644),
    ("Spine2", 6, _Y, 0.057365),
    ("LeftToe", 7, _Z, 0.143382),
    ("RightToe", 8, _Z, 0.149419),
    ("Neck", 9, _Y, 0.219360),
    ("LeftShoulder", 9, _X, 0.137487),
    ("RightShoulder", 9, -_X, 0.143383),
    ("Head", 12, _Z, 0.103039),
    ("LeftArm", 13, -_Y, 0.131614),
    ("RightArm", 14, -_Y, 0.122984),
    ("LeftForeArm", 16, -_Y, 0.256840),
    ("RightForeArm", 17, -_Y, 0.263092),
    ("LeftHand", 18, -_Y, 0.266012),
    ("RightHand", 19, -_Y, 0.269876),
]
_T_POSE = {1: (0.56, -0.83, 0), 2: (-0.56, -0.83, 0), 10: (0, -0.4, 0.92), 11: (0, -0.4, 0.92), 15: (0, 0.85, 0.5)}
_T_POSE |= {13: (0.55, 0.83, 0), 14: (-0.55, 0.83, 0)}
_T_POSE |= dict.fromkeys((16, 18, 20), (1, 0, 0)) | dict.fromkeys((17, 19, 21), (-1, 0, 0))

# SMPL's first 22 joints.
HUMANML3D = Skeleton(
    name="HumanML3D",
    fps=20,
    frame_counts=range(40, 200),
    units_per_metre=1,
    contact_squared_step=0.002,
    has_standard_lengths=True,
    chains=((0, 2, 5, 8, 11), (0, 1, 4, 7, 10), (0, 3, 6, 9, 12, 15), (9, 14, 17, 19, 21), (9, 13, 16, 18, 20)),
    **_columns(_JOINTS, _T_POSE),
)

# The published features call joints 5 and 11 the right side, yet give them +X as their rest direction.
_KIT_JOINTS = [
    ("Hips", -1, 0 * _Y, 0.0),
    ("Spine", 0, _Y, 0.07),
    ("Spine1", 1, _Y, 0.10),
    ("Neck", 2, _Y, 0.36),
    ("Head", 3, _Y, 0.06),
    ("RightArm", 3, _X, 0.19),
    ("RightForeArm", 5, -_Y, 0.32),
    ("RightHand", 6, -_Y, 0.25),
    ("LeftArm", 3, -_X, 0.19),
    ("LeftForeArm", 8, -_Y, 0.32),
    ("LeftHand", 9, -_Y, 0.25),
    ("RightUpLeg", 0, _X, 0.09),
    ("RightLeg", 11, -_Y, 0.42),
    ("RightFoot", 12, -_Y, 0.42),
    ("RightToe", 13, _Z, 0.09),
    ("RightToeTip", 14, _Z, 0.07),
    ("LeftUpLeg", 0, -_X, 0.09),
    ("LeftLeg", 16, -_Y, 0.42),
    ("LeftFoot", 17, -_Y, 0.42),
    ("LeftToe", 18, _Z, 0.09),
    ("LeftToeTip", 19, _Z, 0.07),
]
_KIT_T_POSE = {5: (-0.98, -0.2, 0), 8: (0.98, -0.2, 0), 14: (0, -0.6, 0.8), 19: (0, -0.6, 0.8)}
_KIT_T_POSE |= dict.fromkeys((9, 10, 16), (1, 0, 0)) | dict.fromkeys((6, 7, 11), (-1, 0, 0))

KIT = Skeleton(
    name="KIT-ML",
    fps=12.5,
    frame_counts=range(24, 200),
    units_per_metre=1000,
    contact_squared_step=0.05,
    has_standard_lengths=False,
    chains=((0, 11, 12, 13, 14, 15), (0, 16, 17, 18, 19, 20), (0, 1, 2, 3, 4), (3, 5, 6, 7), (3, 8, 9, 10)),
    **_columns(_KIT_JOINTS, _KIT_T_POSE),
)
SKELETONS = (HUMANML3D, KIT)


def skeleton_for(num_features: int) -> Skeleton:
    for skeleton in SKELETONS:
        if skeleton.num_features == num_features:
            return skeleton
    raise InputError(f"Found {num_features} features a frame, but HumanML3D has 263 and KIT-ML has 251.")


def skeleton_of(array: np.ndarray) -> Skeleton:
    """Return the skeleton of features `(T, D)` or of joints `(T, J, 3)`."""
    shape = np.shape(array)
    for skeleton in SKELETONS:
        if shape[-1:] == (skeleton.num_features,) or shape[-2:] == (skeleton.num_joints, 3):
            return skeleton
    raise InputError(
        f"Found the shape {shape}, but a motion is features (frames, 263) or joints (frames, 22, 3) for HumanML3D, "
        "and (frames, 251) or (frames, 21, 3) for KIT-ML."
    )


def bones(joints: np.ndarray) -> np.ndarray:
    """Return the vector from each joint's parent to it, and zero for the root. Shapes are `(..., J, 3)`."""
    return joints - joints[..., [0, *skeleton_of(joints).parents[1:]], :]


def chain_bones(root: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Undo `bones`, given the root's path of shape `(T, 3)`."""
    joints = np.empty_like(vectors)
    joints[:, 0] = root
    for joint, parent in enumerate(skeleton_of(vectors).parents[1:], start=1):
        joints[:, joint] = joints[:, parent] + vectors[:, joint]
    return joints


FPS = int(HUMANML3D.fps)
NUM_JOINTS, NUM_FEATURES = HUMANML3D.num_joints, HUMANML3D.num_features
PARENTS, BONE_LENGTHS, T_POSE_DIRECTIONS = HUMANML3D.parents, HUMANML3D.bone_lengths, HUMANML3D.t_pose_directions
TOES = HUMANML3D.toes
