from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_rlft.runs import card as cards
from hf_rlft.runs.data import open_data
from hf_rlft.runs.folder import RunFolder
from hf_rlft.runs.made_up import _LANGUAGES, ENGLISH, made_up_like
from hf_rlft.runs.recipe import read_recipe
from hf_rlft.runs.system import Card
from tests.runs import toy


def written(system=toy.SYSTEM, **overrides):
    """Write the card of the toy run `A` again, as if its recipe had these settings."""
    run, recipe = RunFolder(Path("A")), read_recipe("A/recipe.yaml", overrides)
    cards.write_card(Path("A/model"), run, recipe, system, open_data(toy.SYSTEM, run.recorded()["data"]).splits)
    return ModelCard.load("A/model/README.md")


def test_hub_ids_and_a_known_licence_become_metadata(again, monkeypatch):
    Path("cached.md").write_text("---\nlicense: mit\n---\n")
    settings = {"data": "org/numbers", "first.model_name_or_path": "org/base"}

    unknown = written(**settings).data
    monkeypatch.setattr(cards, "try_to_load_from_cache", lambda *names: "cached.md")
    known = written(**settings).data

    assert (known.base_model, known.datasets, known.license, unknown.license) == (
        "org/base",
        ["org/numbers"],
        "mit",
        None,
    )
    [result] = known.eval_results
    assert (result.dataset_type, result.metric_type, result.metric_value) == ("org/numbers", "slope", 1)


def test_no_local_path_gets_into_the_card(again, toy_home):
    Path("secret/base").mkdir(parents=True)

    card = written(**{"first.model_name_or_path": "secret/base", "evaluation.rewards": {"/secret/mine.py:f": 1}})

    assert "secret" not in str(card) and str(toy_home) not in str(card)
    assert card.data.base_model is None and card.data.datasets is None


@pytest.mark.parametrize(("sample", "shown"), [(lambda home: "```", "````text\n```\n````"), (lambda home: 1 / 0, "")])
def test_a_sample_stays_text_and_one_that_fails_costs_nothing_else(again, sample, shown):
    own = Card("A line", "other", "It fits.", 'load("{model}")({"x": 1})', ["It is straight."], sample)

    text = written(replace(toy.SYSTEM, card=lambda *args: own)).text

    assert all(part in text for part in ("# A line", 'folder")({"x": 1})', "- It is straight.", shown))
    assert ("gave the sample" in text) == bool(shown)


def test_a_made_up_input_is_in_the_language_of_the_data():
    assert [made_up_like([language.story]) for language in _LANGUAGES] == list(_LANGUAGES)
    assert made_up_like(["12 34"]) is ENGLISH
