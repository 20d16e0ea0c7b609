"""The system from Python, by its public names alone."""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModel, EarlyStoppingCallback

import hf_rlft
from hf_rlft import Cost, InputError, motion
from hf_rlft.motion import MotionLM, MotionVQVAE, TextMotionEncoder
from tests.motion.clips import splits, write_folder

TRAIN, HELD_OUT = splits()["train"].take(3), splits()["validation"].take(2)
TRAINERS = {
    "vqvae": (motion.MotionVQVAETrainer, motion.MotionVQVAETrainingConfig, {"window_size": 16}),
    "encoder": (motion.TextMotionEncoderTrainer, motion.TextMotionEncoderTrainingConfig, {}),
    "sft": (motion.MotionSFTTrainer, motion.MotionSFTConfig, {}),
    "grpo": (motion.MotionGRPOTrainer, motion.MotionGRPOConfig, {"num_generations": 2, "num_generations_eval": 1}),
    "ppo": (motion.MotionPPOTrainer, motion.MotionPPOConfig, {}),
}


def new_model(name):
    torch.manual_seed(0)
    if name == "encoder":
        return TextMotionEncoder.from_clips(TRAIN, hidden_size=8, embedding_size=4)
    vqvae = MotionVQVAE.from_clips(TRAIN, hidden_size=8, codebook_size=8, codebook_dim=4)
    vqvae.quantizer.codebook.normal_()
    return vqvae if name == "vqvae" else MotionLM.from_clips(TRAIN, vqvae)


def trainer_of(name, model, folder, settings=None, **arguments):
    kind, config, needed = TRAINERS[name]
    brief = {"use_cpu": True, "max_steps": 1, "per_device_train_batch_size": 2, "disable_tqdm": True}
    args = config(
        str(folder), dataloader_pin_memory=False, activation_checkpointing=False, **brief | needed | (settings or {})
    )
    return kind(model=model, args=args, train_dataset=TRAIN, **arguments)


def trainable(module):
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    new_model("sft").save_pretrained(str(folder := tmp_path_factory.mktemp("saved")))
    return folder


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_uses_the_given_optimizer_stops_early_and_saves_what_load_opens(name, tmp_path):
    model = new_model(name)
    optimizer = torch.optim.SGD(trainable(getattr(model, "lm", model)).values(), lr=0.123)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    settings = {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "logging_steps": 1}
    settings |= {"load_best_model_at_end": True} if name in ("vqvae", "encoder") else {}
    stop = EarlyStoppingCallback(early_stopping_threshold=1e9)
    trainer = trainer_of(
        name, model, tmp_path, settings, eval_dataset=HELD_OUT, callbacks=[stop], optimizers=(optimizer, schedule)
    )

    trainer.train()
    trainer.save_model(tmp_path / "model")

    assert (trainer.state.global_step, trainer.state.log_history[0]["learning_rate"]) == (2, 0.123)
    assert "eval_loss" in trainer.evaluate(TRAIN.take(2))
    loaded = hf_rlft.load(tmp_path / "model")
    if isinstance(model, MotionLM):
        # A seed gives other samples on another device.
        assert loaded.model.to(torch.device("cpu")).sample(["a jump"], seed=0) == model.sample(["a jump"], seed=0)
        assert isinstance(loaded("a person jumps"), motion.Motion)
    else:
        assert type(loaded) is type(AutoModel.from_pretrained(tmp_path / "model")) is type(model)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_needs_only_a_model_and_clips(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kind, config, _ = TRAINERS[name]

    assert type(kind(new_model(name), train_dataset=TRAIN).args) is config
    with pytest.raises(InputError, match="load_data"):
        kind(new_model(name), train_dataset=splits())


def test_rewards_and_costs_that_are_passed_follow_those_of_the_config_and_encoders_are_saved(saved, tmp_path):
    def frames(motions):
        return [len(clip.joints) for clip in motions]

    settings = {"reward_funcs": ["consistency"], "costs": {"foot_skating": 0.1}, "reward_weights": [1, 2, 0.1]}
    encoders = {"evaluator": new_model("encoder"), "reward_encoder": new_model("encoder")}
    scorers = {"reward_funcs": [frames, "foot"], "costs": Cost(frames, 20, name="length")}
    model = MotionLM.from_pretrained(str(saved))
    trainer = trainer_of("grpo", model, tmp_path, settings, eval_dataset=HELD_OUT, **scorers, **encoders)

    trainer.train()
    trainer.save_model()

    assert trainer.reward_func_names == ["consistency", "frames", "foot"]
    assert trainer.multipliers.names == ["foot_skating", "length"] and "eval_fid" in trainer.evaluate()
    again = trainer_of("ppo", MotionLM.from_pretrained(tmp_path), tmp_path, eval_dataset=HELD_OUT)
    assert again.reward_func_names == ["format", "consistency", "foot"] and "eval_fid" in again.evaluate()


def test_one_model_goes_through_several_trainers_with_the_same_weights_training(saved, tmp_path):
    model = MotionLM.from_pretrained(saved)

    for name in ("ppo", "grpo", "sft"):
        trainer_of(name, model, tmp_path, {} if name == "sft" else {"beta": 0.1}).train()

    assert trainable(model.lm).keys() == trainable(new_model("sft").lm).keys()


def test_captioning_is_added_to_a_saved_model_even_in_its_own_folder(saved, tmp_path):
    MotionLM.from_pretrained(saved).save_pretrained(tmp_path)
    before = hf_rlft.load(tmp_path)("a person jumps", seed=0)
    trainer = trainer_of("sft", MotionLM.from_pretrained(tmp_path), tmp_path, {"task": "m2t", "max_caption_length": 12})

    trainer.train()
    trainer.save_model()

    both = hf_rlft.load(tmp_path)
    assert both("a person jumps", seed=0) == before and isinstance(both(before), str)
    assert AutoPeftModelForCausalLM.from_pretrained(tmp_path) is not None
    with pytest.raises(InputError, match="saved text-to-motion model"):
        trainer_of("sft", new_model("sft"), tmp_path, {"task": "m2t"})


def test_a_clip_in_any_form_is_encoded_and_codes_are_decoded(saved, tmp_path):
    animate = hf_rlft.load(saved)
    clip = animate.decode(np.arange(60) % 8)
    np.save(tmp_path / "clip.npy", clip.features)

    codes = animate.encode(clip)

    assert clip.joints.shape == (240, 22, 3) and len(codes) == len(animate.encode(clip.joints)) == 60
    assert codes == animate.encode(clip.features) == animate.encode(str(tmp_path / "clip.npy"))
    for wrong in ([], [8], [-1], [0.5], "walk"):
        with pytest.raises(InputError, match="from 0 to 7"):
            animate.decode(wrong)


@pytest.mark.parametrize("name", ["vqvae", "sft"])
def test_a_trainer_pushes_a_model_that_loads_from_the_hub(name, hub, tmp_path):
    model = new_model(name)
    trainer_of(name, model, tmp_path, {"hub_model_id": "someone/walker"}).push_to_hub()

    assert type(type(model).from_pretrained("someone/walker")) is type(model)


def test_data_is_loaded_with_options_and_a_misspelt_setting_is_refused(tmp_path):
    assert len(motion.load_data(write_folder(tmp_path), mirror=True)["train"]) == 26
    with pytest.raises(InputError, match="codebook_size"):
        MotionVQVAE.from_clips(TRAIN, codebook_sise=8)
