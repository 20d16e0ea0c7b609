"""The model and the trainers, as a script uses them."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import EarlyStoppingCallback, TrainingArguments

import hf_rlft
from hf_rlft import Cost, InputError
from hf_rlft.compat.trl_batches import batch_of
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain
from hf_rlft.rollouts.settings import ScoringSettings
from hf_rlft.summarization import (
    ConstrainedSummarizationConfig,
    ConstrainedSummarizationTrainer,
    Request,
    Summarization,
    SummarizationSFTConfig,
    SummarizationSFTTrainer,
    Summarizer,
    SummarizerConfig,
    load_data,
    make_scorer,
)
from tests import tiny
from tests.summarization.chats import splits, write_folder

CHAT = "Ada: Shall we meet at the park?"
SMALL = SummarizerConfig("untrained", length_bins=2, max_summary_length=6)
BRIEF = {"max_steps": 1, "per_device_train_batch_size": 4, "validation_examples": 2, "logging_steps": 1}
BRIEF |= {"use_cpu": True, "dataloader_pin_memory": False, "disable_tqdm": True}


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Summarizer.from_data(splits()["train"], SMALL)


def rl_trainer(model, folder, settings, **options):
    args = ConstrainedSummarizationConfig(folder, num_generations=2, **{"save_strategy": "no"} | BRIEF | settings)
    return ConstrainedSummarizationTrainer(model=model, args=args, train_dataset=splits()["train"], **options)


def test_only_a_model_and_a_split_are_required(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = load_data(write_folder(tmp_path / "chats"))

    assert ConstrainedSummarizationTrainer(model, train_dataset=data["train"]).reward_func_names == ["rouge_l"]
    trainer = SummarizationSFTTrainer(model, train_dataset=data["train"])
    assert {"eval_loss", "eval_control_accuracy"} <= trainer.evaluate(data["validation"]).keys()
    with pytest.raises(InputError, match="nothing to evaluate"):
        trainer.evaluate()
    with pytest.raises(InputError, match="SummarizationSFTConfig"):
        SummarizationSFTTrainer(model, TrainingArguments())


@pytest.mark.parametrize("is_rl", [False, True])
def test_a_users_optimizer_and_early_stopping_are_used(is_rl, model, tmp_path):
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    settings = {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps"}
    options = {"eval_dataset": splits()["validation"].take(2), "callbacks": [EarlyStoppingCallback(1)]}
    options["optimizers"] = (optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer))
    if is_rl:
        trainer = rl_trainer(model, tmp_path, settings, **options)
    else:
        args = SummarizationSFTConfig(tmp_path, **BRIEF | settings)
        trainer = SummarizationSFTTrainer(model, args, train_dataset=splits()["train"], **options)

    trainer.train()

    assert trainer.state.global_step == 2 and optimizer.state
    assert_close(model.state_dict(), before)


def test_functions_join_the_names_and_the_reference_is_the_model_in_memory(model, tmp_path, hub):
    def letters(completions, **columns):
        return [len(text) for text in completions]

    settings = {"costs": {"unfinished": 0.1}, "beta": 0.1, "hub_model_id": "user/model"}
    cost = Cost(make_scorer("length_bin", model.controls), limit=0)
    trainer = rl_trainer(model, tmp_path, settings, reward_funcs=letters, costs=cost)
    assert_close(trainer.ref_model.shared.weight, model.lm.shared.weight)

    trainer.train()
    trainer.push_to_hub()

    logged = trainer.state.log_history[0]
    assert {"rewards/letters/mean", "costs/unfinished/mean", "costs/length_bin/mean"} <= logged.keys()
    assert "rewards/rouge_l/mean" not in logged
    for name in (tmp_path, "user/model"):
        assert_close(hf_rlft.load(name).model.state_dict(), model.state_dict())


def test_an_adapter_is_saved_beside_a_users_files_and_opens_trainable(tmp_path):
    for part in (tiny.model("t5"), tiny.tokenizer()):
        part.save_pretrained(tmp_path / "base")
    model = Summarizer.from_data(splits()["train"], SMALL, model_name_or_path=str(tmp_path / "base"), lora_r=2)
    model.countdown.weight.data.normal_()
    (tmp_path / "README.md").write_text("mine")

    model.save_pretrained(str(tmp_path))

    opened = Summarizer.from_pretrained(str(tmp_path))
    assert_close(opened.state_dict(), model.state_dict())
    assert all(weight.requires_grad for weight in opened.stored_weights().values())
    assert hf_rlft.load(tmp_path)(CHAT, length=3) == Summarization(model)(CHAT, length=3)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_at_a_likelihood_weight_of_one_the_loss_is_the_references_own(tmp_path):
    model = Summarizer.from_data(splits()["train"], SMALL, request_input="prefix", max_summary_length=12)
    trainer, total, count = rl_trainer(model, tmp_path, {"likelihood_weight": 1, "learning_rate": 0}), 0.0, 0

    trainer.train()

    for row in trainer.rollout_inputs[::2]:
        labels = torch.tensor(model.completion_ids([row["summary"]]))[:, :12]
        loss = model.lm(**model.tokenizer(row["reference_prompt"], return_tensors="pt"), labels=labels).loss
        total, count = total + loss.item() * labels.numel(), count + labels.numel()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(total / count, rel=1e-4)


def test_a_cost_that_the_references_cannot_avoid_is_left_out(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("hf_rlft.summarization.rewards.scorers.strays", lambda *args: [0])
    costs = {"stray_words": 0.1, "unfinished": 0.1, "length_bin": 0}

    trainer = rl_trainer(model, tmp_path, {"costs": costs, "max_reference_cost": 0.9})

    assert trainer.multipliers.names == ["unfinished", "length_bin"] and "'stray_words' is left out" in caplog.text


def test_blame_lowers_the_advantage_of_the_token_at_fault_and_of_no_other(model, tmp_path):
    costs = {"unfinished": {"limit": 0, "initial_multiplier": 1}, "fragments": {"limit": 0, "initial_multiplier": 3}}
    trainer = rl_trainer(model, tmp_path, {"costs": costs, "token_blame": 2})
    noted, with_blame = [], trainer._with_blame

    def noting(advantages):
        noted.append((batch_of(trainer.rollout_batch), advantages, with_blame(advantages)))
        return noted[-1][-1]

    trainer._with_blame = noting
    trainer.train()

    [(batch, of_rows, of_tokens)] = noted
    texts = model.tokenizer.batch_decode(batch.completion_ids, skip_special_tokens=True)
    row = next(row for row, text in enumerate(texts) if not set(text) & set(".!?"))
    length = int(batch.completion_mask[row].sum())
    # With no full stop, only the last token is at fault: 2 × 3 / (1 + 1 + 3).
    assert_close(of_tokens[row, :length] - of_rows[row], torch.tensor([0.0] * (length - 1) + [-1.2]))


def test_each_summary_is_blamed_by_its_own_row_of_the_data(model, tmp_path, monkeypatch):
    blamed_by = []

    def finder(text, row):
        blamed_by.append(model.tokenizer(row["prompt"])["input_ids"])
        return {}

    monkeypatch.setattr("hf_rlft.summarization.trainer.fault_finders", lambda *args: [finder])
    trainer = rl_trainer(model, tmp_path, {"costs": {"fragments": 0}, "token_blame": 2})

    trainer.train()

    batch = batch_of(trainer.rollout_batch)
    sampled_from = [ids[mask.bool()].tolist() for ids, mask in zip(batch.prompt_ids, batch.prompt_mask, strict=True)]
    assert sampled_from == blamed_by != sampled_from[::-1]


def test_content_weight_scales_the_loss_of_the_words_that_tell_something_more(model, tmp_path):
    prompts = model.prompt_ids(model.write_prompts(["Ada: I will bring cake."], [Request()])[0])
    [completion] = model.completion_ids(["Ada will bring cake and cake"])
    rows = RolloutBatch.from_lists(prompts, [completion], "cpu")
    each = -plain.score(model.lm, rows, None, ScoringSettings()).log_probs[0]
    trainer = SummarizationSFTTrainer(model, SummarizationSFTConfig(tmp_path, content_weight=3, **BRIEF))

    loss = trainer.negative_log_likelihood(model.lm, rows)

    # A word's first token holds the choice of that word.
    starts = [len(model.completion_ids([text])[0]) - 1 for text in ("Ada", "Ada will", "Ada will bring")]
    assert_close(loss, each.sum() + 2 * each[starts].sum())


def test_a_frozen_encoder_stays_as_it_is_and_the_shared_embeddings_learn(model, tmp_path):
    before = copy.deepcopy(dict(model.lm.named_parameters()))
    args = SummarizationSFTConfig(tmp_path, freeze_encoder=True, save_strategy="no", **BRIEF)

    SummarizationSFTTrainer(model, args, train_dataset=splits()["train"]).train()

    moved = {name.partition(".")[0] for name, x in model.lm.named_parameters() if not torch.equal(x, before[name])}
    assert moved == {"shared", "decoder", "steering"}
