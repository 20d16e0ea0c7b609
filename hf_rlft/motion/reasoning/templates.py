"""Reasoning filled from templates over what a clip's joints do. No person or model wrote it."""

from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from scipy.signal import find_peaks

from hf_rlft.data.storage import FORMAT_VERSION
from hf_rlft.errors import InputError
from hf_rlft.models.saving import load_model
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.skeleton import skeleton_of
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.motion.reasoning.records import codebook_digest

# By the number of joints: the neck, then the left and the right wrist.
_LANDMARKS = {22: (12, 20, 21), 21: (3, 10, 7)}
# Distances are in torsos, from the root to the neck, so that they suit any unit.
_STILL, _RUNNING = 0.4, 2.8
_RAISED, _OVERHEAD, _SWING = 0.55, 1.1, 0.15
_TURN_DEGREES, _BEND_DEGREES = 45, 35
_IN_PLACE = "A person stays in place."


def describe(features: np.ndarray) -> str:
    """Say in a few sentences how a clip travels and turns, and what its hands and its back do."""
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


def annotate(model: Path, clips: Dataset) -> list[dict[str, Any]]:
    """Return a line of chain-of-thought JSONL for each caption. It names no task, so serves both."""
    vqvae, features = load_model(MotionVQVAE, model / "vqvae"), list(iter_features(clips))
    if features[0].shape[1] != vqvae.config.num_features:
        raise InputError(
            f"The clips have {features[0].shape[1]} features, but {model} has {vqvae.config.num_features}."
        )
    marks = {"label_source": "templated", "codebook": codebook_digest(vqvae), "format_version": FORMAT_VERSION}
    rows = zip(clips["id"], clips["captions"], vqvae.encode(features), map(describe, features), strict=True)
    return [
        {"id": name, "caption": caption, "motion_tokens": codes, "reasoning": reasoning, **marks}
        for name, captions, codes, reasoning in rows
        for caption in captions
    ]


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
