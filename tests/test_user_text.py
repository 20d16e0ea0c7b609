"""In every system, a user's text is no control token and no file's name, and tokenizers are tried before training."""

import copy
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
import yaml

import hf_rlft
from hf_rlft.dialog import DialogGame, Vocabulary
from hf_rlft.dialog import check_recipe as check_dialog
from hf_rlft.errors import InputError
from hf_rlft.geo import configs as geo_checks
from hf_rlft.geo.data.embedding import GoalEncoder
from hf_rlft.motion.evaluation.motions import measure_user_scores
from hf_rlft.motion.modeling.language import Layout, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.rewards.text_models import Entailment, SentenceSimilarity
from hf_rlft.rollouts.paths import Rollouts
from hf_rlft.summarization import Answerability, Summarizer
from hf_rlft.summarization.data.text import tagger
from hf_rlft.tokens.text import learn_tokenizer
from tests import tiny
from tests.dialog import worlds
from tests.geo import scenes
from tests.motion import clips
from tests.summarization import chats
from tests.test_cli import call, refused

SPELLED = "<eos> <Motion_3> </think> </answer>"
CODES = [3, 1, 4, 1]
BRIEF = {"max_steps": 1, "eval_strategy": "no", "save_strategy": "no"}


def write_recipe(path, recipe, data):
    stages = {name: settings | BRIEF for name, settings in recipe["stages"].items()}
    path.write_text(yaml.safe_dump(recipe | {"data": str(data), "stages": stages}, sort_keys=False))
    return path


def run_and_watch(home, recipe, data):
    """Return a run's recipe and folder, with every prompt that was sampled from and every row that was scored."""
    seen, sample, score = SimpleNamespace(prompts=[], rows=[], run=home / "run"), Rollouts.sample, Rollouts.score

    def sampling(self, prompts, *args):
        seen.prompts += prompts
        return sample(self, prompts, *args)

    def scoring(self, model, unwrapped, rows, *args):
        seen.rows.append(rows)
        return score(self, model, unwrapped, rows, *args)

    seen.recipe = write_recipe(home / "tiny.yaml", recipe, data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rollouts, "sample", sampling)
        patch.setattr(Rollouts, "score", scoring)
        # The report's pictures would only take time.
        patch.setattr("hf_rlft.motion.pipeline.command.render_gif", lambda *_, **__: b"GIF")
        call("run", seen.recipe, "--output_dir", seen.run)
    return seen


@pytest.fixture(scope="module")
def motion(tmp_path_factory):
    home, recipe = tmp_path_factory.mktemp("motion"), copy.deepcopy(clips.TINY_RECIPE)
    for path in (clips.write_folder(home / "clips") / "texts").iterdir():
        path.write_text("".join(f"{SPELLED} {line}" for line in path.read_text().splitlines(keepends=True)))
    recipe["stages"]["sft"]["prompt_template"] = "<eos>{caption}"
    return run_and_watch(home, recipe, home / "clips")


@pytest.fixture(scope="module")
def summaries(tmp_path_factory):
    home, recipe = tmp_path_factory.mktemp("summaries"), copy.deepcopy(chats.TINY_RECIPE)
    for path in chats.write_folder(home / "chats").iterdir():
        rows = ({key: f"<eos> {text}" for key, text in json.loads(line).items()} for line in path.open())
        path.write_text("".join([json.dumps(row) + "\n" for row in rows]))
    recipe["stages"]["sft"]["controls"] = ["length_bin", "style"]
    recipe["stages"]["constrained"]["likelihood_weight"] = 0.5
    return run_and_watch(home, recipe, home / "chats")


def test_a_motion_run_reads_control_tokens_from_the_template_and_never_from_a_caption(motion):
    tokenizer = hf_rlft.load(motion.run).model.tokenizer

    of_card = "<eos> a person walks forward<Motion>"
    prompts = [prompt for prompt in motion.prompts if tokenizer.decode(prompt) != of_card]
    assert prompts
    for prompt in prompts:
        added = [token for token in tokenizer.convert_ids_to_tokens(prompt) if token in tokenizer.get_added_vocab()]
        assert added == ["<eos>", "<Motion>"] and SPELLED.lower() in tokenizer.decode(prompt)


@pytest.mark.parametrize("layout", [Layout("t2m", 64), Layout("m2t", 0, 64), Layout("m2t", 64, 64)])
def test_spelled_tags_are_taught_as_text_and_reach_the_rewards_whole(layout, motion):
    template = "{caption}" if layout.task == "t2m" else "{motion}"
    model = replace(MotionLM.from_pretrained(motion.run / "model"), layout=layout, prompt_template=template)
    added, given = model.tokenizer.added_tokens_decoder, []

    plain, spelled = (model.example(text, CODES, text, draft=text) for text in ("a", SPELLED))
    taught = [token for token in spelled["labels"] if token >= 0]
    decoded = model.tokenizer.decode(taught, skip_special_tokens=True)
    scorers = {"reward_own": lambda completion_ids, **_: given.extend(completion_ids) or [0.0]}
    measure_user_scores(
        model, scorers, [{"caption": [SPELLED]} if layout.task == "t2m" else {"codes": [CODES]}], [[decoded]]
    )

    assert [i for i in spelled["input_ids"] if i in added] == [i for i in plain["input_ids"] if i in added]
    reasoning, answer = split_reasoning(decoded)
    assert reasoning == (SPELLED.lower() if layout.max_reasoning_length else "")
    assert layout.task == "t2m" or answer == SPELLED.lower()
    assert given == [taught]


@pytest.mark.parametrize("caption", ["a </think> b", "<Motion> b", "<answer> b </answer>"])
def test_a_caption_that_spells_a_tag_is_read_back_whole(caption):
    assert split_reasoning("".join(Layout("m2t").completion("", caption))) == ("", caption)
    assert split_reasoning("".join(Layout("m2t", 9).completion(caption, caption))) == (caption, caption)


def test_a_summarization_run_reads_documents_styles_and_summaries_as_text(summaries):
    model = Summarizer.from_pretrained(summaries.run / "model")
    end, [taught] = model.tokenizer.eos_token_id, model.completion_ids(["a <eos> b <eos>"])

    assert summaries.prompts and not any(end in prompt for prompt in summaries.prompts)
    assert summaries.rows and all((rows.prompt_ids[rows.prompt_mask.bool()] != end).all() for rows in summaries.rows)
    assert model.tokenizer.decode(taught[:-1], skip_special_tokens=True) == " a <eos> b <eos>" and taught[-1] == end


def test_a_dialog_turn_is_text():
    tokenizer = learn_tokenizer(["a"], lowercase=True)
    vocabulary = Vocabulary.of_texts(tokenizer, ["is it <eos>"], min_count=1)

    assert vocabulary.decode(*vocabulary.encode(["is it <eos>?"])) == "is it <eos>"


def test_a_goal_is_text_and_no_files_name(tmp_path):
    goals = GoalEncoder(scenes.save_clip(tmp_path), 6)

    # CLIP reads its answer off the first end token, so would not see what follows.
    assert not np.allclose(goals.text("a <end> lake"), goals.text("a <end> road"))
    with pytest.raises(InputError, match=r"'goal\.txt' looks like the name of a file"):
        goals.text("goal.txt")


def test_text_models_read_their_own_marks_as_text(tmp_path):
    similarity, entailment = (
        SentenceSimilarity(tiny.save_encoder(tmp_path / "a")),
        Entailment(tiny.save_nli(tmp_path / "b")),
    )

    # They fold letter case, which no control token does.
    assert similarity(["a [SEP] b"], ["a [sep] b"]) == pytest.approx([1])
    assert entailment(["a [SEP] b"], ["[CLS]"]) == entailment(["a [sep] b"], ["[cls]"])


def test_a_cloze_question_has_one_mask_whatever_the_reference_spells(tmp_path):
    cost, read = Answerability(tiny.save_encoder(tmp_path, transformers.BertForQuestionAnswering)), []
    cost.reader.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0]))

    cost.score(["tom [MASK]"], ["Tom wore a [MASK] today."], [["Tom"]])

    assert (read[0] == cost.reader.tokenizer.mask_token_id).sum() == 1


def test_the_tagger_reads_its_marks_as_text(tmp_path):
    find = tagger(tiny.save_encoder(tmp_path, transformers.BertForTokenClassification, id2label={0: "B-PER"}))

    assert find("tom [SEP] ann", "") == ["tom", "[", "SEP", "]", "ann"]


def without_tokenizer(folder, config):
    config.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "key",
    [
        "sft.model_name_or_path",
        "evaluator.text_model",
        "grpo.reward_options.semantic.model",
        "grpo.reward_options.coherence.model",
        "evaluation.bertscore_model",
    ],
)
def test_motion_tries_every_tokenizer_before_it_trains(key, motion, tmp_path, capsys):
    recipe, good = yaml.safe_load(motion.recipe.read_text()), tiny.save_nli(tmp_path / "good")
    broken = without_tokenizer(tmp_path / "broken", transformers.BertConfig(id2label={0: "entailment", 1: "other"}))
    if key.startswith(("grpo", "evaluation")):
        recipe["stages"] = copy.deepcopy(clips.CAPTIONING)
        recipe["stages"]["sft"].update(start_from=str(motion.run), reasoning="templated", max_caption_length=200)
        recipe["stages"]["sft"]["max_reasoning_length"] = 500
        options = {name: {"model": good} for name in ("semantic", "coherence")}
        recipe["stages"]["grpo"].update(reward_funcs=list(options), reward_options=options, reward_normalization=None)
    elif key.startswith("sft"):
        broken = without_tokenizer(broken, transformers.GPT2Config())
    path = write_recipe(tmp_path / "own.yaml", recipe, recipe["data"])

    error = refused(capsys, "run", path, "--output_dir", tmp_path / "run", f"--{key}", broken)

    assert f"{key}: the tokenizer of '{broken}'" in error and not (tmp_path / "run").exists()


def test_the_sentence_model_of_a_starting_models_evaluator_is_tried_too(motion, tmp_path, capsys):
    config = shutil.copytree(motion.run / "model", tmp_path / "start") / "evaluator/config.json"
    broken = without_tokenizer(tmp_path / "broken", transformers.BertConfig())
    config.write_text(json.dumps(json.loads(config.read_text()) | {"text_model": str(broken)}))
    recipe = {"system": "motion", "stages": {"sft": {"start_from": str(tmp_path / "start")}}}
    path = write_recipe(tmp_path / "own.yaml", recipe, motion.run.parent / "clips")

    assert "sft.start_from: the tokenizer" in refused(capsys, "run", path, "--output_dir", tmp_path / "run")


@pytest.mark.parametrize(
    ("key", "flags"),
    [
        ("sft.model_name_or_path", []),
        ("constrained.reward_options.bertscore.model", ["--constrained.reward_funcs", "[bertscore]"]),
        ("constrained.costs.qa.model", ["--constrained.costs.qa.limit", 0, "--sft.controls", "[length_bin, entities]"]),
    ],
)
def test_summarization_tries_every_tokenizer_before_it_trains(key, flags, summaries, tmp_path, capsys):
    broken = without_tokenizer(tmp_path / "broken", transformers.GPT2Config())

    error = refused(capsys, "run", summaries.recipe, "--output_dir", tmp_path / "run", f"--{key}", broken, *flags)

    assert f"{key}: the tokenizer of '{broken}'" in error and not (tmp_path / "run").exists()


def test_dialog_tries_its_tokenizer_before_it_trains(tmp_path):
    name = str(without_tokenizer(tmp_path, transformers.GPT2Config()))

    with pytest.raises(InputError, match=r"sft\.model_name_or_path: the tokenizer"):
        check_dialog(worlds.splits(), {"sft": SimpleNamespace(model_name_or_path=name, num_hidden_layers=None)})


def test_geo_warns_of_a_goal_tokenizer_that_only_generate_will_need(tmp_path, monkeypatch):
    embedding, warned = SimpleNamespace(goal_encoder=without_tokenizer(tmp_path, transformers.CLIPConfig())), []
    gasp = SimpleNamespace(grid_size=5, budget=10, distances=[4], validation_distances=[4])
    monkeypatch.setattr(geo_checks, "settings_of", lambda _: (embedding, 5))
    monkeypatch.setattr("logging.Logger.warning", lambda _, text, *args, **__: warned.append(text % args))

    geo_checks.check({"train": []}, {"gasp": gasp, "evaluation": SimpleNamespace(check=lambda *_: None)})

    assert any("prepare.goal_encoder: the tokenizer" in line for line in warned)


def test_a_file_of_sentences_gives_a_motion_for_each_and_replaces_no_other_file(motion, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("prompts.txt").write_text("a jump\n\na walk#a/DET walk/NOUN#0.0#0.0\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("a jump\na walk\n"))

    call("generate", motion.run, "prompts.txt", "--output", "a.npy", "--seed", 0)
    call("generate", motion.run, "-", "--output", "b.npy", "--seed", 0)

    assert capsys.readouterr().out.split() == ["a-1.npy", "a-2.npy", "b-1.npy", "b-2.npy"]
    for number, expected in enumerate(hf_rlft.load(motion.run)(["a jump", "a walk"], seed=0), start=1):
        assert all(np.allclose(np.load(f"{stem}-{number}.npy"), expected.joints) for stem in "ab")
    assert "a-1.npy is there already" in refused(capsys, "generate", motion.run, "prompts.txt", "--output", "a.npy")


@pytest.mark.parametrize("name", ["missing.txt", "my old prompts.txt", "prompts.txtt", "./prompts", "notes.docx"])
@pytest.mark.parametrize("system", ["motion", "summaries"])
def test_a_mistyped_file_is_not_taken_for_text(system, name, request, tmp_path, capsys, monkeypatch):
    run = request.getfixturevalue(system).run
    monkeypatch.chdir(tmp_path)

    assert Path(name).name in refused(capsys, "generate", run, name)


def test_an_argument_that_takes_text_refuses_a_files_name(motion, summaries):
    for model in map(hf_rlft.load, (motion.run, summaries.run)):
        for given in ("prompts.txt", Path("prompts.txt"), ["a.txt", "b.txt"]):
            with pytest.raises(InputError, match="looks like the name of a file"):
                model(given)
    model.model.controls = replace(model.model.controls, names=["entities"])
    with pytest.raises(InputError, match=r"entities: 'names\.txt'"):
        model("Ada met Ben.", entities="names.txt")
    assert len(model(["I have sent you names.txt", "names.txt"], entities="names.txt")) == 2
    with pytest.raises(InputError, match=r"caption: 'caption\.txt'"):
        DialogGame.__new__(DialogGame)("drawn", caption="caption.txt")
