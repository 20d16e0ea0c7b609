"""The method, stage by stage. Each goes on from the model of the stage before it, unless it names the base model."""

from functools import partial
from pathlib import Path
from typing import Any

from hf_rlft import text
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Stage, System
from hf_rlft.text import TextGRPOTrainer, TextPPOTrainer, TextSFTTrainer, configs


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
    higher_is_better={"truncated": False, "reward_exact_match": True},
    checks=("json_format",),
    usage='from hf_rlft import load\n\nprint(load("{model}")("Your prompt"))',
)
