"""The package's public names, as a script uses them."""

import threading

import gymnasium
import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close
from transformers import AutoModel, EarlyStoppingCallback

from hf_rlft import InputError, load
from hf_rlft.online_dt import (
    OfflineDTConfig,
    OfflineDTTrainer,
    OnlineDT,
    OnlineDTTrainer,
    OnlineDTTrainingConfig,
    Policy,
    best_episodes,
    load_data,
)
from tests.online_dt import toys

FEW = {"episodes": 3, "held_out_episodes": 2}


class Robot(toys.Matching):
    """It has no `spec`, never ends an episode, cannot be copied, and cannot be used once it is closed."""

    def __init__(self):
        self.lock, self.seeds = threading.Lock(), []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)

    def close(self):
        self.seeds = None


@pytest.fixture(scope="module")
def data():
    return load_data(Robot, max_episode_steps=2, **FEW)


def online_trainer(folder, train, arguments=None, **options):
    settings = {"max_steps": 2, "updates_per_round": 2, "validation_episodes": 2, **(arguments or {})}
    args = toys.arguments(OnlineDTTrainingConfig, folder, **settings)
    torch.manual_seed(0)
    return OnlineDTTrainer(OnlineDT.from_dataset(train, **toys.SIZES), args, train_dataset=train, **options)


def test_an_object_is_trained_on_with_early_stopping_and_the_saved_model_acts_without_it(tmp_path):
    env, validating = Robot(), {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 3}
    data = load_data(env, max_episode_steps=2, **FEW)
    arguments = {"max_steps": 50, "learning_rate": 0, **validating}
    trainer = online_trainer(tmp_path, data["train"], arguments, callbacks=[EarlyStoppingCallback()])

    trainer.train()
    measured = trainer.evaluate(data["test"])
    trainer.save_model(tmp_path / "model")

    assert trainer.state.global_step == 6 and [point["kept"] for point in trainer.curve()] == [True, False]
    assert measured["eval_length"] == 2 and env.seeds[-2:] == list(data["test"]["seed"])
    policy, observation = load(tmp_path / "model"), env.reset(seed=0)[0]
    assert policy.act(observation) == Policy(trainer.model).act(observation)
    assert_close(AutoModel.from_pretrained(tmp_path / "model").state_dict(), trainer.model.state_dict())
    with pytest.raises(InputError, match=r"<Robot>.*`env=`"):
        policy.make_env()


def test_an_object_a_factory_and_an_id_give_the_same_episodes_and_weights(tmp_path):
    shared, weights = Robot(), []
    for source in ("Matching-v0", Robot, Robot(), lambda: shared):
        train = load_data(source, max_episode_steps=2, **FEW)["train"]
        (trainer := online_trainer(tmp_path, train, {"episodes_per_round": 2})).train()
        weights.append(trainer.model.state_dict())

    assert_close(weights[1:], weights[:1] * 3, atol=0, rtol=0)


def test_a_split_that_has_lost_its_factory_needs_env_and_keeps_its_time_limit(data, tmp_path):
    train = data["train"].select([0, 2])

    with pytest.raises(InputError, match="`env=`"):
        online_trainer(tmp_path, train).train()
    assert online_trainer(tmp_path, train, env=Robot()).evaluate()["eval_length"] == 2
    assert online_trainer(tmp_path, best_episodes(data["train"], 1)).evaluate()["eval_length"] == 2
    with pytest.raises(InputError, match="spaces of Dial-v0"):
        online_trainer(tmp_path, train, env="Dial-v0")


@pytest.mark.parametrize(
    ("make", "name", "limit"),
    [
        (toys.Dial, "<Dial>", 1000),
        (lambda: gymnasium.wrappers.TimeLimit(toys.Dial(), 7), "<Dial>", 7),
        (lambda: gymnasium.make("Dial-v0"), "Dial-v0", 4),
        (lambda: gymnasium.wrappers.ClipReward(gymnasium.make("Dial-v0"), 0, 1), "<Dial>", 4),
    ],
)
def test_an_object_keeps_its_time_limit_and_has_an_id_only_if_that_makes_it_again(make, name, limit):
    environment = load_data(make(), **FEW)["train"].environment

    assert (environment.id, environment.max_episode_steps) == (name, limit)


def test_a_function_or_a_model_records(data):
    model = OnlineDT.from_dataset(data["train"], **toys.SIZES)

    by_function = load_data("Matching-v0", policy=lambda observation: observation["cue"], **FEW)
    by_model, by_policy = (load_data("Matching-v0", policy=policy, **FEW) for policy in (model, Policy(model)))

    assert list(by_function["train"]["rewards"]) == [[1] * 4] * 3
    assert by_model["train"][:] == by_policy["train"][:]


@pytest.mark.parametrize("kind", [list, Dataset.from_list])
def test_episodes_in_memory_are_data(kind):
    episodes = kind([{"observations": np.ones((3, 2)), "actions": np.ones((2, 2)), "rewards": np.array([1.0, 2])}])

    assert load_data(episodes, env=toys.Counting)["train"][0]["rewards"] == [1, 2]
    with pytest.raises(InputError, match="`env=`"):
        load_data(episodes)
    with pytest.raises(InputError, match="load_data"):
        OnlineDT.from_dataset(episodes)


@pytest.mark.parametrize("source", [3, {"rewards": [1]}, lambda: 3])
def test_what_is_neither_data_nor_an_environment_is_refused(source):
    with pytest.raises(InputError, match=r"gymnasium\.Env"):
        load_data(source)


def test_a_users_optimizer_scheduler_and_collator_are_used(data, tmp_path):
    model, sizes = OnlineDT.from_dataset(data["train"], **toys.SIZES), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    (earlier := online_trainer(tmp_path, data["train"])).train()
    earlier.save_optimizers(tmp_path)

    def collate(windows):
        sizes.append(len(windows))
        return torch.utils.data.default_collate(windows)

    args = toys.arguments(OfflineDTConfig, tmp_path, max_steps=2, optim="lamb")
    trainer = OfflineDTTrainer(model, args, collate, data["train"], optimizers=(optimizer, scheduler))
    trainer.load_optimizers(tmp_path)
    trainer.train()

    assert sizes == [4, 4] and scheduler.get_last_lr() == [0.25]
    assert {name for state in optimizer.state.values() for name in state} == {"momentum_buffer"}


def test_a_trainer_needs_no_args_and_its_loss_follows_from_its_batch(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = OfflineDTTrainer(model := OnlineDT.from_dataset(data["train"], **toys.SIZES), train_dataset=data["train"])
    batch = {name: column.to(model.device) for name, column in next(iter(trainer.get_train_dataloader())).items()}

    assert trainer.compute_loss(model, batch) == trainer.compute_loss(model, batch)


def test_a_trainer_pushes_what_load_opens(data, tmp_path, hub):
    trainer = online_trainer(tmp_path, data["train"], {"hub_model_id": "tester/policy"})

    trainer.push_to_hub()

    assert_close(load("tester/policy").model.cpu().state_dict(), trainer.model.state_dict())
