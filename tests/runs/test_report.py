import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.cli import main
from hf_rlft.runs.report import is_report
from hf_rlft.runs.report.charts import make_charts
from hf_rlft.runs.report.signs import warning_signs
from hf_rlft.runs.summary import base_model, judge
from hf_rlft.runs.system import Metric
from hf_rlft.runs.timing import read_timings
from tests.browser import look_at
from tests.runs import toy
from tests.test_cli import call

HEALTHY = {
    "reward": [0.1, 0.2, 0.3, 0.4],
    "rewards/style/mean": [0.1, 0.2, 0.3, 0.4],
    "rewards/style/std": [0.0, 0.1, 0.0, 0.0],
    "costs/slip/mean": [0.9, 0.4, 0.5, 0.55],
    "costs/slip/limit": [0.5] * 4,
    "entropy": [2.0, 1.0, 0.5, 0.3],
    "eval_fid": [1.0, 1.1, 1.0, 1.2],
}


def curves(values):
    return {name: list(enumerate(own, start=1)) for name, own in values.items()}


def signs(changes, gain=None):
    row = {"fid": {"gain": dict(zip(("low", "value", "high"), gain, strict=True))}} if gain else {}
    return warning_signs({"rl": curves(HEALTHY | changes)}, {"rl": row}, {"fid": False})


@pytest.mark.parametrize(
    ("changes", "gain"),
    [
        ({}, None),
        ({}, (-0.1, 0.1, 0.3)),
        ({}, (-0.3, -0.2, -0.1)),
        ({"costs/slip/mean": [0.1, 0.4, 0.6, 0.9], "costs/slip/at_least": [0.5] * 4}, None),
        ({"reward": [0.4, 0.3, 0.2, 0.1]}, (0.1, 0.2, 0.3)),
        ({"entropy": [1.0, -1.0, -3.0, -4.0]}, None),
    ],
)
def test_a_run_without_the_signs_gets_no_warning(changes, gain):
    assert signs(changes, gain) == []


@pytest.mark.parametrize(
    ("changes", "gain", "words"),
    [
        ({"costs/slip/at_least": [0.8] * 4}, None, "'slip' is below its limit of 0.8 or more"),
        ({"rewards/style/std": [0.0] * 4}, None, "rl: The reward 'style' never varied"),
        ({"costs/slip/mean": [0.9, 0.7, 0.6, 0.51]}, None, "'slip' never met its limit of 0.5: it ends at 0.51"),
        ({"costs/slip/mean": [0.4, 0.4, 0.6, 0.9]}, None, "'slip' is above its limit"),
        ({"entropy": [2.0, 1.0, 0.2, 0.01]}, None, "collapsed from 2 to 0.01"),
        ({}, (0.1, 0.2, 0.3), "`fid` got worse, +0.200 [+0.100, +0.300]"),
        ({"eval_fid": [1.0, 1.1, 1.2, 1.3]}, None, "`fid` got worse, from 1 to 1.3"),
    ],
)
def test_each_sign_of_a_failing_run_is_named(changes, gain, words):
    (sign,) = signs(changes, gain)

    assert words in sign


def test_a_cost_is_drawn_against_its_limit_on_one_scale():
    (chart,) = make_charts([curves({"costs/slip/mean": [1.0, 0.5], "costs/slip/limit": [0.5, 0.5]})], [])
    cost, limit = chart.lines

    assert (chart.title, chart.is_main, limit.kind) == ("costs/slip", True, "limit")
    assert cost.points[0][1] < cost.points[1][1] == limit.points[0][1]


@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=600))
def test_any_curve_stays_inside_its_picture_with_distinct_ticks(values):
    (chart,) = make_charts([curves({"loss": values})], [])

    assert all(0 <= x <= 320 and 0 <= y <= 170 for x, y in chart.lines[0].points)
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) > 1


def write_run(folder, rate, value=None, system="geo"):
    folder.mkdir()
    recipe = {"format_version": 1, "system": system, "split": "test", "stages": {"ppo": {"learning_rate": rate}}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump({**recipe, "note": "<b>mine</b>"}))
    lines = [{"stage": "ppo", "step": step, "reward": step * rate} for step in (1, 2)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if value is not None:
        results = {"ppo": {"success_ratio": {"value": value, "low": 0, "high": 1, "n": 4}}}
        (folder / "results.json").write_text(json.dumps({"format_version": 1, "results": results}))
    return str(folder)


def test_runs_are_compared_by_settings_results_and_curves_even_if_one_is_unfinished(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs = [
        write_run(tmp_path / "a", 0.25, 0.625),
        write_run(tmp_path / "<i>b", 0.5, 0.875),
        write_run(tmp_path / "c", 2),
    ]

    main(["report", *runs])

    page = (tmp_path / capsys.readouterr().out.strip()).read_text()
    assert all(words in page for words in ("ppo.learning_rate", "0.625", "0.875", "c has no results yet"))
    assert page.count("<polyline") == 3 and "<i>" not in page and "<b>mine" not in page
    assert "Not recorded" in page and is_report(tmp_path / "comparison.html")


def test_runs_of_two_systems_are_not_compared(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", write_run(tmp_path / "a", 1), write_run(tmp_path / "b", 1, system="motion")])

    assert "geo and motion" in capsys.readouterr().err


def test_a_check_that_every_sample_passes_is_no_warning_unless_nothing_else_is_rewarded():
    passed = {"rewards/format/mean": [1.0] * 4, "rewards/format/std": [0.0] * 4}
    alone = {**passed, "reward": [1.0] * 4, "reward_std": [0.0] * 4}

    assert len(warning_signs({"rl": curves(HEALTHY | passed)}, {}, {})) == 1
    assert warning_signs({"rl": curves(HEALTHY | passed)}, {}, {}, checks=["format"]) == []
    assert "never varied" in warning_signs({"rl": curves(alone)}, {}, {}, checks=["format"])[0]


METRICS = {
    "score": Metric("higher", "A score.", is_main=True),
    "error": Metric("lower", "An error."),
    "size": Metric(None, "A size."),
    "score_over_luck": Metric("higher", "A difference.", rival="luck"),
    "METRIC_at_NUMBER": Metric(None, "`METRIC` at NUMBER.", is_detail=True),
}
SYSTEM = replace(toy.SYSTEM, metrics=METRICS, rows={"NAME_tuned": "`NAME`, tuned."})


def cell(value, gain=None, spread=0.1):
    own = {"value": value, "low": value - spread, "high": value + spread, "n": 90}
    return own if gain is None else own | {"gain": cell(gain, spread=spread)}


def verdict_of(before, after, **logged):
    """Return the headline, and the items of each finding by its label."""
    results = {"first": {name: cell(value) for name, value in before.items()}}
    results["second"] = {name: cell(x, x - before[name] if name in before else None) for name, x in after.items()}
    verdict = judge(results, [{"stage": "second", "reward": 1, **logged}], SYSTEM, {"first": {}, "second": {}})
    return verdict.headline, {finding.label: finding.items for finding in verdict.findings}


def test_a_family_of_metrics_takes_its_words_and_its_direction_from_the_name():
    assert SYSTEM.metric("error_at_3") == Metric("lower", "`error` at 3.", is_detail=True)
    assert SYSTEM.metric("cost_NAME_x").meaning == "The mean of the cost `NAME_x`."
    assert SYSTEM.metric("unknown_at_3") == Metric(None, "") and SYSTEM.row_meaning("sft_tuned") == "`sft`, tuned."
    assert SYSTEM.higher_is_better == {"score": True}
    assert replace(toy.SYSTEM, higher_is_better={"slope": False}).metric("slope").better == "lower"


def test_the_verdict_sorts_gains_by_their_interval_and_their_metrics_direction():
    before = {"error": 1, "score": 1, "size": 1, "reward_x": 1, "error_at_3": 1}
    after = {"error": 2, "score": 2, "size": 2, "reward_x": 1.05, "error_at_3": 2, "score_over_luck": 0.05}

    headline, found = verdict_of(before, after)

    assert headline == (
        "Compared with `first`, RL (`second`) improved 1 metric and made 1 worse. Another 1 did not move. "
        "It does not clearly beat `luck`."
    )
    assert found == {
        "Improved": ["`score` from 1.000 to 2.000"],
        "Got worse": ["`error` from 1.000 to 2.000"],
        "Did not move": ["`reward_x`"],
        "Also changed": ["`size` from 1.000 to 2.000"],
        "No clear difference from `luck`": ["`score` +0.050 [-0.050, +0.150]"],
    }


@pytest.mark.parametrize(
    ("bound", "held_out", "label"),
    [
        ("limit", {"cost_x": 0.5}, "Limits held"),
        ("limit", {"cost_x": 0.55}, "Limits in doubt"),
        ("limit", {"cost_x": 0.7}, "Limits not held"),
        ("limit", {"x": 0.7}, "Limits not held"),
        ("limit", {}, "Limits held"),
        ("at_least", {"cost_x": 0.7}, "Limits held"),
        ("at_least", {}, "Limits not held"),
    ],
)
def test_a_limit_is_judged_on_held_out_data_or_else_at_the_end_of_training(bound, held_out, label):
    _, found = verdict_of({"cost_x": 0}, held_out, **{f"costs/x/{bound}": 0.5, "costs/x/mean": 0.4})

    assert [name for name in found if name.startswith("Limits")] == [label]
    assert ("Improved" in found) == (bound == "at_least" and bool(held_out))


def test_a_resumed_stage_adds_to_its_time_and_a_redone_stage_starts_afresh(again):
    first = read_timings(path := Path("A/.hf_rlft_timing.json"))["second"]
    stored = {"second": vars(first) | {"seconds": 600, "hardware": ["An abacus"]}}
    path.write_text(json.dumps({"format_version": 1, "stages": stored}))

    call(*again, "--second.max_steps", 6)
    resumed, page = read_timings(path)["second"], Path("A/report.html").read_text()
    call(*again, "--overwrite")

    assert 600 < resumed.seconds < 700 and resumed.steps == 6 and resumed.hardware == ["An abacus", *first.hardware]
    assert "At least 1" in page and "A part was not recorded" in page
    assert read_timings(path)["second"].seconds < 100


def test_the_command_in_the_report_repeats_the_run(again):
    shutil.move("A", home := Path("it's mine"))
    call("report", home)
    quoted = re.search("<pre>(.*)</pre>", (home / "report.html").read_text())[1]

    call(*shlex.split(quoted.replace("&#39;", "'").replace("&#34;", '"'))[1:])

    assert toy.weights(Path("it's mine-again/model")) == toy.weights(home / "model")


@pytest.mark.exhaustive
def test_long_names_and_wide_tables_are_not_cut_off(tmp_path):
    runs = [write_run(tmp_path / (letter * 70), number / 4, 12345.678) for number, letter in enumerate("abcdefghi", 1)]

    main(["report", *runs, "--output", str(page := tmp_path / "page.html")])

    assert look_at(page, tmp_path)[1]["cut_off"] == {}


def test_a_card_judges_its_own_stage_and_unlogged_limits_are_not_passed_over():
    cell = {"value": 1.0, "low": 0.0, "high": 2.0, "n": 2}
    results, stages = {"first": {"x": cell}, "second": {"x": cell}}, {"first": {}, "second": {"costs": {"y": 1}}}
    records = [{"stage": "first", "reward": 1}]

    assert judge(results, records, SYSTEM, stages).stage == "first"
    verdict = judge(results, records, SYSTEM, stages, only="second")
    assert verdict.stage == "second" and "limits are not judged" in verdict.headline


@pytest.mark.parametrize("examples", [2, 19, 20])
def test_a_verdict_on_few_examples_says_that_it_may_be_chance(examples):
    cell = {"value": 1.0, "low": 0.9, "high": 1.1, "n": examples}
    results = {"first": {"x": cell | {"value": 0.0}}, "second": {"x": cell | {"gain": cell}}}

    verdict = judge(results, [], SYSTEM, {"first": {}, "second": {}})

    assert (f"number only {examples}." in verdict.headline) == (examples < 20)


def test_the_base_model_is_the_last_one_that_a_stage_names(tmp_path):
    stages = {"first": {"model_name_or_path": "a/x"}, "second": {"model_name_or_path": "b/y"}}

    assert base_model(stages, SYSTEM, tmp_path) == "b/y"
    assert base_model(stages | {"second": {}}, SYSTEM, tmp_path) == "a/x"


def test_a_stage_shorter_than_its_logging_steps_logs_its_last_and_the_terminal_gets_the_verdict(again, capsys):
    call(*again, "--second.logging_steps", 500, "--second.max_steps", 3, "--overwrite")

    lines = map(json.loads, Path("A/metrics.jsonl").read_text().splitlines())
    assert [line["step"] for line in lines if line["stage"] == "second" and "loss" in line] == [3]
    assert "stage `second`" in capsys.readouterr().err


def test_an_empty_log_is_no_all_clear(again):
    Path("A/metrics.jsonl").write_text("")

    call("report", "A")

    assert "Not checked, since no step was logged" in Path("A/report.html").read_text()
