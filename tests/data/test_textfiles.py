import pytest

from hf_rlft.data import textfiles
from hf_rlft.data.textfiles import iter_lines, name_key, read_lines, read_text
from hf_rlft.errors import InputError


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A file that is read five characters at a time."""
    monkeypatch.setattr(textfiles, "_CHUNK_LENGTH", 5)
    return tmp_path / "mes données.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_alike_however_it_was_saved(path, encoding, end):
    text = "café 😀\n\n a long second line \nlast"
    path.write_bytes(text.replace("\n", end).encode(encoding))

    assert read_text(path) == text
    assert read_lines(path) == [(1, "café 😀"), (3, "a long second line"), (4, "last")]


def test_files_joined_end_to_end_lose_their_byte_order_marks(path):
    path.write_bytes("a\n".encode("utf-8-sig") * 2)

    assert read_lines(path) == [(1, "a"), (2, "a")]


@pytest.mark.parametrize(
    "content",
    ["one\r\ntwo\r\ncafé\r\n".encode("cp1252"), b"one\ntwo\n\0", "one\ntwo\n3".encode("utf-16")[:-1]],
)
def test_what_is_not_text_is_refused_by_its_line(path, content):
    path.write_bytes(content)

    with pytest.raises(InputError, match=r"line 3: .*Save the file as UTF-8"):
        read_text(path)


def test_a_long_line_is_refused_before_its_end_is_read(path, monkeypatch):
    monkeypatch.setattr(textfiles, "MAX_LINE_LENGTH", 20)
    path.write_text("x" * 20 + "\n" + "x" * 100 + "\0")

    with pytest.raises(InputError, match="line 2: is longer than 20 characters"):
        list(iter_lines(path))


@pytest.mark.parametrize("read", [read_text, read_lines])
def test_a_large_file_is_refused_unread(path, read):
    with path.open("wb") as file:
        file.truncate(textfiles.MAX_FILE_BYTES + 1)

    with pytest.raises(InputError, match="larger than 1024 MiB"):
        read(path)


def test_spellings_of_one_name_share_a_key_and_other_names_do_not():
    assert name_key("Cafe\u0301\xa02") == name_key("café 2")
    assert name_key("007") == name_key("7.0") == name_key("7")
    assert len({name_key(name) for name in ("7", "70", "7.5", "a07", "a7", "cafe", "café")}) == 7
