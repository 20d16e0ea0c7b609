import json
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.distributions import Normal, TanhTransform, TransformedDistribution
from torch.testing import assert_close

from hf_rlft.errors import InputError
from hf_rlft.online_dt.modeling import Categoricals, OnlineDT, SquashedGaussian
from hf_rlft.online_dt.rewards.environment import Spaces
from hf_rlft.online_dt.trainer import Steps
from tests.online_dt import toys

# Where log σ = −5 + 3.5 (tanh x + 1) is 0.
UNIT = tensor([math.atanh(5 / 3.5 - 1)], dtype=torch.float64)


def window():
    return Steps([toys.episode(1, 2, 3, 4)]).windows(tensor([0]), 3)


def test_the_standard_policy_has_the_known_densities_and_entropy():
    policy = SquashedGaussian(torch.zeros(1), UNIT)
    quantiles = torch.special.ndtri((torch.arange(100_000) + 0.5) / 100_000)

    assert policy.log_prob(tensor([[0.0], [0.5]])).tolist() == pytest.approx([-0.918939, -0.782125], abs=1e-6)
    assert policy.entropy(quantiles[:, None]).mean().item() == pytest.approx(0.6698, abs=1e-4)
    assert SquashedGaussian(torch.zeros(1), torch.zeros(1)).log_std.item() == -1.5


def test_an_action_on_the_edge_counts_as_just_inside_it():
    policy = SquashedGaussian(torch.zeros(1), UNIT)

    expected = -(7.2543**2) / 2 - 0.918939 - math.log(2e-6)
    assert policy.log_prob(torch.ones(1, dtype=torch.float64)).item() == pytest.approx(expected, abs=1e-3)


@given(st.floats(-2, 2), st.floats(-2, 2), st.floats(-0.99, 0.99))
def test_the_density_is_that_of_torchs_transformed_normal(mean, spread, action):
    mean, spread, action = (tensor([x, x / 2], dtype=torch.float64) for x in (mean, spread, action))
    policy = SquashedGaussian(mean, spread)

    reference = TransformedDistribution(Normal(mean, policy.log_std.exp()), TanhTransform())
    assert_close(policy.log_prob(action), reference.log_prob(action).sum())


def test_the_entropy_still_pulls_back_a_mean_that_saturates_tanh():
    mean = tensor([30.0], requires_grad=True)

    SquashedGaussian(mean, torch.zeros(1)).entropy(torch.zeros(1)).backward()

    assert mean.grad.item() == pytest.approx(-2)


def test_each_discrete_dimension_is_sampled_by_its_own_probabilities():
    policy = Categoricals(tensor([0.25, 0.75, 0.5, 0.2, 0.3]).log(), [2, 3])
    noise = torch.special.ndtri((torch.arange(100) + 0.5) / 100)[:, None].expand(-1, 2)

    assert [column.bincount().tolist() for column in policy.sample(noise).T] == [[25, 75], [50, 20, 30]]
    assert policy.mode().tolist() == [1, 0]
    assert policy.log_prob(tensor([0, 2])).exp().item() == pytest.approx(0.25 * 0.3)
    assert Categoricals(torch.zeros(5), [2, 3]).entropy(noise).item() == pytest.approx(math.log(6))


def test_each_dimension_of_an_action_spans_its_own_bounds():
    model, actions = toys.model(), tensor([[-2.0, 0], [1, 5], [2, 10]])

    assert model.encode_actions(actions).tolist() == [[-1, -1], [0.5, 0], [1, 1]]
    assert_close(model.decode_actions(model.encode_actions(actions)), actions)
    assert model.default_target_entropy == -2
    assert toys.model("Matching-v0").default_target_entropy == pytest.approx(0.3 * math.log(3))


@pytest.mark.parametrize(("name", "first_changed"), [("returns_to_go", 1), ("states", 1), ("actions", 2)])
def test_a_step_sees_its_return_and_state_but_not_its_action_or_the_future(name, first_changed):
    model, changed = toys.model(), window()
    changed[name][:, 1] += 0.5

    differs = (model(**changed).logits != model(**window()).logits).any(dim=-1)[0]

    assert differs.tolist() == [step >= first_changed for step in range(3)]


def test_the_size_of_a_return_survives_the_norm_from_the_start():
    model = toys.model()

    small, large = model.norm(model.embed_return(tensor([[0.5], [1.0]])))

    assert (small - large).abs().max() > 0.1


@pytest.mark.parametrize("ordering", [False, True])
def test_only_ordering_tells_the_place_in_the_episode_and_every_weight_trains(ordering):
    model = toys.model(ordering=ordering)

    (logits := model(**window()).logits).square().sum().backward()

    later = model(**window() | {"timesteps": tensor([[2, 3, 400]])}).logits
    assert torch.equal(later, logits) != ordering
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []
    for head in model.heads:
        assert_close(head.weight @ head.weight.T, torch.eye(2))
        assert not head.bias.any()


def test_the_normalisation_is_saved_and_spares_a_number_that_never_moved(tmp_path):
    model = toys.model(ordering=True)
    model.fit_statistics(tensor([[1.0, 7], [5, 7]]))

    model.save_pretrained(tmp_path)
    loaded = OnlineDT.from_pretrained(tmp_path)

    assert loaded.state_mean.tolist() == [3, 7] and loaded.state_std.tolist() == pytest.approx([2 + 1e-6, 1])
    assert_close(loaded(**window()).logits, model(**window()).logits, atol=0, rtol=0)
    assert not torch.allclose(loaded(**window()).logits, toys.model(ordering=True)(**window()).logits)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "Upgrade"), ({"environment": "{"}, "damaged"), ({"ordering": True}, "embed_ordering")],
)
def test_a_model_that_is_newer_or_damaged_is_refused(tmp_path, change, message):
    toys.model().save_pretrained(tmp_path)
    (path := tmp_path / "config.json").write_text(json.dumps(json.loads(path.read_text()) | change))

    with pytest.raises(InputError, match=message):
        OnlineDT.from_pretrained(tmp_path)


def test_acting_feeds_in_what_is_left_of_the_target_and_only_the_latest_steps():
    model, seen = toys.model(), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append([item.clone() for item in inputs]))

    (episode,) = model.play([1], target_return=10)

    assert [inputs[2].tolist() for inputs in seen] == [[[10]], [[10, 9]], [[9, 7]]]
    assert [inputs[3].tolist() for inputs in seen] == [[[0]], [[0, 1]], [[1, 2]]]
    assert seen[2][1][0, 0].tolist() == episode.actions[1].tolist()
    # In hindsight, whatever the target was.
    assert episode.returns_to_go.tolist() == [6, 5, 3]


@pytest.mark.parametrize("sample", [False, True])
def test_a_batch_plays_as_single_episodes_do_and_drops_those_that_end(sample):
    model, sizes = toys.model(), []
    singles = [model.play([seed], 10, sample)[0] for seed in (3, 0, 1, 2)]
    model.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))

    together = model.play([3, 0, 1, 2], 10, sample)

    assert sizes == [4, 4, 3, 2]
    assert [(len(item), item.terminated) for item in together] == [(4, False), (2, True), (3, True), (4, True)]
    for item, single in zip(together, singles, strict=True):
        assert_close(item.actions, single.actions, atol=1e-4, rtol=0)
    assert np.allclose(singles[0].actions, model.play([3], 10)[0].actions) != sample


@given(st.integers(0, 1000))
def test_a_state_is_what_gymnasium_flattens_an_observation_to(seed):
    pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4])])
    space = spaces.Dict({"b": spaces.Box(0, 9, (2, 2), np.uint8), "a": pair, "c": spaces.Box(-1, 1, ())}, seed=seed)
    observations = [space.sample() for _ in range(2)]

    states = Spaces.of(space, spaces.Discrete(2)).states(observations)

    assert_close(states, np.float32([spaces.flatten(space, item) for item in observations]))


@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([[2, 3]]), spaces.MultiBinary(2), spaces.Box(0, 2, (2, 1), int)]
)
def test_any_discrete_action_is_one_that_its_space_holds(space):
    item = Spaces.of(spaces.Discrete(2), space)

    assert item.action.discrete and space.contains(item.to_action(np.float32(item.action.high)))


@pytest.mark.parametrize("space", [spaces.Box(-np.inf, 1, (1,)), spaces.Dict(a=spaces.Discrete(2)), spaces.Text(3)])
def test_an_action_space_that_no_head_fits_is_refused(space):
    with pytest.raises(InputError, match="wrapper"):
        Spaces.of(spaces.Discrete(2), space)
