"""Decoding a batch of completions once, for all the rewards and costs that look at the motion."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hf_rlft.motion.modeling.language import read_codes, split_reasoning
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.motion.output.motion import Motion
from hf_rlft.rewards.cost import Cost, awaited
from hf_rlft.rewards.reward import Reward

MOTIONS = "motions"


class SharedDecoder:
    """Stands in for a VQ-VAE in rewards, and remembers what it has decoded until it is told to `forget`."""

    def __init__(self, vqvae: MotionVQVAE) -> None:
        self.vqvae, self.config, self.normalize = vqvae, vqvae.config, vqvae.normalize
        self._clips: dict[tuple[int, ...], np.ndarray] = {}

    @property
    def device(self) -> Any:
        return self.vqvae.device

    def decode(self, codes: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Return copies, so that a reward which changes its motions cannot change another's."""
        keys = list(map(tuple, codes))
        if new := [key for key in dict.fromkeys(keys) if key not in self._clips]:
            self._clips.update(zip(new, self.vqvae.decode(new), strict=True))
        return [self._clips[key].copy() for key in keys]

    def forget(self) -> None:
        self._clips.clear()

    def motions(self, columns: dict[str, Any]) -> list[Motion]:
        """Return the motion that each completion writes or, in captioning, the one that it describes."""
        parts = list(map(split_reasoning, columns["completions"]))
        codes = columns.get("codes") or list(map(read_codes, columns["completions"]))
        captions = columns.get("caption") or [answer for _, answer in parts]
        rows = zip(captions, codes, self.decode(codes), parts, strict=True)
        return [Motion(caption, list(own), features, reasoning) for caption, own, features, (reasoning, _) in rows]

    def serving(self, scorer: Callable[..., Any]) -> Callable[..., Any]:
        """Return a scorer that is also given `motions`, if it asks for them."""
        function = scorer.fn if isinstance(scorer, Cost) else scorer
        parameters = inspect.signature(function).parameters
        if MOTIONS not in (function.columns if isinstance(function, Reward) else parameters):
            return scorer
        takes_all = any(own.kind is own.VAR_KEYWORD for own in parameters.values())

        def with_motions(**columns: Any) -> Any:
            columns[MOTIONS] = self.motions(columns)
            return awaited(function(**{name: own for name, own in columns.items() if takes_all or name in parameters}))

        return with_motions
