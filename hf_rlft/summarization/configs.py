"""The settings of the model, of each trainer, of the evaluation and of `generate`."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import Seq2SeqTrainingArguments

from hf_rlft.compat.trl import allowing_one_generation
from hf_rlft.errors import InputError, prefixed, suggest
from hf_rlft.models.pretrained import lm_config
from hf_rlft.rewards.text_models import entailment_label
from hf_rlft.runs.keys import HIGHER, LOSS_TYPES, LOWER, BestCheckpointKeys, key
from hf_rlft.runs.scorers import ScorerKeys
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.summarization.data.controls import (
    ABSTRACTIVENESS,
    ENTITIES,
    LENGTH,
    LENGTH_BIN,
    NAMES,
    STYLE,
    UNITS,
    WORDS,
    Controls,
)
from hf_rlft.summarization.rewards.scorers import CONTROL_OF, COSTS, REWARDS
from hf_rlft.tokens.text import UNTRAINED, load_tokenizer
from hf_rlft.trainers.configs import GRPOConfig, check_batch_fills

_OF_SUMMARIES = {"control_accuracy": HIGHER, "rouge_l": HIGHER, "repeated_trigrams": LOWER, "filler": LOWER}
_BEAMS = "Beam search keeps this many beams. More than 1 needs a model trained with `request_input: prefix`."
_BATCH = "This many summaries are written at once."


@dataclass
class SummarizerConfig:
    """The options of `Summarizer.from_data`, which a recipe gives under `sft`.

    A *control* is something that a request can ask of a summary. A *bin* is a range of lengths, or of amounts of
    copying. An edge between two bins belongs to the bin below it.

    The default `prompt_template` depends on the model:

    | model | template |
    |---|---|
    | An encoder-decoder | `{request} Summarize: {document}` |
    | A causal LM | `{document}`, a line break, and `{request} TL;DR:` |
    | A causal LM with a chat template | `{document}`, an empty line, and `Summarize the text above. {request}` |

    `{request}` becomes text such as `Words: 8. Mention: Ada.` To word the request yourself, use `{length}`,
    `{abstractiveness}`, `{style}` and `{entities}`. A control that a request leaves out is written as `any`, and the
    controls that a template does not place go at its start. A countdown reads the request out of the prompt, so
    `{request}`, `{length}` and `{abstractiveness}` must each stand before or after all of `{document}`, `{style}` and
    `{entities}`.

    Under a chat template, the prompt is the user's message, and a summary ends with the token that ends a turn. A model
    that can reason first is asked not to. The chat template's text is saved as it was when the model was made.
    """

    model_name_or_path: str = key(
        "google/flan-t5-small",
        "The base model is an encoder-decoder, a causal LM, or `untrained` for a tiny T5. Its tokenizer must know the "
        "script of the summaries, and a warning says when many of their tokens are unknown to it.",
    )
    dtype: str = key(
        "float32",
        "The model's weights have this type. Half precision needs `lora_r`.",
        choices=["float32", "bfloat16", "float16"],
    )
    lora_r: int = key(0, "A LoRA adapter of this rank is trained. At 0, the whole model is trained.", least=0)
    lora_alpha: int = key(32, "The adapter is scaled by this number over its rank.", least=1)
    disable_dropout: bool = key(False, "The base model's dropout is turned off if this is true.")
    controls: list[str] = key(
        [LENGTH_BIN],
        "A request can set these controls, out of `length_bin`, `length`, `abstractiveness`, `entities` and `style`. "
        "With an empty list the model just summarizes: it has no countdown and no `control_accuracy`, and RL keeps "
        "its last checkpoint unless you set `metric_for_best_model` or `load_best_model_at_end`.",
    )
    length_unit: str = key(
        WORDS,
        "Requests, bins, costs and the countdown count a summary's length in this unit. `Controls` defines each unit.",
        choices=UNITS,
    )
    prompt_template: str | None = key(
        None,
        "This is the prompt, with `{document}`, and with `{request}` or any of `{length}`, `{abstractiveness}`, "
        "`{style}` and `{entities}`.",
    )
    system_prompt: str | None = key(None, "This is the system message. It needs a model with a chat template.")
    use_chat_template: bool = key(True, "A causal LM's chat template is used, if it has one and this is true.")
    request_input: str = key(
        "countdown",
        "With `prefix`, a request is only text in the prompt, and the result is a plain transformers model or PEFT "
        "adapter. With `countdown`, the decoder's input also carries how much of the length is left, and a vector for "
        "the abstractiveness. A short run learns far more from a countdown, but its model needs hf-rlft to decode, "
        "and cannot use beams. Either way, the model ends each summary itself.",
        choices=["countdown", "prefix"],
    )
    length_bins: int = key(
        4, "Lengths are cut into this many bins, with about equal shares of the training summaries.", least=2
    )
    length_edges: list[int] = key([], "These rising lengths end the length bins, in place of `length_bins`.")
    length_targets: list[int] = key(
        [], "A countdown aims for these lengths, one in each bin. The default is each bin's median."
    )
    supported_length_quantile: float | None = key(
        None,
        "If this is set, such as to 0.9, a document is asked for no more than this quantile of the reference lengths "
        "among training documents of about its size, counted before any cut. In RL and in the evaluation, a longer "
        "request gives way to a supported one, drawn evenly, and the shortest is always allowed. Long requests are "
        "then rarer, so a model that ignores requests scores above 1 / bins, and the results add metrics that end in "
        "`_any_length`. A user who asks for more gets a summary and a warning.",
    )
    abstractiveness_bins: int = key(
        3, "Abstractiveness has this many levels, with about equal shares of the training summaries.", least=2
    )
    density_edges: list[float] = key(
        [],
        "These rising densities of copied fragments part the levels of abstractiveness, in place of "
        "`abstractiveness_bins`. The density is the sum of the squared lengths of a summary's copied runs of words, "
        "over its length.",
    )
    copy_gate: bool = key(
        False,
        "If this is true, a learned gate shifts the logits of words that would go on copying the document, of "
        "requested names that are still missing, and of the end token while a name is missing. It needs a countdown "
        "and the control `abstractiveness` or `entities`, learns at `countdown_learning_rate`, and freezes the "
        "embeddings and the head. It reads the text on the host, so sampling on a GPU waits for it at each token. It "
        "has not run under ZeRO-3 or FSDP.",
    )
    max_source_length: int = key(512, "A prompt has at most this many tokens. A longer document is cut.", least=32)
    max_summary_length: int = key(128, "A summary has at most this many tokens. A longer reference is cut.", least=4)

    def __post_init__(self) -> None:
        for name in set(self.controls) - set(NAMES):
            raise InputError(f"`controls` has no control '{name}'. {suggest(name, NAMES)}")
        if {LENGTH, LENGTH_BIN} <= set(self.controls):
            raise InputError(f"`controls` can have only one of `{LENGTH}` and `{LENGTH_BIN}`. Remove the other.")
        if self.supported_length_quantile is not None:
            if not 0 < self.supported_length_quantile <= 1:
                raise InputError("`supported_length_quantile` must be above 0 and at most 1. Try 0.9.")
            if not {LENGTH, LENGTH_BIN} & set(self.controls):
                raise InputError(
                    f"`supported_length_quantile` needs the control `{LENGTH}` or `{LENGTH_BIN}`. Add one."
                )
        if self.copy_gate and not (self.counts_down and {ABSTRACTIVENESS, ENTITIES} & set(self.controls)):
            raise InputError(
                f"`copy_gate` needs `request_input: countdown`, and the control `{ABSTRACTIVENESS}` or `{ENTITIES}`."
            )
        for edges in (self.length_edges, self.density_edges):
            if list(edges) != sorted(set(edges)) or min(edges, default=1) <= 0:
                raise InputError(f"the edges {edges} must be above 0, and rise.")
        if self.dtype != "float32" and not self.lora_r:
            raise InputError("small steps round away in half-precision weights. Set `lora_r`, or use `bf16: true`.")
        if self.model_name_or_path == UNTRAINED and self.lora_r:
            raise InputError("an untrained model has nothing to adapt. Set `lora_r` to 0.")

    @property
    def counts_down(self) -> bool:
        """Whether the model has a countdown."""
        return self.request_input == "countdown" and bool(self.controls)

    def check_base_model(self, section: str = "", max_completion_length: int | None = None) -> None:
        """Refuse a base model that could not work, without loading its weights. `section` begins each message."""
        if (name := self.model_name_or_path) == UNTRAINED:
            return
        config, setting = lm_config(name, encoder_decoders=True), f"{section}model_name_or_path"
        load_tokenizer(name, setting, needs_offsets=True)
        lengths = (self.max_source_length, max(self.max_summary_length, max_completion_length or 0))
        needed = max(lengths) if config.is_encoder_decoder else sum(lengths)
        if needed > (room := getattr(config, "max_position_embeddings", None) or needed):
            raise InputError(f"{setting}: '{name}' has {room} positions, not {needed}. Lower `max_source_length`.")


@dataclass
class SharedKeys(BestCheckpointKeys):
    """The keys that both stages take.

    What they freeze stays frozen in that `Summarizer`, until it is saved and opened again.
    """

    freeze_embeddings: bool = key(False, "The token embeddings and the head are frozen if this is true.")
    freeze_encoder: bool = key(False, "An encoder-decoder's whole encoder is frozen if this is true.")
    frozen_layers: int = key(
        0, "This many of the lowest layers are frozen, in the encoder and in the decoder.", least=0
    )
    content_weight: float = key(
        1.0,
        "In the loss on a reference, the first use of each telling word of the document has this weight, and other "
        "words have 1. A weight of 2 lessens padding, since greedy decoding prefers a stock phrase to any one of the "
        "many facts that could follow. `make_scorer` defines a telling word.",
        least=0,
    )
    countdown_learning_rate: float = key(
        0.03, "The countdown and the copy gate start from zero, and learn at this rate.", least=0
    )
    validation_examples: int = key(200, "Each validation summarizes at most this many documents.", least=1)
    omit_share: float = key(
        0.05,
        "Each control is left out of this share of the training requests, so that a user can leave it out too.",
        least=0,
    )

    def __post_init__(self: Any) -> None:
        self._names_metric, self._asks_for_best = bool(self.metric_for_best_model), bool(self.load_best_model_at_end)
        super().__post_init__()

    def settle_best_metric(self: Any, controls: Controls, section: str = "") -> None:
        """A model with no control to measure has no `control_accuracy`, which is the default in RL."""
        if set(controls.names) - {STYLE} or "control_accuracy" not in str(self.metric_for_best_model):
            return
        if self._names_metric:
            raise InputError(
                f"{section}metric_for_best_model: the model has no control that can be measured. Set it to `rouge_l`."
            )
        # The best ROUGE may come before the costs are met, so the last checkpoint is kept unless the user objects.
        self.metric_for_best_model, self.load_best_model_at_end = "rouge_l", self._asks_for_best


@dataclass
class SummarizationSFTConfig(SharedKeys, Seq2SeqTrainingArguments):
    """The config of `SummarizationSFTTrainer`.

    It also takes the keys of transformers' `Seq2SeqTrainingArguments`.
    """

    remove_unused_columns: bool = key(
        False, "This must stay false, since the trainer makes only the columns that it needs.", choices=[False]
    )
    prediction_loss_only: bool = key(
        True, "This must stay true, since validation writes summaries and needs no logits.", choices=[True]
    )
    validation_metrics = {"loss": LOWER} | _OF_SUMMARIES

    def __post_init__(self) -> None:
        if self.label_smoothing_factor or self.predict_with_generate:
            raise InputError("`label_smoothing_factor` and `predict_with_generate` do not apply to this trainer.")
        super().__post_init__()


@dataclass
class ConstrainedSummarizationConfig(SharedKeys, ScorerKeys, GRPOConfig):
    """The stage `constrained`, and the config of `ConstrainedSummarizationTrainer`.

    It also takes the keys of `hf_rlft.GRPOConfig`, except for vLLM, continuous batching and `sync_ref_model`.
    `hf_rlft.summarization.make_scorer` lists the built-in rewards and costs.
    """

    reward_funcs: list[str] = key(
        [],
        "Each reward is `rouge_l`, `bertscore` or your own `module:function`. If none is given, the reward is "
        "`rouge_l`.",
    )
    countdown_learning_rate: float = key(
        0.0, "The countdown and the copy gate learn at this rate. At 0, they stay as SFT left them.", least=0
    )
    num_generations: int = key(8, "Each document gets this many samples. The greedy baseline needs only 1.", least=1)
    advantage_baseline: str = key(
        "group",
        "With `group`, a sample's reward is compared with the mean of its document's samples. With `greedy`, it is "
        "compared with the greedy summary's, as in the paper.",
        choices=["group", "greedy"],
        formerly="baseline",
    )
    requests: str = key(
        "random",
        "With `random`, each document gets a request drawn at random. With `reference`, it gets the request that its "
        "reference obeys, as in the paper.",
        choices=["random", "reference"],
    )
    likelihood_weight: float = key(
        0.0,
        "This is γ in (1 − γ) · policy loss + γ · the SFT loss on the references. It keeps summaries close to the "
        "references.",
        least=0,
    )
    token_blame: float = key(
        0.0,
        "This much is added to a cost's z-score at the very token that causes the cost. Spread over a whole summary, "
        "the blame for one word is lost in noise. `ConstrainedSummarizationTrainer` says which tokens are blamed.",
        least=0,
    )
    max_reference_cost: float | None = key(
        None,
        "A cost is left out of training, with a warning, if its mean on a sample of the training references is above "
        "this. A model can avoid such a cost only by writing nonsense. It applies to `repeated_trigrams`, "
        "`repeated_words`, `unfinished`, `fragments`, `filler` and `stray_words`.",
        least=0,
    )
    max_completion_length: int | None = key(
        None,
        "A sampled summary has at most this many tokens. The default is the model's `max_summary_length`.",
        least=4,
    )
    loss_type: str = key(
        "dapo", "This picks TRL's policy loss, and how it is averaged over tokens.", choices=LOSS_TYPES
    )
    temperature: float = key(1.0, "Training samples its summaries at this temperature.", least=1e-3)
    disable_dropout: bool = key(
        True, "This must stay true, so that the policy that is scored is the one that was sampled.", choices=[True]
    )

    def __post_init__(self) -> None:
        is_greedy = self.advantage_baseline == "greedy"
        if self.use_vllm or self.use_transformers_continuous_batching or self.sync_ref_model:
            raise InputError("this trainer does not take vLLM, continuous batching or `sync_ref_model`.")
        if self.likelihood_weight > 1:
            raise InputError("`likelihood_weight` must be at least 0 and at most 1.")
        if is_greedy and self.reward_normalization:
            raise InputError("`reward_normalization` needs the group baseline.")
        (named := self.named_scorers()).check_scorers(REWARDS, COSTS)
        self.validation_metrics = _OF_SUMMARIES | named.reward_metrics()
        with allowing_one_generation(self) if is_greedy else nullcontext():
            super().__post_init__()

    def named_scorers(self, has_other_rewards: bool = False) -> ScorerKeys:
        """Return the rewards and costs that are named here, and `rouge_l` if there would be no reward."""
        names = self.reward_funcs or ([] if has_other_rewards else ["rouge_l"])
        return ScorerKeys(names, self.reward_options, self.costs)

    def check_fits(self, controls: Controls, has_adapter: bool, documents: int, section: str = "") -> None:
        """Refuse the settings that could not work with such a model, or with so few documents."""
        self.settle_best_metric(controls, section)
        for setting, reason in (
            ("frozen_layers", "PEFT thaws an adapter after each pass of its reference"),
            ("freeze_encoder", "PEFT thaws an adapter after each pass of its reference"),
            ("countdown_learning_rate", "an adapter's reference shares the countdown"),
        ):
            if self.beta and has_adapter and getattr(self, setting):
                raise InputError(f"{section}{setting}: {reason}. Leave out `{setting}`, or set `beta` to 0.")
        with prefixed(f"{section.rstrip('.') or 'RL'}:"):
            check_batch_fills(self, documents, "documents")
        for name in self.costs:
            if (control := CONTROL_OF.get(name)) and not controls.takes(control):
                raise InputError(
                    f"{section}costs: '{name}' needs the control `{control}`. Add it to `sft.controls`, or remove the "
                    "cost."
                )


@dataclass
class SFTStageConfig(SummarizerConfig, SummarizationSFTConfig):
    """The stage `sft`, which makes the model as well as training it.

    It takes the keys of `SummarizerConfig` and of `SummarizationSFTConfig`.
    """

    def __post_init__(self) -> None:
        SummarizerConfig.__post_init__(self)
        SummarizationSFTConfig.__post_init__(self)


@dataclass
class EvaluationConfig(UserScoreKeys):
    """A recipe's `evaluation`, and the flags of `hf-rlft evaluate`.

    Beside the stages, the results have two rows. `lead` is each document's first three sentences or turns. `reference`
    is the references themselves, each under the request that it obeys, so its accuracy and ROUGE are 1. It shows what
    `filler`, `fragments` and `unsupported` make of good summaries. The results' `tables` set the requested bins against
    those that were got, and each cost beside its limit.
    """

    max_examples: int | None = key(
        None, "At most this many documents are measured, picked at random. By default, all are.", least=1
    )
    num_beams: int = key(1, _BEAMS, least=1)
    batch_size: int = key(32, _BATCH, least=1)
    unsupported_model: str | None = key(
        None,
        "This NLI model gives the metric `unsupported`, which is otherwise left out, since it needs a download. It "
        "must not be the model of the cost `unsupported`, whose blind spots a policy can learn.",
    )
    unsupported_words: int | None = key(
        None,
        "The NLI model reads about this many words for each row of the results, which saves time, since it reads a "
        "document again for each sentence. Every row gets the same documents, picked at random, and the metric's `n` "
        "counts them.",
        least=1,
    )

    def check_judge(self, cost_model: str | None) -> None:
        """Refuse a model that cannot measure `unsupported`. `cost_model` is that of the cost, if there is the cost."""
        if (name := self.unsupported_model) is None:
            return
        load_tokenizer(name, "evaluation.unsupported_model", needs_offsets=True)
        entailment_label(name)
        if cost_model is not None and Path(name).resolve() == Path(cost_model).resolve():
            raise InputError(
                f"evaluation.unsupported_model: '{name}' is also the model of the cost `unsupported`, so the policy "
                "may learn its blind spots. Name another NLI model. The metric `cost_unsupported` gives this one's."
            )


@dataclass
class GenerateConfig:
    """The flags of `hf-rlft generate`, and the keywords of a loaded summarizer.

    A model takes only the controls that it was trained with, and any of them can be left out.
    """

    length: int | None = key(
        None, "The summary should be this long, in the model's `length_unit`, which is words by default.", least=1
    )
    length_bin: int | None = key(None, "The summary's length should be in this bin. Bin 0 is the shortest.")
    abstractiveness: int | None = key(None, "The summary should paraphrase at this level. Level 0 copies most.")
    entities: list[str] | str = key([], "The summary should mention these names: a list, or text with commas.")
    style: str | int | None = key(None, "The summary should have this style, which is a label of the training data.")
    temperature: float = key(0.0, "Tokens are sampled at this temperature. At 0, the likeliest is taken.", least=0)
    num_beams: int = key(1, _BEAMS, least=1)
    batch_size: int = key(32, _BATCH, least=1)
    document_column: str | None = key(None, "When the command is given a table, this column holds the documents.")
