"""From a capture as it was exported to joints on one of our skeletons.

First come its first frame, up axis and frame rate. Then limbs keep their directions, and the torso follows the body.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from hf_rlft.errors import InputError
from hf_rlft.motion.data.bvh import Capture
from hf_rlft.motion.data.joint_names import REQUIRED, SIDES, find_joints
from hf_rlft.motion.data.reading import UP_AXES, MotionDataConfig
from hf_rlft.motion.data.skeleton import Skeleton, body_frame, bones, chain_bones, shortest_arc, unit

MAX_SECONDS = 3600

AXES = dict(zip(UP_AXES, np.concatenate([np.eye(3), -np.eye(3)]), strict=True))
_UPRIGHT_COSINE = 0.8
_LONGEST_BLEND = 0.06
_LIMB_BONES = (("UpLeg", "Leg"), ("Leg", "Foot"), ("Arm", "ForeArm"), ("ForeArm", "Hand"))
# As a share of the leg. Rigs have helper joints that lie on their parents, and so point nowhere.
SHORTEST_BONE = 0.02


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
        up_axis = guess_up_axis(body[first:], capture.zero_pose[[found[name] for name in REQUIRED]])
    to_y_up = shortest_arc(AXES[up_axis], AXES["y"]).as_matrix().round()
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


def guess_up_axis(body: np.ndarray, zero_pose: np.ndarray) -> str:
    """Weigh several signs, as each fails alone: people lie down, and some rigs' zero pose is not a human's."""
    head, feet = REQUIRED.index("Head"), [REQUIRED.index("LeftFoot"), REQUIRED.index("RightFoot")]

    def evidence(name: str) -> float:
        axis = AXES[name]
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


def leg_length(capture: Capture, found: dict[str, int]) -> float:
    """Return the length from hip to ankle, which stands in for the file's unit."""
    for side in SIDES:
        for start, end in _LIMB_BONES:
            if _length(capture, found[side + start], found[side + end]) < 1e-6:
                names = f"'{capture.names[found[side + start]]}' and '{capture.names[found[side + end]]}'"
                raise InputError(
                    f"{capture.path}: {names} lie at one point, so cannot be {side + start} and {side + end}. "
                    "Name the right joints in `joint_map`."
                )
    return sum(_length(capture, found[f"Right{start}"], found[f"Right{end}"]) for start, end in _LIMB_BONES[:2])


def retarget(capture: Capture, found: dict[str, int], skeleton: Skeleton) -> np.ndarray:
    """Return joints `(T, J, 3)` in metres, for a capture with Y up.

    Args:
        found: The capture's joints by our names, from `find_joints`.
    """
    leg = leg_length(capture, found)
    scale = skeleton.bone_lengths[skeleton.leg].sum() / leg
    if (joints := _native_joints(capture, skeleton)) is not None:
        if not skeleton.has_standard_lengths:
            return joints * 10 ** np.round(np.log10(scale))
        # Here, as `joints_to_features` would scale the path by the first frame's leg, and a generated one wobbles.
        return chain_bones(joints[:, 0] * scale, unit(bones(joints)) * skeleton.bone_lengths[:, None])

    at = {name: capture.positions[:, joint] for name, joint in found.items()}
    directions = np.zeros((len(capture.positions), skeleton.num_joints, 3))

    def as_in_t_pose(joint: int, leftwards: np.ndarray, above: np.ndarray) -> np.ndarray:
        return body_frame(leftwards, above) @ skeleton.t_pose_directions[joint]

    right_leg, left_leg, spine, right_arm, left_arm = skeleton.chains
    hips, shoulders = at["LeftUpLeg"] - at["RightUpLeg"], at["LeftArm"] - at["RightArm"]
    between_hips = (at["LeftUpLeg"] + at["RightUpLeg"]) / 2
    backbone = _backbone(capture, found, between_hips, skeleton)
    for parent, joint in pairwise(spine):
        directions[:, joint] = backbone[joint] - backbone[parent]
    directions[:, spine[-1]] = as_in_t_pose(spine[-1], shoulders, directions[:, spine[-1]])
    chest_up = backbone[spine[-2]] - backbone[spine[-3]]

    for side, leg_chain, arm_chain in (("Left", left_leg, left_arm), ("Right", right_leg, right_arm)):
        directions[:, leg_chain[1]] = as_in_t_pose(leg_chain[1], hips, backbone[spine[1]] - between_hips)
        for joint in arm_chain[1:-2]:
            directions[:, joint] = as_in_t_pose(joint, shoulders, chest_up)
        collar = find_collar(capture, found, side, SHORTEST_BONE * leg)
        if collar is not None and f"{side}Shoulder" in skeleton.joint_names:
            directions[:, skeleton.joint(f"{side}Arm")] = at[f"{side}Arm"] - capture.positions[:, collar]
        for start, end in _LIMB_BONES:
            directions[:, skeleton.joint(side + end)] = at[side + end] - at[side + start]

        shin, toe = at[f"{side}Leg"] - at[f"{side}Foot"], find_toe(capture, found, side, SHORTEST_BONE * leg)
        for joint in leg_chain[4:]:
            flat = as_in_t_pose(joint, hips, shin)
            directions[:, joint] = flat if toe is None else capture.positions[:, toe] - at[f"{side}Foot"]
    return _lift_sunken_toes(backbone[0] * scale, unit(directions) * skeleton.bone_lengths[:, None], skeleton)


def _lift_sunken_toes(root: np.ndarray, vectors: np.ndarray, skeleton: Skeleton) -> np.ndarray:
    """Chain the bones. A clip's lowest point becomes its floor, so one glitch of a toe would make the rest float."""
    joints = chain_bones(root, vectors)
    floor = np.percentile(joints[..., 1].min(axis=1), 2) - 0.01
    for joint in (*skeleton.chains[0][4:], *skeleton.chains[1][4:]):
        rise = vectors[:, joint, 1]
        rise = np.clip(floor - joints[:, skeleton.parents[joint], 1], rise, np.maximum(rise, 0))
        reach = np.sqrt(np.maximum(skeleton.bone_lengths[joint] ** 2 - rise**2, 0))
        vectors[:, joint] = unit(vectors[:, joint] * [1, 0, 1]) * reach[:, None] + rise[:, None] * [0, 1, 0]
        joints = chain_bones(root, vectors)
    return joints


def _native_joints(capture: Capture, skeleton: Skeleton) -> np.ndarray | None:
    """Return the positions as they are, if the rig is the skeleton itself."""
    if not set(skeleton.joint_names) <= set(capture.names):
        return None
    order = [capture.names.index(name) for name in skeleton.joint_names]
    if [capture.parents[joint] for joint in order[1:]] != [order[parent] for parent in skeleton.parents[1:]]:
        return None
    left, right = (order[skeleton.joint(f"{side}UpLeg")] for side in SIDES)
    # LAFAN1 and others share HumanML3D's names, but their root is level with the hips, where SMPL's is well above.
    level = _length(capture, left, right) > 0.95 * (
        _length(capture, order[0], left) + _length(capture, order[0], right)
    )
    return None if level and skeleton.has_standard_lengths else capture.positions[:, order]


def _backbone(capture: Capture, found: dict[str, int], start: np.ndarray, skeleton: Skeleton) -> dict[int, np.ndarray]:
    """Space the skeleton's spine along the line that runs from between the hips, through the rig's, to the head."""
    pelvis = {*capture.ancestors(found["LeftUpLeg"]), *capture.ancestors(found["RightUpLeg"])}
    above = [joint for joint in reversed(capture.ancestors(found["Head"])) if joint not in pelvis]
    line = np.stack([start, *(capture.positions[:, joint] for joint in (*above, found["Head"]))], axis=1)
    along = np.cumsum([0, *np.median(np.linalg.norm(np.diff(line, axis=1), axis=-1), axis=0)])

    spine, hip = list(skeleton.chains[2]), skeleton.joint("LeftUpLeg")
    heights = np.cumsum(skeleton.bone_lengths[spine]) - skeleton.t_pose_directions[hip, 1] * skeleton.bone_lengths[hip]
    weights = [np.interp(heights / heights[-1] * along[-1], along, corner) for corner in np.eye(len(along))]
    return dict(zip(spine, np.einsum("cs,tcx->stx", np.array(weights), line), strict=True))


def find_collar(capture: Capture, found: dict[str, int], side: str, shortest: float) -> int | None:
    """Return the joint at which the arm leaves the spine, if it is not the shoulder itself."""
    shoulder, spine = found[f"{side}Arm"], capture.ancestors(found["Head"])
    branch = [joint for joint in capture.ancestors(shoulder) if joint not in spine]
    return next((joint for joint in branch if _length(capture, joint, shoulder) > shortest), None)


def find_toe(capture: Capture, found: dict[str, int], side: str, shortest: float) -> int | None:
    """Return the toe, or else the foot's farthest child, such as its end site."""
    ankle = found[f"{side}Foot"]
    children = [joint for joint, parent in enumerate(capture.parents) if parent == ankle]
    children.sort(key=lambda joint: -_length(capture, ankle, joint))
    named = [found[f"{side}Toe"]] if f"{side}Toe" in found else []
    return next((joint for joint in named + children if _length(capture, ankle, joint) > shortest), None)


def _length(capture: Capture, start: int, end: int) -> float:
    return float(np.median(np.linalg.norm(capture.positions[:, end] - capture.positions[:, start], axis=-1)))
