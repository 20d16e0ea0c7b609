"""Small GRPO runs."""

import trl
from datasets import Dataset

import hf_rlft
from tests import tiny

PROMPTS = ["w1 w2 w3 w4 w5 w6 w7 w8 w9 w10 w11", "w4", "w9 w8 w7", "w1 w1 w2 w3 w5 w8", "w20 w21", "w6 w5 w4 w3 w2"]
PLAIN_SGD = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "dataloader_pin_memory": False,
    "disable_tqdm": True,
    "save_strategy": "no",
    "logging_steps": 1,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
}
DEFAULTS = {
    **PLAIN_SGD,
    "num_generations": 4,
    "per_device_train_batch_size": 8,
    "max_completion_length": 8,
    "max_steps": 2,
}


def odd_share(completion_ids, **columns):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def make_trainer(folder, settings=None, kind=hf_rlft.GRPOTrainer, **arguments):
    config = hf_rlft.GRPOConfig if issubclass(kind, hf_rlft.GRPOTrainer) else trl.GRPOConfig
    config = hf_rlft.PPOConfig if issubclass(kind, hf_rlft.PPOTrainer) else config
    defaults = {
        "model": tiny.model,
        "reward_funcs": lambda: odd_share,
        "processing_class": tiny.tokenizer,
        "train_dataset": lambda: Dataset.from_dict({"prompt": PROMPTS * 4}),
    }
    arguments |= {name: make() for name, make in defaults.items() if name not in arguments}
    return kind(args=config(str(folder), **{**DEFAULTS, **(settings or {})}), **arguments)


def logged(trainer, name):
    return [record[name] for record in trainer.state.log_history if name in record]
