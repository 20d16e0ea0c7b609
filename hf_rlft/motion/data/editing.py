"""Retiming, joining and looping motions, so that no joint jumps.

Edits are made on a track, in which they are all linear. A track has a row for each frame, with its joints in the world,
the lengths of its bones, and its heading. It has one more row than its features, for where the last step lands.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from hf_rlft.motion.data.features import (
    CONTACT_HEIGHT,
    ROOT_STEP,
    ROOT_TURN,
    features_of_placed,
    features_to_joints,
    headings,
    local_poses,
)
from hf_rlft.motion.data.skeleton import bones, chain_bones, skeleton_of, unit

_FLAT = np.array([1.0, 0.0, 1.0])
# The steps within so many frames of a join count as the join's.
JOIN_REACH = 3
# A join is smoothed over more and more frames, until its steps are at most so many times the largest elsewhere.
_SMOOTHINGS, _JOIN_LIMIT = (1, 1, 1.5, 1.5, 2, 2, 3, 3, 4, 4), 1.1
_LEAST_BLEND = 8
# An ending is judged by its speed over so many frames, in the action's mean speeds, plus the two costs below.
_SETTLING_FRAMES, _MOST_DROPPED = 10, 24
_PER_METRE_ALOFT, _PER_SHARE_DROPPED = 30, 3
# A loop's cut may be this many times longer or shorter than asked for, and is sought among so many frames at each end.
LOOP_STRETCH, _LOOP_SEARCH = 1.25, 200
# In metres: what a radian of heading counts for at a seam, and a mismatch that nobody sees.
_PER_RADIAN, _UNSEEN = 0.15, 0.02


def to_track(features: np.ndarray) -> np.ndarray:
    following = np.concatenate([features, 2 * features[-1:] - features[-2:][:1]])
    joints = features_to_joints(following).astype(np.float64)
    lengths = np.linalg.norm(bones(joints), axis=-1)
    return np.concatenate([joints.reshape(len(joints), -1), lengths, headings(following)[:, None]], axis=1)


def joints_of(track: np.ndarray) -> np.ndarray:
    """Return a view of shape `(T, J, 3)`."""
    return track[:, : 3 * (track.shape[1] // 4)].reshape(len(track), -1, 3)


def to_features(track: np.ndarray) -> np.ndarray:
    joints = _rigid_joints(track)
    return features_of_placed(joints * skeleton_of(joints).units_per_metre, track[:, -1])


def _rigid_joints(track: np.ndarray) -> np.ndarray:
    """A blend of two poses has shorter bones than either, so they get their lengths back here."""
    joints = joints_of(track)
    return chain_bones(joints[:, 0], unit(bones(joints)) * track[:, joints[0].size : -1, None])


def largest_steps(joints: np.ndarray) -> np.ndarray:
    """Return how far the fastest joint moves from each frame to the next."""
    return np.linalg.norm(np.diff(joints, axis=0), axis=-1).max(axis=1)


def join_ratio(joints: np.ndarray, joins: Sequence[int], new: slice | None = None) -> float:
    """Return the largest step at these joins over the largest elsewhere. A join is the first frame of a later part.

    Args:
        new: The frames that were not given. A step between two given frames is no join's.
    """
    steps = largest_steps(joints)
    at_joins = _near(joins, len(steps))
    if new is not None:
        at_joins[: max(0, new.start - 1)] = at_joins[new.stop :] = False
    if at_joins.all() or not at_joins.any():
        return 0.0
    return float(steps[at_joins].max() / max(steps[~at_joins].max(), 1e-6))


def _near(joins: Sequence[int], num_steps: int) -> np.ndarray:
    return (np.abs(np.arange(num_steps)[:, None] - (np.array(joins) - 1)) <= JOIN_REACH).any(axis=1)


def retimed(features: np.ndarray, edges: Sequence[int], new_edges: Sequence[int]) -> np.ndarray:
    """Speed each part up or slow it down, so that the frames at `edges` move to `new_edges`. Both run from 0."""
    if list(edges) == list(new_edges):
        return features
    return to_features(_at(to_track(features), np.interp(np.arange(new_edges[-1] + 1), new_edges, edges)))


def _at(track: np.ndarray, times: np.ndarray) -> np.ndarray:
    before = np.minimum(times.astype(int), len(track) - 2)
    return track[before] + (times - before)[:, None] * (track[before + 1] - track[before])


def settled_length(features: np.ndarray) -> int:
    """Return how many frames to keep, so that an action does not end in the air or on its way into another burst.

    A steady walk is as restless at every frame, so it keeps them all.
    """
    if (count := len(features)) < 2 * _SETTLING_FRAMES:
        return count
    joints, lengths = features_to_joints(features), np.arange(count, count - min(count // 4, _MOST_DROPPED) - 1, -1)
    steps, heights = largest_steps(joints), joints[..., 1].min(axis=1)
    speeds = np.array([steps[: length - 1][-_SETTLING_FRAMES:].mean() for length in lengths]) / (steps.mean() + _UNSEEN)
    in_the_air = (heights[lengths - 1] - max(0, heights.min()) - 2 * CONTACT_HEIGHT).clip(min=0)
    return int(lengths[(speeds + _PER_METRE_ALOFT * in_the_air + _PER_SHARE_DROPPED * (1 - lengths / count)).argmin()])


def eased(features: np.ndarray, joins: Sequence[int]) -> np.ndarray:
    """Smooth each join at which the body moves faster than anywhere else."""
    track, is_changed = to_track(features), False
    floor = _floor(track)
    for width in _SMOOTHINGS:
        steps = largest_steps(joints_of(track[:-1]))
        elsewhere = steps[~_near(joins, len(steps))].max(initial=0) or np.inf
        abrupt = [join for join in joins if steps[_near([join], len(steps))].max(initial=0) > _JOIN_LIMIT * elsewhere]
        if not abrupt:
            break
        distances = np.abs(np.arange(len(track))[:, None] - (np.array(abrupt) - 0.5)).min(axis=1)
        weights = _fall((distances - JOIN_REACH) / (3 * width))[:, None]
        track, is_changed = track + weights * (gaussian_filter1d(track, width, axis=0, mode="nearest") - track), True
        # Or a limb that swings far would only be shortened, and would still flick across.
        joints_of(track)[:] = _rigid_joints(track)
        _lift(track, floor)
    return to_features(track) if is_changed else features


def bridged(start: np.ndarray, new: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the three parts as one, with `new` bent to meet the others in pose and velocity. They may be empty."""
    if not len(start) + len(end):
        return new
    before, after = start[-2:], end[:2]
    track = to_track(np.concatenate([before, new, after]))
    floor = _floor(track)
    inner = track[len(before) : len(before) + len(new)]
    if len(start):
        _bend(inner, track[1], track[1] - track[0])
    if len(end):
        _bend(inner[::-1], track[-3], track[-3] - track[-2])
    _lift(inner, floor)
    return np.concatenate([start, to_features(track)[len(before) : len(before) + len(new)], end])


def _bend(track: np.ndarray, previous: np.ndarray, velocity: np.ndarray) -> None:
    """In place, make a track's first row follow on from `previous`, by an offset that dies away (inertialization)."""
    own_velocity = track[min(1, len(track) - 1)] - track[0]
    offset = previous + velocity - track[0]
    # Spread so thinly that it adds at most half of the track's own top speed.
    distance = np.linalg.norm(joints_of(offset[None]), axis=-1).max()
    top_speed = largest_steps(joints_of(track)).max(initial=1e-3)
    length = min(len(track), max(_LEAST_BLEND, 3 * distance / top_speed))
    track += _fall(np.arange(len(track)) / length)[:, None] * offset + _nudge(len(track)) * (velocity - own_velocity)


def _floor(track: np.ndarray) -> float:
    return min(0.0, joints_of(track)[:-1, :, 1].min())


def _lift(track: np.ndarray, floor: float) -> None:
    """In place, raise each frame that an edit has pushed through the floor."""
    joints_of(track)[..., 1] += (floor - _rigid_joints(track)[..., 1].min(axis=1, keepdims=True)).clip(min=0)


def _fall(progress: np.ndarray) -> np.ndarray:
    """Go from 1 to 0, with no slope at either end."""
    progress = progress.clip(0, 1)
    return 1 - progress**2 * (3 - 2 * progress)


def _nudge(count: int) -> np.ndarray:
    """Return a column that starts at 0 with a slope of 1, and soon comes to rest at 0."""
    frames = np.arange(count)[:, None]
    return frames * (1 - frames / min(count, _LEAST_BLEND)).clip(min=0) ** 2


def interpolated(features: np.ndarray, gap: slice) -> np.ndarray:
    """Replace some frames of a clip by a straight line between their neighbours."""
    track = to_track(features)
    track[gap] = np.linspace(track[gap.start - 1], track[gap.stop], gap.stop - gap.start + 2)[1:-1]
    changed = slice(gap.start - 1, gap.stop)
    return np.concatenate([features[: changed.start], to_features(track)[changed], features[changed.stop :]])


class Cut(NamedTuple):
    """Frames from `first` up to `last`, which is like `first`. A lower `cost` makes a better loop."""

    cost: float
    first: int
    last: int


def best_cut(features: np.ndarray, num_frames: int | None) -> Cut:
    """Find the part whose ends are most alike for how much it moves. Without that, standing still would always win.

    Args:
        num_frames: About how long the part must be. By default, half of the motion or more.
    """
    count, poses = len(features), local_poses(features).astype(np.float64)
    scale = poses.shape[1] ** -0.5
    poses = scale * poses.reshape(count, -1)
    travel = features[:, ROOT_STEP] / skeleton_of(features).units_per_metre
    states = np.concatenate([poses, 3 * np.gradient(poses, axis=0), 3 * travel], axis=1)
    firsts, lasts = np.arange(min(count, _LOOP_SEARCH))[:, None], np.arange(max(0, count - _LOOP_SEARCH), count)[None]
    turns = headings(features)
    mismatch = cdist(states[firsts[:, 0]], states[lasts[0]]) + _PER_RADIAN * np.abs(_wrap(turns[lasts] - turns[firsts]))

    lengths = np.maximum(lasts - firsts, 1)
    sums, squares = (np.cumsum(x, axis=0) - x for x in (poses, np.square(poses).sum(axis=1)))
    means_squared = cdist(sums[firsts[:, 0]], sums[lasts[0]], "sqeuclidean") / lengths**2
    spread = np.sqrt(((squares[lasts] - squares[firsts]) / lengths - means_squared).clip(min=1e-8))
    least, most = (num_frames / LOOP_STRETCH, num_frames * LOOP_STRETCH) if num_frames else ((count - 1) / 2, count)
    # Retiming changes the action's speed.
    stretch = np.maximum(lengths / num_frames, num_frames / lengths) ** 3 if num_frames else 1
    costs = np.where((lasts - firsts >= least) & (lengths <= most), stretch * (mismatch + _UNSEEN) / spread, np.inf)
    row, column = np.unravel_index(costs.argmin(), costs.shape)
    return Cut(float(costs[row, column]), int(firsts[row, 0]), int(lasts[0, column]))


def _wrap(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi


def looped(features: np.ndarray, num_frames: int) -> np.ndarray:
    """Bend a motion whose last frame is like its first, so that it is that frame again. The result leaves it out.

    The loop also ends facing the way it began, so that a player which starts it again shows no turn.
    """
    features = features.copy()
    features[:, ROOT_TURN] -= _wrap(headings(features)[-1]) / 2 / (len(features) - 1)
    track = _at(to_track(features), np.linspace(0, len(features) - 1, num_frames + 1))
    floor, offset = _floor(track), track[0] - track[-1]
    joints_of(offset[None])[:] -= offset[:3] * _FLAT
    offset[-1] = 0
    track += np.linspace(-0.5, 0.5, len(track))[:, None] * offset
    half = (track[1] - track[0] - (track[-1] - track[-2])) / 2
    nudge = _nudge(len(track)) * half
    track -= nudge + nudge[::-1]
    _lift(track, floor)
    return to_features(track)


def looped_whole(features: np.ndarray) -> np.ndarray:
    """Loop a motion whose ends may be quite unlike, by smoothing the seam as a join."""
    half = len(features) // 2
    smooth = np.roll(eased(np.roll(features, half, axis=0), [half]), -half, axis=0)
    return looped(np.concatenate([smooth, smooth[:1]]), len(features))


def without_travel(features: np.ndarray) -> np.ndarray:
    """Keep the root over the origin. It still rises, falls and turns."""
    track = to_track(features)
    joints_of(track)[:] -= joints_of(track)[:, :1] * _FLAT
    return to_features(track)
