"""Sampling for a whole split."""

from collections.abc import Callable, Sequence

import numpy as np

from hf_rlft.motion.modeling.lm import MotionLM, Subject
from hf_rlft.runs.sharing import map_batches

# As `MotionLM.sample`: captions or codes, a seed and a temperature.
Sampler = Callable[[Sequence[Subject], int, float], list[str]]


def sample_in_batches(
    model: MotionLM,
    subjects: Sequence[Subject],
    seeds: tuple[int, ...],
    temperature: float,
    batch_size: int,
    sample: Sampler | None = None,
) -> list[str]:
    """Return a completion for each subject. A batch's seed does not depend on which process samples it."""

    def sample_batch(batch: Sequence[Subject], start: int) -> list[str]:
        seed = int(np.random.SeedSequence([*seeds, start]).generate_state(1)[0])
        return (sample or model.sample)(batch, seed, temperature)

    return map_batches(sample_batch, subjects, batch_size, model.lm)
