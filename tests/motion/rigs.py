"""Made-up motions on both skeletons, and BVH files of them as other programs would write them."""

import re
from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.output import to_bvh
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, bones, chain_bones
from tests.motion.clips import splits

WALK, TURN_LEFT, WAVE_LEFT = 0, 2, 7


@cache
def motion(action, skeleton=HUMANML3D):
    joints = features_to_joints(list(iter_features(splits()["train"]))[action]).astype(float)
    if skeleton is HUMANML3D:
        return joints
    # A rigid torso that turns with the hips, and the limbs' directions.
    across = joints[:, 1] - joints[:, 2]
    heading = Rotation.from_euler("y", -np.arctan2(across[:, 2:], across[:, :1]))
    directions = np.stack([heading.apply(direction) for direction in KIT.t_pose_directions], axis=1)
    for joint, name in enumerate(KIT.joint_names):
        if re.fullmatch("(Left|Right)(Leg|Foot|ForeArm|Hand)", name):
            directions[:, joint] = (
                bones(joints)[:, HUMANML3D.joint(name)] / HUMANML3D.bone_lengths[HUMANML3D.joint(name)]
            )
    joints = chain_bones(joints[:, 0], directions * KIT.bone_lengths[:, None])
    return joints - [0, joints[..., 1].min(), 0]


def renamed(text, pattern, parts):
    """Rename the limbs: `parts` are the hip, knee, ankle, toe, collar, shoulder, elbow and wrist."""
    ours = ("UpLeg", "Leg", "Foot", "Toe", "Shoulder", "Arm", "ForeArm", "Hand")
    names = dict(zip(ours, parts.split(), strict=True))

    def rename(match):
        return "JOINT " + pattern.format(side=match[1], S=match[1][0], s=match[1][0].lower(), part=names[match[2]])

    return re.sub(r"JOINT (Left|Right)(\w+)", rename, text)


def exported(joints, scale=1.0, repeat=1, tilt=None, t_pose=False):
    """Write joints in another unit, at `repeat` times the rate, and under a root turned by XYZ angles `tilt`."""
    hierarchy, rest = to_bvh(joints * scale).split("MOTION\n")
    frames = np.loadtxt(rest.splitlines()[2:])
    times = np.arange((len(frames) - 1) * repeat + 1) / repeat
    frames = np.stack([np.interp(times, np.arange(len(frames)), column) for column in frames.T], axis=1)
    if t_pose:
        frames = np.concatenate([frames[:1] * (np.arange(frames.shape[1]) < 3), frames])
    if tilt:
        root = "ROOT World\n{\nOFFSET 0 0 0\nCHANNELS 3 Xrotation Yrotation Zrotation\nJOINT"
        hierarchy = hierarchy.replace("ROOT", root) + "}\n"
        frames = np.concatenate([np.tile(tilt, (len(frames), 1)), frames], axis=1)
    lines = [" ".join(f"{value:.5f}" for value in frame) for frame in frames]
    return "\n".join([f"{hierarchy}MOTION", f"Frames: {len(frames)}", f"Frame Time: {0.05 / repeat:.7f}", *lines, ""])
