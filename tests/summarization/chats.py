"""A small folder of made-up chats, and a recipe that runs on it in seconds."""

import copy
import json
from functools import cache

from hf_rlft.summarization import made_up_chats

_STEPS = {"max_steps": 5, "per_device_train_batch_size": 4, "logging_steps": 2, "save_steps": 3, "disable_tqdm": True}
_STEPS |= {"eval_strategy": "steps", "eval_steps": 3, "validation_examples": 4}
TINY_RECIPE = {
    "system": "summarization",
    "stages": {
        "sft": {**_STEPS, "model_name_or_path": "untrained", "length_bins": 2, "max_summary_length": 12},
        "constrained": {
            **_STEPS,
            "costs": {"length_bin": {"limit": 0, "initial_multiplier": 1}, "unfinished": 0.1, "fragments": 0},
            "token_blame": 2,
            "num_generations": 2,
            "num_generations_eval": 1,
            "learning_rate": 1e-3,
        },
    },
}


@cache
def splits():
    return made_up_chats({"train": 16, "validation": 4, "test": 8})


def write_folder(folder):
    folder.mkdir(parents=True)
    for split, pairs in splits().items():
        rows = (
            {"document": row["document"], "summary": row["summary"], "style": "ab"[n % 2]}
            for n, row in enumerate(pairs)
        )
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def conformance_recipe(home):
    """With a reference model, a likelihood term, a countdown that trains, and a checkpoint amid a batch of rollouts."""
    recipe = copy.deepcopy({**TINY_RECIPE, "data": str(write_folder(home / "chats"))})
    recipe["evaluation"] = {"max_examples": 4}
    recipe["stages"]["sft"].update(learning_rate=1e-2, max_summary_length=6, validation_examples=2)
    recipe["stages"]["constrained"].update(
        validation_examples=2,
        steps_per_generation=2,
        beta=0.05,
        likelihood_weight=0.2,
        countdown_learning_rate=0.01,
        per_device_train_batch_size=2,
    )
    return recipe
