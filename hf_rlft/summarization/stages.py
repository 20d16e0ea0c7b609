"""The method, stage by stage: learn the references under the requests that they obey, then learn to obey any."""

from typing import Any

from datasets import DatasetDict

from hf_rlft import summarization
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import read_config
from hf_rlft.rewards.text_models import BERTScore, bertscore_layer, entailment_label
from hf_rlft.runs.checkpoints import list_checkpoints
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Stage, System
from hf_rlft.summarization import ConstrainedSummarizationTrainer, SummarizationSFTTrainer, Summarizer, configs
from hf_rlft.tokens.text import load_tokenizer


def sft(run: Run, config: configs.SFTStageConfig) -> None:
    """Teach a model each reference, with the request taken from that reference."""
    # The first release used no chat template, and a run goes on with the prompts that it began with.
    begun = list_checkpoints(run.folder.path / run.stage)
    if begun and not any(map(SummarizationSFTTrainer.had_chat_template, begun)):
        config.use_chat_template = False
    model = Summarizer.from_data(run.data["train"], config)
    trainer = SummarizationSFTTrainer(
        model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"]
    )
    run.train(trainer)
    run.save_model(trainer)


def constrained(run: Run, config: configs.ConstrainedSummarizationConfig) -> None:
    """Raise the reward on the model's own summaries, while each cost's multiplier holds it to its limit."""
    model = Summarizer.from_pretrained(run.output_of("sft"))
    trainer = ConstrainedSummarizationTrainer(model, config, run.data["train"], run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def check(data: DatasetDict, settings: dict[str, Any]) -> None:
    """Refuse now what would otherwise fail after a stage has trained."""
    sft, rl = settings["sft"], settings.get("constrained")
    sft.check_base_model("sft.", rl and rl.max_completion_length)
    controls = Summarizer.plan(data["train"], sft)[0].controls
    sft.settle_best_metric(controls, "sft.")
    if settings["evaluation"].num_beams > 1 and sft.counts_down:
        raise InputError(
            "evaluation.num_beams: a countdown cannot follow beams. Use 1, or `sft.request_input: prefix`."
        )
    settings["evaluation"].check_judge(None)
    if rl is None:
        return
    rl.check_fits(controls, bool(sft.lora_r), len(data["train"]), "constrained.")
    named = rl.named_scorers()
    for setting in ("reward_weights", "reward_normalization"):
        if len(getattr(rl, setting) or named.reward_funcs) != len(named.reward_funcs):
            raise InputError(f"constrained: `{setting}` needs an entry for each of `reward_funcs`.")
    for name, options in named.scorer_options():
        summarization.warn_if_only_english(name, options.model, data["train"][:256]["summary"])
        if name == "bertscore":
            load_tokenizer(model := options.model or BERTScore.DEFAULT, "constrained.reward_options.bertscore.model")
            bertscore_layer(model, options.layer)
        elif name == "qa":
            model = options.model or summarization.Answerability.DEFAULT
            load_tokenizer(model, "constrained.costs.qa.model", needs_offsets=True)
            read_config(model)
        elif name == "unsupported":
            model = options.model or summarization.Unsupported.DEFAULT
            load_tokenizer(model, "constrained.costs.unsupported.model", needs_offsets=True)
            entailment_label(model)
            settings["evaluation"].check_judge(model)


SYSTEM = System(
    **vars(summarization.READER),
    **vars(summarization.PIPELINE),
    stages={
        "sft": Stage(configs.SFTStageConfig, sft, makes_model=True, shards=True),
        "constrained": Stage(
            configs.ConstrainedSummarizationConfig, constrained, ("sft",), makes_model=True, shards=True
        ),
    },
    evaluation_config=configs.EvaluationConfig,
    check=check,
    evaluate=summarization.evaluate_models,
    samples=summarization.report_samples,
    higher_is_better={"control_accuracy": True, "rouge_l": True}
    | dict.fromkeys(["repeated_trigrams", "repeated_words", "fragments", "filler", "unsupported"], False),
    usage='from hf_rlft import load\n\nprint(load("{model}")("Ada: Shall we meet at the park?\\nBen: Yes."))',
)
