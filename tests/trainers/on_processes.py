"""GRPO with a cost on fixed completions, as any number of processes take it. Usage: on_processes FOLDER"""

import os
import sys
from pathlib import Path

import torch
from datasets import Dataset

from hf_rlft import Cost, GRPOTrainer
from hf_rlft.runs.processes import device_defaults
from hf_rlft.trainers.sharding import trained_weights
from tests import tiny
from tests.trainers.setups import PROMPTS, logged, make_trainer, odd_share


class Scripted(GRPOTrainer):
    def sample_completions(self, prompt_ids):
        self.sampled = super().sample_completions([[3, 4]] * 4)
        first = self.accelerator.process_index * len(prompt_ids)
        # In the second half of a batch, rows end at once, and so all their rewards are equal.
        return [
            [3 + row, 9, 4 + row // 3, *range(5, 5 + row), 0] if row < 8 else [0]
            for row in range(first, first + len(prompt_ids))
        ]

    def compute_advantages(self, *args):
        advantages = super().compute_advantages(*args)
        if self.model.training:
            self.advantages = advantages
        return advantages


def reward(completion_ids, **columns):
    """The rows that end at once agree, on a value whose mean rounds, and each of their groups has one with no score."""
    scores = enumerate(zip(completion_ids, odd_share(completion_ids), strict=True))
    return [share if len(ids) > 1 else 1000.4 if row % 4 else None for row, (ids, share) in scores]


def train(folder, batch_size):
    settings = {
        "use_cpu": False,
        **device_defaults(True),
        "beta": 0.1,
        "max_steps": 3,
        "gradient_accumulation_steps": 2,
    }
    settings |= {"per_device_train_batch_size": batch_size, "eval_strategy": "steps", "eval_steps": 3}
    trainer = make_trainer(
        folder,
        settings,
        Scripted,
        model=tiny.with_lora(tiny.model()),
        reward_funcs=reward,
        costs=Cost(lambda completion_ids, **columns: [len(ids) for ids in completion_ids], 2, name="length"),
        eval_dataset=Dataset.from_dict({"prompt": PROMPTS[:5]}),
        compute_metrics=lambda prompts, **columns: {"rows": len(prompts), "distinct": len(set(prompts))},
    )
    before = torch.cat([weight.flatten() for weight in trained_weights(trainer).values()])
    trainer.train()
    return {
        "world_size": trainer.accelerator.num_processes,
        "deepspeed": trainer.is_deepspeed_enabled,
        "change": torch.cat([weight.flatten() for weight in trained_weights(trainer).values()]) - before,
        "multipliers": trainer.multipliers.values.tolist(),
        "counted": logged(trainer, "eval_rows") + logged(trainer, "eval_distinct"),
        "advantages": trainer.advantages,
        "sampled": trainer.sampled,
    }


if __name__ == "__main__":
    torch.save(train(sys.argv[1], batch_size=4), Path(sys.argv[1]) / f"{os.environ['RANK']}.pt")
