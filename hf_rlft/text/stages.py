"""The method, stage by stage. Each goes on from the model of the stage before it, unless it names the base model."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset

from hf_rlft import text
from hf_rlft.runs.made_up import made_up_like
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Card, Metric, Stage, System
from hf_rlft.text import TextGRPOTrainer, TextPPOTrainer, TextSFTTrainer, configs
from hf_rlft.trainers.card import describe_grammar


def train(kind: Any, run: Run, config: configs.ModelKeys) -> None:
    """The trainer makes its adapter, its grammar and its rewards from the config."""
    start: str | Path | None = config.model_name_or_path
    if start is None:
        start = run.output_of(run.stages[run.stages.index(run.stage) - 1])
    trainer = kind(start, config, run.data["train"], run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def _needs(name: str, stages: dict[str, dict[str, Any]]) -> tuple[str, ...]:
    earlier = list(stages)[: list(stages).index(name)]
    return () if stages[name].get("model_name_or_path") else tuple(earlier[-1:])


_MADE_UP_GRAMMARS = {
    "json_schema": json.dumps({"type": "object", "properties": {"day": {"type": "string"}}, "required": ["day"]}),
    "regex": "Friday|Sunday",
    "choices": ["Friday", "Sunday"],
}


def card(folder: Path, held_out: Dataset, is_built_in: bool) -> Card:
    """The sample completes a prompt of the built-in data, or else a made-up one in the data's language."""
    complete, rows = text.TextGenerator(folder), held_out[:32]
    is_shown = is_built_in and "prompt" in rows
    cells = [str(cell) for name in ("prompt", "text", "messages") for cell in rows.get(name, [])]
    prompt = rows["prompt"][0] if is_shown else made_up_like(cells).story
    settings: dict[str, Any] = {"max_new_tokens": min(complete.trained.max_completion_length or 64, 256), "seed": 0}
    summary = f"It completes {'a conversation' if complete.trained.is_conversational else 'plain text'}."
    limits = ["The model learned one kind of prompt. On other prompts it may do worse than its base model."]
    if (grammar := complete.grammar) is not None:
        summary += f" {describe_grammar(grammar.source)}"
        limits.append(
            "`hf_rlft.load` enforces the grammar, and `transformers.pipeline` does not. A completion that is cut at "
            "`max_new_tokens` may not fit it, and one that fits it may still be wrong."
        )
        if grammar.varies_by_row:
            settings["example"] = {grammar.source["column"]: _MADE_UP_GRAMMARS[grammar.source["kind"]]}
    arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return Card(
        "A language model" + ("" if grammar is None else " with structured output"),
        "text-generation",
        summary,
        f'from hf_rlft import load\n\ncomplete = load("{{model}}")\nprompt = {prompt!r}\n'
        f"print(complete(prompt, {arguments}))",
        limits,
        lambda home: complete(prompt, **settings),
        "The prompt is from the made-up held-out data."
        if is_shown
        else "The prompt is made up so as to show none of the data, and is unlike those that the model learned on.",
    )


METRICS = {
    "reward": Metric("higher", "The weighted sum of the last RL stage's rewards.", is_main=True),
    "reward_exact_match": Metric("higher", "The share of completions that match their solution.", is_main=True),
    "completion_tokens": Metric(None, "The mean length of a completion, in tokens."),
    "truncated": Metric(
        "lower",
        "The share of completions that the length limit cut. A cut completion need not fit the grammar.",
        is_main=True,
    ),
    "loss": Metric(
        "lower",
        "The cross-entropy for each token of the data's own completions. It is measured if the recipe has `sft` and "
        "no grammar.",
    ),
}
ROWS = {
    "base": "The model that training started from, under the same grammar and length limit.",
    "sft": "The model after supervised fine-tuning.",
    "grpo": "The model after GRPO.",
    "ppo": "The model after PPO.",
    "NAME": "A baseline: the ready-made completions in the data's column `NAME`, which `evaluation.baselines` names.",
}

SYSTEM = System(
    **vars(text.READER),
    **vars(text.PIPELINE),
    stages={
        name: Stage(kind.config_class, partial(train, kind), partial(_needs, name), makes_model=True, shards=True)
        for name, kind in (("sft", TextSFTTrainer), ("grpo", TextGRPOTrainer), ("ppo", TextPPOTrainer))
    },
    evaluation_config=configs.EvaluationConfig,
    check=text.check_stages,
    evaluate=text.evaluate_models,
    finish_model=text.forget_local_base,
    samples=text.report_samples,
    checks=("json_format",),
    card=card,
    metrics=METRICS,
    rows=ROWS,
)
