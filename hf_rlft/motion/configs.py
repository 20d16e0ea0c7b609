"""The keys of each stage of a motion recipe, beside those of transformers and TRL."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from transformers import TrainingArguments

from hf_rlft.errors import suggest
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.modeling.language import MAX_COMPLETION_LENGTH
from hf_rlft.motion.rewards import BUILT_IN
from hf_rlft.runs.configs import import_function
from hf_rlft.trainers.grpo_config import GRPOConfig
from hf_rlft.trainers.sft_config import WeightedSFTConfig

_LOSS_TYPES = ["grpo", "dapo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
_R_PRECISIONS = [f"r_precision_top{rank}" for rank in (1, 2, 3)]
_OF_SAMPLES = ["fid", "loss", "foot_skating", "matching_score", *_R_PRECISIONS]
_LOWER_IS_BETTER = ("fid", "loss", "foot_skating", "matching_score", "reconstruction_error")


def _key(default: Any, help: str, **metadata: Any) -> Any:
    if isinstance(default, list):
        return field(default_factory=lambda: list(default), metadata={"help": help, **metadata})
    return field(default=default, metadata={"help": help, **metadata})


@dataclass
class VQVAEStageConfig(TrainingArguments):
    hidden_size: int = _key(512, "Width of the convolutions.", least=1)
    codebook_size: int = _key(512, "Number of codes.", least=2)
    codebook_dim: int = _key(512, "Size of each code's vector.", least=1)
    ema_decay: float = _key(0.99, "Decay of the codebook's moving averages.", least=0)
    reset_below: float = _key(1.0, "A code used less than this often in a batch, on average, is replaced.", least=0)
    position_weight: float = _key(0.5, "Weight of the extra loss on joint positions.", least=0)
    commitment_weight: float = _key(0.02, "Weight of the loss that keeps the encoder near its codes.", least=0)
    feat_bias: float = _key(5.0, "How much more the root's and the contacts' columns count.", least=1e-3)
    window_size: int = _key(64, "Frames in a training window: a multiple of 4.", least=FRAMES_PER_CODE)

    def __post_init__(self) -> None:
        if self.window_size % FRAMES_PER_CODE:
            raise ValueError(f"`window_size` must be a multiple of {FRAMES_PER_CODE}, but is {self.window_size}.")
        _check_metric(self, ["loss", "reconstruction_error", "codebook_use"])
        super().__post_init__()


@dataclass
class EncoderStageConfig(TrainingArguments):
    architecture: str = _key("convolutional", "The kind of both towers.", choices=["convolutional", "recurrent"])
    hidden_size: int = _key(128, "Width of both towers.", least=1)
    embedding_size: int = _key(32, "Keep it well under the number of test clips, or FID is mostly noise.", least=1)
    contrastive_temperature: float = _key(0.1, "Of the InfoNCE loss.", least=1e-6)
    feature_noise: float = _key(0.1, "Std of an offset added to a clip's normalised features in training.", least=0)

    def __post_init__(self) -> None:
        _check_metric(self, ["loss", *_R_PRECISIONS])
        super().__post_init__()


@dataclass
class RewardEncoderStageConfig(EncoderStageConfig):
    architecture: str = _key("recurrent", "The kind of both towers.", choices=["convolutional", "recurrent"])


@dataclass
class SFTStageConfig(WeightedSFTConfig):
    model_name_or_path: str = _key("distilbert/distilgpt2", "A causal LM, or `untrained` for a tiny random one.")
    dtype: str = _key("float32", "Of the base model's weights.", choices=["float32", "bfloat16", "float16"])
    prompt_template: str = _key("{caption}", "Text around `{caption}`. `<Motion>` follows it.")
    lora_r: int = _key(64, "Rank of the adapter.", least=1)
    lora_alpha: int = _key(64, "The adapter is scaled by this over its rank.", least=1)
    lora_dropout: float = _key(0.0, "Dropout on the adapter's input.", least=0)
    lora_target_modules: list[str] | str = _key("all-linear", "The layers that get an adapter.")
    disable_dropout: bool = _key(False, "Whether to turn off the base model's own dropout.")
    validation_repeats: int = _key(1, "Motions sampled for each validation clip, for `eval_fid`.", least=1)
    load_best_model_at_end: bool | None = _key(None, "On if the stage validates; the best is then by `eval_fid`.")
    save_strategy: str | None = _key(None, "By default, as the stage validates.")
    save_steps: float | None = _key(None, "By default, `eval_steps`.")
    max_length: int | None = _key(None, "Unset, since a motion that is cut short would teach the model not to end.")

    def __post_init__(self) -> None:
        if self.packing or self.padding_free or self.label_smoothing_factor or self.max_length:
            raise ValueError("the motion grammar rules out packing, `padding_free`, label smoothing and `max_length`.")
        if "{caption}" not in self.prompt_template:
            raise ValueError("`prompt_template` must hold `{caption}`.")
        with _keeping_the_best(self, [*_OF_SAMPLES, "mean_token_accuracy"]):
            super().__post_init__()


@dataclass
class GRPOStageConfig(GRPOConfig):
    reward_funcs: list[str] = _key(["format", "consistency", "foot"], "Built-in names, or `module:function`.")
    validation_repeats: int = _key(1, "Motions sampled for each validation clip, for `eval_fid`.", least=1)
    load_best_model_at_end: bool | None = _key(None, "On if the stage validates; the best is then by `eval_fid`.")
    save_strategy: str | None = _key(None, "By default, as the stage validates.")
    save_steps: float | None = _key(None, "By default, `eval_steps`.")
    max_completion_length: int = _key(MAX_COMPLETION_LENGTH, "The grammar's longest.", least=MAX_COMPLETION_LENGTH)
    disable_dropout: bool = _key(True, "Dropout would make the policy differ from its reference at step 0.")
    loss_type: str = _key("dapo", "TRL's normalisation of the loss.", choices=_LOSS_TYPES)
    temperature: float = _key(1.0, "Of the rollouts.", least=1e-3)

    def __post_init__(self) -> None:
        if self.use_vllm or self.use_transformers_continuous_batching or self.generation_kwargs:
            raise ValueError("the motion grammar rules out vLLM, continuous batching and `generation_kwargs`.")
        if self.sync_ref_model:
            raise ValueError("`sync_ref_model` needs full fine-tuning, but a motion model trains an adapter.")
        for name in self.reward_funcs:
            if ":" in name:
                import_function(name)
            elif name not in BUILT_IN:
                raise ValueError(f"`reward_funcs` has no reward '{name}'. {suggest(name, BUILT_IN)}")
        if not self.reward_funcs or len(self.reward_weights or self.reward_funcs) != len(self.reward_funcs):
            raise ValueError("Name some `reward_funcs`, and give each one of the `reward_weights`.")
        means = [f"rewards/{name.rpartition(':')[2]}/mean" for name in self.reward_funcs]
        with _keeping_the_best(self, [*_OF_SAMPLES, "reward", *means]):
            super().__post_init__()


@dataclass
class EvaluationConfig:
    repeats: int = _key(3, "Motions sampled for each clip, each from the next of its captions.", least=1)
    temperature: float = _key(1.0, "Of sampling. 0 takes the likeliest token each time.", least=0)
    multimodality_captions: int = _key(100, "Captions that multimodality is measured on.", least=1)
    multimodality_samples: int = _key(30, "Motions sampled for each of those captions.", least=2)
    batch_size: int = _key(256, "Motions sampled at once.", least=1)


def _check_metric(config: Any, known: list[str]) -> None:
    if config.metric_for_best_model is not None:
        if (metric := config.metric_for_best_model.removeprefix("eval_")) not in known:
            raise ValueError(f"`metric_for_best_model` is '{metric}'. {suggest(metric, known)}")
        if config.greater_is_better is None:
            config.greater_is_better = metric not in _LOWER_IS_BETTER


@contextmanager
def _keeping_the_best(config: Any, metrics: list[str]) -> Iterator[None]:
    """Around `__post_init__`: a stage that validates saves at each validation, and ends with its best checkpoint."""
    validates = config.eval_strategy != "no"
    keeps_best = validates and config.load_best_model_at_end is not False
    # Hidden from transformers' check, which would forbid saving more often than validating.
    config.load_best_model_at_end = False
    config.save_strategy = config.save_strategy or (config.eval_strategy if validates else "steps")
    interval = config.eval_steps or config.logging_steps
    config.save_steps = config.save_steps or (interval if validates else 500)
    if keeps_best:
        config.metric_for_best_model = config.metric_for_best_model or "fid"
        misses_some = config.eval_strategy == "steps" and interval % config.save_steps
        if config.save_strategy != config.eval_strategy or misses_some:
            raise ValueError(
                "to keep the best checkpoint, `save_strategy` must be `eval_strategy`, and `save_steps` must divide "
                "`eval_steps`. Change them, or set `load_best_model_at_end: false`."
            )
    _check_metric(config, metrics)
    yield
    config.load_best_model_at_end = keeps_best
