import csv
import io
import json
import unicodedata

import pytest
from datasets import Dataset, DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.summarization.data.reading import SummaryDataConfig, convert, read_raw

ROWS = [
    {"document": 'Ada: Café at "noon", Ben?\nBen: Yes; fine.', "summary": "Ada meets Ben at noon."},
    {"document": "It rained all day.", "summary": "It rained."},
]


def table(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def jsonl(rows):
    return "\n".join(json.dumps(row) for row in rows)


def read(path, skip_invalid=False, **settings):
    return read_raw(path, skip_invalid, SummaryDataConfig(**{"validation_share": 0, "test_share": 0, **settings}))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_the_controls_are_derived_from_the_reference(tmp_path):
    row = read(write(tmp_path / "a.jsonl", jsonl(ROWS))).splits["train"][0]

    # Runs: "ada", "ben", "at noon".
    derived = {"length": 5, "density": 6 / 5, "entities": ["Ada", "Ben"], "style": "", "id": "0"}
    assert row.items() >= (ROWS[0] | derived).items()


FORMS = {
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.JSON": json.dumps({"data": ROWS}),
    "lines.json": jsonl(ROWS),
    "windows.jsonl": "\ufeff" + jsonl(ROWS).replace("\\n", "\\r\\n").replace("\n", "\r\n\r\n"),
    "utf16.jsonl": jsonl(ROWS).encode("utf-16"),
    "plain.csv": table(ROWS),
    "semicolons.csv": "My chats\n\n" + table(ROWS, delimiter=";").replace("document", "Document"),
    "macos.csv": unicodedata.normalize("NFD", table(ROWS)),
    "joined.csv": "".join("\ufeff" + table([row]) for row in ROWS),
    "tabs.tsv": table(ROWS, delimiter="\t"),
    "news.jsonl": jsonl(ROWS).replace("document", "article").replace("summary", "highlights"),
}


@pytest.mark.parametrize("name", [*FORMS, "table.parquet", "hub"])
def test_every_form_gives_the_same_rows(name, tmp_path):
    expected = read(write(tmp_path / "clean.jsonl", jsonl(ROWS))).splits["train"].to_list()
    if name == "hub":
        hub = DatasetDict(train=Dataset.from_list(ROWS).rename_column("document", "dialogue"))
        data = convert(hub, False, SummaryDataConfig(validation_share=0, test_share=0))
    elif name.endswith("parquet"):
        Dataset.from_list(ROWS).to_parquet(tmp_path / name)
        data = read(tmp_path / name)
    else:
        data = read(write(tmp_path / "é x" / name, FORMS[name]))

    assert data.splits["train"].to_list() == expected


def test_the_papers_folders_are_read_in_numeric_order(tmp_path):
    for split, number in [("train", 10), ("train", 2), ("val", 0), ("test", 0)]:
        row = {"article": [f"tom is {number} .", "yes ."], "abstract": ["tom is old ."], "news_src": "bbc"}
        write(
            tmp_path / split / f"{number}.json",
            json.dumps({**row, "reference_entity_list_non_numerical": ["tom", "al"]}),
        )
    write(tmp_path / "notes.csv", "a,b")
    write(tmp_path / "test2.xlsx", "")

    data = read(tmp_path)

    assert list(data.splits["train"]["document"]) == ["tom is 2 .\nyes .", "tom is 10 .\nyes ."]
    assert data.splits["validation"][0].items() >= {"style": "bbc", "entities": ["tom"], "length": 4}.items()
    assert "notes.csv" in data.left_out[0] and "test2.xlsx, whose format" in data.left_out[1]


def test_a_lone_file_is_split_with_a_documents_repeats_together(tmp_path):
    rows = [{"body": f"text {number % 20}", "gist": "x"} for number in range(40)]
    path = write(tmp_path / "all.csv", table(rows))

    splits = read(path, document_column="Body", summary_column="gist", validation_share=0.1, test_share=0.2).splits

    assert splits.num_rows == {"train": 28, "validation": 4, "test": 8}
    assert sum(len(set(split["document"])) for split in splits.values()) == 20
    with pytest.raises(InputError, match=r"line 2: there is no column 'document'.*--prepare.document_column"):
        read(path, skip_invalid=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"document": " ", "summary": "x"}', "the document is empty"),
        ('{"document": "x"}', "the summary is empty"),
        ('{"document": 3, "summary": "x"}', "must be text"),
        ('{"document": "\\ud83d", "summary": "x"}', "half of a character"),
        ('{"document": "x", "summary": "x", "id": "\\ud83d"}', "the id holds half"),
        ('{"document": "x", "summary": "x", "style": "\\ud83d"}', "the style holds half"),
        ('{"document": "x", "summary": "x", "entities": ["\\ud83d"]}', "an entity holds half"),
        ('{"document": "x", ', "not JSON"),
        ("[1]", "object"),
    ],
)
def test_a_bad_row_is_named_and_skipped_only_when_asked(line, message, tmp_path, caplog):
    path = write(tmp_path / "train.jsonl", f"{jsonl(ROWS)}\n{line}")

    with pytest.raises(InputError, match=f"train.jsonl, line 3: .*{message}"):
        read(path)
    data = read(path, skip_invalid=True)
    assert len(data.splits["train"]) == 2 and message in data.left_out[0]
    assert "Skipped 1 of 3 rows" in caplog.text


def test_two_forms_of_one_split_are_an_ambiguity(tmp_path):
    write(tmp_path / "train.csv", table(ROWS))
    write(tmp_path / "Train.jsonl", jsonl(ROWS))

    with pytest.raises(InputError, match="could both be"):
        read(tmp_path)


def test_a_lone_files_name_or_its_split_column_says_what_it_is(tmp_path):
    marked = [{**ROWS[0], "Split": split} for split in ("train", "dev", "Test", "test", "")]

    assert read(write(tmp_path / "test.jsonl", jsonl(ROWS)), test_share=0.5).splits.num_rows == {"test": 2}
    assert read(write(tmp_path / "all.csv", table(marked))).splits.num_rows == {"train": 2, "validation": 1, "test": 2}
