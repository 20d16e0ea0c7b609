"""Each trainer's config. A recipe's stage has a subclass, which adds the keys that make the stage's model."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from hf_rlft.errors import InputError
from hf_rlft.keys import check_keys
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.modeling.language import M2T, MAX_COMPLETION_LENGTH, PLACEHOLDERS, T2M, Layout
from hf_rlft.motion.pipeline.settings import GUIDANCE_HELP, ChainConfig
from hf_rlft.motion.rewards import COSTS, DEFAULT_REWARDS, NEED_AN_ENCODER, REWARDS
from hf_rlft.rewards.text_models import BERTScore
from hf_rlft.runs.keys import (
    HIGHER,
    LOSS_TYPES,
    LOWER,
    BestCheckpointKeys,
    TrainingKeys,
    key,
)
from hf_rlft.runs.scorers import ScorerKeys
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.tokens.text import UNTRAINED
from hf_rlft.trainers.configs import GRPOConfig, PPOConfig, WeightedSFTConfig

TEMPLATED = "templated"
_META = "The published mean.npy and std.npy are in this folder. By default, they are sought near `pretrained`."
_REWARD_NAMES = "Each entry is a built-in reward's name, or `module:function`."
_TOWERS = "The text tower and the motion tower are both of this kind."
_ARCHITECTURES = ["convolutional", "recurrent"]
_R_PRECISIONS = {f"r_precision_top{rank}": HIGHER for rank in (1, 2, 3)}
# By task, what an evaluator measures on a model's samples. The first picks the best checkpoint by default.
SAMPLE_METRICS = {
    T2M: {"fid": LOWER, "foot_skating": LOWER, "matching_score": LOWER, **_R_PRECISIONS},
    M2T: {**dict.fromkeys(["cider", "rouge_l", "bleu_1", "bleu_4"], HIGHER), "matching_score": LOWER, **_R_PRECISIONS},
}


@dataclass
class MirrorKeys(TrainingKeys):
    mirror: bool = key(False, "Whether to train on each clip's left-right mirror too. Held-out clips stay as they are.")


@dataclass
class MotionVQVAETrainingConfig(MirrorKeys, TrainingArguments):
    window_size: int = key(64, "A training window has this many frames, a multiple of 4.", least=FRAMES_PER_CODE)
    foot_weight: float = key(0.0, "The loss on the feet's velocity over the ground has this weight.", least=0)
    validation_metrics = {"loss": LOWER, "reconstruction_error": LOWER, "codebook_use": HIGHER}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.window_size % FRAMES_PER_CODE:
            raise ValueError(f"`window_size` must be a multiple of {FRAMES_PER_CODE}, but is {self.window_size}.")
        super().__post_init__()


@dataclass
class TextMotionEncoderTrainingConfig(MirrorKeys, TrainingArguments):
    validation_metrics = {"loss": LOWER} | _R_PRECISIONS


@dataclass
class LMKeys(MirrorKeys, BestCheckpointKeys):
    """The keys of every trainer of a `MotionLM`."""

    task: str = key(T2M, "The model learns text to motion (`t2m`) or motion to text (`m2t`).", choices=[T2M, M2T])
    validation_repeats: int = key(1, "`eval_fid` uses this many samples for each validation clip.", least=1)
    duration_share: float = key(0.0, "This share of the prompts states how long the motion must last.", least=0)
    infill_share: float = key(0.0, "This share of the prompts asks to lead into a given motion.", least=0)
    continuation_share: float = key(0.0, "This share of the prompts goes on from the middle of another clip.", least=0)

    def check_request_shares(self) -> None:
        for name in ("duration_share", "infill_share", "continuation_share"):
            if getattr(self, name) and self.task == M2T:
                raise ValueError(f"`{name}` is for text to motion. Remove it.")
        if self.duration_share > 1 or self.infill_share + self.continuation_share >= 1:
            raise ValueError("`duration_share` is at most 1, and `infill_share` plus `continuation_share` under 1.")


@dataclass
class MotionSFTConfig(LMKeys, WeightedSFTConfig):
    prompt_template: str = key("", "The prompt is this text, with `{caption}` or under `m2t` `{motion}` filled in.")
    token_learning_rate: float | None = key(None, "If set, the added tokens' embeddings learn at this rate.", least=0)
    disable_dropout: bool = key(False, "Whether to turn off the base model's dropout. The adapter's dropout stays.")
    code_dropout: float = key(0.0, "This share of the codes that the model reads is swapped at random.", least=0)
    final_code_dropout: float | None = key(None, "`code_dropout` moves to this in training's second half.", least=0)
    caption_dropout: float = key(0.0, "This share of the examples has no caption, which guidance needs.", least=0)
    guidance_scale: float | None = key(None, "If set, this is saved as the model's default guidance scale.", least=0)
    crops: int = key(1, "Each clip is encoded this often, each time from a frame later.", choices=[1, 2, 3, 4])
    reasoning: str | None = key(None, "The model trains on this chain-of-thought JSONL file. `templated` makes one.")
    reasoning_weight: float = key(1.0, "The loss on the reasoning and the tags after it has this weight.", least=0)
    answer_weight: float = key(1.0, "The loss on the answer has this weight.", least=0)
    refinement_share: float = key(0.0, "This share of the prompts asks to improve a draft of the reasoning.", least=0)
    max_reasoning_length: int = key(144, "The reasoning may have this many tokens.", least=1)
    max_caption_length: int = key(96, "Under `m2t`, a caption may have this many tokens.", least=1)
    text_vocabulary: str = key(
        "all", "Text may use `all` tokens, or those `seen` in training.", choices=["all", "seen"]
    )
    max_length: int | None = key(None, "This must stay unset: a motion that is cut short teaches the model not to end.")

    def __post_init__(self) -> None:
        check_keys(self)
        if self.packing or self.padding_free or self.label_smoothing_factor or self.max_length:
            raise ValueError("the motion grammar rules out packing, `padding_free`, label smoothing and `max_length`.")
        self.prompt_template = self.prompt_template or PLACEHOLDERS[self.task]
        if PLACEHOLDERS[self.task] not in self.prompt_template:
            raise ValueError(f"`prompt_template` must hold `{PLACEHOLDERS[self.task]}`.")
        self.check_request_shares()
        if (self.infill_share or self.continuation_share) and not self.duration_share:
            raise ValueError("`infill_share` and `continuation_share` need durations. Set `duration_share: 0.5`.")
        if self.refinement_share > bool(self.reasoning):
            raise ValueError("`refinement_share` is at most 1, and needs `reasoning`.")
        if max(self.code_dropout, self.final_code_dropout or 0, self.caption_dropout) >= 1:
            raise ValueError("`code_dropout`, `final_code_dropout` and `caption_dropout` must be under 1.")
        if self.guidance_scale not in (None, 1) and not self.caption_dropout:
            raise ValueError("`guidance_scale` needs a model that has met empty captions. Set `caption_dropout: 0.1`.")
        if self.caption_dropout and self.task == M2T:
            raise ValueError("`caption_dropout` is for text to motion. Remove it.")
        if (self.mirror or self.crops > 1) and self.reasoning not in (None, TEMPLATED):
            raise ValueError("`mirror` and `crops` need clips, but a `reasoning` file holds only codes. Remove them.")
        self.validation_metrics = SAMPLE_METRICS[self.task] | {"loss": LOWER, "mean_token_accuracy": HIGHER}
        super().__post_init__()

    def teach_requests(self, known: Layout, seconds_per_code: float, max_clip_codes: int) -> Layout:
        """Return this config's layout, with the requests that it teaches and those that a model knows already."""
        if self.task == M2T or not (self.duration_share or known.seconds_per_code):
            return self.layout
        return replace(
            self.layout,
            seconds_per_code=seconds_per_code,
            max_clip_codes=max_clip_codes if self.duration_share else known.max_clip_codes,
            reads_end_codes=known.reads_end_codes or bool(self.infill_share),
            changes_actions=known.changes_actions or bool(self.continuation_share),
        )

    def code_dropout_at(self, progress: float) -> float:
        final = self.code_dropout if self.final_code_dropout is None else self.final_code_dropout
        return self.code_dropout + (final - self.code_dropout) * max(0.0, 2 * progress - 1)

    @property
    def layout(self) -> Layout:
        return Layout(self.task, self.max_reasoning_length if self.reasoning else 0, self.max_caption_length)


@dataclass
class RLKeys(LMKeys, ScorerKeys):
    """The keys of the trainers that learn from rewards."""

    reward_funcs: list[str] = key([], f"{_REWARD_NAMES} The trainer's `reward_funcs` come after these.")
    rewording_share: float = key(0.0, "This share of the training captions is reworded, in English.", least=0)
    max_completion_length: int = key(
        MAX_COMPLETION_LENGTH, "The trainer raises this to fit the longest completion.", least=MAX_COMPLETION_LENGTH
    )
    disable_dropout: bool = key(True, "Whether to turn off dropout, which would part the policy from its reference.")
    loss_type: str = key("dapo", "The loss is normalised in this one of TRL's ways.", choices=LOSS_TYPES)
    temperature: float = key(1.0, "Rollouts are sampled at this temperature.", least=1e-3)

    def __post_init__(self: Any) -> None:
        check_keys(self)
        if self.use_vllm or self.use_transformers_continuous_batching or self.generation_kwargs:
            raise ValueError("the motion grammar rules out vLLM, continuous batching and `generation_kwargs`.")
        if self.rewording_share > (self.task == T2M):
            raise ValueError("`rewording_share` is at most 1, and is for text to motion.")
        self.check_request_shares()
        self.check_request_rewards(self.reward_funcs)
        if self.sync_ref_model:
            raise ValueError("`sync_ref_model` needs full fine-tuning, but a motion model trains an adapter.")
        self.validation_metrics = SAMPLE_METRICS[self.task] | {"loss": LOWER} | self.reward_metrics()
        super().__post_init__()

    def check_layout(self, layout: Layout) -> None:
        """RL only improves on the requests that SFT has taught."""
        taught = {
            "duration_share": layout.seconds_per_code,
            "infill_share": layout.reads_end_codes,
            "continuation_share": layout.changes_actions,
        }
        for name, is_taught in taught.items():
            if getattr(self, name) and not is_taught:
                raise InputError(f"`{name}` needs a model whose supervised stage had it. Set it there, or remove it.")

    def check_request_rewards(self, names: Collection[Any]) -> None:
        if "duration" in names and not self.duration_share:
            raise InputError("The reward 'duration' needs prompts that state one. Set `duration_share`.")
        if "seam" in names and not (self.infill_share or self.continuation_share):
            raise InputError("The reward 'seam' needs a motion to join. Set `infill_share` or `continuation_share`.")


@dataclass
class MotionGRPOConfig(RLKeys, GRPOConfig):
    pass


@dataclass
class MotionPPOConfig(RLKeys, PPOConfig):
    pass


@dataclass
class VQVAEModelKeys:
    hidden_size: int = key(512, "The convolutions have this many channels.", least=1)
    codebook_size: int = key(512, "The codebook has this many codes.", least=2)
    codebook_dim: int = key(512, "Each code's vector has this size.", least=1)
    ema_decay: float = key(0.99, "The codebook's moving averages decay at this rate.", least=0)
    reset_below: float = key(1.0, "A code used less than this often in a batch, on average, is replaced.", least=0)
    position_weight: float = key(0.5, "The extra loss on joint positions has this weight.", least=0)
    commitment_weight: float = key(0.02, "The loss that keeps the encoder near its codes has this weight.", least=0)
    feat_bias: float = key(5.0, "The root's and the contacts' columns count this many times more.", least=1e-3)

    @property
    def model_settings(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(VQVAEModelKeys)}


@dataclass
class VQVAEStageConfig(VQVAEModelKeys, MotionVQVAETrainingConfig):
    pretrained: str | None = key(None, "This checkpoint of T2M-GPT's is imported, and nothing is trained.")
    meta: str | None = key(None, _META)

    @property
    def published_paths(self) -> list[Any]:
        return [name and Path(name) for name in (self.pretrained, self.meta)]


@dataclass
class EncoderStageConfig(TextMotionEncoderTrainingConfig):
    architecture: str = key("convolutional", _TOWERS, choices=_ARCHITECTURES)
    hidden_size: int = key(128, "Both towers have this width.", least=1)
    embedding_size: int = key(
        32, "Embeddings have this size. FID is noise unless test clips far outnumber it.", least=1
    )
    contrastive_temperature: float = key(0.1, "The InfoNCE loss divides cosines by this temperature.", least=1e-6)
    feature_noise: float = key(0.1, "Training adds an offset with this std to a clip's normalised features.", least=0)
    text_model: str | None = key(None, "This pretrained sentence model reads the captions, and stays frozen.")
    crop_share: float = key(0.0, "With `text_model`, training cuts up to this share from a clip's ends.", least=0)
    dropout: float = key(0.1, "With `text_model`, both towers have this dropout.", least=0)
    side_weight: float = key(0.0, "With `text_model`, the loss that tells left from right has this weight.", least=0)

    def __post_init__(self) -> None:
        if max(self.crop_share, self.dropout) >= 1:
            raise ValueError("`crop_share` and `dropout` must be under 1.")
        if not self.text_model and (self.crop_share or self.side_weight or self.dropout != EncoderStageConfig.dropout):
            raise ValueError("`crop_share`, `side_weight` and `dropout` need a `text_model`. Name one, or remove them.")
        super().__post_init__()

    @property
    def model_settings(self) -> dict[str, Any]:
        names = ["architecture", "hidden_size", "embedding_size", "contrastive_temperature", "feature_noise"]
        names += ["text_model", "crop_share", "dropout", "side_weight"] if self.text_model else []
        return {name: getattr(self, name) for name in names}


@dataclass
class EvaluatorStageConfig(EncoderStageConfig):
    pretrained: str | None = key(None, "This `finest.tar` of HumanML3D's is imported, and nothing is trained.")
    glove: str | None = key(None, "The word vectors are in this folder. By default, they are sought near `pretrained`.")
    meta: str | None = key(None, _META)

    @property
    def published_paths(self) -> list[Any]:
        return [name and Path(name) for name in (self.pretrained, self.glove, self.meta)]


@dataclass
class RewardEncoderStageConfig(EncoderStageConfig):
    architecture: str = key("recurrent", _TOWERS, choices=_ARCHITECTURES)


@dataclass
class SFTStageConfig(MotionSFTConfig):
    start_from: str | None = key(None, "Training goes on from this motion model, and needs no earlier stage.")
    model_name_or_path: str = key("distilbert/distilgpt2", "The base is this causal LM. `untrained` is a tiny new one.")
    num_hidden_layers: int | None = key(None, "Only this many of the LM's lowest layers are kept and saved.", least=1)
    dtype: str = key("float32", "The base model's weights have this type.", choices=["float32", "bfloat16", "float16"])
    lora_r: int = key(64, "The adapter has this rank.", least=1)
    lora_alpha: int = key(64, "The adapter is scaled by this over its rank.", least=1)
    lora_dropout: float = key(0.0, "The adapter's input has this dropout.", least=0)
    lora_target_modules: list[str] | str = key("all-linear", "These layers get an adapter.")
    new_adapter: bool = key(
        False, "Whether to start a new LoRA when going on from a motion model, and not copy its LoRA."
    )

    def __post_init__(self) -> None:
        if self.num_hidden_layers and self.model_name_or_path == UNTRAINED:
            raise ValueError("`num_hidden_layers` cuts a pretrained LM. An untrained one has 2.")
        super().__post_init__()


@dataclass
class RLStageKeys(RLKeys):
    """A recipe names all of a stage's rewards, so they can be checked before any training."""

    reward_funcs: list[str] = key(DEFAULT_REWARDS[T2M], _REWARD_NAMES)

    def __post_init__(self) -> None:
        self.check_scorers(REWARDS[self.task], COSTS[self.task])
        super().__post_init__()


@dataclass
class GRPOStageConfig(RLStageKeys, MotionGRPOConfig):
    pass


@dataclass
class PPOStageConfig(RLStageKeys, MotionPPOConfig):
    pass


def starting_stage(name: str, stages: Collection[str]) -> str | None:
    """Return the stage whose model a stage goes on from, if the recipe has one."""
    if name == "sft":
        return next((earlier for earlier in ("t2m_grpo", "t2m_sft") if earlier in stages), None)
    return {"t2m_sft": None, "t2m_grpo": "t2m_sft"}.get(name, "sft")


def earlier_stages(name: str, stages: dict[str, dict[str, Any]]) -> tuple[str, ...]:
    """Return the stages whose outputs an SFT or RL stage reads, given every stage's settings."""
    start = starting_stage(name, stages)
    if start is None:
        return () if stages[name].get("start_from") else ("vqvae", "evaluator")
    rewards = [] if name == "sft" else stages[name].get("reward_funcs", DEFAULT_REWARDS[T2M])
    uses_encoder = isinstance(rewards, list) and any(reward in rewards for reward in NEED_AN_ENCODER)
    # A model from elsewhere brings its encoder with it.
    brings_encoder = "reward_encoder" not in stages and any(settings.get("start_from") for settings in stages.values())
    return (start, "reward_encoder") if uses_encoder and not brings_encoder else (start,)


@dataclass
class EvaluationConfig(UserScoreKeys, ChainConfig):
    task: str | None = key(None, "This task is measured. By default, it is the last one trained.", choices=[T2M, M2T])
    repeats: int = key(3, "Each clip gets this many samples, each from the next of its captions.", least=1)
    temperature: float = key(1.0, "Motions are sampled at this temperature. 0 takes the likeliest token.", least=0)
    guidance_scale: float | None = key(None, GUIDANCE_HELP, least=0)
    tuning_temperatures: list[float] = key([], "These temperatures are tried on validation, for the row `sft_tuned`.")
    tuning_guidance_scales: list[float] = key([], "These guidance scales are tried with each of `tuning_temperatures`.")
    tuning_repeats: int = key(2, "Each sampler that is tried makes this many motions for a validation clip.", least=1)
    caption_temperature: float = key(0.0, "Captions are sampled at this temperature.", least=0)
    multimodality_captions: int = key(100, "Multimodality is measured on this many captions.", least=1)
    multimodality_samples: int = key(30, "Multimodality compares this many motions for each caption.", least=2)
    batch_size: int = key(256, "This many motions are sampled at once.", least=1)
    bertscore_model: str = key(BERTScore.DEFAULT, "This model gives captions' BERTScore. An empty name leaves it out.")
    bertscore_layer: int | None = key(None, "BERTScore reads this layer. By default, it follows its paper.", least=0)
    bertscore_baseline: float = key(0.0, "This BERTScore is rescaled to 0.")

    def __post_init__(self) -> None:
        if min([*self.tuning_temperatures, *self.tuning_guidance_scales], default=0) < 0:
            raise ValueError("`tuning_temperatures` and `tuning_guidance_scales` must be 0 or more.")
        super().__post_init__()

    @property
    def tunes_sampler(self) -> bool:
        return bool(self.tuning_temperatures or self.tuning_guidance_scales)
