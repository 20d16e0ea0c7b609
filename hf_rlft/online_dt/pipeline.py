"""Using a trained policy."""

import json
import math
import secrets
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from accelerate import PartialState
from datasets import Dataset

from hf_rlft.data.storage import write_output
from hf_rlft.errors import InputError
from hf_rlft.online_dt.acting import Actor, play
from hf_rlft.online_dt.configs import GenerateConfig
from hf_rlft.online_dt.data.rows import seeds_of
from hf_rlft.online_dt.modeling.saving import load_curve, load_policy
from hf_rlft.online_dt.pictures import film_or_plot, plot, plot_curve
from hf_rlft.runs.system import Samples

_PICTURES = {".gif": film_or_plot, ".png": plot}


class Policy:
    """Acts in one episode at a time, and keeps its latest steps. Call `reset` whenever the environment is reset."""

    def __init__(self, folder: Path) -> None:
        self.model = load_policy(folder).to(PartialState().device)
        self.reset()

    def make_env(self, **kwargs: Any) -> gymnasium.Env:
        """Return the environment that it trained in. `kwargs` go to `gymnasium.make`."""
        return self.model.environment.make(**kwargs)

    def reset(self, target_return: float | None = None, *, sample: bool = False, seed: int | None = None) -> None:
        """
        Args:
            target_return: What to aim for. By default, the model's `eval_rtg`.
            sample: Whether to sample the actions, from `seed`, in place of taking the likeliest.
        """
        target = self.model.config.eval_rtg if target_return is None else target_return
        if not math.isfinite(target):
            raise InputError(f"The target return must be a finite number, but is {target}.")
        self._actor = Actor(self.model, 1, target, [seed] if sample else None)

    def act(self, observation: Any, reward: float = 0.0) -> Any:
        """Return the action for an observation. `reward` is that of the last action, and comes off the target."""
        spaces = self.model.environment.spaces
        states = spaces.states([observation])
        if not (np.isfinite(states).all() and math.isfinite(reward)):
            raise InputError("The observation or the reward is NaN or infinite, so there is nothing to act on.")
        return spaces.to_action(self._actor([0], [observation], states, np.array([reward]))[0])

    __call__ = act


def generate(folder: Path, text: str, output: Path | None, seed: int | None, config: GenerateConfig) -> str:
    if output is not None and output.suffix.lower() not in _PICTURES:
        raise InputError(f"{output}: an episode can be written as .gif, or as a plot in .png. Use one of those.")
    model = load_policy(folder).to(PartialState().device)
    try:
        target = model.config.eval_rtg if text == "default" else float(text)
    except ValueError:
        target = math.nan
    if not math.isfinite(target):
        raise InputError(
            f"'{text}' is not a return to aim for. Give a number, or `default`: {model.config.eval_rtg:g}."
        )
    seed = secrets.randbelow(2**31) if seed is None else abs(seed)
    (episode,) = play(model, [seed], target, config.sample)
    if output is not None:
        write_output(output, _PICTURES[output.suffix.lower()](episode, model.environment))
    summary = {"environment": model.environment.id, "seed": seed, "target_return": target}
    summary["return"] = episode.total_reward
    if model.environment.reference_scores:
        summary["normalized_return"] = model.environment.normalize(episode.total_reward)
    return json.dumps(summary | {"length": len(episode), "terminated": episode.terminated})


def samples(models: dict[str, Path], split: Dataset) -> Samples:
    """Show the split's first episode before and after the online stage."""
    (seed,), films = seeds_of(split, 1, "The report"), dict[str, bytes | str]()
    for name in [name for name in ("offline", "online") if name in models]:
        model = load_policy(models[name])
        (episode,) = play(model, [seed], model.config.eval_rtg)
        films[name] = film_or_plot(episode, model.environment)
    shown = [(f"{model.environment.id}, from seed {seed}", films)]
    if "online" in models and len(curve := load_curve(models["online"])) > 1:
        shown.append(("Return against environment steps", {"online": plot_curve(curve, model.environment)}))
    return shown
