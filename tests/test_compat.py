"""When TRL or transformers moves a private name that we rely on, one of these fails with that name."""

import inspect
import re
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
import trl

import hf_rlft
from hf_rlft.compat import trl as trl_seams
from tests import tiny
from tests.trainers.setups import make_trainer

SIGNATURES = {
    "_tokenize_prompts": "prompts",
    "_generate": "prompts",
    "_generate_single_turn": "prompt_ids images multimodal_fields",
    "_get_per_token_logps_and_entropies": (
        "model input_ids attention_mask logits_to_keep batch_size compute_entropy compute_aux_loss"
    ),
    "_calculate_rewards": "inputs prompts completions completion_ids_list",
    "_generate_and_score_completions": "inputs",
    "_prepare_inputs": "generation_batch",
    "_save_checkpoint": "model trial",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_get_train_sampler": "dataset",
    "_get_output_dir": "trial",
    "_load_from_checkpoint": "resume_from_checkpoint",
    "_load_best_model": "",
    "_prepare_for_training": "max_steps train_dataloader",
    "_run_epoch": "model epoch",
    "_get_grad_norm": "model grad_norm",
}
ATTRIBUTES = [
    "_buffered_inputs",
    "_dist",
    "_entropy_bonus_enabled",
    "_logs",
    "_metrics",
    "_step",
    "_tokenizer",
    "_total_train_tokens",
]
# Where each of these must still be set.
NAMES_IN_SOURCE = {
    transformers.Trainer: ["_tr_loss", "_globalstep_last_logged", "_internal_call"],
    transformers.PreTrainedModel: ["_init_weights", "_gradient_checkpointing_func", "_hf_hook"],
    transformers.PreTrainedConfig: ["_attn_implementation_internal"],
    transformers.TrainingArguments: ["_n_gpu"],
    accelerate.Accelerator: ["fsdp2_prepare_model"],
    accelerate.PartialState: ["_shared_state"],
    accelerate.utils.load_fsdp_model: ["_set_model_state_dict"],
    transformers.GenerationConfig: ["_commit_hash", "_from_model_config"],
}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return make_trainer(tmp_path_factory.mktemp("stock"), kind=trl.GRPOTrainer)


@pytest.mark.parametrize("name", SIGNATURES)
def test_method_keeps_its_arguments(name, stock):
    expected = SIGNATURES[name].split()

    assert list(inspect.signature(getattr(stock, name)).parameters)[: len(expected)] == expected


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_attribute_exists(name, stock):
    assert name in vars(stock)


def test_every_override_is_listed_here():
    overridden = {
        name for name in vars(trl_seams.GRPOSeams) if re.match("_[a-z]", name) and hasattr(trl.GRPOTrainer, name)
    }

    assert overridden <= SIGNATURES.keys()


def test_the_sft_trainer_still_keeps_columns_by_its_signature():
    assert "_signature_columns" in inspect.getsource(trl.SFTTrainer._set_signature_columns_if_needed)


def test_the_sft_trainer_still_prepares_each_dataset_in_one_method():
    names = list(inspect.signature(trl.SFTTrainer._prepare_dataset).parameters)

    assert names[1:4] == ["dataset", "processing_class", "args"]


@pytest.mark.parametrize("kind", NAMES_IN_SOURCE, ids=lambda kind: kind.__name__)
def test_transformers_still_has_the_names(kind):
    source = Path(inspect.getfile(kind)).read_text()

    assert [name for name in NAMES_IN_SOURCE[kind] if name not in source] == []


def test_no_file_outside_compat_uses_a_private_name_of_a_trainer_or_a_model(stock):
    theirs = {*dir(stock), *dir(tiny.with_lora(tiny.model())), *dir(tiny.model()), *dir(tiny.tokenizer())}
    theirs |= {name for names in NAMES_IN_SOURCE.values() for name in names}
    private = {name for name in theirs - set(dir(torch.nn.Linear(1, 1))) if re.match("_[a-z]", name)}
    package = Path(hf_rlft.__file__).parent

    for path in set(package.rglob("*.py")) - set(package.glob("compat/*.py")):
        text = path.read_text()
        # A class of ours that subclasses nothing of theirs may use any name for itself.
        of_self = r"|self\.|    def " if re.search(r"class \w+\(.*(Trainer|Model|Seams)", text) else ""
        used = re.findall(rf"(?:(?<!self)\.|\"{of_self})(_[a-z]\w+)", text)
        assert not private & set(used), path.relative_to(package)
