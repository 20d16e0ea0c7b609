import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from hf_rlft.motion.data import skeleton
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import feature_statistics, features_to_joints, foot_skating, joints_to_features
from hf_rlft.motion.data.skeleton import shortest_arc, turn
from tests.motion.clips import splits


@pytest.fixture(params=["012314", "000000"])
def published(request, real_data):
    folder = real_data("motion_files/humanml3d")
    return request.param, *(
        np.load(folder / kind / f"{request.param}.npy") for kind in ("new_joint_vecs", "new_joints")
    )


def test_published_features_give_the_published_joints(published):
    name, features, joints = published

    assert_allclose(features_to_joints(features), joints, atol=2e-6)
    assert foot_skating(joints) == pytest.approx({"012314": 23 / 169, "000000": 15 / 115}[name])


def test_published_joints_give_the_published_features(published):
    _, features, joints = published

    ours = joints_to_features(joints)

    # The published heading was smoothed over one more frame, which reaches 80 frames back.
    assert_allclose(ours, features[:-1], atol=0.02)
    assert_allclose(ours[:-80], features[:-81], atol=1e-4)


def test_statistics_follow_humanml3ds_rule(real_data):
    folder = real_data("motion")
    ids = (folder / "train.txt").read_text().split()

    mean, std = feature_statistics(np.load(folder / "new_joint_vecs" / f"{name}.npy") for name in ids)

    assert_allclose(mean, np.load(folder / "Mean.npy"), atol=1e-3)
    assert_allclose(std, np.load(folder / "Std.npy"), rtol=1e-2)


def walk():
    return features_to_joints(next(iter_features(splits()["train"]))).astype(float)


@given(st.floats(-3, 3), st.floats(0.5, 100), st.floats(-5, 5))
def test_features_do_not_depend_on_place_heading_or_size(heading, size, shift):
    assert_allclose(joints_to_features(turn(walk(), heading) * size + shift), joints_to_features(walk()), atol=1e-4)


@given(st.floats(-12, 12))
def test_joints_survive_a_round_trip_even_through_whole_turns(total_turn):
    joints = features_to_joints(joints_to_features(turn(walk(), np.linspace(0, total_turn, len(walk()))[:, None])))

    again = features_to_joints(joints_to_features(joints))

    assert_allclose(again[..., [0, 2]], joints[:-1, :, [0, 2]], atol=1e-4)
    assert_allclose(np.linalg.norm(skeleton.bones(again), axis=-1) - skeleton.BONE_LENGTHS, 0, atol=1e-5)


def test_the_shortest_arc_between_opposite_directions_is_a_half_turn():
    up = np.array([[0.0, 1, 0]])

    assert_allclose(shortest_arc(up, -up).apply(up), -up, atol=1e-9)
