"""Motion, as the core sees it."""

from functools import partial

from hf_rlft.motion import configs, pipeline, stages
from hf_rlft.motion.chain import pack_reward_encoder
from hf_rlft.motion.checks import check
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.motion.data.sources import MotionDataConfig, read_raw
from hf_rlft.motion.evaluation.rows import evaluate
from hf_rlft.motion.order import rl_needs, sft_needs
from hf_rlft.motion.reasoning.templates import annotate
from hf_rlft.runs.system import Stage, System

_LM = {"makes_model": True, "shards": True}

SYSTEM = System(
    name="motion",
    # A stage's place here gives it its seed, so new ones go last.
    stages={
        "vqvae": Stage(configs.VQVAEStageConfig, stages.vqvae),
        "evaluator": Stage(configs.EvaluatorStageConfig, stages.evaluator),
        "reward_encoder": Stage(configs.RewardEncoderStageConfig, stages.encoder),
        "sft": Stage(configs.SFTStageConfig, stages.sft, sft_needs("sft"), **_LM),
        "grpo": Stage(configs.GRPOStageConfig, stages.grpo, rl_needs("grpo"), **_LM),
        "t2m_sft": Stage(configs.SFTStageConfig, stages.sft, sft_needs("t2m_sft"), **_LM),
        "t2m_grpo": Stage(configs.GRPOStageConfig, stages.grpo, rl_needs("t2m_grpo"), **_LM),
        "ppo": Stage(configs.PPOStageConfig, stages.grpo, rl_needs("ppo"), **_LM),
    },
    evaluation_config=configs.EvaluationConfig,
    data_config=MotionDataConfig,
    generate_config=configs.GenerateConfig,
    built_in_data={"procedural": procedural_clips, "procedural_sliding": partial(procedural_clips, sliding=True)},
    read_raw=read_raw,
    columns=("id", "captions", "features"),
    check=check,
    evaluate=evaluate,
    finish_model=pack_reward_encoder,
    load=pipeline.TextToMotion,
    generate=pipeline.generate,
    samples=pipeline.samples,
    higher_is_better={"r_precision_top1": True, "fid": False, "foot_skating": False, "cider": True, "rouge_l": True},
    usage='from hf_rlft import load\n\nmotion = load("{model}")("a person walks forward")\nmotion.save("walk.gif")',
    annotate=annotate,
    checks=("format",),
)
