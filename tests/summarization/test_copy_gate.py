"""The learned gate on copying."""

import json

import pytest
import torch
from torch.testing import assert_close

import hf_rlft
from hf_rlft import InputError
from hf_rlft.data.batches import RolloutBatch
from hf_rlft.rollouts import plain
from hf_rlft.rollouts.settings import SamplingSettings, ScoringSettings
from hf_rlft.summarization import (
    Controls,
    Request,
    Summarization,
    SummarizationSFTConfig,
    SummarizationSFTTrainer,
    Summarizer,
)
from hf_rlft.summarization.data.prompts import CHAT_PROMPT, Prompts
from hf_rlft.summarization.data.text import fragment_density
from tests.summarization.chats import splits
from tests.summarization.test_api import rl_trainer
from tests.summarization.test_prompts import save_instruct_model

GATED = {"controls": ["abstractiveness"], "density_edges": [1, 2], "copy_gate": True, "max_summary_length": 10}
DOCUMENT = "Ada will bring tea to the park"


def gated(base="untrained", **options):
    torch.manual_seed(0)
    return Summarizer.from_data(splits()["train"], model_name_or_path=base, **GATED | options)


def test_a_reading_sets_the_density_so_far_beside_the_requested_bin():
    gate = (model := gated()).countdown.copy_gate
    source = ["ada", "will", "bring", "tea", "ben", "will", "come"]

    too_much, too_little, tokens = gate.read(source, ["so", "ada", "will"], level=1)

    # Two imagined words at 1.5 and a run of two make (3 + 4) / 5. One more copied word would make (3 + 9) / 6.
    assert (too_much, too_little) == pytest.approx((0.5, 1 / (1 + 1.4**8)))
    assert "bring" in model.tokenizer.decode(tokens) and "come" not in model.tokenizer.decode(tokens)
    assert gate.read(source, ["ada", "sings"], level=1).copying_tokens == []
    assert gate.read(source, ["ada"], level=0).too_much == 0 == gate.read(source, ["ada"], level=2).too_little


def test_the_gate_moves_the_logit_of_the_next_copied_word_by_its_weight():
    model = gated().eval()
    prompts = model.prompt_ids(
        model.write_prompts([DOCUMENT] * 3, [Request(abstractiveness=n) for n in (0, 2, None)])[0]
    )
    completion = model.completion_ids(["will bring"])[0]
    rows = RolloutBatch.from_lists(prompts, [completion] * 3, "cpu")
    before = plain.score(model.lm, rows, None, ScoringSettings()).log_probs

    model.countdown.copy_gate.weight.data[2:] = torch.tensor([0.25, 0, -0.25])

    change = plain.score(model.lm, rows, None, ScoringSettings()).log_probs - before
    assert len(completion) == 3
    assert_close(change[:, 1], torch.tensor([1.0, -1.0, 0.0]), atol=0.15, rtol=0)


@pytest.mark.parametrize("is_causal", [False, True])
def test_rl_moves_the_gate_and_the_saved_model_has_it(is_causal, tmp_path):
    model = gated(save_instruct_model(tmp_path / "base") if is_causal else "untrained")
    head = model.lm.get_output_embeddings().weight.clone()
    settings = {"costs": {"abstractiveness": 0}, "likelihood_weight": 0.5, "countdown_learning_rate": 0.1, "beta": 0.1}
    trainer = rl_trainer(model, tmp_path / "run", settings | {"learning_rate": 0.01})

    trainer.train()
    trainer.save_model()

    assert model.countdown.copy_gate.weight.any() and torch.equal(model.lm.get_output_embeddings().weight, head)
    assert not trainer.rollouts.fallbacks
    assert_close(hf_rlft.load(tmp_path / "run").model.state_dict(), model.state_dict())
    assert json.loads((tmp_path / "run/hf_rlft.json").read_text())["format_version"] == 5


@pytest.mark.parametrize("is_causal", [False, True])
def test_what_is_decoded_through_a_gate_is_the_likeliest_on_both_paths_of_scoring(is_causal, tmp_path):
    options = {"base": save_instruct_model(tmp_path), "lora_r": 2} if is_causal else {}
    model = gated(controls=["abstractiveness", "entities"], **options).eval()
    requests = [Request(abstractiveness=level, entities=["tea", "park"]) for level in range(3)]
    prompts = model.prompt_ids(model.write_prompts([DOCUMENT] * 3, requests)[0])
    greedy = SamplingSettings(8, [model.tokenizer.eos_token_id], 0, do_sample=False)
    closed = model.rollouts.sample(prompts, greedy, 0)
    model.countdown.copy_gate.weight.data[:] = torch.tensor([-1.0, 1, 3, 0, -3, 2, 1, -2])

    rows = RolloutBatch.from_lists(prompts, opened := model.rollouts.sample(prompts, greedy, 0), "cpu")

    fast = model.rollouts.score(model.lm, model.lm, rows, ScoringSettings())
    assert_close(fast.log_probs, plain.score(model.lm, rows, None, ScoringSettings()).log_probs, atol=1e-4, rtol=0)
    assert opened != closed and fast.is_top1[rows.completion_mask].all() and not model.rollouts.fallbacks


@pytest.mark.gpu
def test_the_gate_learns_on_a_device_in_bf16(device, tmp_path):
    model = gated(controls=["abstractiveness", "entities"])
    args = SummarizationSFTConfig(tmp_path, max_steps=1, bf16=True, content_weight=2, save_strategy="no")

    SummarizationSFTTrainer(model, args, train_dataset=splits()["train"]).train()

    assert (weight := model.countdown.copy_gate.weight).device.type == device.type and weight.cpu().any()
    assert isinstance(Summarization(model)(DOCUMENT, abstractiveness=0, entities="Ada"), str)


def test_an_open_gate_makes_samples_copy():
    model, documents = gated().eval(), splits()["test"]["document"][:4]
    model.countdown.copy_gate.weight.data[2] = 10
    prompts = model.write_prompts(documents * 2, [Request(abstractiveness=n) for n in [0] * 4 + [2] * 4])[0]

    # Sampled, since an untrained model seldom writes a word of the document for the gate to go on from.
    texts = [output.text for output in model.decode(prompts * 8, temperature=1)]

    densities = torch.tensor([*map(fragment_density, documents * 16, texts)]).view(8, 2, 4).mean(dim=(0, 2))
    assert densities[0] > 3 * densities[1] > 0 and not model.rollouts.fallbacks


@pytest.mark.parametrize("options", [{"controls": ["length"]}, {"request_input": "prefix"}])
def test_a_gate_that_nothing_would_steer_is_refused(options):
    with pytest.raises(InputError, match="`copy_gate` needs"):
        gated(**options)


@pytest.mark.parametrize(("is_encoder_decoder", "template"), [(False, None), (True, None), (False, CHAT_PROMPT)])
@pytest.mark.parametrize("controls", [["entities"], ["entities", "length"]])
@pytest.mark.parametrize("entities", [[], ["Ada"], ["Mr. Lee", "Ben"]])
def test_entities_are_read_back_from_a_prompt_whose_document_asks_for_others(
    controls, is_encoder_decoder, template, entities
):
    prompts = Prompts(Controls(controls), is_encoder_decoder, True, template)
    document = prompts.write("Cy: Hello.", Request(length=4, entities=["Cy"]))

    assert prompts.read_entities(prompts.write(document, Request(length=9, entities=entities))) == entities


def test_the_gate_raises_a_name_and_lowers_the_end_only_while_the_name_is_missing():
    model = gated(controls=["entities"]).eval()
    prompts = model.prompt_ids(model.write_prompts([DOCUMENT], [Request(entities=["tea", "park"])])[0] * 2)
    completions = model.completion_ids(["bring tea", "bring park tea"])
    rows = RolloutBatch.from_lists(prompts, completions, "cpu")
    before = plain.score(model.lm, rows, None, ScoringSettings()).log_probs

    model.countdown.copy_gate.weight.data[:] = torch.tensor([0, 5, -0.5])

    change = plain.score(model.lm, rows, None, ScoringSettings()).log_probs - before
    assert [*map(len, completions)] == [3, 4]
    assert_close(change, torch.tensor([[0.0, 1, -2, 0], [0, 1, 2, 0]]), atol=0.5, rtol=0)
    assert change[1, 3] == 0


def test_a_template_that_hides_the_entities_from_the_gate_is_refused():
    with pytest.raises(InputError, match="both sides"):
        gated(controls=["entities"], prompt_template="{entities} {document}")
