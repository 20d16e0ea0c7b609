"""The system from Python, by its public names."""

import json

import pytest
import torch
from transformers import AutoModel, EarlyStoppingCallback

import hf_rlft
from hf_rlft import Cost, InputError
from hf_rlft.dialog import (
    DialogBots,
    DialogBotsConfig,
    DialogRLConfig,
    DialogRLTrainer,
    DialogSFTConfig,
    DialogSFTTrainer,
    load_data,
    question_words,
)
from hf_rlft.dialog.data.tokens import count_rounds
from tests.dialog import worlds

both_trainers = pytest.mark.parametrize("kind", [DialogSFTTrainer, DialogRLTrainer])


def make(kind, folder, settings, bots=None, **arguments):
    config = DialogSFTConfig if kind is DialogSFTTrainer else DialogRLConfig
    settings = settings if kind is DialogSFTTrainer else {"most_human_rounds": 1, **settings}
    arguments = {"train_dataset": worlds.splits()["train"], "eval_dataset": worlds.splits()["validation"]} | arguments
    return kind(model=bots or worlds.bots_and_corpus()[0], args=config(str(folder), **settings), **arguments)


@both_trainers
def test_a_trainer_needs_only_a_model_and_evaluates_any_split(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = kind(worlds.bots_and_corpus()[0])

    # The only image of a pool is both its first and its last.
    assert trainer.evaluate(worlds.splits()["test"].take(1))["eval_percentile_rank"] == 0
    with pytest.raises(InputError, match="eval_dataset"):
        trainer.evaluate()


@both_trainers
def test_early_stopping_and_a_users_optimizer(kind, tmp_path):
    bots, _ = worlds.bots_and_corpus(shared_lm=True)
    optimizer = torch.optim.SGD(bots.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    arguments = {"callbacks": [EarlyStoppingCallback(1, 1e9)], "optimizers": (optimizer, scheduler)}
    trainer = make(kind, tmp_path, {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 1}, bots, **arguments)

    trainer.train()

    (group,) = optimizer.param_groups
    assert trainer.state.global_step == 2 and group["lr"] == 1e-3 / 4
    assert set(group["params"]) == set(bots.parameters())


def test_what_a_trainer_saves_or_pushes_plays_with_no_recipe(tmp_path, hub):
    settings = {"max_steps": 1, "hub_model_id": "someone/bots", "save_strategy": "no"}
    trainer = make(DialogRLTrainer, tmp_path / "run", settings, costs=[Cost(question_words, limit=0)])
    trainer.train()

    trainer.save_model(tmp_path / "bots")
    trainer.push_to_hub()

    game = hf_rlft.load(tmp_path / "bots")
    assert game("drawn", seed=0) == hf_rlft.load("someone/bots")("drawn", seed=0)
    assert game(24, data=str(worlds.write_folder(tmp_path / "data"))).pool_size == 4
    assert trainer.multipliers.values.item() > 0
    with pytest.raises(InputError, match="--data"):
        game(24)


def test_bots_from_a_config_are_opened_by_auto_model(tmp_path):
    bots = DialogBots(DialogBotsConfig(state_size=16, sight_size=8))

    bots.save_pretrained(tmp_path)

    torch.testing.assert_close(AutoModel.from_pretrained(str(tmp_path)).state_dict(), bots.state_dict())
    with pytest.raises(InputError, match="from_dataset"):
        DialogSFTTrainer(bots)


@both_trainers
def test_counting_rounds_reach_training_and_not_the_evaluation(kind, tmp_path):
    trainer = make(kind, tmp_path, {"counting_rounds": 2})

    corpora = trainer.train_dataset, trainer.get_eval_dataloader().dataset
    assert [set(map(count_rounds, corpus.dialogs)) for corpus in corpora] == [{7}, {5}]


def test_counting_rounds_add_nothing_to_regions_with_no_categories(tmp_path, caplog):
    (worlds.write_folder(tmp_path) / "categories.json").unlink()
    train = load_data(tmp_path)["train"]
    trainer = make(DialogRLTrainer, tmp_path / "run", {"counting_rounds": 1, "max_steps": 1}, train_dataset=train)

    trainer.train()

    assert not json.loads(train[0]["settings"])["categories"] and "`counting_rounds` adds nothing" in caplog.text
    assert set(map(count_rounds, trainer.train_dataset.dialogs)) == {5}
