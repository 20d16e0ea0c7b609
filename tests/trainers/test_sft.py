import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close

from hf_rlft import Grammar, WeightedSFTConfig, WeightedSFTTrainer, add_codebook_tokens
from hf_rlft.errors import InputError
from tests import tiny
from tests.trainers.setups import PLAIN_SGD

ROWS = [([3, 4, 5], [6, 7, 0]), ([8], [7, 0]), ([3, 4, 5], [7, 7, 6, 0]), ([9, 10], [6, 0])]
SETTINGS = {**PLAIN_SGD, "max_steps": 1, "per_device_train_batch_size": 4}


def train(folder, columns=None, settings=None, kind=WeightedSFTTrainer, config=WeightedSFTConfig, **arguments):
    data = {"input_ids": [p + c for p, c in ROWS], "labels": [[-100] * len(p) + c for p, c in ROWS], **(columns or {})}
    arguments = {
        "model": tiny.model(),
        "processing_class": tiny.tokenizer(),
        "train_dataset": Dataset.from_dict(data),
        **arguments,
    }
    trainer = kind(args=config(folder, **{**SETTINGS, **(settings or {})}), **arguments)
    trainer.train()
    return trainer


def by_hand(weights, allowed=None):
    """Return the loss and the accuracy, a row and a token at a time."""
    model, total, correct = tiny.model(), 0.0, []
    for weight, (prompt, completion) in zip(weights, ROWS, strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 :]
        for step, token in enumerate(completion):
            choices = allowed(step) if allowed else list(range(len(tiny.WORDS)))
            total -= weight * logits[step, choices].log_softmax(0)[choices.index(token)].item()
            correct.append(choices[logits[step, choices].argmax()] == token)
    return pytest.approx(total / len(correct), rel=1e-4), pytest.approx(sum(correct) / len(correct))


def first_log(trainer):
    return trainer.state.log_history[0]["loss"], trainer.state.log_history[0]["mean_token_accuracy"]


@pytest.mark.parametrize(
    ("columns", "settings", "weights"),
    [
        ({"sample_weight": [2, None, -1, 9]}, {}, [2, 1, 0.05, 5]),
        ({"reward": [2, None, -1, 9]}, {"normalize_reward": True}, [0.11547, 0.05, 0.05, 1.50111]),
        ({"sample_weight": [None] * 4, "reward": [2, None, None, 3], "advantage": [4, 4, None, 4]}, {}, [2, 4, 1, 3]),
        ({"reward": [2, 2, 2, 2]}, {"use_sample_weights": False}, [1, 1, 1, 1]),
    ],
)
def test_the_loss_is_weighted_cross_entropy_over_the_number_of_tokens(columns, settings, weights, tmp_path):
    assert first_log(train(tmp_path, columns, settings)) == by_hand(weights)


def test_a_grammar_restricts_the_loss_and_the_accuracy(tmp_path):
    grammar = Grammar(tiny.tokenizer(), [([6, 7], 1, 3)])

    trainer = train(tmp_path, {"sample_weight": [2, 1, 3, 1]}, grammar=grammar)

    assert first_log(trainer) == by_hand([2, 1, 3, 1], lambda step: {0: [6, 7], 3: [0]}.get(step, [0, 6, 7]))
    assert trainer.rollouts.fallbacks == {}


def test_without_weights_it_is_trls_trainer(tmp_path):
    ours, theirs = train(tmp_path, config=trl.SFTConfig), train(tmp_path, kind=trl.SFTTrainer, config=trl.SFTConfig)

    assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=0, rtol=0)


def test_accumulation_gives_the_update_of_one_batch(tmp_path):
    columns = {"sample_weight": [2, 1, 3, 0.5]}
    split = train(tmp_path, columns, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2})

    assert_close(split.model.state_dict(), train(tmp_path, columns).model.state_dict())


def test_weights_survive_tokenization_with_added_tokens(tmp_path):
    def loss(weight):
        tokenizer = tiny.tokenizer()
        model = add_codebook_tokens(tiny.model("gpt2"), tokenizer, ["<a>", "<b>"])
        data = Dataset.from_list([{"prompt": "w1 w2", "completion": "<a><b>", "sample_weight": weight}])
        return first_log(train(tmp_path, model=model, processing_class=tokenizer, train_dataset=data))[0]

    assert loss(3.0) == pytest.approx(3 * loss(1.0))


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"reward": [1, 2, 3, 4]}, {"settings": {"packing": True}}, "packing"),
        ({"reward": ["high"] * 4}, {}, "'reward' holds 'high'"),
        ({}, {"grammar": Grammar(tiny.tokenizer(), [([6, 7], 1, 2)])}, "breaks the grammar at token 3"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(columns, arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, columns, **arguments)


def test_token_weights_multiply_a_rows_weight(tmp_path):
    def loss(weights, **columns):
        of_tokens = [[9.0] * len(p) + [weights[0]] + [weights[1]] * (len(c) - 1) for p, c in ROWS]
        return first_log(train(tmp_path, {"token_weights": of_tokens, **columns}))[0]

    firsts, rests = loss([1.0, 0.0]), loss([0.0, 1.0])

    assert firsts + rests == by_hand([1] * 4)[0] and 0 < firsts < rests
    assert loss([0.5, 2.0], sample_weight=[3] * 4) == pytest.approx(3 * (0.5 * firsts + 2 * rests), rel=1e-4)
