"""Summarization, as the core sees it."""

from typing import Any

from datasets import DatasetDict

from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import read_config
from hf_rlft.rewards.text_models import BERTScore, bertscore_layer
from hf_rlft.runs.system import Stage, System
from hf_rlft.summarization import answers, configs, pipeline, stages
from hf_rlft.summarization.controls import Controls
from hf_rlft.summarization.data.config import SummaryDataConfig
from hf_rlft.summarization.data.notes import made_up_chats
from hf_rlft.summarization.data.pairs import COLUMNS, convert, read_raw
from hf_rlft.summarization.evaluation import evaluate
from hf_rlft.summarization.modeling.base import base_config
from hf_rlft.summarization.rewards import CONTROL_OF
from hf_rlft.tokens.text import UNTRAINED, load_tokenizer


def check(data: DatasetDict, settings: dict[str, Any]) -> None:
    """Refuse now what would otherwise fail after a stage has trained."""
    sft, rl = settings["sft"], settings.get("constrained")
    controls = Controls.fit(data["train"], sft)
    for name, stage in (("sft", sft), ("constrained", rl)):
        if stage and list(controls.names) == ["style"] and "control_accuracy" in str(stage.metric_for_best_model):
            raise InputError(f"{name}.metric_for_best_model: nothing measures a style. Set it to `rouge_l`.")
    if sft.model_name_or_path != UNTRAINED:
        config = base_config(sft.model_name_or_path)
        load_tokenizer(sft.model_name_or_path, "sft.model_name_or_path", needs_offsets=True)
        written = max(sft.max_summary_length, (rl and rl.max_completion_length) or 0)
        needed = max(sft.max_source_length, written) if config.is_encoder_decoder else sft.max_source_length + written
        if needed > (room := getattr(config, "max_position_embeddings", None) or needed):
            raise InputError(
                f"sft: '{sft.model_name_or_path}' has {room} positions, but needs {needed}. Lower `max_source_length`."
            )
    elif sft.lora_r:
        raise InputError("sft.lora_r: an untrained model has nothing to adapt. Set it to 0.")
    if settings["evaluation"].num_beams > 1 and sft.request_input == "countdown":
        raise InputError(
            "evaluation.num_beams: a countdown cannot follow beams. Use 1, or `sft.request_input: prefix`."
        )
    if rl is None:
        return
    if rl.beta and sft.lora_r and rl.frozen_layers:
        raise InputError(
            "constrained: PEFT thaws an adapter after each pass of its reference. Set `frozen_layers` or `beta` to 0."
        )
    if rl.beta and sft.lora_r and rl.countdown_learning_rate:
        raise InputError(
            "constrained: an adapter's reference shares the countdown. Set `countdown_learning_rate` or `beta` to 0."
        )
    if (needed := rl.generation_batch_size // rl.num_generations) > len(data["train"]):
        raise InputError(
            f"constrained: a batch needs {needed} documents, but there are {len(data['train'])}. Lower the batch size."
        )
    for name, options in rl.scorer_options():
        control = CONTROL_OF.get(name)
        # A length bin has a length to aim for.
        if control and control not in sft.controls and not (control == "length" and "length_bin" in sft.controls):
            raise InputError(f"constrained.costs: '{name}' needs the control `{control}`. Add it to `sft.controls`.")
        if name == "bertscore":
            load_tokenizer(options.model or BERTScore.DEFAULT, "constrained.reward_options.bertscore.model")
            bertscore_layer(options.model or BERTScore.DEFAULT, options.layer)
        elif name == "qa":
            load_tokenizer(options.model or answers.DEFAULT_MODEL, "constrained.costs.qa.model", needs_offsets=True)
            read_config(options.model or answers.DEFAULT_MODEL)


SYSTEM = System(
    name="summarization",
    stages={
        "sft": Stage(configs.SFTStageConfig, stages.sft, makes_model=True, shards=True),
        "constrained": Stage(
            configs.ConstrainedStageConfig, stages.constrained, ("sft",), makes_model=True, shards=True
        ),
    },
    evaluation_config=configs.EvaluationConfig,
    data_config=SummaryDataConfig,
    generate_config=configs.GenerateConfig,
    built_in_data={"made_up_chats": made_up_chats},
    read_raw=read_raw,
    convert=convert,
    columns=tuple(COLUMNS),
    check=check,
    evaluate=evaluate,
    load=pipeline.Summarization,
    generate=pipeline.generate,
    samples=pipeline.samples,
    higher_is_better={"control_accuracy": True, "rouge_l": True, "repeated_trigrams": False, "fragments": False},
    usage='from hf_rlft import load\n\nprint(load("{model}")("Ada: Shall we meet at the park?\\nBen: Yes."))',
)
