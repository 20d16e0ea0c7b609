"""A decoded motion, as a pipeline returns it and a reward is given it, and the GIF and BVH files that it writes."""

import io
import textwrap
import warnings
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.skeleton import Skeleton, body_frame, bones, shortest_arc, skeleton_of, turn, unit

FORMATS = (".gif", ".npy", ".bvh")
_LEFT, _RIGHT, _MIDDLE = "#1f77d0", "#e8590c", "#343a40"
_COLORS = (_RIGHT, _LEFT, _MIDDLE, _RIGHT, _LEFT)
_AZIMUTH, _ELEVATION = np.radians(35), np.radians(15)
# From metres to right, down and towards the camera.
_VIEW = turn(np.eye(3), _AZIMUTH) @ [[1, 0, 0], [0, -np.cos(_ELEVATION), 0], [0, np.sin(_ELEVATION), 1]]
_METRES_IN_VIEW = 2.7
_TILE = 0.5
# Drawn larger and then shrunk, for smooth lines.
_OVERSAMPLING = 2
_END_SITE_LENGTH = 0.05


@dataclass(frozen=True)
class Motion:
    """A generated motion, at its skeleton's frame rate.

    Attributes:
        features: Not normalised. Shape `(T, 263)` for HumanML3D's skeleton.
        reasoning: What the model wrote before the motion, if it was trained to.
    """

    caption: str
    codes: list[int]
    features: np.ndarray
    reasoning: str = ""

    def __hash__(self) -> int:
        """Its features follow from its codes, so a reward's cache can tell motions apart without them."""
        return hash((self.caption, tuple(self.codes), self.reasoning))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Motion) and hash(self) == hash(other) and np.array_equal(self.features, other.features)

    @property
    def joints(self) -> np.ndarray:
        """Shape `(T, 22, 3)`, in metres with Y up, for HumanML3D's skeleton."""
        return features_to_joints(self.features)

    def save(self, path: str | Path) -> None:
        """Write an animation (`.gif`), the joints (`.npy`) or a skeleton with rotations (`.bvh`)."""
        path = Path(path)
        if (extension := output_suffix(path, FORMATS, "a motion")) == ".npy":
            np.save(array := io.BytesIO(), self.joints)
            content = array.getvalue()
        else:
            content = to_bvh(self.joints).encode() if extension == ".bvh" else render_gif(self.joints, self.caption)
        write_output(path, content)


def render_gif(joints: np.ndarray, title: str = "", size: int = 360) -> bytes:
    """Draw joints `(T, J, 3)`, in metres, on a tiled floor, with the left limbs blue and the right ones orange."""
    frames = [_draw(joints, frame, title, size * _OVERSAMPLING).reduce(_OVERSAMPLING) for frame in range(len(joints))]
    palette = frames[len(frames) // 2].quantize(32)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    duration = round(1000 / skeleton_of(joints).fps)
    # Pillow's optimiser takes longer than the drawing, and makes these files larger.
    first.save(
        file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=duration, loop=0, optimize=False
    )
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


def fit_rotations(joints: np.ndarray) -> tuple[np.ndarray, list[Rotation]]:
    """Fit a rigid skeleton to joints `(T, J, 3)`. The features' own rotations are not a skeleton's.

    Returns:
        Each joint's offset from its parent in a T-pose, with the clip's mean bone lengths, and each joint's rotations
        relative to its parent. Positions cannot show a twist about a bone, so there is none.
    """
    joints = joints.astype(np.float64)
    skeleton, vectors = skeleton_of(joints), bones(joints)
    forks = _forks(skeleton)
    offsets = skeleton.t_pose_directions * np.linalg.norm(vectors, axis=-1).mean(axis=0)[:, None]
    placed = joints.copy()
    world: list[Rotation] = []
    for joint, parent in enumerate(skeleton.parents):
        children = _children(skeleton, joint)
        if parent >= 0:
            placed[:, joint] = placed[:, parent] + world[parent].apply(offsets[joint])
        if joint in forks:
            left, right, above = (vectors[:, child] for child in forks[joint])
            rotation = Rotation.from_matrix(body_frame(left - right, above))
            for child in children:
                offsets[child] = rotation.inv().apply(vectors[:, child]).mean(axis=0)
        elif children:
            # Aimed from where the rigid skeleton put this joint, so that errors do not add up along a limb.
            aim = world[parent].inv().apply(joints[:, children[0]] - placed[:, joint])
            rotation = world[parent] * shortest_arc(offsets[children[0]], aim)
        else:
            rotation = world[parent]
        world.append(rotation)
    return offsets, [
        turned if parent < 0 else world[parent].inv() * turned
        for turned, parent in zip(world, skeleton.parents, strict=True)
    ]


def to_bvh(joints: np.ndarray) -> str:
    """Return the text of a BVH file in metres, Y up, whose zero pose is a T-pose."""
    skeleton = skeleton_of(joints)
    offsets, rotations = fit_rotations(joints)
    lines, channels = ["HIERARCHY"], [joints[:, 0]]

    def describe(joint: int, indent: str) -> None:
        positions = "6 Xposition Yposition Zposition" if joint == 0 else "3"
        lines.append(f"{indent}{'ROOT' if joint == 0 else 'JOINT'} {skeleton.joint_names[joint]}")
        lines.extend([f"{indent}{{", f"{indent}\tOFFSET {_numbers(offsets[joint])}"])
        lines.append(f"{indent}\tCHANNELS {positions} Zrotation Xrotation Yrotation")
        with warnings.catch_warnings():
            # At a gimbal lock the angles are not unique, but still give the right rotation.
            warnings.filterwarnings("ignore", "Gimbal lock")
            channels.append(np.degrees(np.unwrap(rotations[joint].as_euler("ZXY"), axis=0)))
        for child in _children(skeleton, joint):
            describe(child, indent + "\t")
        if not _children(skeleton, joint):
            tip = _numbers(unit(offsets[joint]) * _END_SITE_LENGTH)
            lines.extend(f"{indent}\t{line}" for line in ("End Site", "{", f"\tOFFSET {tip}", "}"))
        lines.append(f"{indent}}}")

    describe(0, "")
    lines += ["MOTION", f"Frames: {len(joints)}", f"Frame Time: {1 / skeleton.fps:.6f}"]
    return "\n".join([*lines, *map(_numbers, np.concatenate(channels, axis=1))]) + "\n"


def _children(skeleton: Skeleton, joint: int) -> list[int]:
    return [child for child, parent in enumerate(skeleton.parents) if parent == joint]


def _forks(skeleton: Skeleton) -> dict[int, tuple[int, int, int]]:
    """Return the two joints with three children: one to the left, one to the right and one above."""
    right_leg, left_leg, spine, right_arm, left_arm = skeleton.chains
    return {
        left[0]: (left[1], right[1], spine[spine.index(left[0]) + 1])
        for left, right in ((left_leg, right_leg), (left_arm, right_arm))
    }


def _numbers(values: np.ndarray) -> str:
    return " ".join(f"{value:.6f}" for value in values)
