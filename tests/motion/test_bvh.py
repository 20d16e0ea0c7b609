import random
import re
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hf_rlft.errors import InputError
from hf_rlft.motion.data import bvh
from hf_rlft.motion.data.clip_file import read_clip
from hf_rlft.motion.data.features import contact_share, features_of_every_frame, features_to_joints
from hf_rlft.motion.data.output import to_bvh
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, bones, skeleton_of, unit
from hf_rlft.motion.data.sources import MotionDataConfig
from tests.motion.rigs import TURN_LEFT, WALK, WAVE_LEFT, exported, motion, renamed

ARM = """HIERARCHY
ROOT base
{
  OFFSET 9 9 9
  CHANNELS 5 Xposition Yposition Zposition Zrotation Xrotation
  JOINT Bip01 L Hand {
    OFFSET 0 2 0
    CHANNELS 1 Xposition
    End Site { OFFSET 0 0 1 }
  }
}
MOTION
Frames: 2
Frame Time: .04
1 2 3 0 0 0
1 2 3 90 90 5
"""


@pytest.fixture
def read(tmp_path):
    """Return the joints that a BVH text is read as."""

    def read(text, num_features=263, **settings):
        (tmp_path / "clip.bvh").write_text(text)
        return features_to_joints(read_clip(tmp_path / "clip.bvh", num_features, MotionDataConfig(**settings)))

    return read


def degrees_apart(one, other, names=("Leg", "Foot", "ForeArm", "Hand")):
    """Return the mean angle between the bones that end at these joints, on both sides."""
    one, other = (
        unit(bones(joints)[:, [skeleton_of(joints).joint(side + name) for side in ("Left", "Right") for name in names]])
        for joints in (one, other)
    )
    return np.degrees(np.arccos((one * other).sum(axis=-1).clip(-1, 1))).mean()


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: text.replace("\n", "\r\n\r\n").replace(".", ",").encode("utf-16")]
)
def test_channels_apply_in_their_order_and_positions_replace_offsets(tmp_path, save):
    (tmp_path / "arm.bvh").write_bytes(save(ARM))

    capture = bvh.read_bvh(tmp_path / "arm.bvh")

    assert (capture.names[1], capture.fps) == ("Bip01 L Hand", 25)
    # Rz(90) Rx(90) takes (5, 2, 0) to (0, 5, 2), and (0, 0, 1) to (1, 0, 0).
    assert_allclose(capture.positions[:, 1:], [[[1, 4, 3], [1, 4, 4]], [[1, 7, 5], [2, 7, 5]]], atol=1e-9)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MOTION", "", "not a whole BVH file"),
        ("0 2 0", "0 x 0", "line 7: OFFSET needs three numbers"),
        ("1 Xposition", "1 Wposition", "line 8: CHANNELS"),
        ("  }\n}", "  }", "`}` is missing"),
        ("Frames: 2", "Frames: 3", "`Frames: 3`, but holds 2"),
        ("Frames: 2", "Frames: 99999999", "frames × joints"),
        ("Frames: 2", "Frames: 1", "`Frames: 1`, but holds 2"),
        ("Frames: 2", "Frames: 3000000", "more than 2,000,000 frames"),
        pytest.param("OFFSET 9 9 9", "OFFSET 9 9 9 " * 400_000, "line 4: no MOTION in the first", id="long"),
        (".04", "0", "line 12: MOTION needs"),
        ("90 90 5", "90 90", "line 16: has 5 values for 6 channels"),
        ("90 90 5", "90 nan 5", "line 16: 'nan'"),
        pytest.param("End Site {", "JOINT a { OFFSET 0 0 0\n" * 5000, "nested 100 deep", id="deep"),
        pytest.param("End Site {", "JOINT a { OFFSET 0 0 0 }\n" * 5000, "1000 joints", id="wide"),
    ],
)
def test_a_broken_file_is_refused_by_its_line(read, old, new, message):
    with pytest.raises(InputError, match=rf"clip\.bvh.*{message}"):
        read(ARM.replace(old, new))


def test_a_file_over_the_size_limit_is_not_read(read, monkeypatch):
    monkeypatch.setattr(bvh, "MAX_BYTES", 100)

    with pytest.raises(InputError, match="is larger than"):
        read(ARM)


@pytest.mark.filterwarnings("error")
def test_a_damaged_file_gives_finite_features_or_an_input_error(read):
    generator, pieces = random.Random(0), re.split(r"(\s+)", to_bvh(motion(WALK)[:5]))
    junk = [
        "",
        "{",
        "}",
        "0",
        "-1",
        "1e9",
        "1e999",
        "JOINT",
        "ROOT",
        "End Site",
        "OFFSET",
        "CHANNELS",
        "Head",
        "\n",
        "²",
    ]
    usable = 0
    for _ in range(200):
        damaged = list(pieces)
        for _ in range(generator.randint(1, 2)):
            damaged[generator.randrange(len(damaged))] = generator.choice(junk)
        with suppress(InputError):
            assert np.isfinite(read("".join(damaged))).all()
            usable += 1

    assert 10 < usable < 190


@pytest.mark.filterwarnings("error")
def test_damaged_bytes_give_finite_positions_or_an_error_that_names_the_file(tmp_path):
    generator, path, usable = random.Random(0), tmp_path / "arm.bvh", 0
    for _ in range(500):
        content = ARM.encode(generator.choice(["utf-8", "utf-8", "utf-16"]))
        start, end = sorted(generator.sample(range(len(content)), 2))
        before, part, after = content[:start], content[start:end], content[end:]
        overwritten = before + generator.randbytes(1) + content[start + 1 :]
        digit = before + generator.choice([b"0", b"9" * 12, b"-", b"e9", b".", b"\n"]) + part + after
        path.write_bytes(generator.choice([before, before + after, before + part * 2 + after, overwritten, digit]))
        try:
            capture = bvh.read_bvh(path)
        except InputError as error:
            assert str(error).startswith(str(path))
        else:
            assert np.isfinite(capture.positions).all() and capture.positions.shape == (2, len(capture.names), 3)
            usable += 1

    assert 10 < usable < 250


@pytest.mark.parametrize("skeleton", [HUMANML3D, KIT], ids=["humanml3d", "kit"])
@pytest.mark.parametrize("frames", [16, 44])
def test_what_we_write_reads_back(tmp_path, skeleton, frames):
    features = features_of_every_frame(motion(TURN_LEFT, skeleton)[:frames])
    joints = features_to_joints(features)
    (tmp_path / "a.BVH").write_text(to_bvh(joints))
    np.save(tmp_path / "joints.npy", joints)
    np.save(tmp_path / "features.npy", features[None])

    for name in ("a.BVH", "joints.npy", "features.npy"):
        again = read_clip(tmp_path / name, skeleton.num_features, MotionDataConfig())

        assert again.shape == (frames, skeleton.num_features)
        assert_allclose(again, features, atol=2e-3 * skeleton.units_per_metre)
        assert_allclose(again[:, skeleton.rotations], features[:, skeleton.rotations], atol=2e-3)


def test_a_clip_on_the_other_skeleton_is_retargeted_and_resampled(read):
    joints = motion(WAVE_LEFT)[:41]

    on_kit = read(to_bvh(joints), num_features=251)
    back = read(to_bvh(on_kit))

    assert (on_kit.shape, back.shape) == ((26, 21, 3), (41, 22, 3))
    assert degrees_apart(on_kit[::5], joints[::8]) < 1 and degrees_apart(back[::8], joints[::8]) < 1


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((9, 24, 3)), r"shape \(9, 24, 3\)"),
        (np.zeros((2, 9, 263)), "one motion"),
        (np.zeros((3, 263)), "shorter than the 0.2 seconds"),
        (np.full((9, 22, 3), np.nan), "NaN at frame 0, joint 0"),
        (np.zeros((9, 22, 3)), "lie at one point"),
        (np.array({"motion": 1}), "not a NumPy array of numbers"),
    ],
)
def test_an_array_that_is_no_motion_is_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)

    with pytest.raises(InputError, match=rf"a\.npy.*{message}"):
        read_clip(tmp_path / "a.npy", 263, MotionDataConfig())


@pytest.mark.parametrize(
    ("pattern", "parts"),
    [
        ("mixamorig:{side}{part}", "UpLeg Leg Foot ToeBase Shoulder Arm ForeArm Hand"),
        ("{side}{part}", "Hip Knee Ankle Toe Collar Shoulder Elbow Wrist"),
        ("{S}_{part}", "Hip Knee Ankle Foot Collar Shoulder Elbow Wrist"),
        ("{part}_{s}", "thigh calf foot ball clavicle upperarm lowerarm hand"),
        ("DEF-{part}.{S}", "thigh shin foot toe shoulder upper_arm forearm hand"),
        ("Bip01 {S} {part}", "Thigh Calf Foot Toe0 Clavicle UpperArm Forearm Hand"),
        ("{s}{part}", "femur tibia foot toes clavicle humerus radius wrist"),
        ("{s}_{part}", "up_leg low_leg foot toes shoulder up_arm low_arm hand"),
    ],
)
def test_common_naming_schemes_are_guessed(read, pattern, parts):
    joints = read(renamed(to_bvh(motion(WAVE_LEFT)), pattern, parts))

    assert degrees_apart(joints, motion(WAVE_LEFT), ("Leg", "Foot", "Toe", "Arm", "ForeArm", "Hand")) < 0.5
    assert np.linalg.norm(joints - motion(WAVE_LEFT), axis=-1).mean() < 0.02


def test_unknown_names_ask_for_a_map_which_then_works(read, tmp_path):
    text = to_bvh(motion(WALK)).replace("LeftForeArm", "codo").replace("Head", "cabeza")

    with pytest.raises(InputError, match=r"(?s)are LeftForeArm, Head\..*LeftForeArm: NAME  # the elbow.*codo") as error:
        read(text)
    shown = "\n".join(str(error.value).splitlines()[1:3])
    (tmp_path / "map.yaml").write_text(shown.replace("NAME", "codo", 1).replace("NAME", "cabeza"))

    assert degrees_apart(read(text, joint_map=str(tmp_path / "map.yaml")), motion(WALK)) < 0.5
    with pytest.raises(InputError, match="Did you mean 'cabeza'"):
        read(text, joint_map={"left_fore_arm": "codo", "head": "cabesa"})
    with pytest.raises(InputError, match="'codo' is not one of our joints"):
        read(text, joint_map={"codo": "LeftForeArm"})


@pytest.mark.parametrize(
    "how",
    [
        {"scale": 100, "repeat": 6},
        {"scale": 17.7, "tilt": (90, 0, 0)},
        {"tilt": (0, 0, -90)},
        {"tilt": (-90, 0, 0)},
        {"repeat": 3, "t_pose": True},
    ],
    ids=str,
)
def test_unit_rate_up_axis_and_an_added_t_pose_make_no_difference(read, caplog, how):
    assert_allclose(read(exported(motion(TURN_LEFT), **how)), motion(TURN_LEFT), atol=5e-3)
    assert ("added rest pose" in caplog.text) == ("t_pose" in how)


def test_a_body_that_lies_down_is_not_stood_up(read):
    lying = motion(WAVE_LEFT)[..., [0, 2, 1]] * [1, 1, -1] + [0, 0.1, 0.9]

    assert read(to_bvh(lying))[:, HUMANML3D.joint("Head"), 1].max() < 0.3


def test_settings_override_the_guesses(read):
    text, frames = exported(motion(WALK), t_pose=True), len(motion(WALK))

    assert len(read(text, first_frame="keep")) == frames + 1
    assert len(read(text, fps=10)) == 2 * frames - 1
    assert_allclose(read(text, up_axis="-Y")[:, HUMANML3D.joint("Head"), 1], 0, atol=0.1)


@pytest.mark.parametrize(
    ("name", "joints", "frames", "fps", "hand", "position"),
    [
        ("cmu_05_20_motionbuilder", 31, 1096, 120, "LeftHand", (6.034, 14.206, 14.478)),
        ("cmu_05_20_daz", 43, 1096, 120, "lHand", (28.258, 84.713, 96.722)),
        ("cmu_07_01_character_creator", 101, 157, 60, "CC_Base_L_Hand", (23.920, 106.349, 143.233)),
        ("bandai_walk-turn-left_normal_020", 22, 145, 30, "Hand_L", (-5.087, 85.224, 178.548)),
        ("momask_template", 22, 720, 60, "LeftHand", (-0.292, 1.851, -0.012)),
    ],
)
def test_real_files_read_to_their_known_answers(real_data, read, caplog, name, joints, frames, fps, hand, position):
    path = real_data("motion_files/bvh") / f"{name}.bvh"

    capture, ours = bvh.read_bvh(path), read(path.read_text())

    assert sum("End Site" not in name for name in capture.names) == joints
    assert (len(capture.positions), round(capture.fps)) == (frames, fps)
    assert_allclose(capture.positions[50, capture.names.index(hand)], position, atol=1e-3)
    assert len(ours) == pytest.approx(frames / fps * 20, abs=1)
    assert np.median(ours[:, 15, 1]) > 1.3 and contact_share(ours) > 0.5
    assert ("added rest pose" in caplog.text) == ("05_20" in name)


def test_one_dance_on_two_rigs_becomes_one_motion(real_data, read):
    one, other = (read(path.read_text())[:182] for path in sorted(real_data("motion_files/bvh").glob("cmu_05_20*")))

    assert degrees_apart(one, other, ("Leg", "Foot", "ForeArm")) < 8
    assert np.linalg.norm((one - one[:, :1]) - (other - other[:, :1]), axis=-1).mean() < 0.07


def test_the_bandai_file_matches_the_clip_that_was_made_from_it(real_data, read):
    clip = features_to_joints(np.load(real_data("motion") / "new_joint_vecs/000082.npy"))
    take = read(next(real_data("motion_files/bvh").glob("bandai*")).read_text())

    ours = features_to_joints(features_of_every_frame(take[17 : 17 + len(clip)]))

    assert degrees_apart(ours, clip) < 1 and np.linalg.norm(ours - clip, axis=-1).mean() < 0.03
