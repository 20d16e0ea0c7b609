"""Holding planted feet still, by inverse kinematics of the legs."""

import numpy as np
from scipy.ndimage import find_objects, label

from hf_rlft.motion.data.editing import joints_of, to_features, to_track
from hf_rlft.motion.data.features import CONTACT_HEIGHT
from hf_rlft.motion.data.skeleton import skeleton_of, unit

# In metres a second. A low toe that is faster than this is swinging, unless the other toe is faster still.
_SWING_SPEED = 0.5
# In metres: the furthest that a foot is moved. A longer slide is only shortened, since the leg would have to stretch.
_REACH = 0.15
_RELEASE_FRAMES = 4


def with_locked_feet(features: np.ndarray, frames: slice = slice(None)) -> np.ndarray:
    """Pin each toe to one place for as long as it is planted, and bend the knee to suit. Only `frames` change."""
    track, skeleton = to_track(features), skeleton_of(features)
    joints, (first, stop, _) = joints_of(track), frames.indices(len(features))
    toes = joints[:, skeleton.toes]
    speeds = np.linalg.norm(np.gradient(toes[..., [0, 2]], axis=0), axis=-1) * skeleton.fps
    is_low = toes[..., 1] < CONTACT_HEIGHT
    is_planted = is_low & ((speeds < _SWING_SPEED) | (speeds < speeds[:, ::-1] / 2))

    # The lock fades towards frames that must stay.
    times, freedom = np.arange(len(track)), np.ones(len(track))
    for is_bounded, distances in ((first > 0, times - first), (stop < len(features), stop - 1 - times)):
        freedom *= (distances / _RELEASE_FRAMES).clip(0, 1) if is_bounded else 1
    for side, name in enumerate(("Left", "Right")):
        hip, knee, ankle = (skeleton.joint(name + part) for part in ("UpLeg", "Leg", "Foot"))
        shifts = _shifts(toes[:, side], is_planted[:, side]) * freedom[:, None]
        joints[:, knee], reached = _reach(joints[:, hip], joints[:, knee], joints[:, ankle], joints[:, ankle] + shifts)
        # The foot keeps its tilt.
        foot = [joint for joint in skeleton.chains[1 - side] if joint >= ankle]
        joints[:, foot] += (reached - joints[:, ankle])[:, None]
    return np.concatenate([features[:first], to_features(track)[first:stop], features[stop:]])


def _shifts(toe: np.ndarray, is_planted: np.ndarray) -> np.ndarray:
    """Return how to move a toe `(T, 3)` over the ground: to each contact's middle, and gradually between contacts."""
    shifts, times = np.zeros_like(toe), np.arange(len(toe))
    for (contact,) in find_objects(label(is_planted)[0]):
        shifts[contact] = (np.median(toe[contact], axis=0) - toe[contact]) * [1, 0, 1]
    shifts = unit(shifts) * np.linalg.norm(shifts, axis=1, keepdims=True).clip(max=_REACH)
    is_free = np.convolve(is_planted, np.ones(2 * _RELEASE_FRAMES - 1))[_RELEASE_FRAMES - 1 :][: len(toe)] == 0
    known = is_planted | is_free
    return np.stack([np.interp(times, times[known], column[known]) for column in shifts.T], axis=1)


def _reach(hip: np.ndarray, knee: np.ndarray, ankle: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knee and the ankle of a leg that reaches for a target, with the knee bent the way it was."""
    thigh, shin, before = (np.linalg.norm(x, axis=1, keepdims=True) for x in (knee - hip, ankle - knee, ankle - hip))
    axis = unit(target - hip)
    # A knee snaps as the leg comes fully straight.
    longest = np.maximum(before, 0.99 * (thigh + shin))
    distance = np.linalg.norm(target - hip, axis=1, keepdims=True).clip(np.abs(thigh - shin) + 1e-6, longest)
    along = (thigh**2 - shin**2 + distance**2) / (2 * distance)
    outwards = knee - hip
    for line in (unit(ankle - hip), axis):
        outwards = outwards - (outwards * line).sum(axis=1, keepdims=True) * line
    return hip + along * axis + np.sqrt((thigh**2 - along**2).clip(min=0)) * unit(outwards), hip + distance * axis
