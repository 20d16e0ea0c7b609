"""RL with a cost on fixed completions, as any number of processes take it."""

import os
from importlib import import_module
from pathlib import Path

import torch
from accelerate import PartialState
from datasets import Dataset
from transformers.integrations import unset_hf_deepspeed_config

from hf_rlft import Cost, Grammar, GRPOTrainer, PPOTrainer, add_codebook_tokens
from hf_rlft.compat.sharding import is_sharded
from hf_rlft.models.mapping import mapped_share
from hf_rlft.runs.processes import device_defaults
from hf_rlft.trainers.sharding import trained_weights, whole_weights
from tests import families, tiny
from tests.trainers.setups import PROMPTS, logged, make_trainer, odd_share


class Scripted:
    def sample_completions(self, prompt_ids):
        self.sampled = super().sample_completions([[3, 4]] * 4)
        first = self.accelerator.process_index * len(prompt_ids)
        # In the second half of a batch, rows end at once, and so all their rewards are equal.
        return [
            [3 + row, 9, 4 + row // 3, *range(25, 25 + row), 0] if row < 8 else [0]
            for row in range(first, first + len(prompt_ids))
        ]

    def compute_advantages(self, *args):
        advantages = super().compute_advantages(*args)
        if self.model.training:
            self.advantages = advantages
        return advantages


class ScriptedGRPO(Scripted, GRPOTrainer):
    def greedy(self, prompts):
        return GRPOTrainer.sample_completions(self, prompts, greedy=True)


class ScriptedPPO(Scripted, PPOTrainer):
    greedy = ScriptedGRPO.greedy


def reward(completion_ids, **columns):
    """The rows that end at once agree, on a value whose mean rounds, and each of their groups has one with no score."""
    scores = enumerate(zip(completion_ids, odd_share(completion_ids), strict=True))
    return [share if len(ids) > 1 else 1000.4 if row % 4 else None for row, (ids, share) in scores]


def with_added_tokens(folder):
    model, tokenizer = tiny.model("qwen3", vocab_size=32), tiny.tokenizer()
    model = tiny.disturb(add_codebook_tokens(model, tokenizer, ["<a>", "<b>"]))
    return {"model": model, "processing_class": tokenizer, "grammar": Grammar(tokenizer, [(range(3, 34), 0, 11)])}


def by_name(folder):
    """Stored in bf16, so that loading it converts the weights."""
    if PartialState().is_main_process:
        tiny.model("mistral").bfloat16().save_pretrained(folder / "base")
    PartialState().wait_for_everyone()
    return {"model": str(folder / "base")}


def given(make):
    return lambda folder: {"model": make()}


# What makes each job's model, and its settings. Without a KL term, the second process has no row to update with.
JOBS = {
    "lora": (given(lambda: tiny.with_lora(tiny.model())), {"beta": 0.1, "eval_strategy": "steps", "eval_steps": 2}),
    "added tokens": (with_added_tokens, {"max_completion_length": 12, "activation_checkpointing": True}),
    "added tokens in text": (lambda folder: with_added_tokens(folder) | {"grammar": None}, {"beta": 0.1}),
    "by name": (by_name, {"beta": 0.1}),
    "ppo": (given(lambda: tiny.with_lora(tiny.model("phi"))), {"num_ppo_epochs": 1, "whiten_advantages": False}),
    "hybrid": (given(lambda: tiny.with_lora(families.model("lfm2"))), {}),
    "experts": (given(lambda: tiny.model("mixtral", router_aux_loss_coef=0.0)), {}),
    "compiled": (given(lambda: tiny.with_lora(tiny.model())), {"torch_compile_backend": "eager"}),
    "t5": (given(lambda: tiny.model("t5")), {}),
    "flan": (given(lambda: tiny.with_lora(tiny.model("flan"))), {}),
    "bart": (given(lambda: tiny.model("bart")), {}),
    "not gathered": (given(lambda: tiny.with_lora(families.model("lfm2"))), {"ds3_gather_for_generation": False}),
}


def train(folder, job, batch_size):
    make_model, own_settings = JOBS[job]
    settings = {"use_cpu": False, **device_defaults(True), "gradient_accumulation_steps": 2, "learning_rate": 0.02}
    # Sources of very different lengths, which each process would read in its own number of bands.
    prompts = [prompt if number % 3 else " ".join([prompt] * 8) for number, prompt in enumerate(PROMPTS)]
    trainer = make_trainer(
        folder,
        settings | {"per_device_train_batch_size": batch_size} | own_settings,
        ScriptedPPO if job == "ppo" else ScriptedGRPO,
        **make_model(Path(folder)),
        reward_funcs=reward,
        costs=Cost(lambda completion_ids, **columns: [len(ids) for ids in completion_ids], 2, name="length"),
        train_dataset=Dataset.from_dict({"prompt": prompts * 4}),
        eval_dataset=Dataset.from_dict({"prompt": PROMPTS[:5]}),
        compute_metrics=lambda prompts, **columns: {"rows": len(prompts), "distinct": len(set(prompts))},
    )
    if trainer.is_deepspeed_enabled:
        # Or ZeRO-3 would keep every weight of so small a model whole.
        limits = ("param_persistence_threshold", "max_reuse_distance", "prefetch_bucket_size")
        zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero |= {f"stage3_{name}": 0 for name in limits} | {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    has_own_copy = not is_sharded(trainer.model) and mapped_share(trainer.model) < 1
    before = torch.cat([weight.flatten() for weight in trained_weights(trainer).values()])
    trainer.train()
    if job == "lora":
        with whole_weights(trainer), torch.no_grad():
            # Processes share out an evaluation's batches, so a pass must wait for no other.
            for _ in range(trainer.accelerator.process_index):
                trainer.model(input_ids=torch.tensor([[4, 5]]))
    engine = trainer.accelerator.state.deepspeed_plugin
    return {
        "world_size": trainer.accelerator.num_processes,
        "engine": f"deepspeed_zero{engine.zero_stage}" if engine else "fsdp2" if trainer.is_fsdp_enabled else None,
        "has_own_copy": has_own_copy,
        "change": torch.cat([weight.flatten() for weight in trained_weights(trainer).values()]) - before,
        "multipliers": trainer.multipliers.values.tolist(),
        "counted": logged(trainer, "eval_rows") + logged(trainer, "eval_distinct"),
        "advantages": trainer.advantages,
        "sampled": trainer.sampled,
        "greedy": trainer.greedy([[5, 6, 7], [8]]),
        "fallbacks": trainer.rollouts.fallbacks | trainer.rollouts.partial_fallbacks,
    }


def skip_deepspeeds_build():
    """Its shared-memory all-reduce takes a minute to compile, and gloo's does as well here."""
    if os.environ.get("DS_ACCELERATOR") == "cpu" and os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False


def main(folder, jobs):
    for job in jobs:
        # The last job's trainer has told transformers to shard whatever it loads.
        unset_hf_deepspeed_config()
        torch.save(train(folder, job, batch_size=4), Path(folder) / f"{job}-{os.environ['RANK']}.pt")
