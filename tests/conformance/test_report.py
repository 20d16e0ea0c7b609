import re

from huggingface_hub import ModelCard

from hf_rlft.api import get_system
from hf_rlft.runs.card import MODEL_PLACEHOLDER
from tests.browser import look_at
from tests.conformance.runs import results, untimed_metrics


def test_the_report_shows_every_row_and_loads_in_a_browser_with_nothing_cut_off(case, tmp_path):
    page, last = case.unbroken / "report.html", list(case.recipe["stages"])[-1]

    console, drawn = look_at(page, tmp_path)

    assert console == [] and drawn["curves"] > 0 and drawn["cut_off"] == {}
    assert drawn["broken_images"] == drawn["scripts"] == 0
    text, rows = page.read_text(), list(results(case.unbroken)["results"])
    assert all(f'<small class="name">{row}</small>' in text for row in rows)
    assert re.search(rf'class="headline">Compared with <code>\w+</code>, RL \(<code>{last}<', text)
    assert f"<figcaption>{last}" in text, "the last stage has no samples"
    assert "Not recorded" not in text


def test_the_browser_does_notice_a_faulty_page(tmp_path):
    (page := tmp_path / "page.html").write_text(
        "<img src='missing.png'><script>missing()</script>"
        "<div style='overflow-x: auto'><p style='width: 1300px'>scrolled</p></div>"
        "<details><summary></summary><p style='overflow: hidden; height: 5px; max-width: 9px'>clipped</p></details>"
    )

    console, drawn = look_at(page, tmp_path)

    assert console and drawn["broken_images"] == drawn["scripts"] == 1
    assert "div: scrolled" in drawn["cut_off"]["400"] and "div: scrolled" in drawn["cut_off"]["1200"]
    assert drawn["cut_off"]["1600"] == ["p: clipped"]


def test_every_row_and_every_metric_has_a_meaning(case):
    system, rows = get_system(case.system), results(case.unbroken)["results"]

    assert [row for row in rows if not system.row_meaning(row)] == []
    assert [name for row in rows.values() for name in row if not system.metric(name).meaning] == []
    assert all(system.row_meaning(name) for name, stage in system.stages.items() if stage.makes_model)


def test_the_card_has_a_sample_metadata_and_a_snippet_that_gives_that_sample(case, tmp_path, monkeypatch, capsys):
    model, last = case.unbroken / "model", list(case.recipe["stages"])[-1]
    card = ModelCard.load(model / "README.md")
    snippet = re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()

    exec(snippet.replace(MODEL_PLACEHOLDER, str(model)), {})

    if picture := re.search(r"!\[.*\]\((.*)\)", card.text):
        assert (model / picture[1]).stat().st_size
        assert all(made.read_bytes() == (model / picture[1]).read_bytes() for made in tmp_path.iterdir())
    else:
        assert f"```text\n{capsys.readouterr().out}```" in card.text
    stated = {result.metric_type: result.metric_value for result in card.data.eval_results}
    measured = {name: cell["value"] for name, cell in results(case.unbroken)["results"][last].items()}
    assert card.data.pipeline_tag and stated and stated.items() <= measured.items()
    assert str(case.path.parent) not in str(card)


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
