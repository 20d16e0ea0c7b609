import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.data import jsonrows, textfiles
from hf_rlft.data.jsonrows import read_json_rows
from hf_rlft.errors import InputError

ROWS = [{"a": [1.5e-7, None], "b": "é😀"}, {"a": {"c": -12}}]
LINES = [json.dumps(row) for row in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "rows.json").write_text(text, encoding="utf-8")
        return [(origin.removeprefix(str(path)), row) for origin, row in read_json_rows(path)]

    return read


@pytest.mark.parametrize(
    ("text", "origins"),
    [
        ("\n\n".join(LINES), [", line 1", ", line 3"]),
        (json.dumps(ROWS), [", item 1", ", item 2"]),
        (f"[{LINES[0]},\n{LINES[1]},\n]", [", item 1", ", item 2"]),
        (f'{{"data": [\n{LINES[0]},\n{LINES[1]}\n]}}', [", item 1", ", item 2"]),
        ("\n".join(json.dumps(row, indent=2) for row in ROWS), [", line 1", ", line 8"]),
    ],
    ids=["lines", "list", "last comma", "wrapped", "jq"],
)
def test_every_form_gives_the_same_rows(read, text, origins):
    assert read(text) == list(zip(origins, ROWS, strict=True))


def test_a_list_may_hold_what_python_writes_beyond_the_standard(read):
    rows = [{"score": float("nan"), "limit": float("-inf"), "id": 2**70}]

    assert repr(read(json.dumps(rows))) == repr([(", item 1", rows[0])])


def test_one_object_is_one_row_and_a_list_on_each_line_is_a_row(read):
    assert read(json.dumps(ROWS[0], indent=2)) == [("", ROWS[0])]
    assert read("[1]\n[2]\n") == [(", line 1", [1]), (", line 2", [2])]


@pytest.mark.parametrize("broken", ['{"a": 1, ', "[INFO] saving", '{"a": ' + "9" * 5000 + "}"], ids=len)
def test_lines_are_read_on_past_a_broken_first_one(read, broken):
    (_, error), *rest = read("\n".join([broken, *LINES]))

    assert isinstance(error, InputError) and "line 1: " in str(error)
    assert [row for _, row in rest] == ROWS


@pytest.mark.parametrize("end", ["", ',\n{"a": "cut', "\n{}\n]", ",\n{'a': 1}]"])
def test_a_broken_list_names_its_line_and_says_that_the_rest_is_lost(read, end):
    (_, first), (_, error) = read(f"[\n{LINES[0]}{end}")

    assert first == ROWS[0]
    assert f"line {3 if end else 2}: not JSON" in str(error) and "Nothing after it" in str(error)


@pytest.mark.parametrize("form", ["{}\n{{}}", "[{}]", "{}"], ids=["lines", "list", "alone"])
def test_nesting_has_a_limit(read, form):
    def first_row(depth):
        return read(form.format('{"a":' * depth + "1" + "}" * depth))[0][1]

    assert isinstance(first_row(100), dict)
    assert all("nested more than 100 deep" in str(first_row(depth)) for depth in (101, 50_000))


@pytest.mark.parametrize("text", ["\n".join(LINES * 100), json.dumps(ROWS * 100)], ids=["lines", "list"])
def test_a_row_is_given_before_the_files_end_is_read(tmp_path, monkeypatch, text):
    monkeypatch.setattr(textfiles, "_CHUNK_LENGTH", 100)
    (tmp_path / "rows.json").write_text(text + "\0")

    rows = read_json_rows(tmp_path / "rows.json")

    assert next(rows)[1] == ROWS[0]
    with pytest.raises(InputError, match="NUL"):
        list(rows)


def test_only_in_a_large_file_is_a_long_value_refused(read, monkeypatch):
    monkeypatch.setattr(textfiles, "_CHUNK_LENGTH", 10)
    monkeypatch.setattr(jsonrows, "MAX_LINE_LENGTH", 200)
    assert read(json.dumps({"a": "x" * 1000})) == [("", {"a": "x" * 1000})]

    monkeypatch.setattr(jsonrows, "MAX_FILE_BYTES", 500)
    assert "one value may have 200 characters" in str(read(json.dumps({"a": "x" * 1000}))[0][1])
    assert [row for _, row in read(json.dumps(ROWS * 50))] == ROWS * 50


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@given(st.lists(VALUES, min_size=3, max_size=8), st.integers(4, 40), st.sampled_from([None, 1]))
def test_a_list_reads_back_wherever_its_text_is_cut(tmp_path_factory, rows, chunk_length, indent):
    (path := tmp_path_factory.mktemp("json") / "rows.json").write_text(json.dumps(rows, indent=indent))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(textfiles, "_CHUNK_LENGTH", chunk_length)
        assert [row for _, row in read_json_rows(path)] == rows
