import copy

from hf_rlft.online_dt.stages import SYSTEM
from hf_rlft.runs.data import prepare
from tests.online_dt.toys import TINY_RECIPE


def _recipe(home):
    # One of Gymnasium's own environments, which every process knows.
    settings = {"episodes": 6, "max_episode_steps": 3, "held_out_episodes": 4}
    prepare(SYSTEM, "Pendulum-v1", home / "episodes", False, False, settings)
    recipe = copy.deepcopy({**TINY_RECIPE, "data": str(home / "episodes")})
    recipe["stages"]["online"] |= {"policy_gradient_weight": 1, "critic_steps": 1, "replay_keeps": "best"}
    return recipe


# Windows, noise and episodes follow from the seed and the step, so even the online stage's data is fixed.
# Unclipped, SGD needs a low rate for a likelihood this steep.
_FIXED_DATA = {"offline": {"learning_rate": 1e-3}, "online": {"learning_rate": 1e-3}}
CASES = {"online_dt": (_recipe, _FIXED_DATA, ("default", "episode.gif"))}
