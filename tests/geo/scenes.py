"""Small drawn images, tiny agents and encoders, and a recipe that runs on them in a second."""

import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import CLIPConfig, CLIPModel, PreTrainedTokenizerFast

from hf_rlft.geo import GeoAgent, draw_landscape, load_data
from hf_rlft.geo.data.atlas import Atlas

PATCH = 8
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "head_size": 16, "sight_size": 4}
_STEPS = {"max_steps": 5, "logging_steps": 2, "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
_STEPS |= {"per_device_train_batch_size": 4, "validation_episodes": 8, "learning_rate": 1e-2, "disable_tqdm": True}
TINY_RECIPE = {
    "system": "geo",
    "stages": {
        "gasp": {**_STEPS, **SIZES, "budget": 4},
        # A round lasts four steps, so the checkpoint falls inside one, and the next begins after it.
        "ppo": {**_STEPS, "num_mini_batches": 2, "num_ppo_epochs": 2},
    },
    "evaluation": {"episodes": 40, "by_distance": False},
}


@cache
def landscape(seed, side=6 * PATCH):
    return draw_landscape(seed, side)


def write_folder(folder, side=6 * PATCH, each=2):
    """Write `train/0.png`, `train/1.png`, `validation/2.png` and so on."""
    for number in range(3 * each):
        path = folder / ("train", "validation", "test")[number // each] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        landscape(number, side).save(path)
    return folder


def conformance_recipe(home):
    folder = write_folder(home / "images", side=160)
    # The report draws a search on each test image, which takes longer than a stage does.
    (folder / "test/5.png").unlink()
    recipe = copy.deepcopy({**TINY_RECIPE, "data": str(folder)})
    recipe["stages"]["gasp"] |= {"goal_light": 0.2, "direction_weight": 1}
    recipe["stages"]["ppo"] |= {"goal_shift": 0.125}
    recipe["stages"]["gasp"]["budget"], recipe["evaluation"]["episodes"] = 3, 24
    return recipe


# An episode's randomness follows from its number, so even PPO's data is the same on any number of processes.
FIXED_DATA = {"gasp": {}, "ppo": {}}
EXAMPLE = ("drawn", "search.png")


@cache
def images(first=0):
    """Return a split of two images, each of 12×12 patches."""
    with TemporaryDirectory() as folder:
        (train := Path(folder, "train")).mkdir()
        for seed in (first, first + 1):
            landscape(seed, 12 * PATCH).save(train / f"{seed}.png")
        return load_data(folder, patch_size=PATCH)["train"]


@cache
def atlas(grid_size=5):
    return Atlas.from_dataset(images(), grid_size)


def agent(**settings):
    return copy.deepcopy(_agent(**settings))


@cache
def _agent(**settings):
    torch.manual_seed(0)
    return GeoAgent.from_dataset(images(), **{**SIZES, **settings})


def save_encoder(model, folder):
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.5]}')
    return str(folder)


def save_clip(folder, projection_dim=6):
    torch.manual_seed(0)
    words = {word: number for number, word in enumerate(["?", "a", "lake", "road", "<end>"])}
    backend = Tokenizer(models.WordLevel(words, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 4)])
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<end>").save_pretrained(folder)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {**tower, "vocab_size": 5, "max_position_embeddings": 8, "eos_token_id": 4, "bos_token_id": None}
    vision = {**tower, "image_size": 16, "patch_size": 4, "projection_dim": projection_dim}
    config = CLIPConfig(text_config=text, vision_config=vision, projection_dim=projection_dim)
    return save_encoder(CLIPModel(config), folder)
