"""Using a trained policy, and showing an episode as a film or a plot."""

import io
import json
import logging
import math
import os
import secrets
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState
from accelerate.utils import patch_environment
from datasets import Dataset
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.errors import InputError
from hf_rlft.online_dt.configs import GenerateConfig
from hf_rlft.online_dt.evaluation import Curve, load_curve
from hf_rlft.online_dt.modeling import Actor, OnlineDT
from hf_rlft.online_dt.rewards.environment import Environment, uses_mujoco
from hf_rlft.online_dt.rewards.episodes import Episode, seeds_of
from hf_rlft.runs.system import Pipeline, Samples

logger = logging.getLogger(__name__)

_MOST_FRAMES = 120
_SIDE = 320
_MOST_LINES = 8
# pygame needs no screen or speaker to draw into an array, and must leave stdout and the signals alone.
_QUIET_PYGAME = {
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}
_GL_PROBE = "import mujoco as m; r = m.Renderer(m.MjModel.from_xml_string('<mujoco/>')); r.render(); r.close()"


class Policy:
    """Acts in one episode at a time, and keeps its latest steps. Call `reset` whenever the environment is reset."""

    def __init__(self, model: OnlineDT | str | Path) -> None:
        if not isinstance(model, OnlineDT):
            model = OnlineDT.from_pretrained(model).to(PartialState().device)
        self.model = model.eval()
        self.reset()

    def make_env(self, **kwargs: Any) -> Any:
        """Return the environment that it trained in. `kwargs` go to `gymnasium.make`."""
        return self.model.environment.make(**kwargs)

    def reset(self, target_return: float | None = None, *, sample: bool = False, seed: int | None = None) -> None:
        """Begin an episode.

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
    """Run `hf-rlft generate`: play one episode, draw it if there is an `output`, and return its summary as JSON."""
    pictures = {".gif": film_or_plot, ".png": plot}
    suffix = output_suffix(output, pictures, "an episode")
    model = Policy(folder).model
    try:
        target = model.config.eval_rtg if text == "default" else float(text)
    except ValueError:
        target = math.nan
    if not math.isfinite(target):
        raise InputError(
            f"'{text}' is not a return to aim for. Give a number, or `default`: {model.config.eval_rtg:g}."
        )
    seed = secrets.randbelow(2**31) if seed is None else abs(seed)
    (episode,) = model.play([seed], target, config.sample)
    if output is not None:
        write_output(output, pictures[suffix](episode, model.environment))
    summary = {"environment": model.environment.id, "seed": seed, "target_return": target}
    summary["return"] = episode.total_reward
    if model.environment.reference_scores:
        summary["normalized_return"] = model.environment.normalize(episode.total_reward)
    return json.dumps(summary | {"length": len(episode), "terminated": episode.terminated})


def report_samples(models: dict[str, Path], split: Dataset) -> Samples:
    """Show the split's first episode before and after the online stage."""
    (seed,), films = seeds_of(split, 1, "The report"), dict[str, bytes | str]()
    for name in [name for name in ("offline", "online") if name in models]:
        model = OnlineDT.from_pretrained(models[name])
        (episode,) = model.play([seed])
        films[name] = film_or_plot(episode, model.environment)
    shown = [(f"{model.environment.id}, from seed {seed}", films)]
    if "online" in models and len(curve := load_curve(models["online"])) > 1:
        shown.append(("Return against environment steps", {"online": plot_curve(curve, model.environment)}))
    return shown


def film_or_plot(episode: Episode, environment: Environment) -> bytes:
    """Return a GIF: of the episode itself, or of its plot where the environment cannot draw."""
    try:
        frames, seconds = _replay(episode, environment)
    except Exception as error:
        logger.warning("%s cannot be drawn here (%s), so the episode is shown as a plot.", environment.id, error)
        frames, seconds = [Image.open(io.BytesIO(plot(episode, environment)))], 1
    # Browsers slow down frames that are any shorter.
    duration = max(20, 1000 * seconds)
    frames[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    return file.getvalue()


def _replay(episode: Episode, environment: Environment) -> tuple[list[Image.Image], float]:
    """Take the episode's actions again from its seed. Returns some of the frames, and the seconds between them."""
    stride, frames, returns = math.ceil(len(episode) / _MOST_FRAMES), [], episode.rewards.cumsum()
    with environment.make() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise RuntimeError("it has no `rgb_array` mode")
        variables = {"MUJOCO_GL": _working_gl(os.environ.get("MUJOCO_GL"))} if uses_mujoco(env) else _QUIET_PYGAME
        camera = _following_camera(env)
    with patch_environment(**variables), environment.make(render_mode="rgb_array", **camera) as env:
        env.reset(seed=episode.seed)
        for step, action in enumerate(episode.actions):
            env.step(environment.spaces.to_action(action.copy()))
            if (len(episode) - 1 - step) % stride == 0:
                frame = Image.fromarray(np.asarray(env.render()))
                frame.thumbnail((_SIDE, _SIDE), Image.Resampling.BILINEAR)
                caption = f"step {step + 1}, return {returns[step]:.0f}"
                ImageDraw.Draw(frame).text((6, 4), caption, "black", stroke_width=2, stroke_fill="white")
                frames.append(frame.quantize(128, Image.Quantize.FASTOCTREE))
    return frames, stride / env.metadata.get("render_fps", 30)


def _following_camera(env: Any) -> dict[str, str]:
    """In Gymnasium 1.4 the default camera stands still, and a runner soon leaves the picture."""
    if not hasattr(env.unwrapped, "mujoco_renderer") or {"camera_id", "camera_name"} & env.spec.kwargs.keys():
        return {}
    scene = env.unwrapped.model
    return {"camera_name": "track"} if any(scene.camera(index).name == "track" for index in range(scene.ncam)) else {}


@cache
def _working_gl(chosen: str | None) -> str:
    """Try MuJoCo's ways of drawing in another process, since one that fails can abort it."""
    for backend in [chosen] if chosen else ["egl", "osmesa", "glfw"]:
        probe, variables = [sys.executable, "-c", _GL_PROBE], os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run(probe, env=variables, capture_output=True, timeout=60).returncode:
            return backend
    raise RuntimeError("MuJoCo found no OpenGL that works; on Debian, install libegl1 and libgl1-mesa-dri")


def plot(episode: Episode, environment: Environment) -> bytes:
    """Return a PNG of the return so far, and of the first few numbers of the states and the actions."""
    figure = Figure(figsize=(5, 4.5), layout="constrained")
    panels = {"return": episode.rewards.cumsum()[:, None], "states": episode.states, "actions": episode.actions}
    for axes, (name, values) in zip(figure.subplots(3, sharex=True), panels.items(), strict=True):
        axes.plot(values[:, :_MOST_LINES], linewidth=0.8, marker="." if len(episode) < 20 else "")
        axes.set_ylabel(name)
    axes.set_xlabel("step")
    ending = "terminated" if episode.terminated else "out of time"
    figure.suptitle(f"{environment.id}: return {episode.total_reward:.1f}, {ending}", fontsize=10)
    return _png(figure)


def plot_curve(curve: Curve, environment: Environment) -> bytes:
    figure = Figure(figsize=(4.5, 2.8))
    figure.subplots_adjust(left=0.17, bottom=0.17, right=0.86, top=0.95)
    axes: Any = figure.subplots()
    axes.plot([point["environment_steps"] for point in curve], [point["return"] for point in curve], marker=".")
    axes.set(xlabel=f"steps in {environment.id}", ylabel="validation return")
    axes.locator_params(axis="x", nbins=4)
    if environment.reference_scores:
        axes.twinx().set(ylim=environment.normalize(np.array(axes.get_ylim())), ylabel="normalized")
    return _png(figure)


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


PIPELINE = Pipeline(GenerateConfig, load=Policy, generate=generate)
