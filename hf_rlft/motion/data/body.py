"""The body in a user's rig, and posing it as a motion's joints are posed.

Limbs point as the motion's do. The torso, collars, neck and feet turn from the rig's own posture by as much as the
motion's turn from theirs, so that a character keeps its build.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.errors import InputError
from hf_rlft.motion.data.bvh import Capture
from hf_rlft.motion.data.joint_names import SIDES
from hf_rlft.motion.data.posing import LIMBS, aimed, body_turns, facing, limb_turns
from hf_rlft.motion.data.retarget import AXES, SHORTEST_BONE, find_collar, find_toe, leg_length
from hf_rlft.motion.data.rig import Animation, Rig, slerp
from hf_rlft.motion.data.skeleton import HUMANML3D, bones, shortest_arc, skeleton_of, unit

_X, _Y, _Z = np.eye(3)
_FLAT_FOOT = HUMANML3D.t_pose_directions[HUMANML3D.joint("LeftToe")]
# Between these shares of the height from hips to shoulders, the spine goes from the pelvis's turn to the chest's.
_SPINE_SPAN = (0.25, 0.8)
# In legs.
_NEAR_THE_HIPS = 0.35
_HIGHEST_ANKLE = 0.3


def at_rest(path: Path, rig: Rig) -> Capture:
    positions = rig.play(rig.rest)[0]
    return Capture(path, rig.names, rig.parents, positions, positions[0], 1.0)


def stands(pose: np.ndarray, found: dict[str, int]) -> bool:
    """Tell whether joints `(J, 3)` stand straight and square, as in a T-pose or an A-pose, along any axis."""
    at = {name: pose[joint] for name, joint in found.items()}
    # From the hips, since a zero pose with every bone along one axis has its legs beside its torso.
    up = unit(at["Head"] - (at["LeftUpLeg"] + at["RightUpLeg"]) / 2)
    hips, shoulders = unit(at["LeftUpLeg"] - at["RightUpLeg"]), unit(at["LeftArm"] - at["RightArm"])
    legs = unit(np.array([[at[a] - at[b] for a, b in pairwise(names)] for names, _, _ in LIMBS[:2]]))
    stride = np.abs((legs[0] - legs[1]) @ np.cross(hips, up)).max()
    return bool((legs @ up).min() > 0.85 and stride < 0.15 and hips @ shoulders > 0.98 and abs(hips @ up) < 0.1)


class Body:
    """Which of a rig's joints make up a body, and how that body lies in the rest pose.

    Args:
        found: The rig's joints by our names, from `find_joints`.
        movable: The joints that may carry the body's travel.
        up_axis: Of the space in which the rig is animated.

    Attributes:
        mover: The joint that does carry it.
    """

    def __init__(self, path: Path, rig: Rig, found: dict[str, int], movable: set[int], up_axis: str) -> None:
        self.rig, self.found, self._rest = rig, found, at_rest(path, rig)
        self._leg = leg_length(self._rest, found)
        self._at = {name: self._rest.positions[:, joint] for name, joint in found.items()}
        self._hips = (self._at["LeftUpLeg"] + self._at["RightUpLeg"]) / 2
        self._stands = stands(self._rest.zero_pose, found)
        self._pelvis = self._fork("LeftUpLeg", "RightUpLeg", "Head")
        self._chest = self._fork("LeftArm", "RightArm", "Head")
        self._check_tree(path)

        lineage = [self._pelvis, *self._rest.ancestors(self._pelvis)]
        # Some rigs have several joints at the hips, and a skin may hang on any of them.
        near = [j for j in lineage if np.linalg.norm(self._position(j) - self._hips) < _NEAR_THE_HIPS * self._leg]
        self._hip_joints = [self._pelvis, *(joint for joint in near if joint in movable)]
        self.mover = next((j for j in (*reversed(near), *lineage) if j in movable), self._pelvis)

        self._rest_turns = self._measure_rest()
        self.to_y_up = shortest_arc(AXES[up_axis], _Y)
        self._to_world = self.to_y_up.inv()
        upright = self._rest_turns["Pelvis"]
        if self._stands and upright.apply(_Y)[0] @ AXES[up_axis] > 0.9:
            # The motion sets off the way that the character faces.
            self._to_world = facing(_nearest_axis(upright.apply(_X), 0.9), AXES[up_axis][None])

    def animate(self, joints: np.ndarray) -> tuple[Animation, list[int]]:
        """Return the rig's animation for a motion's joints `(T, J, 3)`, and the joints that turn in it."""
        joints, skeleton, rig = joints.astype(np.float64), skeleton_of(joints), self.rig
        turns, every_frame = self._turns(body_turns(joints)), np.zeros(len(joints), dtype=int)
        local, world = [rotation[every_frame] for rotation in rig.rest.rotations], rig.play(rig.rest)[1]
        for joint, parent in enumerate(rig.parents):
            above = world[parent] if parent >= 0 else Rotation.identity(len(joints))
            if joint in turns:
                local[joint] = above.inv() * self._to_world * turns[joint] * world[joint]
            world[joint] = above * local[joint]
        animation = Animation(rig.rest.translations[every_frame], local, skeleton.fps)

        # Strides and heights grow with the leg, which also brings them into the rig's unit.
        scale = self._leg / max(np.linalg.norm(bones(joints)[:, skeleton.leg], axis=-1).sum(axis=1).mean(), 1e-3)
        toe = skeleton.joint("LeftToe")
        ankle_height = -skeleton.t_pose_directions[toe, 1] * skeleton.bone_lengths[toe]
        hips = joints[:, [skeleton.joint(f"{side}UpLeg") for side in SIDES]].mean(axis=1)
        wanted = self._to_world.apply((hips - ankle_height * _Y) * scale + self._ankle_height() * _Y)
        shift = wanted - rig.play(animation)[0][:, [self.found[f"{side}UpLeg"] for side in SIDES]].mean(axis=1)
        if (parent := rig.parents[self.mover]) >= 0:
            shift = world[parent].inv().apply(shift) / rig.world_scales()[parent]
        animation.translations[:, self.mover] += shift
        return animation, sorted(turns)

    def _turns(self, motion: dict[str, Rotation]) -> dict[int, Rotation]:
        """Return how far each joint that we drive is turned from its rest, in the motion's space."""
        rest, found = self._rest_turns, self.found
        turns = {found[name]: motion[name] * rest[name].inv() for name in rest if name in found}
        pelvis, chest = (motion[name] * rest[name].inv() for name in ("Pelvis", "Chest"))
        # A root on the floor stays upright.
        turns[self.mover] = rest["Pelvis"].inv() if self._stands else self._to_world.inv()
        turns |= dict.fromkeys(self._hip_joints, pelvis)

        lineage = [found["Head"], *self._rest.ancestors(found["Head"])]
        neck, spine = lineage[: lineage.index(self._chest)], lineage[lineage.index(self._chest) :]
        torso = ((self._at["LeftArm"] + self._at["RightArm"]) / 2 - self._hips)[0]
        for child, joint in pairwise(spine[: spine.index(self._pelvis)]):
            height = ((self._position(joint) + self._position(child)) / 2 - self._hips[0]) @ torso / (torso @ torso)
            share = float(np.interp(height, _SPINE_SPAN, [0, 1]))
            now, before = (slerp(pose["Pelvis"], pose["Chest"], share) for pose in (motion, rest))
            turns[joint] = now * before.inv()
        if self._chest != self._pelvis:
            turns[self._chest] = chest
        turns |= dict.fromkeys(neck, motion["Neck"] * rest["Chest"].inv())
        for side in SIDES:
            collar = find_collar(self._rest, found, side, SHORTEST_BONE * self._leg)
            if collar is not None and collar not in turns and f"{side}Shoulder" in motion:
                turns[collar] = motion[f"{side}Shoulder"] * rest["Chest"].inv()
        return turns

    def _measure_rest(self) -> dict[str, Rotation]:
        """Return how the rest pose is turned from a T-pose, under the names of `body_turns`."""
        at = self._at
        up = (at["LeftArm"] + at["RightArm"]) / 2 - self._hips
        pelvis, chest = facing(at["LeftUpLeg"] - at["RightUpLeg"], up), facing(at["LeftArm"] - at["RightArm"], up)
        if self._stands:
            up = _nearest_axis(at["Head"] - (at["LeftFoot"] + at["RightFoot"]) / 2, 0.98)
            pelvis = chest = facing(np.cross(up, pelvis.apply(_Z)), up)
        turns = {"Pelvis": pelvis, "Chest": chest, **limb_turns(at, pelvis, chest)}
        for side in SIDES:
            shin, foot = turns[f"{side}Leg"], self._foot(side)
            if self._stands:
                # Flat on the floor, however steeply the bone falls from ankle to toe.
                flat = facing(shin.apply(_X), up)
                ahead = np.zeros((1, 3)) if foot is None else flat.apply(flat.inv().apply(foot) * [1, 0, 1])
                turns[f"{side}Foot"] = aimed(flat, _Z, ahead) if ahead[0] @ flat.apply(_Z)[0] > 0 else flat
            else:
                turns[f"{side}Foot"] = shin if foot is None else aimed(shin, _FLAT_FOOT, foot)
        return turns

    def _foot(self, side: str) -> np.ndarray | None:
        toe = find_toe(self._rest, self.found, side, SHORTEST_BONE * self._leg)
        return None if toe is None else self._position(toe) - self._at[f"{side}Foot"]

    def _ankle_height(self) -> float:
        """Return the ankle's height over the floor at rest, or else over the lowest joint of a flat foot."""
        ankle = self.found["LeftFoot"]
        height = float(self._position(ankle) @ self._rest_turns["Pelvis"].apply(_Y)[0])
        parts = [ankle, *(joint for joint in range(len(self.rig.names)) if ankle in self._rest.ancestors(joint))]
        drop = float(
            ((self._position(ankle) - self._position(parts)) @ self._rest_turns["LeftFoot"].apply(_Y)[0]).max()
        )
        return height if self._stands and drop < height < _HIGHEST_ANKLE * self._leg else drop

    def _position(self, joint: int | list[int]) -> np.ndarray:
        return self._rest.zero_pose[joint]

    def _fork(self, *names: str) -> int:
        """Return the nearest joint above all of these, or −1."""
        first, *others = (self._rest.ancestors(self.found[name]) for name in names)
        return next((joint for joint in first if all(joint in other for other in others)), -1)

    def _check_tree(self, path: Path) -> None:
        found, names = self.found, self.rig.names
        advice = "Export the rig with its bones parented as a body's are, or name other joints in `joint_map`."
        for limb, _, _ in LIMBS:
            for upper, lower in pairwise(limb):
                if found[upper] not in self._rest.ancestors(found[lower]):
                    raise InputError(
                        f"{path}: '{names[found[lower]]}' ({lower}) does not hang from '{names[found[upper]]}' "
                        f"({upper}), so would not follow it. {advice}"
                    )
        if self._pelvis < 0 or self._pelvis not in (self._chest, *self._rest.ancestors(max(self._chest, 0))):
            raise InputError(f"{path}: the legs, the arms and the head do not hang from one pelvis. {advice}")
        hips, torso = self._at["LeftUpLeg"] - self._at["RightUpLeg"], self._at["LeftArm"] + self._at["RightArm"]
        if np.linalg.norm(np.cross(hips, torso / 2 - self._hips)) < 1e-4 * self._leg**2:
            raise InputError(
                f"{path}: the hips and shoulders lie on one line, so the body faces no way. "
                "Export the rig standing in a T-pose or an A-pose."
            )


def _nearest_axis(direction: np.ndarray, least_cosine: float) -> np.ndarray:
    """Return the axis `(1, 3)` that a direction nearly follows, or else the direction."""
    direction = unit(direction)
    return direction.round() if np.abs(direction).max() > least_cosine else direction
