"""The features of HumanML3D and KIT-ML (Guo et al., CVPR 2022), and what the toes do on the ground.

Joints have shape `(T, J, 3)`, in metres.
"""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.spatial.transform import Rotation

from hf_rlft.errors import InputError
from hf_rlft.motion.data.skeleton import bones, chain_bones, shortest_arc, skeleton_of, turn, unit

ROOT_TURN, ROOT_STEP, ROOT_HEIGHT = slice(0, 1), slice(1, 3), slice(3, 4)

_UP = np.array([0.0, 1.0, 0.0])
_FLAT = np.array([1.0, 0.0, 1.0])
_HEADING_SMOOTHING = 20
# In metres: how far a decoder's bones and floor stray.
_BONE_SLACK, _FLOOR_SLACK = 0.1, 0.2
CONTACT_HEIGHT = 0.05
SKATING_SPEED = 0.5


def features_to_joints(features: np.ndarray) -> np.ndarray:
    """Turn the features of a clip into the positions of its joints.

    Args:
        features: Not normalised. Shape `(T, 263)` on HumanML3D's skeleton, or `(T, 251)` on KIT-ML's.

    Returns:
        Shape `(T, 22, 3)` or `(T, 21, 3)`, with Y up. The unit is metres, although KIT-ML's features and its own
            `new_joints` are in millimetres.
    """
    features = np.asarray(features, dtype=np.float64)
    skeleton = skeleton_of(features)
    angles = headings(features)
    steps = np.zeros((len(features), 3))
    steps[1:, [0, 2]] = features[:-1, ROOT_STEP]
    ground = np.cumsum(turn(steps, -angles), axis=0)
    others = turn(features[:, skeleton.positions].reshape(len(features), -1, 3), -angles[:, None])
    root = features[:, ROOT_HEIGHT] * _UP
    joints = np.concatenate([root[:, None], others], axis=1) + ground[:, None]
    return (joints / skeleton.units_per_metre).astype(np.float32)


def headings(features: np.ndarray) -> np.ndarray:
    """Return the angle about Y that turns each frame to face +Z."""
    half_turns = np.asarray(features[:, 0], dtype=np.float64)
    return 2 * (np.cumsum(half_turns) - half_turns)


def local_poses(features: np.ndarray) -> np.ndarray:
    """Return the joints `(..., J, 3)` of features `(..., D)` in metres, each frame over the origin and facing +Z."""
    skeleton = skeleton_of(features)
    others = features[..., skeleton.positions].reshape(*features.shape[:-1], -1, 3)
    return np.concatenate([features[..., None, ROOT_HEIGHT] * _UP, others], axis=-2) / skeleton.units_per_metre


def pose_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Return how far the joints of two frames `(D,)` are apart on average, counting four steps of the root's travel."""
    travel = np.linalg.norm(first[ROOT_STEP] - second[ROOT_STEP]) / skeleton_of(first).units_per_metre
    return float(np.linalg.norm(local_poses(first) - local_poses(second), axis=-1).mean() + 4 * travel)


def joints_to_features(joints: np.ndarray, keep_body: bool = False) -> np.ndarray:
    """Turn joints `(T, J, 3)`, Y up at their skeleton's frame rate, into features `(T − 1, D)`.

    The clip is stood on the ground, and starts at the origin facing +Z. HumanML3D's joints get its standard bone
    lengths. KIT-ML's keep their lengths, and may be in metres, centimetres or millimetres.

    Args:
        joints: HumanML3D's 22 joints at 20 frames a second, or KIT-ML's 21 at 12.5.
        keep_body: Whether joints that fit the skeleton already, as a generated motion's do, stay as they are.
    """
    joints = np.asarray(joints, dtype=np.float64)
    if joints.ndim != 3 or joints.shape[2] != 3 or len(joints) < 2 or not np.isfinite(joints).all():
        raise InputError(f"Joints must be finite, with shape (2 or more frames, J, 3), but have shape {joints.shape}.")
    joints = _place_as_is(joints) if keep_body and fits_skeleton(joints) else _place(_retarget(joints))

    # The hips are the wrong way round here. Published features have that quirk, so comparable ones need it.
    facing = np.cross(_UP, unit(_across(joints, "LeftUpLeg", "RightUpLeg")))
    angles = _angle_to_z(gaussian_filter1d(facing, _HEADING_SMOOTHING, axis=0, mode="nearest"))
    angles[0] = 0
    return features_of_placed(joints, angles)


def features_of_placed(joints: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """As `joints_to_features`, for joints in the features' units that stay as they are, with each frame's heading."""
    skeleton, root = skeleton_of(joints), joints[:, 0]
    # The published code flips this sign on the one frame where the heading passes a half turn.
    half_turns = np.diff(np.unwrap(angles)) / 2
    columns = [
        half_turns,
        turn(np.diff(root, axis=0), angles[1:])[:, [0, 2]],
        root[:-1, 1],
        turn(joints[:, 1:] - (root * _FLAT)[:, None], angles[:, None])[:-1],
        _bone_rotations(joints, angles)[:-1],
        turn(np.diff(joints, axis=0), angles[:-1, None]),
        np.square(np.diff(joints[:, skeleton.contact_joints], axis=0)).sum(axis=-1) < skeleton.contact_squared_step,
    ]
    return np.concatenate([column.reshape(len(joints) - 1, -1) for column in columns], axis=1).astype(np.float32)


def features_of_every_frame(joints: np.ndarray, keep_body: bool = False) -> np.ndarray:
    """As `joints_to_features`, but give the last frame a row too, by repeating the step that led to it."""
    following = 2 * joints[-1] - joints[max(len(joints) - 2, 0)]
    # A foot on its way down must not take the floor with it.
    following[:, 1] = np.maximum(following[:, 1], joints[..., 1].min())
    return joints_to_features(np.concatenate([joints, following[None]]), keep_body)


def feature_statistics(clips: Iterable[np.ndarray], feat_bias: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the std by HumanML3D's rule, which averages the std within each group of columns.

    Args:
        feat_bias: Divides the std of the root's and the contacts' columns, so that they count for more.
    """
    count, total, squares = 0, np.zeros(1), np.zeros(1)
    for clip in clips:
        count += len(clip)
        total = total + clip.sum(axis=0, dtype=np.float64)
        squares = squares + np.square(clip, dtype=np.float64).sum(axis=0)
    mean = total / count
    std = np.sqrt(np.maximum(squares / count - mean**2, 0))
    skeleton = skeleton_of(mean)
    of_joints = (skeleton.positions, skeleton.rotations, skeleton.velocities)
    for group in (ROOT_TURN, ROOT_STEP, ROOT_HEIGHT, *of_joints, skeleton.contacts):
        # A group that never varies must not be divided by zero.
        spread = std[group].mean() if std[group].mean() > 1e-6 else 1.0
        std[group] = spread if group in of_joints else spread / feat_bias
    return mean.astype(np.float32), std.astype(np.float32)


def _retarget(joints: np.ndarray) -> np.ndarray:
    """Keep each bone's direction, and give it the standard length, in the features' units."""
    skeleton, vectors = skeleton_of(joints), bones(joints)
    leg_length = np.linalg.norm(vectors[0, skeleton.leg], axis=-1).sum()
    if leg_length < 1e-9:
        raise InputError("The right leg has no length in the first frame, so the joints are not a body's.")
    scale = skeleton.bone_lengths[skeleton.leg].sum() / leg_length
    if not skeleton.has_standard_lengths:
        # Typical lengths would take a clip away from its data set's. They only tell which unit it is in.
        return joints * 10 ** np.round(np.log10(scale)) * skeleton.units_per_metre
    return chain_bones(joints[:, 0] * scale, unit(vectors) * skeleton.bone_lengths[:, None])


def _place(joints: np.ndarray) -> np.ndarray:
    """Stand the clip on the ground, starting at the origin and facing +Z."""
    joints = joints - joints[0, 0] * _FLAT - joints[..., 1].min() * _UP
    return turn(joints, _angle_to_z(np.cross(_UP, _across(joints[0], "RightUpLeg", "LeftUpLeg"))))


def fits_skeleton(joints: np.ndarray) -> bool:
    """Whether joints are in metres, on the floor, and near their skeleton's bone lengths."""
    skeleton = skeleton_of(joints)
    errors = np.abs(np.median(np.linalg.norm(bones(joints), axis=-1), axis=0) - skeleton.bone_lengths)
    return bool(errors.max() < _BONE_SLACK and abs(joints[..., 1].min()) < _FLOOR_SLACK)


def _place_as_is(joints: np.ndarray) -> np.ndarray:
    """Start at the origin. A body that faces about +Z is not turned, since a generated one never faces it exactly."""
    angle = _angle_to_z(np.cross(_UP, _across(joints[0], "RightUpLeg", "LeftUpLeg")))
    placed = turn(joints - joints[0, 0] * _FLAT, angle if abs(angle) > np.pi / 4 else 0.0)
    return placed * skeleton_of(joints).units_per_metre


def _across(joints: np.ndarray, to_hip: str, from_hip: str) -> np.ndarray:
    joint = skeleton_of(joints).joint
    shoulders = joints[..., joint("RightArm"), :] - joints[..., joint("LeftArm"), :]
    return joints[..., joint(to_hip), :] - joints[..., joint(from_hip), :] + shoulders


def _angle_to_z(facing: np.ndarray) -> np.ndarray:
    return -np.arctan2(facing[..., 0], facing[..., 2])


def _bone_rotations(joints: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the first two columns of each bone's rotation from the bone before it, shape `(T, J − 1, 2, 3)`."""
    skeleton, vectors = skeleton_of(joints), bones(joints)
    columns = np.zeros((len(joints), skeleton.num_joints, 2, 3))
    for chain in skeleton.chains:
        previous = Rotation.from_rotvec(angles[:, None] * _UP)
        for _, joint in pairwise(chain):
            world = shortest_arc(skeleton.rest_directions[joint], vectors[:, joint])
            columns[:, joint] = (previous.inv() * world).as_matrix().swapaxes(1, 2)[:, :2]
            previous = world
    return columns[:, 1:]


def foot_skating(joints: np.ndarray) -> float:
    """Return the share of steps in which a toe slides, as GMD counts it (arXiv 2305.12577)."""
    in_contact, speeds = _steps(joints)
    sustained = uniform_filter1d(speeds, 5, axis=0, mode="constant")
    return float((in_contact & (speeds > SKATING_SPEED) & (sustained > SKATING_SPEED)).any(axis=1).mean())


def contact_share(joints: np.ndarray) -> float:
    """Return the share of steps in which a toe is on the ground. A body that floats never skates, so watch this too."""
    return float(_steps(joints)[0].any(axis=1).mean())


def contact_speed(joints: np.ndarray) -> float:
    """Return the toes' mean horizontal speed over their contacts, and 0 if they have none."""
    in_contact, speeds = _steps(joints)
    return float(speeds[in_contact].mean()) if in_contact.any() else 0.0


def _steps(joints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each toe is low at both ends of each step, and its speed, each of shape `(T − 1, 2)`."""
    skeleton = skeleton_of(joints)
    toes = joints[:, skeleton.toes]
    low = toes[..., 1] < CONTACT_HEIGHT
    return low[1:] & low[:-1], np.linalg.norm(np.diff(toes[..., [0, 2]], axis=0), axis=-1) * skeleton.fps
