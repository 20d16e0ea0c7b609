"""The method, stage by stage: learn codes, learn two encoders, teach an LM the codes, then improve it by GRPO."""

from functools import partial

from peft import LoraConfig

from hf_rlft import motion
from hf_rlft.motion import MotionLM, MotionVQVAE, TextMotionEncoder, configs
from hf_rlft.runs.folder import find_model
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Stage, System
from hf_rlft.tokens.text import UNTRAINED


def vqvae(run: Run, config: configs.VQVAEStageConfig) -> None:
    """Learn a codebook in which four frames are one code, or import the published one."""
    if config.pretrained:
        run.save(motion.import_vqvae(*config.published_paths).save_pretrained)
        return
    clips = motion.with_mirrors(run.data["train"]) if config.mirror else run.data["train"]
    model = MotionVQVAE.from_clips(clips, **config.model_settings)
    trainer = motion.MotionVQVAETrainer(model, config, train_dataset=clips, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def evaluator(run: Run, config: configs.EvaluatorStageConfig) -> None:
    """Learn the judge, or import the published one."""
    if config.pretrained:
        run.save(motion.import_evaluator(*config.published_paths).save_pretrained)
    else:
        encoder(run, config)


def encoder(run: Run, config: configs.EncoderStageConfig) -> None:
    """Learn to match captions and motions. A recipe does this twice, so that RL cannot tune a policy to its judge."""
    clips = motion.with_mirrors(run.data["train"]) if config.mirror else run.data["train"]
    model = TextMotionEncoder.from_clips(clips, device=config.device, **config.model_settings)
    trainer = motion.TextMotionEncoderTrainer(model, config, train_dataset=clips, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def sft(run: Run, config: configs.SFTStageConfig) -> None:
    """Teach an LM to answer each caption with its clip's codes, or each clip's codes with a caption."""
    clips, earlier = run.data["train"], configs.starting_stage(run.stage, run.stages)
    adapter = LoraConfig(
        r=config.lora_r,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=config.lora_target_modules,
    )
    if config.start_from or earlier:
        start = find_model(config.start_from).folder if config.start_from else run.output_of(str(earlier))
        model = MotionLM.from_pretrained(start, is_trainable=True)
        model = model.with_new_adapter(adapter) if config.new_adapter else model
    else:
        model = MotionLM.from_clips(
            clips,
            MotionVQVAE.from_pretrained(run.output_of("vqvae")),
            config.model_name_or_path,
            adapter,
            dtype=config.dtype,
            num_hidden_layers=config.num_hidden_layers,
            extra_texts=motion.reasoning_texts([clips], config) if config.model_name_or_path == UNTRAINED else [],
        )
        model.evaluator = motion.load_encoder(run.output_of("evaluator"))
    trainer = motion.MotionSFTTrainer(model, config, train_dataset=clips, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer, lambda folder: motion.pack_reward_encoder(folder, run.output_of(run.stage), model.source))


def grpo(run: Run, config: configs.GRPOStageConfig | configs.PPOStageConfig) -> None:
    """Improve the SFT model on its own samples, while keeping close to it. `ppo` differs only in its trainer."""
    start = run.output_of(str(configs.starting_stage(run.stage, run.stages)))
    # It brings the run's evaluator and reward encoder with it.
    model = MotionLM.from_pretrained(start, is_trainable=True, task=config.task)
    kind = motion.MotionPPOTrainer if isinstance(config, configs.PPOStageConfig) else motion.MotionGRPOTrainer
    trainer = kind(model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer, lambda folder: motion.pack_reward_encoder(folder, run.output_of(run.stage), start))


SYSTEM = System(
    **vars(motion.READER),
    **vars(motion.PIPELINE),
    # A stage's place here gives it its seed, so new ones go last.
    stages={
        "vqvae": Stage(configs.VQVAEStageConfig, vqvae),
        "evaluator": Stage(configs.EvaluatorStageConfig, evaluator),
        "reward_encoder": Stage(configs.RewardEncoderStageConfig, encoder),
        **{
            name: Stage(config, function, partial(configs.earlier_stages, name), makes_model=True, shards=True)
            for name, config, function in (
                ("sft", configs.SFTStageConfig, sft),
                ("grpo", configs.GRPOStageConfig, grpo),
                ("t2m_sft", configs.SFTStageConfig, sft),
                ("t2m_grpo", configs.GRPOStageConfig, grpo),
                ("ppo", configs.PPOStageConfig, grpo),
            )
        },
    },
    evaluation_config=motion.EvaluationConfig,
    check=motion.check_recipe,
    evaluate=motion.evaluate_models,
    finish_model=motion.pack_reward_encoder,
    samples=motion.report_samples,
    higher_is_better={"r_precision_top1": True, "fid": False, "foot_skating": False, "cider": True, "rouge_l": True},
    usage='from hf_rlft import load\n\nmotion = load("{model}")("a person walks forward")\nmotion.save("walk.gif")',
    annotate=motion.annotate,
    checks=("format",),
)
