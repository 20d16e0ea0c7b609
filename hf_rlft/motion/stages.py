"""The method, stage by stage: learn codes, learn two encoders, teach an LM the codes, then improve it by GRPO."""

import logging
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, DatasetDict
from peft import LoraConfig
from transformers import AutoTokenizer, TrainingArguments

from hf_rlft.models.adapters import point_to_own_base
from hf_rlft.models.pretrained import read_config, turn_off_dropout
from hf_rlft.models.saving import load_model
from hf_rlft.motion import rewards
from hf_rlft.motion.chain import load_reward_encoder, pack_reward_encoder
from hf_rlft.motion.configs import (
    EncoderStageConfig,
    EvaluatorStageConfig,
    GRPOStageConfig,
    MirrorKeys,
    PPOStageConfig,
    SFTStageConfig,
    VQVAEStageConfig,
)
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import feature_statistics
from hf_rlft.motion.data.mirror import with_mirrors
from hf_rlft.motion.data.rewording import reword
from hf_rlft.motion.data.training import Windows, caption_pairs
from hf_rlft.motion.decoding import SharedDecoder
from hf_rlft.motion.evaluation.captions import CaptionJudge
from hf_rlft.motion.evaluation.judge import Judge, measure_vqvae
from hf_rlft.motion.modeling.base import UNTRAINED, load_base, untrained_base
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder, TextMotionEncoder, TextMotionEncoderConfig, vocabulary
from hf_rlft.motion.modeling.language import M2T, T2M
from hf_rlft.motion.modeling.lm import MotionLM, find_adapter
from hf_rlft.motion.modeling.published import import_evaluator, import_vqvae, load_encoder
from hf_rlft.motion.modeling.sentence_encoder import SentenceMotionEncoder, SentenceMotionEncoderConfig
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig
from hf_rlft.motion.order import starting_stage
from hf_rlft.motion.reasoning.examples import supervised_data, training_texts
from hf_rlft.motion.trainer import MotionGRPOTrainer, MotionPPOTrainer, MotionSFTTrainer, code_dropout
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.run import Run
from hf_rlft.trainers.measuring import MeasuringTrainer
from hf_rlft.trainers.sharding import trained_weights

logger = logging.getLogger(__name__)

_VALIDATION_BATCH_SIZE = 256
_VALIDATION_TEMPERATURES = {T2M: 1.0, M2T: 0.0}
# TRL's own evaluation gives the held-out rewards and KL, for which a few prompts are enough.
_HELD_OUT_PROMPTS = 64


def vqvae(run: Run, config: VQVAEStageConfig) -> None:
    """Learn a codebook in which four frames are one code."""
    if config.pretrained:
        run.save(import_vqvae(*config.published_paths).save_pretrained)
        return
    clips, held_out = (list(iter_features(split)) for split in _splits(run, config).values())
    if short := sum(len(clip) < config.window_size for clip in clips):
        logger.warning("vqvae: %d of %d clips are shorter than `window_size`, so do not train it.", short, len(clips))
    model = MotionVQVAE(_model_config(MotionVQVAEConfig, config, num_features=clips[0].shape[1]))
    model.mean, model.std = map(torch.from_numpy, feature_statistics(clips, config.feat_bias))
    model.foot_weight = config.foot_weight

    trainer = MeasuringTrainer(
        model=model,
        args=config,
        train_dataset=Windows(clips, config.window_size),
        eval_dataset=Windows(held_out, config.window_size, stride=config.window_size),
        measure=lambda: measure_vqvae(model, held_out)[1],
    )
    run.train(trainer)
    run.save(model.save_pretrained)


def evaluator(run: Run, config: EvaluatorStageConfig) -> None:
    """Learn the judge, or import the published one."""
    if config.pretrained:
        run.save(import_evaluator(*config.published_paths).save_pretrained)
    else:
        encoder(run, config)


def encoder(run: Run, config: EncoderStageConfig) -> None:
    """Learn to match captions and motions. A recipe does this twice: for the judge, and for the reward."""
    data = _splits(run, config)
    pairs, held_out = (caption_pairs(split["captions"], list(iter_features(split))) for split in data.values())
    model = _new_encoder(config, [caption for caption, _ in pairs], num_features=pairs[0][1].shape[1])
    model.mean, model.std = map(torch.from_numpy, feature_statistics(iter_features(data["train"])))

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
    """Teach an LM to answer each caption with its clip's codes, or each clip's codes with a caption."""
    start = _starting_model(run, config)
    policy, examples, held_out = supervised_data(_supervised_policy(run, config, start), _splits(run, config), config)
    if config.disable_dropout:
        turn_off_dropout(policy.lm, but_for="lora_dropout")

    judge = _validation_judge(run, config, start)
    trainer = MotionSFTTrainer(
        model=policy.lm,
        args=config,
        processing_class=policy.tokenizer,
        train_dataset=examples,
        eval_dataset=held_out,
        grammar=policy.grammar,
        measure=lambda: judge.measure_model(policy, _VALIDATION_TEMPERATURES[config.task]),
    )
    with code_dropout(
        policy.lm, policy.code_ids, lambda: config.code_dropout_at(trainer.state.global_step / trainer.state.max_steps)
    ):
        run.train(trainer)
    run.save(_model_folder(run, policy, trained_weights(trainer), judge))


def grpo(run: Run, config: GRPOStageConfig | PPOStageConfig) -> None:
    """Improve the SFT model on its own samples, while keeping close to it. `ppo` differs only in its trainer."""
    start = run.output_of(str(starting_stage(run.stage, run.stages)))
    policy = MotionLM.from_pretrained(start, is_trainable=True, task=config.task).to(config.device)
    config.max_completion_length = max(config.max_completion_length, policy.grammar.max_length)
    if config.reference_adapter:
        config.reference_adapter = str(find_adapter(config.reference_adapter, config.task))
    clips = _splits(run, config)["train"]
    # Not the evaluator: a policy must not be able to tune itself to its judge.
    decoder = SharedDecoder(policy.vqvae)
    makers = rewards.makers(config.task, decoder, lambda: load_reward_encoder(start), clips["captions"])
    reward_funcs, costs = config.build_scorers(makers, config.device)

    judge, held_out = _validation_judge(run, config, start), _prompts(policy, run.data["validation"]).shuffle(0)
    trainer = (MotionPPOTrainer if isinstance(config, PPOStageConfig) else MotionGRPOTrainer)(
        model=policy.lm,
        args=config,
        processing_class=policy.tokenizer,
        reward_funcs=reward_funcs,
        costs=costs,
        decoder=decoder,
        prompt_ids=policy.prompt_ids,
        train_dataset=_prompts(policy, clips, config.rewording_share, config.seed),
        eval_dataset=held_out.take(min(_HELD_OUT_PROMPTS, len(held_out))),
        grammar=policy.grammar,
        measure=lambda: judge.measure_model(policy, _VALIDATION_TEMPERATURES[config.task]),
    )
    run.train(trainer)
    run.save(_model_folder(run, policy, trained_weights(trainer), judge))


def _splits(run: Run, config: MirrorKeys) -> DatasetDict:
    train = with_mirrors(run.data["train"]) if config.mirror else run.data["train"]
    return DatasetDict(train=train, validation=run.data["validation"])


def _new_encoder(config: EncoderStageConfig, captions: list[str], num_features: int) -> ContrastiveEncoder:
    if not config.text_model:
        words = vocabulary(captions)
        return TextMotionEncoder(_model_config(TextMotionEncoderConfig, config, words=words, num_features=num_features))
    config.text_model = _absolute(config.text_model)
    sizes = {"text_size": read_config(config.text_model).hidden_size, "num_features": num_features}
    model = SentenceMotionEncoder(_model_config(SentenceMotionEncoderConfig, config, **sizes)).to(config.device)
    model.fit_captions(captions)
    return model


def _absolute(model_name_or_path: str) -> str:
    return str(Path(model_name_or_path).resolve()) if Path(model_name_or_path).exists() else model_name_or_path


def _starting_model(run: Run, config: SFTStageConfig) -> Path | None:
    if config.start_from:
        return find_model(config.start_from).folder
    return run.output_of(stage) if (stage := starting_stage(run.stage, run.stages)) else None


def _supervised_policy(run: Run, config: SFTStageConfig, start: Path | None) -> MotionLM:
    """Go on from a motion model's text-to-motion adapter, or add the codes to a plain LM."""
    adapter = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=config.lora_target_modules,
    )
    if start is not None:
        policy = MotionLM.from_pretrained(start, is_trainable=True)
        policy.vqvae.to(config.device)
        return policy.with_new_adapter(adapter) if config.new_adapter else policy
    if config.model_name_or_path == UNTRAINED:
        base, tokenizer = untrained_base(training_texts(run.data["train"], config))
    else:
        name = _absolute(config.model_name_or_path)
        base, tokenizer = load_base(name, config.dtype, config.num_hidden_layers), AutoTokenizer.from_pretrained(name)
    codec = load_model(MotionVQVAE, run.output_of("vqvae")).to(config.device)
    return MotionLM.from_base(base, tokenizer, codec, adapter, config.prompt_template)


def _prompts(policy: MotionLM, clips: Dataset, rewording_share: float = 0.0, seed: int = 0) -> Dataset:
    """Return a row for each caption or, under `m2t`, for each clip, with the columns that rewards can read."""
    if policy.layout.task == M2T:
        rows = zip(clips["id"], clips["captions"], policy.vqvae.encode(list(iter_features(clips))), strict=True)
        return Dataset.from_list(
            [{"prompt": policy.prompt(codes), "codes": codes, "captions": own, "id": clip} for clip, own, codes in rows]
        )
    generator = np.random.default_rng(seed)
    pairs = [
        (reword(text, generator) if generator.random() < rewording_share else text, clip)
        for text, clip in caption_pairs(clips["captions"], clips["id"])
    ]
    return Dataset.from_list([{"prompt": policy.prompt(text), "caption": text, "id": clip} for text, clip in pairs])


def _model_config(kind: Any, config: TrainingArguments, **extra: Any) -> Any:
    """Give a model those of a stage's own keys that its config has."""
    names = {key.name for key in fields(kind)} - {key.name for key in fields(TrainingArguments)}
    return kind(**{name: getattr(config, name) for name in names if hasattr(config, name)}, **extra)


def _validation_judge(run: Run, config: Any, start: Path | None) -> Judge | CaptionJudge:
    evaluator = load_encoder(run.output_of("evaluator") if start is None else start / "evaluator").to(config.device)
    if config.task == M2T:
        return CaptionJudge(evaluator, run.data["validation"], 0, _VALIDATION_BATCH_SIZE)
    return Judge(evaluator, run.data["validation"], config.validation_repeats, 0, _VALIDATION_BATCH_SIZE)


def _model_folder(
    run: Run, policy: MotionLM, weights: dict[str, torch.Tensor], judge: Judge | CaptionJudge
) -> Callable[[Path], None]:
    def write(folder: Path) -> None:
        policy.save_pretrained(folder, run.stage, weights)
        judge.evaluator.save_pretrained(folder / "evaluator")
        pack_reward_encoder(folder, run.output_of(run.stage), policy.source)
        point_to_own_base(folder, run.output_of(run.stage))

    return write
