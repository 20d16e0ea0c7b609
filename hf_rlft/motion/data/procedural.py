"""Made-up motions with templated captions, so that the demo needs no data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from datasets import DatasetDict
from scipy.spatial.transform import Rotation

from hf_rlft.motion.data import skeleton
from hf_rlft.motion.data.dataset import to_dataset
from hf_rlft.motion.data.features import joints_to_features
from hf_rlft.motion.data.skeleton import turn

LEFT, RIGHT = 1, -1
_HIP, _KNEE, _ANKLE = {LEFT: 1, RIGHT: 2}, {LEFT: 4, RIGHT: 5}, {LEFT: 7, RIGHT: 8}
_SHOULDER, _ELBOW = {LEFT: 16, RIGHT: 17}, {LEFT: 18, RIGHT: 19}
_WAIST = 3
_SUBJECTS = ("a person", "someone", "a man", "a woman", "the figure")
# In metres a second, to the side.
_SLIDE = np.array([0.9, 0.0, 0.0])
_CLIPS_PER_ACTION = {"train": 32, "validation": 4, "test": 8}


class _Body:
    """Joint angles over time, starting from standing with the arms down."""

    def __init__(self, generator: np.random.Generator) -> None:
        frames = int(generator.integers(45, 66))
        self.size = generator.uniform(0.85, 1.15)
        self.phase = 2 * np.pi * generator.uniform(0.9, 1.1) * np.arange(frames) / skeleton.FPS
        progress = np.linspace(0, 1, frames)
        self.there_and_back = np.sin(np.pi * progress) ** 2
        self.held = np.sin(np.pi / 2 * np.clip(5 * np.minimum(progress, 1 - progress), 0, 1)) ** 2
        # Each joint first swings sideways, about Z, then forwards or back, about X.
        self.sideways, self.backwards = np.zeros((2, skeleton.NUM_JOINTS, frames))
        self.heading, self.lift = np.zeros((2, frames))
        for side in (LEFT, RIGHT):
            self.sideways[_SHOULDER[side]] = -side * 1.35

    def joints(self) -> np.ndarray:
        world: list[Rotation] = []
        for joint, parent in enumerate(skeleton.PARENTS):
            local = Rotation.from_euler("zx", np.stack([self.sideways[joint], self.backwards[joint]], axis=1))
            world.append(local if parent < 0 else world[parent] * local)
        rest = skeleton.T_POSE_DIRECTIONS * skeleton.BONE_LENGTHS[:, None]
        bones = np.stack([world[max(parent, 0)].apply(rest[j]) for j, parent in enumerate(skeleton.PARENTS)], axis=1)
        joints = turn(skeleton.chain_bones(np.zeros(3), bones), self.heading[:, None])

        # The lower toe stays where it is, so the body moves by what the legs do.
        toes = joints[:, skeleton.TOES]
        planted = (toes[1:, :, 1] + toes[:-1, :, 1]).argmin(axis=1)
        path = np.zeros((len(joints), 3))
        path[1:] = -np.diff(toes, axis=0)[np.arange(len(planted)), planted].cumsum(axis=0)
        path[:, 1] = self.lift - toes[:, :, 1].min(axis=1)
        return joints + path[:, None]


def _walk(body: _Body, pace: float = 1.0, stride: float = 0.42, turning: float = 0.0) -> None:
    for side in (LEFT, RIGHT):
        swing = side * np.sin(pace * body.phase) * stride * body.size
        # The knee bends while its leg swings through.
        bend = np.maximum(side * np.cos(pace * body.phase), 0) * 2.2 * stride
        body.backwards[_HIP[side]] = -swing - bend / 2
        body.backwards[_KNEE[side]] = bend
        body.backwards[_ANKLE[side]] = swing - bend / 2
        body.backwards[_SHOULDER[side]] = swing
    body.heading = turning * np.linspace(0, 1, len(body.phase))


def _run(body: _Body) -> None:
    _walk(body, pace=1.5, stride=0.7)
    body.backwards[_WAIST] = 0.25
    body.lift = 0.06 * np.sin(1.5 * body.phase) ** 2


def _crouch(body: _Body, depth: np.ndarray) -> None:
    for side in (LEFT, RIGHT):
        body.backwards[_HIP[side]], body.backwards[_KNEE[side]], body.backwards[_ANKLE[side]] = (
            -depth,
            2 * depth,
            -depth,
        )
        body.backwards[_SHOULDER[side]] = -1.3 * depth
    body.backwards[_WAIST] = 0.4 * depth


def _squat(body: _Body) -> None:
    _crouch(body, 1.05 * body.size * body.there_and_back)


def _jump(body: _Body) -> None:
    _crouch(body, 0.6 * np.maximum(np.sin(body.phase), 0))
    body.lift = 0.35 * body.size * np.maximum(-np.sin(body.phase), 0)


def _wave(body: _Body, side: int) -> None:
    body.sideways[_SHOULDER[side]] += side * 1.75 * body.held
    body.sideways[_ELBOW[side]] = side * body.held * (1.1 + 0.55 * body.size * np.sin(1.5 * body.phase))


def _raise_arms(body: _Body) -> None:
    for side in (LEFT, RIGHT):
        body.sideways[_SHOULDER[side]] += side * 2.5 * body.size * body.held


def _kick(body: _Body, side: int) -> None:
    body.backwards[_HIP[side]] = -1.4 * body.size * body.there_and_back**3
    body.backwards[_KNEE[side]] = 4 * body.there_and_back**3 * (1 - body.there_and_back**3)


def _bow(body: _Body) -> None:
    body.backwards[_WAIST] = 1.15 * body.size * body.there_and_back


_ACTIONS: list[tuple[Callable[[_Body], None], tuple[str, ...]]] = [
    (_walk, ("walks forward", "walks straight ahead", "takes a walk")),
    (partial(_walk, pace=-1.0), ("walks backward", "steps backwards", "backs away")),
    (partial(_walk, turning=2.5), ("walks and turns left", "turns to the left", "walks in a curve to the left")),
    (partial(_walk, turning=-2.5), ("walks and turns right", "turns to the right", "walks in a curve to the right")),
    (_run, ("runs forward", "runs", "jogs straight ahead")),
    (_jump, ("jumps up and down", "jumps", "hops in place")),
    (_squat, ("squats", "crouches down and stands up", "does a squat")),
    (partial(_wave, side=LEFT), ("waves with the left hand", "waves their left hand", "waves the left arm")),
    (partial(_wave, side=RIGHT), ("waves with the right hand", "waves their right hand", "waves the right arm")),
    (_raise_arms, ("raises both arms", "puts both hands up", "lifts both arms overhead")),
    (partial(_kick, side=LEFT), ("kicks with the left leg", "kicks with their left foot", "does a left kick")),
    (partial(_kick, side=RIGHT), ("kicks with the right leg", "kicks with their right foot", "does a right kick")),
    (_bow, ("bows", "takes a bow", "bends forward at the waist")),
]


def procedural_clips(clips_per_action: dict[str, int] = _CLIPS_PER_ACTION, sliding: bool = False) -> DatasetDict:
    """Return splits of made-up clips, in the form of `load_data`, for trying things out with no data.

    They show thirteen actions, such as walks, jumps, waves and kicks, at varied sizes and speeds. Each clip lasts about
    two to three seconds and has three templated captions. Every call returns the same clips.

    Args:
        clips_per_action: The name of each split, and how many clips of each action it gets.
        sliding: Whether every other training take of an action slides across the floor, as badly retargeted capture
            does. Imitation copies that fault, and a reward can remove it. Held-out clips never slide.
    """
    generator = np.random.default_rng(0)

    def clip(split: str, number: int) -> dict[str, Any]:
        act, phrases = _ACTIONS[number % len(_ACTIONS)]
        act(body := _Body(generator))
        captions = [f"{generator.choice(_SUBJECTS)} {phrase}" for phrase in phrases]
        joints = body.joints()
        if sliding and split == "train" and number // len(_ACTIONS) % 2:
            joints += np.arange(len(joints))[:, None, None] * _SLIDE / skeleton.FPS
        features = joints_to_features(joints)
        return {"id": f"{split}-{number}", "captions": captions, "tagged_captions": [""] * 3, "features": features}

    return DatasetDict(
        {
            split: to_dataset(clip(split, number) for number in range(count * len(_ACTIONS)))
            for split, count in clips_per_action.items()
        }
    )
