import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hf_rlft.cli import main
from hf_rlft.runs.report.charts import make_charts
from hf_rlft.runs.report.signs import warning_signs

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
        ({"costs/slip/at_least": [0.8] * 4}, None, "'slip' is below its limit of 0.8"),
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
