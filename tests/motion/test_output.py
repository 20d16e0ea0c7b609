import io

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.output import render_gif, to_bvh
from hf_rlft.motion.data.skeleton import HUMANML3D
from tests.motion.clips import splits

MOTIONS = [features_to_joints(clip) for clip in iter_features(splits()["train"])]


def play(text):
    """Return the joints of a BVH file, from its offsets and channels alone."""
    hierarchy, motion = text.split("MOTION\n")
    channels = iter(np.loadtxt(motion.splitlines()[2:]).T)
    stack, positions = [(np.zeros(3), Rotation.identity())], {}
    for keyword, *words in map(str.split, hierarchy.splitlines()):
        if keyword in ("ROOT", "JOINT", "End"):
            name = words[0]
            stack.append(stack[-1])
        elif keyword == "OFFSET":
            stack[-1] = (stack[-1][0] + stack[-1][1].apply(np.array(words, dtype=float)), stack[-1][1])
        elif keyword == "CHANNELS":
            position, rotation = stack[-1]
            for channel in words[1:]:
                along = next(channels)[:, None] * np.eye(3)["XYZ".index(channel[0])]
                if channel.endswith("position"):
                    position = position + along
                else:
                    rotation = rotation * Rotation.from_rotvec(along, degrees=True)
            stack[-1], positions[name] = (position, rotation), position
        elif keyword == "}":
            stack.pop()
    assert next(channels, None) is None
    return np.stack([positions[name] for name in HUMANML3D.joint_names], axis=1)


@pytest.mark.parametrize("joints", MOTIONS, ids=range(len(MOTIONS)))
def test_a_bvh_files_rotations_put_the_joints_where_they_were(joints):
    text = to_bvh(joints)

    assert np.abs(play(text) - joints).max() < 1e-3
    assert text.count("position") == 3, "only the root may move by position"


def test_a_real_clip_fits_a_rigid_skeleton_within_a_centimetre(real_data):
    joints = np.load(real_data("motion_files/humanml3d") / "new_joints" / "012314.npy")

    assert np.linalg.norm(play(to_bvh(joints)) - joints, axis=-1).mean() < 0.01


def test_a_gif_plays_at_the_motions_speed_and_moves():
    gif, frames, duration = Image.open(io.BytesIO(render_gif(MOTIONS[0], "walk", size=96))), set(), 0

    for frame in range(gif.n_frames):
        gif.seek(frame)
        frames.add(gif.convert("L").tobytes())
        duration += gif.info["duration"]

    assert duration == 50 * len(MOTIONS[0])
    assert len(frames) > len(MOTIONS[0]) / 2
