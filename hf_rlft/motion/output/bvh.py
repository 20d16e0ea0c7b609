"""BVH, with joint rotations fitted to the positions. The features' own rotations are not a skeleton's."""

import warnings

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data import skeleton
from hf_rlft.motion.data.geometry import shortest_arc, unit

_CHILDREN = [
    [j for j, parent in enumerate(skeleton.PARENTS) if parent == joint] for joint in range(skeleton.NUM_JOINTS)
]
# The two joints with three children. Each has one to its left, one to its right and one above.
_FORKS = {0: (1, 2, 3), 9: (13, 14, 12)}
_END_SITE_LENGTH = 0.05


def fit_rotations(joints: np.ndarray) -> tuple[np.ndarray, list[Rotation]]:
    """Fit a rigid skeleton to joints `(T, 22, 3)`.

    Returns:
        Each joint's offset from its parent in a T-pose, with the clip's mean bone lengths, and each joint's rotations
        relative to its parent. Positions cannot show a twist about a bone, so there is none.
    """
    joints = joints.astype(np.float64)
    bones = skeleton.bones(joints)
    offsets = skeleton.T_POSE_DIRECTIONS * np.linalg.norm(bones, axis=-1).mean(axis=0)[:, None]
    placed = joints.copy()
    world: list[Rotation] = []
    for joint, (parent, children) in enumerate(zip(skeleton.PARENTS, _CHILDREN, strict=True)):
        if parent >= 0:
            placed[:, joint] = placed[:, parent] + world[parent].apply(offsets[joint])
        if joint in _FORKS:
            rotation = _frame(*(bones[:, child] for child in _FORKS[joint]))
            for child in children:
                offsets[child] = rotation.inv().apply(bones[:, child]).mean(axis=0)
        elif children:
            # Aimed from where the rigid skeleton put this joint, so that errors do not add up along a limb.
            aim = world[parent].inv().apply(joints[:, children[0]] - placed[:, joint])
            rotation = world[parent] * shortest_arc(offsets[children[0]], aim)
        else:
            rotation = world[parent]
        world.append(rotation)
    return offsets, [
        own if parent < 0 else world[parent].inv() * own for own, parent in zip(world, skeleton.PARENTS, strict=True)
    ]


def to_bvh(joints: np.ndarray) -> str:
    """Return the text of a BVH file in metres, Y up, whose zero pose is a T-pose."""
    offsets, rotations = fit_rotations(joints)
    lines, channels = ["HIERARCHY"], [joints[:, 0]]

    def describe(joint: int, indent: str) -> None:
        positions = "6 Xposition Yposition Zposition" if joint == 0 else "3"
        lines.append(f"{indent}{'ROOT' if joint == 0 else 'JOINT'} {skeleton.JOINT_NAMES[joint]}")
        lines.extend([f"{indent}{{", f"{indent}\tOFFSET {_numbers(offsets[joint])}"])
        lines.append(f"{indent}\tCHANNELS {positions} Zrotation Xrotation Yrotation")
        with warnings.catch_warnings():
            # At a gimbal lock the angles are not unique, but still give the right rotation.
            warnings.filterwarnings("ignore", "Gimbal lock")
            channels.append(np.degrees(np.unwrap(rotations[joint].as_euler("ZXY"), axis=0)))
        for child in _CHILDREN[joint]:
            describe(child, indent + "\t")
        if not _CHILDREN[joint]:
            tip = _numbers(unit(offsets[joint]) * _END_SITE_LENGTH)
            lines.extend(f"{indent}\t{line}" for line in ("End Site", "{", f"\tOFFSET {tip}", "}"))
        lines.append(f"{indent}}}")

    describe(0, "")
    lines += ["MOTION", f"Frames: {len(joints)}", f"Frame Time: {1 / skeleton.FPS:.6f}"]
    return "\n".join([*lines, *map(_numbers, np.concatenate(channels, axis=1))]) + "\n"


def _frame(left: np.ndarray, right: np.ndarray, above: np.ndarray) -> Rotation:
    x = unit(left - right)
    z = unit(np.cross(x, above))
    return Rotation.from_matrix(np.stack([x, np.cross(z, x), z], axis=-1))


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.6f}" for value in values)
