"""What we add to the paper's training. Each is off until its key is set.

`describe` is SFT's `reasoning: templated`, `code_dropout` is SFT's key of that name, and `reword` is RL's
`rewording_share`: RL needs no motion to go with a prompt, so it can learn from other ways to say a caption. `pick_gap`
is `infill_share`, in both, and `splice` is SFT's `continuation_share`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from scipy.signal import find_peaks
from torch import Tensor, nn

from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.skeleton import skeleton_of
from hf_rlft.motion.modeling.language import END_CODES, MAX_CODES, MIN_CODES, START_CODES

# By the number of joints: the neck, then the left and the right wrist.
_LANDMARKS = {22: (12, 20, 21), 21: (3, 10, 7)}
# Distances are in torsos, from the root to the neck, so that they suit any unit.
_STILL, _RUNNING = 0.4, 2.8
_RAISED, _OVERHEAD, _SWING = 0.55, 1.1, 0.15
_TURN_DEGREES, _BEND_DEGREES = 45, 35
_IN_PLACE = "A person stays in place."
_SUBJECT = re.compile(
    r"^\W*(?:(?:an?|the|this) )?(?:person|man|woman|figure|sim|toon|human|guy|someone)\b(?!['’])", re.I
)
_SUBJECTS = ("he", "she", "someone", "somebody", "a woman", "a girl", "a boy", "a kid", "a man", "the character", "")
_CLAUSE_BREAK = re.compile(r"[,.;]? (?:and )?then |[,.;] and |\. ", re.I)
_LEAST_WORDS = 3
_LEAD_IN_SHARE = 0.2
# A splice may skip so many of a clip's first codes, in which the body often only stands.
_LATEST_ENTRY = 4


def describe(features: np.ndarray) -> str:
    """Fill templates with how a clip travels and turns, and what its hands and back do. No person or model writes."""
    joints = features_to_joints(features)
    neck, *wrists = _LANDMARKS[joints.shape[1]]
    # Each joint in its frame's own heading, with the left at +X.
    pose = features[:, 4 : 4 + 3 * (joints.shape[1] - 1)].reshape(len(features), -1, 3)
    spine = joints[:, neck] - joints[:, 0]
    torso = float(np.linalg.norm(spine, axis=1).mean()) or 1.0

    sentences = [_travel(features[:, 1:3] * skeleton_of(features).fps / torso)]
    turn = -2 * np.degrees(features[:, 0].sum())
    if abs(turn) > _TURN_DEGREES:
        sentences.append(f"They turn {'left' if turn > 0 else 'right'}.")
    heights = (joints[:, wrists, 1] - joints[:, :1, 1]) / torso
    # Arms swing high in a brisk walk, too.
    raised = (heights > (_RAISED if sentences[0] == _IN_PLACE else _OVERHEAD)).mean(axis=0) > 0.15
    if raised.any():
        swings = max(_swings(pose[:, wrists[side] - 1, 0] / torso, heights[:, side]) for side in raised.nonzero()[0])
        hands = "both hands" if raised.all() else f"the {'left' if raised[0] else 'right'} hand"
        sentences.append(f"They {'wave' if swings > 2 else 'raise'} {hands}.")
    if np.degrees(np.arccos((spine[:, 1] / torso).clip(-1, 1))).max() > _BEND_DEGREES:
        sentences.append("They bend over.")
    return " ".join(sentences)


def _travel(velocities: np.ndarray) -> str:
    left, forward = velocities.mean(axis=0)
    speed = np.hypot(left, forward)
    if speed < _STILL:
        return _IN_PLACE
    side = "left" if left > 0 else "right"
    if abs(left) > 2 * abs(forward):
        way = f"to the {side}"
    else:
        way = "forward" if forward > 0 else "backward"
        way += f" and to the {side}" if abs(left) > 0.5 * abs(forward) else ""
    return f"A person {'runs' if speed > _RUNNING else 'walks'} {way}."


def _swings(sideways: np.ndarray, heights: np.ndarray) -> int:
    """Count the times that a hand turns back while it is near its highest."""
    turns = np.concatenate([find_peaks(sign * sideways, prominence=_SWING)[0] for sign in (1, -1)])
    return int((heights[turns] > heights.max() - 3 * _SWING).sum())


def reword(caption: str, generator: np.random.Generator) -> str:
    """Give a caption another subject and, half of the time, keep just one of its steps.

    Nearly every caption of a data set begins "a person", and a small LM is thrown by one that does not.
    """
    action, has_subject = _SUBJECT.subn("", caption)
    steps = [step for step in _CLAUSE_BREAK.split(action) if len(step.split()) >= _LEAST_WORDS]
    if len(steps) > 1 and generator.random() < 0.5:
        action = steps[generator.integers(len(steps))]
    subject = generator.choice(_SUBJECTS) if has_subject else ""
    return f"{subject} {action.strip(' .')}".strip() or caption


def pick_gap(num_codes: int, generator: np.random.Generator) -> slice:
    """Pick a run of a clip's codes that leaves at least one after it.

    Short runs are likelier, and so are those that open the clip, which teach leading in with nothing before.
    """
    shortest, longest = min(MIN_CODES + START_CODES, num_codes - 1), num_codes - 1
    length = int(np.exp(generator.uniform(np.log(shortest + 1e-6), np.log(longest + 1))))
    first = 0 if generator.random() < _LEAD_IN_SHARE else int(generator.integers(num_codes - length))
    return slice(first, first + length)


def splice(
    codes: list[int], others: Sequence[list[int]], codebook: np.ndarray, generator: np.random.Generator
) -> tuple[list[int], list[int]]:
    """Return a few codes from one of the other clips, and a clip's codes to follow them, where the two are nearest.

    A clip's own codes always fit its caption, so from them alone a model learns to go on with whatever it finds.
    """
    starts = [other[: generator.integers(START_CODES, len(other) + 1)][-START_CODES:] for other in others]
    entries = codes[: min(_LATEST_ENTRY + 1, len(codes) - MIN_CODES + 1)]
    distances = np.linalg.norm(codebook[[start[-1] for start in starts], None] - codebook[entries], axis=-1)
    row, entry = np.unravel_index(distances.argmin(), distances.shape)
    return starts[row], codes[entry:][: MAX_CODES - START_CODES]


@contextmanager
def code_dropout(lm: Any, code_ids: Sequence[int], share: Callable[[], float], opening_id: int) -> Iterator[None]:
    """In training, swap the current share of the codes that an LM reads for random ones. Its targets stay as they are.

    The next code follows so well from the last few that a model which can trust them all but ignores the caption.

    Args:
        opening_id: The token that ends a prompt. The codes just before it are where the motion must arrive, so stay.
    """

    def swap(embedding: nn.Module, args: tuple[Tensor]) -> tuple[Tensor] | None:
        if not (embedding.training and torch.is_grad_enabled() and share()):
            return None
        [ids], codes = args, args[0].new_tensor(code_ids)
        is_swapped = torch.isin(ids, codes) & (torch.rand(ids.shape, device=ids.device) < share())
        for distance in range(1, END_CODES + 1):
            is_swapped[..., :-distance] &= ids[..., distance:] != opening_id
        return (torch.where(is_swapped, codes[torch.randint_like(ids, len(codes))], ids),)

    with lm.get_input_embeddings().register_forward_pre_hook(swap):
        yield
