import json

import pytest

from hf_rlft.cli import main
from tests.conformance.runs import results, without_samples

MODULE = "tests.conformance.user_functions"
# The stage's key that names the function, its metric, and the system's own metric that it must equal.
FUNCTIONS = {
    "motion": ("costs", "frames", "cost_frames", "length"),
    "summarization": ("reward_funcs", "words", "reward_words", "words"),
    "dialog": ("costs", "novel", "cost_novel", "novel_questions"),
    "geo": ("reward", "arrival", "reward_arrival", "success_ratio"),
}


@pytest.mark.parametrize("system", FUNCTIONS)
def test_a_users_function_is_measured_before_and_after_rl(system, cases, tmp_path, capsys):
    case, (key, name, metric, same_as) = cases(system), FUNCTIONS[system]
    *_, before, after = case.recipe["stages"]
    function = f"{MODULE}:{name}"
    value = {"costs": {function: 0.5}, "reward_funcs": [function], "reward": function}[key]
    brief = [word for stage in case.recipe["stages"] for word in (f"--{stage}.max_steps", 1)]

    with without_samples():
        main(case.command(tmp_path, f"--{after}.{key}", json.dumps(value), *brief))

    rows = results(tmp_path)["results"]
    for row in (before, after):
        assert rows[row][metric]["value"] == pytest.approx(rows[row][same_as]["value"], abs=1e-4)
    assert rows[after][metric]["gain"] == pytest.approx(rows[after][same_as]["gain"], abs=1e-4)
    if system == "geo":
        for flags in ([], ["--reward_funcs", json.dumps([function])]):
            capsys.readouterr()
            main(["evaluate", str(tmp_path), *flags])
            assert (metric in json.loads(capsys.readouterr().out)["results"][after]) == bool(flags)
