"""Motion, as the core sees it."""

from typing import Any

import numpy as np
from datasets import DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.motion import configs, pipeline, stages
from hf_rlft.motion.data.clips import FRAMES_PER_CODE, iter_features
from hf_rlft.motion.data.humanml3d import read_humanml3d
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.motion.data.skeleton import NUM_FEATURES
from hf_rlft.motion.evaluation.rows import evaluate
from hf_rlft.motion.modeling.base import UNTRAINED, check_base, check_target_modules, untrained_base
from hf_rlft.motion.modeling.language import MAX_CODES, MIN_CODES
from hf_rlft.motion.modeling.lm import check_length, point_to_own_base, write_prompt
from hf_rlft.runs.system import Stage, System


def check(data: DatasetDict, settings: dict[str, Any]) -> None:
    """Refuse now what would otherwise fail after some of the stages have trained."""
    longest = {split: _check_clips(split, data) for split in data}
    if (vqvae := settings.get("vqvae")) and vqvae.window_size > min(longest["train"], longest["validation"]):
        raise InputError(f"vqvae.window_size: is {vqvae.window_size}, but a split has no clip that long. Lower it.")

    if sft := settings.get("sft"):
        if sft.model_name_or_path == UNTRAINED:
            base, tokenizer = untrained_base(caption for own in data["train"]["captions"] for caption in own)
            config = base.config
        else:
            config, tokenizer = check_base(sft.model_name_or_path)
        if sft.lora_target_modules != "all-linear":
            check_target_modules(config, sft.lora_target_modules)
        captions = [caption for clips in data.values() for own in clips["captions"] for caption in own]
        prompts = tokenizer([write_prompt(sft.prompt_template, caption) for caption in captions])["input_ids"]
        length, caption = max(zip(map(len, prompts), captions, strict=True))
        check_length(caption, length, config)

    if grpo := settings.get("grpo"):
        needed, found = grpo.generation_batch_size // grpo.num_generations, sum(map(len, data["train"]["captions"]))
        if found < needed:
            raise InputError(f"grpo: a batch needs {needed} captions, but there are {found}. Lower the batch size.")


def _check_clips(split: str, data: DatasetDict) -> int:
    """Check clips that may not have come through our reader, and return the longest one's length."""
    clips, longest = data[split], 0
    if len(clips) < 2:
        raise InputError(f"The '{split}' split needs 2 clips or more, but has {len(clips)}.")
    for name, captions, features in zip(clips["id"], clips["captions"], iter_features(clips), strict=True):
        fits = features.shape[1:] == (NUM_FEATURES,) and MIN_CODES <= len(features) // FRAMES_PER_CODE <= MAX_CODES
        if not (fits and captions and np.isfinite(features).all()):
            raise InputError(
                f"Clip '{name}' of '{split}' needs a caption, and {MIN_CODES * FRAMES_PER_CODE} to "
                f"{MAX_CODES * FRAMES_PER_CODE} frames of {NUM_FEATURES} features with no NaN. It has {len(captions)} "
                f"captions and the shape {features.shape}. Make the data with `hf-rlft prepare`."
            )
        longest = max(longest, len(features))
    return longest


SYSTEM = System(
    name="motion",
    stages={
        "vqvae": Stage(configs.VQVAEStageConfig, stages.vqvae),
        "evaluator": Stage(configs.EncoderStageConfig, stages.encoder),
        "reward_encoder": Stage(configs.RewardEncoderStageConfig, stages.encoder),
        "sft": Stage(configs.SFTStageConfig, stages.sft, needs=("vqvae", "evaluator"), makes_model=True, shards=True),
        "grpo": Stage(
            configs.GRPOStageConfig, stages.grpo, needs=("sft", "reward_encoder"), makes_model=True, shards=True
        ),
    },
    evaluation_config=configs.EvaluationConfig,
    built_in_data={"procedural": procedural_clips},
    read_raw=read_humanml3d,
    columns=("id", "captions", "features"),
    check=check,
    evaluate=evaluate,
    finish_model=point_to_own_base,
    load=pipeline.TextToMotion,
    generate=pipeline.generate,
    samples=pipeline.samples,
    usage='from hf_rlft import load\n\nmotion = load("{model}")("a person walks forward")\nmotion.save("walk.gif")',
)
