"""Train a text-to-motion model on made-up clips: codes, a judge, an LM that speaks in codes, then GRPO.

python examples/motion.py outputs/motion
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import set_seed

import hf_rlft
from hf_rlft.motion import (
    MotionGRPOConfig,
    MotionGRPOTrainer,
    MotionLM,
    MotionSFTConfig,
    MotionSFTTrainer,
    MotionVQVAE,
    MotionVQVAETrainer,
    MotionVQVAETrainingConfig,
    TextMotionEncoder,
    TextMotionEncoderTrainer,
    TextMotionEncoderTrainingConfig,
    procedural_clips,
)

output_dir = Path(sys.argv[1])
set_seed(0)
# For your own clips: `data = hf_rlft.motion.load_data("path/to/clips")`.
data = procedural_clips({"train": 4, "validation": 2})
splits = {"train_dataset": data["train"], "eval_dataset": data["validation"]}
scratch = TemporaryDirectory()
common = {
    "output_dir": scratch.name,
    "per_device_train_batch_size": 16,
    "per_device_eval_batch_size": 64,
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
    "activation_checkpointing": False,
}


def is_short(motions):
    """A reward of your own. Any that has the parameter `motions` is given the decoded motions."""
    return [float(len(motion.joints) <= 64) for motion in motions]


vqvae = MotionVQVAE.from_clips(data["train"], hidden_size=32, codebook_size=32, codebook_dim=8, reset_below=0.2)
args = MotionVQVAETrainingConfig(window_size=16, max_steps=250, learning_rate=4e-3, adam_beta2=0.99, **common)
MotionVQVAETrainer(vqvae, args, **splits).train()

evaluator = TextMotionEncoder.from_clips(data["train"], hidden_size=32, embedding_size=8)
args = TextMotionEncoderTrainingConfig(max_steps=100, learning_rate=5e-3, **common)
TextMotionEncoderTrainer(evaluator, args, **splits).train()

# A tiny random LM. To start from a pretrained one, name it after `vqvae`.
model = MotionLM.from_clips(data["train"], vqvae)
args = MotionSFTConfig(max_steps=100, learning_rate=1e-2, **common)
trainer = MotionSFTTrainer(model, args, evaluator=evaluator, **splits)
before = trainer.evaluate()
trainer.train()

args = MotionGRPOConfig(max_steps=3, learning_rate=1e-4, num_generations=4, num_generations_eval=1, **common)
trainer = MotionGRPOTrainer(model, args, reward_funcs=["foot", is_short], **splits)
trainer.train()
after = trainer.evaluate()
trainer.save_model(output_dir)
scratch.cleanup()

for metric in ("r_precision_top3", "fid"):
    print(f"Held-out {metric}: {before[f'eval_{metric}']:.2f} before, {after[f'eval_{metric}']:.2f} after")
hf_rlft.load(output_dir)("a person jumps", seed=0).save(output_dir / "jump.gif")
