import subprocess
import sys

import pytest
import torch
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


def trained(name, folder):
    base = tiny.model(name, **KINDS[name])
    base.save_pretrained(folder / "base")
    base, tokenizer = type(base).from_pretrained(folder / "base"), tiny.tokenizer()
    model = add_codebook_tokens(base, tokenizer, CODES)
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
    ("tokens", "message"), [(["w1"], "already has"), (["<a>", "<a>"], "distinct"), ("<a>", "list")]
)
def test_unusable_tokens_are_refused(tokens, message):
    with pytest.raises(InputError, match=message):
        add_codebook_tokens(tiny.model(), tiny.tokenizer(), tokens)
