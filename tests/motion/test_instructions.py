import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.motion.data.clips import mirror_joints, mirror_words
from hf_rlft.motion.data.skeleton import KIT, turn
from hf_rlft.motion.evaluation.instructions import check_instructions
from tests.motion.rigs import motion

WALK, BACK, LEFT, RIGHT, RUN, JUMP, SQUAT, WAVE_LEFT, WAVE_RIGHT, _, KICK_LEFT, KICK_RIGHT, BOW = range(13)
# A caption, the instruction in it, a motion that follows it, and one that does not.
CASES = [
    ("a man walks slowly forward", "goes forward", WALK, BACK),
    ("she steps backwards", "goes backward", BACK, WALK),
    ("he walks to his left", "goes left", LEFT, RIGHT),
    ("a person turns to the Right", "turns right", RIGHT, LEFT),
    ("a counter-clockwise circle", "turns left", LEFT, RIGHT),
    ("a clockwise circle", "turns right", RIGHT, WALK),
    ("waves the left hand", "left hand", WAVE_LEFT, WAVE_RIGHT),
    ("kicks a ball with the right foot", "right foot", KICK_RIGHT, KICK_LEFT),
    ("someone hops", "jumps", JUMP, WALK),
    ("someone crouches", "crouches", SQUAT, BOW),
    ("someone is jogging", "runs", RUN, WALK),
    ("someone strolls", "walks", WALK, RUN),
]


@pytest.mark.parametrize(("caption", "name", "follows", "breaks"), CASES)
def test_an_instruction_tells_a_motion_that_follows_it_from_one_that_does_not(caption, name, follows, breaks):
    assert check_instructions(caption, motion(follows))[name]
    assert not check_instructions(caption, motion(breaks))[name]


@pytest.mark.parametrize(
    "caption",
    [
        "a hip hop dance",
        "runs a hand through her hair",
        "turns left, then turns right",
        "left hand and right hand",
        "does not jump",
        "runs in place",
    ],
)
def test_a_caption_with_nothing_clear_to_measure_is_not_judged(caption):
    assert check_instructions(caption, motion(WALK)) == {}


def test_a_body_that_floats_or_climbs_does_not_jump():
    climbing = motion(WALK) + np.linspace(0.3, 1.5, len(motion(WALK)))[:, None, None] * [0, 1, 0]

    assert check_instructions("jumps", climbing) == {"jumps": False}


def test_sides_are_the_same_on_kits_skeleton():
    assert check_instructions("turns left", motion(LEFT, KIT)) == {"turns left": True}
    assert check_instructions("the right hand", motion(WAVE_LEFT, KIT)) == {"right hand": False}


@given(st.sampled_from(CASES), st.floats(-4, 4), st.floats(-9, 9))
def test_a_verdict_holds_in_a_mirror_and_wherever_the_body_starts(case, angle, offset):
    caption, name, follows, breaks = case
    for joints, verdict in ((motion(follows), True), (motion(breaks), False)):
        moved = turn(mirror_joints(joints), np.full((1, 1), angle)) + np.array([offset, 0, offset])

        assert check_instructions(mirror_words(caption), moved)[mirror_words(name)] == verdict


def test_spaces_around_a_hyphen_do_not_reverse_a_turn():
    assert check_instructions("a counter - clockwise circle", motion(LEFT)) == {"turns left": True}
