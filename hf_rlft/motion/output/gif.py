"""A stick figure, as an animated GIF."""

import io
import textwrap
from itertools import pairwise

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hf_rlft.motion.data.geometry import turn
from hf_rlft.motion.data.skeleton import skeleton_of

_LEFT, _RIGHT, _MIDDLE = "#1f77d0", "#e8590c", "#343a40"
_COLORS = (_RIGHT, _LEFT, _MIDDLE, _RIGHT, _LEFT)
_AZIMUTH, _ELEVATION = np.radians(35), np.radians(15)
# From metres to right, down and towards the camera.
_VIEW = turn(np.eye(3), _AZIMUTH) @ [[1, 0, 0], [0, -np.cos(_ELEVATION), 0], [0, np.sin(_ELEVATION), 1]]
_METRES_IN_VIEW = 2.7
_TILE = 0.5
# Drawn larger and then shrunk, for smooth lines.
_OVERSAMPLING = 2


def render_gif(joints: np.ndarray, title: str = "", size: int = 360) -> bytes:
    """Draw joints `(T, J, 3)`, in metres, on a tiled floor, with the left limbs blue and the right ones orange."""
    frames = [_draw(joints, frame, title, size * _OVERSAMPLING).reduce(_OVERSAMPLING) for frame in range(len(joints))]
    palette = frames[len(frames) // 2].quantize(32)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    duration = round(1000 / skeleton_of(joints).fps)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file.getvalue()


def _draw(joints: np.ndarray, frame: int, title: str, size: int) -> Image.Image:
    # The camera follows the root, so the floor and the trail show how the body travels.
    centre = joints[frame, 0] * [1, 0, 1]

    def project(points: np.ndarray) -> list[tuple[float, float]]:
        on_screen = (points - centre) @ _VIEW[:, :2] * size / _METRES_IN_VIEW + [size / 2, 0.84 * size]
        return [(x, y) for x, y in on_screen.tolist()]

    image = Image.new("RGB", (size, size), "white")
    pen, thin = ImageDraw.Draw(image), max(1, size // 300)
    nearest_corner, reach = np.round(centre / _TILE) * _TILE, 3 * _TILE
    for offset in np.linspace(-reach, reach, 7):
        ends = np.array([[offset, 0, -reach], [offset, 0, reach]])
        for line in (ends, ends[:, ::-1]):
            pen.line(project(nearest_corner + line), "#d5dade", thin)
    pen.line(project(joints[: frame + 1, 0] * [1, 0, 1]), "#74b816", 4 * thin)

    pose, skeleton = joints[frame], skeleton_of(joints)
    points, depths = project(pose), (pose @ _VIEW[:, 2]).tolist()
    limbs = [(a, b, color) for chain, color in zip(skeleton.chains, _COLORS, strict=True) for a, b in pairwise(chain)]
    for a, b, color in sorted(limbs, key=lambda limb: depths[limb[0]] + depths[limb[1]]):
        pen.line([points[a], points[b]], color, size // 60)
        for joint in (a, b):
            pen.circle(points[joint], size / 120, color)
    pen.circle(project(pose[[skeleton.joint("Head")]] + [0, 0.04, 0])[0], size / 30, _MIDDLE)
    if caption := "\n".join(textwrap.wrap(title, 44, max_lines=2)):
        pen.multiline_text((size / 40, size / 60), caption, _MIDDLE, ImageFont.load_default(size / 24))
    return image
