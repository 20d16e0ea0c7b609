import pytest
import yaml

from hf_rlft.data.yaml_files import parse_yaml
from hf_rlft.errors import InputError
from hf_rlft.motion.data.joint_names import read_joint_map
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.recipe import read_recipe

CLEAN = (
    "system: motion\nseed: 10\nstages:\n  sft:\n    max_steps: 3\n    costs:\n      Mine: 1\nprepare:\n  mirror: true\n"
)


@pytest.fixture
def read(tmp_path):
    def read(text, reader=read_recipe, **flags):
        (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
        return reader(str(tmp_path / "mine.yaml"), flags) if flags else reader(str(tmp_path / "mine.yaml"))

    return read


def bomb(use):
    return "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {use.format(f'*a{n}, ' * 9)}\n" for n in range(20))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("10", "010"),
        CLEAN.replace("stages", "Stages").replace("sft", "SFT").replace("max_s", "Max_S").replace("mirror", "Mirror"),
    ],
    ids=["no-break spaces", "leading zero", "letter case"],
)
def test_a_recipe_reads_alike_however_it_was_typed(read, text):
    assert read(text) == read(CLEAN)


def test_a_users_own_names_keep_their_case(read):
    recipe = read(CLEAN, **{"SFT.Costs.Other": 2})

    assert recipe.stages == {"sft": {"max_steps": 3, "costs": {"Mine": 1, "Other": 2}}}
    with pytest.raises(InputError, match="'seed' is set twice"):
        read(CLEAN + "Seed: 2")


def test_a_time_is_not_a_number_in_base_sixty():
    assert parse_yaml("[1:30, 1:30.5, 0x10, 1_000, -1.5]", "") == ["1:30", "1:30.5", 16, 1000, -1.5]


@pytest.mark.parametrize("reader", [read_recipe, read_joint_map])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(bomb("[{}]"), "aliases written out", id="aliases"),
        pytest.param(bomb("{{<<: [{}]}}"), "aliases written out", id="merges"),
        pytest.param(f"a: &a {'x' * 2000}\nb: [{'*a, ' * 600}]", "aliases written out", id="long text"),
        pytest.param("a: &a [*a]", "inside its own anchor", id="loop"),
        pytest.param("a: " + "[" * 50 + "]" * 50, "line 1: values are nested more than 50", id="deep"),
        pytest.param("- " * 5000, "nested more than 50", id="very deep"),
        pytest.param("#" * 300_000, "larger than 256 KiB", id="large"),
        ("a: 1\nb: \x1b[0m", "line 2: holds the control character"),
        ("a: &a {b: 1}\nc:\n  <<: *a\n  d: 1\n  d: 2", "line 5: 'd' is set twice"),
        ("Head: a\nHead: b", "line 2: 'Head' is set twice"),
    ],
)
def test_yaml_past_a_limit_or_beyond_reading_is_refused(read, reader, text, message):
    with pytest.raises(InputError, match=rf"mine\.yaml.*{message}"):
        read(text, reader)


@pytest.mark.parametrize("text", ["a: !!bool maybe", "a: !!int x", "a: !!map [1]", "a: 1\n---\nb: 2", "a: {[[b]]: c}"])
def test_what_a_recipe_cannot_hold_is_refused(read, text):
    with pytest.raises(InputError, match=r"mine\.yaml"):
        read(text)


def test_what_a_run_records_reads_back(tmp_path):
    names = ["0819", "2025-01-31", "no", "1:30", "010"]
    record = {"format_version": 1, "data_fingerprint": "1234567e12345678", "names": names, "learning_rate": 1e-5}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(record))

    assert RunFolder(tmp_path).recorded() == record
    assert parse_yaml("2025-01-31", "") == "2025-01-31"


def test_a_joints_name_is_text_whatever_it_looks_like(read):
    assert read("Head: 010\nLeftHand: null", read_joint_map) == {"Head": "010", "LeftHand": "null"}
