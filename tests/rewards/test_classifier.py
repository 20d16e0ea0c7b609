import pytest
import torch
import transformers

from hf_rlft import ClassifierScore, Cost, InputError
from tests import tiny
from tests.trainers.setups import logged, make_trainer, odd_share

TEXTS = ["a cat", "", "the dog sat [SEP] down"]


def test_a_labels_probability_is_of_the_completion_alone(tmp_path):
    name = tiny.save_nli(tmp_path / "nli")
    model, tokenizer = transformers.BertForSequenceClassification.from_pretrained(name), transformers.AutoTokenizer
    tokens = tokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt", split_special_tokens=True)
    expected = model(**tokens).logits.softmax(dim=1)[:, 1].tolist()
    messages = [[{"role": "assistant", "content": text}] for text in TEXTS]

    for cost, completions in (
        (Cost(name, 0.1, label="entailment"), TEXTS),
        (Cost(model, 0, label="entailment"), messages),
    ):
        assert cost.name == "nli"
        assert cost(prompts=["p"] * 3, completions=completions) == pytest.approx(expected, abs=1e-6)
    for label, message in ((None, "set `label`"), ("entailed", "Did you mean 'ENTAILMENT'")):
        with pytest.raises(InputError, match=message):
            Cost(name, limit=0.1, label=label)


@pytest.mark.parametrize("pad_token_id", [tiny.PAD, None])
def test_a_model_with_one_score_reads_the_whole_chat_and_loses_only_its_start(pad_token_id):
    config, tokenizer = tiny.model(num_labels=1, pad_token_id=pad_token_id).config, tiny.tokenizer()
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    prompts, completions = (
        [[{"role": "user", "content": text}] for text in side] for side in (["w1"] * 2, ["w2", "w3 w4 w5"])
    )

    scores = ClassifierScore(model, tokenizer=tokenizer, max_length=7)(prompts, completions)

    for score, text in zip(scores, ["w27 w1 <eos> w27 w2 <eos>", "w1 <eos> w27 w3 w4 w5 <eos>"], strict=True):
        assert score == pytest.approx(model(torch.tensor([tokenizer(text)["input_ids"]])).logits.item(), abs=1e-5)


def test_a_floor_trains_as_a_limit_on_the_negative_and_is_logged_in_its_own_sign(tmp_path):
    def negative(**columns):
        return [-share for share in odd_share(**columns)]

    floor, limit = (
        make_trainer(tmp_path, {"max_steps": 3}, reward_funcs=negative, costs=cost)
        for cost in (Cost(odd_share, at_least=0.9), Cost(negative, limit=-0.9))
    )
    floor.train()
    limit.train()

    torch.testing.assert_close(floor.model.state_dict(), limit.model.state_dict())
    assert logged(floor, "costs/odd_share/mean") == [-mean for mean in logged(limit, "costs/negative/mean")]
    assert (
        logged(floor, "costs/odd_share/at_least") == [0.9] * 3 and logged(floor, "costs/odd_share/multiplier")[-1] > 0
    )
    assert "limit of 0.9" in floor.multipliers.unmet_limits()["odd_share"]
