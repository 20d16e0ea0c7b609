"""Lengths, sentences and costs in scripts other than that of English."""

import json
import random

import pytest
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import hf_rlft
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.data.segmentation import sentences, words
from hf_rlft.summarization import Controls, Request, Summarizer, make_scorer
from hf_rlft.summarization.data.text import count_mentions, fragment_density, is_finished, lead
from hf_rlft.summarization.rewards.faults import padding, repeats
from tests import tiny
from tests.summarization.chats import splits

CHINESE = Dataset.from_dict({"document": ["我们明天去北京。"] * 4, "summary": ["我们明天去北京。", "明天去。"] * 2})


@pytest.mark.parametrize(
    ("marked", "characters"),
    [
        ("我们|明天|去|北京。", 8),
        ("“我|用|iPhone |拍照。”", 14),
        ("私|は|東京|の|図書館|へ", 9),
        ("ฉัน|ชอบ|กิน|ข้าว", 10),
        ("राम |किताब |पढ़ता |है।", 13),
        ("ذهب |أحمد |إلى |المدرسة.", 21),
        ("Die |E-Mail |geht's |an |Mu\N{COMBINING DIAERESIS}ller.", 28),
        ("Ada |- |well-known |- |came.", 24),
        ("Nobody |knows |the |reason(ツ)", 26),
    ],
)
def test_a_length_in_words_and_in_characters(marked, characters):
    text, expected = marked.replace("|", ""), [word.strip() for word in marked.split("|")]

    assert words(text) == expected
    for unit, length in (("words", len(expected)), ("characters", characters)):
        cost = make_scorer("length", Controls(["length"], length_unit=unit))
        assert cost([""] * 2, [text] * 2, length=[length, 2 * length]) == [0, 0.5]


@given(st.text("我们去北京。“”ฉันข้าวaि😀 \n"))
def test_words_lose_nothing_but_white_space(text):
    assert "".join(words(text)) == "".join(text.split())


@pytest.mark.parametrize(
    "marked",
    [
        "Dr. Lee说：“好！”|我们明天去北京。|你也去吗？",
        "私は行きます。|彼は「はい。」",
        "राम पढ़ता है। |सीता घर जाती है।",
        "هل ذهب أحمد؟ |نعم، ذهب.",
        "Er sagt: „Komm.“ |Dr. Müller bleibt.",
        "Sen. Lee met the U.S. Senate in St. Louis on Jan. 5 at 5 p.m. |Acme Inc. left at 6 p.m. today. |so did we.",
        "ฉันชอบกินข้าว\n|เขาไปโรงเรียน",
    ],
)
def test_sentences_end_at_each_scripts_own_full_stop(marked):
    text = marked.replace("|", "")

    assert sentences(text) == [sentence.strip() for sentence in marked.split("|")]
    assert all(map(is_finished, sentences(text)))


def test_the_costs_read_chinese():
    chat = "小明：我们明天去北京。\n小红：我带茶。"

    assert not is_finished("我们明天去") and lead("一。二。三。四。") == "一。 二。 三。"
    assert repeats("我们明天去，我们明天去。") == [10]
    assert fragment_density(chat, "他们明天去北京。") == 9 / 4
    assert padding([], chat, "我们明天去北京。他们有茶。") == []
    assert padding([], chat, "我们明天去北京。他们喜欢北京。") == [10, 12]


@pytest.mark.parametrize(
    ("entity", "text", "count"),
    [("北京", "我们去北京看北京", 2), ("Ada", "我和Ada去", 1), ("राम", "रामायण और राम", 1), ("철수", "철수는 간다", 1)],
)
def test_an_entity_is_found_as_its_script_writes_it(entity, text, count):
    assert count_mentions(entity, text) == count


@pytest.mark.parametrize(
    ("reference", "warns"),
    [
        ("我们去北京。", True),
        ("Anna will in die Stadt, aber Ben nicht. " * 9, True),
        ("Go to town. " * 20, False),
    ],
    ids=["chinese", "german", "english"],
)
def test_a_cost_that_knows_only_english_says_so_once(reference, warns, caplog):
    cost = make_scorer("conjunction", Controls([]))

    for _ in range(2):
        cost([""], ["x"], summary=[reference])

    assert caplog.text.count("'conjunction' knows only English") == warns


def test_a_tokenizer_that_lacks_the_script_is_reported(tmp_path, caplog):
    for part in (tiny.model("t5"), tiny.tokenizer()):
        part.save_pretrained(tmp_path)

    Summarizer.from_data(CHINESE, model_name_or_path=str(tmp_path), controls=["length"])

    assert "100% of the references' tokens are unknown" in caplog.text


@pytest.mark.parametrize(("unit", "length"), [("words", 4), ("characters", 8), ("tokens", None)])
def test_a_model_keeps_its_unit_and_its_countdown_ends_at_zero(unit, length, tmp_path):
    made = Summarizer.from_data(CHINESE, model_name_or_path="untrained", controls=["length"], length_unit=unit)
    made.countdown.weight.data[5, 0] = 1
    made.save_pretrained(tmp_path)
    model = Summarizer.from_pretrained(tmp_path)
    # The tokenizer has not learned 上海, so spells it in bytes.
    text = "我们明天去上海。"
    length = length or len(model.tokenizer(text)["input_ids"])

    [prompt], _ = model.write_prompts(["1 2"], [Request(length=length)])
    rows = RolloutBatch.from_lists(model.prompt_ids([prompt]), model.completion_ids([text]), "cpu")
    whole = model.countdown(rows)
    steps = [rows.with_completions(rows.completion_ids[:, : n + 1]) for n in range(whole.size(1))]

    assert prompt == f"{unit.capitalize()}: {length}. Summarize: 1 2" and model.controls.length_of(text) == length
    left = (whole[0, :, 0] / model.settings.countdown_scale + 0.3) * 30 * model.controls.units_per_word
    assert left[0] > 0.5 and left[-2].item() == pytest.approx(0, abs=1e-3)
    torch.testing.assert_close(torch.stack([model.countdown(step)[:, -1] for step in steps], dim=1), whole)
    assert json.loads((tmp_path / "hf_rlft.json").read_text())["format_version"] == 4


def test_a_folder_that_names_no_unit_is_of_version_1_and_counts_between_spaces(tmp_path):
    Summarizer.from_data(splits()["train"], model_name_or_path="untrained", length_bins=2).save_pretrained(tmp_path)

    manifest = json.loads((tmp_path / "hf_rlft.json").read_text())

    assert manifest["format_version"] == 1
    assert not {"length_unit", "units_per_word", "tokenizer"} & manifest["controls"].keys()
    assert not {"prompt_template", "chat_markup"} & manifest["settings"].keys()
    assert Summarizer.from_pretrained(tmp_path).controls.length_of("我们明天 去北京。") == 2


def test_a_tiny_chinese_run_learns_a_length(tmp_path, monkeypatch):
    generator, facts = random.Random(0), ["我们明天去北京。", "他们喜欢音乐。", "老师今天在学校。"]
    with (tmp_path / "pairs.jsonl").open("w") as file:
        for number in range(144):
            row = {"document": "".join(generator.sample(facts, 3)), "summary": "".join(facts[: 1 + number % 3])}
            file.write(json.dumps(row | {"split": ["train", "validation", "test"][max(0, number // 12 - 9)]}) + "\n")
    steps = {"per_device_train_batch_size": 12, "disable_tqdm": True}
    sft = {"model_name_or_path": "untrained", "length_edges": [4, 7], "max_summary_length": 16, "learning_rate": 5e-3}
    rl = {"costs": {"length_bin": 0}, "num_generations": 2, "max_steps": 1}
    stages = {"sft": steps | sft | {"max_steps": 80}, "constrained": steps | rl}
    monkeypatch.setattr("hf_rlft.runs.results._RESAMPLES", 10)

    results = hf_rlft.run({"system": "summarization", "stages": stages}, tmp_path / "run", tmp_path / "pairs.jsonl")

    # No document tells its summary's length, so a model that ignores the request scores 1/3.
    row, summarize = results["results"]["constrained"], hf_rlft.load(tmp_path / "run")
    assert row["control_accuracy"]["value"] > 0.9 and row["rouge_l"]["value"] > 0.9
    assert [len(words(summarize("".join(facts), length=length))) for length in (4, 7, 11)] == [4, 7, 11]
