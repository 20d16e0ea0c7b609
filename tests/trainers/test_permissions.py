import pytest
from datasets import Dataset

from hf_rlft import GRPOTrainer, PPOTrainer, WeightedSFTConfig, WeightedSFTTrainer
from tests import tiny
from tests.trainers.setups import PLAIN_SGD, make_trainer


@pytest.mark.parametrize("kind", [GRPOTrainer, PPOTrainer, WeightedSFTTrainer])
def test_saved_weights_have_the_mode_of_any_new_file_and_a_users_keep_theirs(kind, tmp_path):
    if kind is WeightedSFTTrainer:
        rows, args = Dataset.from_dict({"text": ["w1 w2"]}), WeightedSFTConfig(tmp_path, **PLAIN_SGD)
        trainer = kind(tiny.model(), args, train_dataset=rows, processing_class=tiny.tokenizer())
    else:
        trainer = make_trainer(tmp_path, {"kl_coef": 0.0} if kind is PPOTrainer else {}, kind)
    (tmp_path / "new").touch()
    (mine := tmp_path / "mine.safetensors").touch(0o600)

    trainer.save_model()

    modes = {path.stat().st_mode for path in tmp_path.glob("*.safetensors") if path != mine}
    assert modes == {(tmp_path / "new").stat().st_mode} and mine.stat().st_mode & 0o777 == 0o600
