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
_META = "The folder of the published model's `mean.npy` and `std.npy`. By default, they are sought near `pretrained`."
_REWARD_NAMES = (
    "The rewards, each as `module:function` or a built-in name. Text to motion has `format`, `consistency`, `sides`, "
    "`foot`, `physical`, `duration` and `seam`. Captioning has `consistency`, `cider`, `semantic` and `coherence`."
)
_TOWERS = "The kind of layers in the encoder's two towers, of which one reads captions and the other motions."
_ARCHITECTURES = ["convolutional", "recurrent"]
_R_PRECISIONS = {f"r_precision_top{rank}": HIGHER for rank in (1, 2, 3)}
# By task, what an evaluator measures on a model's samples. The first picks the best checkpoint by default.
SAMPLE_METRICS = {
    T2M: {"fid": LOWER, "foot_skating": LOWER, "matching_score": LOWER, **_R_PRECISIONS},
    M2T: {**dict.fromkeys(["cider", "rouge_l", "bleu_1", "bleu_4"], HIGHER), "matching_score": LOWER, **_R_PRECISIONS},
}


@dataclass
class MirrorKeys(TrainingKeys):
    """The keys that every motion trainer has."""

    mirror: bool = key(
        False, "Whether to train on each clip's left-right mirror image too. Held-out clips are not mirrored."
    )


@dataclass
class MotionVQVAETrainingConfig(MirrorKeys, TrainingArguments):
    """The `args` of `MotionVQVAETrainer`: transformers' `TrainingArguments`, and our keys."""

    window_size: int = key(
        64,
        "Number of frames in each window that is cut from a clip to train on. It must be a multiple of 4.",
        least=FRAMES_PER_CODE,
    )
    foot_weight: float = key(
        0.0,
        "Weight of a loss on the feet's velocity over the ground. The other losses let a planted foot drift, so this "
        "one lowers foot skating.",
        least=0,
    )
    validation_metrics = {"loss": LOWER, "reconstruction_error": LOWER, "codebook_use": HIGHER}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.window_size % FRAMES_PER_CODE:
            raise ValueError(f"`window_size` must be a multiple of {FRAMES_PER_CODE}, but is {self.window_size}.")
        super().__post_init__()


@dataclass
class TextMotionEncoderTrainingConfig(MirrorKeys, TrainingArguments):
    """The `args` of `TextMotionEncoderTrainer`: transformers' `TrainingArguments`, and our keys."""

    validation_metrics = {"loss": LOWER} | _R_PRECISIONS


@dataclass
class LMKeys(MirrorKeys, BestCheckpointKeys):
    """The keys of every trainer of a `MotionLM`."""

    task: str = key(
        T2M,
        "What the model learns: text to motion (`t2m`), or motion to text (`m2t`), which is captioning.",
        choices=[T2M, M2T],
    )
    validation_repeats: int = key(
        1, "Number of motions that are sampled for each validation clip, to measure FID and R-precision.", least=1
    )
    duration_share: float = key(
        0.0,
        "Share of the prompts that state how long the motion must last. In RL, this and the other two shares need a "
        "model whose supervised stage had them.",
        least=0,
    )
    infill_share: float = key(
        0.0,
        "Share of the examples that are a part of a clip, with the three codes that follow it in the prompt. They "
        "teach the model to lead into a given motion. Supervised training also needs `duration_share`.",
        least=0,
    )
    continuation_share: float = key(
        0.0,
        "Share of the examples that begin with four codes of another clip. They teach the model to change from one "
        "action to the next. Supervised training also needs `duration_share`, and RL does not use this for a model "
        "that reasons.",
        least=0,
    )

    def check_request_shares(self) -> None:
        for name in ("duration_share", "infill_share", "continuation_share"):
            if getattr(self, name) and self.task == M2T:
                raise ValueError(f"`{name}` is for text to motion. Remove it.")
        if self.duration_share > 1 or self.infill_share + self.continuation_share >= 1:
            raise ValueError("`duration_share` is at most 1, and `infill_share` plus `continuation_share` under 1.")


@dataclass
class MotionSFTConfig(LMKeys, WeightedSFTConfig):
    """The `args` of `MotionSFTTrainer`: the keys of `WeightedSFTConfig`, and those of a motion model.

    If it validates, training ends with its best checkpoint by `fid`, or for captioning by `cider`, unless
    `metric_for_best_model` names another. The loss is a poor guide: with few clips it rises on validation while the
    samples improve. Packing, `padding_free` and label smoothing are refused.
    """

    prompt_template: str = key(
        "",
        "The text of the prompt. It must contain `{caption}`, or `{motion}` for captioning, and by default it is only "
        "that. Control tokens count as tokens in the template, but as plain text in a caption.",
    )
    token_learning_rate: float | None = key(
        None, "The learning rate of the added tokens' embeddings. By default, it is `learning_rate`.", least=0
    )
    disable_dropout: bool = key(False, "Whether to turn off the base model's dropout. The adapter's dropout stays.")
    code_dropout: float = key(
        0.0,
        "Share of the motion codes in the model's input that are swapped for random ones, so that it must rely on the "
        "caption. Let it fall with `final_code_dropout`, or samples freeze and run on.",
        least=0,
    )
    final_code_dropout: float | None = key(
        None, "If set, `code_dropout` moves linearly to this value during the second half of training.", least=0
    )
    caption_dropout: float = key(
        0.0, "Share of the examples whose caption is left out. Classifier-free guidance needs some.", least=0
    )
    guidance_scale: float | None = key(
        None,
        "The scale of classifier-free guidance that is saved as the model's default. Above 1, each token is pushed "
        "away from what the model writes for an empty caption, and with a fixed scale of 2 away from the caption with "
        "left and right swapped. That takes two or three passes for each token, and needs `caption_dropout`. RL and "
        "plain PEFT sample without guidance.",
        least=0,
    )
    crops: int = key(
        1,
        "Number of times that each clip is encoded. Each time starts one frame later, which gives other codes.",
        choices=[1, 2, 3, 4],
    )
    reasoning: str | None = key(
        None,
        "A JSONL file of chains of thought, which takes the place of the training split, or `templated` to describe "
        "the run's own clips by rules. With a file, the validation clips have no reasoning, so `eval_loss` covers "
        "only their answers.",
    )
    reasoning_weight: float = key(
        1.0, "Weight of the loss on the reasoning, up to and including the tags that open the answer.", least=0
    )
    answer_weight: float = key(1.0, "Weight of the loss on the answer, which is the motion or the caption.", least=0)
    refinement_share: float = key(
        0.0,
        "Share of the prompts that hold a draft to improve, which is the reasoning less some of its sentences. A "
        "small model needs these to make sense of Chain-of-Motion's later rounds.",
        least=0,
    )
    max_reasoning_length: int = key(
        144, "The most tokens that the reasoning may have. Longer reasoning in the data is an error.", least=1
    )
    max_caption_length: int = key(
        96, "For captioning, the most tokens that a caption may have. A longer one in the data is an error.", least=1
    )
    text_vocabulary: str = key(
        "all",
        "The tokens that captions and reasoning may be written in: `all` of the base model's, or only those `seen` in "
        "the training text, which lets the LM head skip the rest.",
        choices=["all", "seen"],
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
    rewording_share: float = key(
        0.0,
        "Share of the English training captions that get another subject, such as 'she', and may keep only one of "
        "their steps. RL needs no motion for a prompt, so it can learn from wordings that the data lacks.",
        least=0,
    )
    max_completion_length: int = key(
        MAX_COMPLETION_LENGTH,
        "The most tokens in a completion. The trainer raises it to fit the longest that the model may write.",
        least=MAX_COMPLETION_LENGTH,
    )
    disable_dropout: bool = key(True, "Whether to turn off dropout, which would add noise to the KL term.")
    loss_type: str = key("dapo", "Which of TRL's policy losses is used.", choices=LOSS_TYPES)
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
    """The `args` of `MotionGRPOTrainer`: the keys of our `GRPOConfig`, and those of a motion model.

    `costs` takes `foot_skating` or `module:function`. `reference_adapter` may be a checkpoint, a model or a run, and by
    default the reference is the model that training starts from. The best checkpoint is picked as for
    `MotionSFTConfig`. vLLM, continuous batching, `generation_kwargs` and `sync_ref_model` are refused.

    Our small recipes set `scale_rewards: batch`. MoRL z-scores each reward within its group, which is
    `reward_normalization: [group, ...]`. A waving figure's still feet then count as much as a walker's sliding ones,
    and foot skating barely fell.
    """


@dataclass
class MotionPPOConfig(RLKeys, PPOConfig):
    """The `args` of `MotionPPOTrainer`: the keys of our `PPOConfig`, and those that `MotionGRPOConfig` adds."""


@dataclass
class VQVAEModelKeys:
    """The keys that shape the VQ-VAE. In Python, they are arguments of `MotionVQVAE.from_clips`."""

    hidden_size: int = key(512, "Number of channels in the convolutions.", least=1)
    codebook_size: int = key(
        512, "Number of codes in the codebook. Each becomes a token of the language model.", least=2
    )
    codebook_dim: int = key(512, "The size of each code's vector.", least=1)
    ema_decay: float = key(
        0.99, "The decay of the exponential moving averages by which the codes follow the encoder.", least=0
    )
    reset_below: float = key(
        1.0,
        "A code is replaced by one of the encoder's outputs when its average number of uses in a batch falls under "
        "this. Lower it if a batch has fewer vectors than the codebook has codes.",
        least=0,
    )
    position_weight: float = key(0.5, "Weight of an extra loss on the joints' positions.", least=0)
    commitment_weight: float = key(
        0.02, "Weight of the commitment loss, which keeps the encoder's outputs near their codes.", least=0
    )
    feat_bias: float = key(
        5.0,
        "The features of the root and of the foot contacts are scaled up by this factor, so they count for more in "
        "the loss.",
        least=1e-3,
    )

    @property
    def model_settings(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(VQVAEModelKeys)}


@dataclass
class VQVAEStageConfig(VQVAEModelKeys, MotionVQVAETrainingConfig):
    """The stage `vqvae`, which learns to turn every four frames into one code, and back."""

    pretrained: str | None = key(
        None, "A checkpoint of T2M-GPT's VQ-VAE, such as `net_last.pth`. It is imported, and the stage trains nothing."
    )
    meta: str | None = key(None, _META)

    @property
    def published_paths(self) -> list[Any]:
        return [name and Path(name) for name in (self.pretrained, self.meta)]


@dataclass
class EncoderStageConfig(TextMotionEncoderTrainingConfig):
    """The keys of a stage that learns to match captions and motions.

    In Python, those that shape the model are arguments of `TextMotionEncoder.from_clips`.
    """

    architecture: str = key("convolutional", _TOWERS, choices=_ARCHITECTURES)
    hidden_size: int = key(128, "The width of the text tower and of the motion tower.", least=1)
    embedding_size: int = key(
        32, "The size of the embeddings. FID is mostly noise unless the test clips far outnumber it.", least=1
    )
    contrastive_temperature: float = key(
        0.1, "The temperature by which the contrastive loss (InfoNCE) divides cosines.", least=1e-6
    )
    feature_noise: float = key(
        0.1,
        "The standard deviation of a random offset that training adds to a clip's normalised features, so that a clip "
        "is not recognised by its exact pose.",
        least=0,
    )
    text_model: str | None = key(
        None,
        "A pretrained sentence model that reads the captions, so that the encoder knows words that the training "
        "captions never use. It stays frozen, is saved by name only, and is loaded again wherever the encoder is. "
        "Without one, the encoder learns its words from the training captions.",
    )
    crop_share: float = key(
        0.0, "The largest share of a clip that training cuts from its ends at random. It needs `text_model`.", least=0
    )
    dropout: float = key(0.1, "The dropout in both towers. It needs `text_model`.", least=0)
    side_weight: float = key(
        0.0,
        "Weight of a loss that makes a clip fit its caption better than the same caption with left and right swapped. "
        "To a sentence model the two are nearly the same, and R-precision hardly notices a swap. It needs "
        "`text_model`.",
        least=0,
    )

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
    """The stage `evaluator`, which trains the encoder that FID and R-precision are measured with."""

    pretrained: str | None = key(
        None,
        "The checkpoint `finest.tar` of HumanML3D's or KIT-ML's published evaluator. It is imported, and the stage "
        "trains nothing.",
    )
    glove: str | None = key(
        None, "The folder of the published evaluator's word vectors. By default, they are sought near `pretrained`."
    )
    meta: str | None = key(None, _META)

    @property
    def published_paths(self) -> list[Any]:
        return [name and Path(name) for name in (self.pretrained, self.glove, self.meta)]


@dataclass
class RewardEncoderStageConfig(EncoderStageConfig):
    """The stage `reward_encoder`, which trains the encoder behind the rewards `consistency` and `sides`.

    It has other layers and another seed than the evaluator, so that RL cannot tune a policy to its judge.
    """

    architecture: str = key("recurrent", _TOWERS, choices=_ARCHITECTURES)


@dataclass
class SFTStageConfig(MotionSFTConfig):
    """The stages `sft` and `t2m_sft`, which train the added tokens' embeddings and a LoRA adapter on the clips.

    A recipe that teaches both tasks learns text to motion in `t2m_sft` and optionally `t2m_grpo`, and then captioning
    in `sft` and `grpo`.
    """

    start_from: str | None = key(
        None,
        "A trained motion model to go on from, as a run folder, a model folder or a Hub id. It brings its VQ-VAE and "
        "its encoders, so the recipe needs no stage before this one.",
    )
    model_name_or_path: str = key(
        "distilbert/distilgpt2",
        "The causal language model to start from, as a Hub id or a folder. `untrained` is a tiny model with random "
        "weights, which needs no download.",
    )
    num_hidden_layers: int | None = key(
        None,
        "If set, only this many of the base model's lowest layers are kept, and they are saved in the model's folder. "
        "On a CPU, a small model that sees more examples does better than a larger one.",
        least=1,
    )
    dtype: str = key(
        "float32", "The data type of the base model's weights.", choices=["float32", "bfloat16", "float16"]
    )
    lora_r: int = key(64, "The rank of the LoRA adapter.", least=1)
    lora_alpha: int = key(64, "LoRA's alpha. The adapter's output is scaled by this over `lora_r`.", least=1)
    lora_dropout: float = key(0.0, "The dropout on the LoRA adapter's input.", least=0)
    lora_target_modules: list[str] | str = key(
        "all-linear", "The layers that get a LoRA adapter, as in PEFT: a list of names, a pattern, or `all-linear`."
    )
    new_adapter: bool = key(
        False,
        "When the stage goes on from a motion model, whether to start a LoRA adapter from zero, with `lora_r` and the "
        "like, and keep only the added tokens. That is MoRL's way to teach captioning, but it keeps less of what was "
        "learned than a copy of the model's adapter does.",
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
    """The stages `grpo` and `t2m_grpo`, which improve the supervised model on its own samples."""


@dataclass
class PPOStageConfig(RLStageKeys, MotionPPOConfig):
    """The stage `ppo`, which a recipe can have in place of `grpo`."""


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
    """A recipe's `evaluation` section, whose keys are also flags of `hf-rlft evaluate`."""

    task: str | None = key(
        None,
        "The task to measure, of a model that has learned both. By default, it is the one that was trained last.",
        choices=[T2M, M2T],
    )
    repeats: int = key(
        3, "Number of motions that are sampled for each clip, going through its captions in turn.", least=1
    )
    temperature: float = key(1.0, "Motions are sampled at this temperature. 0 takes the likeliest token.", least=0)
    guidance_scale: float | None = key(None, GUIDANCE_HELP, least=0)
    tuning_temperatures: list[float] = key(
        [],
        "Temperatures to try on the validation split. The row `sft_tuned` is then the supervised model under the "
        "sampler with the best top-3 R-precision, so that RL has more than a default to beat, and the RL model's row "
        "gains `r_precision_top3_over_sft_tuned`.",
    )
    tuning_guidance_scales: list[float] = key(
        [], "Guidance scales to try for the row `sft_tuned`, each with every one of `tuning_temperatures`."
    )
    tuning_repeats: int = key(
        2, "Number of motions that each sampler under trial makes for a validation clip.", least=1
    )
    caption_temperature: float = key(
        0.0, "Captions are sampled at this temperature. 0 takes the likeliest token.", least=0
    )
    multimodality_captions: int = key(100, "Number of captions on which `multimodality` is measured.", least=1)
    multimodality_samples: int = key(
        30, "Number of motions that `multimodality` compares for each of those captions.", least=2
    )
    batch_size: int = key(256, "Number of motions or captions that are sampled at once.", least=1)
    bertscore_model: str = key(
        BERTScore.DEFAULT, "The model behind the BERTScore of captions. An empty name leaves that metric out."
    )
    bertscore_layer: int | None = key(
        None, "The layer whose hidden states BERTScore compares. By default, the layer that its paper chose.", least=0
    )
    bertscore_baseline: float = key(0.0, "The raw BERTScore that is rescaled to 0, while 1 stays 1.")

    def __post_init__(self) -> None:
        if min([*self.tuning_temperatures, *self.tuning_guidance_scales], default=0) < 0:
            raise ValueError("`tuning_temperatures` and `tuning_guidance_scales` must be 0 or more.")
        super().__post_init__()

    @property
    def tunes_sampler(self) -> bool:
        return bool(self.tuning_temperatures or self.tuning_guidance_scales)
