"""Divergence, damage and extension in every system. `tests/runs` has the details, on a toy."""

import re
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

from hf_rlft.data.receipts import is_first_release_name, our_files
from tests.conformance.runs import final_weights, untimed_metrics, without_samples
from tests.test_cli import call, refused


@pytest.fixture
def copy(case, tmp_path):
    folder = shutil.copytree(case.unbroken, tmp_path / "run")
    with without_samples():
        yield folder


def test_the_files_of_a_run_are_known_without_their_receipts(case):
    """The first release wrote none, and its runs are still redone whole."""
    folders = [case.unbroken / "model", *case.unbroken.glob("*/final"), *case.unbroken.glob("*/checkpoint-*")]
    names = {name for folder in folders for name in our_files(folder)}

    later = {Path(name).name for name in names if not is_first_release_name(name)}
    # No run of the first release had these, so one that is on no receipt is the user's.
    assert "progress.json" in names
    assert all(re.match(r"(grammar|round-\d|policy_gradient|sample)\.", name) for name in later), later


def test_every_stage_stops_when_it_diverges(case, copy, capsys):
    (notes := copy / "model/notes.txt").write_text("mine")
    settings = []
    for stage in reversed(case.recipe["stages"]):
        settings += [f"--{stage}.learning_rate", 1e12]
        with pytest.raises(SystemExit, match="3"):
            call(*case.command(copy, *settings, "--overwrite"))

        assert f"hf-rlft: {stage} diverged at step" in capsys.readouterr().err
        assert not (copy / stage / "final").exists() and not (copy / "results.json").exists()
    assert notes.read_text() == "mine" and "no model yet" in refused(capsys, "generate", copy, case.example[0])


def test_a_run_goes_on_past_a_damaged_checkpoint_and_then_for_longer(case, copy, capsys):
    stage = list(case.recipe["stages"])[-1]
    shutil.rmtree(copy / stage / "final")
    last = copy / stage / "checkpoint-5"
    (lost := last / "multipliers.json" if (last / "multipliers.json").exists() else last / "optimizer.pt").unlink()

    call(*case.command(copy))

    assert f"{lost} is missing" in capsys.readouterr().err
    assert_close(final_weights(copy), final_weights(case.unbroken), atol=0, rtol=0)

    call(*case.command(copy, f"--{stage}.max_steps", 6, f"--{stage}.logging_steps", 1))

    assert f"{stage}: extended from 5 to 6 steps" in capsys.readouterr().err
    lines = untimed_metrics(copy)
    assert lines[: len(before := untimed_metrics(case.unbroken))] == before
    assert [line["learning_rate"] > 0 for line in lines[len(before) :] if "learning_rate" in line] == [True]
    assert_close(final_weights(copy / "earlier-1", stage), final_weights(case.unbroken, stage), atol=0, rtol=0)


def test_a_stage_of_no_steps_trains_nothing_or_is_refused(case, copy, capsys):
    stage = list(case.recipe["stages"])[-1]
    command = case.command(copy, f"--{stage}.max_steps", 0, "--overwrite")
    if case.system in ("geo", "online_dt"):
        assert "at least 1" in refused(capsys, *command)
        return

    call(*command)

    assert not list((copy / stage).glob("checkpoint-*")) and (copy / "report.html").exists()
    assert not [line for line in untimed_metrics(copy) if line["stage"] == stage and line["step"]]
