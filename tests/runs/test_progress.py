import io
from functools import partial

import pytest
from tqdm import tqdm
from transformers import TrainerState

from hf_rlft.runs import processes as progress
from hf_rlft.runs.metrics import StageProgress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(("rank", "delay", "is_shown"), [("0", 0, True), ("1", 0, False), ("0", 3600, False)])
def test_only_the_first_process_shows_a_bar_and_only_for_a_long_step(rank, delay, is_shown, monkeypatch):
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", delay)
    monkeypatch.setenv("RANK", rank)

    assert list(progress.track("abc", "Reading")) == ["a", "b", "c"]
    assert ("Reading" in terminal.getvalue() and "0/3" in terminal.getvalue()) == is_shown


def test_a_stage_starts_where_bars_are_turned_off(monkeypatch):
    """As with `TQDM_DISABLE=1`, under which a bar has no file."""
    monkeypatch.setattr("hf_rlft.runs.metrics.tqdm", partial(tqdm, disable=True))

    (bar := StageProgress("sft")).on_train_begin(None, TrainerState(max_steps=1), None)

    assert bar.training_bar.disable


def test_a_log_gets_no_bar_without_its_stage_name(capsys):
    (bar := StageProgress("sft")).on_train_begin(None, TrainerState(max_steps=1), None)
    bar.close()

    drawn = capsys.readouterr().err.strip().splitlines()
    assert {line.split(":")[0] for line in drawn} == {"sft"}
