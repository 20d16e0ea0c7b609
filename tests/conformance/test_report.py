from tests.browser import look_at
from tests.conformance.runs import results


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
