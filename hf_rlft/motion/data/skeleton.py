"""HumanML3D's skeleton: SMPL's first 22 joints, in metres, Y up, facing +Z with its left at +X."""

import numpy as np

FPS = 20
NUM_JOINTS = 22
NUM_FEATURES = 263

# Name, parent, rest direction of the bone that ends at the joint, and that bone's standard length.
_X, _Y, _Z = np.eye(3)
_JOINTS = [
    ("Hips", -1, 0 * _Y, 0.0),
    ("LeftUpLeg", 0, _X, 0.103074),
    ("RightUpLeg", 0, -_X, 0.109883),
    ("Spine", 0, _Y, 0.131568),
    ("LeftLeg", 1, -_Y, 0.393623),
    ("RightLeg", 2, -_Y, 0.390188),
    ("Spine1", 3, _Y, 0.143190),
    ("LeftFoot", 4, -_Y, 0.432433),
    ("RightFoot", 5, -_Y, 0.425644),
    ("Spine2", 6, _Y, 0.057365),
    ("LeftToe", 7, _Z, 0.143382),
    ("RightToe", 8, _Z, 0.149419),
    ("Neck", 9, _Y, 0.219360),
    ("LeftShoulder", 9, _X, 0.137487),
    ("RightShoulder", 9, -_X, 0.143383),
    ("Head", 12, _Z, 0.103039),
    ("LeftArm", 13, -_Y, 0.131614),
    ("RightArm", 14, -_Y, 0.122984),
    ("LeftForeArm", 16, -_Y, 0.256840),
    ("RightForeArm", 17, -_Y, 0.263092),
    ("LeftHand", 18, -_Y, 0.266012),
    ("RightHand", 19, -_Y, 0.269876),
]
JOINT_NAMES = [joint[0] for joint in _JOINTS]
PARENTS = [joint[1] for joint in _JOINTS]
REST_DIRECTIONS = np.array([joint[2] for joint in _JOINTS])
BONE_LENGTHS = np.array([joint[3] for joint in _JOINTS])

RIGHT_LEG, LEFT_LEG, SPINE = (0, 2, 5, 8, 11), (0, 1, 4, 7, 10), (0, 3, 6, 9, 12, 15)
RIGHT_ARM, LEFT_ARM = (9, 14, 17, 19, 21), (9, 13, 16, 18, 20)
CHAINS = (RIGHT_LEG, LEFT_LEG, SPINE, RIGHT_ARM, LEFT_ARM)
LEFT_HIP, RIGHT_HIP, LEFT_SHOULDER, RIGHT_SHOULDER = 1, 2, 16, 17
TOES = [10, 11]
CONTACT_JOINTS = [7, 10, 8, 11]

# The directions of a standing body with its arms out. `REST_DIRECTIONS` are only a convention of the features.
_T_POSE = {1: (0.56, -0.83, 0), 2: (-0.56, -0.83, 0), 10: (0, -0.4, 0.92), 11: (0, -0.4, 0.92), 15: (0, 0.85, 0.5)}
_T_POSE |= {13: (0.55, 0.83, 0), 14: (-0.55, 0.83, 0)}
_T_POSE |= dict.fromkeys((16, 18, 20), (1, 0, 0)) | dict.fromkeys((17, 19, 21), (-1, 0, 0))
T_POSE_DIRECTIONS = np.array([_T_POSE.get(joint, REST_DIRECTIONS[joint]) for joint in range(NUM_JOINTS)], dtype=float)
T_POSE_DIRECTIONS[1:] /= np.linalg.norm(T_POSE_DIRECTIONS[1:], axis=1, keepdims=True)


def bones(joints: np.ndarray) -> np.ndarray:
    """Return the vector from each joint's parent to it, and zero for the root. Shapes are `(..., 22, 3)`."""
    return joints - joints[..., [0, *PARENTS[1:]], :]


def chain_bones(root: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Undo `bones`, given the root's path of shape `(T, 3)`."""
    joints = np.empty_like(vectors)
    joints[:, 0] = root
    for joint in range(1, NUM_JOINTS):
        joints[:, joint] = joints[:, PARENTS[joint]] + vectors[:, joint]
    return joints
