"""Does PPO teach a pretrained LM? It learns to go on cheerfully from dull openings, and is measured on unseen ones.

    python benchmarks/ppo.py

The reward is a sentiment classifier. An NLI model, which training never sees, judges the same samples, and the starting
model's loss on them shows whether they still read as text.
"""

import argparse
import itertools
import random
import tempfile

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, pipeline

from hf_rlft import PPOConfig, PPOTrainer
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rewards.text_models import Entailment
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings
from hf_rlft.runs.processes import device_defaults
from hf_rlft.runs.results import Measure, summarize, tabulate

OPENINGS = ["The {} was", "I thought the {}", "After the {}, we", "They said the {}", "This {} is", "My first {}"]
TRAINED_ON = "film hotel meal book concert trip lesson game party shop museum flight meeting song garden phone".split()  # noqa: SIM905
HELD_OUT = "play train dinner course market camera wedding match".split()  # noqa: SIM905
LENGTH = 12


def prompts(subjects: list[str]) -> list[str]:
    return [opening.format(subject) for opening, subject in itertools.product(OPENINGS, subjects)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def cheerfulness(prompts: list[str], completions: list[str], **columns: object) -> list[float]:
        labels = classify([a + b for a, b in zip(prompts, completions, strict=True)], batch_size=32)
        return [own["score"] if own["label"] == "POSITIVE" else 1 - own["score"] for own in labels]

    config = PPOConfig(
        tempfile.mkdtemp(),
        **device_defaults(wants_cpu=False),
        seed=args.seed,
        max_steps=args.steps,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=3 * len(prompts(HELD_OUT)),
        num_ppo_epochs=2,
        response_length=LENGTH,
        learning_rate=6e-4,
        value_learning_rate=1.5e-2,
        kl_coef=0.02,
        vf_coef=1.0,
        activation_checkpointing=False,
        logging_steps=2,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = PPOTrainer(
        args.model,
        cheerfulness,
        config,
        train_dataset=Dataset.from_dict({"prompt": prompts(TRAINED_ON)}),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    model, tokenizer, judge, held_out = trainer.model, trainer.processing_class, Entailment(), prompts(HELD_OUT) * 3

    @torch.no_grad()
    def measure() -> dict[str, Measure]:
        ids, end = tokenizer(held_out)["input_ids"], tokenizer.eos_token_id
        samples = trainer.rollouts.sample(ids, SamplingSettings(LENGTH, [end], end), args.seed)
        completions, rows = (
            tokenizer.batch_decode(samples, skip_special_tokens=True),
            RolloutBatch.from_lists(ids, samples, model.device),
        )
        texts = [a + b for a, b in zip(held_out, completions, strict=True)]
        print(*map(repr, random.Random(0).sample(texts, 6)), sep="\n", end="\n\n")
        with model.disable_adapter():
            log_probs = trainer.rollouts.score(model, model, rows, ScoringSettings()).log_probs
        values = {
            "reward": cheerfulness(held_out, completions),
            "NLI: it was good": judge(texts, ["It was good."] * len(texts)),
            "starting model's loss": (-log_probs.sum(dim=1) / rows.completion_mask.sum(dim=1)).tolist(),
        }
        # The samples of one prompt are one example.
        return {name: Measure.mean(np.reshape(own, (3, -1)).mean(axis=0)) for name, own in values.items()}

    before = measure()
    trainer.train()
    for line in tabulate({"start": summarize(before), "ppo": summarize(measure(), start=before)}):
        print(f"| {' | '.join(line)} |")
    trainer.evaluate(Dataset.from_dict({"prompt": held_out}))
    for name in ("reward", "kl", "explained_variance", "eval_explained_variance"):
        print(name, *(f"{line[name]:.2f}" for line in trainer.state.log_history if name in line))


if __name__ == "__main__":
    main()
