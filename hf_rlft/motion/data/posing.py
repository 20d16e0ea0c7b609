"""From joint positions to how each part of a body is turned from a T-pose that faces +Z.

Positions do not show a twist about a bone. A bent elbow or knee does, since it is a hinge, and a skin needs that twist.
"""

from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data.joint_names import SIDES
from hf_rlft.motion.data.rig import Animation, Rig, from_world, slerp
from hf_rlft.motion.data.skeleton import Skeleton, body_frame, bones, shortest_arc, skeleton_of, unit

_X, _Y, _Z = np.eye(3)
# Each limb's joints, its direction in a T-pose, and the way in which its lower half bends.
LIMBS = (
    (("LeftUpLeg", "LeftLeg", "LeftFoot"), -_Y, -_Z),
    (("RightUpLeg", "RightLeg", "RightFoot"), -_Y, -_Z),
    (("LeftArm", "LeftForeArm", "LeftHand"), _X, _Z),
    (("RightArm", "RightForeArm", "RightHand"), -_X, _Z),
)
# In frames.
_TWIST_SMOOTHING = 1.0


def facing(leftwards: np.ndarray, above: np.ndarray) -> Rotation:
    """Return `body_frame` as rotations. Where the two directions do not span a plane, the twist is arbitrary."""
    matrices = body_frame(leftwards, above)
    flat = np.linalg.det(matrices) < 0.5
    matrices[flat] = np.eye(3)
    return Rotation.from_matrix(matrices)


def aimed(rotation: Rotation, bone: np.ndarray, direction: np.ndarray) -> Rotation:
    """Swing rotations by the least that points a bone, given as it lies before any rotation, in a direction."""
    direction = np.where(np.linalg.norm(direction, axis=-1, keepdims=True) > 0, direction, rotation.apply(bone))
    return shortest_arc(rotation.apply(bone), direction) * rotation


def limb_turns(at: dict[str, np.ndarray], pelvis: Rotation, chest: Rotation) -> dict[str, Rotation]:
    """Return the world rotations of the upper and lower half of each limb, from joints `(T, 3)` by our names."""
    turns = {}
    for (top, middle, end), along, bends_to in LIMBS:
        upper, lower = unit(at[middle] - at[top]), unit(at[end] - at[middle])
        swung = aimed(pelvis if "Leg" in top else chest, along, upper)
        twist = _twist(swung.inv().apply(lower), along, bends_to)
        turns[top] = swung * Rotation.from_rotvec(twist[:, None] * along)
        turns[middle] = aimed(turns[top], along, lower)
    return turns


def _twist(lower: np.ndarray, along: np.ndarray, bends_to: np.ndarray) -> np.ndarray:
    """Return the angles about the upper half of a limb that bring its hinge in line with the lower half."""
    bend = np.degrees(np.arccos(np.clip(lower @ along, -1, 1)))
    angle = np.arctan2(lower @ np.cross(along, bends_to), lower @ bends_to)
    # A straight limb shows nothing, and a slight bend the wrong way is an overstretched joint and not a half turn.
    believable = np.maximum(np.interp(np.cos(angle), [-0.5, 0], [0, 1]), np.interp(bend, [35, 55], [0, 1]))
    trust = np.interp(bend, [10, 35], [0, 1]) * believable
    votes = gaussian_filter1d(trust * np.exp(1j * angle) + (1 - trust), _TWIST_SMOOTHING, mode="nearest")
    return gaussian_filter1d(np.unwrap(np.angle(votes)), _TWIST_SMOOTHING, mode="nearest")


def body_turns(joints: np.ndarray) -> dict[str, Rotation]:
    """Return the world rotations of `Pelvis`, `Chest`, and the bones that start at the neck and the limbs' joints."""
    skeleton = skeleton_of(joints)
    at = {name: joints[:, joint] for joint, name in enumerate(skeleton.joint_names)}
    right_arm, left_arm = skeleton.chains[3:]
    # Measured over several bones, as data sets curve the spine between them in their own ways.
    pelvis = facing(at["LeftUpLeg"] - at["RightUpLeg"], at["Spine1"] - (at["LeftUpLeg"] + at["RightUpLeg"]) / 2)
    chest = facing(joints[:, left_arm[1]] - joints[:, right_arm[1]], at["Neck"] - at["Spine1"])
    turns = {"Pelvis": pelvis, "Chest": chest, **limb_turns(at, pelvis, chest)}

    def follow(start: str, end: str, parent: Rotation) -> None:
        if start in at:
            turns[start] = aimed(parent, skeleton.t_pose_directions[skeleton.joint(end)], at[end] - at[start])

    follow("Neck", "Head", chest)
    for side in SIDES:
        follow(f"{side}Shoulder", f"{side}Arm", chest)
        follow(f"{side}Foot", f"{side}Toe", turns[f"{side}Leg"])
    return turns


def fit_turns(joints: np.ndarray, offsets: np.ndarray) -> list[Rotation]:
    """Return the world rotations that point the bones of a T-pose, `offsets` `(J, 3)`, as those of `joints` point."""
    skeleton, vectors, turns = skeleton_of(joints), bones(joints), body_turns(joints)
    right_leg, left_leg, spine, right_arm, left_arm = skeleton.chains
    chest = spine.index(left_arm[0])
    world = {}
    for left, right, above in ((left_leg, right_leg, spine[1]), (left_arm, right_arm, spine[chest + 1])):
        now, at_rest = (
            facing(v[:, left[1]] - v[:, right[1]], v[:, above] - (v[:, left[1]] + v[:, right[1]]) / 2 * (left[0] == 0))
            for v in (vectors, offsets[None])
        )
        world[left[0]] = now * at_rest.inv()
    if skeleton.joint_names[left_arm[0]] == "Neck":
        # The head would otherwise nod the shoulders.
        world[left_arm[0]] = turns["Chest"]
    for chain in skeleton.chains:
        for place, (joint, child) in enumerate(pairwise(chain)):
            if joint not in world:
                if chain is spine and place < chest:
                    near = slerp(world[0], world[left_arm[0]], place / chest)
                else:
                    near = turns.get(skeleton.joint_names[joint], world[skeleton.parents[joint]])
                world[joint] = aimed(near, offsets[child], vectors[:, child])
        world[chain[-1]] = world[chain[-2]]
    return [world[joint] for joint in range(skeleton.num_joints)]


def standard_rig(skeleton: Skeleton) -> Rig:
    """Return a skeleton in a T-pose on the floor. It is the same for every motion, so that they can share a figure."""
    offsets = skeleton.t_pose_directions * skeleton.bone_lengths[:, None]
    offsets[0, 1] = -offsets[list(skeleton.chains[0]), 1].sum()
    return Rig.from_offsets(skeleton.joint_names, skeleton.parents, offsets)


def standard_animation(joints: np.ndarray) -> Animation:
    """Return what moves `standard_rig` through `joints` exactly. A generated bone's length varies, so joints slide."""
    joints, skeleton = joints.astype(np.float64), skeleton_of(joints)
    turns = fit_turns(joints, standard_rig(skeleton).rest.translations[0])
    return from_world(skeleton.parents, joints, turns, skeleton.fps)
