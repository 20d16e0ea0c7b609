"""The method, stage by stage: learn from logged episodes, then go on learning from the policy's own."""

from dataclasses import fields
from pathlib import Path

from datasets import Dataset

from hf_rlft import online_dt
from hf_rlft.online_dt import OfflineDTTrainer, OnlineDT, OnlineDTTrainer, configs
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Card, Metric, Stage, System
from hf_rlft.runs.user_code import VARIABLE


def offline(run: Run, config: configs.OfflineStageConfig) -> None:
    """Learn which actions went with which returns."""
    settings = {key.name: getattr(config, key.name) for key in fields(configs.ModelKeys)}
    model = OnlineDT.from_dataset(run.data["train"], **settings)
    trainer = OfflineDTTrainer(model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer, add_files=trainer.save_optimizers)


def cloning(run: Run, config: configs.CloningStageConfig) -> None:
    """A baseline: imitate the best episodes, with no return to aim for."""
    model = OnlineDT.from_pretrained(run.output_of("offline")).untrained_copy(return_scale=0.0)
    best = online_dt.best_episodes(run.data["train"], max(1, round(config.best_share * len(run.data["train"]))))
    trainer = OfflineDTTrainer(model, config, train_dataset=best, eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def from_scratch(run: Run, config: online_dt.OnlineDTTrainingConfig) -> None:
    """A baseline: the online stage with no pretraining. The logged episodes still fill its buffer."""
    model = OnlineDT.from_pretrained(run.output_of("offline")).untrained_copy()
    trainer = OnlineDTTrainer(model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def further_offline(run: Run, config: configs.FurtherOfflineStageConfig) -> None:
    """The control: more updates without acting. What `online` gains beyond this comes from acting."""
    model = OnlineDT.from_pretrained(run.output_of("offline"))
    best = online_dt.best_episodes(run.data["train"], config.replay_size)
    trainer = OfflineDTTrainer(model, config, train_dataset=best, eval_dataset=run.data["validation"])
    trainer.load_optimizers(run.output_of("offline"))
    run.train(trainer)
    run.save_model(trainer)


def online(run: Run, config: online_dt.OnlineDTTrainingConfig) -> None:
    """Explore, and learn from what really came of it."""
    model = OnlineDT.from_pretrained(run.output_of("offline"))
    trainer = OnlineDTTrainer(model, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    trainer.load_optimizers(run.output_of("offline"))
    run.train(trainer)
    run.save_model(trainer)


def card(folder: Path, held_out: Dataset, is_built_in: bool) -> Card:
    """The sample is a fresh episode."""
    model = OnlineDT.from_pretrained(folder)

    def sample(home: Path) -> Path:
        online_dt.generate(folder, "default", path := home / "sample.gif", 0, configs.GenerateConfig())
        return path

    module = model.environment.id.rpartition(":")[0]
    trust = f"# This needs the module `{module}` on your path, and {VARIABLE}={module}.\n" if module else ""
    return Card(
        f"A Decision Transformer for {model.environment.id}",
        "reinforcement-learning",
        f"A policy that acts in `{model.environment.id}` so as to reach a return that you ask for. By default it aims "
        f"for {model.config.eval_rtg:g}; `policy.reset(target_return=...)` sets another.",
        f'from hf_rlft import load\n\npolicy = load("{{model}}")\n{trust}env = policy.make_env()\n'
        "(observation, _), reward, done = env.reset(seed=0), 0.0, False\npolicy.reset()\nwhile not done:\n"
        "    observation, reward, terminated, truncated, _ = env.step(policy.act(observation, reward))\n"
        "    done = terminated or truncated",
        [
            "The policy knows one environment. Other arguments, or another version of it, may change its return.",
            "It may not reach a return that is far from those that it has seen.",
        ],
        sample,
        "This is a fresh episode, from seed 0.",
    )


METRICS = {
    "return": Metric("higher", "The mean total reward of an episode, with the likeliest actions.", is_main=True),
    "normalized_return": Metric(
        "higher", "`return` on a scale where the environment's two reference scores are 0 and 100, as in D4RL."
    ),
    "length": Metric(None, "The mean number of steps in an episode."),
    "return_over_further_offline": Metric(
        "higher",
        "`return` minus that of `further_offline`, paired by episode. It is what acting adds to more updates.",
        rival="further_offline",
    ),
}
ROWS = {
    "dataset": "The logged episodes of the training split.",
    "offline": "The policy after it has learned from the logged episodes.",
    "further_offline": "A control: `offline` after more updates on the best logged episodes, without acting.",
    "cloning": "A baseline that imitates the best logged episodes, with no return to aim for.",
    "from_scratch": "A baseline: the online stage with no pretraining. The logged episodes still fill its buffer.",
    "online": "The policy after it has acted, and learned from its own episodes.",
}

SYSTEM = System(
    **vars(online_dt.READER),
    **vars(online_dt.PIPELINE),
    stages={
        "offline": Stage(configs.OfflineStageConfig, offline, makes_model=True),
        "further_offline": Stage(configs.FurtherOfflineStageConfig, further_offline, ("offline",), makes_model=True),
        "online": Stage(online_dt.OnlineDTTrainingConfig, online, ("offline",), makes_model=True),
        "cloning": Stage(configs.CloningStageConfig, cloning, ("offline",), makes_model=True, control_of="online"),
        "from_scratch": Stage(
            online_dt.OnlineDTTrainingConfig, from_scratch, ("offline",), makes_model=True, control_of="online"
        ),
    },
    evaluation_config=configs.EvaluationConfig,
    check=online_dt.check_recipe,
    evaluate=online_dt.evaluate_models,
    # Only the next stage needs that file, so the run's final model goes without.
    finish_model=lambda copy, final_path: (copy / OfflineDTTrainer.OPTIMIZERS_NAME).unlink(missing_ok=True),
    samples=online_dt.report_samples,
    card=card,
    metrics=METRICS,
    rows=ROWS,
)
