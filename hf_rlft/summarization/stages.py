"""The method, stage by stage: learn the references under the requests that they obey, then learn to obey any."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import LoraConfig
from transformers import AutoTokenizer

from hf_rlft.runs.results import Measure
from hf_rlft.runs.run import Run
from hf_rlft.summarization import rewards
from hf_rlft.summarization.configs import ConstrainedStageConfig, SFTStageConfig
from hf_rlft.summarization.controls import Controls, Request
from hf_rlft.summarization.evaluation import Judge
from hf_rlft.summarization.examples import rl_examples, some, supervised_examples
from hf_rlft.summarization.modeling.base import freeze, load_base, untrained_base
from hf_rlft.summarization.modeling.prompts import Prompts
from hf_rlft.summarization.modeling.summarizer import Settings, Summarizer, with_adapter
from hf_rlft.summarization.trainer import ConstrainedTrainer, LikelihoodTrainer
from hf_rlft.tokens.text import UNTRAINED
from hf_rlft.trainers.sharding import whole_copies

_VALIDATION_BATCH_SIZE = 32
# TRL's own evaluation gives the held-out rewards and costs of samples, for which a few prompts are enough.
_HELD_OUT_PROMPTS = 32


def sft(run: Run, config: SFTStageConfig) -> None:
    """Teach a model each reference, with the request taken from that reference."""
    model = _new_summarizer(run, config)
    freeze(model.lm, config.freeze_embeddings, config.frozen_layers)
    held_out = some(run.data["validation"], config.validation_examples)
    trainer = LikelihoodTrainer(
        model,
        args=config,
        train_dataset=supervised_examples(model, run.data["train"], config.omit_share, config.seed),
        eval_dataset=supervised_examples(model, held_out, 0.0, config.seed),
        measure=_validation(run, model, config),
    )
    run.train(trainer)
    _save(run, model, trainer)


def constrained(run: Run, config: ConstrainedStageConfig) -> None:
    """Raise the reward on the model's own summaries, while each cost's multiplier holds it to its limit."""
    model = Summarizer.from_pretrained(run.output_of("sft"), is_trainable=True)
    freeze(model.lm, config.freeze_embeddings, config.frozen_layers)
    config.max_completion_length = config.max_completion_length or model.settings.max_summary_length
    reward_funcs, costs = config.build_scorers(rewards.makers(model.controls), config.device)

    at_random, held_out = config.requests == "random", some(run.data["validation"], _HELD_OUT_PROMPTS)
    trainer = ConstrainedTrainer(
        model,
        args=config,
        reward_funcs=reward_funcs,
        costs=costs,
        train_dataset=rl_examples(model, run.data["train"], at_random, config.omit_share, config.seed),
        eval_dataset=rl_examples(model, held_out, at_random, 0.0, config.seed),
        measure=_validation(run, model, config),
    )
    run.train(trainer)
    means = zip(config.cost_limits().items(), trainer.multipliers.recent_means(), strict=True)
    model.settings.costs = {
        name: {**own, "in_training": None if math.isnan(mean) else mean} for (name, own), mean in means
    }
    _save(run, model, trainer)


def _new_summarizer(run: Run, config: SFTStageConfig) -> Summarizer:
    train, name = run.data["train"], config.model_name_or_path
    controls = Controls.fit(train, config)
    if name == UNTRAINED:
        prompts = (
            Prompts(controls, True, True).write(row["document"], Request()) + " " + row["summary"] for row in train
        )
        lm, tokenizer = untrained_base(prompts)
    else:
        name = str(Path(name).resolve()) if Path(name).exists() else name
        lm, tokenizer = load_base(name, config.dtype, config.disable_dropout), AutoTokenizer.from_pretrained(name)
    scale = (
        float(lm.get_input_embeddings().weight.detach().float().std()) if config.request_input == "countdown" else None
    )
    if config.lora_r:
        lm = with_adapter(lm, LoraConfig(r=config.lora_r, lora_alpha=config.lora_alpha, target_modules="all-linear"))
    return Summarizer(
        lm, tokenizer, controls, Settings(config.max_source_length, config.max_summary_length, scale, config.dtype)
    )


def _validation(run: Run, model: Summarizer, config: Any) -> Callable[[], dict[str, Measure]]:
    judge = Judge(model.controls, some(run.data["validation"], config.validation_examples), _VALIDATION_BATCH_SIZE)
    return lambda: judge.measure(*judge.summarize(model))


def _save(run: Run, model: Summarizer, trainer: Any) -> None:
    weights = whole_copies(trainer, model.own_weights())
    run.save(lambda folder: model.save_pretrained(folder, run.stage, weights))
