"""A judge with no learned part: whether a body does the measurable things that an English caption names.

It is never a reward, so no policy can tune itself to it.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import grey_opening, uniform_filter1d

from hf_rlft.motion.data.skeleton import skeleton_of, turn

# In metres, radians and metres a second.
_LEAST_TRAVEL = 0.25
_LEAST_TURN = np.radians(30)
_LEAST_JUMP = 0.1
_CROUCHED_HIPS = 0.7
_SLOWEST_WALK, _SLOWEST_RUN = 0.3, 1.6
_LEFT, _RIGHT = 1, -1


class _Body:
    """Measurements of joints `(T, J, 3)`. Those that have a side are positive to the body's own left."""

    def __init__(self, joints: np.ndarray) -> None:
        self.joints, self.skeleton = joints, skeleton_of(joints)

    def joint(self, name: str) -> np.ndarray:
        return self.joints[:, self.skeleton.joint(name)]

    @cached_property
    def heading(self) -> np.ndarray:
        left = self.joint("LeftUpLeg") - self.joint("RightUpLeg") + self.joint("LeftArm") - self.joint("RightArm")
        return np.unwrap(np.arctan2(-left[:, 2], left[:, 0]))

    @property
    def advance(self) -> float:
        """The distance covered in the direction that the body faces at each moment."""
        return turn(np.diff(self.joint("Hips"), axis=0), -self.heading[:-1])[:, 2].sum()

    @property
    def drift(self) -> float:
        """The farthest that the body gets to either side of where it began."""
        return max(turn(self.joint("Hips") - self.joint("Hips")[0], -self.heading[:1])[:, 0], key=abs)

    @property
    def rotation(self) -> float:
        return max(self.heading - self.heading[0], key=abs)

    @property
    def busier_hand(self) -> float:
        """How much farther the left hand moves than the right, as seen from the hips."""
        left, right = (
            turn(self.joint(f"{side}Hand") - self.joint("Hips"), -self.heading) for side in ("Left", "Right")
        )
        return float(np.linalg.norm(left.std(axis=0)) - np.linalg.norm(right.std(axis=0)))

    @property
    def higher_foot(self) -> float:
        return self.joint("LeftFoot")[:, 1].max() - self.joint("RightFoot")[:, 1].max()

    @property
    def leaves_the_ground(self) -> bool:
        """Whether the lowest joint goes up and comes down within a second. A body that floats or climbs does not."""
        lowest, second = self.joints[..., 1].min(axis=1), round(self.skeleton.fps)
        return (lowest - grey_opening(np.pad(lowest, second, "edge"), second)[second:-second]).max() > _LEAST_JUMP

    @property
    def lowest_hips(self) -> float:
        return (self.joint("Hips")[:, 1] - self.joints[..., 1].min(axis=1)).min()

    @property
    def speed(self) -> float:
        """The highest that is kept up for half a second."""
        steps = uniform_filter1d(np.diff(self.joint("Hips")[:, [0, 2]], axis=0), round(self.skeleton.fps / 2), axis=0)
        return np.linalg.norm(steps, axis=1).max() * self.skeleton.fps


@dataclass(frozen=True)
class _Instruction:
    """Applies to a caption that matches `said`, unless it matches `unless` too and so may ask for both."""

    name: str
    said: str
    unless: str
    is_followed: Callable[[_Body], bool]

    def applies_to(self, caption: str) -> bool:
        is_said, is_unclear = (re.search(rf"\b(?:{words})\b", caption) for words in (self.said, self.unless))
        return bool(is_said) and not is_unclear


_NEGATION = r"not|never|without|\w+n['’]t"
_WALKS, _RUNS = r"walk(?:s|ed|ing)?|stroll\w*", r"r[ua]n(?:s|ning)?|jog\w*|sprint\w*"
_JUMPS = r"jump\w*|hop(?:s|ped|ping)?|leap\w*"
_GOES = rf"(?:{_WALKS}|{_RUNS}|{_JUMPS}|(?:side)?step\w*|shuffl\w+)(?: \w+ly)?"
_FORWARD, _BACKWARD = "forwards?|straight|ahead", "backwards?"
_CLOCKWISE, _COUNTER = r"clock[- ]?wise", r"(?:counter|anti)[- ]?"
_TOWARDS = r"(?:(?:to|towards?) )?(?:(?:the|their|his|her|its) )?"
_ON_THE_SPOT = "in place|on the spot|treadmill|stationary"


def _sided(word: str, other: str, sign: int, circling: str, other_circling: str) -> list[_Instruction]:
    way = rf"{_TOWARDS}{word}(?! (?:hand|arm|foot|leg|knee))"
    return [
        _Instruction(f"goes {word}", rf"{_GOES} {way}", f"{other}|back", lambda b: sign * b.drift > _LEAST_TRAVEL),
        _Instruction(
            f"turns {word}",
            rf"(?:turn|veer|curv|spin|pivot)\w*(?: \w+ly| around)? {way}|{circling}",
            f"{other}|{other_circling}|head|arms?|hands?",
            lambda b: sign * b.rotation > _LEAST_TURN,
        ),
        _Instruction(f"{word} hand", f"{word} (?:hand|arm)", f"{other}|both", lambda b: sign * b.busier_hand > 0),
        _Instruction(
            f"{word} foot",
            rf"(?:kick|rais|lift)\w*(?: \w+){{0,4}} {word} (?:foot|leg|knee)|{word} kick",
            f"{other}|both",
            lambda b: sign * b.higher_foot > 0,
        ),
    ]


_JUST_CLOCKWISE = rf"(?<!counter[- ])(?<!anti[- ]){_CLOCKWISE}"
_INSTRUCTIONS = [
    _Instruction("goes forward", f"{_GOES} (?:{_FORWARD})", r"back\w*", lambda b: b.advance > _LEAST_TRAVEL),
    _Instruction("goes backward", f"{_GOES} {_BACKWARD}", _FORWARD, lambda b: b.advance < -_LEAST_TRAVEL),
    *_sided("left", "right", _LEFT, _COUNTER + _CLOCKWISE, _JUST_CLOCKWISE),
    *_sided("right", "left", _RIGHT, _JUST_CLOCKWISE, _COUNTER + _CLOCKWISE),
    _Instruction("jumps", _JUMPS, "down from|off|onto|hip[- ]hop", lambda b: b.leaves_the_ground),
    _Instruction("crouches", r"crouch\w*|squat\w*|kneel\w*", "slightly", lambda b: b.lowest_hips < _CROUCHED_HIPS),
    _Instruction(
        "runs",
        _RUNS,
        rf"{_ON_THE_SPOT}|(?:{_RUNS}) (?:a|his|her|their) (?:hand|finger)s?",
        lambda b: b.speed >= _SLOWEST_RUN,
    ),
    _Instruction(
        "walks",
        _WALKS,
        rf"{_RUNS}|{_JUMPS}|{_ON_THE_SPOT}|fast|quick\w*|brisk\w*",
        lambda b: _SLOWEST_WALK < b.speed < _SLOWEST_RUN,
    ),
]


def check_instructions(caption: str, joints: np.ndarray) -> dict[str, bool]:
    """Return whether joints `(T, J, 3)` follow each instruction that a caption gives. Many captions give none."""
    caption, body = " ".join(caption.lower().split()).replace(" - ", "-"), _Body(joints)
    if re.search(rf"\b(?:{_NEGATION})\b", caption):
        return {}
    return {rule.name: bool(rule.is_followed(body)) for rule in _INSTRUCTIONS if rule.applies_to(caption)}
