import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_rlft import add_codebook_tokens
from hf_rlft.errors import InputError
from tests import tiny

CODES = [f"<c{number}>" for number in range(5)]
IDS = torch.tensor([[5, 32, 7, 36, 33]])
# Tied, untied, untied with a bias, scaled embeddings, and a matrix with spare rows.
KINDS = {"gpt2": {}, "llama": {}, "phi": {}, "gemma3": {}, "qwen3": {"vocab_size": 48}}

RELOAD = """
import sys, torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
from transformers import AutoTokenizer
for folder in sys.argv[1:]:
    ids = AutoTokenizer.from_pretrained(folder)("w2<c0> w4<c4><c1>", return_tensors="pt").input_ids
    save_file({"logits": AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits}, folder + "/logits")
assert "hf_rlft" not in sys.modules
"""


def trained(name, folder, config=None):
    base = tiny.model(name, **KINDS[name])
    base.save_pretrained(folder / "base")
    base, tokenizer = type(base).from_pretrained(folder / "base"), tiny.tokenizer()
    model = add_codebook_tokens(base, tokenizer, CODES, config)
    before = model.get_input_embeddings().weight.clone(), model.get_output_embeddings().weight.clone()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01, weight_decay=0.1)
    for _ in range(2):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return model, tokenizer, before


@pytest.mark.parametrize("name", KINDS)
def test_only_the_new_rows_and_the_adapter_train(name, tmp_path):
    model, _, before = trained(name, tmp_path)

    for layer, old in zip((model.get_input_embeddings(), model.get_output_embeddings()), before, strict=True):
        assert (layer.weight != old).any(dim=1).nonzero().flatten().tolist() == [32, 33, 34, 35, 36]
    assert all("lora_" in key or "trainable_tokens" in key for key, p in model.named_parameters() if p.requires_grad)


def test_plain_peft_in_a_new_process_gives_the_same_logits(tmp_path):
    expected = {}
    for name in KINDS:
        model, tokenizer, _ = trained(name, tmp_path / name)
        model.save_pretrained(folder := tmp_path / name / "adapter")
        tokenizer.save_pretrained(folder)
        expected[folder] = model.eval()(IDS).logits
        assert all(
            "lora_" in key or "trainable_tokens" in key for key in load_file(folder / "adapter_model.safetensors")
        )

    subprocess.run([sys.executable, "-c", RELOAD, *map(str, expected)], check=True)

    for folder, logits in expected.items():
        assert_close(load_file(folder / "logits")["logits"], logits, atol=1e-6, rtol=0)


def test_codes_survive_trls_decoding():
    tokenizer = tiny.tokenizer()
    add_codebook_tokens(tiny.model(), tokenizer, CODES)

    assert tokenizer.decode([32, 36, tiny.EOS], skip_special_tokens=True).split() == ["<c0>", "<c4>"]


def test_near_codes_start_with_near_embeddings():
    vectors = torch.tensor([[1.0, 0], [1, 0.01], [-1, 0], [0, 1], [0, -1]])

    rows = (
        add_codebook_tokens(tiny.model(), tiny.tokenizer(), CODES, vectors=vectors).get_input_embeddings().weight[32:]
    )

    assert torch.dist(rows[0], rows[1]) < 0.5 * torch.dist(rows[0], rows[2])


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (["w1"], "already has"),
        (["<a>", "<a>"], "distinct"),
        ("<a>", "list"),
        ({"<a>", "<b>"}, "list"),
        ({"<a>": 1}, "list"),
    ],
)
def test_unusable_tokens_are_refused(tokens, message):
    with pytest.raises(InputError, match=message):
        add_codebook_tokens(tiny.model(), tiny.tokenizer(), tokens)


@pytest.mark.parametrize("whole", [["head"], ["embedding"], ["head", "embedding"]], ids="+".join)
@pytest.mark.parametrize(("name", "embedding"), [("gpt2", "wte"), ("qwen3", "embed_tokens"), ("phi", "embed_tokens")])
def test_a_layer_in_modules_to_save_trains_whole_and_is_saved(name, embedding, whole, tmp_path):
    names = [{"head": "lm_head", "embedding": embedding}[layer] for layer in whole]
    config = LoraConfig(r=2, target_modules="all-linear", modules_to_save=names)

    model, tokenizer, before = trained(name, tmp_path, config)
    model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")

    is_tied, after = name != "phi", (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    assert torch.equal(*after) == is_tied
    for layer, new, old in zip(("embedding", "head"), after, before, strict=True):
        moved = (new != old).any(dim=1)
        assert moved[32:37].all() and moved[:32].any() == (is_tied or layer in whole)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(loaded(IDS).logits, model.eval()(IDS).logits)
    assert_close(loaded.merge_and_unload()(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "layer"), [("qwen3", "embed_tokens"), ("llama", "lm_head"), ("llama", "embed_tokens")]
)
def test_a_lora_on_the_rows_is_refused_before_anything_changes(name, layer):
    tokenizer = tiny.tokenizer()

    with pytest.raises(InputError, match=f"{layer}.*modules_to_save"):
        add_codebook_tokens(tiny.model(name), tokenizer, CODES, LoraConfig(target_modules=["q_proj", layer]))
    assert len(tokenizer) == len(tiny.WORDS)


@pytest.mark.parametrize(
    ("name", "own", "expected"),
    [("qwen3", [5], ([5], [5])), ("llama", [5], ([5], [])), ("llama", {"lm_head": [7]}, ([], [7]))],
)
def test_rows_that_the_config_already_trains_still_train(name, own, expected, tmp_path):
    model, _, before = trained(name, tmp_path, LoraConfig(target_modules=["q_proj"], trainable_token_indices=own))

    layers = model.get_input_embeddings(), model.get_output_embeddings()
    for layer, old, rows in zip(layers, before, expected, strict=True):
        assert (layer.weight != old).any(dim=1).nonzero().flatten().tolist() == [*rows, 32, 33, 34, 35, 36]
