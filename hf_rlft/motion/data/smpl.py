"""A motion as the pose parameters of SMPL+H, in the layout of AMASS (arXiv 1904.03278).

HumanML3D's joints are the first 22 of SMPL's, so no body model is needed: only which way its bones point at rest.
"""

import io

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.errors import InputError
from hf_rlft.motion.data.posing import fit_turns
from hf_rlft.motion.data.rig import from_world
from hf_rlft.motion.data.skeleton import HUMANML3D, skeleton_of, unit

_NUM_POSES, _NUM_BETAS, _NUM_DMPLS = 156, 16, 8
# A sketch of the zero pose, to a few degrees: the bone that ends at each joint. The right side is the left's mirror.
_DIRECTIONS = {
    "Hips": (0, 0, 0),
    "Spine": (0, 1, -0.3),
    "Spine1": (0, 1, 0.2),
    "Spine2": (0, 1, 0.05),
    "Neck": (0, 1, -0.15),
    "Head": (0, 1, 0.6),
    "LeftUpLeg": (0.7, -1, -0.2),
    "LeftLeg": (0.1, -1, 0),
    "LeftFoot": (-0.05, -1, -0.1),
    "LeftToe": (0.3, -0.5, 1),
    "LeftShoulder": (0.7, 1, -0.2),
    "LeftArm": (1, 0.4, -0.1),
    "LeftForeArm": (1, -0.05, -0.1),
    "LeftHand": (1, 0.05, 0),
}
REST_OFFSETS = HUMANML3D.bone_lengths[:, None] * unit(
    np.array(
        [
            np.multiply(_DIRECTIONS[name.replace("Right", "Left")], [-1 if "Right" in name else 1, 1, 1])
            for name in HUMANML3D.joint_names
        ]
    )
)
# The model's origin is in its chest, and `trans` is added to the pelvis's place at rest, which no pose turns.
REST_PELVIS = np.array([0, -0.24, 0.03])
_TO_Z_UP = Rotation.from_euler("x", 90, degrees=True)


def to_amass(joints: np.ndarray, fps: float | None = None, loops: bool = False) -> bytes:
    """Return an `.npz` file, in metres with Z up. The fingers, the shape and the soft tissue are zero."""
    if (skeleton := skeleton_of(joints)) is not HUMANML3D:
        raise InputError(f"An .npz needs SMPL's joints, which {skeleton.name}'s are not. Write a .glb or a .bvh.")
    joints = joints.astype(np.float64)
    animation = from_world(skeleton.parents, joints, fit_turns(joints, REST_OFFSETS), skeleton.fps).resampled(
        fps, loops
    )
    root, *others = animation.rotations
    body = np.concatenate([rotation.as_rotvec() for rotation in (_TO_Z_UP * root, *others)], axis=1)
    np.savez(
        file := io.BytesIO(),
        poses=np.pad(body, [(0, 0), (0, _NUM_POSES - body.shape[1])]),
        trans=_TO_Z_UP.apply(animation.translations[:, 0]) - REST_PELVIS,
        betas=np.zeros(_NUM_BETAS),
        dmpls=np.zeros((len(animation), _NUM_DMPLS)),
        # HumanML3D's standard bone lengths are those of the mean male body.
        gender="male",
        mocap_framerate=float(animation.fps),
    )
    return file.getvalue()
