"""The trainers and the agent, as a script uses them."""

import runpy
import sys

import gymnasium
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, EarlyStoppingCallback, TrainingArguments, default_data_collator

import hf_rlft
from hf_rlft import InputError, geo
from hf_rlft.geo import GASPTrainer, GeoAgent, GeoAgentConfig, GeoPPOConfig, GeoPPOTrainer, GeoSearchEnv
from hf_rlft.runs.configs import build_config
from tests.geo import scenes

_SMALL = {"max_steps": 1, "per_device_train_batch_size": 4, "validation_episodes": 4, "disable_tqdm": True}
both_trainers = pytest.mark.parametrize("kind", [GASPTrainer, GeoPPOTrainer])


@pytest.fixture
def make(tmp_path):
    def make(kind=GeoPPOTrainer, settings=None, model=None, **arguments):
        args = kind.config_class(str(tmp_path), **{**_SMALL, "use_cpu": True, **(settings or {})})
        arguments = arguments if "env" in arguments else {"train_dataset": scenes.images(), **arguments}
        return kind(model=model or scenes.agent(budget=2), args=args, **arguments)

    return make


def env(kind=GeoSearchEnv, **settings):
    return kind(scenes.images(), **{"budget": 2, **settings})


@both_trainers
def test_a_trainer_uses_a_given_optimizer_and_stops_early(make, kind):
    agent = scenes.agent(budget=2)
    optimizer = torch.optim.SGD(agent.parameters(), lr=0.0)
    scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
    settings = {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 1}
    extras = {"callbacks": [EarlyStoppingCallback(1)], "optimizers": (optimizer, scheduler)}

    make(kind, settings, agent, eval_dataset=scenes.images(first=2), **extras).train()

    assert scheduler.last_epoch == 2
    assert_close(agent.state_dict(), scenes.agent(budget=2).state_dict(), atol=0, rtol=0)


@both_trainers
def test_a_trainer_needs_only_a_model_and_data(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = GeoAgent(GeoAgentConfig(**scenes.SIZES, budget=1, edge_bins=scenes.PATCH))
    trainer = kind(agent, train_dataset=scenes.images())
    trainer.args.validation_episodes = 4

    assert_close(agent.mean.cpu(), scenes.agent().mean)
    assert "test_success_ratio" in trainer.evaluate(scenes.images(first=2), metric_key_prefix="test")
    with pytest.raises(InputError, match="`eval_dataset`"):
        trainer.evaluate()


def test_a_collator_is_given_one_labelled_walk_for_each_episode(make):
    batches = []
    trainer = make(GASPTrainer, data_collator=lambda walks: batches.append(walks) or default_data_collator(walks))

    trainer.train()

    assert len(batches[0]) == 4
    assert_close(batches[0][3], trainer.train_dataset[3])


def test_what_is_saved_or_pushed_opens_and_searches(make, tmp_path, hub):
    trainer = make(settings={"hub_model_id": "someone/geo"})
    trainer.save_model(tmp_path / "saved")
    trainer.model.save_pretrained(tmp_path / "pretrained")
    trainer.push_to_hub()
    expected = geo.GeoSearch(trainer.model)(scenes.landscape(0), seed=0)

    for name in (tmp_path / "saved", tmp_path / "pretrained", "someone/geo"):
        assert_close(hf_rlft.load(name)(scenes.landscape(0), seed=0).beliefs, expected.beliefs)
    assert_close(AutoModel.from_pretrained(tmp_path / "saved").state_dict(), trainer.model.state_dict())


def test_an_environment_or_a_function_trains_as_the_same_settings_by_name_do(make):
    def reward(before, after, revisited):
        return 2.0 * (after == 0)

    by_name, *others = trainers = [
        make(settings={"reward": "sparse", "distances": [1]}),
        make(settings={"distances": [1]}, reward=reward),
        make(env=lambda: env(distances=[1], reward=reward)),
    ]
    for trainer in trainers:
        trainer.train()

    for trainer in others:
        assert_close(trainer.model.state_dict(), by_name.model.state_dict(), atol=0, rtol=0)
    assert_close(make(GASPTrainer, env=env()).train_dataset[0], make(GASPTrainer).train_dataset[0])


class Slippery(GeoSearchEnv):
    def step(self, action):
        return super().step(0)


def test_what_cannot_be_honoured_is_refused(make):
    mistakes = {
        "Pass exactly one": lambda: make(env=env(), train_dataset=scenes.images()),
        "`budget=3`, but the agent was built for 2": lambda: make(env=env(budget=3)),
        "`grid_size=3`": lambda: make(env=env(grid_size=3)),
        "Set them in `env`": lambda: make(settings={"distances": [1]}, env=env()),
        "is a Slippery": lambda: make(env=env(Slippery)),
        "is a TimeLimit": lambda: make(env=gymnasium.wrappers.TimeLimit(env(), 1)),
        "in one place": lambda: make(settings={"reward": "sparse"}, env=env()),
        "cannot be called": lambda: make(reward=lambda paths: 0),
        "Pass a function as": lambda: GeoPPOConfig(reward=geo.sparse_reward),
        "uses no reward": lambda: make(GASPTrainer, reward="sparse"),
        "`hidden_size=32`": lambda: make(GASPTrainer, {"hidden_size": 32}),
        "out of reach": lambda: make(settings={"distances": [3]}),
        "`edge_bins=8`": lambda: make(model=GeoAgent(GeoAgentConfig(**scenes.SIZES))),
        "one split": lambda: make(train_dataset={"train": scenes.images()}),
        "must be a `GASPConfig`": lambda: GASPTrainer(
            scenes.agent(), TrainingArguments(), train_dataset=scenes.images()
        ),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(ValueError, match=words):
            mistake()


def test_the_released_names_still_work(tmp_path):
    from hf_rlft.geo.environment import GeoSearchEnv

    from hf_rlft.geo.evaluation.metric import GeoMetrics

    config = build_config(GeoPPOConfig, {"learning_rate_decay": 0.5}, "ppo", {"output_dir": str(tmp_path)})

    assert (GeoSearchEnv, GeoMetrics, config.learning_rate_decay_per_round) == (geo.GeoSearchEnv, geo.GeoMetrics, 0.5)


def test_without_gymnasium_only_the_environment_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    rewards = runpy.run_path(sys.modules["hf_rlft.geo.rewards"].__file__)

    with pytest.raises(ModuleNotFoundError, match=r"pip install 'hf-rlft\[geo\]'"):
        env(rewards["GeoSearchEnv"])
