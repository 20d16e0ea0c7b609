"""BVH, with joint rotations fitted to the positions. The features' own rotations are not a skeleton's."""

import warnings

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data.geometry import body_frame, shortest_arc, unit
from hf_rlft.motion.data.skeleton import Skeleton, bones, skeleton_of

_END_SITE_LENGTH = 0.05


def fit_rotations(joints: np.ndarray) -> tuple[np.ndarray, list[Rotation]]:
    """Fit a rigid skeleton to joints `(T, J, 3)`.

    Returns:
        Each joint's offset from its parent in a T-pose, with the clip's mean bone lengths, and each joint's rotations
        relative to its parent. Positions cannot show a twist about a bone, so there is none.
    """
    joints = joints.astype(np.float64)
    skeleton, vectors = skeleton_of(joints), bones(joints)
    forks = _forks(skeleton)
    offsets = skeleton.t_pose_directions * np.linalg.norm(vectors, axis=-1).mean(axis=0)[:, None]
    placed = joints.copy()
    world: list[Rotation] = []
    for joint, parent in enumerate(skeleton.parents):
        children = _children(skeleton, joint)
        if parent >= 0:
            placed[:, joint] = placed[:, parent] + world[parent].apply(offsets[joint])
        if joint in forks:
            left, right, above = (vectors[:, child] for child in forks[joint])
            rotation = Rotation.from_matrix(body_frame(left - right, above))
            for child in children:
                offsets[child] = rotation.inv().apply(vectors[:, child]).mean(axis=0)
        elif children:
            # Aimed from where the rigid skeleton put this joint, so that errors do not add up along a limb.
            aim = world[parent].inv().apply(joints[:, children[0]] - placed[:, joint])
            rotation = world[parent] * shortest_arc(offsets[children[0]], aim)
        else:
            rotation = world[parent]
        world.append(rotation)
    return offsets, [
        own if parent < 0 else world[parent].inv() * own for own, parent in zip(world, skeleton.parents, strict=True)
    ]


def to_bvh(joints: np.ndarray) -> str:
    """Return the text of a BVH file in metres, Y up, whose zero pose is a T-pose."""
    skeleton = skeleton_of(joints)
    offsets, rotations = fit_rotations(joints)
    lines, channels = ["HIERARCHY"], [joints[:, 0]]

    def describe(joint: int, indent: str) -> None:
        positions = "6 Xposition Yposition Zposition" if joint == 0 else "3"
        lines.append(f"{indent}{'ROOT' if joint == 0 else 'JOINT'} {skeleton.joint_names[joint]}")
        lines.extend([f"{indent}{{", f"{indent}\tOFFSET {_numbers(offsets[joint])}"])
        lines.append(f"{indent}\tCHANNELS {positions} Zrotation Xrotation Yrotation")
        with warnings.catch_warnings():
            # At a gimbal lock the angles are not unique, but still give the right rotation.
            warnings.filterwarnings("ignore", "Gimbal lock")
            channels.append(np.degrees(np.unwrap(rotations[joint].as_euler("ZXY"), axis=0)))
        for child in _children(skeleton, joint):
            describe(child, indent + "\t")
        if not _children(skeleton, joint):
            tip = _numbers(unit(offsets[joint]) * _END_SITE_LENGTH)
            lines.extend(f"{indent}\t{line}" for line in ("End Site", "{", f"\tOFFSET {tip}", "}"))
        lines.append(f"{indent}}}")

    describe(0, "")
    lines += ["MOTION", f"Frames: {len(joints)}", f"Frame Time: {1 / skeleton.fps:.6f}"]
    return "\n".join([*lines, *map(_numbers, np.concatenate(channels, axis=1))]) + "\n"


def _children(skeleton: Skeleton, joint: int) -> list[int]:
    return [child for child, parent in enumerate(skeleton.parents) if parent == joint]


def _forks(skeleton: Skeleton) -> dict[int, tuple[int, int, int]]:
    """Return the two joints with three children: one to the left, one to the right and one above."""
    right_leg, left_leg, spine, right_arm, left_arm = skeleton.chains
    return {
        left[0]: (left[1], right[1], spine[spine.index(left[0]) + 1])
        for left, right in ((left_leg, right_leg), (left_arm, right_arm))
    }


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.6f}" for value in values)
