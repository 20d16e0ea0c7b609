import pytest
import torch

from tests.launching import launch
from tests.trainers.on_processes import train


@pytest.mark.parametrize("config", ["multi_cpu", "deepspeed_zero2", "deepspeed_zero3"])
def test_two_processes_give_the_update_of_one_with_twice_the_batch(config, tmp_path):
    if config != "multi_cpu":
        pytest.importorskip("deepspeed")
    launch(config, "tests.trainers.on_processes", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    alone = train(tmp_path, batch_size=8)

    assert (first["world_size"], first["deepspeed"]) == (2, config != "multi_cpu")
    assert torch.equal(first["change"], second["change"])
    assert (first["change"] - alone["change"]).norm() < 1e-4 * alone["change"].norm()
    assert first["multipliers"] == second["multipliers"] == alone["multipliers"] != [0]
    assert first["advantages"].all() and not second["advantages"].any()
    assert first["counted"] == second["counted"] == [5 * 4, 5]
    # Under ZeRO-3 TRL samples, from generators that it seeds by process itself.
    assert first["sampled"] != second["sampled"] or config == "deepspeed_zero3"
