import numpy as np
import pytest

from hf_rlft.errors import InputError
from hf_rlft.runs.results import summarize
from hf_rlft.runs.user_scores import UserScoreKeys, mean_scores, score_rows

HERE = "tests.runs.test_user_scores"
ROWS = {"prompts": ["a", "b"], "completions": ["x", "yyy"]}


def letters(completions):
    return [len(text) for text in completions]


async def progress(completions, trainer_state, log_metric, **columns):
    log_metric("anything", 1)
    return [trainer_state.global_step / trainer_state.max_steps, None]


def keys(stage, trusted=True, **named):
    config = UserScoreKeys(**named)
    config.stages, config.trusts_stages = {"rl": stage, "unmeasured": {"reward_funcs": ["no:such"]}}, trusted
    return config


def test_a_stages_own_functions_are_called_as_training_calls_them():
    stage = {
        "reward_funcs": ["built_in", f"{HERE}:letters"],
        "reward_options": {f"{HERE}:letters": {"columns": ["completions"]}},
        "costs": {f"{HERE}:progress": 0.5},
    }

    scores = score_rows(keys(stage).user_scorers(["sft", "rl"]), ROWS)

    np.testing.assert_equal(scores, {"reward_letters": [1, 3], "cost_progress": [1, np.nan]})


def test_a_saved_recipes_function_is_imported_only_if_the_user_names_it(caplog):
    stage = {"costs": {"no:such": 1, f"{HERE}:progress": 1}}

    assert list(keys(stage, trusted=False, costs=[f"{HERE}:progress"]).user_scorers(["rl"])) == ["cost_progress"]
    assert "no:such" in caplog.text and "--costs" in caplog.text


def test_two_functions_of_one_name_are_both_kept():
    scorers = keys({"reward_funcs": ["json:dumps", "marshal:dumps"]}).user_scorers(["rl"])

    assert list(scorers) == ["reward_json:dumps", "reward_marshal:dumps"]


def test_a_built_in_name_is_refused():
    with pytest.raises(InputError, match="module:function"):
        UserScoreKeys(reward_funcs=["foot"]).check_user_scorers()


@pytest.mark.parametrize("faulty", [lambda **_: 1 / 0, lambda **_: [1], lambda **_: [1, np.inf]])
def test_a_function_that_fails_is_named_and_the_others_are_measured(faulty, caplog):
    assert list(score_rows({"cost_bad": faulty, "cost_good": lambda **_: [0, 1]}, ROWS)) == ["cost_good"]
    assert "cost_bad is left out" in caplog.text


def test_scores_that_apply_to_other_rows_stay_paired_by_example():
    values, examples = np.arange(40.0).repeat(2), np.arange(40).repeat(2)
    before = mean_scores({"reward": np.where(np.arange(80) % 2, values, np.nan), "never": values * np.nan}, examples)
    after = mean_scores({"reward": values + 1, "never": values}, examples)

    row = summarize(after, before)

    assert row["reward"]["gain"] == {"value": 1, "low": 1, "high": 1, "n": 40}
    assert row["reward"]["high"] - row["reward"]["low"] > 5 and "gain" not in row["never"]
