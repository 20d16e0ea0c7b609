import copy
import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from hf_rlft import Grammar, InputError
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain, scoring
from hf_rlft.rollouts.sampling import Sampler, Turn
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings
from tests import families, tiny
from tests.rollouts.samplers import as_batch, sample_fast, sample_plain
from tests.tokens import tokenizers_of_text as texts

PROMPTS = [[5, 6, 7, 8, 9]] * 4 + [[20, 21]] * 4
SHORT = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=4)


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=3)
    pet: Pet | None


SPEAKERS = record(speakers={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2}, last=SHORT)
SCHEMAS = [
    SPEAKERS,
    Owner.model_json_schema(),
    record(id={"type": "integer", "minimum": -40, "maximum": 1200, "multipleOf": 5}, ok={"type": "boolean"}),
    {"type": "object", "properties": {"a": DIGIT, "b": {"type": "null"}}},
    {"enum": ["red", 3, None, {"x": [1]}, 'a "quoted" é']},
    {"type": "array", "prefixItems": [DIGIT, {"const": "</think>"}], "items": False, "minItems": 2},
    {"anyOf": [record(left=DIGIT), {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}]},
    {"oneOf": [DIGIT, SHORT]},
    {"allOf": [record(a=DIGIT), record(b=DIGIT), {"maxProperties": 2}]},
    record(
        **{"when": {"type": "string", "format": "date"}, "東京": {"type": "string", "minLength": 2, "maxLength": 3}}
    ),
    {"$defs": {"pair": record(x=DIGIT, y=DIGIT)}, "type": "array", "items": {"$ref": "#/$defs/pair"}, "maxItems": 2},
]
PATTERNS = [
    r"\d{3}-\d{2}",
    r"(yes|no|maybe)",
    r"[A-Z][a-z]{,4}( [A-Z]\.)?",
    r"^\w{1,3}@\w{1,2}\.(com|org)$",
    r" ?-?(0|[1-9][0-9]?)(\.[0-9]{1,2})?",
    r"<think>[^<]{1,3}</think>\n\n<code_1>Zed",
    r"(?i)answer: [a-d]",
    r" a/b\s\S[^\W\d]\D",
    r'{"k": "[é東😀]{1,2}"}',
    re.compile(r"\w.\Z", re.ASCII | re.DOTALL),
]


def settings(most=120, **changes):
    return SamplingSettings(most, [tiny.EOS], tiny.PAD, **changes)


def reference_log_probs(model, grammar, prompts, completions):
    """Each row alone, with the mask that `generate` would be given before each token."""
    found = []
    for prompt, completion in zip(prompts, completions, strict=True):
        ids, process = torch.tensor([prompt + completion]), grammar.logits_processor()
        logits = model(ids).logits
        for place in range(len(prompt), ids.size(1)):
            found.append(process(ids[:, :place], logits[:, place - 1]).log_softmax(-1)[0, ids[0, place]])
    return torch.stack(found)


def gradient(model, log_probs):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = (log_probs * torch.linspace(-1, 2, len(log_probs))).sum()
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights)])


@pytest.mark.parametrize("kind", texts.KINDS)
def test_every_sample_of_a_random_model_is_valid_and_is_scored_as_it_was_sampled(kind):
    tokenizer, model = texts.tokenizer(kind), texts.model(kind)
    for rule in [*SCHEMAS, *PATTERNS]:
        grammar = (Grammar.from_json_schema if isinstance(rule, dict) else Grammar.from_regex)(tokenizer, rule)

        rows = Sampler(model, grammar).sample(as_batch(PROMPTS), settings(), 0, turn=(turn := Turn()))

        assert all(ids[-1] == tiny.EOS for ids in rows.completions()), rule
        for text in tokenizer.batch_decode(rows.completions(), skip_special_tokens=True):
            if isinstance(rule, dict):
                jsonschema.validate(json.loads(text), rule, format_checker=jsonschema.FormatChecker())
            else:
                assert re.fullmatch(rule, text), (rule, text)
        scored = scoring.score(model, model, rows, grammar, ScoringSettings())
        assert_close(turn.scores, torch.stack(scored[:2], dim=-1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", texts.KINDS)
@pytest.mark.parametrize(("has_lora", "spare_rows"), [(False, 5), (True, 5), (True, 4200)])
def test_the_gradient_is_that_of_a_short_reference_on_both_paths(kind, has_lora, spare_rows):
    grammar, lm = Grammar.from_json_schema(texts.tokenizer(kind), SPEAKERS), texts.model(kind, spare_rows=spare_rows)
    model = tiny.with_lora(lm) if has_lora else lm
    rows = Sampler(lm, grammar).sample(as_batch(PROMPTS[2:6]), settings(), 0)

    expected = reference_log_probs(model, grammar, PROMPTS[2:6], rows.completions())

    fast = scoring.score(model, lm, rows, grammar, ScoringSettings())
    slow = plain.score(model, rows, grammar, ScoringSettings())
    assert (expected == 0).any() and (expected < 0).any()
    assert_close(fast, slow, atol=1e-4, rtol=1e-4)
    expected_gradient = gradient(model, expected)
    for scores in (fast, slow):
        assert_close(scores.log_probs[rows.completion_mask], expected, atol=1e-4, rtol=1e-4)
        assert_close(gradient(model, scores.log_probs[rows.completion_mask]), expected_gradient, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "mistral", "t5", "qwen3_5_text", "gpt_oss", "lfm2"])
@pytest.mark.parametrize("prompt_length", [5, 150])
def test_forced_runs_are_read_at_once_and_give_the_completions_of_generate(name, prompt_length):
    tokenizer = texts.tokenizer("byte-level")
    patterns = [rf"So: ([a-z]{{1,2}} is {'very ' * count}(good|bad), then ){{3}}[0-9]\. Done" for count in range(3)]
    grammar = Grammar.from_column(tokenizer, "shape", "regex").for_examples([{"shape": x} for x in patterns * 2])
    model = (tiny if name in tiny.CONFIGS | tiny.SEQ2SEQ else families).model(name, vocab_size=len(tokenizer))
    generator, passes = torch.Generator().manual_seed(0), []
    shared = torch.randint(3, 300, (prompt_length,), generator=generator).tolist()
    prompts = [shared + [number] * (1 + number % 3) for number in range(40, 46)]
    greedy = settings(do_sample=False, repetition_penalty=1.3)

    with model.get_decoder().register_forward_hook(lambda *args: passes.append(1)):
        found = sample_fast(model, prompts, grammar, greedy, 0)

    assert found == sample_plain(model, prompts, grammar, greedy, 0)
    assert len(set(map(len, found))) > 1
    assert len(passes) < max(map(len, found)) / 2 or name == "t5"


@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 3}, {"num_beams": 3, "do_sample": True}])
@pytest.mark.parametrize("name", ["llama", "bart"])
def test_one_processor_serves_calls_of_generate_with_padding_and_several_sequences(name, options):
    tokenizer, model = texts.tokenizer("byte-level"), texts.model("byte-level", name)
    process = Grammar.from_json_schema(tokenizer, Owner).logits_processor()
    for prompts in (["yes", "The answer is positive"], ["yes no", "maybe"], ["yes no", "maybe"]):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt", return_token_type_ids=False)

        ids = model.generate(**inputs, logits_processor=[process], num_return_sequences=2, max_new_tokens=80, **options)

        start = 1 if name == "bart" else inputs["input_ids"].size(1)
        assert len([Owner.model_validate_json(x) for x in tokenizer.batch_decode(ids[:, start:], True)]) == 4


def test_an_assistant_that_takes_tokens_back_gives_the_same_completion():
    tokenizer, model = texts.tokenizer("byte-level"), texts.model("byte-level")
    grammar, ids = Grammar.from_json_schema(tokenizer, SPEAKERS), torch.tensor(PROMPTS[:1])
    assistant = texts.model("byte-level", "qwen3")

    alone, assisted = (
        model.generate(ids, logits_processor=[grammar.logits_processor()], max_new_tokens=60, assistant_model=helper)
        for helper in (None, assistant)
    )

    assert torch.equal(alone, assisted)


def accepts(grammar, text):
    try:
        grammar.require_followed([*grammar.tokenizer.encode(text, add_special_tokens=False), tiny.EOS])
    except InputError:
        return False
    return True


@pytest.mark.parametrize("kind", texts.KINDS)
@given(choices=st.lists(st.text('ab "\\/\né東<>|\x7f\t', min_size=1, max_size=5), min_size=1, max_size=3))
def test_choices_are_written_exactly(kind, choices):
    tokenizer = texts.tokenizer(kind)

    ids = sample_fast(texts.model(kind), PROMPTS[:4], Grammar.from_choices(tokenizer, choices), settings(), 0)

    assert set(tokenizer.batch_decode(ids, skip_special_tokens=True)) <= set(choices)


def test_the_text_of_a_special_token_is_spelled_out():
    tokenizer = texts.tokenizer("added tokens")
    grammar = Grammar.from_choices(tokenizer, ["a <|turn|><eos> b"])

    [ids] = sample_fast(texts.model("added tokens"), PROMPTS[:1], grammar, settings(), 0)

    assert tokenizer.decode(ids, skip_special_tokens=True) == "a <|turn|><eos> b"


@pytest.mark.parametrize("kind", texts.KINDS)
def test_free_text_may_come_first_up_to_the_first_marker(kind):
    grammar = Grammar.from_json_schema(texts.tokenizer(kind), record(a=DIGIT), after="</think>")

    for text in ('Hm, {"a": 12}? <b>\n</think>\n\n{"a": 1}', '</think>{"a": 1}'):
        assert accepts(grammar, text)
    for text in ('{"a": 1}', "Hm</think>", 'a</think>b</think>{"a": 1}', 'a</think>{"a": 12}'):
        assert not accepts(grammar, text)


def test_a_choice_may_follow_its_marker_after_a_space_or_a_blank_line():
    grammar = Grammar.from_choices(texts.tokenizer("byte-level"), ["yes", "no"], after="Answer:")

    assert [accepts(grammar, f"Hm. Answer:{gap}yes") for gap in ("", " ", "\n\n", "   ")] == [True, True, True, False]


def test_a_prompt_that_extends_the_last_one_begins_a_new_completion():
    tokenizer, model = texts.tokenizer("byte-level"), texts.model("byte-level")
    process, prompt = Grammar.from_regex(tokenizer, "(?a)\\d!").logits_processor(), torch.tensor([[5, 6]])

    model.generate(prompt, logits_processor=[process], max_new_tokens=1)
    first = model.generate(torch.tensor([[5, 6, 7]]), logits_processor=[process], max_new_tokens=5)
    second = model.generate(first, logits_processor=[process], max_new_tokens=5)

    assert re.fullmatch(r"(\d!<eos>){2}", tokenizer.decode(second[0, 3:]))


def test_a_processor_for_some_examples_serves_only_their_prompts():
    tokenizer, model = texts.tokenizer("byte-level"), texts.model("byte-level")
    process = Grammar.from_column(tokenizer, "shape", "regex").logits_processor([{"shape": "a"}, {"shape": "1"}])
    options = {"logits_processor": [process], "do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1}

    ids = model.generate(torch.tensor([[5], [6]]), **options)

    assert tokenizer.batch_decode(ids[:, 1:]) == ["a", "a", "1", "1"]
    with pytest.raises(InputError, match="made for 2 examples"):
        model.generate(torch.tensor([[5]]), **options)


def test_text_may_end_as_the_chat_templates_turns_do():
    tokenizer, model = copy.deepcopy(texts.tokenizer("added tokens")), texts.model("added tokens")
    tokenizer.chat_template = tokenizer.chat_template.replace("<eos>", "<|turn|>")
    grammar, turn_end = Grammar.from_regex(tokenizer, "[0-9]"), tokenizer.convert_tokens_to_ids("<|turn|>")

    for ends, expected in (([tiny.EOS, turn_end], (turn_end,)), ([tiny.EOS], (turn_end, tiny.EOS))):
        rows = Sampler(model, grammar).sample(as_batch(PROMPTS * 8), SamplingSettings(5, ends, tiny.PAD), 0)
        assert {tuple(ids[1:]) for ids in rows.completions()} == {(tiny.EOS,), expected}
        assert scoring.score(model, model, rows, grammar, ScoringSettings()).log_probs.isfinite().all()


def test_an_object_has_only_its_named_properties_unless_it_asks_for_more():
    tokenizer, more = texts.tokenizer("byte-level"), '{"a": 1, "b": 2}'

    assert not accepts(Grammar.from_json_schema(tokenizer, record(a=DIGIT)), more)
    assert not accepts(Grammar.from_json_schema(tokenizer, {"properties": {"a": DIGIT}}), "null")
    assert accepts(Grammar.from_json_schema(tokenizer, record(a=DIGIT) | {"additionalProperties": True}), more)
    assert accepts(Grammar.from_json_schema(tokenizer, record(a=SHORT)), json.dumps({"a": "é\n"}, ensure_ascii=False))


def test_t5_writes_choices_as_its_tokenizer_does_and_is_refused_json():
    tokenizer = texts.tokenizer("t5")

    assert accepts(Grammar.from_choices(tokenizer, ["positive", "not negative"]), "not negative")
    with pytest.raises(InputError, match=r"'\{', which the tokenizer cannot write"):
        Grammar.from_json_schema(tokenizer, SPEAKERS)


@pytest.mark.parametrize("kind", texts.KINDS)
def test_a_literal_in_a_list_of_parts_may_have_several_tokens(kind):
    tokenizer = texts.tokenizer(kind)
    grammar = Grammar(tokenizer, ["The answer is: ", (list("123"), 2, 2), "and no more"])

    ids = sample_fast(texts.model(kind), PROMPTS, grammar, settings(), 0)

    assert all(re.fullmatch("The answer is: [123]{2}and no more", x) for x in tokenizer.batch_decode(ids, True))


@pytest.mark.parametrize(
    ("make", "rule", "message"),
    [
        (Grammar.from_json_schema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (Grammar.from_json_schema, record(a={"not": {"type": "null"}}), '"not"'),
        (Grammar.from_json_schema, {"type": "string", "format": "colour"}, "colour"),
        (Grammar.from_json_schema, {"oneOf": [DIGIT, {"type": "number"}]}, "oneOf"),
        (Grammar.from_json_schema, {"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        (Grammar.from_json_schema, {"$ref": "https://example.invalid/a.json"}, "example.invalid"),
        (Grammar.from_json_schema, "{'type': 'object'}", "is not JSON"),
        (Grammar.from_json_schema, {"oneOf": [record(a=DIGIT), record(a=DIGIT, b=DIGIT)]}, "oneOf"),
        (Grammar.from_json_schema, {"name": "pet", "schema": record(a=DIGIT)}, "would allow any JSON"),
        (Grammar.from_json_schema, ["a"], "must be a dict"),
        (Grammar.from_regex, r"(a)\1", "backreferences"),
        (Grammar.from_regex, r"a(?=b)", "look-around"),
        (Grammar.from_regex, r"a\bb", "cannot be enforced"),
        (Grammar.from_regex, "(a", "missing \\)"),
        (Grammar.from_choices, "yes", "list of texts"),
        (Grammar.from_choices, ["yes", True], "list of texts"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(make, rule, message):
    with pytest.raises(InputError, match=message):
        make(texts.tokenizer("byte-level"), rule)


def test_masks_take_a_bit_for_each_token_of_the_vocabulary_and_are_kept_once():
    tokenizer = texts.tokenizer("byte-level")
    ids = torch.tensor([tokenizer.encode("yes no maybe " * 50)] * 8)

    trace = Grammar.from_regex(tokenizer, "[a-z ]*").masks(ids, torch.ones_like(ids), 150_000)

    assert trace.states.shape == ids.shape
    assert trace.forbidden.args[0].nbytes <= 4 * 150_000 / 8


def test_candidates_renormalise_the_log_probabilities_and_not_the_entropies():
    model, rows = tiny.model(), RolloutBatch.from_lists([[4, 5]] * 2, [[6, 7], [8]], torch.device("cpu"))
    candidates = torch.tensor([[[6, 9, -1], [7, -1, -1]], [[3, 8, 6], [-1, -1, -1]]])
    logits = model(torch.tensor([[4, 5]])).logits[0, -1]
    expected = [[logits[[6, 9]].log_softmax(0)[0], 0.0], [logits[[3, 8, 6]].log_softmax(0)[1], 0.0]]

    for score in (plain.score, lambda *args: scoring.score(model, *args)):
        found = score(model, rows, None, ScoringSettings(candidates=candidates))
        assert_close(found.log_probs, torch.tensor(expected))
        assert_close(found.entropies, score(model, rows, None, ScoringSettings()).entropies)
