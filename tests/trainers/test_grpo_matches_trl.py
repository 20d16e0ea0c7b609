"""Our trainer's completions are replayed into stock TRL, and the two must move the weights alike."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from scipy.stats import chi2_contingency
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import hf_rlft
from tests import families, tiny
from tests.trainers.replay import ACCUMULATE, Recording, Replaying, compare, distance, lora, train
from tests.trainers.setups import PROMPTS, logged, make_trainer, odd_share


def saved(name, folder):
    """TRL loads a full model's reference by its path."""
    tiny.model(name).save_pretrained(folder / "base")
    attention = "eager" if name == "gemma2" else None
    return lambda **kwargs: AutoModelForCausalLM.from_pretrained(
        folder / "base", attn_implementation=attention, **kwargs
    )


@pytest.mark.parametrize("checkpointing", [False, True], ids=["", "checkpointing"])
@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3", "gpt2", "opt"])
def test_models(name, tuning, checkpointing, tmp_path):
    make = saved(name, tmp_path) if tuning == "full" else lora(name)
    compare(tmp_path, make, {"beta": 0.1, "activation_checkpointing": checkpointing})


def with_a_system_prompt():
    return {"train_dataset": Dataset.from_dict({"prompt": [f"w9 w2 w6 w5 w3 w5 w8 w9 w7 {text}" for text in PROMPTS]})}


ROUTER_LOSS = {"router_aux_loss_coef": 0.5}
# TRL takes a cut completion for a whole one if its last token happens to be the padding token.
MASK_TRUNCATED = {
    "mask_truncated_completions": True,
    "max_completion_length": 30,
    "generation_kwargs": {"suppress_tokens": [tiny.PAD]},
}
CHECKPOINTING = {"activation_checkpointing": True}


@pytest.mark.parametrize(
    ("name", "changes", "settings"),
    [
        ("qwen3_5", {}, CHECKPOINTING),
        ("lfm2", {}, ACCUMULATE),
        ("granitemoehybrid", {}, ROUTER_LOSS),
        ("jamba", {}, CHECKPOINTING | ROUTER_LOSS),
        ("gemma3", {}, {}),
        ("gemma4", {}, CHECKPOINTING),
        ("qwen3_moe", {}, ACCUMULATE | ROUTER_LOSS | MASK_TRUNCATED),
        ("gpt_oss", {}, CHECKPOINTING | ROUTER_LOSS),
        ("bloom", {}, CHECKPOINTING),
        ("qwen4_moe_text", {}, ROUTER_LOSS),
        ("llama", families.DYNAMIC_ROPE, ACCUMULATE),
        ("phi3", families.LONG_ROPE, ACCUMULATE),
    ],
)
def test_todays_models(name, changes, settings, tmp_path):
    compare(tmp_path, lambda: families.model(name, **changes), {"max_steps": 1, **settings}, with_a_system_prompt)


SETTINGS = [
    *(
        {"loss_type": loss, **ACCUMULATE, "num_iterations": 2, "beta": 0.1}
        for loss in ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
    ),
    *({"scale_rewards": scale} for scale in ["group", "batch", "none"]),
    {"multi_objective_aggregation": "normalize_then_sum"},
    {"steps_per_generation": 2},
    {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "max_steps": 3},
    {"steps_per_generation": 2, "gradient_accumulation_steps": 4},
    # The epoch ends within an optimiser step, which shifts those of the next.
    {"steps_per_generation": 4, "gradient_accumulation_steps": 10, "max_steps": 3},
    {"importance_sampling_level": "sequence", "loss_type": "grpo", "num_iterations": 2, **ACCUMULATE},
    {"mask_truncated_completions": True, "max_completion_length": 20, **ACCUMULATE},
    {"temperature": 0.6, "beta": 0.1},
    {"top_entropy_quantile": 0.4, **ACCUMULATE},
    {"entropy_coef": 0.1, **ACCUMULATE},
    {"off_policy_mask_threshold": 0.01, "num_iterations": 2},
    {"pad_to_multiple_of": 16, **ACCUMULATE},
    {"cast_lm_head_to_fp32": True},
    {"max_completion_length": 1},
    {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: ",".join(f"{k}={v}" for k, v in settings.items()))
def test_settings(settings, tmp_path):
    compare(tmp_path, lora(), settings)


def test_logged_metrics_keep_their_names_and_values(tmp_path):
    ours, theirs = compare(tmp_path, lora(), {"beta": 0.1, "num_iterations": 2})

    for mine, stock in zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True):
        assert mine.keys() == stock.keys()
        assert {**mine, "step_time": 0} == pytest.approx({**stock, "step_time": 0}, rel=1e-3, abs=1e-5)


def test_accumulated_micro_batches_are_whole_groups(tmp_path):
    trainer, prompts_seen = make_trainer(tmp_path, ACCUMULATE), []
    score = trainer.score_completions
    trainer.score_completions = lambda model, rows, **options: (
        prompts_seen.append(len(rows[0].unique(dim=0))),
        score(model, rows, **options),
    )[1]

    trainer.train()

    assert prompts_seen == [1] * 6


@pytest.mark.parametrize(
    "settings",
    [{"loss_type": "grpo", "beta": 0.1, "num_iterations": 2}, {"loss_type": "bnpo"}, {"top_entropy_quantile": 0.4}],
    ids=str,
)
def test_micro_batches_with_a_long_prefix_in_common_share_one_pass(settings, tmp_path):
    dataset = Dataset.from_dict({"prompt": [" ".join([*tiny.WORDS[3:] * 3, text]) for text in PROMPTS]})
    rows_in_the_update = []

    def make():
        model = lora()()
        model.register_forward_pre_hook(
            lambda _, args, kwargs: rows_in_the_update.extend([len(kwargs["input_ids"])] * torch.is_grad_enabled()),
            with_kwargs=True,
        )
        return model

    ours, theirs = compare(tmp_path, make, settings | ACCUMULATE, lambda: {"train_dataset": dataset})

    assert rows_in_the_update == [12] * 2 + [4] * 6
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), abs=1e-5)


def conversations():
    return {"train_dataset": Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in PROMPTS]})}


def streamed():
    return {"train_dataset": Dataset.from_dict({"prompt": PROMPTS}).to_iterable_dataset()}


def partly_none():
    def sometimes(completion_ids, **columns):
        return [None if ids[0] % 3 == 0 else len(set(ids)) for ids in completion_ids]

    return {"reward_funcs": [sometimes, odd_share]}


def reward_model():
    config = tiny.model(num_labels=1).config
    return {
        "reward_funcs": AutoModelForSequenceClassification.from_config(config),
        "reward_processing_classes": tiny.tokenizer(),
    }


@pytest.mark.parametrize("arguments", [conversations, streamed, partly_none, reward_model])
def test_data_and_rewards(arguments, tmp_path):
    compare(tmp_path, lora("gpt2"), {}, arguments)


def test_a_new_adapter_from_peft_config(tmp_path):
    compare(tmp_path, tiny.model, {"beta": 0.1}, lambda: {"peft_config": LoraConfig(target_modules="all-linear")})


def test_dora(tmp_path):
    compare(tmp_path, lambda: tiny.with_lora(tiny.model(), use_dora=True), {})


def test_evaluation_before_the_first_step(tmp_path):
    settings = {"eval_on_start": True, "eval_strategy": "steps", "eval_steps": 2, "beta": 0.1}

    ours, theirs = compare(tmp_path, lora(), settings, lambda: {"eval_dataset": Dataset.from_dict({"prompt": PROMPTS})})

    assert len(logged(ours, "eval_loss")) == 2
    assert logged(ours, "eval_loss") == pytest.approx(logged(theirs, "eval_loss"), abs=1e-5)


def test_a_quantised_base(tmp_path):
    pytest.importorskip("bitsandbytes")
    load = saved("llama", tmp_path)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)

    ours, _ = compare(
        tmp_path, lambda: tiny.with_lora(load(quantization_config=config, device_map="cpu")), {"beta": 0.1}
    )

    assert ours.model.is_loaded_in_4bit


def prompt_tuned():
    return get_peft_model(tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


BOTH = ["sampling", "scoring"]


@pytest.mark.parametrize(
    ("make", "settings", "fallbacks"),
    [
        (lambda: tiny.model("mixtral"), {"router_aux_loss_coef": 0.0}, []),
        (prompt_tuned, {}, BOTH),
        (tiny.model, {"generation_kwargs": {"no_repeat_ngram_size": 2}}, ["sampling"]),
        (tiny.model, {"fast_path": False}, BOTH),
    ],
)
def test_what_falls_back(make, settings, fallbacks, tmp_path, monkeypatch):
    monkeypatch.setattr(trl, "GRPOConfig", hf_rlft.GRPOConfig)
    compare(tmp_path, make, settings, fallbacks=fallbacks)


@pytest.mark.parametrize("settings", [{"optim": "adamw_torch", "learning_rate": 1e-3}, {"bf16": True}], ids=str)
def test_adamw_and_bf16_are_within_what_trl_differs_from_itself(settings, tmp_path):
    """TRL's own noise is its distance from itself with eager attention and other micro-batches: the same maths."""
    settings = {**settings, "beta": 0.1}
    ours, our_change = train(Recording, [], tmp_path, lora(), settings, dict)
    _, their_change = train(Replaying, list(ours.tape), tmp_path, lora(), settings, dict)

    def eager():
        model = lora()()
        model.set_attn_implementation("eager")
        return model

    split = {**settings, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    _, other_change = train(Replaying, list(ours.tape), tmp_path, eager, split, dict)

    assert ours.rollouts.fallbacks == {}
    assert distance(our_change, their_change) < 2 * distance(other_change, their_change)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gpt2"])
def test_on_cuda(name, tmp_path):
    compare(tmp_path, lora(name), {"use_cpu": False, "beta": 0.1, **ACCUMULATE})


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"top_k": 3},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"repetition_penalty": 3.0},
        {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 2.0},
    ],
    ids=str,
)
def test_sampling_draws_from_trls_distribution(settings, tmp_path):
    def draw(kind, settings):
        trainer = make_trainer(tmp_path, {**settings, "max_completion_length": 2}, kind, model=lora("gpt2")())
        # The first prompt is there to pad the others.
        completions = trainer._generate_single_turn([[5] * 6] + [[7, 8, 9]] * 3000, None, {}, 4)[0][1:]
        return [
            torch.tensor([row[step] for row in completions]).bincount(minlength=len(tiny.WORDS)) for step in (0, -1)
        ]

    def p_value(first, second):
        tables = (torch.stack(pair) for pair in zip(first, second, strict=True))
        return min(chi2_contingency(table[:, table.sum(dim=0) > 0]).pvalue for table in tables)

    theirs = draw(trl.GRPOTrainer, settings)

    assert p_value(draw(hf_rlft.GRPOTrainer, settings), theirs) > 1e-3
    assert p_value(draw(hf_rlft.GRPOTrainer, {}), theirs) < 1e-6, "the test must be able to see the setting"
