import pytest

from hf_rlft import InputError
from hf_rlft.text import make_scorer

SOLUTION = '{"names": ["Ada", "Ben"], "n": 1}'


@pytest.mark.parametrize(
    ("answer", "exact", "match", "format"),
    [
        ('{"n":1.0,"names":["Ada","Ben"]}', 1, 1, 1),
        ('{"names": ["Ben", "Ada"], "n": 1}', 0, 1, 1),
        # Two of its three scalars are right, and one of its two kinds.
        ('{"names": ["Ada", "Ben"], "n": true}', 0, 2 / 3, 0.625),
        # A repeat counts once: 2 × 2 / (4 + 3).
        ('{"names": ["Ada", "Ada", "Ada"], "n": 1}', 0, 4 / 7, 1),
        ("[]", 0, 0, 0.25),
        ('{"names": ["Ada"', 0, 0, 0),
    ],
)
def test_scores_of_json(answer, exact, match, format):
    for completion in (answer, [{"role": "assistant", "content": answer}]):
        for name, expected in (("exact_match", exact), ("json_match", match), ("json_format", format)):
            assert make_scorer(name)(["p"], [completion], solution=[SOLUTION]) == [pytest.approx(expected)]


def test_scores_of_text():
    given = {
        "prompts": ["p"] * 3,
        "completions": [" Red tea\n", "red tea", "7"],
        "solution": ["Red tea", "Red hat", None],
    }

    assert make_scorer("exact_match")(**given) == [1, 0, None]
    assert make_scorer("word_recall")(**given) == [1, 0.5, None]
    assert make_scorer("words")(**given) == [2, 2, 1]


def test_trls_rewards_read_plain_text_and_take_arguments():
    overlong = make_scorer("get_soft_overlong_punishment", arguments={"max_completion_len": 4, "soft_punish_cache": 2})

    assert make_scorer("think_format_reward")(["p"] * 2, ["<think>a</think>b", "b"]) == [1, 0]
    assert overlong(["p"] * 2, ["", ""], completion_ids=[[1] * 2, [1] * 3]) == [0, -0.5]
    with pytest.raises(InputError, match="max_completion_len"):
        make_scorer("get_soft_overlong_punishment")
