"""An episode as a film or a plot, and the return against the steps acted."""

import io
import logging
import math
import os
import subprocess
import sys
from functools import cache
from typing import Any

import numpy as np
from accelerate.utils import patch_environment
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from hf_rlft.online_dt.environments import Environment, uses_mujoco
from hf_rlft.online_dt.episodes import Episode
from hf_rlft.online_dt.modeling.saving import Curve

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
_GL_PROBE = (
    "import mujoco; own = mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>')); own.render(); own.close()"
)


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
        variables = os.environ | {"MUJOCO_GL": backend}
        if not subprocess.run(
            [sys.executable, "-c", _GL_PROBE], env=variables, capture_output=True, timeout=60
        ).returncode:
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
