"""The method, stage by stage: learn codes, learn two encoders, teach an LM the codes, then improve it by GRPO."""

import logging
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, TrainingArguments
from trl.trainer.utils import disable_dropout_in_model

from hf_rlft.motion import rewards
from hf_rlft.motion.configs import EncoderStageConfig, GRPOStageConfig, SFTStageConfig, VQVAEStageConfig
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import feature_statistics
from hf_rlft.motion.data.training import Windows, caption_pairs
from hf_rlft.motion.evaluation.judge import Judge, measure_vqvae
from hf_rlft.motion.modeling.base import UNTRAINED, load_base, untrained_base
from hf_rlft.motion.modeling.encoder import TextMotionEncoder, TextMotionEncoderConfig, vocabulary
from hf_rlft.motion.modeling.lm import MotionLM, load_part, point_to_own_base
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig
from hf_rlft.motion.trainer import MeasuringTrainer, MotionGRPOTrainer, MotionSFTTrainer
from hf_rlft.runs.configs import import_function
from hf_rlft.runs.run import Run
from hf_rlft.trainers.sharding import trained_weights

logger = logging.getLogger(__name__)

_VALIDATION_BATCH_SIZE = 256
# TRL's own evaluation gives the held-out rewards and KL, for which a few prompts are enough.
_HELD_OUT_PROMPTS = 64


def vqvae(run: Run, config: VQVAEStageConfig) -> None:
    """Learn a codebook in which four frames are one code."""
    clips, held_out = (list(iter_features(run.data[split])) for split in ("train", "validation"))
    if short := sum(len(clip) < config.window_size for clip in clips):
        logger.warning("vqvae: %d of %d clips are shorter than `window_size`, so do not train it.", short, len(clips))
    model = MotionVQVAE(_model_config(MotionVQVAEConfig, config))
    model.mean, model.std = map(torch.from_numpy, feature_statistics(clips, config.feat_bias))

    trainer = MeasuringTrainer(
        model=model,
        args=config,
        train_dataset=Windows(clips, config.window_size),
        eval_dataset=Windows(held_out, config.window_size, stride=config.window_size),
        measure=lambda: measure_vqvae(model, held_out)[1],
    )
    run.train(trainer)
    run.save(model.save_pretrained)


def encoder(run: Run, config: EncoderStageConfig) -> None:
    """Learn to match captions and motions. A recipe does this twice: for the judge, and for the reward."""
    pairs, held_out = (
        caption_pairs(run.data[split]["captions"], list(iter_features(run.data[split])))
        for split in ("train", "validation")
    )
    words = vocabulary(caption for caption, _ in pairs)
    model = TextMotionEncoder(_model_config(TextMotionEncoderConfig, config, words=words))
    model.mean, model.std = map(torch.from_numpy, feature_statistics(iter_features(run.data["train"])))

    def measure() -> dict[str, Any]:
        judge = Judge(model, run.data["validation"], 1, config.seed, _VALIDATION_BATCH_SIZE)
        return {name: value for name, value in judge.measure([judge.clips]).items() if name.startswith("r_precision")}

    trainer = MeasuringTrainer(
        model=model,
        args=config,
        data_collator=model.collate,
        train_dataset=pairs,
        eval_dataset=held_out,
        measure=measure,
    )
    run.train(trainer)
    run.save(model.save_pretrained)


def sft(run: Run, config: SFTStageConfig) -> None:
    """Add the codes to an LM, and teach it to answer each caption with its clip's codes."""
    if config.model_name_or_path == UNTRAINED:
        base, tokenizer = untrained_base(caption for own in run.data["train"]["captions"] for caption in own)
    else:
        name = config.model_name_or_path
        name = str(Path(name).resolve()) if Path(name).exists() else name
        base, tokenizer = load_base(name, config.dtype), AutoTokenizer.from_pretrained(name)
    if config.disable_dropout:
        disable_dropout_in_model(base)
    adapter = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=config.lora_target_modules,
    )
    codec = load_part(MotionVQVAE, run.output_of("vqvae")).to(config.device)
    policy = MotionLM.from_base(base, tokenizer, codec, adapter, config.prompt_template)

    def examples(clips: Dataset) -> Dataset:
        pairs = caption_pairs(clips["captions"], codec.encode(list(iter_features(clips))))
        return Dataset.from_list([policy.example(caption, codes) for caption, codes in pairs])

    judge = _validation_judge(run, config)
    trainer = MotionSFTTrainer(
        model=policy.lm,
        args=config,
        processing_class=tokenizer,
        train_dataset=examples(run.data["train"]),
        eval_dataset=examples(run.data["validation"]),
        grammar=policy.grammar,
        measure=lambda: judge.measure_model(policy, temperature=1.0),
    )
    run.train(trainer)
    run.save(_model_folder(run, policy, trained_weights(trainer), judge))


def grpo(run: Run, config: GRPOStageConfig) -> None:
    """Improve the SFT model on its own samples, while keeping close to it."""
    policy = MotionLM.from_pretrained(run.output_of("sft"), is_trainable=True).to(config.device)
    # Not the evaluator: a policy must not be able to tune itself to its judge.
    reward_encoder = load_part(TextMotionEncoder, run.output_of("reward_encoder")).to(config.device)
    built_in = [
        rewards.Format(policy.vqvae.config.codebook_size),
        rewards.Consistency(policy.vqvae, reward_encoder),
        rewards.Physical(policy.vqvae),
        rewards.Foot(policy.vqvae),
    ]
    by_name = {reward.__name__: reward for reward in built_in}

    def prompts(clips: Dataset) -> Dataset:
        pairs = caption_pairs(clips["captions"], clips["id"])
        return Dataset.from_list([{"prompt": policy.prompt(text), "caption": text, "id": clip} for text, clip in pairs])

    judge = _validation_judge(run, config)
    trainer = MotionGRPOTrainer(
        model=policy.lm,
        args=config,
        processing_class=policy.tokenizer,
        reward_funcs=[by_name.get(name) or import_function(name) for name in config.reward_funcs],
        train_dataset=prompts(run.data["train"]),
        eval_dataset=(held_out := prompts(run.data["validation"]).shuffle(0)).take(
            min(_HELD_OUT_PROMPTS, len(held_out))
        ),
        grammar=policy.grammar,
        measure=lambda: judge.measure_model(policy, temperature=1.0),
    )
    run.train(trainer)
    run.save(_model_folder(run, policy, trained_weights(trainer), judge))


def _model_config(kind: Any, config: TrainingArguments, **extra: Any) -> Any:
    """Give a model those of a stage's own keys that its config has."""
    names = {key.name for key in fields(kind)} - {key.name for key in fields(TrainingArguments)}
    return kind(**{name: getattr(config, name) for name in names if hasattr(config, name)}, **extra)


def _validation_judge(run: Run, config: SFTStageConfig | GRPOStageConfig) -> Judge:
    evaluator = load_part(TextMotionEncoder, run.output_of("evaluator")).to(config.device)
    return Judge(evaluator, run.data["validation"], config.validation_repeats, 0, _VALIDATION_BATCH_SIZE)


def _model_folder(run: Run, policy: MotionLM, weights: dict[str, torch.Tensor], judge: Judge) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        policy.save_pretrained(folder, run.stage, weights)
        judge.evaluator.save_pretrained(folder / "evaluator")
        point_to_own_base(folder, run.output_of(run.stage))

    return write
