"""The keys of each stage of a motion recipe, beside those of transformers and TRL."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_rlft.motion.chain import ChainConfig
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.sources import MotionDataConfig
from hf_rlft.motion.modeling.language import M2T, MAX_COMPLETION_LENGTH, PLACEHOLDERS, T2M, Layout
from hf_rlft.motion.rewards import COSTS, REWARDS
from hf_rlft.rewards.text_models import BERTScore
from hf_rlft.runs.keys import HIGHER, LOSS_TYPES, LOWER, BestCheckpointKeys, check_metric, keeping_the_best, key
from hf_rlft.runs.scorers import ScorerKeys
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.tokens.text import UNTRAINED
from hf_rlft.trainers.configs import GRPOConfig, PPOConfig, WeightedSFTConfig

TEMPLATED = "templated"
_GUIDANCE = "Above 1, motions follow their captions more closely. By default, the model's own."
_R_PRECISIONS = {f"r_precision_top{rank}": HIGHER for rank in (1, 2, 3)}
_OF_BOTH = {"loss": LOWER, "matching_score": LOWER, **_R_PRECISIONS}
_OF_SAMPLES = {
    T2M: {"fid": LOWER, "foot_skating": LOWER, **_OF_BOTH},
    M2T: {**dict.fromkeys(["cider", "rouge_l", "bleu_1", "bleu_4"], HIGHER), **_OF_BOTH},
}


@dataclass
class MirrorKeys:
    mirror: bool = key(False, "Whether to train on each clip's left-right mirror too. Held-out clips stay as they are.")


@dataclass
class VQVAEStageConfig(MirrorKeys, TrainingArguments):
    hidden_size: int = key(512, "Width of the convolutions.", least=1)
    codebook_size: int = key(512, "Number of codes.", least=2)
    codebook_dim: int = key(512, "Size of each code's vector.", least=1)
    ema_decay: float = key(0.99, "Decay of the codebook's moving averages.", least=0)
    reset_below: float = key(1.0, "A code used less than this often in a batch, on average, is replaced.", least=0)
    position_weight: float = key(0.5, "Weight of the extra loss on joint positions.", least=0)
    foot_weight: float = key(0.0, "Weight of the loss on the velocity of the feet over the ground.", least=0)
    commitment_weight: float = key(0.02, "Weight of the loss that keeps the encoder near its codes.", least=0)
    feat_bias: float = key(5.0, "How much more the root's and the contacts' columns count.", least=1e-3)
    window_size: int = key(64, "Frames in a training window: a multiple of 4.", least=FRAMES_PER_CODE)
    pretrained: str | None = key(None, "A checkpoint of T2M-GPT's, to import in place of training.")
    meta: str | None = key(None, "The folder with its mean.npy and std.npy, if that is not near it.")

    def __post_init__(self) -> None:
        if self.window_size % FRAMES_PER_CODE:
            raise ValueError(f"`window_size` must be a multiple of {FRAMES_PER_CODE}, but is {self.window_size}.")
        check_metric(self, {"loss": LOWER, "reconstruction_error": LOWER, "codebook_use": HIGHER})
        super().__post_init__()

    @property
    def published_paths(self) -> list[Any]:
        return [name and Path(name) for name in (self.pretrained, self.meta)]


@dataclass
class EncoderStageConfig(MirrorKeys, TrainingArguments):
    architecture: str = key("convolutional", "The kind of both towers.", choices=["convolutional", "recurrent"])
    hidden_size: int = key(128, "Width of both towers.", least=1)
    embedding_size: int = key(32, "Keep it well under the number of test clips, or FID is mostly noise.", least=1)
    contrastive_temperature: float = key(0.1, "Of the InfoNCE loss.", least=1e-6)
    feature_noise: float = key(0.1, "Std of an offset added to a clip's normalised features in training.", least=0)
    text_model: str | None = key(None, "A pretrained sentence model that reads the captions. It stays frozen.")
    crop_share: float = key(0.0, "With `text_model`: the most of a clip that training cuts from its ends.", least=0)
    dropout: float = key(0.1, "With `text_model`: the dropout in both towers.", least=0)
    side_weight: float = key(0.0, "With `text_model`: weight of the loss that tells left from right.", least=0)

    def __post_init__(self) -> None:
        if max(self.crop_share, self.dropout) >= 1:
            raise ValueError("`crop_share` and `dropout` must be under 1.")
        if not self.text_model and (self.crop_share or self.side_weight or self.dropout != EncoderStageConfig.dropout):
            raise ValueError("`crop_share`, `side_weight` and `dropout` need a `text_model`. Name one, or remove them.")
        check_metric(self, {"loss": LOWER, **_R_PRECISIONS})
        super().__post_init__()


@dataclass
class EvaluatorStageConfig(EncoderStageConfig):
    pretrained: str | None = key(None, "HumanML3D's `finest.tar`, to import in place of training.")
    glove: str | None = key(None, "The folder with its word vectors, if that is not near it.")
    meta: str | None = key(None, "The folder with its mean.npy and std.npy, if that is not near it.")

    @property
    def published_paths(self) -> list[Any]:
        return [name and Path(name) for name in (self.pretrained, self.glove, self.meta)]


@dataclass
class RewardEncoderStageConfig(EncoderStageConfig):
    architecture: str = key("recurrent", "The kind of both towers.", choices=["convolutional", "recurrent"])


@dataclass
class SFTStageConfig(MirrorKeys, BestCheckpointKeys, WeightedSFTConfig):
    task: str = key(T2M, "Text to motion, or motion to text.", choices=[T2M, M2T])
    start_from: str | None = key(None, "A motion model to go on from, in place of this recipe's earlier stages.")
    model_name_or_path: str = key("distilbert/distilgpt2", "A causal LM, or `untrained` for a tiny random one.")
    num_hidden_layers: int | None = key(
        None, "Keep only the LM's lowest layers, and save them with the model.", least=1
    )
    dtype: str = key("float32", "Of the base model's weights.", choices=["float32", "bfloat16", "float16"])
    prompt_template: str = key("", "Text around `{caption}`, or under `m2t` around `{motion}`. By default, none.")
    token_learning_rate: float | None = key(None, "Of the added tokens' rows. By default, `learning_rate`.", least=0)
    lora_r: int = key(64, "Rank of the adapter.", least=1)
    lora_alpha: int = key(64, "The adapter is scaled by this over its rank.", least=1)
    lora_dropout: float = key(0.0, "Dropout on the adapter's input.", least=0)
    lora_target_modules: list[str] | str = key("all-linear", "The layers that get an adapter.")
    new_adapter: bool = key(False, "On top of a motion model: whether to start a LoRA from zero, not copy its own.")
    disable_dropout: bool = key(False, "Whether to turn off the base model's own dropout.")
    code_dropout: float = key(0.0, "The share of the codes that the model reads which are swapped at random.", least=0)
    final_code_dropout: float | None = key(None, "What that moves to over the second half of the stage.", least=0)
    caption_dropout: float = key(0.0, "The share of examples whose caption is left out, for guidance.", least=0)
    guidance_scale: float | None = key(None, "The model's default. Unset, it is the starting model's, or 1.", least=0)
    crops: int = key(
        1, "Versions of each training clip, each starting a frame later, so with other codes.", choices=[1, 2, 3, 4]
    )
    reasoning: str | None = key(None, "A chain-of-thought JSONL file to train on, or `templated` to make one.")
    reasoning_weight: float = key(1.0, "Of the loss up to and with the answer's opening tags.", least=0)
    answer_weight: float = key(1.0, "Of the loss on the rest.", least=0)
    refinement_share: float = key(0.0, "The share of prompts that ask to improve a draft of the reasoning.", least=0)
    max_reasoning_length: int = key(144, "In tokens.", least=1)
    max_caption_length: int = key(96, "In tokens, under `m2t`.", least=1)
    text_vocabulary: str = key(
        "all", "Text may use `all` tokens, or those `seen` in training.", choices=["all", "seen"]
    )
    validation_repeats: int = key(1, "Motions sampled for each validation clip, for `eval_fid`.", least=1)
    max_length: int | None = key(None, "Unset, since a motion that is cut short would teach the model not to end.")

    def __post_init__(self) -> None:
        if self.packing or self.padding_free or self.label_smoothing_factor or self.max_length:
            raise ValueError("the motion grammar rules out packing, `padding_free`, label smoothing and `max_length`.")
        self.prompt_template = self.prompt_template or PLACEHOLDERS[self.task]
        if PLACEHOLDERS[self.task] not in self.prompt_template:
            raise ValueError(f"`prompt_template` must hold `{PLACEHOLDERS[self.task]}`.")
        if self.refinement_share > bool(self.reasoning):
            raise ValueError("`refinement_share` is at most 1, and needs `reasoning`.")
        if max(self.code_dropout, self.final_code_dropout or 0, self.caption_dropout) >= 1:
            raise ValueError("`code_dropout`, `final_code_dropout` and `caption_dropout` must be under 1.")
        if self.guidance_scale not in (None, 1) and not self.caption_dropout:
            raise ValueError("`guidance_scale` needs a model that has met empty captions. Set `caption_dropout: 0.1`.")
        if self.num_hidden_layers and self.model_name_or_path == UNTRAINED:
            raise ValueError("`num_hidden_layers` cuts a pretrained LM. An untrained one has 2.")
        if self.caption_dropout and self.task == M2T:
            raise ValueError("`caption_dropout` is for text to motion. Remove it.")
        if (self.mirror or self.crops > 1) and self.reasoning not in (None, TEMPLATED):
            raise ValueError("`mirror` and `crops` need clips, but a `reasoning` file holds only codes. Remove them.")
        with keeping_the_best(self, {**_OF_SAMPLES[self.task], "mean_token_accuracy": HIGHER}):
            super().__post_init__()

    def code_dropout_at(self, progress: float) -> float:
        final = self.code_dropout if self.final_code_dropout is None else self.final_code_dropout
        return self.code_dropout + (final - self.code_dropout) * max(0.0, 2 * progress - 1)

    @property
    def layout(self) -> Layout:
        return Layout(self.task, self.max_reasoning_length if self.reasoning else 0, self.max_caption_length)


@dataclass
class RLKeys(MirrorKeys, BestCheckpointKeys, ScorerKeys):
    """What the stages that learn from rewards share."""

    task: str = key(T2M, "That of the SFT stage before it.", choices=[T2M, M2T])
    reward_funcs: list[str] = key(["format", "consistency", "foot"], "Built-in names, or `module:function`.")
    validation_repeats: int = key(1, "Motions sampled for each validation clip, for `eval_fid`.", least=1)
    rewording_share: float = key(0.0, "The share of training captions that are reworded, in English.", least=0)
    max_completion_length: int = key(MAX_COMPLETION_LENGTH, "Raised to fit the grammar.", least=MAX_COMPLETION_LENGTH)
    disable_dropout: bool = key(True, "Dropout would make the policy differ from its reference at step 0.")
    loss_type: str = key("dapo", "TRL's normalisation of the loss.", choices=LOSS_TYPES)
    temperature: float = key(1.0, "Of the rollouts.", least=1e-3)

    def __post_init__(self: Any) -> None:
        if self.use_vllm or self.use_transformers_continuous_batching or self.generation_kwargs:
            raise ValueError("the motion grammar rules out vLLM, continuous batching and `generation_kwargs`.")
        if self.rewording_share > (self.task == T2M):
            raise ValueError("`rewording_share` is at most 1, and is for text to motion.")
        if self.sync_ref_model:
            raise ValueError("`sync_ref_model` needs full fine-tuning, but a motion model trains an adapter.")
        self.check_scorers(REWARDS[self.task], COSTS[self.task])
        with keeping_the_best(self, _OF_SAMPLES[self.task] | self.reward_metrics()):
            super().__post_init__()  # type: ignore[misc]


@dataclass
class GRPOStageConfig(RLKeys, GRPOConfig):
    pass


@dataclass
class PPOStageConfig(RLKeys, PPOConfig):
    pass


@dataclass
class EvaluationConfig(UserScoreKeys, ChainConfig):
    task: str | None = key(None, "The one to measure. By default, the last that was trained.", choices=[T2M, M2T])
    repeats: int = key(3, "Motions sampled for each clip, each from the next of its captions.", least=1)
    temperature: float = key(1.0, "Of sampling motions. 0 takes the likeliest token each time.", least=0)
    guidance_scale: float | None = key(None, _GUIDANCE, least=0)
    tuning_temperatures: list[float] = key([], "Those to try on validation, for the row `sft_tuned`.")
    tuning_guidance_scales: list[float] = key([], "Those to try with each of `tuning_temperatures`.")
    tuning_repeats: int = key(2, "Motions sampled for each validation clip, under each of those pairs.", least=1)
    caption_temperature: float = key(0.0, "Of sampling captions.", least=0)
    multimodality_captions: int = key(100, "Captions that multimodality is measured on.", least=1)
    multimodality_samples: int = key(30, "Motions sampled for each of those captions.", least=2)
    batch_size: int = key(256, "Motions sampled at once.", least=1)
    bertscore_model: str = key(BERTScore.DEFAULT, "For captions. Empty leaves BERTScore out.")
    bertscore_layer: int | None = key(None, "By default, the one that BERTScore's paper chose.", least=0)
    bertscore_baseline: float = key(0.0, "The BERTScore that is rescaled to 0.")

    def __post_init__(self) -> None:
        if min([*self.tuning_temperatures, *self.tuning_guidance_scales], default=0) < 0:
            raise ValueError("`tuning_temperatures` and `tuning_guidance_scales` must be 0 or more.")
        super().__post_init__()

    @property
    def tunes_sampler(self) -> bool:
        return bool(self.tuning_temperatures or self.tuning_guidance_scales)


@dataclass
class GenerateConfig(ChainConfig, MotionDataConfig):
    temperature: float | None = key(None, "By default, 1 for a motion and 0 for a caption.", least=0)
    guidance_scale: float | None = key(None, _GUIDANCE, least=0)

    def __post_init__(self) -> None:
        for name in ("mirror", "captions", "skeleton", "validation_share", "test_share", "split_seed"):
            if getattr(self, name) != getattr(MotionDataConfig, name):
                raise ValueError(f"`{name}` is for preparing data, and does nothing to one clip. Remove it.")
        ChainConfig.__post_init__(self)
        MotionDataConfig.__post_init__(self)
