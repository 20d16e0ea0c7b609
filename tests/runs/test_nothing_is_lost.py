"""We delete only what we wrote, and never an input."""

import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from hypothesis import example, given, settings
from hypothesis import strategies as st

import hf_rlft
from hf_rlft.data import storage
from tests.runs import toy
from tests.runs.toy import contents
from tests.test_cli import call, refused

REDO = ["--first.learning_rate", 0.05, "--overwrite"]


def put(path, text="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def as_the_first_release_left_it(folder):
    for path in [*folder.rglob(".hf_rlft_files.json"), folder / ".recipe_as_run.yaml"]:
        path.unlink(missing_ok=True)


@pytest.mark.parametrize("source", ["A", "A/model", "A/second/final", "link", "A/../A/model/"])
def test_a_run_does_not_replace_the_model_that_it_starts_from(again, source, capsys):
    Path("link").symlink_to("A/model")
    before = contents(Path("A"))

    assert "first.start_from reads" in refused(capsys, *again, "--first.start_from", source, "--overwrite")
    assert contents(Path("A")) == before


@pytest.mark.parametrize("has_receipts", [True, False])
def test_a_users_files_stay_where_they_are_when_a_run_is_redone(again, has_receipts):
    if not has_receipts:
        as_the_first_release_left_it(Path("A"))
    homes = ["A", "A/model", "A/model/plots", "A/first", "A/first/final", "A/first/checkpoint-2"]
    for home in homes:
        put(f"{home}/notes.txt")
    before = hf_rlft.load("A")

    call(*again, *REDO)
    call(*again, "--first.learning_rate", 0.05, "--push_to_hub", "false")

    assert [Path(home, "notes.txt").read_text() for home in homes] == ["mine"] * len(homes)
    assert hf_rlft.load("A")["weight"] != before["weight"]
    assert hf_rlft.load("A")["weight"] == toy.weights(Path("A/second/final"))["weight"]


def test_a_folder_that_shares_its_place_is_never_half_taken_for_whole(again, monkeypatch, capsys):
    put("A/model/notes.txt")
    with monkeypatch.context() as patches, pytest.raises(SystemExit):
        patches.setattr(storage, "move_files", lambda *args: (_ for _ in ()).throw(KeyboardInterrupt))
        call(*again, *REDO)

    assert "no model yet" in refused(capsys, "generate", "A", "x")
    call(*again, *REDO)
    assert hf_rlft.load("A") and Path("A/model/notes.txt").exists()


def test_an_edited_card_is_a_users_work(again, capsys):
    put("A/model/README.md")

    assert "README.md has been changed" in refused(capsys, *again, *REDO)
    assert Path("A/model/README.md").read_text() == "mine" and Path("A/first/final").exists()


@pytest.mark.parametrize("flags", [[], ["--seed", 1], ["--seed", 1, "--overwrite"]])
@pytest.mark.parametrize("name", ["model/weights.bin", "model", "results.json", "metrics.jsonl", "first/final/a.txt"])
def test_a_copied_recipe_does_not_make_a_folders_files_ours(again, name, flags, capsys):
    put("B/recipe.yaml", Path("A/recipe.yaml").read_text())
    shutil.copytree("A/model", "B/model") if name == "model" else put(f"B/{name}")
    before = contents(Path("B"))

    assert "not from a run" in refused(capsys, "run", "B/recipe.yaml", "--output_dir", "B", *flags)
    assert contents(Path("B")).items() >= before.items()


def test_a_users_folder_with_a_later_stages_name_is_not_adopted(again, capsys):
    call(*again, "--second", "null", "--overwrite")
    put("A/second/notes.txt")

    assert "second is not from a run" in refused(capsys, *again, "--overwrite")
    assert Path("A/second/notes.txt").exists()


def test_a_stage_that_is_linked_from_another_run_is_not_deleted(again, capsys):
    Path("A/first").rename("elsewhere")
    Path("A/first").symlink_to(Path("elsewhere").resolve())

    assert "link" in refused(capsys, *again, *REDO)
    assert Path("elsewhere/final/model.safetensors").exists()


def test_an_edit_of_a_runs_own_recipe_is_noticed_and_kept(again, capsys):
    edited = "# Mine.\n" + Path("A/recipe.yaml").read_text().replace("learning_rate: 0.1", "learning_rate: 0.2")
    put("A/recipe.yaml", edited)
    command = ["run", "A/recipe.yaml", "--output_dir", "A"]

    assert "was 0.1, now 0.2" in refused(capsys, *command)
    assert "has been edited" in refused(capsys, *command, "--seed", 1, "--overwrite")
    call(*command, "--overwrite")
    assert Path("A/recipe.yaml").read_text() == edited


@pytest.mark.parametrize("has_receipts", [True, False])
def test_prepare_replaces_its_own_files_and_leaves_its_source(again, has_receipts, capsys):
    call("prepare", "toy", toy.write_raw(Path("raw")), "--output_dir", "P")
    if not has_receipts:
        as_the_first_release_left_it(Path("P"))
    put("P/raw/numbers.json", "[1, 2]")
    put("P/notes.txt")

    call("prepare", "toy", "P/raw", "--output_dir", "P", "--overwrite")

    assert load_from_disk("P")["train"]["x"] == [1, 2]
    assert Path("P/raw/numbers.json").exists() and Path("P/notes.txt").exists()
    assert "is the source" in refused(capsys, "prepare", "toy", "P", "--output_dir", "P", "--overwrite")


def test_a_folder_that_cannot_be_made_is_refused(again, capsys):
    put("file")

    assert "cannot be written" in refused(
        capsys, "prepare", "toy", toy.write_raw(Path("raw")), "--output_dir", "file/P"
    )


def test_prepare_leaves_a_users_own_saved_dataset(again, capsys):
    DatasetDict(train=Dataset.from_dict({"x": [1], "labels": [2], "mine": [3]})).save_to_disk("D")

    assert "nor data that" in refused(
        capsys, "prepare", "toy", toy.write_raw(Path("raw")), "--output_dir", "D", "--overwrite"
    )
    assert "mine" in load_from_disk("D")["train"].column_names


@pytest.mark.parametrize("output", ["in.txt", "./A/../in.txt", "link.txt", "A/model/hf_rlft.json", "A/results.json"])
def test_generate_does_not_replace_an_input(again, output, capsys):
    put("in.txt")
    Path("link.txt").symlink_to("in.txt")

    assert "is an input" in refused(capsys, "generate", "A", "in.txt", "--output", output)


def test_a_report_replaces_only_a_report(again, capsys):
    shutil.copytree("A", "B")
    call("report", "A", "B")
    call("report", "A", "B")
    put("comparison.html")
    put("A/report.html")

    assert "not from hf-rlft" in refused(capsys, "report", "A", "B")
    assert "not from hf-rlft" in refused(capsys, "report", "A")


FOLDERS = st.sampled_from(["A", "A", "A", "P", "B", "A/model", "A/first", "P/raw", "."])
NAMES = ["notes.txt", "README.md", "recipe.yaml", "results.json", "report.html", "metrics.jsonl", "config.json"]
NAMES += ["model/notes.txt", "model/README.md", "model/model.safetensors", "second/notes.txt", "first/README.md"]
NAMES += ["first/final/notes.txt", "first/checkpoint-2/notes.txt", "first/checkpoint-6/notes.txt", "train/notes.txt"]
FILES = st.builds("{}/{}".format, FOLDERS, st.sampled_from(NAMES))
RUN_FLAGS = [["--overwrite"]] * 3 + [["--seed", "1"], ["--first.max_steps", "6"], ["--second.max_steps", "2"]]
RUN_FLAGS += [["--second", "null"], ["--first.start_from", "A"], ["--data", "P"], ["--first.save_total_limit", "1"]]
RUN_FLAGS += [["--first.learning_rate", "1e30"], ["--split", "validation"], ["--push_to_hub", "user/repo"]]


def some(flags):
    return st.lists(st.sampled_from(flags), max_size=3).map(lambda chosen: [word for flag in chosen for word in flag])


def command(*parts):
    words = (st.just([part]) if isinstance(part, str) else part for part in parts)
    return st.tuples(*words).map(lambda own: [x for part in own for x in ([part] if isinstance(part, str) else part)])


ACTIONS = st.one_of(
    command("put", FILES),
    command("upload", st.sampled_from(["README.md", "data/train-00000-of-00001.parquet", "base/a", "notes.txt"])),
    command("run", st.sampled_from(["toy.yaml", "A/recipe.yaml"]), "--output_dir", FOLDERS, some(RUN_FLAGS)),
    command("run", "toy.yaml", "--output_dir", "A", "--overwrite", some(RUN_FLAGS)),
    command("prepare", "toy", st.sampled_from(["raw", "P", "P/raw"]), "--output_dir", FOLDERS, some([["--overwrite"]])),
    command("generate", "A", FILES, "--output", FILES),
    command("push", FOLDERS, "user/repo", some([["--public"]])),
)


@settings(max_examples=int(os.environ.get("HF_RLFT_TEST_SEQUENCES", 25)))
@given(first=st.lists(command("put", FILES), max_size=4), actions=st.lists(ACTIONS, min_size=3, max_size=6))
@example(
    [],
    [["prepare", "toy", "P/raw", "--output_dir", "P", "--overwrite"], ["upload", "base/a"], ["push", "A", "user/repo"]],
)
def test_no_commands_remove_or_change_a_file_that_we_did_not_write(again, toy_home, hub, first, actions):
    hub.repos.clear()
    hub.private.clear()
    with tempfile.TemporaryDirectory() as home, chdir(home):
        shutil.copytree(toy_home, home, dirs_exist_ok=True)
        call("prepare", "toy", "raw", "--output_dir", "P")
        mine = {path.resolve(): path.read_bytes() for path in (toy.write_raw(Path("P/raw")) / "numbers.json",)}
        uploaded = {}
        for number, (verb, *words) in enumerate(first + actions):
            if verb == "put":
                with suppress(OSError):
                    put(words[0], f"mine {number}")
                    mine[Path(words[0]).resolve()] = f"mine {number}".encode()
            elif verb == "upload":
                for repo in ("user/repo", "datasets/user/repo"):
                    if words[0] not in hub.repos.setdefault(repo, {}) or words[0] == "README.md":
                        hub.repos[repo][words[0]] = uploaded[repo, words[0]] = b"mine"
            else:
                with suppress(SystemExit):
                    call(verb, *words)
                    if verb == "generate" and Path(words[1]).resolve() != Path(words[3]).resolve():
                        mine[Path(words[3]).resolve()] = b"generated"
            assert {path: path.is_file() and path.read_bytes() for path in mine} == mine
            assert {(repo, name): hub.repos[repo].get(name) for repo, name in uploaded} == uploaded
