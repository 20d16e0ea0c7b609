import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from hf_rlft.online_dt.configs import OfflineDTConfig, OnlineDTTrainingConfig
from hf_rlft.online_dt.data.steps import Steps
from hf_rlft.online_dt.rewards.episodes import EXPLORATION_SEEDS, FIRST_HELD_OUT, Episode
from hf_rlft.online_dt.trainer import OfflineDTTrainer, OnlineDTTrainer
from hf_rlft.trainers.lamb import Lamb
from tests.online_dt import toys

EPISODES = [toys.episode(5), toys.episode(1, 2, 3), toys.episode(4, 4)]


def trainer_of(kind, folder, model=None, episodes=EPISODES, **settings):
    trainer = OnlineDTTrainer if kind is OnlineDTTrainingConfig else OfflineDTTrainer
    model = model or toys.model()
    arguments = toys.arguments(kind, folder, validation_episodes=2, **settings)
    return trainer(model, arguments, train_dataset=toys.split(episodes, model.environment.id))


def returns_in(buffer):
    return [episode.total_reward for episode in buffer]


def test_an_episode_is_drawn_in_proportion_to_its_length():
    starts = Steps(EPISODES[:2]).draw_starts(20_000, torch.Generator().manual_seed(0))

    # The first step is the episode of length 1, and the others are that of length 3.
    assert (starts.bincount() / 20_000).tolist() == pytest.approx([0.25] * 4, abs=0.01)


@given(st.lists(st.lists(st.integers(-5, 5), min_size=1, max_size=5), min_size=1, max_size=4), st.integers(1, 4))
def test_a_window_is_a_slice_of_one_episode(rewards, length):
    episodes = [toys.episode(*item) for item in rewards]
    steps, places = Steps(episodes), [(item, start) for item in episodes for start in range(len(item))]

    windows, masks = steps.windows(starts := torch.arange(len(steps)), length), steps.mask(starts, length)

    for row, (episode, start) in enumerate(places):
        item, times = {name: column[row][masks[row]].tolist() for name, column in windows.items()}, range(len(episode))
        assert item["timesteps"] == list(times[start : start + length])
        assert item["returns_to_go"] == [episode.rewards[time:].sum() for time in item["timesteps"]]
        assert item["states"] == episode.states[item["timesteps"]].tolist()
        assert item["actions"] == episode.actions[item["timesteps"]].tolist()


def test_the_buffer_starts_with_the_best_and_evicts_the_worst_of_those_first(tmp_path):
    logged = [toys.episode(reward) for reward in (5, 1, 9)]
    buffer, roomy = (trainer_of(OnlineDTTrainingConfig, tmp_path, None, logged, replay_size=n).buffer for n in (2, 10))

    buffer.extend([toys.episode(2)])
    assert returns_in(buffer) == [9, 2]
    buffer.extend([toys.episode(reward) for reward in (3, 0, 4)])
    assert returns_in(buffer) == [0, 4]
    assert returns_in(roomy) == [1, 5, 9]


def test_both_terms_of_the_loss_are_means_over_real_steps_only(tmp_path):
    trainer = trainer_of(OfflineDTConfig, tmp_path, per_device_train_batch_size=8)
    model, batch = trainer.model, trainer.draw_batch(0)

    loss = trainer.compute_loss(model, batch)

    terms = []
    for row, length in enumerate((batch.pop("weight") > 0).sum(dim=1).tolist()):
        item = {name: column[row : row + 1, :length] for name, column in batch.items()}
        noise = item.pop("noise")
        policy = model.distribution(model(**item).logits)
        terms += (-policy.log_prob(model.encode_actions(item["actions"])) - 0.1 * policy.entropy(noise))[0]
    assert len(terms) < 8 * 3
    assert_close(loss, torch.stack(terms).mean())


def test_a_step_clips_the_gradient_and_then_moves_the_temperature(tmp_path):
    trainer = trainer_of(OfflineDTConfig, tmp_path, optim="sgd", learning_rate=1, max_steps=1, target_entropy=1.3)
    before = torch.nn.utils.parameters_to_vector(trainer.model.parameters())

    trainer.train()

    moved = torch.nn.utils.parameters_to_vector(trainer.model.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.25, rel=1e-4)
    assert np.log(trainer.temperature.value / 0.1) == pytest.approx(1e-4)


def test_accumulation_and_checkpointed_activations_give_the_update_of_one_large_batch(tmp_path):
    common = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 1e-4, "temperature_learning_rate": 0.1}
    halved = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "activation_checkpointing": True}
    whole, parts = (trainer_of(OnlineDTTrainingConfig, tmp_path, **common, **item) for item in ({}, halved))

    whole.train(), parts.train()

    assert_close(parts.model.state_dict(), whole.model.state_dict())
    assert (whole.model.heads[0].weight - toys.model().heads[0].weight).abs().max() > 1e-3
    assert parts.temperature.value == pytest.approx(whole.temperature.value)


def test_lamb_moves_a_tensor_by_the_rate_times_its_norm():
    weight, bias = tensor([3.0, 4.0], requires_grad=True), torch.zeros(1, requires_grad=True)
    weight.grad, bias.grad = tensor([100.0, -0.1]), tensor([7.0])

    Lamb([weight, bias], lr=0.1, weight_decay=1).step()

    # Adam's first update is the sign, (1, −1). With decay it is (4, 3), whose norm is the weight's.
    assert_close(weight.detach(), tensor([2.6, 3.7]))
    assert_close(bias.detach(), tensor([-0.1]))


def test_lamb_keeps_the_direction_of_adam():
    ours, adams = (tensor([3.0, 4.0], requires_grad=True) for _ in range(2))
    optimizers = Lamb([ours], lr=0.1), torch.optim.Adam([adams], lr=0.1)
    for gradient in ([1.0, -2.0], [0.5, 3.0], [-4.0, 1.0]):
        before = ours.detach().clone(), adams.detach().clone()
        ours.grad = adams.grad = tensor(gradient)
        for optimizer in optimizers:
            optimizer.step()

    direction = (adams - before[1]) / (adams - before[1]).norm()
    assert_close(ours - before[0], 0.1 * before[0].norm() * direction)


@pytest.mark.parametrize("optim", ["lamb", "adamw_torch_fused"])
def test_a_later_stage_goes_on_with_the_moments_the_schedule_and_the_temperature(tmp_path, optim):
    common = {"optim": optim, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 10, "logging_steps": 1}
    first = trainer_of(OfflineDTConfig, tmp_path, max_steps=3, initial_temperature=0.5, **common)
    first.train()
    first.save_optimizers(tmp_path)
    second = trainer_of(OfflineDTConfig, tmp_path, first.model, max_steps=2, **common)

    second.load_optimizers(tmp_path)
    second.train()

    assert isinstance(second.optimizer.optimizer, Lamb) == (optim == "lamb")
    assert {int(state["step"]) for state in second.optimizer.state.values()} == {5}
    assert [line["learning_rate"] for line in second.state.log_history[:2]] == pytest.approx([0.003, 0.004])
    assert second.temperature.value == pytest.approx(0.5, rel=1e-3) and second.temperature.state_dict()["step"] == 5


@pytest.mark.parametrize(("asked", "explored"), [(10, 20), (-200, 0)])
def test_each_round_explores_at_a_raised_return_and_counts_its_steps(tmp_path, asked, explored):
    model, targets = toys.model(eval_rtg=asked), []
    model.register_forward_pre_hook(lambda item, inputs: targets.extend(inputs[2][:, 0].tolist() if inputs else []))
    trainer = trainer_of(
        OnlineDTTrainingConfig, tmp_path, model, updates_per_round=2, episodes_per_round=2, replay_size=7
    )

    trainer.train()

    kept, *played = trainer.buffer
    assert targets[:2] == [explored] * 2 and kept.total_reward == 8 and len({item.seed for item in played}) == 6
    assert min(episode.seed for episode in played) >= min(EXPLORATION_SEEDS)
    assert trainer.environment_steps == sum(map(len, played)) == len(trainer.steps) - len(kept)


def test_a_checkpoint_holds_the_buffer_and_the_temperature(tmp_path):
    settings = {"updates_per_round": 2, "replay_size": 3, "save_strategy": "steps", "optim": "lamb"}
    unbroken, resumed = (trainer_of(OnlineDTTrainingConfig, tmp_path, **settings) for _ in range(2))
    unbroken.train()

    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))

    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), atol=0, rtol=0)
    np.testing.assert_equal(list(map(vars, resumed.buffer)), list(map(vars, unbroken.buffer)))
    assert resumed.temperature.value == unbroken.temperature.value
    assert resumed.environment_steps == unbroken.environment_steps


def test_exploration_never_meets_a_held_out_seed():
    assert min(EXPLORATION_SEEDS) > max(FIRST_HELD_OUT.values()) + 10**7


def test_acting_carries_a_policy_beyond_every_logged_return(tmp_path):
    actions = np.linspace(2, 4, 32, dtype=np.float32)
    logged = [Episode(np.zeros((1, 1), np.float32), action[None, None], action[None]) for action in actions]
    model = toys.model("Dial-v0", hidden_size=16, context_length=1, eval_context_length=1, eval_rtg=10)
    settings = {"per_device_train_batch_size": 32, "learning_rate": 6e-3, "logging_steps": 1000}
    trainer_of(OfflineDTConfig, tmp_path, model, logged, max_steps=25, **settings).train()
    offline = model.play([0], 10)[0].total_reward

    rounds = {"replay_size": 16, "episodes_per_round": 16, "updates_per_round": 8}
    trainer_of(OnlineDTTrainingConfig, tmp_path, model, logged, max_steps=64, **rounds, **settings).train()

    assert 2 < offline < 5 and model.play([0], 10)[0].total_reward > 7


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Counting-v0", "Matching-v0"])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_gpu_acts_learns_and_resumes(tmp_path, name, bf16, device):
    logged = toys.model(name).play(range(4), 10, sample=True)
    settings = {"updates_per_round": 2, "save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 3}
    settings |= {"optim": "lamb", "on_cpu": False, "bf16": bf16, "load_best_model_at_end": False}
    first, resumed = (
        trainer_of(OnlineDTTrainingConfig, tmp_path, toys.model(name), logged, **settings) for _ in range(2)
    )
    on_gpu = first.model.play(range(4), 10, sample=True)

    first.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))

    assert first.model.device.type == device.type and first.environment_steps > 0
    assert_close([item.actions for item in on_gpu], [item.actions for item in logged], atol=1e-2, rtol=0)
    assert not torch.equal(first.model.heads[0].weight.cpu(), toys.model(name).heads[0].weight)
    assert_close(resumed.model.state_dict(), first.model.state_dict(), atol=1e-3, rtol=0)
