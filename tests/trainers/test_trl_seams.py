"""When TRL moves a private name that we rely on, one of these fails with that name."""

import inspect
import re
from pathlib import Path

import pytest
import transformers
import trl

import hf_rlft
from hf_rlft.trainers import trl_seams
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
OF_TRANSFORMERS = {
    "extra_parts.py": {"_load_from_checkpoint", "_load_best_model"},
    "extra_state.py": {"_save_rng_state", "_load_optimizer_and_scheduler"},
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


def test_no_other_trainer_file_uses_a_private_name_of_trl(stock):
    private = {name for name in dir(stock) if re.match("_[a-z]", name)}

    for path in set((Path(hf_rlft.__file__).parent / "trainers").glob("*.py")) - {Path(trl_seams.__file__)}:
        of_transformers = OF_TRANSFORMERS.get(path.name, set())
        assert all(hasattr(transformers.Trainer, name) for name in of_transformers)
        assert not (private - of_transformers) & set(
            re.findall(r"(?:self\.|trainer\.|def )(_\w+)", path.read_text())
        ), path.name
