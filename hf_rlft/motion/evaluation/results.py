"""The rows of a motion run's results: baselines, each model, its best sampler, and Chain-of-Motion."""

import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from accelerate import PartialState
from accelerate.utils import gather_object
from datasets import Dataset, DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.motion.configs import EvaluationConfig
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.skeleton import skeleton_for, skeleton_of
from hf_rlft.motion.evaluation.captions import CaptionJudge
from hf_rlft.motion.evaluation.motions import Judge, measure_vqvae
from hf_rlft.motion.evaluation.requests import measure_requests
from hf_rlft.motion.modeling.folder import EVALUATOR, models_for, task_of
from hf_rlft.motion.modeling.language import M2T, Subject
from hf_rlft.motion.modeling.lm import MotionLM, Sampler
from hf_rlft.motion.modeling.published import load_encoder
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.motion.pipeline.search import ChainOfMotion
from hf_rlft.rewards.text_models import BERTScore
from hf_rlft.runs.processes import track
from hf_rlft.runs.results import Measure, Results, ResultsWithTables, summarize
from hf_rlft.runs.user_scores import Scorers

logger = logging.getLogger(__name__)
METRIC = "r_precision_top3"
_SHOWN = (METRIC, "fid", "foot_skating")


def evaluate_models(
    models: dict[str, Path], data: DatasetDict, split: str, config: EvaluationConfig, seed: int
) -> Results:
    """Measure the models of one task beside its baselines, as `hf-rlft evaluate` does.

    For text to motion, the baselines are the split's `real` clips, `random` training clips, and the real clips after a
    round trip through the `vqvae`. The FID of `real` is that of as many training clips. A model that has learned them
    also gets the rows `true_duration` and `filled`, with `interpolated` as the baseline of `filled`. For captioning,
    `prior` is the most frequent training caption, and `nearest` is the first caption of the training clip that the
    evaluator finds nearest.

    `instruction_accuracy` is judged by geometry alone, and is never a reward. Rules find instructions in English
    captions: going forward, back or sideways, turning, which hand or foot, jumping, crouching, and running against
    walking. They skip a caption that names both of two opposites. Captions and rules both err, so read the metric
    beside `real` and `random`. Floating or stopping would lower `foot_skating`, and shows in `contact_share` and
    `length`.

    Some metrics differ from the papers':

    - Intervals resample the clips, since the papers' intervals leave out the test set's own luck.
    - `diversity` uses all pairs of clips. R-precision shares out ties, and fills up its last pool of 32, which the
      papers drop.
    - `rouge_l` is `rouge-score`'s F1 with stemming, where captioning papers weigh recall more. It and `bertscore`,
      which has no idf, take a caption's best score over its references.
    - `cider` runs from 0 to 10, and weighs n-grams by the split's own references. Papers print 100 times that.

    Args:
        models: Each stage's model folder, in the order of training. The last one supplies the evaluator.
        data: The splits, from `load_data`.
        split: The name of the split to measure on.
        config: How to sample, and how often.
        seed: Every model meets the same captions and random numbers, so their differences are paired.
    """
    device, last = PartialState().device, list(models.values())[-1]
    if not (last / EVALUATOR).exists():
        raise InputError(
            f"{last} has no evaluator to measure it with. Pass the trainer an `evaluator`, and save again."
        )
    task, evaluator = config.task or task_of(last), load_encoder(last / EVALUATOR).to(device)
    vqvae, train = MotionVQVAE.from_pretrained(last / "vqvae").to(device), data["train" if "train" in data else split]
    found, known = skeleton_of(next(iter_features(data[split]))), skeleton_for(vqvae.config.num_features)
    if found is not known:
        raise InputError(f"The clips have {found.name}'s skeleton, but the model has {known.name}'s. Name other data.")

    judge: Judge | CaptionJudge
    guidance_scale: float | None
    if task == M2T:
        settings = (config.bertscore_model, config.bertscore_layer, config.bertscore_baseline)
        bertscore = BERTScore(*settings, device=device) if config.bertscore_model else None
        judge = CaptionJudge(evaluator, data[split], seed, config.batch_size, bertscore)
        [(commonest, _)] = Counter(caption for captions in train["captions"] for caption in captions).most_common(1)
        results = {"prior": summarize(judge.measure([commonest] * len(judge.clips)))}
        if "train" in data:
            results["nearest"] = summarize(judge.measure(judge.nearest_captions(train)))
        temperature, guidance_scale = config.caption_temperature, 1.0
    else:
        judge = Judge(evaluator, data[split], config.repeats, seed, config.batch_size)
        results = _motion_baselines(judge, vqvae, train)
        temperature, guidance_scale = config.temperature, config.guidance_scale

    if config.tunes_sampler and "validation" not in data:
        logger.warning("The data has no validation split to tune a sampler on, so there is no `sft_tuned`.")
    elif config.tunes_sampler and split == "validation":
        logger.warning("`sft_tuned` is chosen and measured on the same clips, which flatters it.")
    models = models_for(task, models)
    start, tuned, tables, user_scorers = None, None, {}, config.user_scorers(models)
    for name, folder in models.items():
        model = MotionLM.from_pretrained(folder, task=task).to(device)
        sample = partial(model.sample, guidance_scale=guidance_scale)
        measures = judge.measure_model(model, temperature, timed := _Timed(sample), user_scorers)
        if isinstance(judge, Judge):
            sizes = (config.multimodality_captions, config.multimodality_samples)
            measures["multimodality"] = judge.multimodality(model, temperature, *sizes, sample)
        is_supervised = name.endswith("sft")
        results[name] = summarize(measures, start=None if is_supervised else start)
        start = measures if is_supervised else start
        if is_supervised and isinstance(judge, Judge) and config.tunes_sampler and "validation" in data:
            on_validation = Judge(evaluator, data["validation"], config.tuning_repeats, seed, config.batch_size)
            usual = model.guidance_scale if guidance_scale is None else guidance_scale
            scales = config.tuning_guidance_scales or [usual]
            sampling, tables[f"{name}_tuned: samplers tried on validation"] = best_sampling(
                on_validation, model, config.tuning_temperatures or [temperature], scales
            )
            tuned = sampling.measure(judge, model, user_scorers)
            results[f"{name}_tuned"] = summarize(tuned)
        elif tuned:
            results[name] |= summarize({f"{METRIC}_over_sft_tuned": measures[METRIC].minus(tuned[METRIC])})

    if isinstance(judge, Judge):
        results |= measure_requests(judge, data[split], model, measures, temperature, guidance_scale)
    if config.chain_of_motion:
        results[name] |= summarize({"seconds": timed.measure()})
        plain = replace(config, rounds=1, candidates=config.rounds * config.candidates)
        # With no reasoning to refine, the two are one method.
        searches = {"best_of_n": plain} if model.layout.max_reasoning_length else {}
        for row, search in {**searches, "chain_of_motion": config}.items():
            timed = _Timed(ChainOfMotion(model, search, guidance_scale).sample)
            results[row] = summarize(
                judge.measure_model(model, temperature or 1.0, timed, user_scorers), start=measures
            )
            results[row] |= summarize({"seconds": timed.measure()})
    return ResultsWithTables(results, tables) if tables else results


def _motion_baselines(judge: Judge, vqvae: MotionVQVAE, train: Dataset) -> Results:
    """Measure the real clips, clips picked at random, and the VQ-VAE's round trip."""
    count, repeats = len(judge.clips), len(judge.rounds)
    real = judge.measure([judge.clips] * repeats)
    generator = np.random.default_rng(judge.seed)
    picks = (generator.choice(len(train), count, replace=len(train) < count) for _ in range(repeats))
    random = judge.measure(list(iter_features(train.select(rows))) for rows in picks)
    # A split is at no distance from itself. Other real clips show how low FID can go with this many.
    real["fid"] = random["fid"]
    rebuilt, of_vqvae = measure_vqvae(vqvae, judge.clips)
    return {
        "real": summarize(real),
        "random": summarize(random),
        "vqvae": summarize(judge.measure([rebuilt] * repeats) | of_vqvae),
    }


class _Timed:
    """A sampler that notes how long each of its batches takes for one output."""

    def __init__(self, sample: Sampler) -> None:
        self._sample = sample
        self._batches: list[tuple[float, int]] = []

    def __call__(self, subjects: Sequence[Subject], seed: int, temperature: float) -> list[str]:
        started = time.perf_counter()
        completions = self._sample(subjects, seed, temperature)
        self._batches.append((time.perf_counter() - started, len(subjects)))
        return completions

    def measure(self) -> Measure:
        seconds, sizes = np.array(gather_object(self._batches)).T
        return Measure(lambda rows: float(seconds[rows].sum() / sizes[rows].sum()), len(seconds))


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
    """Return the sampler with the highest top-3, so that RL has more than a default to beat, and a table of all."""
    tried = [Sampling(*pair) for pair in product(temperatures, guidance_scales)]
    measures = {sampling: sampling.measure(judge, model) for sampling in track(tried, "Tuning the sampler")}
    best = max(measures, key=lambda sampling: measures[sampling][METRIC].value)
    table = [["temperature", "guidance_scale", *_SHOWN, ""]]
    for sampling, row in measures.items():
        values = (f"{row[name].value:.3f}" for name in _SHOWN)
        table.append(
            [f"{sampling.temperature:g}", f"{sampling.guidance_scale:g}", *values, "chosen" * (sampling == best)]
        )
    return best, table
