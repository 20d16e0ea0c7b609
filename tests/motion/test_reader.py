import numpy as np
import pytest

from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import mirror_words
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.humanml3d import read_humanml3d
from hf_rlft.runs.data import fingerprint
from tests.motion.clips import splits, write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "my données")


def test_clips_come_back_as_they_were_written(folder):
    data = read_humanml3d(folder)

    assert data.left_out == []
    for name, clips in splits().items():
        assert data.splits[name].remove_columns("tagged_captions")[:] == clips.remove_columns("tagged_captions")[:]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
        lambda text: text.replace("\n", "\r").rstrip().encode(),
        lambda text: text.replace("#0.0#0.0", "#nan#nan").encode(),
        lambda text: text.replace("#0.0#0.0", "#0,0#0,0").encode(),
        lambda text: text.replace(" ", "\xa0").encode(),
    ],
)
def test_text_files_read_alike_however_they_were_saved(folder, save):
    clean = fingerprint(read_humanml3d(folder).splits)
    for path in list(folder.rglob("*.txt")):
        path.write_bytes(save(path.read_text()))
        path.rename(path.with_name(path.name.upper()))

    assert fingerprint(read_humanml3d(folder).splits) == clean


def test_a_time_range_is_a_clip_of_its_own_and_short_ones_are_listed(folder):
    np.save(folder / "new_joint_vecs/test-0.npy", np.arange(100.0)[:, None].repeat(263, axis=1))
    (folder / "texts/test-0.txt").write_text("all of #1#t#0.0#0.0\npart#t#1.0#3.5\nblink#t#0.0#0.5\nplain\n")

    data = read_humanml3d(folder)

    whole, part = data.splits["test"][0], data.splits["test"][1]
    assert whole["captions"] == ["all of #1", "plain"]
    assert (part["captions"], part["features"][0][0], len(part["features"])) == (["part"], 20, 50)
    assert "test-0:0-10" in data.left_out[0]


def test_a_range_past_its_clips_end_and_a_clip_on_no_list_are_counted(folder):
    for name in ("test-0", "spare"):
        np.save(folder / f"new_joint_vecs/{name}.npy", np.zeros((100, 263)))
    (folder / "texts/test-0.txt").write_text("cut#t#2.0#9.0\nrounded#t#1.0#5.1\n")

    assert read_humanml3d(folder).left_out == [
        "the end of 1 time ranges, which run past their clips: test-0:40-180",
        "1 on no split's list: spare",
    ]


@pytest.mark.parametrize("written", ["12", "000012.npy", '"000012"'])
def test_a_list_may_come_from_a_spreadsheet_or_from_ls(folder, written):
    for path in list(folder.glob("*/test-0.*")):
        path.rename(path.with_stem("000012"))
    (folder / "test.txt").write_text(written)

    assert list(read_humanml3d(folder).splits["test"]["id"]) == ["000012"]


def with_value(value):
    clip = np.zeros((50, 263))
    clip[7, 11] = value
    return lambda path: np.save(path, clip)


BAD_CLIPS = [
    ("new_joint_vecs/train-3.npy", lambda path: path.unlink(), "missing"),
    ("new_joint_vecs/train-3.npy", with_value(np.nan), "NaN at frame 7, column 11"),
    ("new_joint_vecs/train-3.npy", with_value(1e300), "infinity at frame 7"),
    ("new_joint_vecs/train-3.npy", lambda path: np.save(path, np.zeros((50, 251))), "251 features.*263"),
    ("new_joint_vecs/train-3.npy", lambda path: np.save(path, np.zeros((50, 22, 3))), "joints_to_features"),
    ("new_joint_vecs/train-3.npy", lambda path: np.save(path, np.array([{}])), "not a NumPy array of numbers"),
    ("new_joint_vecs/train-3.npy", lambda path: path.write_bytes(path.read_bytes()[:500]), "not a NumPy array"),
    ("new_joint_vecs/train-3.npy", lambda path: path.write_bytes(b""), "not a NumPy array"),
    ("texts/train-3.txt", lambda path: path.unlink(), "missing"),
    ("texts/train-3.txt", lambda path: path.write_text("\n"), "no caption"),
    ("texts/train-3.txt", lambda path: path.write_text("ok\n\nwalks#t#soon#0"), "line 3"),
]


@pytest.mark.parametrize(("name", "damage", "message"), BAD_CLIPS)
def test_a_bad_clip_is_named_or_skipped_and_listed(folder, name, damage, message, caplog):
    damage(folder / name)

    with pytest.raises(InputError, match=rf"(?s){name}.*{message}.*--skip_invalid"):
        read_humanml3d(folder)
    data = read_humanml3d(folder, skip_invalid=True)

    assert len(data.splits["train"]) == 12
    assert [name in line for line in data.left_out] == [True]
    assert "Skipped 1 of the clips" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train-2", r"test.txt, line 1.*train.txt, line 3"),
        ("Mtrain-2", "mirror"),
        ("../x", "is a path"),
        ("", "lists no clip"),
        ("train-2.npy", "List each clip once"),
        pytest.param("test-1," * 50, "line 1: .* too long for an id", id="one line"),
    ],
)
def test_lists_that_leak_or_are_empty_are_refused(folder, content, message):
    (folder / "test.txt").write_text(content)

    with pytest.raises(InputError, match=message):
        read_humanml3d(folder, skip_invalid=True)


def test_the_real_folder_reads_whole(real_data):
    data = read_humanml3d(real_data("motion"))

    assert (data.splits.num_rows, data.left_out) == ({"train": 831, "validation": 144, "test": 256}, [])


def test_a_mirror_swaps_sides_in_the_motion_the_captions_and_the_tags(folder):
    (folder / "texts/test-7.txt").write_text("Left hand#left/ADJ hand/NOUN#0#0\nturns clockwise#t#0.1#2.2\n")

    clips = {row["id"]: row for row in read_humanml3d(folder, mirror=True).splits["test"]}

    joints, mirrored = (features_to_joints(clips[name]["features"]) for name in ("test-7", "Mtest-7"))
    # The standard skeleton is not quite symmetric.
    assert np.abs(mirrored[:, [21, 20]] * [-1, 1, 1] - joints[:, [20, 21]]).max() < 0.05
    assert mirrored[:, 21, 1].max() > 1.5 > mirrored[:, 20, 1].max()
    assert (clips["Mtest-7"]["captions"], clips["Mtest-7"]["tagged_captions"]) == (
        ["Right hand"],
        ["right/ADJ hand/NOUN"],
    )
    assert clips["Mtest-7:2-44"]["captions"] == ["turns counterclockwise"]
    assert clips["Mtest-7:2-44"]["features"] == clips["Mtest-7"]["features"][2:44]


def test_a_listed_mirror_is_read_as_it_is_and_not_made_again(folder):
    np.save(folder / "new_joint_vecs/Mtest-0.npy", np.ones((50, 263)))
    (folder / "texts/Mtest-0.txt").write_text("its own caption")
    (folder / "test.txt").write_text("test-0\nMtest-0\ntest-1\n")

    clips = read_humanml3d(folder, mirror=True).splits["test"]

    assert list(clips["id"]) == ["test-0", "Mtest-0", "test-1", "Mtest-1"]
    assert (clips[1]["captions"], clips[1]["features"][0][0]) == (["its own caption"], 1)


@pytest.mark.parametrize(
    ("text", "mirrored"),
    [
        ("LEFT, then right-hand leftwards", "RIGHT, then left-hand rightwards"),
        ("upright, bright leftover", "upright, bright leftover"),
        ("Clockwise, anti-clockwise, counter clockwise", "Counterclockwise, clockwise, clockwise"),
        ("counter/NOUN clockwise/ADV clockwise/ADV", "clockwise/ADV counterclockwise/ADV"),
    ],
)
def test_only_whole_sided_words_are_mirrored(text, mirrored):
    assert mirror_words(text) == mirrored


@pytest.mark.parametrize("columns", [slice(None), slice(67, 193)])
def test_a_clip_with_nan_in_every_frame_is_left_out_as_in_humanml3ds_own_test_list(folder, columns):
    clip = np.zeros((50, 263))
    clip[:, columns] = np.nan
    np.save(folder / "new_joint_vecs/test-3.npy", clip)

    data = read_humanml3d(folder, mirror=True)

    assert (len(data.splits["test"]), data.left_out) == (24, ["1 with NaN in every frame: test-3"])


def test_clips_that_kits_lists_name_but_it_does_not_have_are_left_out(folder):
    for path in folder.glob("new_joint_vecs/*"):
        np.save(path, np.zeros((30, 251)))
    (folder / "new_joint_vecs/train-1.npy").unlink()
    (folder / "texts/test-2.txt").unlink()

    assert read_humanml3d(folder).left_out == ["2 with no features or no captions: train-1, test-2"]
