"""What lets one recipe serve any task: settings that follow the data, the clipped head, and the policy gradient."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import norm
from torch.testing import assert_close

import hf_rlft
from hf_rlft.data.storage import MANIFEST, read_json
from hf_rlft.online_dt import OnlineDT, OnlineDTTrainer, OnlineDTTrainingConfig
from hf_rlft.online_dt.extensions import Critic, PlayedSteps, action_log_probs
from hf_rlft.online_dt.modeling import ClippedGaussian
from hf_rlft.online_dt.rewards.episodes import Episode, lasting_return
from tests.online_dt import toys


def dialled(*actions):
    return [Episode(np.float32([[0]]), np.float32([[x]]), np.float32([x]), True) for x in actions]


def trainer_of(folder, model, episodes, **settings):
    settings = {"policy_gradient_weight": 1, "critic_steps": 1, "validation_episodes": 1, **settings}
    args = toys.arguments(OnlineDTTrainingConfig, folder, **settings)
    return OnlineDTTrainer(model, args, train_dataset=toys.split(episodes, model.environment.id))


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([[2] * 3, [2] * 5], 20),
        ([[-1] * 3, [-1] * 5], -3),
        ([[0, 9], [0] * 10], 9),
        ([[0] * 5 + [1], [0, 0]], 1),
        ([[1] * 10, [3] * 10], 30),
    ],
    ids=["falls", "costs-time", "reaches-a-goal", "fails-sooner", "never-ends"],
)
def test_the_return_to_ask_for_grows_to_the_time_limit_only_where_lasting_pays(rewards, expected):
    assert lasting_return([toys.episode(*own) for own in rewards], limit=10) == approx(expected)


@pytest.mark.parametrize(("actions", "head", "version"), [((1, 5, 9.99), "tanh", 1), ((1, 5, 10), "clipped", 6)])
def test_the_head_clips_if_the_logged_actions_do_and_is_saved_so(actions, head, version, tmp_path):
    split = toys.split(dialled(*actions), "Dial-v0")
    OnlineDT.from_dataset(split, **toys.SIZES, action_head="auto", extend_eval_rtg=True).save_pretrained(tmp_path)

    config = OnlineDT.from_pretrained(tmp_path).config
    assert (config.action_head, read_json(tmp_path / MANIFEST)["format_version"]) == (head, version)
    assert config.eval_rtg * config.return_scale == approx(1) and config.eval_rtg == approx(actions[-1])


def test_the_entropy_target_follows_the_spread_of_the_logged_actions():
    wide, narrow = (toys.model("Dial-v0").target_entropy_for(dialled(5 - x, 5 + x)) for x in (3, 1.5))

    assert wide == approx(-1, abs=0.02) and wide - narrow == approx(np.log(2))


@given(st.floats(-3, 3), st.floats(-3, 3), st.sampled_from([-1.0, -0.4, 0.9, 1.0]))
def test_a_clipped_action_has_the_density_or_the_whole_tail(mean, spread, action):
    policy = ClippedGaussian(centre := torch.tensor([mean], requires_grad=True), torch.tensor([spread]))
    law = norm(mean, policy.log_std.exp().item())

    (found := policy.log_prob(torch.tensor([action]))).backward()

    expected = {-1: law.logcdf(-1), 1: law.logsf(1)}.get(action, law.logpdf(action))
    assert found.item() == approx(expected, rel=3e-3, abs=1e-4) and centre.grad.isfinite().all()


def test_a_played_step_is_scored_with_the_return_and_the_context_that_it_was_played_with():
    model, seen = toys.model(), []
    hook = model.register_forward_hook(lambda module, inputs, output: seen.append(output.logits[0, -1].clone()))
    (episode,) = model.play([3], target_return=7, sample=True)
    hook.remove()

    found = action_log_probs(model, model, PlayedSteps([episode], 7, 2).batch(torch.arange(4)))

    taken = model.encode_actions(torch.tensor(episode.actions))
    assert_close(found, model.distribution(torch.stack(seen)).log_prob(taken), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("terminated", "last"), [(True, 2 - 4), (False, 2 + 2 - 4)])
def test_only_a_time_limit_is_bootstrapped(terminated, last, tmp_path):
    episode = Episode(*np.zeros((2, 2, 2), np.float32), np.float32([1, 2]), terminated)
    critic = Critic(toys.model(), [episode], toys.arguments(OnlineDTTrainingConfig, tmp_path, gamma=0.5))
    critic.scale, critic.network = 1.0, lambda inputs: torch.full([len(inputs)], 4.0)

    advantages, _ = critic.advantages([episode], critic.inputs([episode]), lam=0.5)

    assert advantages.tolist() == approx([1 + 2 - 4 + 0.25 * last, last])


@pytest.mark.parametrize(("weight", "learns"), [(20, True), (0, False)])
def test_the_policy_gradient_improves_a_policy_that_hindsight_cannot(weight, learns, tmp_path):
    # With no scale, the model cannot read the return, so the likelihood only imitates.
    model = toys.model("Dial-v0", return_scale=0, action_head="clipped", context_length=1, eval_context_length=1)
    rounds = {"max_steps": 24, "updates_per_round": 3, "episodes_per_round": 24, "replay_size": 24}
    trainer_of(tmp_path, model, dialled(4, 5, 6), **rounds, policy_gradient_weight=weight).train()

    assert (model.play([0])[0].total_reward > 9) == learns


def test_a_round_fills_its_steps_and_a_buffer_of_the_best_loses_no_better_logged_episode(tmp_path):
    logged = [toys.episode(50, 50), toys.episode(0, 0)]
    trainer = trainer_of(tmp_path, toys.model(), logged, steps_per_round=12, replay_size=2, replay_keeps="best")

    trainer.explore(0)

    assert 12 <= trainer.environment_steps <= 24 and [episode.total_reward for episode in trainer.buffer] == [10, 100]


def test_a_stage_that_only_gets_worse_may_keep_its_start(tmp_path, monkeypatch, caplog):
    scores, model = iter([5.0, 3.0]), toys.model()
    monkeypatch.setattr(OnlineDTTrainer, "measure", lambda self: {"return": next(scores)})
    validating = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "may_keep_start": True}
    trainer = trainer_of(tmp_path, model, [toys.episode(1, 2)], max_steps=2, load_best_model_at_end=False, **validating)

    trainer.train()

    assert_close(model.state_dict(), toys.model().state_dict())
    assert [point["kept"] for point in trainer.curve()] == [True, False] and "start's weights are kept" in caplog.text


def test_the_small_recipe_runs_on_discrete_actions_with_every_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_rlft.online_dt.pipeline.film_or_plot", lambda *args: "")
    monkeypatch.setattr("hf_rlft.online_dt.pipeline.plot_curve", lambda *args: "")
    stages = ["offline", "cloning", "from_scratch", "further_offline", "online"]
    overrides = {f"{stage}.max_steps": 1 for stage in stages} | {"prepare.episodes": 10, "evaluation.episodes": 2}
    for stage in ("from_scratch", "online"):
        overrides |= {f"{stage}.steps_per_round": 8, f"{stage}.critic_steps": 1}

    rows = hf_rlft.run("online_dt/small", tmp_path, "Matching-v0", overrides)["results"]

    assert list(rows) == ["dataset", *stages]
    beyond = rows["online"]["return"]["value"] - rows["further_offline"]["return"]["value"]
    assert rows["online"]["return_over_further_offline"]["value"] == approx(beyond)
    assert OnlineDT.from_pretrained(tmp_path / "cloning/final").config.return_scale == 0
