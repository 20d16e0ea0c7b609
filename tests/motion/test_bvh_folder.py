from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hf_rlft.errors import InputError
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.sources import MotionDataConfig, read_raw
from hf_rlft.runs.data import fingerprint
from tests.motion.rigs import TURN_LEFT, exported, motion


@cache
def take(frames=44, **how):
    return exported(np.concatenate([motion(TURN_LEFT)[:44], motion(TURN_LEFT)[:44][::-1]] * 3)[:frames], **how)


@pytest.fixture
def read(tmp_path):
    def read(table, files=("a", "b", "c"), skip_invalid=False, **settings):
        for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, take())).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.bvh").write_text(text)
        (tmp_path / "takes.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        return read_raw(tmp_path, skip_invalid, MotionDataConfig(**settings))

    return read


def ids(data):
    return {split: list(clips["id"]) for split, clips in data.splits.items()}


def test_rows_become_clips_and_all_else_is_listed(read):
    files = {"long": take(220), "day 1/b": take(t_pose=True), "spare": take(), "._long": "junk"}
    table = "file,caption,start,end,split\nlong,all,,,train\nlong,part,2.3,5,train\nlong,again,2.3,5,train\n"

    data = read(table + "long,rest,8,,train\nlong,blink,1,2,train\nb.bvh,turns left,,,val\n", files)

    assert ids(data) == {"train": ["long:46-100", "long:160-220"], "validation": ["day 1/b"]}
    assert data.splits["train"][0]["captions"] == ["part", "again"]
    assert_allclose(features_to_joints(data.splits["validation"][0]["features"]), motion(TURN_LEFT)[:44], atol=5e-3)
    assert [line.partition(": ")[2].partition(". ")[0] for line in data.left_out] == [
        "long (220), long:20-40 (20)",
        "spare",
        "day 1/b",
    ]


@pytest.mark.parametrize(
    "table",
    [
        "Takes\r\n\r\nFile Name;Text;Start (s);End (s)\r\nA.BVH;one, two;0,1;2,2\r\n.\\a;three;0,1;2,2\r\n".encode(
            "utf-8-sig"
        ),
        "id\tnotes\tcaption 1\tcaption 2\tfrom\tto\ntakes/a.bvh\tx\tone, two\tthree\t0:00.1\t2.2 s\n".encode("utf-16"),
    ],
    ids=["spreadsheet", "wide"],
)
def test_a_table_reads_alike_however_it_was_written(read, table):
    plain = read('file,caption,start,end\na,"one, two",0.1,2.2\na,three,0.1,2.2\n', "a")

    assert ids(plain) == {"train": ["a:2-44"]}
    assert fingerprint(read(table, "a").splits) == fingerprint(plain.splits)


def test_a_name_is_found_as_a_spreadsheet_or_macos_respells_it(read):
    table = "file,caption,split\n7,a,train\n8,cafe\u0301,train\ncafé\xa02,c,train\n"

    clips = read(table, ("007", "x/8", "x/08", "cafe\u0301 2")).splits["train"]

    assert dict(zip(clips["id"], clips["captions"], strict=True)) == {
        "007": ["a"],
        "x/8": ["café"],
        "cafe\u0301 2": ["c"],
    }


def test_the_drawn_split_is_seeded_and_keeps_mirrors_together(read):
    names = [*"abcdefgh", "Ma", "b_mirror"]
    rows = [f"{name},turns left\n" for name in names]

    data = read("".join(["file,caption\n", *rows]), names, mirror=True)

    split_of = {name: split for split, own in ids(data).items() for name in own}
    assert data.splits.num_rows == {"train": 8, "validation": 4, "test": 4}
    assert all(split_of[name] == split_of["b_mirror" if name == "b" else f"M{name}"] for name in "abcdefgh")
    assert ids(read("".join(["file,caption\n", *rows[::-1]]), (), mirror=True)) == ids(data)
    assert ids(read("".join(["file,caption\n", *rows]), (), mirror=True, split_seed=1)) != ids(data)


@pytest.mark.parametrize(("skeleton", "shape"), [("humanml3d", (44, 263)), ("kit", (27, 251))])
def test_a_mirrored_clip_turns_the_other_way(read, skeleton, shape):
    clip, mirrored = read("file,caption\na,turns left\n", "a", mirror=True, skeleton=skeleton).splits["train"]

    end, mirrored_end = (features_to_joints(row["features"])[-1, 0] for row in (clip, mirrored))
    assert (mirrored["id"], mirrored["captions"], np.shape(mirrored["features"])) == ("Ma", ["turns right"], shape)
    assert end[0] > 0.5
    assert_allclose(mirrored_end * [-1, 1, 1], end, atol=0.05)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("walk_2,x,,,train", "line 3: there is no BVH file 'walk_2'. Did you mean 'walk_1'"),
        ("walk_1,,,,train", "line 3: the caption is empty"),
        ("walk_1,x,soon,,train", "line 3: 'soon' is not a time"),
        ("walk_1,x,-1,,train", "line 3: '-1' is not a time"),
        ("walk_1,x,2,1,train", "line 3: ends at 1 seconds"),
        ("walk_1,x,0,44,train", "line 3: 'walk_1' lasts only 2.20 seconds"),
        ("walk_1,x,,,holdout", "line 3: 'holdout' is not a split"),
        ("cut,x,,,train", r"cut\.bvh, line \d+: has \d+ values"),
        ("same,x,,,train", "line 3: 'same' could be x/same or y/same"),
    ],
)
def test_a_bad_row_is_named_or_skipped_and_listed(read, row, message):
    files = {"walk_1": take(), "cut": take()[:-300], "x/same": "", "y/same": ""}
    table = f"file,caption,start,end,split\nwalk_1,fine,,,train\n{row}\n"

    with pytest.raises(InputError, match=rf"(?s){message}.*--skip_invalid") as error:
        read(table, files)
    data = read(table, (), skip_invalid=True)

    assert data.splits["train"][0]["captions"] == ["fine"] and data.left_out[0] in str(error.value)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,caption,split\na,x,train\nMa,x,test\n", "line 2: is in 'train'.*mirror is in 'test'.*line 3"),
        ("a,walks\nMa,runs\n", "no 'file' column"),
        ("file,caption,start_frame,end_frame\na,x,0,40\n", "'start_frame' is not read"),
        ("file,caption,start,end_frame\na,x,0,40\n", "'end_frame' is not read"),
        ("file,caption,start,end\na,x,0,1\n", "(?s)no clip is left.*a:0-20"),
    ],
)
def test_a_table_that_would_mislead_is_refused(read, table, message):
    with pytest.raises(InputError, match=message):
        read(table, ("a", "Ma"), skip_invalid=True)


def test_the_table_is_found_or_named(read, tmp_path):
    (tmp_path / "other.tsv").write_text("file\tcaption\nb\tx\n")

    with pytest.raises(InputError, match=r"several tables \(other.tsv, takes.csv\)"):
        read("file,caption\na,x\n")
    assert ids(read("", captions="other.tsv")) == {"train": ["b"]}
    assert ids(read_raw(tmp_path / "other.tsv", False, MotionDataConfig())) == {"train": ["b"]}
