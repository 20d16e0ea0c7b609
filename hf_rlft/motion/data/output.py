"""A decoded motion, as a pipeline returns it and a reward is given it, and the files that it writes."""

import io
import logging
import tempfile
import textwrap
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from numbers import Real
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.spatial.transform import Rotation

from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.errors import InputError
from hf_rlft.motion.data.bvh import format_bvh, plain_joints
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.figure import to_figure
from hf_rlft.motion.data.joint_names import read_joint_map
from hf_rlft.motion.data.posing import standard_animation, standard_rig
from hf_rlft.motion.data.reading import MotionDataConfig
from hf_rlft.motion.data.rig import Animation
from hf_rlft.motion.data.skeleton import Skeleton, body_frame, bones, shortest_arc, skeleton_of, turn
from hf_rlft.motion.data.smpl import to_amass
from hf_rlft.motion.data.targets import read_target

logger = logging.getLogger(__name__)

FORMATS = (".gif", ".npy", ".bvh", ".glb", ".npz", ".mp4")
_LEFT, _RIGHT, _MIDDLE = "#1f77d0", "#e8590c", "#343a40"
_COLORS = (_RIGHT, _LEFT, _MIDDLE, _RIGHT, _LEFT)
_AZIMUTH, _ELEVATION = np.radians(35), np.radians(15)
# From metres to right, down and towards the camera.
_VIEW = turn(np.eye(3), _AZIMUTH) @ [[1, 0, 0], [0, -np.cos(_ELEVATION), 0], [0, np.sin(_ELEVATION), 1]]
_METRES_IN_VIEW = 2.7
_TILE = 0.5
# Drawn larger and then shrunk, for smooth lines.
_OVERSAMPLING = 2
# Browsers slow down a GIF whose frames last under 20 ms.
_MOST_GIF_FPS = 50


@dataclass(frozen=True)
class Motion:
    """A motion at its skeleton's frame rate, as a model returns it and a reward is given it.

    To draw or export a clip of a data set, make one yourself: `Motion(caption, [], np.array(clip["features"]))`.

    Attributes:
        caption: The sentence that the motion was made from.
        codes: The VQ-VAE codes that it was made from. They decode to `features` only if nothing was then retimed or
            bent, as it is for a duration, a join or a loop.
        features: The finished motion, not normalised. Shape `(T, 263)` for HumanML3D's skeleton.
        reasoning: What the model wrote before the motion, if it was trained to.
        loops: Whether its first frame follows on from its last, which a change of frame rate then respects.
    """

    caption: str
    codes: list[int]
    features: np.ndarray
    reasoning: str = ""
    loops: bool = False

    def __hash__(self) -> int:
        """A sample's features follow from its codes, so a reward's cache can tell motions apart without them."""
        return hash((self.caption, tuple(self.codes), self.reasoning))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Motion) and hash(self) == hash(other) and np.array_equal(self.features, other.features)

    @property
    def joints(self) -> np.ndarray:
        """The joints' positions, in metres with Y up. Shape `(T, 22, 3)` for HumanML3D's skeleton."""
        return features_to_joints(self.features)

    def save(
        self,
        path: str | Path,
        fps: float | None = None,
        rig: str | Path | None = None,
        joint_map: dict[str, str] | str | None = None,
        up_axis: str = "auto",
    ) -> None:
        """Write the motion in the format that the file's name ends in, by default in metres with Y up.

        - A `.glb` holds a skinned mannequin, with one animation that is named after the caption. Its rest pose is the
          same T-pose in every file. A generated bone's length varies a little, so the joints have translation tracks
          too, and land exactly on `joints`.
        - A `.bvh` holds rotations on a rigid skeleton whose zero pose is a T-pose, so its joints only come near
          `joints`. It has no twist about a bone.
        - An `.npz` holds SMPL+H parameters as AMASS stores them, **with Z up**. The fingers, `betas` and `dmpls` are
          zero. It needs no body model, and has not been run through a licensed one. A KIT-ML model cannot write it.
        - An `.npy` holds `joints`.
        - A `.gif` shows a stick figure, with blue left limbs and orange right ones, at up to 50 frames a second.
        - An `.mp4` shows the same picture, and needs the extra `video`.

        With `rig`, the motion is put on your skeleton, which keeps its names, proportions, rest pose and unit:

        - A `.glb` rig written as `.glb` keeps its meshes, skins, materials and animations, and the new animation comes
          first. A `.bvh` rig written as `.glb` gets our mannequin. A `.bvh` rig written as `.bvh` keeps its hierarchy,
          channel orders and up axis, and a joint that must move gets any channels that it lacks.
        - The rest pose may be a T-pose or an A-pose. If a `.bvh` file's zero pose is not a standing body, its first
          frame is used, and that frame's curve of the back and tilt of the head stay in the result.
        - Arms and legs point exactly as the motion's do. The spine, collars, neck and feet turn from the rig's posture.
          Hands, fingers, toes and twist bones stay as they rest.
        - Travel is scaled by the length of the leg. The character starts at the origin, facing the way it stands at
          rest. Feet and hands are not pinned, so with other proportions a foot can slide and a hand can enter the body.
        - A `.glb` rig is refused if it refers to a file outside itself, or if a node above a limb has a negative or
          unequal scale. It may have 256 MiB and 1,000 bones. Of several characters, one is animated.

        Args:
            path: The file to write.
            fps: The file's frame rate, which is by default the skeleton's. The duration stays the same.
            rig: A `.bvh` or `.glb` file, whose skeleton takes the place of ours in a `.bvh` or a `.glb`.
            joint_map: The rig's names for our joints, or a YAML or JSON file of them, where they are not guessed.
            up_axis: The axis that points up in a `.bvh` rig. Set it if it is guessed wrongly.
        """
        suffix = output_suffix(Path(path), FORMATS, "a motion")
        MotionWriter(suffix, fps, rig, joint_map, up_axis).write(self, Path(path))


class MotionWriter:
    """Writes motions in one format. It checks the options of `Motion.save` and reads the rig, before any is made."""

    def __init__(
        self,
        suffix: str,
        fps: float | None = None,
        rig: str | Path | None = None,
        joint_map: dict[str, str] | str | None = None,
        up_axis: str = "auto",
    ) -> None:
        if fps is not None and (isinstance(fps, bool) or not isinstance(fps, Real)):
            raise InputError(f"`fps` must be a number, but is {fps!r}.")
        up_axis = MotionDataConfig(fps=fps, up_axis=up_axis).up_axis
        if suffix == ".gif" and fps is not None and fps > _MOST_GIF_FPS:
            raise InputError(f"A GIF plays at most {_MOST_GIF_FPS} frames a second. Lower `fps`, or write an .mp4.")
        if suffix == ".mp4" and find_spec("imageio_ffmpeg") is None:
            raise InputError("An .mp4 needs imageio-ffmpeg. Run `pip install 'hf-rlft[video]'`.")
        if rig is not None and suffix not in (".bvh", ".glb"):
            raise InputError(f"`rig` is for a .bvh or a .glb, but the output is a {suffix}. Change one of them.")
        if rig is None and (joint_map or up_axis != "auto"):
            logger.warning("`joint_map` and `up_axis` describe a `rig`. There is none, so they are not used.")
        self._suffix, self._fps = suffix, None if fps is None else float(fps)
        self._rig = None if rig is None else Path(rig).expanduser()
        self._target = None if self._rig is None else read_target(self._rig, read_joint_map(joint_map), up_axis)

    def write(self, motion: Motion, path: Path) -> None:
        if self._rig is not None and path.exists() and path.samefile(self._rig):
            raise InputError(f"{path} is the rig, and would be replaced. Choose another name.")
        write_output(path, self._encode(motion.joints, motion.caption, motion.loops))

    def _encode(self, joints: np.ndarray, caption: str, loops: bool) -> bytes:
        suffix, fps, target, skeleton = self._suffix, self._fps, self._target, skeleton_of(joints)
        if (suffix != ".npy" or fps) and not np.isfinite(joints).all():
            raise InputError("The motion holds NaN or infinity, so has no pose to write. Check its features.")
        if suffix == ".bvh":
            return (target.to_bvh if target else to_bvh)(joints, fps, loops).encode()
        if suffix == ".glb":
            return (target.to_glb if target else to_glb)(joints, fps, caption or "motion", loops)
        if suffix == ".npz":
            return to_amass(joints, fps, loops)
        if fps not in (None, skeleton.fps):
            # By way of rotations, since a straight line between two places of a hand would shorten the arm.
            joints = (
                standard_rig(skeleton).play(standard_animation(joints).resampled(fps, loops))[0].astype(joints.dtype)
            )
        if suffix == ".npy":
            np.save(array := io.BytesIO(), joints)
            return array.getvalue()
        return (render_gif if suffix == ".gif" else render_mp4)(joints, caption, fps=fps)


def to_glb(joints: np.ndarray, fps: float | None = None, name: str = "motion", loops: bool = False) -> bytes:
    rig = standard_rig(skeleton_of(joints))
    found = {joint_name: joint for joint, joint_name in enumerate(rig.names)}
    return to_figure(rig, found, standard_animation(joints).resampled(fps, loops), name)


def render_mp4(joints: np.ndarray, title: str = "", size: int = 720, fps: float | None = None) -> bytes:
    """Draw what `render_gif` draws, as H.264."""
    import imageio_ffmpeg

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "motion.mp4"
        # The index goes first, so that a browser can play the file while it loads.
        options = ["-movflags", "+faststart", "-r", str(rate := fps or skeleton_of(joints).fps)]
        with closing(imageio_ffmpeg.write_frames(str(path), (size, size), fps=rate, output_params=options)) as video:
            video.send(None)
            for frame in range(len(joints)):
                video.send(_draw(joints, frame, title, size * _OVERSAMPLING).reduce(_OVERSAMPLING).tobytes())
        return path.read_bytes()


def render_gif(joints: np.ndarray, title: str = "", size: int = 360, fps: float | None = None) -> bytes:
    """Draw joints `(T, J, 3)`, in metres, on a tiled floor, with the left limbs blue and the right ones orange."""
    frames = [_draw(joints, frame, title, size * _OVERSAMPLING).reduce(_OVERSAMPLING) for frame in range(len(joints))]
    palette = frames[len(frames) // 2].quantize(32)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    # A GIF counts in hundredths of a second, so each frame's end is rounded and not its length.
    ends = np.round(np.arange(len(joints) + 1) * 100 / (fps or skeleton_of(joints).fps))
    duration = [10 * int(hundredths) for hundredths in np.diff(ends)]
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


def to_bvh(joints: np.ndarray, fps: float | None = None, loops: bool = False) -> str:
    """Return the text of a BVH file in metres, Y up, whose zero pose is a T-pose."""
    skeleton = skeleton_of(joints)
    offsets, rotations = fit_rotations(joints)
    translations = np.tile(offsets, (len(joints), 1, 1))
    translations[:, 0] = joints[:, 0]
    animation = Animation(translations, rotations, skeleton.fps).resampled(fps, loops)
    return format_bvh(plain_joints(skeleton.joint_names, skeleton.parents, offsets), animation)


def _children(skeleton: Skeleton, joint: int) -> list[int]:
    return [child for child, parent in enumerate(skeleton.parents) if parent == joint]


def _forks(skeleton: Skeleton) -> dict[int, tuple[int, int, int]]:
    """Return the two joints with three children: one to the left, one to the right and one above."""
    right_leg, left_leg, spine, right_arm, left_arm = skeleton.chains
    return {
        left[0]: (left[1], right[1], spine[spine.index(left[0]) + 1])
        for left, right in ((left_leg, right_leg), (left_arm, right_arm))
    }
