"""VisDial's files, features in each layout, and pictures."""

import json
import pickle
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from hf_rlft.dialog.data.dataset import regions_of, settings_of, targets_of
from hf_rlft.dialog.data.sources import DialogDataConfig, read_raw
from hf_rlft.dialog.data.visdial import DialogFile
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_config
from tests.dialog import worlds

FEATURES = np.float32([[[3, 4], [0, 0], [0, 2]], [[0, 0], [5, 0], [0, 0]]])
TARGETS = [[0.3, 0.9], [1, 0]]


def visdial():
    answered = {"question": 0, "answer": 1, "answer_options": [0, 1], "gt_index": 1}
    dialogs = [
        {"image_id": 7, "caption": "un café", "dialog": [dict(answered), {"question": 1, "answer_options": [1, 0]}]},
        {"image_id": 3, "caption": "a dog", "dialog": [{"question": 1, "answer": 0}]},
    ]
    return {"data": {"questions": ["is it red", "any cats"], "answers": ["no", "yes"], "dialogs": dialogs}}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "visdial_1.0_val.json").write_text(json.dumps(visdial()))
    np.save(tmp_path / "features_val.npy", FEATURES)
    return tmp_path


def read(folder, skip_invalid=False, **settings):
    return read_raw(folder, skip_invalid, DialogDataConfig(**settings))


def write_hdf5(folder, name="features_val.h5", **arrays):
    (folder / "features_val.npy").unlink()
    with pytest.importorskip("h5py").File(folder / name, "w") as file:
        file.update(arrays)


def test_short_dialogs_missing_answers_partial_annotations_and_padding(folder):
    dense = [{"image_id": own, "round_id": 2, "gt_relevance": [0.5, 1]} for own in (7, 99)]
    (folder / "visdial_1.0_val_dense_annotations.json").write_text(json.dumps(dense))

    data = read(folder)

    first, second = rows = data.splits["validation"]
    assert (first["answers"], first["gt_index"], first["relevance"]) == (["yes", ""], [1, -1], [[], [0.5, 1]])
    assert (first["options"], second["options"]) == ([["no", "yes"], ["yes", "no"]], [[]])
    assert regions_of(first, settings_of(rows)) == pytest.approx(np.array([[0.6, 0.8], [0, 1]]), abs=1e-3)
    assert len(data.left_out) == 1 and "99" in data.left_out[0]


@pytest.mark.parametrize(
    "arrays",
    [
        {"image_id": [3, 7], "features": FEATURES[::-1]},
        {"image_ids": [b"3", b"7"], "Features": FEATURES[::-1], "name": "all.HDF5"},
        {"image_id": [3, 7], "image_features": [[5, 0], [3, 4], [0, 2]], "pos_boxes": [[0, 1], [1, 3]]},
    ],
)
def test_features_in_hdf5_are_found_by_id(folder, arrays):
    write_hdf5(folder, **arrays)

    assert targets_of(read(folder).splits["validation"]) == pytest.approx(np.array(TARGETS), abs=1e-3)


def test_a_whole_image_vector_is_one_region(folder):
    np.save(folder / "features_val.npy", FEATURES.sum(axis=1))

    assert [len(row["regions"]) for row in read(folder).splits["validation"]] == [2, 2]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_pickle_is_loaded_and_the_papers_ids_can_be_given_as_json(folder):
    np.save(folder / "features_val.npy", np.array([Trap(folder / "ran")]), allow_pickle=True)
    with pytest.raises(InputError, match="pickles are not loaded"):
        read(folder)
    write_hdf5(folder, "val.hdf5", image_features=[[5, 0], [3, 4], [0, 2]], pos_boxes=[[0, 1], [1, 3]])
    (folder / "val_imgid2idx.pkl").write_bytes(pickle.dumps(Trap(folder / "ran")))
    with pytest.raises(InputError, match=r"val_ids\.json"):
        read(folder)

    (folder / "val_ids.json").write_text('{"7": 1, "3": 0}')

    assert targets_of(read(folder).splits["validation"]) == pytest.approx(np.array(TARGETS), abs=1e-3)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("ids", "second", "message"),
    [
        ([7, 4], 1, "no features for image 3"),
        ([7, 3], 0, "image 3: the image has no features"),
        ([7, 3], np.nan, "NaN"),
    ],
)
def test_an_image_with_no_features_is_an_error_unless_skipped(folder, ids, second, message):
    (folder / "features_val.npy").unlink()
    np.savez(folder / "features_val.npz", image_id=ids, features=FEATURES * np.array([1, second])[:, None, None])

    with pytest.raises(InputError, match=f"(?s){message}.*--skip_invalid"):
        read(folder)
    data = read(folder, skip_invalid=True)
    assert data.splits["validation"]["image_id"][:] == [7] and message in data.left_out[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("visdial_1.0_val.json", '{"data":\n[', "line 2: not JSON"),
        ("visdial_1.0_val.json", "[]", "no list `questions`"),
        ("visdial_0.9_val.json", "{}", "Move one of them away"),
        ("visdial_1.0_test.json", json.dumps(visdial()), r"features_test\.h5"),
        ("features_val.npy", "", "cannot be read"),
        ("features_val_ids.json", "[7, 7]", "two rows"),
        ("features_val_ids.json", "[7]", "each of the 2 rows"),
        ("categories.json", '["a", "b", "c"]', "of which it has 2"),
        ("val_dense.json", '[{"image_id": 7, "round_id": 0, "gt_relevance": [1, 0]}]', "item 1: `round_id` counts"),
        ("val_dense.json", '[{"image_id": 7, "round_id": 3, "gt_relevance": [1, 0]}]', "round 3 is annotated"),
        ("val_dense.json", '[{"image_id": 7, "round_id": 1, "gt_relevance": [1]}]', "has 1 relevances"),
    ],
)
def test_a_bad_file_is_named(folder, name, content, message):
    (folder / name).write_text(content)

    with pytest.raises(InputError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"question": -1}, "places 0 to 1"), ({"gt_index": 0}, "not the answer"), ({"answer": "yes"}, "whole number")],
)
def test_a_bad_round_is_named(folder, change, message):
    content = visdial()
    content["data"]["dialogs"][0]["dialog"][0] |= change
    (folder / "visdial_1.0_val.json").write_text(json.dumps(content))

    with pytest.raises(InputError, match=rf"val\.json, dialog 1: round 1: .*{message}"):
        read(folder)


# A few letters, since listing all of Unicode takes Hypothesis over a second.
_TEXTS = st.sampled_from(["", " ", "1", "-1", "a", "é", "²", "\0", "\ud83d"])
_VALUES = st.recursive(st.none() | st.integers(-1, 2) | st.floats() | _TEXTS, lambda items: st.lists(items, max_size=2))


@given(st.sampled_from(["image_id", "caption", "dialog", "question", "answer", "answer_options", "gt_index"]), _VALUES)
def test_any_value_anywhere_gives_a_row_or_a_message(tmp_path_factory, name, value):
    content, path = visdial(), tmp_path_factory.getbasetemp() / "any_value.json"
    dialog = content["data"]["dialogs"][0]
    (dialog if name in dialog else dialog["dialog"][0])[name] = value
    path.write_text(json.dumps(content))

    first, second = DialogFile(path)

    assert second["image_id"] == 3 and ("dialog 1" in str(first) or first["questions"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_marks_line_ends_and_letter_case_change_nothing(folder, encoding):
    plain = read(folder).splits["validation"][:]
    (folder / "visdial_1.0_val.json").unlink()
    text = json.dumps(visdial(), indent=1, ensure_ascii=False).replace("\n", "\r\n").replace('"caption"', '"Caption"')
    (folder / "VisDial_1.0_VAL.JSON").write_bytes(text.encode(encoding))

    assert read(folder).splits["validation"][:] == plain


def test_hdf5_without_the_extra_names_its_install_command(folder, monkeypatch):
    (folder / "features_val.npy").rename(folder / "features_val.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)

    with pytest.raises(InputError, match=r"pip install 'hf-rlft\[dialog\]'"):
        read(folder)


@pytest.mark.parametrize("kind", ["resnet", "vit"])
def test_pictures_become_a_grid_of_regions(folder, kind):
    encoder = worlds.save_vision_model(folder / "encoder", kind)
    (folder / "images").mkdir()
    for name, mode in {"COCO_train2014_007.png": "P", "VisualDialog_val2018_007.JPG": "L", "3.png": "RGBA"}.items():
        Image.effect_noise((40, 30), 60).convert(mode).save(folder / "images" / name)
    settings = {"encoder": encoder, "regions_per_side": 2, "image_size": 16}

    rows = read(folder, **settings).splits["validation"]

    assert [regions_of(row, settings_of(rows)).shape for row in rows] == [(4, 8)] * 2
    (folder / "images" / "COCO_train2014_007.png").unlink()
    assert read(folder, **settings).splits["validation"][:] == rows[:], "the split's own picture must have been read"
    (folder / "images" / "VisualDialog_val2018_007.JPG").rename(folder / "images" / "VisualDialog_test2018_007.JPG")
    with pytest.raises(InputError, match="no picture, for image 7"):
        read(folder, **settings)
    (folder / "images" / "VisualDialog_test2018_007.JPG").rename(folder / "images" / "VisualDialog_val2018_007.JPG")
    (folder / "images" / "3.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"3\.png: cannot be read"):
        read(folder, **settings)


def test_the_former_name_of_regions_per_side_still_works():
    assert build_config(DialogDataConfig, {"grid_size": 2}, "prepare", {}).regions_per_side == 2


def test_dialogs_with_neither_features_nor_pictures(folder):
    (folder / "features_val.npy").unlink()

    with pytest.raises(InputError, match="images have no features"):
        read(folder)
