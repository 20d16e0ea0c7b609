import json

import pytest
from datasets import Dataset, DatasetDict

from hf_rlft import InputError
from hf_rlft.cli import main
from hf_rlft.runs.data import fingerprint
from hf_rlft.text import load_data, made_up_lists
from hf_rlft.text.data.formats import with_prompt
from hf_rlft.text.data.tasks import speakers
from tests.text.lists import HERE, write_rows

USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


def read(tmp_path, rows, **options):
    return load_data(write_rows(tmp_path / "rows.jsonl", rows), **{"validation_share": 0, "test_share": 0, **options})


def test_missing_splits_are_held_out_by_prompt_whatever_the_order(tmp_path):
    rows = [{"prompt": f"Say {n % 40}", "n": n} for n in range(120)]

    data, backwards = (load_data(write_rows(tmp_path / "rows.jsonl", lines)) for lines in (rows, rows[::-1]))

    assert data.num_rows == {"train": 102, "validation": 6, "test": 12}
    assert sum(len(set(split["prompt"])) for split in data.values()) == 40
    assert set(data["test"]["n"]) == set(backwards["test"]["n"])


def test_a_few_repeated_prompts_all_stay_in_training(tmp_path, caplog):
    data = load_data(write_rows(tmp_path / "rows.jsonl", [{"prompt": "ab"[n % 2]} for n in range(40)]))

    assert set(data["train"]["prompt"]) == {"a", "b"} and len(data["test"]) == 4 and "only 2 distinct" in caplog.text


def test_every_cell_comes_back_as_it_was_written_also_once_prepared(tmp_path):
    rows = [
        {"prompt": "a ", "schema": {"properties": {"z": {}, "a": {}}}, "answer": "1", "grid": [[1], [2, 3]], "x": None},
        {"prompt": "b", "schema": {"enum": [1, "1"]}, "answer": 1, "grid": [], "x": {"k": [0.5]}},
    ]

    data = read(tmp_path, rows)
    shares = ["--validation_share", "0", "--test_share", "0"]
    main(["prepare", "text", str(tmp_path / "rows.jsonl"), "--output_dir", str(tmp_path / "prepared"), *shares])

    assert json.dumps(list(data["train"])) == json.dumps(rows)
    assert fingerprint(load_data(tmp_path / "prepared")) == fingerprint(data) != fingerprint(read(tmp_path, rows[::-1]))


@pytest.mark.parametrize(
    ("row", "prompt", "solution"),
    [
        ({"Prompt": "Hi", "completion": " Hello"}, "Hi", " Hello"),
        ({"prompt": [USER], "completion": [ANSWER], "solution": "4"}, [USER], "4"),
        ({"messages": [USER, ANSWER]}, [USER], "Hello"),
        ({"messages": [USER]}, [USER], None),
        ({"messages": [USER | {"role": " User."}, ANSWER | {"role": "ASSISTANT"}]}, [USER], "Hello"),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, [USER], "Hello"),
        ({"chosen": [USER, ANSWER], "rejected": [USER, ANSWER | {"content": "No"}]}, [USER], None),
    ],
)
def test_each_of_trls_formats_gives_a_prompt(row, prompt, solution, tmp_path):
    [found] = map(with_prompt, read(tmp_path, [row])["train"])

    assert (found["prompt"], found.get("solution")) == (prompt, solution)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": " "}, "`prompt` is empty"),
        ({"promt": "Hi"}, "`prompt` is empty"),
        ({"prompt": 7}, "must be text"),
        ({"prompt": [USER]}, "first row has plain text"),
        ({"prompt": "\ud83d"}, "half of a character"),
        ({"prompt": "Hi", "completions": []}, "no column can have that name"),
        ("Hi", "write an object"),
    ],
)
def test_a_bad_row_is_named_or_skipped(row, message, tmp_path):
    with pytest.raises(InputError, match=rf"line 2: .*{message}"):
        read(tmp_path, [{"prompt": "Hi"}, row])

    assert len(read(tmp_path, [{"prompt": "Hi"}, row], skip_invalid=True)["train"]) == 1


def test_an_empty_message_and_a_split_of_no_known_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="a user's message in `prompt` is empty"):
        read(tmp_path, [{"prompt": [USER | {"content": ""}]}])
    with pytest.raises(InputError, match="`split` is 'holdout'"):
        read(tmp_path, [{"prompt": "a", "split": "train"}, {"prompt": "b", "split": "holdout"}])


def test_other_columns_are_named_or_mapped(tmp_path):
    (table := tmp_path / "rows.csv").write_text("Sums\nQuestion;Answer;Split\n1+1;2;train\n2+2;4;dev\n3+3;6;test\n")

    with pytest.raises(InputError, match="prompt_column"):
        load_data(table, skip_invalid=True)
    data = load_data(table, prompt_column="Question", solution_column="answer")

    assert [(rows[0]["prompt"], rows[0]["solution"]) for rows in data.values()] == [
        ("1+1", "2"),
        ("2+2", "4"),
        ("3+3", "6"),
    ]
    assert list(read(tmp_path, [{"question": "hi"}], task=f"{HERE}:shouted")["train"]) == [{"prompt": "HI"}]


def test_a_dataset_whose_splits_have_other_names(tmp_path):
    names = ("train_sft", "train_gen", "test_sft")
    DatasetDict({name: Dataset.from_dict({"prompt": [name + "1", name + "2"]}) for name in names}).save_to_disk(
        tmp_path
    )

    with pytest.raises(InputError, match=r"prepare\.train_split"):
        load_data(tmp_path)
    data = load_data(tmp_path, train_split="train_gen")

    assert {name: rows[0]["prompt"][:-1] for name, rows in data.items()} == {
        "train": "train_gen",
        "validation": "train_gen",
        "test": "test_sft",
    }


def test_the_packaged_tasks():
    row = speakers({"dialogue": "Ada: At 5:30?\r\nBen : Yes\r\n\r\nAda: Cleo too?\r\nCleo Li: No\r\nAda: Oh"})

    assert json.loads(row["solution"]) == {"speakers": ["Ada", "Ben", "Cleo Li"], "last": "Ada"}
    assert json.loads(row["first_two"]) == {"speakers": ["Ada", "Ben"], "last": "Ben"}
    assert len({prompt for rows in made_up_lists().values() for prompt in rows["prompt"]}) == 3300
