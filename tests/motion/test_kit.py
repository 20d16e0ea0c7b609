import io

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from hf_rlft.errors import InputError
from hf_rlft.motion.data.features import (
    contact_share,
    contact_speed,
    feature_statistics,
    features_to_joints,
    foot_skating,
    joints_to_features,
)
from hf_rlft.motion.data.humanml3d import read_humanml3d
from hf_rlft.motion.data.output import render_gif
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, chain_bones, skeleton_for, skeleton_of
from hf_rlft.motion.modeling.encoder import TextMotionEncoder, TextMotionEncoderConfig
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig
from tests.motion.rigs import TURN_LEFT, WALK, motion


def gliding(metres_a_frame, frames=30):
    pose = chain_bones(np.zeros(3), (KIT.t_pose_directions * KIT.bone_lengths[:, None])[None])
    return pose - [0, pose[..., 1].min(), 0] + np.arange(frames)[:, None, None] * [0, 0, metres_a_frame]


def test_a_shape_tells_its_skeleton():
    shapes = [(5, 263), (251, 22, 3), (263, 251), (22, 21, 3)]

    assert [skeleton_of(np.zeros(shape)) for shape in shapes] == [HUMANML3D, HUMANML3D, KIT, KIT]
    assert (skeleton_for(251).name, skeleton_for(251).fps) == ("KIT-ML", 12.5)
    with pytest.raises(InputError, match=r"\(5, 24, 3\)"):
        skeleton_of(np.zeros((5, 24, 3)))


@pytest.mark.parametrize("units_per_metre", [1, 100, 1000])
def test_features_are_in_millimetres_and_joints_in_metres(units_per_metre):
    joints = gliding(0.08)

    features = joints_to_features(joints * units_per_metre)

    # The hips are 420 + 420 + 0.6 × 90 high.
    assert_allclose(features[5, :4], [0, 0, 80, 894], atol=1e-3)
    assert_allclose(features[5, 184:247], [0, 0, 80] * 21, atol=1e-3)
    assert_allclose(features_to_joints(features), joints[:-1], atol=1e-5)


def test_contacts_are_joints_19_20_14_15_under_the_published_threshold():
    joints = gliding(0.0)
    # Squared steps of 0.04 and 0.09 mm².
    joints[:, 19, 2] += np.arange(30) * 0.0002
    joints[:, 14, 2] += np.arange(30) * 0.0003

    assert joints_to_features(joints)[5, 247:].tolist() == [1, 1, 0, 1]


def test_joints_survive_a_round_trip():
    joints = features_to_joints(joints_to_features(motion(TURN_LEFT, KIT)))

    assert_allclose(features_to_joints(joints_to_features(joints)), joints[:-1], atol=2e-3)


def test_feet_are_measured_in_metres_a_second():
    joints = features_to_joints(joints_to_features(gliding(0.08)))

    assert (contact_speed(joints), contact_share(joints), foot_skating(joints)) == pytest.approx((1, 1, 1))
    # 0.375 m/s, which would be 0.6 at HumanML3D's rate.
    assert foot_skating(gliding(0.03)) == 0
    assert contact_share(joints + np.array([0, 0.06, 0])) == 0


def test_the_std_is_averaged_within_kits_own_groups():
    spread = np.repeat([1.0, 2, 3, 4, 5, 6, 7], [1, 2, 1, 60, 120, 63, 4])

    _, std = feature_statistics([np.stack([spread, -spread])], feat_bias=2)

    assert_allclose(std, np.repeat([0.5, 1, 1.5, 4, 5, 6, 3.5], [1, 2, 1, 60, 120, 63, 4]))


def test_a_gif_plays_at_kits_rate():
    assert Image.open(io.BytesIO(render_gif(motion(WALK, KIT)[:3], size=64))).info["duration"] == 80


def test_the_models_use_kits_columns():
    clip = np.random.default_rng(0).normal(size=(8, 251)).astype("float32")
    encoder = TextMotionEncoder(TextMotionEncoderConfig(num_features=251, hidden_size=16)).eval()
    vqvae = MotionVQVAE(MotionVQVAEConfig(num_features=251, hidden_size=4, commitment_weight=0)).eval()
    for weight in vqvae.parameters():
        weight.data.zero_()

    same, contacts, last_velocity = encoder.embed_motions([clip, clip + np.eye(251)[247], clip + 9 * np.eye(251)[246]])
    # Column 63 is the last position, so it counts again at half weight; column 64 does not.
    inside, outside = (vqvae(torch.eye(251)[column].expand(1, 8, -1))["loss"].item() for column in (63, 64))

    assert np.allclose(same, contacts, atol=1e-6) and not np.allclose(same, last_velocity, atol=1e-6)
    assert (inside, outside) == pytest.approx((0.5 / 251 + 0.25 / 60, 0.5 / 251))


def test_a_kit_folder_has_its_own_rate_and_lengths_and_one_skeleton(tmp_path):
    for name in ("new_joint_vecs", "texts"):
        (tmp_path / name).mkdir()
    for split, lengths in {"train": (23, 24, 100), "val": (199, 200), "test": (30,)}.items():
        (tmp_path / f"{split}.txt").write_text("\n".join(map(str, lengths)))
        for length in lengths:
            np.save(tmp_path / f"new_joint_vecs/{length}.npy", joints_to_features(gliding(0.01, length + 1)))
            (tmp_path / f"texts/{length}.txt").write_text("part#t#2.0#4.0" if length == 100 else "all#t#0.0#0.0")

    data = read_humanml3d(tmp_path, mirror=True)

    assert list(data.splits["train"]["id"]) == ["24", "M24", "100:25-50", "M100:25-50"]
    assert np.shape(data.splits["validation"][1]["features"]) == (199, 251)
    assert data.left_out == [
        "4 not 24 to 199 frames long, as KIT-ML's protocol asks: 23 (23), M23 (23), 200 (200), M200 (200)"
    ]
    np.save(tmp_path / "new_joint_vecs/23.npy", np.zeros((50, 263)))
    with pytest.raises(InputError, match=r"23\.npy: found 263 .* read as KIT-ML\. Use clips of one skeleton"):
        read_humanml3d(tmp_path)
