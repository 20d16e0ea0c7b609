"""Finding a model's best sampler, so that RL is compared with more than a model's default one."""

from dataclasses import dataclass
from functools import partial
from itertools import product

from hf_rlft.motion.evaluation.judge import Judge
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.runs.processes import track
from hf_rlft.runs.results import Measure
from hf_rlft.runs.user_scores import Scorers

METRIC = "r_precision_top3"
_SHOWN = (METRIC, "fid", "foot_skating")


@dataclass(frozen=True)
class Sampling:
    temperature: float
    guidance_scale: float

    def measure(self, judge: Judge, model: MotionLM, user_scorers: Scorers | None = None) -> dict[str, Measure]:
        sample = partial(model.sample, guidance_scale=self.guidance_scale)
        return judge.measure_model(model, self.temperature, sample, user_scorers)


def best_sampling(
    judge: Judge, model: MotionLM, temperatures: list[float], guidance_scales: list[float]
) -> tuple[Sampling, list[list[str]]]:
    """Return the pair with the highest top-3 on the judge's split, and a table of all that were tried."""
    tried = [Sampling(*pair) for pair in product(temperatures, guidance_scales)]
    measures = {sampling: sampling.measure(judge, model) for sampling in track(tried, "Tuning the sampler")}
    best = max(measures, key=lambda sampling: measures[sampling][METRIC].value)
    table = [["temperature", "guidance_scale", *_SHOWN, ""]]
    for sampling, own in measures.items():
        values = (f"{own[name].value:.3f}" for name in _SHOWN)
        table.append(
            [f"{sampling.temperature:g}", f"{sampling.guidance_scale:g}", *values, "chosen" * (sampling == best)]
        )
    return best, table
