"""A small folder in HumanML3D's layout, and a recipe that runs on it in seconds."""

import copy
from contextlib import ExitStack
from functools import cache
from unittest.mock import patch

import numpy as np
import yaml

from hf_rlft.cli import main
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.runs.results import Measure

_STEPS = {"max_steps": 4, "per_device_train_batch_size": 4, "logging_steps": 1, "save_steps": 2, "disable_tqdm": True}
_VALIDATED = {**_STEPS, "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 64}
_ENCODER = {**_STEPS, "hidden_size": 8, "embedding_size": 4, "learning_rate": 1e-2}
TINY_RECIPE = {
    "system": "motion",
    "stages": {
        "vqvae": {**_VALIDATED, "hidden_size": 8, "codebook_size": 8, "codebook_dim": 4, "window_size": 16},
        "evaluator": _ENCODER,
        "reward_encoder": dict(_ENCODER),
        "sft": {**_VALIDATED, "model_name_or_path": "untrained", "lora_r": 2, "learning_rate": 1e-2},
        "grpo": {
            **_VALIDATED,
            "reward_funcs": ["format", "consistency", "physical", "foot"],
            "num_generations": 2,
            "num_generations_eval": 1,
            "beta": 0.02,
            "learning_rate": 1e-3,
        },
    },
    "evaluation": {"repeats": 1, "multimodality_captions": 2, "multimodality_samples": 2},
}


@cache
def splits():
    return procedural_clips({"train": 1, "validation": 1, "test": 1})


def write_folder(folder, held_out=13):
    """Write 13 training clips and `held_out` in each other split, with the ids `train-0`, `validation-0` and so on."""
    for name in ("new_joint_vecs", "texts"):
        (folder / name).mkdir(parents=True)
    for split, clips in splits().items():
        clips = clips if split == "train" else clips.take(held_out)
        (folder / f"{split.replace('validation', 'val')}.txt").write_text("\n".join(clips["id"]) + "\n")
        for row in clips.with_format("numpy"):
            np.save(folder / "new_joint_vecs" / f"{row['id']}.npy", row["features"])
            lines = [f"{caption}#a/DET#0.0#0.0\n" for caption in row["captions"]]
            (folder / "texts" / f"{row['id']}.txt").write_text("".join(lines))
    return folder


def without_pictures_or_intervals():
    """Leave out the report's pictures and the bootstrap, where a test looks at neither."""
    stack = ExitStack()
    stack.enter_context(patch("hf_rlft.motion.pipeline.command.render_gif", lambda *_, **__: b"GIF"))
    stack.enter_context(patch.object(Measure, "resampled", property(lambda self: np.full(2, self.value))))
    return stack


def conformance_recipe(home):
    """Checkpoints fall between logs, on an epoch's end, and in the middle of a batch of rollouts."""
    recipe = copy.deepcopy({**TINY_RECIPE, "data": str(write_folder(home / "clips", held_out=3))})
    for settings in recipe["stages"].values():
        settings.update(max_steps=5, logging_steps=2, save_steps=3, eval_steps=3, per_device_train_batch_size=14)
    recipe["stages"]["evaluator"].update(eval_strategy="epoch")
    recipe["stages"]["sft"].update(lora_dropout=0.1)
    recipe["stages"]["grpo"].update(steps_per_generation=2, num_iterations=2, per_device_train_batch_size=2)
    return recipe


A_CLIP = "clips/new_joint_vecs/test-0.npy"
CAPTIONING = {
    "sft": {
        **_VALIDATED,
        "task": "m2t",
        "reasoning": "templated",
        "reasoning_weight": 0.5,
        "max_reasoning_length": 100,
        "max_caption_length": 12,
        "text_vocabulary": "seen",
        "learning_rate": 1e-2,
    },
    "grpo": {
        **_VALIDATED,
        "task": "m2t",
        "reward_funcs": ["consistency"],
        "reward_normalization": ["group"],
        "reset_reward_cache": "scores",
        "num_generations": 2,
        "num_generations_eval": 1,
        "beta": 0.02,
        "learning_rate": 1e-3,
    },
}


def captioning_recipe(home):
    """Reasoning and captions on top of a finished text-to-motion model, by GRPO and by PPO."""
    data, steps = str(write_folder(home / "clips", held_out=3)), {"max_steps": 1, "eval_strategy": "no"}
    start = {name: {**settings, **steps} for name, settings in TINY_RECIPE["stages"].items() if name != "grpo"}
    start["sft"].update(reasoning="templated", max_reasoning_length=24)
    (home / "start.yaml").write_text(yaml.safe_dump({**TINY_RECIPE, "data": data, "stages": start}, sort_keys=False))
    with without_pictures_or_intervals():
        main(["run", str(home / "start.yaml"), "--output_dir", str(home / "start")])

    stages = copy.deepcopy(CAPTIONING)
    stages["sft"].update(start_from=str(home / "start"), max_reasoning_length=24)
    stages["ppo"] = {**stages["grpo"], "num_generations": 1, "num_ppo_epochs": 2, "reward_normalization": None}
    for settings in stages.values():
        settings.update(max_steps=5, logging_steps=2, save_steps=3, eval_steps=3)
    return {"system": "motion", "data": data, "stages": stages, "evaluation": {"bertscore_model": ""}}


# Flags that take the randomness out of each stage that does not sample its own data.
FIXED_DATA = {
    "vqvae": {},
    "evaluator": {"feature_noise": 0},
    "reward_encoder": {"feature_noise": 0},
    # By loss, since ZeRO-3 samples other motions, whose FID may pick another checkpoint.
    "sft": {"lora_dropout": 0, "metric_for_best_model": "loss"},
}
