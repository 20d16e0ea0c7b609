import pytest

from hf_rlft.cli.arguments import parse_args


@pytest.mark.parametrize(
    "words",
    [
        ["mine.yaml", "--output_dir", "out", "--grpo.beta", "-1e-3", "--note", "a b", "--push_to_hub"],
        ["--grpo.beta", "-1e-3", "--note=a b", "mine.yaml", "--push_to_hub", "--output-dir=out"],
    ],
)
def test_settings_may_stand_anywhere(words):
    args = parse_args(["run", *words])

    assert (args.recipe, args.output_dir.name) == ("mine.yaml", "out")
    assert args.settings == {"grpo.beta": "-1e-3", "note": "a b", "push_to_hub": "true"}


def test_a_declared_flag_may_be_shortened():
    args = parse_args(["generate", "model", "--out", "a.gif", "--duration", "3", "--", "--input"])

    assert (args.output.name, args.input, args.settings) == ("a.gif", "--input", {"duration": "3"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "mine.yaml", "--output_dir", "out", "--grpo.reward_weights", "1", "2"], "'2' follows no flag"),
        (["push", "folder", "user/name", "--seed", "1"], "unrecognized arguments: --seed 1"),
    ],
)
def test_a_stray_word_exits_2(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_args(words)

    assert message in capsys.readouterr().err
