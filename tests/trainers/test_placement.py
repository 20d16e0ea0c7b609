"""Models that are compiled, split over devices, or too large to gather."""

import pytest
import torch
from accelerate import dispatch_model
from torch.testing import assert_close

from hf_rlft import Grammar, GRPOTrainer, PPOTrainer
from hf_rlft.trainers import sharding
from tests import tiny
from tests.trainers.setups import logged, make_trainer


def trained(trainer):
    trainer.train()
    return torch.cat([x.detach().cpu().flatten() for x in trainer.model.parameters() if x.requires_grad])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_torch_compile_keeps_the_fast_path_and_compiles_once_for_every_length(checkpointing, tmp_path):
    graphs = []
    torch.compiler.reset()
    settings = {"max_steps": 4, "activation_checkpointing": checkpointing}
    compiled = make_trainer(tmp_path, settings | {"torch_compile_backend": "eager"}, model=tiny.with_lora(tiny.model()))
    compiled.rollouts.regions.__init__(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)

    found = trained(compiled)

    assert_close(found, trained(make_trainer(tmp_path, settings, model=tiny.with_lora(tiny.model()))))
    assert compiled.rollouts.fallbacks == {}
    # The MLP, and the norm with and without a gradient to its input.
    assert 2 <= len(graphs) <= 4


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [GRPOTrainer, PPOTrainer])
def test_a_model_split_by_a_device_map_trains_as_a_whole_one(kind, device, tmp_path):
    def trainer(model):
        grammar = Grammar(tiny.tokenizer(), [(range(3, 20), 1, 6)])
        settings = {"use_cpu": False, "beta": 0.1, "fast_path": False, "generation_kwargs": {"do_sample": False}}
        return make_trainer(tmp_path, settings, kind, model=tiny.with_lora(model), grammar=grammar, reward_funcs=by_row)

    def by_row(completions, **columns):
        return [float(row % 3) for row in range(len(completions))]

    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], device)
    last = dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], torch.device("cpu"))
    split, whole = trainer(dispatch_model(tiny.model(), first | last, main_device=device)), trainer(tiny.model())

    split.train(), whole.train()

    assert {weight.device.type for weight in split.model.parameters()} == {"cpu", device.type}
    assert logged(split, "loss")[0] == pytest.approx(logged(whole, "loss")[0], abs=1e-3)
    assert min(logged(split, "grad_norm")) > 0


def test_weights_are_gathered_only_where_they_fit(monkeypatch, tmp_path):
    trainer = make_trainer(tmp_path)
    monkeypatch.setattr(sharding, "is_sharded", lambda model: True)
    monkeypatch.setattr(sharding, "bytes_of_shards", lambda model: 8e9)

    monkeypatch.setattr(sharding, "_free_bytes", lambda device: 11e9)
    assert sharding.gathering_obstacle(trainer) is None
    monkeypatch.setattr(sharding, "_free_bytes", lambda device: 9e9)
    assert "need 10 GB, and only 9 GB are free" in sharding.gathering_obstacle(trainer)


@pytest.mark.gpu
def test_metrics_are_recorded_from_the_device_and_from_lists(device, tmp_path):
    trainer = make_trainer(tmp_path, {"use_cpu": False, "max_steps": 1})
    trainer.model.train()

    trainer.record_metrics(of_device=torch.tensor([1.0, 2.0], device=device), of_list=[0.1, 0.3])
    trainer.log({"loss": 0.0})

    assert logged(trainer, "of_device") + logged(trainer, "of_list") == pytest.approx([1.5, 0.2])
