"""vLLM as the sampler, through TRL's own bridge and client, against `tests/vllm_stand_in.py`."""

import copy
import json
import re
from contextlib import ExitStack

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig

from hf_rlft import Cost, Grammar, GRPOTrainer, InputError, PPOTrainer, add_codebook_tokens
from hf_rlft.models.adapters import export_merged
from tests import tiny, vllm_stand_in
from tests.tokens import tokenizers_of_text
from tests.trainers.setups import logged, make_trainer, odd_share

CODES = [f"<code_{number}>" for number in range(6)]
PROMPTS = ["a", "the cat", "on a mat", "no"]
GUIDANCE = {"structured_outputs_config": {"backend": "guidance"}}
SETTINGS = {
    "use_vllm": True,
    "vllm_mode": "colocate",
    "max_completion_length": 5,
    "temperature": 0.8,
    # So that every row's log-probabilities are computed, and count in the logged difference.
    "skip_zero_advantages": False,
}
modes = pytest.mark.parametrize("mode", ["colocate", "server"])


def byte_tokenizer():
    """llguidance does not read `tiny.tokenizer`, whose tokens are words."""
    return copy.deepcopy(tokenizers_of_text.tokenizer("byte-level"))


def load_base(folder, family="llama", spare_rows=0, **changes):
    """Return a model that was loaded from a checkpoint, as vLLM needs, and its tokenizer."""
    tokenizer = byte_tokenizer()
    tiny.model(family, vocab_size=len(tokenizer) + spare_rows, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer


def with_codes(folder, family="llama", spare_rows=0, **lora):
    model, tokenizer = load_base(folder, family, spare_rows)
    config = LoraConfig(r=4, **{"target_modules": "all-linear", **lora})
    return tiny.disturb(add_codebook_tokens(model, tokenizer, CODES, config)), tokenizer


@pytest.fixture
def start(tmp_path):
    """Makes a trainer. In server mode, it first serves the model, or the folder `served`."""

    def make(model, tokenizer, mode="colocate", settings=None, served=None, flags=GUIDANCE, **arguments):
        settings = SETTINGS | (settings or {})
        if mode == "server":
            server = stack.enter_context(vllm_stand_in.serve(served or exported(model, tokenizer), **flags))
            settings |= {"vllm_mode": mode, "vllm_server_base_url": server.url}
        arguments.setdefault("train_dataset", Dataset.from_dict({"prompt": PROMPTS * 2}))
        trainer = make_trainer(tmp_path / "out", settings, model=model, processing_class=tokenizer, **arguments)
        llm = server.llm if mode == "server" else trainer.vllm_generation.llm
        llm.history.clear()
        return trainer, llm

    def exported(model, tokenizer):
        """What the refusal of a server with another vocabulary tells the user to do."""
        model.save_pretrained(tmp_path / "adapter")
        tokenizer.save_pretrained(tmp_path / "adapter")
        export_merged(tmp_path / "adapter", tmp_path / "merged")
        return tmp_path / "merged"

    with ExitStack() as stack:
        stack.enter_context(vllm_stand_in.installed())
        yield make


def train_on_policy(trainer):
    """Train, and check that the sampler kept up with the policy, and that the update was the shared one."""
    trainer.train()
    assert all(logged(trainer, "grad_norm"))
    differences = logged(trainer, "sampling/sampling_logp_difference/max")
    assert len(differences) == trainer.args.max_steps and max(differences) < 1e-4
    assert set(trainer.rollouts.fallbacks) == {"sampling"}


def holds_the_policy(llm, model):
    ids = torch.arange(llm.vocab_size - 12, llm.vocab_size)[None]
    with torch.no_grad():
        return torch.allclose(llm.lm(ids).logits, model.eval()(ids).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("mode", "family", "options"),
    [
        ("colocate", "llama", {}),
        ("colocate", "qwen3", {}),
        ("colocate", "phi", {}),
        ("colocate", "qwen3", {"spare_rows": 9}),
        ("colocate", "llama", {"modules_to_save": ["lm_head"]}),
        ("colocate", "qwen3", {"modules_to_save": ["embed_tokens"]}),
        ("server", "llama", {}),
        ("server", "qwen3", {}),
    ],
    ids=str,
)
def test_vllm_samples_the_policy_with_its_added_tokens(mode, family, options, start, tmp_path):
    model, tokenizer = with_codes(tmp_path / "base", family, **options)
    # With a KL term, there is also a reference adapter, whose rows must not be the ones sent.
    trainer, llm = start(model, tokenizer, mode, {"beta": 0.1})

    train_on_policy(trainer)
    assert not holds_the_policy(llm, model)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    trainer.vllm_generation.sync_weights()

    assert holds_the_policy(llm, model)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert llm.tokenizer.get_vocab() == tokenizer.get_vocab()


def test_a_model_that_fits_its_checkpoint_is_opened_as_trl_opens_it(start, tmp_path):
    trainer, llm = start(*load_base(tmp_path / "base"))

    train_on_policy(trainer)

    assert (llm.args.load_format, llm.args.tokenizer, llm.args.hf_overrides) == ("auto", None, {})


def test_a_resized_model_is_sent_its_stored_buffers_too(start, tmp_path):
    shape = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
    settings = {**tiny.CONFIGS["llama"][1], **shape, "head_dim": 8, "vocab_size": len(tokenizer := byte_tokenizer())}
    base = transformers.AutoModelForCausalLM.from_config(transformers.Glm4MoeConfig(**settings))
    base.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    base.save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = add_codebook_tokens(model, tokenizer, CODES, LoraConfig(target_modules=["q_proj"]))
    trainer, llm = start(model, tokenizer)

    trainer.vllm_generation.sync_weights()

    assert holds_the_policy(llm, model)


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("colocate", {"vllm_enable_sleep_mode": True, "gradient_accumulation_steps": 2}),
        ("colocate", {"top_k": 3, "gradient_accumulation_steps": 2}),
        ("server", {"refill_rounds": 1}),
        ("server", {"top_k": 3}),
    ],
    ids=str,
)
def test_a_list_of_parts_with_a_cost(mode, settings, start, tmp_path):
    model, tokenizer = with_codes(tmp_path / "base", "qwen3")
    grammar = Grammar(tokenizer, [CODES[0], (CODES[1:], 1, 3)])
    cost = Cost(lambda completion_ids, **columns: list(map(len, completion_ids)), 3, name="length")
    flags = GUIDANCE | {"return_sampling_mask": "top_k" in settings}
    trainer, llm = start(model, tokenizer, mode, settings, flags=flags, grammar=grammar, costs=cost)

    train_on_policy(trainer)

    texts = [tokenizer.decode(output.token_ids) for _, _, output in llm.history]
    assert len(set(texts)) > 4 and all(re.fullmatch("<code_0>(<code_[1-5]>){1,3}<eos>", text) for text in texts)
    assert all(bool(output.sampling_mask) == ("top_k" in settings) for _, _, output in llm.history)
    assert trainer.multipliers.values > 0


def test_a_json_schema(start, tmp_path):
    model, tokenizer = load_base(tmp_path / "base", spare_rows=3)
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}},
        "required": ["n"],
    }
    grammar = Grammar.from_json_schema(tokenizer, schema)
    trainer, llm = start(model, tokenizer, settings={"max_completion_length": 12}, grammar=grammar)

    train_on_policy(trainer)

    numbers = {json.loads(tokenizer.decode(output.token_ids[:-1]))["n"] for _, _, output in llm.history}
    assert len(numbers) > 4 and numbers <= set(range(100))


def by_row(tokenizer):
    """Return a trainer's arguments for a pattern in each row, and a reward that fails if a row has another's."""

    def reward(completions, completion_ids, pattern, **columns):
        assert all(re.fullmatch(wanted, text) for wanted, text in zip(pattern, completions, strict=True) if wanted)
        return odd_share(completion_ids)

    # The rows that share a pattern are apart, so that a server's replies must be put back in order.
    rows = Dataset.from_dict({"prompt": PROMPTS * 2, "pattern": ["[0-9]{1,3}", "[a-f]{2}", None, "[0-9]{1,3}"] * 2})
    grammar = Grammar.from_column(tokenizer, "pattern", "regex")
    return {"grammar": grammar, "train_dataset": rows, "reward_funcs": reward}


@modes
def test_each_row_follows_its_own_grammar(mode, start, tmp_path):
    model, tokenizer = load_base(tmp_path / "base")
    settings = {"per_device_train_batch_size": 8, "num_generations": 2, "shuffle_dataset": False}
    trainer, llm = start(model, tokenizer, mode, settings, served=tmp_path / "base", **by_row(tokenizer))

    train_on_policy(trainer)

    assert {tokenizer.decode(ids) for ids, params, _ in llm.history if not params.structured_outputs} == {PROMPTS[2]}


def test_ppo_scores_as_vllm_sampled_and_does_not_send_its_value_head(start, tmp_path):
    model, tokenizer = with_codes(tmp_path / "base")
    grammar = Grammar(tokenizer, [(CODES, 1, 3)])
    settings = {"num_ppo_epochs": 1, "top_k": 3}
    trainer, _ = start(model, tokenizer, settings=settings, kind=PPOTrainer, grammar=grammar)

    train_on_policy(trainer)

    assert trainer.value_head.weight.any() and not any(logged(trainer, "clip_ratio/region_mean"))


def test_a_second_train_starts_from_the_weights_of_the_first(start, tmp_path):
    trainer, _ = start(*load_base(tmp_path / "base"), settings={"max_steps": 1})

    trainer.train()

    train_on_policy(trainer)


def test_a_sampler_with_other_weights_is_warned_of_once(start, tmp_path, caplog):
    trainer, llm = start(*load_base(tmp_path / "base"))
    trainer.vllm_generation.sync_weights = lambda: llm.lm.lm_head.weight.data.normal_()

    trainer.train()

    assert caplog.text.count("samples another policy") == 1


def test_a_server_that_cannot_stand_for_the_model_is_refused_with_the_fix(start, tmp_path):
    model, tokenizer = with_codes(tmp_path / "base")
    with pytest.raises(InputError, match=rf"of {len(tokenizer) - 6} tokens.* has {len(tokenizer)}.*`hf-rlft export"):
        start(model, tokenizer, "server", served=tmp_path / "base")

    model, tokenizer = load_base(tmp_path / "base")
    arguments = {"served": tmp_path / "base", "grammar": Grammar.from_choices(tokenizer, ["no"])}
    for config in ({}, {"backend": "guidance", "reasoning_parser": "qwen3"}):
        with pytest.raises(InputError, match="--structured-outputs-config"):
            start(model, tokenizer, "server", flags={"structured_outputs_config": config}, **arguments)

    tokenizer.eos_token = "<pad>"
    with pytest.raises(InputError, match=r"ends a grammar with token 0, but the trainer with 1.*`vllm serve FOLDER`"):
        start(model, tokenizer, "server", **arguments | {"grammar": Grammar.from_choices(tokenizer, ["no"])})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation_kwargs": {"min_tokens": 2}}, "`min_tokens`"),
        ({"generation_kwargs": {"stop_token_ids": [5]}}, "takes for an end"),
        ({"generation_kwargs": {"max_tokens": 3}}, "longest output"),
        ({"vllm_structured_outputs_regex": "a+", "top_k": 3}, "`vllm_structured_outputs_regex`"),
    ],
    ids=str,
)
def test_a_setting_that_would_break_the_grammar_is_refused_before_vllm_starts(settings, message, start, tmp_path):
    model, tokenizer = with_codes(tmp_path / "base")
    (tmp_path / "base" / "config.json").unlink()

    with pytest.raises(InputError, match=message):
        start(model, tokenizer, settings=settings, grammar=Grammar(tokenizer, [([5, *CODES], 1, 3)]))


def test_a_model_that_vllm_cannot_hold_is_refused(start, tmp_path):
    tied, tokenizer = load_base(tmp_path / "base", "qwen3")
    words = tiny.tokenizer()

    with pytest.raises(InputError, match="tied to the head"):
        start(tiny.with_lora(tied, target_modules=["embed_tokens"]), tokenizer)
    with pytest.raises(InputError, match="encoder-decoder"):
        start(tiny.model("t5"), words)
    with pytest.raises(InputError, match="by its name"):
        start(tiny.model(), words)
    with pytest.raises(InputError, match="llguidance does not read"):
        start(tiny.model(), words, grammar=Grammar(words, ["w1"]))


def test_a_missing_vllm_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr("trl.generation.vllm_generation.is_vllm_available", lambda: False)

    with pytest.raises(InputError, match=r"pip install 'trl\[vllm\]'"):
        make_trainer(tmp_path, SETTINGS, GRPOTrainer)
