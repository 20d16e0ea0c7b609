"""Reading one clip from a file."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from hf_rlft.errors import InputError, prefixed
from hf_rlft.motion.data.bvh import Capture, read_bvh
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.features import features_of_every_frame, features_to_joints
from hf_rlft.motion.data.joint_names import check_joint_map, read_joint_map
from hf_rlft.motion.data.reading import MotionDataConfig, read_array, require_finite
from hf_rlft.motion.data.retarget import to_take
from hf_rlft.motion.data.skeleton import chain_bones, skeleton_for, skeleton_of

logger = logging.getLogger(__name__)


def read_clip(path: Path, num_features: int, config: MotionDataConfig) -> np.ndarray:
    """Return features `(T, num_features)`, not normalised, for a `.bvh`, or a `.npy` of joints or of features.

    A clip on the other skeleton is retargeted. It may have any length that fills a code.
    """
    skeleton, joint_map = skeleton_for(num_features), {}
    if path.suffix.lower() == ".bvh":
        capture, joint_map = read_bvh(path), read_joint_map(config.joint_map)
        check_joint_map(joint_map, set(capture.names), path)
    elif path.suffix.lower() == ".npy":
        motion = _read_motion(path)
        if motion.shape[1:] == (num_features,):
            return _long_enough(path, motion)
        capture = _as_capture(path, features_to_joints(motion) if motion.ndim == 2 else motion)
        # Only BVH exporters add a rest pose.
        config = replace(config, first_frame="keep") if config.first_frame == "auto" else config
    else:
        raise InputError(f"{path}: a motion cannot be read from '{path.suffix}'. Give a .bvh or a .npy file.")

    take = to_take(capture, skeleton, config, joint_map)
    if take.had_rest_pose:
        logger.warning("%s: the first frame is an added rest pose, and is left out.", path)
    if config.up_axis == "auto" and take.up_axis != "y":
        logger.warning("%s: the up axis was guessed to be %s. Set `up_axis` if that is wrong.", path, take.up_axis)
    joints = _long_enough(path, take.joints)
    with prefixed(f"{path}:"):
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
