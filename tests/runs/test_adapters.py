import json
import shutil

import pytest
import torch
import transformers
import yaml
from torch.testing import assert_close

import hf_rlft
from tests import tiny
from tests.summarization import chats
from tests.test_cli import call, refused


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2"])
def test_an_export_is_a_plain_model_with_the_adapters_outputs(name, tmp_path, capsys):
    tiny.model(name).save_pretrained(tmp_path / "base")
    tokenizer, base = tiny.tokenizer(), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model = tiny.disturb(hf_rlft.add_codebook_tokens(base, tokenizer, ["<a>", "<b>"])).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "adapter")

    call("export", tmp_path / "adapter", "--output_dir", tmp_path / "merged")

    generator = transformers.pipeline("text-generation", str(tmp_path / "merged"))
    ids = torch.tensor([generator.tokenizer("w1 <a> <b> w2")["input_ids"]])
    assert ids.max() == len(tiny.WORDS) + 1
    assert_close(generator.model(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert "not an empty" in refused(capsys, "export", tmp_path / "adapter", "--output_dir", tmp_path / "merged")


def test_an_adapter_on_a_local_base_works_elsewhere(hub, tmp_path, capsys):
    for part in (tiny.model("t5"), tiny.tokenizer()):
        part.save_pretrained(base := tmp_path / "base")
    sft = {"model_name_or_path": str(base), "lora_r": 2, "max_steps": 1, "length_bins": 2, "max_summary_length": 4}
    recipe = {"system": "summarization", "data": str(chats.write_folder(tmp_path / "chats")), "stages": {"sft": sft}}
    (tmp_path / "r.yaml").write_text(yaml.safe_dump(recipe))
    mode = (base / "model.safetensors").stat().st_mode

    call("run", tmp_path / "r.yaml", "--output_dir", tmp_path / "run", "--push_to_hub", "user/m")
    assert (base / "model.safetensors").stat().st_mode == mode
    summary = hf_rlft.load(tmp_path / "run")("w1 w2")
    for folder in (base, tmp_path / "run"):
        shutil.rmtree(folder)

    files = hub.repos["user/m"]
    assert not any(str(tmp_path).encode() in content for content in files.values())
    assert hf_rlft.load("user/m")("w1 w2") == summary
    assert b"hf-rlft export user/m" in files["README.md"] and json.loads(files["hf_rlft.json"])["format_version"] == 2
    call("export", "user/m", "--output_dir", tmp_path / "merged")
    assert "lacks `countdown`" in capsys.readouterr().err
