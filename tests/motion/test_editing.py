"""Retiming, joins, loops and foot locking, on procedural clips."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data import editing
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.editing import join_ratio
from hf_rlft.motion.data.features import contact_speed, features_to_joints, headings, joints_to_features, local_poses
from hf_rlft.motion.data.foot_locking import with_locked_feet
from hf_rlft.motion.data.rig import Animation
from hf_rlft.motion.data.skeleton import KIT, bones, chain_bones
from tests.motion.clips import splits

CLIPS = list(iter_features(splits()["train"]))
clips = st.sampled_from(range(len(CLIPS))).map(CLIPS.__getitem__)


def clip_of(word):
    return next(x for x, texts in zip(CLIPS, splits()["train"]["captions"], strict=True) if word in " ".join(texts))


def bone_lengths(features):
    return np.linalg.norm(bones(features_to_joints(features)), axis=-1)


def gliding(metres_a_frame, frames=40):
    """A standing body that slides along +Z."""
    features = np.repeat(clip_of("wave")[:1], frames, axis=0)
    features[:, :3] = 0, 0, metres_a_frame
    return features


@given(clips)
def test_a_track_holds_all_of_a_clip(clip):
    assert_allclose(editing.to_features(editing.to_track(clip))[:-1, :-4], clip[:-1, :-4], atol=2e-3)


def test_a_track_keeps_kits_units():
    pose = chain_bones(np.array([[0, 1, 0]]), (KIT.t_pose_directions * KIT.bone_lengths[:, None])[None])
    clip = joints_to_features(pose + np.arange(9)[:, None, None] * [0, 0, 0.1])

    assert_allclose(
        features_to_joints(editing.retimed(clip, [0, 8], [0, 16]))[::2], features_to_joints(clip), atol=1e-4
    )


def test_retiming_moves_each_edge_and_keeps_the_path():
    slower = features_to_joints(editing.retimed(gliding(0.1, 8), [0, 4, 8], [0, 8, 10]))

    assert_allclose(slower[:, 0, 2], [0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.6], atol=1e-6)


def test_the_join_ratio_compares_a_joins_steps_with_the_rest_and_spares_given_frames():
    steps = np.ones(29)
    steps[[7, 9]] = 8, 3
    joints = np.concatenate([[0], steps.cumsum()])[:, None, None] * np.array([[1.0, 0, 0]])

    assert [join_ratio(joints, [10]), join_ratio(joints, [10], slice(10, 30))] == [8, 3 / 8]


@given(clips, clips, st.integers(12, 40))
def test_easing_leaves_no_jump_between_any_two_clips_and_shortens_no_bone(first, second, join):
    take = editing.eased(np.concatenate([first[:join], second[10:]]), [join])

    assert join_ratio(features_to_joints(take), [join]) <= 1.5
    assert_allclose(bone_lengths(take), bone_lengths(take)[:1].repeat(len(take), axis=0), atol=1e-4)


def test_easing_changes_a_jump_but_not_a_smooth_join():
    jump = np.concatenate([clip_of("wave")[:20], gliding(0)])

    assert (
        join_ratio(features_to_joints(jump), [20]) > 3 > join_ratio(features_to_joints(editing.eased(jump, [20])), [20])
    )
    assert editing.eased(walk := clip_of("walk"), [20]) is walk


@given(clips, clips, clips, st.integers(4, 40), st.integers(0, 30), st.sampled_from(["start", "end", "both"]))
def test_a_bridge_keeps_the_given_frames_and_meets_them_without_a_jump(start, new, end, length, cut, sides):
    start, new, end = start[: (cut + 4) * (sides != "end")], new[:length], end[cut:][: 99 * (sides != "start")]

    take = editing.bridged(start, new, end)

    first, stop = len(start), len(start) + length
    assert_array_equal(np.concatenate([take[:first], take[stop:]]), np.concatenate([start, end]))
    steps = editing.largest_steps(features_to_joints(take))
    crossings = [join - 1 for join in (first, stop) if 0 < join < len(take)]
    assert steps[crossings].max() <= 1.5 * np.delete(steps, crossings).max()


def test_a_bridge_takes_up_the_speed_of_both_clips():
    take = features_to_joints(editing.bridged(gliding(0.1, 4), gliding(0.0, 30), gliding(0.05, 4)))

    speeds = np.diff(take[:, 0, 2])
    assert_allclose(speeds[[3, 4, 18, 32, 33]], [0.1, 0.1, 0, 0.05, 0.05], atol=0.03)


def test_an_ending_in_the_air_is_dropped_but_a_steady_walk_is_kept_whole():
    taking_off = gliding(0, 60)
    taking_off[52:, [3, *range(5, 67, 3)]] += 0.3

    assert editing.settled_length(taking_off) == 52
    assert editing.settled_length(walk := clip_of("walk")[:36]) == len(walk)


def test_interpolation_is_a_straight_line_over_the_gap_alone():
    walk = clip_of("walk")

    before, after = map(features_to_joints, (walk, editing.interpolated(walk, slice(10, 30))))

    assert_allclose(after[9:31, 0], np.linspace(before[9, 0], before[30, 0], 22), atol=1e-5)
    assert_allclose(np.delete(after, slice(10, 30), axis=0), np.delete(before, slice(10, 30), axis=0), atol=1e-4)


def test_a_loop_is_cut_at_whole_periods_and_not_where_the_body_stands_still():
    swinging = gliding(0, 100)
    swinging[40:, 4:67] += 0.2 * np.sin(2 * np.pi * np.arange(60) / 12)[:, None]

    cut = editing.best_cut(swinging, 25)

    assert cut.first >= 40 and cut.last - cut.first == 24


@given(clips, st.integers(20, 70), st.floats(-0.02, 0.02))
def test_a_loop_of_any_clip_meets_itself_in_pose_velocity_and_heading(clip, frames, half_turn):
    turning = clip + half_turn * np.eye(clip.shape[1], dtype=np.float32)[0]

    twice = np.tile(loop := editing.looped(turning, frames), (2, 1))

    joints = features_to_joints(twice)
    velocities = np.diff(joints, axis=0)
    assert len(loop) == frames and np.cos(headings(twice)[frames]) == pytest.approx(1)
    steps = editing.largest_steps(joints)
    assert steps[frames - 1] <= 1.5 * steps[: frames - 1].max()
    changes = editing.largest_steps(velocities)
    assert changes[frames - 1] <= changes[: frames - 2].max()


@given(clips, clips, st.integers(15, 40))
def test_a_loop_of_two_unlike_actions_has_no_jump_at_its_seam_and_stays_above_the_floor(first, second, frames):
    take = editing.eased(np.concatenate([first[10:30], second[:frames]]), [20])

    joints = features_to_joints(np.tile(loop := editing.looped_whole(take), (2, 1)))

    steps = editing.largest_steps(joints)
    assert steps[len(loop) - 1] <= 1.5 * steps[: len(loop) - 1].max() and len(loop) == len(take)
    assert joints[..., 1].min() > min(0, features_to_joints(take)[..., 1].min()) - 0.01


@pytest.mark.parametrize("loops", [True, False])
def test_only_a_loop_turns_towards_its_first_frame_at_a_higher_rate(loops):
    turns = Rotation.from_euler("y", [[0], [30], [60], [30]], degrees=True)[[1, 0, 1, 2]]

    faster = Animation(np.zeros((4, 1, 3)), [turns], 20).resampled(60, loops)

    assert_allclose(faster.rotations[0].as_euler("yxz", degrees=True)[-3:, 0], [60, 50, 40] if loops else [60, 70, 80])


def test_in_place_keeps_the_poses_and_the_turn_and_drops_the_travel():
    walk = clip_of("walk") + 0.01 * np.eye(263, dtype=np.float32)[0]

    still = editing.without_travel(walk)

    assert not features_to_joints(still)[:, 0, [0, 2]].any() and features_to_joints(walk)[-1, 0, [0, 2]].any()
    assert_allclose(local_poses(still), local_poses(walk), atol=1e-5)
    assert_allclose(headings(still), headings(walk), atol=1e-6)


def test_foot_locking_stops_a_slide_with_the_legs_alone():
    crouched = local_poses(clip_of("squat"))[:, 0, 1].argmin()
    sliding = np.repeat(clip_of("squat")[crouched : crouched + 1], 30, axis=0)
    sliding[:, :3] = 0, 0, 0.005

    locked = with_locked_feet(sliding)

    before, after = features_to_joints(sliding), features_to_joints(locked)
    assert contact_speed(before) == pytest.approx(0.1, abs=1e-3) and contact_speed(after) < 1e-3
    assert set(np.nonzero(np.abs(after - before).max(axis=(0, 2)) > 1e-5)[0]) == {4, 5, 7, 8, 10, 11}
    assert_allclose(bone_lengths(locked), bone_lengths(sliding), atol=1e-5)


@given(clips, st.floats(0, 0.1))
def test_foot_locking_keeps_bones_and_given_frames_however_far_a_foot_slides(clip, drift):
    sliding = clip + np.float32(drift) * np.eye(263, dtype=np.float32)[1]

    locked = with_locked_feet(sliding, slice(8, 36))

    assert_array_equal(np.delete(locked, slice(8, 36), axis=0), np.delete(sliding, slice(8, 36), axis=0))
    assert_allclose(bone_lengths(locked), bone_lengths(sliding), atol=1e-4)
    assert_allclose(local_poses(locked[[8, 35]]), local_poses(sliding[[8, 35]]), atol=1e-3)
