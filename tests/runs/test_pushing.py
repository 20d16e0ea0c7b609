import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import hf_rlft
from hf_rlft.data.receipts import require_complete
from hf_rlft.data.storage import whole_folder
from hf_rlft.errors import InputError
from tests.runs import toy
from tests.test_cli import call, refused

RECORD = ".hf_rlft_pushed.json"


def stopped(capsys, *words):
    with pytest.raises(SystemExit) as error:
        call(*words)
    return error.value.code, capsys.readouterr().err


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_push_removes_what_the_last_one_left_and_nothing_else(again, hub, is_recorded):
    call(*again[:-1], "B", "--second.weights_name", "adapter_model", "--push_to_hub", "user/m")
    files = hub.repos["user/m"]
    files["data/mine.csv"] = b"mine"
    if not is_recorded:
        del files[RECORD]

    call("push", "A", "user/m")

    assert [name for name in files if name.endswith((".safetensors", ".csv"))] == ["data/mine.csv", "model.safetensors"]
    assert b"adapter_model" not in files["README.md"]


def test_a_file_that_was_edited_on_the_hub_is_neither_deleted_nor_replaced(again, hub, capsys):
    Path("A/model/LICENSE").write_text("One.")
    call("push", "A", "user/m")
    hub.repos["user/m"]["LICENSE"] = b"Another."

    assert "LICENSE" in refused(capsys, "push", "A", "user/m")
    Path("A/model/LICENSE").unlink()
    call("push", "A", "user/m")
    assert hub.repos["user/m"]["LICENSE"] == b"Another."


def test_a_model_that_has_lost_its_weights_is_not_pushed(again, hub, capsys):
    Path("A/model/model.safetensors").unlink()

    assert "is missing" in refused(capsys, "push", "A", "user/m")


def test_a_folder_whose_card_and_picture_were_deleted_is_still_complete(tmp_path):
    with whole_folder(tmp_path / "model") as folder:
        for name in ("README.md", "sample.gif", "config.json"):
            (folder / name).write_text("x")
    for name in ("README.md", "sample.gif"):
        (tmp_path / "model" / name).unlink()

    require_complete(tmp_path / "model", "")
    (tmp_path / "model/config.json").unlink()
    with pytest.raises(InputError, match="is missing"):
        require_complete(tmp_path / "model", "")


def test_a_card_that_was_written_on_the_hub_stays(again, hub, capsys):
    call("push", "A", "user/m")
    hub.repos["user/m"]["README.md"] += b"My own words."

    call("push", "A", "user/m")
    call("push", "A", "user/m")

    assert hub.repos["user/m"]["README.md"].endswith(b"My own words.") and "hf_rlft_card.md" in hub.repos["user/m"]


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json"])
def test_another_models_repository_is_refused(again, hub, name, capsys):
    hub.repos["user/m"] = {name: b"mine"}

    assert name in refused(capsys, "push", "A", "user/m")
    assert hub.repos["user/m"] == {name: b"mine"}


def test_nothing_private_goes_to_a_public_repository(again, hub, capsys):
    call("push", "A", "user/m", "--public")
    hub.repos["user/m"].clear()

    assert "is public" in refused(capsys, "push", "A", "user/m")
    assert "is public" in refused(capsys, *again[:-1], "B", "--push_to_hub", "user/m")
    assert not hub.repos["user/m"] and not Path("B").exists()


@pytest.mark.parametrize("path", ["/api/repos/create", "/auth-check/write"])
def test_write_access_is_tested_before_training(again, hub, path, capsys):
    hub.errors[path] = 403, "You have no rights in this organization"

    assert "no rights in this organization" in refused(capsys, *again[:-1], "B", "--push_to_hub", "org/m")
    assert not Path("B").exists()


def test_an_upload_error_keeps_its_reason_and_the_retry_its_flags(again, hub, capsys):
    hub.errors["/commit/main"] = 403, "Storage limit reached"
    status, message = stopped(capsys, "push", "A", "user/m", "--public")
    assert status == 1 and "403 Forbidden: Storage limit reached" in message and "user/m --public" in message

    hub.errors["/api/whoami-v2"] = 503, "Down for maintenance"
    status, message = stopped(capsys, "push", "A", "user/m")
    assert status == 1 and "not answering (503" in message and "token" not in message


def test_a_model_that_is_not_finite_is_not_pushed(again, hub, capsys):
    save_file({"weight": torch.tensor([torch.nan])}, "A/model/model.safetensors")

    assert stopped(capsys, "push", "A", "user/m")[0] == 3 and not hub.repos


def test_load_takes_a_revision_and_fetches_nothing_of_a_foreign_model(again, hub):
    call("push", "A", "user/m")
    hub.repos["user/foreign"] = {"config.json": b"{}", "model.safetensors": b"large"}
    hub.requests.clear()

    assert hf_rlft.load("user/m", revision="v1")["weight"] == hf_rlft.load("A")["weight"]
    assert not any("/main" in path for path in hub.requests) and any("/v1/" in path for path in hub.requests)
    with pytest.raises(InputError, match="not a model of hf-rlft"):
        hf_rlft.load("user/foreign")
    assert not any("foreign" in path and path.endswith(".safetensors") for path in hub.requests)
    with pytest.raises(InputError, match="only a Hub model"):
        hf_rlft.load("A", revision="v1")


def test_pushed_data_is_known_by_its_manifest_and_a_users_data_stays(again, hub, capsys):
    call("prepare", "toy", toy.write_raw(Path("raw")), "--output_dir", "P")
    files = hub.repos["datasets/user/d"] = {"data/mine.csv": b"mine"}

    call("push", "P", "user/d")

    assert files["data/mine.csv"] == b"mine"
    assert "prepared for toy" in refused(capsys, "prepare", "summarization", "user/d", "--output_dir", "Q")
    files["hf_rlft.json"] = json.dumps({"format_version": 99}).encode()
    assert "Upgrade" in refused(capsys, "prepare", "toy", "user/d", "--output_dir", "Q")
