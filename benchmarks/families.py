"""Run a tiny random model of each family on both paths, and print what the fast path shares in it.

python -m benchmarks.families               # the usual families
python -m benchmarks.families olmo3 zamba2  # print the rows of other `model_type`s, or of `all`
"""

import logging
import sys
import warnings
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain
from hf_rlft.rollouts.backbone import backbone_of
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings
from tests import families, tiny

FAMILIES = {
    "llama": "attention",
    "qwen3": "attention",
    "smollm3": "attention, some with no positions",
    "olmo3": "sliding windows",
    "phi3": "attention",
    "gemma3": "vision tower, sliding windows",
    "gemma4": "vision tower, shared keys",
    "mistral3": "vision tower",
    "qwen3_vl": "vision tower",
    "qwen3_5": "vision tower, gated delta",
    "qwen3_next": "gated delta, experts",
    "olmo_hybrid": "gated delta",
    "lfm2": "short convolutions",
    "lfm2_moe": "short convolutions, experts",
    "granitemoehybrid": "Mamba-2, experts",
    "nemotron_h": "Mamba-2, experts",
    "falcon_h1": "Mamba-2 beside attention",
    "mamba2": "Mamba-2 alone",
    "jamba": "Mamba-1, experts",
    "minimax": "lightning attention, experts",
    "mixtral": "experts",
    "qwen3_moe": "experts",
    "deepseek_v3": "latent attention, experts",
    "gpt_oss": "attention sinks, experts",
    "qwen4": "vision tower, gated delta, sparse attention",
    "deepseek_v32": "sparse attention, experts",
    "llama4_text": "chunked attention, experts",
    "bloom": "ALiBi",
}
HEADER = "| `model_type` | layers | sampling | update | error of the gradient |\n|---|---|---|---|---|"
SYSTEM = list(range(3, 15))
PROMPTS = [[*SYSTEM, 20, 21, 22]] * 2 + [[*SYSTEM, 25, 26, 27, 28, 29]] * 2 + [[9, 8, 7]]


def gradient(model: Any, log_probs: torch.Tensor) -> torch.Tensor:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = (log_probs * torch.linspace(-1, 2, log_probs.numel()).view_as(log_probs)).sum()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, materialize_grads=True)])


def describe(model_type: str) -> str:
    model = families.model(model_type).eval()
    rollouts, greedy = Rollouts(model, None), SamplingSettings(8, [tiny.EOS], tiny.PAD, do_sample=False)
    prompts = RolloutBatch.from_prompts(PROMPTS, model.device, tiny.PAD)
    same = rollouts.sample(PROMPTS, greedy, 0) == plain.sample(model, prompts, None, greedy, 0).completions()
    sampling = "each distinct prompt once" if rollouts.sampler.uses_own_cache else "shared"
    sampling = "TRL's" if "sampling" in rollouts.fallbacks else sampling if same else "DIFFERS FROM `generate`"
    update, error = "TRL's", ""
    if "scoring" not in rollouts.fallbacks:
        rows = RolloutBatch.from_lists(PROMPTS, [[4, 9, 5, 7, 6, 8, 3][row:] for row in range(5)], model.device)
        settings = ScoringSettings(count_padding=True)
        expected = gradient(model, plain.score(model, rows, None, settings).log_probs)
        found = gradient(model, rollouts.score(model, model, rows, settings).log_probs)
        update = "shared in linear layers and MLPs"
        if not rollouts.sharing.needs_whole_rows:
            update = "shared" if backbone_of(model).hands_on_state else "shared, but for the mixers"
        error = f"{(found - expected).norm() / expected.norm():.0e}"
    layers = FAMILIES.get(model_type, "; ".join(set(rollouts.fallbacks.values()))[:150])
    return f"| `{model_type}` | {layers} | {sampling} | {update} | {error} |"


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if names := sys.argv[1:]:
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if names == ["all"] else names:
            try:
                print(describe(name), flush=True)
            except Exception as error:  # Shrinking spoils some configs.
                print(f"{name} did not run: {type(error).__name__}: {error!s:.150}".replace("\n", " "), flush=True)
        return
    print(HEADER, *map(describe, FAMILIES), sep="\n")


if __name__ == "__main__":
    main()
