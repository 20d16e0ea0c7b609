"""A policy must play in the world that its data came from."""

import json

import gymnasium
import pytest

from hf_rlft.online_dt import load_data
from hf_rlft.online_dt.data.files import _minari_environment
from hf_rlft.online_dt.rewards.episodes import episodes_of
from hf_rlft.runs.recipe import read_recipe

U_MAZE = [[1, 1, 1, 1, 1], [1, 0, 0, 0, 1], [1, 1, 1, 0, 1], [1, 0, 0, 0, 1], [1, 1, 1, 1, 1]]
MARKED = [[1, 1, 1, 1, 1], [1, "g", 0, 0, 1], [1, 1, 1, 0, 1], [1, "r", 0, 0, 1], [1, 1, 1, 1, 1]]
TURNED = [[1, 1, 1, 1, 1], [1, 0, 0, "r", 1], [1, 0, 1, 1, 1], [1, 0, 0, "g", 1], [1, 1, 1, 1, 1]]


def random_play(env_id, **options):
    episodes = episodes_of(
        load_data(env_id, episodes=10, max_episode_steps=12, held_out_episodes=1, **options)["train"]
    )
    return [{"observations": x.states.copy(), "actions": x.actions, "rewards": x.rewards} for x in episodes]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_column_that_begins_elsewhere_is_named(shift, caplog):
    logged = random_play("CartPole-v1")
    for episode in logged:
        episode["observations"][:, 0] += shift

    load_data(logged, env="CartPole-v1")

    assert ("1 of the state's columns (0)" in caplog.text) == bool(caplog.text) == bool(shift)


def test_a_users_own_object_is_not_stepped_to_read_data(monkeypatch):
    logged, env = random_play("CartPole-v1"), gymnasium.make("CartPole-v1")
    monkeypatch.setattr(env.unwrapped, "reset", lambda **options: pytest.fail("it was reset"))

    assert len(load_data(logged, env=env)["train"]) == 10


def test_the_ant_recipe_has_no_contact_forces_as_d4rls_data_has_none(caplog):
    pytest.importorskip("mujoco")
    logged = random_play("Ant-v4", env_kwargs={"use_contact_forces": True})
    load_data(logged, env="Ant-v4", env_kwargs={"use_contact_forces": True})
    for episode in logged:
        episode["observations"][:, 27:] = 0

    load_data(logged, **read_recipe("online_dt/ant").prepare)
    assert "does not begin" not in caplog.text
    load_data(logged, env="Ant-v4", env_kwargs={"use_contact_forces": True})
    assert "does not begin" in caplog.text


@pytest.mark.parametrize(("for_evaluation", "expected"), [(MARKED, MARKED), (TURNED, MARKED), ([[1, 0]], U_MAZE)])
def test_a_minari_maze_has_the_walls_that_were_recorded(for_evaluation, expected, caplog):
    class Settings:
        env_id = None
        environment = staticmethod(lambda path, id, kwargs, *others: kwargs)

    specs = {"env_spec": U_MAZE, "eval_env_spec": for_evaluation}
    metadata = {name: json.dumps({"id": "AntMaze_UMaze-v4", "kwargs": {"maze_map": x}}) for name, x in specs.items()}

    assert _minari_environment(metadata, "metadata.json", Settings()) == {"maze_map": expected}
    assert ("other walls" in caplog.text) == (expected == U_MAZE)
