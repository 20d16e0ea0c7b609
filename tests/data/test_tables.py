import csv
import io
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.data import tables
from hf_rlft.data.tables import iter_table, read_table
from hf_rlft.errors import InputError

ROWS = [{"file": "a", "caption_text": "walks, then; stops"}, {"file": "b", "caption_text": "é"}]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "table.csv", **options)

    return read


@pytest.mark.parametrize(
    ("text", "encoding", "lines"),
    [
        ('file,caption_text\na,"walks, then; stops"\nb,é', "utf-8", [2, 3]),
        ('File; Caption Text\r\n\r\na; "walks, then; stops"\r\n;\r\nb;é;\r\n', "utf-8-sig", [3, 5]),
        ("FILE\tCAPTION-TEXT\na\twalks, then; stops\nb\té\n", "utf-16", [2, 3]),
        ("My takes\n\nfile|caption_text\na|walks, then; stops\nb|é\n", "utf-8", [4, 5]),
        ('My takes,\n,\nfile,caption_text\na,"walks, then; stops"\nfile,caption_text\nb,é\n', "utf-8", [4, 6]),
        ('sep=;\nfile;caption_text\na;"walks, then; stops"\nb;é\n', "utf-8", [3, 4]),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(read, text, encoding, lines):
    assert read(text, encoding) == list(zip(lines, ROWS, strict=True))


def test_known_names_tell_the_header_from_a_title_as_wide(read):
    assert read("Takes, March\nfile,text\na,b\n", columns=("file", "text")) == [(3, {"file": "a", "text": "b"})]


def test_cells_may_be_long_span_lines_or_be_missing(read):
    long = "x" * 200_000

    assert read(f'a,b\n"1\n2",{long}\n3\n') == [(2, {"a": "1\n2", "b": long}), (4, {"a": "3", "b": ""})]


def test_a_quote_in_unquoted_tsv_is_text(read):
    assert read('a\tb\n1\t"hi" he waves\n') == [(2, {"a": "1", "b": '"hi" he waves'})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,4\n5,walks, stops\n", "line 4: has 3 cells"),
        ("a,b\n5,walks, stops\n6,runs, stops\n", "line 2: has 3 cells"),
        ('a,b\n1,2\n3,"open\n5,6\n', "line 3: a cell's quotes"),
        ("a,A\n1,2\n", "two columns are called 'a'"),
        ("\n\n", "empty"),
        pytest.param("a," * 20_000, "line 1: has over 16,384 columns", id="wide"),
    ],
)
def test_a_broken_table_names_its_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_tsv_is_unquoted_throughout_if_a_late_quote_is_text(read):
    rows = read('a\tb\n1\t"hi"\n' + "2\tx\n" * 300 + '3\t"hi" he waves\n')

    assert (rows[0][1]["b"], rows[-1][1]["b"], len(rows)) == ('"hi"', '"hi" he waves', 302)


def test_a_quote_left_open_is_refused_at_the_limit_of_a_cell(read, monkeypatch, request):
    monkeypatch.setattr(tables, "MAX_LINE_LENGTH", 50)
    request.addfinalizer(partial(csv.field_size_limit, csv.field_size_limit(50)))

    with pytest.raises(InputError, match=r"line 32: a cell's quotes .*limit \(50\)"):
        read("a,b\n" + "1,2\n" * 30 + '3,"open\n' + "5,6\n" * 30)


def test_a_row_is_given_before_the_files_end_is_read(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n" + "1,2\n" * 500 + "\0")

    rows = iter_table(tmp_path / "table.csv")

    assert next(rows) == (2, {"a": "1", "b": "2"})
    with pytest.raises(InputError, match="line 502"):
        list(rows)


CELLS = st.text('ab ,;|\t"\n', max_size=6).map(lambda text: f"x{text}y")


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_what_csv_writes_reads_back(tmp_path_factory, rows, separator):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([("one", "two"), *rows])
    (path := tmp_path_factory.mktemp("table") / "table.csv").write_bytes(text.getvalue().encode())

    assert [(row["one"], row["two"]) for _, row in read_table(path)] == rows
