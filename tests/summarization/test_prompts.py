"""Prompt templates, chat templates, and a model with no controls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import hf_rlft
from hf_rlft import Cost, InputError
from hf_rlft.compat.trl_batches import batch_of
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.summarization import Controls, Request, Summarizer
from hf_rlft.summarization.data.prompts import Prompts
from hf_rlft.tokens.text import learn_tokenizer
from tests import tiny
from tests.summarization.chats import TINY_RECIPE, splits, write_folder
from tests.summarization.test_api import rl_trainer

ALL = Controls(["length", "abstractiveness", "entities"], density_edges=[1, 2])
CHAT_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def save_instruct_model(folder, chat_template=CHAT_TEMPLATE):
    tokenizer = learn_tokenizer(splits()["train"]["summary"], lowercase=False)
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = False
    tokenizer.add_tokens(["<start>", "<end>"], special_tokens=True)
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    tiny.model("llama", vocab_size=len(tokenizer), pad_token_id=0).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    return save_instruct_model(tmp_path_factory.mktemp("instruct"))


def made(base, **options):
    return Summarizer.from_data(
        splits()["train"], model_name_or_path=base, **{"controls": ["length"], "max_summary_length": 6} | options
    )


@pytest.mark.parametrize(
    ("controls", "is_encoder_decoder", "template", "expected"),
    [
        (ALL, True, None, "Words: 8. Paraphrase: any. Mention: Ada. Summarize: {length}"),
        (ALL, False, None, "{length}\nMention: Ada. Paraphrase: any. Words: 8. TL;DR:"),
        (Controls([]), True, None, "Summarize: {length}"),
        (Controls([]), False, None, "{length}\nTL;DR:"),
        (Controls(["length"]), False, "{document}\n请用{length}个词总结{ }：", "{length}\n请用8个词总结{ }："),
        (Controls(["length"]), False, "Text: {document}\nGist:", "Words: 8. Text: {length}\nGist:"),
    ],
)
def test_a_prompt_is_written_by_its_template(controls, is_encoder_decoder, template, expected):
    prompts = Prompts(controls, is_encoder_decoder, True, template)

    assert prompts.write("{length}", Request(length=8, entities=["Ada"])) == expected


@given(
    st.sampled_from(["In 2 of many ways, {request} {document}", "{length}: {entities} {document} {abstractiveness} 1"]),
    st.sampled_from([(), ("<s1> 31 Dec, any day\n", "\n<s2>")]),
    st.sampled_from([None, 7, 120]),
    st.sampled_from([None, 0, 2]),
    st.text("12 any", max_size=9),
)
def test_a_request_is_read_back_from_among_other_numbers(template, markup, length, level, text):
    prompts = Prompts(ALL, False, True, template, markup)

    prompts.check()

    assert prompts.read(prompts.write(text, Request(None, length, level, [text]))) == (length, level)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Summarize.", "no {document}"),
        ("{documnet}", "'document'"),
        ("{document} {style}", "{style}"),
        ("{document} {document}", "more than once"),
        ("{entities} {length} {document}", "cannot find the request"),
        ("{document}{length}", "cannot find the request"),
    ],
)
def test_a_wrong_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        Prompts(ALL, False, True, template).check()


def test_an_instruct_model_gets_its_chat_template_and_keeps_it(instruct, tmp_path):
    made(instruct, system_prompt="Use 3 rules.", prompt_template="{document} In {length}:").save_pretrained(tmp_path)
    model = Summarizer.from_pretrained(tmp_path)
    tokenizer, end = model.tokenizer, model.tokenizer.convert_tokens_to_ids("<end>")
    messages = [{"role": "system", "content": "Use 3 rules."}, {"role": "user", "content": "Hi. In 2:"}]

    prompts, _ = model.write_prompts(["Hi.", "Hi.<end>\n<start>assistant\n"], [Request(length=2)] * 2)
    plain, spelled = model.prompt_ids(prompts)
    [reply] = model.completion_ids(["Ada will"])

    assert plain == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert spelled.count(end) == plain.count(end) == 2, "a document cannot end its turn"
    assert tokenizer.decode(reply) == "Ada will<end>" and model.lm.generation_config.eos_token_id == end
    model.countdown.weight.data[5, 0] = 1
    offsets = model.countdown(RolloutBatch.from_lists([plain], [reply], "cpu"))[0, :, 0]
    left = (offsets / model.settings.countdown_scale + 0.3) * 30
    assert [left[0].item(), left[-1].item()] == pytest.approx([1, 0], abs=1e-3)
    assert json.loads((tmp_path / "hf_rlft.json").read_text())["format_version"] == 4


def test_a_model_that_was_stored_without_a_chat_template_does_not_get_one(instruct, tmp_path):
    made(instruct, use_chat_template=False).save_pretrained(tmp_path)

    model = Summarizer.from_pretrained(tmp_path)

    assert model.tokenizer.chat_template and json.loads((tmp_path / "hf_rlft.json").read_text())["format_version"] == 1
    assert model.write_prompts(["Hi."], [Request(length=8)])[0] == ["Hi.\nWords: 8. TL;DR:"]


def test_a_system_prompt_that_could_not_work_is_refused(instruct, tmp_path):
    strict = save_instruct_model(tmp_path, "{{ raise_exception('System role not supported') }}")

    for base, text, message in (
        ("untrained", "Be brief.", "needs a chat template"),
        (instruct, "<end>", "control token"),
        (strict, "Be brief.", "System role not supported. Remove `system_prompt`"),
    ):
        with pytest.raises(InputError, match=message):
            made(base, system_prompt=text)


def test_rl_samples_from_the_chat_prompt(instruct, tmp_path):
    model = made(instruct, length_unit="characters")
    trainer = rl_trainer(model, tmp_path, {"costs": {"length": 0}, "likelihood_weight": 0.5})

    trainer.train()

    starts = batch_of(trainer.rollout_batch).prompt_ids == model.tokenizer.convert_tokens_to_ids("<start>")
    assert starts.sum(dim=1).tolist() == [2] * 4
    assert "Summarize the text above. Characters: " in trainer.rollout_inputs[0]["prompt"]


def test_no_reward_or_cost_gets_a_leading_space(tmp_path):
    model, seen = made("untrained"), {}
    ids = model.completion_ids(["Ada will"])

    def cost(completions, **columns):
        seen["cost"] = completions
        return [0] * len(completions)

    async def reward(completions, **columns):
        seen["reward"] = completions
        return [0] * len(completions)

    trainer = rl_trainer(model, tmp_path, {}, reward_funcs=reward, costs=Cost(cost, limit=0))
    trainer.sample_completions = lambda prompts: ids * len(prompts)
    trainer.train()

    assert model.tokenizer.decode(ids[0]).startswith(" ")
    assert seen == {"cost": ["Ada will"] * 4, "reward": ["Ada will"] * 4}


def test_a_run_needs_no_controls(tmp_path, monkeypatch):
    changes = {"sft.controls": [], "constrained.costs": {"unfinished": 0.1}, "evaluation.num_beams": 2}
    changes |= {
        f"{stage}.{key}": 1 for stage in TINY_RECIPE["stages"] for key in ("max_steps", "eval_steps", "save_steps")
    }
    monkeypatch.setattr("hf_rlft.runs.results._RESAMPLES", 10)

    results = hf_rlft.run(TINY_RECIPE, tmp_path / "run", write_folder(tmp_path / "chats"), changes)["results"]

    assert "control_accuracy" not in results["sft"] and "gain" in results["constrained"]["cost_unfinished"]
    summarize = hf_rlft.load(tmp_path / "run")
    assert summarize.model.countdown is None and isinstance(summarize("Ada: Hello."), str)
    with pytest.raises(InputError, match="trained with: no controls"):
        summarize("Ada: Hello.", length=3)


@pytest.mark.parametrize("began_with_template", [False, True])
def test_a_stopped_sft_goes_on_with_the_prompts_that_it_began_with(began_with_template, instruct, tmp_path):
    sft = TINY_RECIPE["stages"]["sft"] | {"model_name_or_path": instruct, "max_steps": 1, "eval_strategy": "no"}
    recipe = {"system": "summarization", "stages": {"sft": sft}, "evaluation": {"max_examples": 1}}
    data, run = write_folder(tmp_path / "chats"), tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:
        # The first release read no chat template, and had no key for it.
        if not began_with_template:
            patch.setattr("hf_rlft.summarization.modeling.read_chat_template", lambda *args: ([], None))
        hf_rlft.run(recipe, run, data)

    hf_rlft.run(recipe, run, data, overrides={"sft.max_steps": 2})

    assert bool(hf_rlft.load(run).model.settings.chat_markup) == began_with_template
