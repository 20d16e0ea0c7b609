"""The files that `Motion.save` writes for other programs, on our skeleton and on a user's."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import hf_rlft
from hf_rlft import InputError
from hf_rlft.cli import main
from hf_rlft.motion import Motion, MotionLM, MotionVQVAE, joints_to_features
from hf_rlft.motion.data import output
from hf_rlft.motion.data.bvh import read_bvh
from hf_rlft.motion.data.joint_names import find_joints
from hf_rlft.motion.data.posing import limb_turns
from hf_rlft.motion.data.rig import Animation
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, unit
from hf_rlft.motion.data.smpl import REST_OFFSETS, REST_PELVIS
from tests.motion import rigs
from tests.motion.clips import splits
from tests.motion.glb import MESH, Player, character, pack

LIMBS = [
    side + part
    for parts in ("UpLeg Leg Foot", "Arm ForeArm Hand")
    for side in ("Left", "Right")
    for part in parts.split()
]
LEG = HUMANML3D.bone_lengths[HUMANML3D.leg].sum()


def clip(action=rigs.TURN_LEFT, skeleton=HUMANML3D, frames=20):
    return Motion("a turn", [], joints_to_features(rigs.motion(action, skeleton))[:frames])


def limbs_of(motion, skeleton=HUMANML3D):
    return motion.joints[:, [skeleton.joint(name) for name in LIMBS]]


def limb_bones(limbs):
    return np.diff(limbs.reshape(len(limbs), 4, 3, 3), axis=2)


def limbs_in(path, joint_map=None):
    capture = read_bvh(path)
    found = find_joints(capture, joint_map or {})
    return capture.positions[:, [found[name] for name in LIMBS]]


def assert_follows(limbs, motion, leg, skeleton=HUMANML3D):
    """The limbs point as the motion's do, and the hips travel as far for the length of the leg."""
    expected = limbs_of(motion, skeleton)
    np.testing.assert_allclose(unit(limb_bones(limbs)), unit(limb_bones(expected)), atol=1e-4)
    path, expected_path = (points[:, [0, 3]].mean(axis=1) for points in (limbs, expected))
    our_leg = skeleton.bone_lengths[skeleton.leg].sum()
    np.testing.assert_allclose((path - path[0]) / leg, (expected_path - expected_path[0]) / our_leg, atol=1e-3)
    assert np.abs(path[:, 1] / leg - expected_path[:, 1] / our_leg).max() < 0.06


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("skeleton", [HUMANML3D, KIT], ids=["humanml3d", "kit"])
def test_a_glb_plays_the_joints_even_where_a_generated_bone_stretches(skeleton, tmp_path):
    features = clip(skeleton=skeleton).features
    noise = np.random.default_rng(0).normal(size=features.shape) * 0.01 * skeleton.units_per_metre
    features[:, skeleton.positions] += noise[:, skeleton.positions]
    (motion := Motion("", [], features)).save(tmp_path / "a.glb")

    player = Player(tmp_path / "a.glb")
    np.testing.assert_allclose(player.joints(skeleton.joint_names), motion.joints, atol=1e-5)
    np.testing.assert_allclose(player.times, np.arange(20) / skeleton.fps, atol=1e-6)


def test_the_figures_skin_is_bound_at_rest_faces_outwards_and_follows_its_bones(tmp_path):
    (motion := clip(rigs.WAVE_LEFT)).save(tmp_path / "a.glb")
    player = Player(tmp_path / "a.glb")
    [skin], rest = player.document["skins"], player.play({})
    binds = player.read(skin["inverseBindMatrices"]).reshape(-1, 4, 4).swapaxes(1, 2)

    assert np.abs(np.stack([rest[node][0] for node in skin["joints"]]) @ binds - np.eye(4)).max() < 1e-6
    moves = np.stack([player.world[node][-1] for node in skin["joints"]]) @ binds
    posed = []
    for primitive in player.document["meshes"][0]["primitives"]:
        points, normals, joints, weights = map(player.read, primitive["attributes"].values())
        a, b, c = player.read(primitive["indices"]).reshape(-1, 3).T
        assert (np.cross(points[b] - points[a], points[c] - points[a]) * normals[a]).sum() > 0
        posed.append(np.einsum("vk,vkij,vj->vi", weights, moves[joints], np.c_[points, np.ones(len(points))])[:, :3])
    distances = np.linalg.norm(np.concatenate(posed)[:, None] - motion.joints[-1], axis=-1)
    assert distances.min(axis=0).max() < 0.13, "every joint is inside the skin"
    assert distances.min(axis=1).max() < 0.2, "no skin is left behind"


def test_an_elbow_turns_its_upper_arm_so_that_it_bends_on_its_hinge():
    # The left arm is held out with the forearm up. The other limbs are straight.
    points = {name: np.array([[0.0, -(place % 3), 0.0]]) for place, name in enumerate(LIMBS)}
    points |= {"LeftForeArm": np.array([[1.0, 0, 0]]), "LeftHand": np.array([[1.0, 1, 0]])}

    turns = limb_turns(points, Rotation.identity(1), Rotation.identity(1))

    np.testing.assert_allclose(turns["LeftArm"].as_rotvec(degrees=True), [[-90, 0, 0]], atol=1e-6)
    elbow = turns["LeftArm"].inv() * turns["LeftForeArm"]
    np.testing.assert_allclose(elbow.as_rotvec(degrees=True), [[0, -90, 0]], atol=1e-6)
    assert turns["LeftUpLeg"].magnitude() == pytest.approx(0)


def test_resampling_keeps_a_turns_speed_through_a_half_turn_and_keeps_the_duration():
    def spin(angles):
        return Rotation.from_rotvec(angles[:, None] * unit(np.array([1.0, 2, 3])), degrees=True)

    animation = Animation(np.arange(4.0)[:, None, None] * np.ones(3), [spin(np.arange(4) * 100.0)], fps=20)

    resampled = animation.resampled(30)

    assert (resampled.rotations[0] * spin(np.arange(6) * 200 / 3).inv()).magnitude().max() < 1e-9
    np.testing.assert_allclose(resampled.translations[:, 0, 0], np.arange(6) * 2 / 3)


def test_each_format_takes_a_frame_rate(tmp_path):
    motion = clip(frames=4)
    for suffix in (".npy", ".glb", ".bvh", ".npz", ".gif"):
        motion.save(tmp_path / f"a{suffix}", fps=30)

    joints, capture, player = np.load(tmp_path / "a.npy"), read_bvh(tmp_path / "a.bvh"), Player(tmp_path / "a.glb")
    np.testing.assert_allclose(joints[::3], motion.joints[::2], atol=1e-5)
    np.testing.assert_allclose(player.joints(HUMANML3D.joint_names), joints, atol=1e-5)
    order = [capture.names.index(name) for name in HUMANML3D.joint_names]
    np.testing.assert_allclose(capture.positions[:, order], joints, atol=2e-3)
    assert (capture.fps, player.times[3]) == pytest.approx((30, 0.1))
    with np.load(tmp_path / "a.npz") as amass:
        assert (amass["mocap_framerate"], len(amass["poses"])) == (30, 6)
    with Image.open(tmp_path / "a.gif") as gif:
        assert [gif.seek(frame) or gif.info["duration"] for frame in range(gif.n_frames)] == [30, 40, 30, 30, 40, 30]


def test_an_npz_has_amass_layout_and_its_poses_give_the_joints_with_z_up(tmp_path):
    # A body of SMPL's build in a random pose, so that a perfect fit exists.
    def play(poses, root):
        turns, joints = [], []
        for joint, parent in enumerate(HUMANML3D.parents):
            turn = Rotation.from_rotvec(poses[:, 3 * joint : 3 * joint + 3])
            joints.append(root if parent < 0 else joints[parent] + turns[parent].apply(REST_OFFSETS[joint]))
            turns.append(turn if parent < 0 else turns[parent] * turn)
        return np.stack(joints, axis=1)

    random = np.random.default_rng(0)
    joints = play(random.normal(size=(5, 66)) * 0.3, random.normal(size=(5, 3)))
    (tmp_path / "a.npz").write_bytes(output.to_amass(joints))

    amass = dict(np.load(tmp_path / "a.npz", allow_pickle=False))
    shapes = {"poses": (5, 156), "trans": (5, 3), "betas": (16,), "dmpls": (5, 8), "gender": (), "mocap_framerate": ()}
    assert {name: array.shape for name, array in amass.items()} == shapes
    played = play(amass["poses"], amass["trans"] + REST_PELVIS)
    np.testing.assert_allclose(played, joints[..., [0, 2, 1]] * [1, -1, 1], atol=1e-6)
    with pytest.raises(InputError, match="KIT-ML"):
        clip(skeleton=KIT).save(tmp_path / "kit.npz")


def test_an_mp4_has_the_frames_and_their_rate(tmp_path):
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    clip(frames=2).save(tmp_path / "a.mp4", fps=30)

    about, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "a.mp4"))
    assert (about["codec"], about["fps"], len(set(frames))) == ("h264", 30, 3)


@pytest.mark.parametrize("skeleton", [HUMANML3D, KIT], ids=["humanml3d", "kit"])
def test_a_glb_rig_keeps_all_that_it_held_and_follows_the_motion(skeleton, write, tmp_path):
    original, motion = character(), clip(skeleton=skeleton)
    rig = write("rig.glb", pack(original, MESH))
    motion.save(tmp_path / "a.glb", rig=rig)
    motion.save(tmp_path / "a.bvh", rig=rig)

    player = Player(tmp_path / "a.glb")
    assert_follows(limbs := player.joints(LIMBS), motion, 1.0, skeleton)
    assert np.abs(np.linalg.norm(limb_bones(limbs), axis=-1) - ([[0.5, 0.5]] * 2 + [[0.3, 0.25]] * 2)).max() < 1e-5
    np.testing.assert_allclose(limbs_in(tmp_path / "a.bvh"), limbs, atol=1e-4)
    assert read_bvh(tmp_path / "a.bvh").names[:2] == ["mixamorig:Hips", "mixamorig:Spine"]
    assert all(player.document[kind] == original[kind] for kind in ("meshes", "materials", "skins", "scenes"))
    assert player.read(0).tobytes() == MESH
    assert [animation["name"] for animation in player.document["animations"]] == ["a turn 2", "a turn"]
    assert [node for node, path in player.tracks if path == "translation"] == [1]


def test_an_a_pose_moves_as_a_t_pose_does_and_a_character_sets_off_the_way_it_faces(write, tmp_path):
    def played(**pose):
        clip(rigs.WAVE_LEFT).save(tmp_path / "a.glb", rig=write("rig.glb", pack(character(**pose), MESH)))
        return Player(tmp_path / "a.glb").transforms([*LIMBS, "Spine", "Head", "LeftToeBase"])

    t_pose = played()

    np.testing.assert_allclose(played(arms_down=45), t_pose, atol=1e-5)
    np.testing.assert_allclose(played(heading=180), np.diag([-1, 1, -1, 1]) @ t_pose, atol=1e-5)


def test_a_motion_that_stands_in_a_t_pose_leaves_a_character_at_rest_on_the_floor(write, tmp_path):
    rig = output.standard_rig(HUMANML3D)
    target = output.read_target(write("rig.glb", pack(character(), MESH)), {}, "auto")
    player = Player(write("a.glb", target.to_glb(rig.play(rig.rest)[0], None, "still")))

    # Our hips are not quite level.
    for node, at_rest in player.play({}).items():
        np.testing.assert_allclose(player.world[node][:, :3, 3], at_rest[:, :3, 3], atol=0.03)


def test_a_glb_rig_whose_data_is_a_data_uri_gets_a_buffer_of_its_own(write, tmp_path):
    embedded = {"byteLength": 36, "uri": "data:application/octet-stream;base64," + "A" * 48}
    clip().save(tmp_path / "a.glb", rig=write("rig.glb", pack(character() | {"buffers": [embedded]})))

    document = json.loads((tmp_path / "a.glb").read_bytes()[20:])
    assert document["buffers"][0] == embedded
    assert [view["buffer"] for view in document["bufferViews"]] == list(range(len(document["buffers"])))


def bones_along_y(text):
    """Write the same first frame with every bone along +Y in the zero pose, as Character Creator does."""
    joints = rigs.motion(rigs.WALK)[0]
    names = re.findall(r"(?:ROOT|JOINT) (\w+)", text)
    lengths = iter(HUMANML3D.bone_lengths[HUMANML3D.joint(name)] for name in names)
    hierarchy = re.sub(
        r"(\w+)\n\s*{\n\s*OFFSET.*",
        lambda match: match[0] if match[1] == "Site" else f"{match[1]}\n{{\nOFFSET 0 {next(lengths)} 0",
        text.split("MOTION")[0],
    )
    hierarchy = re.sub("CHANNELS 3", "CHANNELS 6 Xposition Yposition Zposition", hierarchy)
    offsets = joints - joints[HUMANML3D.parents] * (np.arange(22) > 0)[:, None]
    frame = " ".join(f"{x} {y} {z} 0 0 0" for x, y, z in offsets[[HUMANML3D.joint(name) for name in names]])
    return f"{hierarchy}MOTION\nFrames: 1\nFrame Time: 0.05\n{frame}\n"


BVH_RIGS = {
    "other names": lambda text: rigs.renamed(text, "{part}.{S}", "thigh shin foot toe shoulder upper_arm forearm hand"),
    "other orders": lambda text: text.replace("Zrotation Xrotation Yrotation", "Yrotation Zrotation Xrotation"),
    "no frames": lambda text: text.split("Frames:")[0] + "Frames: 0\nFrame Time: 0.05\n",
    "no channels or motion": lambda text: re.sub("CHANNELS.*", "", text.split("MOTION")[0]),
    "no body in the zero pose": bones_along_y,
}


@pytest.mark.parametrize("kind", BVH_RIGS)
def test_a_bvh_rig_keeps_its_names_offsets_and_unit(kind, write, tmp_path):
    text, motion = BVH_RIGS[kind](rigs.exported(rigs.motion(rigs.WALK)[:3], scale=100)), clip()
    motion.save(tmp_path / "a.bvh", rig=write("rig.bvh", text))

    def hierarchy(text, pattern):
        return re.findall(pattern, text.split("MOTION")[0])

    written = (tmp_path / "a.bvh").read_text()
    assert_follows(limbs_in(tmp_path / "a.bvh"), motion, LEG if kind == "no body in the zero pose" else 100 * LEG)
    assert hierarchy(written, "(?:ROOT|JOINT) .*") == hierarchy(text, "(?:ROOT|JOINT) .*")
    assert hierarchy(text, "CHANNELS.*") in ([], hierarchy(written, "CHANNELS.*"))
    offsets = (np.loadtxt(hierarchy(content, "OFFSET(.*)")) for content in (written, text))
    np.testing.assert_allclose(*offsets, atol=1e-6)


def test_a_z_up_rig_stays_z_up_in_a_bvh_with_its_reference_still_and_stands_up_in_a_glb(write, tmp_path):
    rig, motion = write("rig.bvh", rigs.exported(rigs.motion(rigs.WALK)[:3], tilt=(90, 0, 0))), clip()
    motion.save(tmp_path / "a.bvh", rig=rig)
    motion.save(tmp_path / "a.glb", rig=rig)

    assert_follows(limbs := limbs_in(tmp_path / "a.bvh")[..., [0, 2, 1]] * [1, 1, -1], motion, LEG)
    np.testing.assert_allclose(Player(tmp_path / "a.glb").joints(LIMBS), limbs, atol=1e-4)
    assert not read_bvh(tmp_path / "a.bvh").positions[:, 0].any()


def test_real_rigs_are_targets(real_data, tmp_path):
    motion = Motion("", [], np.load(real_data("motion_files/humanml3d") / "new_joint_vecs/012314.npy")[30:50])
    for rig in sorted(real_data("motion_files/bvh").glob("*.bvh")):
        motion.save(tmp_path / "a.bvh", rig=rig)

        limbs = limbs_in(tmp_path / "a.bvh")
        assert_follows(limbs, motion, np.linalg.norm(limb_bones(limbs)[0, 1], axis=-1).sum())
        torsos = (unit(at[:, [6, 9]].sum(axis=1) - at[:, [0, 3]].sum(axis=1)) for at in (limbs, limbs_of(motion)))
        assert np.multiply(*torsos).sum(axis=1).min() > np.cos(np.radians(15)), rig.name


def changed(node, **entries):
    document = character()
    next(entry for entry in document["nodes"] if entry["name"].endswith(node)).update(entries)
    return pack(document, MESH)


def with_entries(**entries):
    return pack(character() | entries, MESH)


def foot_on_the_hips():
    document = character()
    document["nodes"][1]["children"] += document["nodes"][7].pop("children")
    return pack(document, MESH)


BAD_RIGS = {
    "cannot tell which joints are LeftForeArm": lambda: changed("LeftForeArm", name="codo"),
    "does not begin as a .glb": lambda: json.dumps(character()),
    "glTF version 1": lambda: with_entries().replace(b"glTF\2", b"glTF\1"),
    "cut short": lambda: with_entries()[:-10],
    "holds 0 of its 36 bytes": lambda: pack(character()),
    "not valid glTF": lambda: with_entries(skins=[{}]),
    "`nodes` is not a list": lambda: with_entries(nodes={}),
    "'skin.png', which is outside": lambda: with_entries(images=[{"uri": "skin.png"}]),
    "'rig.bin', which is outside": lambda: with_entries(buffers=[{"uri": "rig.bin"}]),
    "has no skeleton": lambda: with_entries(nodes=[], skins=[]),
    "node 99 is missing": lambda: changed(":Head", children=[99]),
    "not in a circle": lambda: changed(":Head", children=[0]),
    "translation of 'mixamorig:Neck' needs 3 numbers": lambda: changed("Neck", translation=[0, float("nan"), 0]),
    "scale of 'mixamorig:Spine'": lambda: changed("Spine", scale=[1, 2, 1]),
    "scale of 'mixamorig:Neck'": lambda: changed("Neck", scale=[-1, -1, -1]),
    "lie at one point": lambda: changed("LeftHand", translation=[0, 0, 0]),
    "cannot tell which joints are LeftUpLeg, LeftLeg": foot_on_the_hips,
}


@pytest.mark.parametrize("cause", BAD_RIGS)
def test_a_bad_rig_is_refused_with_its_name_and_the_cause(cause, write, tmp_path):
    with pytest.raises(InputError, match=rf"rig\.glb: .*{re.escape(cause)}"):
        clip().save(tmp_path / "a.glb", rig=write("rig.glb", BAD_RIGS[cause]()))
    assert not (tmp_path / "a.glb").exists()


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.glb", {"fps": 0}, "from 1 to 2000"),
        ("a.glb", {"fps": float("nan")}, "from 1 to 2000"),
        ("a.glb", {"fps": "30"}, "must be a number"),
        ("a.gif", {"fps": 60}, "at most 50"),
        ("a.npz", {"rig": "rig.glb"}, "is for a .bvh or a .glb"),
        ("a.glb", {"rig": "rig.fbx"}, "Export it as .glb or .bvh"),
        ("a.glb", {"rig": "absent.glb"}, "absent.glb"),
        ("a.glb", {"rig": "absent.bvh"}, "absent.bvh"),
        ("a.glb", {"rig": "rig.glb", "up_axis": "z"}, "Y is up"),
        ("a.glb", {"rig": "rig.glb", "joint_map": {"Head": "skull"}}, "no such joint"),
        ("a.glb", {"rig": "rig.glb", "joint_map": {"LeftArm": "mixamorig:RightShoulder"}}, "does not hang from"),
        ("rig.glb", {"rig": "rig.glb"}, "would be replaced"),
        ("a.mp4", {}, "hf-rlft[video]"),
    ],
)
def test_options_that_cannot_work_are_refused(name, options, cause, write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(output, "find_spec", lambda name: None)
    write("rig.glb", with_entries())
    with pytest.raises(InputError, match=re.escape(cause)):
        clip().save(name, **options)


def test_the_command_writes_what_save_writes_and_reads_the_rig_first(write, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train = splits()["train"].take(3)
    vqvae = MotionVQVAE.from_clips(train, hidden_size=8, codebook_size=8, codebook_dim=4)
    MotionLM.from_clips(train, vqvae).save_pretrained("model")
    write("rig.glb", changed("LeftForeArm", name="codo"))
    write("names.yaml", "LeftForeArm: codo")
    command = ["generate", "model", "a person jumps", "--seed", "0", "--rig", "rig.glb", "--fps", "24"]

    main([*command, "--joint_map", "names.yaml"])

    animate = hf_rlft.load("model")
    animate("a person jumps", seed=0).save("a.glb", fps=24, rig="rig.glb", joint_map={"LeftForeArm": "codo"})
    assert (tmp_path / "motion-1.glb").read_bytes() == (tmp_path / "a.glb").read_bytes()
    assert Player(tmp_path / "a.glb").times[1] == pytest.approx(1 / 24)
    with pytest.raises(InputError, match=r"motion\.save"):
        animate("a person jumps", rig="rig.glb")
    monkeypatch.setattr(MotionLM, "from_pretrained", None)
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "LeftForeArm: NAME" in capsys.readouterr().err
