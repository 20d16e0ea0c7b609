"""From a capture as it was exported to joints on our skeleton: its first frame, up axis and frame rate."""

from dataclasses import dataclass, replace

import numpy as np

from hf_rlft.errors import InputError
from hf_rlft.motion.data.capture import Capture
from hf_rlft.motion.data.config import UP_AXES, MotionDataConfig
from hf_rlft.motion.data.geometry import shortest_arc, unit
from hf_rlft.motion.data.joint_names import REQUIRED, find_joints
from hf_rlft.motion.data.retarget import leg_length, retarget
from hf_rlft.motion.data.skeleton import Skeleton

MAX_SECONDS = 3600

_AXES = dict(zip(UP_AXES, np.concatenate([np.eye(3), -np.eye(3)]), strict=True))
_UPRIGHT_COSINE = 0.8
_LONGEST_BLEND = 0.06


@dataclass(frozen=True)
class Take:
    """Joints `(T, J, 3)` in metres, Y up, at their skeleton's frame rate, and how the file was read."""

    joints: np.ndarray
    up_axis: str
    had_rest_pose: bool


def to_take(capture: Capture, skeleton: Skeleton, config: MotionDataConfig, joint_map: dict[str, str]) -> Take:
    fps = config.fps or capture.fps
    if fps < 1 or len(capture.positions) / fps > MAX_SECONDS:
        raise InputError(
            f"{capture.path}: has {len(capture.positions)} frames at {fps:.3g} a second. A take needs 1 or more a "
            f"second, and may last {MAX_SECONDS} seconds. Set `fps` if `Frame Time` is wrong."
        )
    found = find_joints(capture, joint_map)
    leg = leg_length(capture, found)
    body = capture.positions[:, [found[name] for name in REQUIRED]] / leg

    rest_frames = _rest_frames(body, fps) if config.first_frame == "auto" else 0
    first = 1 if config.first_frame == "drop" and len(body) > 1 else rest_frames
    up_axis = config.up_axis
    if up_axis == "auto":
        up_axis = _guess_up_axis(body[first:], capture.zero_pose[[found[name] for name in REQUIRED]])
    to_y_up = shortest_arc(_AXES[up_axis], _AXES["y"]).as_matrix().round()
    positions = _resample(capture.positions[first:], fps / skeleton.fps) @ to_y_up.T
    return Take(retarget(replace(capture, positions=positions), found, skeleton), up_axis, rest_frames > 0)


def _rest_frames(body: np.ndarray, fps: float) -> int:
    """Tell an added rest pose by the leap from it to the motion, and count its frames. Lengths are in legs."""
    # An exporter that smooths its curves spreads the leap over a few frames.
    blend = max(1, round(_LONGEST_BLEND * fps))
    start = body[: blend + 7]
    if len(start) < blend + 2:
        return 0
    limbs = start[0, :-1].reshape(4, 3, 3)
    straight = ((unit(limbs[:, 1] - limbs[:, 0]) * unit(limbs[:, 2] - limbs[:, 1])).sum(axis=-1) > 0.97).all()
    # The leap is in the place or in the pose: a runner's travel would hide one in the pose.
    for frames in (start, start - start.mean(axis=1, keepdims=True)):
        steps = np.linalg.norm(np.diff(frames, axis=0), axis=-1).mean(axis=1)
        usual = steps[blend:].max()
        if steps[0] > max(0.1, (2 if straight else 5) * usual):
            return int(np.argmax(steps <= max(2 * usual, 0.01)))
    return 0


def _guess_up_axis(body: np.ndarray, zero_pose: np.ndarray) -> str:
    """Weigh several signs, as each fails alone: people lie down, and some rigs' zero pose is not a human's."""
    head, feet = REQUIRED.index("Head"), [REQUIRED.index("LeftFoot"), REQUIRED.index("RightFoot")]

    def evidence(name: str) -> float:
        axis = _AXES[name]
        upright = unit(body[:, head] - body[:, feet].mean(axis=1)) @ axis > _UPRIGHT_COSINE
        built_upright = unit(zero_pose[head] - zero_pose[feet].mean(axis=0)) @ axis > _UPRIGHT_COSINE
        lowest = (body @ axis).min(axis=1)
        floor_at_zero = -0.1 < np.median(lowest) < 0.25
        signs = upright.mean() + 0.5 * upright[0] + 0.75 * built_upright + 0.75 * floor_at_zero + 0.25 * (name == "y")
        # A floor stays where it is, while a body travels along the other axes.
        return float(signs - min(lowest.std(), 0.5))

    return max(UP_AXES, key=evidence)


def _resample(positions: np.ndarray, stride: float) -> np.ndarray:
    # `Frame Time` is rounded in files, which must not make 120 frames a second drift against 20.
    stride = round(stride) if abs(stride - round(stride)) < 1e-3 * stride else stride
    times = np.arange(int((len(positions) - 1) / stride + 1e-2) + 1) * stride
    before = np.minimum(times.astype(int), len(positions) - 1)
    after, share = np.minimum(before + 1, len(positions) - 1), (times - before)[:, None, None]
    return (1 - share) * positions[before] + share * positions[after]
