"""Small made-up data, in VisDial's files and as prepared rows, and tiny bots for it."""

import copy
import json
from functools import cache

import numpy as np
import torch
from transformers import AutoModel, ResNetConfig, ViTConfig

from hf_rlft.dialog import DialogBots, DialogSFTConfig
from hf_rlft.dialog.data.dataset import THINGS, drawn_dialogs, regions_of, settings_of
from hf_rlft.dialog.data.tokens import Corpus

ROUNDS = 3
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "sight_size": 8, "rounds": ROUNDS, "max_turn_tokens": 3}
_STEPS = {"max_steps": 5, "logging_steps": 2, "save_steps": 3, "per_device_train_batch_size": 4, "learning_rate": 1e-3}
_EXTRAS = {"shared_lm": True, "feature_head": "words", "ranking_head": True}
TINY_RECIPE = {
    "system": "dialog",
    "stages": {
        "sft": {**SHAPE, **_STEPS, **_EXTRAS, "max_turn_tokens": 2},
        "rl": {
            **_STEPS,
            "most_human_rounds": 2,
            "fewest_human_rounds": 1,
            "curriculum_steps": 2,
            "refit_steps": 2,
            "baseline": "round",
            "questioner": {"information_coef": 1},
            "answerer": {"learning_rate_decay": 0.5, "max_grad_norm": 0.5, "diversity_coef": 0.3},
            "costs": {"repeated_questions": {"limit": 0, "initial_multiplier": 1}},
        },
    },
    "evaluation": {"likelihood_dialogs": 1},
}


@cache
def splits():
    return drawn_dialogs({"train": 24, "validation": 4, "test": 3})


def as_visdial(rows):
    questions, answers = {}, {}

    def place(table, text):
        return table.setdefault(text, len(table))

    def rounds(row):
        for question, answer, options, true in zip(
            row["questions"], row["answers"], row["options"], row["gt_index"], strict=True
        ):
            own = {"question": place(questions, question), "answer": place(answers, answer), "gt_index": true}
            yield {**own, "answer_options": [place(answers, option) for option in options]}

    dialogs = [{"image_id": row["image_id"], "caption": row["caption"], "dialog": list(rounds(row))} for row in rows]
    return {"version": "1.0", "data": {"questions": list(questions), "answers": list(answers), "dialogs": dialogs}}


def padded_features(rows):
    regions = [regions_of(row, settings_of(rows)) for row in rows]
    return np.stack([np.pad(own, ((0, 7 - len(own)), (0, 0))) for own in regions])


def write_folder(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in splits().items():
        name = {"validation": "val"}.get(split, split)
        (folder / f"visdial_1.0_{name}.json").write_text(json.dumps(as_visdial(rows)))
        np.savez(folder / f"features_{name}.npz", image_id=rows["image_id"][:], features=padded_features(rows))
    (folder / "categories.json").write_text(json.dumps(THINGS))
    return folder


def conformance_recipe(home):
    return copy.deepcopy({**TINY_RECIPE, "data": str(write_folder(home / "dialogs"))})


@cache
def _bots(settings):
    torch.manual_seed(0)
    config = DialogSFTConfig(output_dir="unused", use_cpu=True, **{**SHAPE, **dict(settings)})
    made = DialogBots.from_dataset(splits()["train"], config)
    with torch.no_grad():
        # As training would, so that the image, the history and the guesses all matter.
        for weight in made.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    corpus = Corpus(splits()["train"], made.vocabulary)
    if made.reads_words:
        made.questioner.head.fit(corpus.dialogs, corpus.targets, [1, 1])
    return made.eval(), corpus


def bots_and_corpus(**settings):
    made, corpus = _bots(tuple(settings.items()))
    return copy.deepcopy(made), copy.copy(corpus)


def save_vision_model(folder, kind="resnet"):
    torch.manual_seed(0)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vit = ViTConfig(**tower, image_size=16, patch_size=4)
    resnet = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    AutoModel.from_config(vit if kind == "vit" else resnet).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.2, 0.2, 0.2]}')
    return str(folder)
