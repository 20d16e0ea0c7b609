"""Grammars over text in each trainer."""

import json
import re

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close

from hf_rlft import Grammar, GRPOTrainer, InputError, PPOTrainer, WeightedSFTConfig, WeightedSFTTrainer
from tests import tiny
from tests.tokens import tokenizers_of_text as texts
from tests.tokens.test_structured_outputs import SPEAKERS, gradient, reference_log_probs
from tests.trainers.setups import PLAIN_SGD, logged, make_trainer, odd_share

TOKENIZER = texts.tokenizer("byte-level")
# One prompt throughout, so that only its row can tell a completion's grammar.
SHAPES = Dataset.from_dict(
    {"prompt": ["yes no"] * 8, "shape": ["[a-f]{3} is it", r"Age: [0-9]{2}", "[x-z]+!", None] * 2}
)


def weights(trainer):
    return torch.cat([weight.detach().flatten() for weight in trainer.model.parameters() if weight.requires_grad])


def rl_trainer(folder, grammar, kind=GRPOTrainer, reward=odd_share, **settings):
    given = {"model": tiny.with_lora(texts.model("byte-level")), "processing_class": TOKENIZER, "train_dataset": SHAPES}
    settings = {"max_completion_length": 12, **settings}
    return make_trainer(folder, settings, kind, grammar=grammar, reward_funcs=reward, **given)


@pytest.mark.parametrize("kind", [GRPOTrainer, PPOTrainer])
@pytest.mark.parametrize("fast_path", [True, False])
def test_each_row_is_sampled_and_scored_under_its_own_grammar(kind, fast_path, tmp_path):
    seen = []

    def reward(completions, completion_ids, shape, **columns):
        seen.extend(zip(shape, completions, completion_ids, strict=True))
        return odd_share(completion_ids)

    settings = {"beta": 0.1, "num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4}
    grammar = Grammar.from_column(TOKENIZER, "shape", "regex")
    trainer = rl_trainer(tmp_path, grammar, kind, reward, fast_path=fast_path, learning_rate=1e-3, **settings)

    trainer.train()

    assert {shape for shape, _, _ in seen} == set(SHAPES["shape"])
    assert all(re.fullmatch(shape, text) for shape, text, ids in seen if shape and ids[-1] == tiny.EOS)
    assert bool(trainer.rollouts.fallbacks) != fast_path
    # A row scored under another's grammar would be refused, or have a ratio far from 1.
    assert max(logged(trainer, "clip_ratio/region_mean")) == 0


def test_a_resume_in_the_middle_of_a_batch_keeps_each_rows_grammar(tmp_path):
    def trainer():
        grammar = Grammar.from_column(TOKENIZER, "shape", "regex")
        return rl_trainer(tmp_path, grammar, num_iterations=2, save_strategy="steps", save_steps=1)

    (unbroken := trainer()).train()
    (resumed := trainer()).train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))

    assert torch.equal(weights(resumed), weights(unbroken))


def test_completions_that_the_length_limit_cuts_are_counted(tmp_path, caplog):
    trainer = rl_trainer(tmp_path, Grammar.from_regex(TOKENIZER, "[0-9]{30}"))

    trainer.train()

    assert logged(trainer, "completions/cut_in_grammar") == [8, 8]
    assert caplog.text.count("8 of 8 completions reached `max_completion_length`") == 1
    # One prompt in four is free, and its completions are not counted.
    grammar = Grammar.from_column(TOKENIZER, "shape", "regex")
    (trainer := rl_trainer(tmp_path, grammar, max_completion_length=1, max_steps=4)).train()
    assert sum(logged(trainer, "completions/cut_in_grammar")) == 24


@pytest.mark.parametrize(
    "make",
    [
        lambda: Grammar.from_json_schema(TOKENIZER, SPEAKERS, after="\n\n"),
        lambda: Grammar.from_regex(TOKENIZER, r"\d+"),
        lambda: Grammar.from_choices(TOKENIZER, ["yes", "no"]),
        lambda: Grammar.from_column(TOKENIZER, "shape", "regex"),
        lambda: Grammar(TOKENIZER, ["Age is ", (list("123"), 1, 2)]),
    ],
)
def test_a_grammar_is_saved_with_the_model(make, tmp_path):
    rl_trainer(tmp_path, grammar := make()).save_model(tmp_path / "saved")

    assert Grammar.from_pretrained(tmp_path / "saved").larks_of(SHAPES) == grammar.larks_of(SHAPES)


def test_a_bad_cell_or_a_missing_column_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match="`train_dataset`, row 0: Column 'shape': The JSON schema is not JSON"):
        rl_trainer(tmp_path, Grammar.from_column(TOKENIZER, "shape"))
    with pytest.raises(InputError, match=r"column 'shapes'.*'shape'"):
        rl_trainer(tmp_path, Grammar.from_column(TOKENIZER, "shapes"))


def sft_trainer(folder, rows, grammar, name="llama"):
    config = WeightedSFTConfig(str(folder), **PLAIN_SGD, max_steps=1, per_device_train_batch_size=len(rows))
    model = texts.model("byte-level", name)
    return WeightedSFTTrainer(
        model, config, train_dataset=Dataset.from_list(rows), processing_class=TOKENIZER, grammar=grammar
    )


@pytest.mark.parametrize("is_chat", [False, True])
def test_sft_takes_the_step_of_a_short_reference_under_each_rows_grammar(is_chat, tmp_path):
    answers = [json.dumps({"speakers": ["Ada", "Bo"], "last": "Bo"}), '"yes"']
    schemas = [json.dumps(SPEAKERS), json.dumps({"enum": ["yes", "no"]})]

    def as_turn(role, text):
        return [{"role": role, "content": text}] if is_chat else text

    rows = [
        {"prompt": as_turn("user", "maybe\n"), "completion": as_turn("assistant", answer), "schema": schema}
        for answer, schema in zip(answers, schemas, strict=True)
    ]
    trainer = sft_trainer(tmp_path, rows, grammar := Grammar.from_column(TOKENIZER, "schema"))
    prompt = TOKENIZER.encode("user\nmaybe\n<eos>\nassistant\n" if is_chat else "maybe\n")
    log_probs = torch.cat(
        [
            reference_log_probs(trainer.model, grammar.for_example(row), [prompt], [TOKENIZER.encode(answer + "<eos>")])
            for row, answer in zip(rows, answers, strict=True)
        ]
    )
    # The line break after each end is labelled too.
    loss = -log_probs.sum() / (len(log_probs) + 2 * is_chat)
    expected = weights(trainer) + 0.1 * gradient(trainer.model, loss[None])

    trainer.train()

    assert_close(weights(trainer), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "bart"])
def test_sft_learns_a_completion_as_it_would_be_sampled_wherever_its_space_stands(name, tmp_path):
    rows = [{"prompt": "yes ", "completion": "no"}, {"prompt": "yes", "completion": " no"}]

    trainer = sft_trainer(tmp_path, rows, Grammar.from_choices(TOKENIZER, ["no", "maybe"]), name)
    trainer.train()

    taught = [[token for token in labels if token != -100] for labels in trainer.train_dataset["labels"]]
    assert TOKENIZER.batch_decode(taught) == ["no<eos>"] * 2


def test_bart_trains_under_a_grammar_whatever_its_checkpoint_forces(tmp_path):
    model, grammar = texts.model("byte-level", "bart"), Grammar.from_regex(TOKENIZER, "[a-z]{3}")
    model.generation_config.forced_eos_token_id = tiny.EOS

    trainer = make_trainer(tmp_path, model=model, processing_class=TOKENIZER, grammar=grammar)
    trainer.train()

    assert logged(trainer, "completions/clipped_ratio") == [0, 0]


def test_sft_refuses_a_completion_that_breaks_the_grammar_by_its_row(tmp_path):
    rows = [{"prompt": "yes\n", "completion": text} for text in ('{"speakers": ["A"], "last": "A"}', '{"last":"A"}')]

    for name in ("llama", "bart"):
        with pytest.raises(InputError, match="row 1: A completion breaks the grammar at 'last"):
            sft_trainer(tmp_path, rows, Grammar.from_json_schema(TOKENIZER, SPEAKERS), name)
