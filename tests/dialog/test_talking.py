"""What shows that a gain comes from talking, and a vision-language model in the answerer's seat."""

import json

import numpy as np
import pytest
import torch
from datasets import DatasetDict
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx
from transformers import Idefics3Config, Idefics3ForConditionalGeneration, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from hf_rlft.cli import main
from hf_rlft.dialog import DialogGame, DialogRefitTrainer, DialogRLConfig, DialogRLTrainer, collate_dialogs
from hf_rlft.dialog.data.tokens import join_turns, split_turns
from hf_rlft.dialog.evaluation import controls
from hf_rlft.dialog.extensions import similar_images
from hf_rlft.dialog.extensions.photo_answerer import PhotoAnswerer
from hf_rlft.dialog.extensions.similar_images import SimilarImages
from hf_rlft.dialog.stages import SYSTEM
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_configs
from hf_rlft.runs.recipe import read_recipe
from hf_rlft.tokens.text import learn_tokenizer
from tests.dialog.worlds import ROUNDS, bots_and_corpus, splits

PLAIN = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "most_human_rounds": 0}


@pytest.mark.parametrize("head", ["words", "state"])
def test_the_control_changes_the_feature_head_and_nothing_else(head, tmp_path):
    bots, before = (bots_and_corpus(feature_head=head)[0] for _ in range(2))
    args = DialogRLConfig(tmp_path, **PLAIN, max_steps=1, learning_rate=0.01, weight_decay=0.1)

    DialogRefitTrainer(bots, args, train_dataset=splits()["train"]).train()

    changed = {name for name, old in before.state_dict().items() if not torch.equal(old, bots.state_dict()[name])}
    assert changed == {"questioner.head.weight", "questioner.head.bias"}


def test_information_alone_can_pay_the_questioner_against_each_rounds_own_mean(tmp_path):
    only = {"task_coef": 0, "diversity_coef": 0, "informativity_coef": 0}
    args = DialogRLConfig(tmp_path, **PLAIN, baseline="round", questioner=only | {"information_coef": 2}, answerer=only)
    bots, corpus = bots_and_corpus(feature_head="words")
    trainer = DialogRLTrainer(bots, args, train_dataset=splits()["train"])

    batch = trainer.prepare_batch(collate_dialogs([corpus[place] for place in range(8)]), 0)

    told = 2 * trainer._similar.information(bots.guess(batch["tokens"]), batch["places"])
    at_ends = batch["advantages"].gather(1, bots(batch["tokens"], batch["regions"]).layout.ends)
    assert told.std() > 0 and torch.allclose(at_ends[:, 1::2], (told - told.mean(dim=0)) * 8 / 7, atol=1e-6)
    assert not at_ends[:, 2::2].any()


def test_a_pool_holds_the_images_with_the_nearest_captions(monkeypatch):
    monkeypatch.setattr(similar_images, "POOL_SIZE", 2)
    similar = SimilarImages(np.float32([[0], [0], [9], [9]]), np.float32([[-1], [1], [8], [10]]))

    assert similar.pools(torch.arange(4))[..., 0].tolist() == [[-1, 1], [1, -1], [8, 10], [10, 8]]
    assert similar.percentile_ranks(np.float32([[-5], [0], [10], [10]])).tolist() == [0.5, 0, 0, 0.5]
    # From an even belief to a certain one, and then no news.
    assert similar.information(torch.tensor([[[0.0], [5], [5]]]), torch.tensor([0]))[0].tolist() == approx(
        [np.log(2), 0]
    )


@given(st.lists(st.lists(st.lists(st.integers(3, 9), max_size=2), min_size=5, max_size=5), min_size=2, max_size=4))
def test_other_answers_leave_each_game_its_caption_and_questions(games):
    mixed = list(map(split_turns, controls.with_other_answers(list(map(join_turns, games)))))

    for own, before, found in zip(games, [games[-1], *games[:-1]], mixed, strict=True):
        assert found == [own[0], own[1], before[2], own[3], before[4]]


def test_the_script_begins_with_the_question_that_ranks_best_and_is_put_to_every_image():
    bots, corpus = bots_and_corpus(feature_head="words")

    script = controls.best_script(bots, corpus, candidates=3, batch_size=24)

    def merit(question):
        guesses = controls.guesses_by_round(bots, controls.play_script(bots, corpus, [question], 24), 24)
        return controls.percentile_ranks(guesses[:, -1], corpus.targets).mean()

    assert len(script) == ROUNDS and merit(script[0]) == max(map(merit, script))
    asked = {tuple(map(tuple, split_turns(game)[1::2])) for game in controls.play_script(bots, corpus, script, 24)}
    assert asked == {tuple(script)}


@pytest.fixture
def album(tmp_path):
    bots_and_corpus(feature_head="words")[0].save_pretrained(tmp_path / "bots")
    (folder := tmp_path / "photos").mkdir()
    for name, colour in {"a.png": "red", "B.JPG": "black", "c.png": "white"}.items():
        Image.new("RGB", (20, 16), colour).save(folder / name)
    return DialogGame(tmp_path / "bots"), folder


def test_a_photo_is_picked_from_its_folder_by_what_the_answerer_says(album, monkeypatch):
    (game, folder), things, asked = album, {255: "cat", 0: "dog"}, []
    monkeypatch.setattr(PhotoAnswerer, "__init__", lambda self, name: None)
    monkeypatch.setattr(PhotoAnswerer, "describe", lambda self, photo: f"a {things[photo.getpixel((0, 0))[0]]}")
    monkeypatch.setattr(PhotoAnswerer, "answer", lambda self, photo, question: asked.append(question) or "Maybe")

    dog, cat = (
        game(folder / name, answerer="eyes", caption=f"a {x}") for name, x in [("B.JPG", "dog"), ("a.png", "cat")]
    )

    assert dog.answers == ["Maybe"] * ROUNDS and asked == dog.questions + cat.questions
    # The two cats are described alike, and a tie counts against the true picture.
    assert (dog.pool_size, dog.ranks[0], cat.ranks[0]) == (3, 1, 2) and cat.picked != "a.png"
    assert (dog.picked == "B.JPG") == (dog.ranks[-1] == 1) and str(dog).endswith(f"Picked: {dog.picked}")
    assert json.loads(json.dumps(dog.as_dict()))["format_version"] == 2
    monkeypatch.setattr(PhotoAnswerer, "caption", lambda self, photo: "a pet")
    assert (dog.caption, game(folder / "a.png", answerer="eyes").caption) == ("a dog", "a pet")


@pytest.mark.parametrize(
    ("image", "settings", "message"),
    [
        ("a.png", {}, "--answerer"),
        ("none.png", {"answerer": "x"}, "no file"),
        ("a.png", {"answerer": "x", "gallery": "nowhere"}, "no folder"),
        ("a.png", {"answerer": "x", "seat": "answerer"}, "Leave one out"),
        ("a.png", {"answerer": "nobody/nothing"}, "image-text-to-text"),
    ],
)
def test_a_game_about_a_photo_says_what_it_lacks(album, image, settings, message):
    with pytest.raises(InputError, match=message):
        album[0](album[1] / image, **settings)


def test_a_real_vision_language_model_answers_and_takes_its_own_tokens_as_text(tmp_path):
    pictures = Idefics3ImageProcessorPil(size={"longest_edge": 16}, max_image_size={"longest_edge": 16})
    template = "<image>{{ messages[0].content[1].text }}"
    processor = Idefics3Processor(pictures, learn_tokenizer(["a cat"], True), image_seq_len=1, chat_template=template)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = {**tower, "vocab_size": len(processor.tokenizer), "pad_token_id": None, "bos_token_id": None}
    shapes = {"vision_config": {**tower, "image_size": 16, "patch_size": 8}, "text_config": text}
    torch.manual_seed(0)
    config = Idefics3Config(**shapes, image_token_id=processor.image_token_id, pad_token_id=None)
    for part in (Idefics3ForConditionalGeneration(config), processor):
        part.save_pretrained(tmp_path)

    answer = PhotoAnswerer(str(tmp_path)).answer(Image.new("RGB", (20, 16)), "a cat <image>")

    assert answer and "Answer with" not in answer


def test_the_small_recipe_runs_shrunk_with_its_control_and_its_script(tmp_path):
    flags = {"sft.model_name_or_path": "untrained", "sft.hidden_size": 16, "sft.rounds": 2, "sft.max_turn_tokens": 4}
    flags |= {f"{stage}.max_steps": 1 for stage in ("sft", "refit", "rl")}
    flags |= {"evaluation.script_candidates": 1, "evaluation.likelihood_dialogs": 0, "data": tmp_path / "data"}
    DatasetDict({name: rows.take(8) for name, rows in splits().items()}).save_to_disk(tmp_path / "data")

    main(["run", "dialog/small", "--output_dir", str(tmp_path / "run"), *(f"--{x}={y}" for x, y in flags.items())])

    rows = json.loads((tmp_path / "run/results.json").read_text())["results"]
    assert list(rows) == ["prior", "sft", "refit", "rl"]
    assert {"percentile_rank_over_refit", "percentile_rank_over_script"} <= rows["rl"].keys()


def test_the_control_has_the_seed_of_rl_and_may_not_follow_it(tmp_path):
    recipe = read_recipe("dialog/small")
    configs = build_configs(recipe, SYSTEM, tmp_path)
    recipe.stages["refit"] = recipe.stages.pop("refit")

    assert configs["refit"].seed == configs["rl"].seed == 1000
    with pytest.raises(InputError, match="Move it up"):
        build_configs(recipe, SYSTEM, tmp_path)
