"""Teach two tiny bots to find an image by talking, in a made-up world: python examples/dialog.py OUT_DIR

Both first imitate scripted dialogs, which are mostly small talk. In self-play, the questioner then learns to ask about
the things in the scene.
"""

import sys
from tempfile import TemporaryDirectory

from transformers import set_seed

import hf_rlft
from hf_rlft.dialog import DialogBots, DialogRLConfig, DialogRLTrainer, DialogSFTConfig, DialogSFTTrainer, load_data


def main(output_dir: str, scratch: str) -> None:
    set_seed(0)
    # Or a folder of VisDial files.
    data = load_data("drawn")
    train, held_out = data["train"].take(1000), data["validation"]
    common = {"output_dir": scratch, "save_strategy": "no", "logging_strategy": "no", "max_grad_norm": 1}
    # Each training dialog gains three rounds like "how many cats are there", written from its image.
    common["counting_rounds"] = 3

    sft_args = DialogSFTConfig(
        **common,
        # The shape of the bots. `model_name_or_path` would start them from a pretrained LM.
        hidden_size=32,
        num_hidden_layers=1,
        sight_size=32,
        shared_lm=True,
        feature_head="words",
        dialog_ridge=3,
        rounds=3,
        max_turn_tokens=6,
        max_steps=250,
        per_device_train_batch_size=16,
        learning_rate=1e-2,
    )
    bots = DialogBots.from_dataset(train, sft_args, gallery=held_out)
    DialogSFTTrainer(bots, sft_args, train_dataset=train).train()

    rl_args = DialogRLConfig(
        **common,
        most_human_rounds=1,
        fewest_human_rounds=0,
        curriculum_steps=1,
        questioner={"policy_weight": 20, "diversity_coef": 0.01},
        answerer={"learning_rate": 3e-4, "diversity_coef": 0.01},
        max_steps=25,
        per_device_train_batch_size=64,
        learning_rate=3e-3,
    )
    trainer = DialogRLTrainer(bots, rl_args, train_dataset=train, eval_dataset=held_out)
    before = trainer.evaluate()["eval_percentile_rank"]
    trainer.train()
    after = trainer.evaluate()["eval_percentile_rank"]
    trainer.save_model(output_dir)

    print(hf_rlft.load(output_dir)("drawn", seed=0))
    print(f"Percentile rank of held-out images: {before:.3f} before self-play, {after:.3f} after.")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(sys.argv[1], scratch)
