"""Teach a tiny LM to write shopping lists as JSON: SFT on careless lists, and then GRPO with a cost.

Usage: python examples/text.py OUT_DIR
"""

import json
import sys
from pathlib import Path

import hf_rlft
from hf_rlft.text import (
    TextEvaluator,
    TextGRPOConfig,
    TextGRPOTrainer,
    TextSFTConfig,
    TextSFTTrainer,
    made_up_lists,
    make_scorer,
)

out_dir = Path(sys.argv[1])
# For your own prompts, call `load_data(path)`.
data = made_up_lists({"train": 1000, "test": 64})
foods = sorted({food for solution in data["train"]["solution"] for food in json.loads(solution)})
schema = {"type": "array", "items": {"enum": foods}, "minItems": 1, "maxItems": 6}
common = {
    "save_strategy": "no",
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "activation_checkpointing": False,
}

# Any Hub model can replace `untrained`.
sft = TextSFTConfig(str(out_dir / "sft"), **common, json_schema=schema, max_steps=80, learning_rate=3e-3)
trainer = TextSFTTrainer("untrained", sft, data["train"])
trainer.train()
trainer.save_model()


def entries(completions, **columns):
    return [len(json.loads(text)) for text in completions]


# The grammar was saved with the SFT model, so it applies here too.
rl = TextGRPOConfig(
    str(out_dir), **common, max_steps=15, per_device_train_batch_size=64, learning_rate=1e-3, max_completion_length=64
)
recall = make_scorer("word_recall")
trainer = TextGRPOTrainer(out_dir / "sft", rl, data["train"], reward_funcs=recall, costs=hf_rlft.Cost(entries, limit=4))
scorers = {"recall": recall, "entries": entries}
evaluator = TextEvaluator(data["test"], trainer.processing_class, scorers, trainer.grammar, temperature=1.0)

before = evaluator(trainer.model)
trainer.train()
after = evaluator(trainer.model)
trainer.save_model()

for name in scorers:
    print(f"held-out {name}: {before[name].value:.2f} after SFT, {after[name].value:.2f} after GRPO")
print(prompt := data["test"][0]["prompt"], hf_rlft.load(out_dir)(prompt))
