"""`WeightedSFTTrainer` gives an encoder-decoder the prompt as its source, and the completion as its labels."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import processors

from hf_rlft import WeightedSFTConfig, WeightedSFTTrainer
from hf_rlft.errors import InputError
from tests import tiny
from tests.trainers.setups import PLAIN_SGD, logged

TEXTS = {"prompt": ["w0 w1", "w2", "w1 w0 w3"], "completion": ["w5 w5", "w6 w7 w8", "w9"]}
SOURCES, TARGETS = [[3, 4, 0], [5, 0], [4, 3, 6, 0]], [[8, 8, 0], [9, 10, 11, 0], [12, 0]]
PAIRS = list(zip(SOURCES, TARGETS, strict=True))
TOKEN_WEIGHTS = [[1.0, 2, 0], [3, 1, 1, 2], [0.5, 1]]


def make_trainer(folder, columns, model, compute_metrics=None, peft_config=None, **settings):
    tokenizer = tiny.tokenizer()
    # As those of T5 and BART do, it ends every text.
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 0)])
    args = WeightedSFTConfig(folder, **{**PLAIN_SGD, "max_steps": 1, "per_device_train_batch_size": 3, **settings})
    data = Dataset.from_dict(columns)
    return WeightedSFTTrainer(
        model, args, None, data, data, tokenizer, compute_metrics=compute_metrics, peft_config=peft_config
    )


def by_hand(name, weights, pairs=PAIRS):
    model, total = tiny.model(name), 0.0
    for (source, target), own in zip(pairs, weights, strict=True):
        logits = model(torch.tensor([source]), labels=torch.tensor([target])).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="none")
        total += (losses * torch.tensor(own)).sum().item()
    return pytest.approx(total / sum(len(target) for _, target in pairs), rel=1e-4)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_a_model_given_by_name_learns_to_write_the_completion_from_the_prompt_alone(name, tmp_path):
    tiny.model(name).save_pretrained(tmp_path / "base")
    # As facebook/bart-base does, it names a class with no head.
    config = tmp_path / "base/config.json"
    config.write_text(config.read_text().replace("BartForConditionalGeneration", "BartModel"))
    settings = {"max_steps": 40, "optim": "adamw_torch", "learning_rate": 5e-3, "logging_steps": 40}

    (trainer := make_trainer(tmp_path, TEXTS, str(tmp_path / "base"), **settings)).train()

    for source, target in PAIRS:
        assert trainer.model.generate(torch.tensor([source]), max_new_tokens=6)[0, 1:].tolist() == target


@pytest.mark.parametrize(
    ("name", "columns", "weights"),
    [
        ("bart", {**TEXTS, "reward": [2, None, 3]}, [2, 1, 3]),
        ("t5", {"input_ids": SOURCES, "labels": TARGETS, "token_weights": TOKEN_WEIGHTS}, TOKEN_WEIGHTS),
        (
            "bart",
            {
                "input_ids": [source + target for source, target in PAIRS],
                "labels": [[-100] * len(source) + target for source, target in PAIRS],
                "token_weights": [
                    [9.0] * len(source) + own for source, own in zip(SOURCES, TOKEN_WEIGHTS, strict=True)
                ],
            },
            TOKEN_WEIGHTS,
        ),
        (
            "t5",
            {
                "input_ids": [source + target for source, target in PAIRS],
                "completion_mask": [[0] * len(source) + [1] * len(target) for source, target in PAIRS],
            },
            [1, 1, 1],
        ),
    ],
    ids=["texts", "pairs", "joined", "masked"],
)
def test_the_loss_is_the_weighted_one_in_evaluation_and_under_accumulation(name, columns, weights, tmp_path):
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    trainer = make_trainer(tmp_path, columns, tiny.model(name), **settings)

    assert trainer.evaluate()["eval_loss"] == by_hand(name, weights)
    trainer.train()
    assert logged(trainer, "loss") == [by_hand(name, weights)]


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_an_adapter_trains_and_metrics_get_a_logit_for_each_label(tmp_path):
    def accuracy(output):
        counts = output.label_ids != -100
        return {"accuracy": (output.predictions.argmax(-1) == output.label_ids)[counts].mean()}

    adapter = LoraConfig(target_modules="all-linear", task_type="SEQ_2_SEQ_LM")
    settings = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 3e-2, "activation_checkpointing": True}
    (trainer := make_trainer(tmp_path, TEXTS, tiny.model("t5"), accuracy, adapter, **settings)).train()

    metrics = trainer.evaluate()
    assert 0 < metrics["eval_accuracy"] == pytest.approx(metrics["eval_mean_token_accuracy"])


def test_max_length_cuts_each_side_and_the_source_keeps_its_end(tmp_path):
    trainer = make_trainer(tmp_path, TEXTS, tiny.model("t5"), max_length=2)

    cut = [([3, 0], [8, 8]), ([5, 0], [9, 10]), ([4, 0], [12, 0])]
    assert trainer.evaluate()["eval_loss"] == by_hand("t5", [1, 1, 1], cut)


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (TEXTS, {"packing": True}, "packing"),
        (TEXTS, {"padding_free": True, "max_length": None}, "padding_free"),
        (TEXTS, {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        (TEXTS, {"completion_only_loss": False}, "completion_only_loss"),
        ({"text": ["w1 w2"]}, {}, "`prompt` and `completion`"),
        ({"input_ids": SOURCES}, {}, "`prompt` and `completion`"),
        ({key: [[{"role": "user", "content": "w1"}]] for key in TEXTS}, {}, "plain text"),
        ({"input_ids": [[3, 4, 5, 6]], "labels": [[-100, 4, -100, 6]]}, {}, "one completion"),
    ],
)
def test_what_cannot_apply_is_refused(columns, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, columns, tiny.model("bart"), **settings).train()
