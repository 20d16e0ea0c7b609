import re
import shutil
import signal

import pytest
from filelock import FileLock
from torch.testing import assert_close

from hf_rlft.cli import main
from tests.conformance import mishaps
from tests.conformance.conftest import in_make_test, leaving_to_test_all
from tests.conformance.runs import final_weights, results, untimed_metrics, without_samples

# The core handles these for every system alike, and the kills show that each system resumes.
for_the_quicker_systems = pytest.mark.parametrize(
    "name", leaving_to_test_all("motion_captioning", "motion", "dialog", "summarization"), indirect=True
)


def survive(case, mishap, scratch, statuses):
    """Give the same command until it finishes, and require the unbroken run. Returns what each early end printed."""
    folder, messages = scratch / "run", []
    while (life := mishaps.live(case.command(folder), mishap, scratch))[0] != 0:
        assert life[0] in statuses and "Traceback" not in life[1] and len(messages) < 60, life
        messages.append(life[1])
        for checkpoint in folder.glob("*/checkpoint-*"):
            assert (checkpoint / "trainer_state.json").exists() and (checkpoint / "progress.json").exists()

    assert_close(final_weights(folder), final_weights(case.unbroken), atol=0, rtol=0)
    assert untimed_metrics(folder) == untimed_metrics(case.unbroken)
    assert results(folder) == results(case.unbroken)
    saved = {}
    for event in mishaps.history(scratch):
        if found := re.fullmatch(r"named (\w+)/checkpoint-(\d+)", event):
            saved[found[1]] = int(found[2])
        elif found := re.fullmatch(r"log (\w+) (\d+)", event):
            assert int(found[2]) > saved.get(found[1], -1), "work before a checkpoint was done again"
    assert all(len(list((folder / stage).glob("checkpoint-*"))) <= 2 for stage in case.recipe["stages"])
    return messages


@in_make_test("motion", "online_dt", "dialog")
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(case, tmp_path):
    deaths = survive(case, mishaps.kill, tmp_path, {-signal.SIGKILL})

    assert len(deaths) >= 5 * len(case.recipe["stages"])


@for_the_quicker_systems
def test_sigterm_and_ctrl_c_save_and_exit(case, tmp_path):
    stops = survive(case, mishaps.interrupt, tmp_path, {128 + signal.SIGTERM, 128 + signal.SIGINT})

    assert len(stops) == 2 * len(case.recipe["stages"])
    assert all("Saved at step" in message for message in stops)


@for_the_quicker_systems
def test_a_full_disk_leaves_the_last_checkpoint_good(case, tmp_path):
    stops = survive(case, mishaps.fill_disk, tmp_path, {1})

    assert len(stops) == len(case.recipe["stages"])
    assert all("disk" in message for message in stops)


def test_a_busy_folder_is_refused(case, tmp_path, capsys):
    folder = shutil.copytree(case.unbroken, tmp_path / "run")

    with FileLock(folder / ".lock"), pytest.raises(SystemExit, match="2"):
        main(case.command(folder))

    assert "busy" in capsys.readouterr().err


@in_make_test("motion", "geo")
def test_report_to_reaches_tensorboard_from_every_stage(case, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    with without_samples():
        main(case.command(tmp_path, "--report_to", "tensorboard"))

    for stage in case.recipe["stages"]:
        (path,) = (tmp_path / stage).rglob("events.out.tfevents.*")
        logged = [line["loss"] for line in untimed_metrics(tmp_path) if line["stage"] == stage and "loss" in line]
        assert [
            point.value for point in events.EventAccumulator(str(path)).Reload().Scalars("train/loss")
        ] == pytest.approx(logged)
