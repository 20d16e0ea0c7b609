"""The rows of a motion run's results."""

from pathlib import Path

import numpy as np
from accelerate import PartialState
from datasets import DatasetDict

from hf_rlft.motion.configs import EvaluationConfig
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.evaluation.judge import Judge, measure_vqvae
from hf_rlft.motion.modeling.encoder import TextMotionEncoder
from hf_rlft.motion.modeling.lm import MotionLM, load_part
from hf_rlft.motion.modeling.vqvae import MotionVQVAE
from hf_rlft.runs.results import Results, summarize


def evaluate(models: dict[str, Path], data: DatasetDict, split: str, config: EvaluationConfig, seed: int) -> Results:
    """Measure the models beside the real clips, clips picked at random, and the VQ-VAE's round trip."""
    device, last = PartialState().device, list(models.values())[-1]
    evaluator = load_part(TextMotionEncoder, last / "evaluator").to(device)
    judge = Judge(evaluator, data[split], config.repeats, seed, config.batch_size)

    real = judge.measure([judge.clips] * config.repeats)
    train = data["train"] if "train" in data else data[split]
    generator = np.random.default_rng(seed)
    picks = (
        generator.choice(len(train), len(judge.clips), replace=len(train) < len(judge.clips)) for _ in judge.rounds
    )
    random = judge.measure(list(iter_features(train.select(rows))) for rows in picks)
    # A split is at no distance from itself. Other real clips show how low FID can go with this many.
    real["fid"] = random["fid"]
    rebuilt, of_vqvae = measure_vqvae(load_part(MotionVQVAE, last / "vqvae").to(device), judge.clips)
    results = {
        "real": summarize(real),
        "random": summarize(random),
        "vqvae": summarize(judge.measure([rebuilt] * config.repeats) | of_vqvae),
    }

    previous = None
    for name, folder in models.items():
        model = MotionLM.from_pretrained(folder).to(device)
        measures = judge.measure_model(model, config.temperature)
        measures["multimodality"] = judge.multimodality(
            model, config.temperature, config.multimodality_captions, config.multimodality_samples
        )
        results[name], previous = summarize(measures, start=previous), measures
    return results
