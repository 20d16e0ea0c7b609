"""Tiny models, files of prompts, and a user's functions."""

import json
from functools import cache

from hf_rlft.text import made_up_lists
from hf_rlft.tokens.text import learn_tokenizer
from tests import tiny

HERE = "tests.text.lists"
STEPS = {"max_steps": 2, "per_device_train_batch_size": 4, "disable_tqdm": True, "activation_checkpointing": False}
RL = {**STEPS, "num_generations": 2, "max_completion_length": 12, "learning_rate": 1e-2}
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@cache
def rows():
    return list(made_up_lists({"train": 24})["train"])


def as_messages(row):
    turns = (("user", "prompt"), ("assistant", "completion"))
    return {"messages": [{"role": role, "content": row[column]} for role, column in turns]}


def write_rows(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(path)


def save_lm(folder, name="llama", chat=True):
    tokenizer = learn_tokenizer([text for row in rows() for text in row.values()], lowercase=False)
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = False
    tokenizer.chat_template = CHAT_TEMPLATE if chat else None
    tokenizer.save_pretrained(folder)
    tiny.model(name, vocab_size=len(tokenizer), pad_token_id=0).save_pretrained(folder)
    return str(folder)


def letters(completions, **columns):
    return [len(text if isinstance(text, str) else text[0]["content"]) for text in completions]


def prompt_letters(prompts, **columns):
    return letters(prompts)


def shouted(row):
    return {"prompt": row["question"].upper()}


def conformance_recipe(home):
    """With a grammar, a reference model, a cost, and a checkpoint amid a batch of rollouts."""
    steps = {**STEPS, "max_steps": 5, "logging_steps": 2, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    steps |= {"validation_examples": 2}
    grpo = {"reward_funcs": ["word_recall"], "costs": {"words": {"limit": 1, "initial_multiplier": 1}}, "beta": 0.05}
    grpo |= {"per_device_train_batch_size": 2, "steps_per_generation": 2, "max_completion_length": 6}
    return {
        "system": "text",
        # Three are held out, which leaves whole batches on one process or two.
        "data": write_rows(home / "lists.jsonl", rows()[:23]),
        "stages": {
            "sft": {**steps, "model_name_or_path": "untrained", "learning_rate": 1e-2, "regex": '[a-z", \\[\\]]+'},
            "grpo": {**RL, **steps, **grpo, "num_generations_eval": 1, "learning_rate": 1e-3},
        },
    }
