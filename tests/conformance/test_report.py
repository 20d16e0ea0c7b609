from hf_rlft.api import get_system
from tests.browser import look_at
from tests.conformance.runs import results, untimed_metrics


def test_the_report_shows_every_row_and_loads_in_a_browser_with_no_error(case, tmp_path):
    page = case.unbroken / "report.html"

    console, drawn = look_at(page, tmp_path)

    assert console == [] and drawn["curves"] > 0
    assert drawn["broken_images"] == drawn["scripts"] == drawn["overflow"] == 0
    text, rows = page.read_text(), list(results(case.unbroken)["results"])
    assert all(f"<th>{row}</th>" in text for row in rows)
    assert f"<figcaption>{list(case.recipe['stages'])[-1]}" in text, "the last stage has no samples"


def test_the_browser_does_notice_a_faulty_page(tmp_path):
    (page := tmp_path / "page.html").write_text("<img src='missing.png'><script>missing()</script>")

    console, drawn = look_at(page, tmp_path)

    assert console and drawn["broken_images"] == drawn["scripts"] == 1


def test_the_last_stage_logs_what_the_warning_signs_read(case):
    logged = {
        name
        for line in untimed_metrics(case.unbroken)
        if line["stage"] == [*case.recipe["stages"]][-1]
        for name in line
    }
    costs = {name.removesuffix("mean") for name in logged if name.startswith("costs/") and name.endswith("/mean")}

    assert logged >= {"reward", "reward_std", "entropy"} | {
        cost + kind for cost in costs for kind in ("limit", "multiplier")
    }
    assert (
        get_system(case.system).higher_is_better.keys()
        & results(case.unbroken)["results"][[*case.recipe["stages"]][-1]].keys()
    )
