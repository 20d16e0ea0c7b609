import pytest
import torch

from hf_rlft import Cost, Grammar
from hf_rlft.trainers.card import describe_grammar
from tests import tiny
from tests.trainers.setups import make_trainer, odd_share


def test_the_card_names_the_costs_their_limits_and_the_grammar(tmp_path):
    costs = [Cost(odd_share, 0.25), Cost(odd_share, at_least=0.125, name="floor")]
    trainer = make_trainer(tmp_path, costs=costs, grammar=Grammar(tiny.tokenizer(), [([5, 6], 2, 4)]))
    trainer.multipliers.update(torch.tensor([[0.5, -0.5]] * 2))

    trainer.create_model_card(model_name="mine")

    card = (tmp_path / "README.md").read_text()
    assert "| `odd_share` | at most 0.25 | 0.5 | no |" in card and "| `floor` | at least 0.125 | 0.5 | yes |" in card
    assert card.index("2 to 4 from the token ids [5, 6]") < card.index("## Training procedure")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            {"json_schema": {"type": "string"}, "after": "</think>"},
            "After free text up to `</think>`, every completion",
        ),
        ({"choices": ["yes", "no"], "after": None}, '"yes"'),
        ({"column": "shape", "kind": "regex", "after": None}, "the `regex` in its prompt's column `shape`"),
    ],
)
def test_each_kind_of_grammar_is_described(source, words):
    assert words in describe_grammar(source)
