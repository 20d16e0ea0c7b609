"""HumanML3D's 263 features a frame, to and from joint positions (Guo et al., CVPR 2022)."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from hf_rlft.errors import InputError
from hf_rlft.motion.data import skeleton
from hf_rlft.motion.data.geometry import shortest_arc, turn, unit

ROOT_TURN, ROOT_STEP, ROOT_HEIGHT = slice(0, 1), slice(1, 3), slice(3, 4)
POSITIONS, ROTATIONS, VELOCITIES, CONTACTS = slice(4, 67), slice(67, 193), slice(193, 259), slice(259, 263)
_GROUPS = (ROOT_TURN, ROOT_STEP, ROOT_HEIGHT, POSITIONS, ROTATIONS, VELOCITIES, CONTACTS)

_UP = np.array([0.0, 1.0, 0.0])
_FLAT = np.array([1.0, 0.0, 1.0])
_HEADING_SMOOTHING = 20
_CONTACT_SQUARED_STEP = 0.002


def features_to_joints(features: np.ndarray) -> np.ndarray:
    """Turn features `(T, 263)`, not normalised, into joints `(T, 22, 3)`."""
    features = np.asarray(features, dtype=np.float64)
    angles = 2 * (np.cumsum(features[:, 0]) - features[:, 0])
    steps = np.zeros((len(features), 3))
    steps[1:, [0, 2]] = features[:-1, ROOT_STEP]
    ground = np.cumsum(turn(steps, -angles), axis=0)
    others = turn(features[:, POSITIONS].reshape(len(features), -1, 3), -angles[:, None])
    root = features[:, ROOT_HEIGHT] * _UP
    return (np.concatenate([root[:, None], others], axis=1) + ground[:, None]).astype(np.float32)


def joints_to_features(joints: np.ndarray) -> np.ndarray:
    """Turn joints `(T, 22, 3)`, Y up at 20 frames a second, into features `(T − 1, 263)` on the standard skeleton."""
    joints = np.asarray(joints, dtype=np.float64)
    if joints.shape[1:] != (skeleton.NUM_JOINTS, 3) or len(joints) < 2 or not np.isfinite(joints).all():
        raise InputError(f"Joints must be finite, with shape (2 or more frames, 22, 3), but have shape {joints.shape}.")
    joints = _place(_retarget(joints))
    root = joints[:, 0]

    # The hips are the wrong way round here. Published features have that quirk, so comparable ones need it.
    facing = np.cross(_UP, unit(_across(joints, skeleton.LEFT_HIP, skeleton.RIGHT_HIP)))
    angles = _angle_to_z(gaussian_filter1d(facing, _HEADING_SMOOTHING, axis=0, mode="nearest"))
    angles[0] = 0
    # The published code flips this sign on the one frame where the heading passes a half turn.
    half_turns = np.diff(np.unwrap(angles)) / 2
    columns = [
        half_turns,
        turn(np.diff(root, axis=0), angles[1:])[:, [0, 2]],
        root[:-1, 1],
        turn(joints[:, 1:] - (root * _FLAT)[:, None], angles[:, None])[:-1],
        _bone_rotations(joints, angles)[:-1],
        turn(np.diff(joints, axis=0), angles[:-1, None]),
        np.square(np.diff(joints[:, skeleton.CONTACT_JOINTS], axis=0)).sum(axis=-1) < _CONTACT_SQUARED_STEP,
    ]
    return np.concatenate([column.reshape(len(joints) - 1, -1) for column in columns], axis=1).astype(np.float32)


def feature_statistics(clips: Iterable[np.ndarray], feat_bias: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the std by HumanML3D's rule, which averages the std within each group of columns.

    Args:
        feat_bias: Divides the std of the root's and the contacts' columns, so that they count for more.
    """
    count, total, squares = 0, np.zeros(skeleton.NUM_FEATURES), np.zeros(skeleton.NUM_FEATURES)
    for clip in clips:
        count += len(clip)
        total += clip.sum(axis=0, dtype=np.float64)
        squares += np.square(clip, dtype=np.float64).sum(axis=0)
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    for group in _GROUPS:
        # A group that never varies must not be divided by zero.
        spread = std[group].mean() if std[group].mean() > 1e-6 else 1.0
        std[group] = spread if group in (POSITIONS, ROTATIONS, VELOCITIES) else spread / feat_bias
    return mean.astype(np.float32), std.astype(np.float32)


def _retarget(joints: np.ndarray) -> np.ndarray:
    """Keep each bone's direction, and give it the standard length."""
    bones, leg = skeleton.bones(joints), list(skeleton.RIGHT_LEG[2:4])
    scale = skeleton.BONE_LENGTHS[leg].sum() / np.linalg.norm(bones[0, leg], axis=-1).sum()
    return skeleton.chain_bones(joints[:, 0] * scale, unit(bones) * skeleton.BONE_LENGTHS[:, None])


def _place(joints: np.ndarray) -> np.ndarray:
    """Stand the clip on the ground, starting at the origin and facing +Z."""
    joints = joints - joints[0, 0] * _FLAT - joints[..., 1].min() * _UP
    return turn(joints, _angle_to_z(np.cross(_UP, _across(joints[0], skeleton.RIGHT_HIP, skeleton.LEFT_HIP))))


def _across(joints: np.ndarray, to_hip: int, from_hip: int) -> np.ndarray:
    shoulders = joints[..., skeleton.RIGHT_SHOULDER, :] - joints[..., skeleton.LEFT_SHOULDER, :]
    return joints[..., to_hip, :] - joints[..., from_hip, :] + shoulders


def _angle_to_z(facing: np.ndarray) -> np.ndarray:
    return -np.arctan2(facing[..., 0], facing[..., 2])


def _bone_rotations(joints: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the first two columns of each bone's rotation from the bone before it, shape `(T, 21, 2, 3)`."""
    bones = skeleton.bones(joints)
    columns = np.zeros((len(joints), skeleton.NUM_JOINTS, 2, 3))
    for chain in skeleton.CHAINS:
        previous = Rotation.from_rotvec(angles[:, None] * _UP)
        for _, joint in pairwise(chain):
            world = shortest_arc(skeleton.REST_DIRECTIONS[joint], bones[:, joint])
            columns[:, joint] = (previous.inv() * world).as_matrix().swapaxes(1, 2)[:, :2]
            previous = world
    return columns[:, 1:]
