"""Reading a BVH file into joint positions or a rig, and writing one.

pybvh refuses files with position channels below the root, which are common, so this is a reader of our own.
"""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from hf_rlft.data.textfiles import iter_lines, require_size
from hf_rlft.errors import InputError
from hf_rlft.motion.data.rig import Animation
from hf_rlft.motion.data.skeleton import unit

# Appended to a joint's name, for the tip that a BVH file gives it as an `End Site`.
END_SITE = "/End Site"
MAX_BYTES = 256 * 2**20
MAX_JOINTS = 1000
MAX_DEPTH = 100
MAX_HIERARCHY_LENGTH = 4_000_000
MAX_FRAMES = 2_000_000
MAX_POSITIONS = 20_000_000
MAX_VALUE = 1e9

_CHANNEL = re.compile(r"[xyz](position|rotation|scale)")
_TIMING = re.compile(r"Frames(?:\s*:)?\s*(\d{1,12})\s+Frame\s*Time\s*+:?+\s*(\S+)", re.IGNORECASE)
# The most that it has, each of which may stand on a line of its own.
_TIMING_WORDS = 7
_MOST_CHANNELS = 9 * MAX_JOINTS
# A joint's name runs to the end of its line, since 3ds Max puts spaces in it.
_TOKEN = re.compile(r"(?:ROOT|JOINT|End\s?Site)(?![^\s{])[^{}]*|[{}]|[^\s{}]+", re.IGNORECASE)

_END_SITE_LENGTH = 0.05

_Line = tuple[int, str]


@dataclass(frozen=True)
class Capture:
    """World positions, in the file's own unit and axes.

    Attributes:
        parents: −1 for a root. A parent comes before its children.
        positions: Shape `(T, J, 3)`.
        zero_pose: Shape `(J, 3)`, with no joint turned.
    """

    path: Path
    names: list[str]
    parents: list[int]
    positions: np.ndarray
    zero_pose: np.ndarray
    fps: float

    def ancestors(self, joint: int) -> list[int]:
        """Return a joint's parent, that one's parent, and so on."""
        found = []
        while (joint := self.parents[joint]) >= 0:
            found.append(joint)
        return found


@dataclass
class Joint:
    name: str
    parent: int
    offset: list[float] | None = None
    channels: list[str] = field(default_factory=list)

    def axes(self, kind: str) -> str:
        """Return the axes of the `position` or the `rotation` channels, in their order."""
        return "".join(channel[0] for channel in self.channels if channel.endswith(kind))

    def has_three(self, kind: str) -> bool:
        return sorted(self.axes(kind)) == ["x", "y", "z"]

    def with_three(self, kind: str) -> "Joint":
        """Return the joint with a channel of this kind for each axis."""
        if self.has_three(kind):
            return self
        others = [channel for channel in self.channels if not channel.endswith(kind)]
        if kind == "position":
            return replace(self, channels=[*(axis + kind for axis in "xyz"), *others])
        return replace(self, channels=[*others, *(axis + kind for axis in "zxy")])


class _Tokens:
    def __init__(self, path: Path, lines: Iterable[_Line]) -> None:
        self._tokens = ((number, match[0].strip()) for number, line in lines for match in _TOKEN.finditer(line))
        self._path, self._line = path, 1

    def take(self) -> str:
        """Return the next token, or an empty one at the end."""
        self._line, token = next(self._tokens, (self._line, ""))
        return token

    def error(self, problem: str) -> InputError:
        return InputError(f"{self._path}, line {self._line}: {problem}. Export the file again as BVH.")


def read_bvh(path: Path) -> Capture:
    """Read every joint and end site. A joint's position channels replace its `OFFSET`."""
    return _capture(path, *_read(path))


def read_bvh_rig(path: Path) -> tuple[list[Joint], Animation, Capture]:
    """Return a file's hierarchy, its first frame and its capture. With no frames, the zero pose stands in for them."""
    joints, values, fps = _read(path, needs_frames=False)
    translations, rotations, columns = np.array([[joint.offset for joint in joints]]), [], iter(values[0])
    for index, joint in enumerate(joints):
        rotation = Rotation.identity(1)
        for channel, value in zip(joint.channels, columns, strict=False):
            axis = "xyz".index(channel[0])
            if channel.endswith("position"):
                translations[0, index, axis] = value
            elif channel.endswith("rotation"):
                rotation = rotation * Rotation.from_rotvec(value * np.eye(3)[axis], degrees=True)
        rotations.append(rotation)
    return joints, Animation(translations, rotations), _capture(path, joints, values, fps)


def _read(path: Path, needs_frames: bool = True) -> tuple[list[Joint], np.ndarray, float]:
    """Return the joints, their channels' values in each frame, and the frame rate."""
    require_size(path, MAX_BYTES, "Export the take in parts.")
    lines = ((number, text) for number, line in iter_lines(path) if (text := line.strip()))
    hierarchy, motion_line = _up_to_motion(path, lines, needs_frames)
    joints = _read_hierarchy(_Tokens(path, hierarchy))

    count, frame_time, frames = _read_timing(path, lines, motion_line) if motion_line else (0, 1.0, lines)
    if not (count or needs_frames):
        zero_pose = [
            np.array(joint.offset)["xyz".index(channel[0])] if channel.endswith("position") else 0.0
            for joint in joints
            for channel in joint.channels
        ]
        return joints, np.array([zero_pose]), 1 / frame_time
    if count * len(joints) > MAX_POSITIONS:
        raise InputError(f"{path}: frames × joints is more than {MAX_POSITIONS:,}. Export the take in parts.")
    if count > MAX_FRAMES:
        raise InputError(f"{path}: has more than {MAX_FRAMES:,} frames. Export the take in parts.")
    return joints, _read_frames(path, frames, count, sum(len(joint.channels) for joint in joints)), 1 / frame_time


def _capture(path: Path, joints: list[Joint], values: np.ndarray, fps: float) -> Capture:
    parents = [joint.parent for joint in joints]
    zero_pose = np.array([joint.offset for joint in joints], dtype=float)
    for index, parent in enumerate(parents):
        zero_pose[index] += zero_pose[parent] if parent >= 0 else 0
    return Capture(path, [joint.name for joint in joints], parents, _play(joints, values), zero_pose, fps)


def _up_to_motion(path: Path, lines: Iterator[_Line], needs_frames: bool) -> tuple[list[_Line], int]:
    """Return the lines above MOTION, and its own number, which is 0 in a bare hierarchy."""
    hierarchy: list[_Line] = []
    length = 0
    for number, line in lines:
        if not hierarchy and not line[:9].upper().startswith(("HIERARCHY", "ROOT")):
            break
        if line.upper() == "MOTION":
            return hierarchy, number
        if (length := length + len(line) + 1) > MAX_HIERARCHY_LENGTH:
            raise InputError(
                f"{path}, line {number}: no MOTION in the first {MAX_HIERARCHY_LENGTH:,} characters. "
                "Export it again as BVH."
            )
        hierarchy.append((number, line))
    if hierarchy and not needs_frames:
        return hierarchy, 0
    raise InputError(f"{path}: not a whole BVH file, which has HIERARCHY and then MOTION. Export it again as BVH.")


def _read_timing(path: Path, lines: Iterator[_Line], motion_line: int) -> tuple[int, float, Iterator[_Line]]:
    """Return the number of frames, the seconds of one, and the lines that are left."""
    text = ""
    for number, line in islice(lines, _TIMING_WORDS):
        if timing := _TIMING.match(text := f"{text} {line}".lstrip()):
            if not 1e-4 <= (frame_time := _number(timing[2])) <= 1000:
                break
            rest = text[timing.end() :]
            return int(timing[1]), frame_time, chain([(number, rest)] if rest else [], lines)
    raise InputError(f"{path}, line {motion_line}: MOTION needs `Frames: N`, then `Frame Time: SECONDS` above 0.")


def _read_hierarchy(tokens: _Tokens) -> list[Joint]:
    joints: list[Joint] = []
    open_joints: list[int] = []
    while token := tokens.take():
        keyword, *name = token.split(maxsplit=1)
        keyword = keyword.upper()
        if keyword == "HIERARCHY" and not joints:
            continue
        if keyword == "ROOT" or (open_joints and keyword in ("JOINT", "END", "ENDSITE")):
            if len(joints) >= MAX_JOINTS or len(open_joints) >= MAX_DEPTH:
                raise tokens.error(f"a skeleton may have {MAX_JOINTS} joints, nested {MAX_DEPTH} deep")
            parent = open_joints[-1] if open_joints else -1
            open_joints.append(len(joints))
            joints.append(Joint(joints[parent].name + END_SITE if keyword[0] == "E" else "".join(name), parent))
            if tokens.take() != "{":
                raise tokens.error("a `{` is missing")
        elif open_joints and keyword == "OFFSET":
            joints[open_joints[-1]].offset = offset = [_number(tokens.take()) for _ in range(3)]
            if not all(abs(value) <= MAX_VALUE for value in offset):
                raise tokens.error("OFFSET needs three numbers")
        elif open_joints and open_joints[-1] == len(joints) - 1 and keyword == "CHANNELS":
            if not re.fullmatch(r"[0-9]", count := tokens.take()):
                raise tokens.error("CHANNELS needs their number, from 0 to 9")
            joints[-1].channels = [tokens.take().lower() for _ in range(int(count))]
            if not all(map(_CHANNEL.fullmatch, joints[-1].channels)):
                raise tokens.error(f"CHANNELS needs {count} names such as Xposition or Zrotation")
        elif open_joints and keyword == "}":
            if (joint := joints[open_joints.pop()]).offset is None:
                raise tokens.error(f"'{joint.name[:40]}' has no OFFSET")
        else:
            raise tokens.error(f"'{token[:40]}' does not belong here")
    if open_joints or not joints:
        raise tokens.error("a `}` is missing" if joints else "there is no ROOT")
    return joints


def _read_frames(path: Path, lines: Iterator[_Line], count: int, width: int) -> np.ndarray:
    frames, found = np.empty((count, width)), 0
    for number, line in islice(lines, count):
        # Some exporters write the decimal comma of their machine's language.
        words = line.replace(",", ".").split(maxsplit=_MOST_CHANNELS)
        if len(words) != width:
            values = len(words) if len(words) <= _MOST_CHANNELS else f"over {_MOST_CHANNELS}"
            raise InputError(f"{path}, line {number}: has {values} values for {width} channels. Export it again.")
        try:
            frame = np.array(words, dtype=float)
        except ValueError:
            frame = np.array([_number(word) for word in words])
        if not (usable := np.abs(frame) <= MAX_VALUE).all():
            word = words[usable.argmin()][:40]
            raise InputError(f"{path}, line {number}: '{word}' is not a position or an angle. Export it again.")
        frames[found], found = frame, found + 1
    if not (found := found + sum(1 for _ in islice(lines, MAX_FRAMES))):
        raise InputError(f"{path}: holds no frame. Export it again with its animation.")
    if found != count:
        raise InputError(
            f"{path}: says `Frames: {count}`, but holds {found}{' or more' if found == count + MAX_FRAMES else ''}. "
            "Export it again if it was cut short, or else correct that line."
        )
    return frames


def _play(joints: list[Joint], values: np.ndarray) -> np.ndarray:
    positions = np.zeros((len(values), len(joints), 3))
    columns = iter(values.T)
    # The world rotations of the joint's ancestors only, so that a long take fits in memory.
    lineage: list[tuple[int, np.ndarray]] = [(-1, np.eye(3)[None])]
    for index, joint in enumerate(joints):
        while lineage[-1][0] != joint.parent:
            lineage.pop()
        above = rotation = lineage[-1][1]
        offset = np.tile(np.array(joint.offset), (len(values), 1))
        for channel in joint.channels:
            axis, column = "xyz".index(channel[0]), next(columns)
            if channel.endswith("position"):
                offset[:, axis] = column
            elif channel.endswith("rotation"):
                rotation = rotation @ Rotation.from_rotvec(column[:, None] * np.eye(3)[axis], degrees=True).as_matrix()
        positions[:, index] = (above @ offset[..., None])[..., 0]
        positions[:, index] += positions[:, joint.parent] if joint.parent >= 0 else 0
        lineage.append((index, rotation))
    return positions


def _number(word: str) -> float:
    try:
        return float(word.replace(",", "."))
    except ValueError:
        return math.nan


def plain_joints(names: list[str], parents: list[int], offsets: np.ndarray) -> list[Joint]:
    """Return a hierarchy in which every joint turns and the root moves. Its end sites come last."""
    joints = [Joint(*parts).with_three("rotation") for parts in zip(names, parents, offsets.tolist(), strict=True)]
    joints[0] = joints[0].with_three("position")
    tips = unit(offsets) * _END_SITE_LENGTH
    return joints + [Joint(name + END_SITE, j, tips[j].tolist()) for j, name in enumerate(names) if j not in parents]


def format_bvh(joints: list[Joint], animation: Animation) -> str:
    """Return the text of a BVH file. A joint with fewer than three rotation channels must turn only about those."""
    lines = ["HIERARCHY"]
    columns: list[np.ndarray] = []

    def describe(index: int, indent: str) -> None:
        joint = joints[index]
        is_end = joint.name.endswith(END_SITE)
        lines.append(indent + ("End Site" if is_end else f"{'ROOT' if joint.parent < 0 else 'JOINT'} {joint.name}"))
        lines.extend([f"{indent}{{", f"{indent}\tOFFSET {_numbers(joint.offset or ())}"])
        if not is_end:
            lines.append(" ".join([f"{indent}\tCHANNELS {len(joint.channels)}", *map(str.capitalize, joint.channels)]))
            columns.extend(_channel_values(joint, animation.translations[:, index], animation.rotations[index]))
        for child in (child for child, other in enumerate(joints) if other.parent == index):
            describe(child, indent + "\t")
        lines.append(f"{indent}}}")

    for root in (index for index, joint in enumerate(joints) if joint.parent < 0):
        describe(root, "")
    # Six decimals of 1/30 would read back as 30.0003 frames a second.
    frame_time = f"{1 / animation.fps:.9f}".removesuffix("000")
    lines += ["MOTION", f"Frames: {len(animation)}", f"Frame Time: {frame_time}"]
    return "\n".join([*lines, *map(_numbers, np.stack(columns, axis=1).tolist())]) + "\n"


def _channel_values(joint: Joint, translations: np.ndarray, rotations: Rotation) -> Iterator[np.ndarray]:
    order = "".join(dict.fromkeys(joint.axes("rotation") + "xyz"))
    with warnings.catch_warnings():
        # At a gimbal lock the angles are not unique, but still give the right rotation.
        warnings.filterwarnings("ignore", "Gimbal lock")
        angles = dict(zip(order, np.degrees(np.unwrap(rotations.as_euler(order.upper()), axis=0)).T, strict=True))
    for channel in joint.channels:
        if channel.endswith("position"):
            yield translations[:, "xyz".index(channel[0])]
        elif channel.endswith("rotation"):
            yield angles.pop(channel[0], np.zeros(len(translations)))
        else:
            yield np.ones(len(translations))


def _numbers(values: Iterable[float]) -> str:
    return " ".join(f"{value:.6f}" for value in values)
