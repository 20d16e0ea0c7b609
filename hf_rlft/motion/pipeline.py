"""Using a trained motion model."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset

from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.modeling import language
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.output.bvh import to_bvh
from hf_rlft.motion.output.gif import render_gif

_FORMATS = (".gif", ".npy", ".bvh")
_BATCH_SIZE = 256
_REPORT_SAMPLES = 4


@dataclass(frozen=True)
class Motion:
    """A generated motion, at 20 frames a second.

    Attributes:
        features: HumanML3D's, shape `(T, 263)`, not normalised.
    """

    caption: str
    codes: list[int]
    features: np.ndarray

    @property
    def joints(self) -> np.ndarray:
        """Shape `(T, 22, 3)`, in metres with Y up."""
        return features_to_joints(self.features)

    def save(self, path: str | Path) -> None:
        """Write an animation (`.gif`), the joints (`.npy`) or a skeleton with rotations (`.bvh`)."""
        path = Path(path)
        extension = _extension(path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                if extension == ".npy":
                    np.save(file, self.joints)
                else:
                    file.write(
                        to_bvh(self.joints).encode() if extension == ".bvh" else render_gif(self.joints, self.caption)
                    )
        except OSError as error:
            raise InputError(f"{path} cannot be written ({error.strerror}). Choose another path.") from None


class TextToMotion:
    """What `hf_rlft.load` returns for a motion model."""

    def __init__(self, folder: Path) -> None:
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self.model = MotionLM.from_pretrained(folder).to(device)

    def __call__(
        self, text: str | Sequence[str], *, seed: int | None = None, temperature: float = 1.0
    ) -> Motion | list[Motion]:
        """Return a motion for a sentence, or a list of them for a list.

        Args:
            seed: For the same motions every time.
            temperature: 0 takes the likeliest code each time.
        """
        return (
            self.generate([text], seed, temperature)[0]
            if isinstance(text, str)
            else self.generate(text, seed, temperature)
        )

    def generate(self, captions: Sequence[str], seed: int | None = None, temperature: float = 1.0) -> list[Motion]:
        if not all(isinstance(caption, str) and caption.strip() for caption in captions):
            raise InputError("The text is empty. Describe a motion, such as 'a person walks forward'.")
        if not temperature >= 0:
            raise InputError(f"`temperature` must be 0 or more, but is {temperature}.")
        captions, seed = [caption.strip() for caption in captions], secrets.randbits(31) if seed is None else seed
        codes = [
            language.read_codes(completion)
            for start in range(0, len(captions), _BATCH_SIZE)
            for completion in self.model.sample(
                captions[start : start + _BATCH_SIZE], (seed + start) % 2**32, temperature
            )
        ]
        return [Motion(*parts) for parts in zip(captions, codes, self.model.vqvae.decode(codes), strict=True)]


def generate(folder: Path, text: str, output: Path | None, seed: int | None) -> str:
    """Write the motion for a sentence to a file, by default a GIF in the working directory, and return its path."""
    if output is None:
        output = next(path for n in range(1, 10**6) if not (path := Path(f"motion-{n}.gif")).exists())
    _extension(output)
    TextToMotion(folder).generate([text], seed)[0].save(output)
    return str(output)


def samples(models: dict[str, Path], clips: Dataset) -> list[tuple[str, dict[str, bytes]]]:
    """Animate a few clips, picked at random, beside each model's motion for their captions."""
    clips = clips.shuffle(0).take(min(_REPORT_SAMPLES, len(clips)))
    captions = [own[0] for own in clips["captions"]]
    columns = {"real": [features_to_joints(features) for features in iter_features(clips)]}
    for name, folder in models.items():
        columns[name] = [motion.joints for motion in TextToMotion(folder).generate(captions, seed=0)]
    return [
        (caption, {name: render_gif(column[row], size=240) for name, column in columns.items()})
        for row, caption in enumerate(captions)
    ]


def _extension(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(
            f"{path}: a motion cannot be written as '{path.suffix}'. End the name in {', '.join(_FORMATS)}."
        )
    return path.suffix.lower()
