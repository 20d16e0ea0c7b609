"""The method, stage by stage: learn the references under the requests that they obey, then learn to obey any."""

import re
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from hf_rlft import summarization
from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import read_config
from hf_rlft.rewards.text_models import BERTScore, bertscore_layer, entailment_label
from hf_rlft.runs.checkpoints import list_checkpoints
from hf_rlft.runs.made_up import ENGLISH, made_up_like
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Card, Metric, Stage, System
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


_MADE_UP_CHAT = (
    "Ada: Shall we meet at the park on Friday?\nBen: It will rain all day. How about the library?\n"
    "Ada: Fine. I will be there at ten.\nBen: Good, I need a book about trains."
)


def card(folder: Path, held_out: Dataset, is_built_in: bool) -> Card:
    """The sample summarizes a made-up document in the data's language, under each control that the model takes."""
    summarize, documents = summarization.Summarization(folder), held_out[:32]["document"]
    controls, language = summarize.model.controls, made_up_like(documents)
    is_chat = language is ENGLISH and all(re.match(r"[^\n:]{1,30}: ", document) for document in documents[:4])
    document = documents[0] if is_built_in else _MADE_UP_CHAT if is_chat else language.story
    offered: dict[str, tuple[Any, str]] = {
        "length": (controls.length_range[0], f"a number of {controls.unit_name}"),
        "abstractiveness": (0, f"from 0, which copies most, to {len(controls.density_edges)}"),
        "entities": (re.findall(r"[A-Z][a-z]+|\w{2,3}", document)[:1], "names that the summary must mention"),
    }
    if controls.length_edges:
        bins = ", ".join(f"{n} for {label}" for n, label in enumerate(controls.length_labels()))
        offered["length_bin"] = 0, f"{bins} {controls.unit_name}"
    if controls.styles:
        offered["style"] = controls.styles[0], "one of " + ", ".join(f"`{x.replace('`', '')}`" for x in controls.styles)
    request = {name: offered[name][0] for name in controls.names}
    arguments = "".join(f", {name}={value!r}" for name, value in request.items())
    lines = "".join(f"\n- `{name}`: {offered[name][1]}." for name in request)
    return Card(
        f"A summarizer with control of {' and '.join(name.removesuffix('_bin') for name in request)}"
        if request
        else "A summarizer",
        "summarization",
        "It summarizes a document." + (f" You can ask for:\n{lines}" if request else ""),
        f'from hf_rlft import load\n\nsummarize = load("{{model}}")\ndocument = {document!r}\n'
        f"print(summarize(document{arguments}))",
        [
            "A summary can state what the document does not, or mix up who did what. Check it before you rely on it.",
            *(["A request is not enforced. `control_accuracy` says how often the model obeys."] if request else []),
            "The model knows only the language and the kind of document that it was trained on, and a long document "
            "is cut to fit its input.",
        ],
        lambda home: summarize(document, **request),
        "The document is made up.",
    )


_ROUGE = "F1 against the reference, with stemming, under the request that the reference obeys."
METRICS = {
    "control_accuracy": Metric(
        "higher",
        "The share of greedy summaries that obey their whole request. Each document gets one request, in rotation "
        "through all bins. Nothing is cut or kept from repeating, and reaching the token limit is a miss.",
        is_main=True,
    ),
    **{
        f"{name}_accuracy": Metric("higher", f"The share of summaries that obey the requested `{name}`.")
        for name in ("length_bin", "length", "abstractiveness", "entities")
    },
    "entity_coverage": Metric("higher", "The mean share of the requested entities that a summary names."),
    "length_error": Metric("lower", "The mean distance from the exact length that was requested."),
    "rouge_1": Metric("higher", f"Overlap of words: {_ROUGE}"),
    "rouge_2": Metric("higher", f"Overlap of word pairs: {_ROUGE}"),
    "rouge_l": Metric("higher", f"The longest common subsequence of words: {_ROUGE}", is_main=True),
    "repeated_trigrams": Metric("lower", "The share of summaries that repeat three words in a row.", is_main=True),
    "repeated_words": Metric(
        "lower",
        "The share of summaries that use a telling word twice in one sentence. Padding can move here from filler.",
        is_main=True,
    ),
    "finished": Metric("higher", "The share of summaries that end as a sentence does."),
    "fragments": Metric(
        "lower", "The share of summaries with a sentence that is unfinished or under three words.", is_main=True
    ),
    "filler": Metric(
        "lower",
        "The share of summaries with a sentence that adds no telling word of the document. It goes by words, so it "
        'also flags a sentence that paraphrases, or whose news is a short word such as "bus".',
        is_main=True,
    ),
    "unsupported": Metric(
        "lower",
        "The mean share of a summary's sentences that the document does not entail, as the NLI model in "
        "`evaluation.unsupported_model` judges. That judge errs too, so read it beside `reference`.",
        is_main=True,
    ),
    **{unit: Metric(None, f"The mean length of a summary, in {unit}.") for unit in ("words", "characters", "tokens")},
    "METRIC_any_length": Metric(None, "`METRIC` when lengths are requested with no regard to the document's size."),
}
ROWS = {
    "reference": "The data's own summaries, each measured under the request that it obeys.",
    "lead": "A baseline: each document's first three sentences or turns, whatever was requested.",
    "sft": "The model after it has learned the references.",
    "constrained": "The model after RL, with each cost held to its limit by a multiplier.",
}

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
    card=card,
    metrics=METRICS,
    rows=ROWS,
)
