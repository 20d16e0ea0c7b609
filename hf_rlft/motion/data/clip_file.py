"""Reading one clip from a file."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_rlft.errors import InputError, prefixed
from hf_rlft.motion.data.bvh import Capture, read_bvh
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.features import features_of_every_frame, features_to_joints, fits_skeleton
from hf_rlft.motion.data.joint_names import check_joint_map, read_joint_map
from hf_rlft.motion.data.reading import MotionDataConfig, read_array, require_finite
from hf_rlft.motion.data.retarget import to_take
from hf_rlft.motion.data.skeleton import chain_bones, skeleton_for, skeleton_of

logger = logging.getLogger(__name__)


def read_clip(path: Path, num_features: int, config: MotionDataConfig, keep_body: bool = False) -> np.ndarray:
    """Return features `(T, num_features)`, not normalised, for a `.bvh`, or a `.npy` of joints or of features.

    A clip on the other skeleton is retargeted. It may have any length that fills a code.

    Args:
        keep_body: Whether a clip that is on our skeleton already, as a file of ours is, keeps its joints exactly.
    """
    if path.suffix.lower() == ".npy":
        return from_array(path, _read_motion(path), num_features, config, keep_body)
    if path.suffix.lower() != ".bvh":
        raise InputError(f"{path}: a motion cannot be read from '{path.suffix}'. Give a .bvh or a .npy file.")
    capture, joint_map = read_bvh(path), read_joint_map(config.joint_map)
    check_joint_map(joint_map, set(capture.names), path)
    return _from_capture(capture, num_features, config, joint_map, keep_body)


def from_array(
    name: Path, motion: np.ndarray, num_features: int, config: MotionDataConfig, keep_body: bool = False
) -> np.ndarray:
    """As `read_clip`, for finite joints or features."""
    if motion.shape[1:] == (num_features,) and not (keep_body and config.fps not in (None, skeleton_of(motion).fps)):
        return _long_enough(name, motion)
    capture = _as_capture(name, features_to_joints(motion) if motion.ndim == 2 else motion)
    # Only BVH exporters add a rest pose.
    config = replace(config, first_frame="keep") if config.first_frame == "auto" else config
    return _from_capture(capture, num_features, config, {}, keep_body)


def _from_capture(
    capture: Capture, num_features: int, config: MotionDataConfig, joint_map: dict[str, str], keep_body: bool
) -> np.ndarray:
    path, skeleton = capture.path, skeleton_for(num_features)
    take = to_take(capture, skeleton, config, joint_map)
    if take.had_rest_pose:
        logger.warning("%s: the first frame is an added rest pose, and is left out.", path)
    if config.up_axis == "auto" and take.up_axis != "y":
        logger.warning("%s: the up axis was guessed to be %s. Set `up_axis` if that is wrong.", path, take.up_axis)
    joints = _long_enough(path, take.joints)
    is_ours = set(skeleton.joint_names) <= set(capture.names) and take.up_axis == "y"
    with prefixed(f"{path}:"):
        if keep_body and is_ours and len(joints) == len(capture.positions):
            native = capture.positions[:, [capture.names.index(name) for name in skeleton.joint_names]]
            if fits_skeleton(native):
                return features_of_every_frame(native, keep_body=True)
        return features_of_every_frame(joints)


def _read_motion(path: Path) -> np.ndarray:
    motion = read_array(path)
    # Other text-to-motion programs save a batch of one.
    if motion.ndim > 2 and len(motion) == 1 and (motion.ndim == 4 or motion.shape[-1] != 3):
        motion = motion[0]
    with prefixed(f"{path}:"):
        skeleton = skeleton_of(motion)
    if motion.shape[1:] not in ((skeleton.num_features,), (skeleton.num_joints, 3)) or len(motion) == 0:
        raise InputError(f"{path}: found the shape {motion.shape}. Save one motion, with its frames first.")
    require_finite(path, motion)
    return motion


def _as_capture(path: Path, joints: np.ndarray) -> Capture:
    skeleton = skeleton_of(joints)
    t_pose = chain_bones(np.zeros(3), (skeleton.t_pose_directions * skeleton.bone_lengths[:, None])[None])[0]
    return Capture(path, skeleton.joint_names, skeleton.parents, joints.astype(float), t_pose, skeleton.fps)


def _long_enough(path: Path, motion: np.ndarray) -> np.ndarray:
    if len(motion) < FRAMES_PER_CODE:
        seconds = FRAMES_PER_CODE / skeleton_of(motion).fps
        raise InputError(f"{path}: is shorter than the {seconds:g} seconds of one code. Give a longer clip.")
    return motion
