"""Teach a tiny T5 to summarize made-up chats at a requested length: SFT, and then RL under costs.

Usage: python examples/summarization.py OUT_DIR
"""

import sys
from pathlib import Path

from transformers import set_seed

import hf_rlft
from hf_rlft.summarization import (
    ConstrainedSummarizationConfig,
    ConstrainedSummarizationTrainer,
    SummarizationSFTConfig,
    SummarizationSFTTrainer,
    Summarizer,
    SummaryEvaluator,
    made_up_chats,
    make_scorer,
)

out_dir = Path(sys.argv[1])
set_seed(0)

# For your own documents and summaries, call `load_data(path)`.
data = made_up_chats({"train": 600, "validation": 8, "test": 32})
# Summaries of up to 6 words are bin 0, and longer ones are bins 1 and 2. Any Hub model can replace `untrained`.
model = Summarizer.from_data(data["train"], model_name_or_path="untrained", length_edges=[6, 11], max_summary_length=32)
evaluator = SummaryEvaluator(model.controls, data["test"])


def report(moment: str) -> None:
    metrics = evaluator(model)
    print(f"{moment}: held-out", {name: round(metrics[name].value, 2) for name in ("control_accuracy", "rouge_l")})


report("before training")
common = {"output_dir": str(out_dir), "save_strategy": "no", "dataloader_pin_memory": False, "disable_tqdm": True}

sft = SummarizationSFTConfig(**common, max_steps=150, per_device_train_batch_size=8, learning_rate=5e-3)
SummarizationSFTTrainer(model, sft, train_dataset=data["train"]).train()
report("after SFT")

rl = ConstrainedSummarizationConfig(
    **common, max_steps=8, per_device_train_batch_size=32, learning_rate=2e-4, activation_checkpointing=False
)
trainer = ConstrainedSummarizationTrainer(
    model,
    rl,
    train_dataset=data["train"],
    reward_funcs=make_scorer("rouge_l", model.controls),
    costs=hf_rlft.Cost(make_scorer("length_bin", model.controls), limit=0.01, initial_multiplier=1),
)
trainer.train()
report("after RL")
trainer.save_model(out_dir)

summarize, chat = hf_rlft.load(out_dir), data["test"][0]["document"]
for length_bin in range(3):
    print(f"bin {length_bin}: {summarize(chat, length_bin=length_bin)}")
