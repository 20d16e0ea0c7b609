"""Whatever files a user has: a data set in any of our layouts, or one clip."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.errors import InputError, prefixed
from hf_rlft.motion.data.bvh import Capture, read_bvh
from hf_rlft.motion.data.bvh_folder import bvh_files, find_table, is_table, read_bvh_folder
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.features import features_of_every_frame, features_to_joints
from hf_rlft.motion.data.humanml3d import read_humanml3d
from hf_rlft.motion.data.joint_names import check_joint_map, read_joint_map
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.motion.data.reading import MotionDataConfig, read_array, require_finite
from hf_rlft.motion.data.retarget import to_take
from hf_rlft.motion.data.skeleton import chain_bones, skeleton_for, skeleton_of
from hf_rlft.runs.data import load_splits
from hf_rlft.runs.system import Data, DataReader

logger = logging.getLogger(__name__)

_LAYOUTS = (
    "Give a folder of BVH files with a table of captions, or one in HumanML3D's layout: "
    "train.txt, val.txt, test.txt, new_joint_vecs/ID.npy and texts/ID.txt."
)


def read_raw(path: Path, skip_invalid: bool, config: MotionDataConfig) -> Data:
    """Read a folder in HumanML3D's layout, a folder of BVH files, or the table of captions in one."""
    table = Path(config.captions).expanduser() if config.captions else None
    if path.is_file() and is_table(path):
        path, table = path.parent, path
    if not path.is_dir():
        raise InputError(f"{path}: is not a folder. {_LAYOUTS}")
    names = {child.name.lower() for child in path.iterdir()}
    if (table or "new_joint_vecs" not in names) and bvh_files(path):
        if table and not table.exists() and (path / table).exists():
            table = path / table
        return read_bvh_folder(path, table or find_table(path), skip_invalid, config)
    if table or names.isdisjoint({"new_joint_vecs", "texts", "train.txt"}):
        raise InputError(f"{path}: holds no BVH file{'' if table else ', and no train.txt'}. {_LAYOUTS}")
    return read_humanml3d(path, skip_invalid, config.mirror)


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


READER = DataReader(
    name="motion",
    data_config=MotionDataConfig,
    built_in_data={"procedural": procedural_clips, "procedural_sliding": partial(procedural_clips, sliding=True)},
    read_raw=read_raw,
    columns=("id", "captions", "features"),
)


def load_data(source: str | Path, **options: Any) -> DatasetDict:
    """Return splits of clips, with the columns `id`, `captions` and `features`.

    Args:
        source: A folder of BVH files with a table of captions, a folder in HumanML3D's layout, prepared data, a Hub
            dataset, or `procedural` or `procedural_sliding` for made-up clips.
        options: `skip_invalid`, and the fields of `MotionDataConfig`.
    """
    return load_splits(READER, source, **options)
