"""A user's `.bvh` or `.glb` rig, read once, on which motions are written in either format."""

import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_rlft.errors import InputError
from hf_rlft.motion.data.body import Body, at_rest, stands
from hf_rlft.motion.data.bvh import END_SITE, Capture, format_bvh, plain_joints, read_bvh_rig
from hf_rlft.motion.data.figure import to_figure
from hf_rlft.motion.data.gltf import read_glb_rig
from hf_rlft.motion.data.joint_names import REQUIRED, check_joint_map, find_joints
from hf_rlft.motion.data.retarget import guess_up_axis, leg_length
from hf_rlft.motion.data.rig import Rig, from_world

logger = logging.getLogger(__name__)


class BvhTarget:
    def __init__(self, path: Path, joint_map: dict[str, str], up_axis: str) -> None:
        self._joints, first_frame, capture = read_bvh_rig(path)
        found = _find(capture, joint_map)
        if up_axis == "auto":
            required = [found[name] for name in REQUIRED]
            body = capture.positions[:, required] / leg_length(capture, found)
            if (up_axis := guess_up_axis(body, capture.zero_pose[required])) != "y":
                logger.warning("%s: the up axis was guessed to be %s. Set `up_axis` if that is wrong.", path, up_axis)
        rig = Rig.from_offsets(capture.names, capture.parents, np.array([joint.offset for joint in self._joints]))
        # Some exporters lay every bone along one axis, so that only the frames show a body.
        rig = rig if stands(capture.zero_pose, found) else replace(rig, rest=first_frame)
        # The joint that carries the file's own travel carries ours, and not a fixed reference above it.
        placed = {index for index, joint in enumerate(self._joints) if joint.has_three("position")}
        placed &= set(capture.ancestors(found["LeftUpLeg"]))
        travelling = {index for index in placed if np.ptp(capture.positions[:, index], axis=0).any()}
        self._body = Body(path, rig, found, travelling or placed or set(rig.children(-1)), up_axis)

    def to_bvh(self, joints: np.ndarray, fps: float | None, loops: bool = False) -> str:
        animation, turning = self._body.animate(joints)
        hierarchy = [
            joint.with_three("rotation") if index in turning else joint for index, joint in enumerate(self._joints)
        ]
        hierarchy[self._body.mover] = hierarchy[self._body.mover].with_three("position")
        return format_bvh(hierarchy, animation.resampled(fps, loops))

    def to_glb(self, joints: np.ndarray, fps: float | None, name: str, loops: bool = False) -> bytes:
        body = self._body
        return to_figure(body.rig, body.found, body.animate(joints)[0].resampled(fps, loops), name, body.to_y_up)


class GlbTarget:
    def __init__(self, path: Path, joint_map: dict[str, str], up_axis: str) -> None:
        if up_axis not in ("auto", "y"):
            raise InputError(f"`up_axis` is {up_axis}, but Y is up in every .glb file. Remove it.")
        self._file = read_glb_rig(path)
        rest = at_rest(path, self._file.rig)
        found = _find(rest, joint_map)
        if distorting := self._file.distorting & {above for joint in found.values() for above in rest.ancestors(joint)}:
            raise InputError(
                f"{path}: the scale of '{rest.names[min(distorting)]}' is negative, zero or unequal along its axes, so "
                "the bones below it cannot turn rigidly. Apply the scale, and export it again."
            )
        if not np.abs(rest.positions).max() < 1e12:
            raise InputError(f"{path}: its scales put the joints out of reach. Apply them, and export it again.")
        self._body = Body(path, self._file.rig, found, self._file.bones, "y")

    def to_glb(self, joints: np.ndarray, fps: float | None, name: str, loops: bool = False) -> bytes:
        (animation, turning), glb = self._body.animate(joints), self._file.glb.copy()
        nodes = {joint: self._file.nodes[joint] for joint in turning}
        glb.add_animation(name, animation.resampled(fps, loops), nodes, [self._body.mover])
        return glb.to_bytes()

    def to_bvh(self, joints: np.ndarray, fps: float | None, loops: bool = False) -> str:
        """A BVH file has no scales and no rotations at rest, so the rest pose in the scene becomes its zero pose."""
        rig, root = self._body.rig, self._body.mover
        while rig.parents[root] in self._file.bones:
            root = rig.parents[root]
        kept = [root]
        for joint, parent in enumerate(rig.parents):
            kept += [joint] if parent in kept else []
        parents = [-1, *(kept.index(rig.parents[joint]) for joint in kept[1:])]
        (rest, rest_rotations), animation = rig.play(rig.rest), self._body.animate(joints)[0].resampled(fps, loops)
        positions, rotations = rig.play(animation)
        turns = [rotations[joint] * rest_rotations[joint].inv() for joint in kept]
        offsets = rest[0, kept] - np.array([np.zeros(3), *(rest[0, kept[parent]] for parent in parents[1:])])
        names = [re.sub(r"[\s{}\ud800-\udfff]", "_", rig.names[joint].replace(END_SITE, "_End")) for joint in kept]
        hierarchy = plain_joints(names, parents, offsets)
        mover = kept.index(self._body.mover)
        hierarchy[mover] = hierarchy[mover].with_three("position")
        return format_bvh(hierarchy, from_world(parents, positions[:, kept], turns, animation.fps))


def read_target(path: Path, joint_map: dict[str, str], up_axis: str) -> BvhTarget | GlbTarget:
    if (suffix := path.suffix.lower()) not in (".bvh", ".glb"):
        raise InputError(
            f"{path}: a rig cannot be read from '{path.suffix}'. Export it as .glb or .bvh, which Blender can do."
        )
    return (BvhTarget if suffix == ".bvh" else GlbTarget)(path, joint_map, up_axis)


def _find(capture: Capture, joint_map: dict[str, str]) -> dict[str, int]:
    check_joint_map(joint_map, set(capture.names), capture.path)
    found = find_joints(capture, joint_map)
    if capture.names.count(name := capture.names[found["LeftFoot"]]) > 1:
        logger.warning("%s has several joints named '%s'. Only one character is animated.", capture.path, name)
    return found
