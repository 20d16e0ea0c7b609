import copy

import pytest
import torch
from torch.testing import assert_close

from hf_rlft.geo.configs import GASPConfig, GeoPPOConfig
from hf_rlft.geo.data.atlas import fixed_tasks
from hf_rlft.geo.evaluation.results import play_agent
from hf_rlft.geo.trainer import GASPTrainer, GeoPPOTrainer
from tests.geo import scenes

_QUIET = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
_PLAIN_SGD = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant", "max_steps": 1}


@pytest.fixture
def ppo(tmp_path):
    def make(agent=None, **settings):
        agent, settings = agent or scenes.agent(budget=4), {"per_device_train_batch_size": 32, **_QUIET, **settings}
        return GeoPPOTrainer(agent, GeoPPOConfig(str(tmp_path), **settings), train_dataset=scenes.images())

    return make


def logs(trainer):
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def changes(trainer):
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    return {name: weight - before[name] for name, weight in trainer.model.state_dict().items()}


@pytest.mark.parametrize("action_tokens", [False, True])
def test_the_ratio_is_exactly_one_until_the_first_step_of_each_round(ppo, action_tokens):
    agent = scenes.agent(action_tokens=action_tokens, budget=4)

    lines = logs(ppo(agent, max_steps=4, num_ppo_epochs=2, cliprange=0, gradient_accumulation_steps=2))

    # With no room at all, any ratio but 1 counts as clipped.
    assert [(line["ratio"], line["clip_fraction"], line["approx_kl"]) for line in lines[::2]] == [(1, 0, 0)] * 2
    assert all(line["clip_fraction"] > 0.5 for line in lines[1::2])


def test_returns_end_with_their_own_episode_whether_it_arrived_or_ran_out(ppo):
    (batch,) = ppo(reward="sparse", gamma=0.5, lam=1, whiten="none")._play_round(torch.arange(32))
    moves = batch["mask"].sum(dim=1, keepdim=True)
    last = (moves - 1).expand(-1, 1)
    ends = scenes.atlas().grid.neighbours[batch["cells"].gather(1, last), batch["actions"].gather(1, last)]
    arrived = ends == batch["goals"][:, None]

    assert arrived.any() and not arrived.all() and (moves[~arrived] == 4).all()
    assert_close(batch["returns"], arrived * batch["mask"] * 2 * 0.5 ** (moves - 1 - torch.arange(4)))
    assert_close(batch["advantages"], batch["returns"] - batch["values"])


@pytest.mark.parametrize("whitened", ["advantages", "returns"])
def test_whitening_covers_the_moves_of_a_whole_round(ppo, whitened):
    batches = ppo(whiten=whitened, num_mini_batches=2)._play_round(torch.arange(64))

    std, mean = torch.std_mean(torch.cat([batch[whitened][batch["mask"]] for batch in batches]), correction=0)

    assert (std.item(), mean.item()) == pytest.approx((1, 0), abs=1e-5)


def test_actor_critic_and_backbone_each_move_at_their_own_rate(ppo):
    alike = changes(ppo(learning_rate=0.1, **_PLAIN_SGD))
    apart = changes(ppo(learning_rate=0.2, actor_learning_rate=0.3, critic_learning_rate=0.5, **_PLAIN_SGD))

    for name, factor in {"backbone.ln_f.weight": 2, "picture.weight": 2, "actor.4.bias": 3, "critic.4.bias": 5}.items():
        assert alike[name].abs().max() > 1e-4
        assert_close(apart[name], factor * alike[name], atol=1e-6, rtol=1e-3)
    assert not any(change.any() for name, change in apart.items() if name.startswith("sight"))


def test_a_backbone_rate_of_zero_trains_only_the_heads_and_decay_follows_rounds(ppo):
    rates = {
        "learning_rate": 0,
        "actor_learning_rate": 0.1,
        "critic_learning_rate": 0.1,
    }
    trainer = ppo(max_steps=4, num_ppo_epochs=2, learning_rate_decay_per_round=0.5, **rates)

    moved = {name.split(".")[0] for name, change in changes(trainer).items() if change.any()}

    assert moved == {"actor", "critic"}
    assert [line["learning_rate"] for line in trainer.state.log_history[:4]] == [0.1, 0.1, 0.05, 0.05]


def test_accumulating_gives_the_update_of_one_large_batch(ppo):
    whole = changes(ppo(learning_rate=0.1, **_PLAIN_SGD))
    parts = changes(ppo(learning_rate=0.1, per_device_train_batch_size=8, gradient_accumulation_steps=4, **_PLAIN_SGD))

    assert_close(parts, whole, atol=1e-6, rtol=1e-3)


def test_gasp_and_then_ppo_learn_to_beat_any_blind_policy_on_unseen_images(ppo, tmp_path):
    agent = scenes.agent(grid_size=3, budget=3, sight_size=8)
    held_out = agent.atlas_of(scenes.images(first=2))
    tasks = fixed_tasks(held_out, None, 2 * 288, seed=0)

    def success():
        return play_agent(agent, held_out, tasks, 1024).measures()["success_ratio"].value

    steps = {"max_steps": 70, "per_device_train_batch_size": 64, "learning_rate": 2e-2, "logging_steps": 70}
    untrained = success()
    args = GASPConfig(str(tmp_path), **{**_QUIET, **steps})
    GASPTrainer(agent, args, train_dataset=scenes.images()).train()
    pretrained = success()
    steps |= {"max_steps": 24, "per_device_train_batch_size": 128, "num_mini_batches": 2, "learning_rate": 1e-2}
    ppo(agent, reward="sparse", **steps).train()

    # Three moves can visit three of the eight other cells.
    assert untrained < 3 / 8 + 0.03 and pretrained > 3 / 8 + 0.15 and success() > pretrained + 0.03
