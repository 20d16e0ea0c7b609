import pytest
import torch
from torch.testing import assert_close

from hf_rlft.geo.data.atlas import Tasks, draw_tasks, episode_draws
from hf_rlft.geo.extensions.sight import FeatureSeams, Seams
from hf_rlft.geo.modeling import AgentPolicy
from tests.geo import scenes


def play(agent, count=24, **options):
    atlas, draws = scenes.atlas(agent.config.grid_size), episode_draws(0, torch.arange(count), 2 + agent.config.budget)
    policy = AgentPolicy(agent, atlas, draw_tasks(atlas, None, draws[:, :2]), draws[:, 2:], **options)
    return policy, policy.play()


@pytest.mark.parametrize(
    "settings",
    [{"num_hidden_layers": 2}, {"action_tokens": True, "sight_size": 0, "state_size": 8}, {"grid_size": 2}],
    ids=["ours", "the paper's", "2×2"],
)
def test_cached_and_uncached_play_agree_with_one_pass_over_the_whole_episode(settings):
    agent = scenes.agent(**settings)
    (cached, episodes), (uncached, again) = play(agent), play(agent, use_cache=False)
    atlas, tasks, cells, mask = cached.atlas, cached.tasks, episodes.cells[:, :-1], episodes.mask
    whole = agent(atlas.goal_features(tasks), atlas.look(tasks.areas, cells), cells)

    assert len(episodes.moves.unique()) > 2, "episodes must leave the cache at different moves"
    assert episodes.paths() == again.paths()
    for name in ("log_probs", "state_values", "log_beliefs"):
        assert_close(getattr(cached, name), getattr(uncached, name), atol=1e-4, rtol=1e-4)
        assert_close(getattr(cached, name)[mask], getattr(whole, name)[mask], atol=1e-4, rtol=1e-4)


def test_batched_play_reads_each_token_once_and_none_after_an_episodes_end():
    agent, shapes = scenes.agent(), []
    agent.backbone.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(kwargs["inputs_embeds"].shape[:2]), with_kwargs=True
    )

    _, episodes = play(agent)

    assert len(shapes) == 10 and sum(shape.numel() for shape in shapes) == 24 + episodes.moves.sum()


def test_moves_off_the_grid_have_no_probability_and_visited_cells_no_belief():
    policy, episodes = play(scenes.agent())
    cells, mask = episodes.cells[:, :-1], episodes.mask

    assert torch.equal(policy.log_probs[mask].exp() > 0, policy.atlas.grid.legal[cells[mask]])
    for path, log_beliefs in zip(episodes.paths(), policy.log_beliefs, strict=True):
        assert set((log_beliefs[len(path) - 2].exp() == 0).nonzero()[:, 0].tolist()) == set(path[:-1])


def test_the_goals_picture_matters_and_its_cell_does_not():
    atlas, agent = scenes.atlas(), scenes.agent(budget=3)
    pictures = atlas.features[[50, 50, 90]].float()
    # Out of reach, so that every episode lasts as long.
    tasks = Tasks(torch.zeros(3).long(), torch.zeros(3).long(), torch.tensor([24, 4, 24]), pictures)
    policies = [AgentPolicy(agent, atlas, tasks[row : row + 1]) for row in range(3)]
    for policy in policies:
        policy.play()

    assert torch.equal(policies[0].log_probs, policies[1].log_probs)
    assert not torch.allclose(policies[0].log_probs, policies[2].log_probs)


def test_with_its_images_zeroed_the_agent_acts_alike_on_any_ground():
    tasks = Tasks(torch.tensor([0, 100]), torch.tensor([0, 0]), torch.tensor([24, 4]))
    seeing, zeroed = (AgentPolicy(scenes.agent(budget=3), scenes.atlas(), tasks, zeroed=z) for z in (False, True))
    seeing.play(), zeroed.play()

    assert_close(*zeroed.log_probs)
    assert not torch.allclose(*seeing.log_probs, atol=1e-4)


def test_every_cell_has_a_code_of_its_own():
    same = torch.full((25, 1, scenes.atlas().features.size(1)), 100.0)

    logits = scenes.agent(sight_size=0)(same[:, 0], same, torch.arange(25)[:, None]).logits

    assert torch.pdist(logits[:, 0]).min() > 1e-4


def test_a_second_look_at_a_patch_adds_no_evidence():
    atlas, cells = scenes.atlas(), torch.tensor([[0, 1, 0, 1, 2]])

    beliefs = scenes.agent()(atlas.features[[30]].float(), atlas.look(torch.tensor([0]), cells), cells).log_beliefs[0]

    assert torch.equal(beliefs[1], beliefs[3]) and not torch.allclose(beliefs[3, 3:], beliefs[4, 3:])


@pytest.mark.parametrize("of_pixels", [True, False])
def test_a_side_is_compared_with_the_goals_opposite_side_only(of_pixels):
    torch.manual_seed(0)
    patch, goal = torch.rand(2, 1, 4, 2, 3, 8)
    new_top = goal.clone()
    new_top[:, 0] += 1
    seams = Seams(depth=2, width=4) if of_pixels else FeatureSeams(patch.numel(), width=4)
    if not of_pixels:
        patch, goal, new_top = patch.flatten(1), goal.flatten(1), new_top.flatten(1)

    changed = (seams(patch, goal) != seams(patch, new_top)).view(4, 4).any(dim=1)

    assert changed.tolist() == [False, False, True, False]
