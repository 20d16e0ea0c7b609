"""The keys of each stage of a summarization recipe, beside those of transformers and TRL."""

from contextlib import nullcontext
from dataclasses import dataclass

from transformers import Seq2SeqTrainingArguments

from hf_rlft.compat.trl import allowing_one_generation
from hf_rlft.errors import suggest
from hf_rlft.runs.keys import HIGHER, LOSS_TYPES, LOWER, BestCheckpointKeys, keeping_the_best, key
from hf_rlft.runs.scorers import ScorerKeys
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.summarization.controls import LENGTH, LENGTH_BIN, NAMES
from hf_rlft.summarization.rewards import COSTS, REWARDS
from hf_rlft.trainers.configs import GRPOConfig

_OF_SUMMARIES = {"control_accuracy": HIGHER, "rouge_l": HIGHER, "repeated_trigrams": LOWER}


@dataclass
class SharedKeys(BestCheckpointKeys):
    freeze_embeddings: bool = key(False, "Whether the token embeddings and the head stay as they are.")
    frozen_layers: int = key(0, "How many of the lowest layers of each stack stay as they are.", least=0)
    countdown_learning_rate: float = key(0.03, "Of the countdown's weights, which start from zero.", least=0)
    validation_examples: int = key(200, "The most documents that each validation summarizes.", least=1)
    omit_share: float = key(0.05, "How often each control is left out of a request, so that a user can.", least=0)


@dataclass
class SFTStageConfig(SharedKeys, Seq2SeqTrainingArguments):
    model_name_or_path: str = key("google/flan-t5-small", "An encoder-decoder, a causal LM, or `untrained`.")
    dtype: str = key("float32", "Of the model's weights.", choices=["float32", "bfloat16", "float16"])
    lora_r: int = key(0, "Rank of an adapter. 0 trains the model itself.", least=0)
    lora_alpha: int = key(32, "The adapter is scaled by this over its rank.", least=1)
    disable_dropout: bool = key(False, "Whether to turn off the model's own dropout.")
    controls: list[str] = key([LENGTH_BIN], f"Any of {', '.join(NAMES)}. Lengths are in words.")
    request_input: str = key(
        "countdown", "Text alone, or a countdown in the decoder too.", choices=["countdown", "prefix"]
    )
    length_bins: int = key(4, "Of about equal share in the training split.", least=2)
    length_edges: list[int] = key([], "In words, in place of `length_bins`. An edge belongs to the bin below it.")
    length_targets: list[int] = key([], "For each bin, the words that a countdown aims for. By default, its median.")
    abstractiveness_bins: int = key(3, "Of about equal share in the training split.", least=2)
    density_edges: list[float] = key([], "Fragment densities, in place of `abstractiveness_bins`.")
    max_source_length: int = key(512, "Tokens of a prompt. A longer document is cut.", least=32)
    max_summary_length: int = key(
        128, "Tokens of a summary. A longer reference is cut, and teaches no ending.", least=4
    )
    remove_unused_columns: bool = key(False, "The stage makes only the columns that it needs.", choices=[False])
    prediction_loss_only: bool = key(True, "Validation measures summaries its own way.", choices=[True])

    def __post_init__(self) -> None:
        for name in set(self.controls) - set(NAMES):
            raise ValueError(f"`controls` has no control '{name}'. {suggest(name, NAMES)}")
        if not self.controls or {LENGTH, LENGTH_BIN} <= set(self.controls):
            raise ValueError(f"name some `controls`, and of `{LENGTH}` and `{LENGTH_BIN}` only one.")
        for edges in (self.length_edges, self.density_edges):
            if list(edges) != sorted(set(edges)) or min(edges, default=1) <= 0:
                raise ValueError(f"the edges {edges} must be above 0, and rise.")
        if self.dtype != "float32" and not self.lora_r:
            raise ValueError(
                "small steps round away in half-precision weights. Set `lora_r`, or use `bf16: true` instead."
            )
        if self.label_smoothing_factor or self.predict_with_generate:
            raise ValueError("`label_smoothing_factor` and `predict_with_generate` do not apply to this stage.")
        with keeping_the_best(self, {"loss": LOWER, **_OF_SUMMARIES}):
            super().__post_init__()


@dataclass
class ConstrainedStageConfig(SharedKeys, ScorerKeys, GRPOConfig):
    reward_funcs: list[str] = key(["rouge_l"], "`rouge_l`, `bertscore` or `module:function`.")
    countdown_learning_rate: float = key(0.0, "Of the countdown's weights.", least=0)
    num_generations: int = key(8, "Summaries of each document. The greedy baseline needs only one.", least=1)
    baseline: str = key("group", "The group's mean, or the greedy summary's reward.", choices=["group", "greedy"])
    requests: str = key(
        "random", "Drawn at random, or those that the references obey.", choices=["random", "reference"]
    )
    likelihood_weight: float = key(0.0, "γ in (1 − γ) · policy loss + γ · the references' likelihood loss.", least=0)
    token_blame: float = key(0.0, "Added to a cost's z-score at the very token that causes it.", least=0)
    max_completion_length: int | None = key(None, "By default, the `max_summary_length` of `sft`.", least=4)
    loss_type: str = key("dapo", "TRL's normalisation of the loss.", choices=LOSS_TYPES)
    temperature: float = key(1.0, "Of the rollouts.", least=1e-3)
    disable_dropout: bool = key(True, "The policy that is scored must be the one that was sampled.", choices=[True])

    def __post_init__(self) -> None:
        if self.use_vllm or self.use_transformers_continuous_batching or self.sync_ref_model:
            raise ValueError("this stage does not take vLLM, continuous batching or `sync_ref_model`.")
        if self.likelihood_weight > 1:
            raise ValueError("`likelihood_weight` must be at most 1.")
        if self.baseline == "greedy" and self.reward_normalization:
            raise ValueError("`reward_normalization` needs the group baseline.")
        self.check_scorers(REWARDS, COSTS)
        one_is_enough = allowing_one_generation(self) if self.baseline == "greedy" else nullcontext()
        with keeping_the_best(self, _OF_SUMMARIES | self.reward_metrics()), one_is_enough:
            super().__post_init__()


@dataclass
class EvaluationConfig(UserScoreKeys):
    max_examples: int | None = key(None, "Measure only this many documents, picked at random.", least=1)
    num_beams: int = key(1, "Only for a model with no countdown.", least=1)
    batch_size: int = key(32, "Summaries written at once.", least=1)


@dataclass
class GenerateConfig:
    length: int | None = key(None, "In words.", least=1)
    length_bin: int | None = key(None, "From 0, the shortest.")
    abstractiveness: int | None = key(None, "From 0, which copies most.")
    entities: list[str] | str = key([], "Names to mention: a list, or text with commas between them.")
    style: str | int | None = key(None, "One of the training data's labels.")
    temperature: float = key(0.0, "0 takes the likeliest token each time.", least=0)
    num_beams: int = key(1, "Only for a model with no countdown.", least=1)
    batch_size: int = key(32, "Summaries written at once.", least=1)
