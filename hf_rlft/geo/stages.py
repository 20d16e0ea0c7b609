"""The method, stage by stage: pretrain on random walks, then learn to search by PPO."""

from hf_rlft import geo
from hf_rlft.geo import GASPTrainer, GeoAgent, GeoPPOTrainer, configs
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Stage, System


def gasp(run: Run, config: geo.GASPConfig) -> None:
    """Learn which way the goal lies, from what a random walk has seen."""
    agent = GeoAgent.from_dataset(run.data["train"], **config.agent_settings)
    trainer = GASPTrainer(agent, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


def ppo(run: Run, config: geo.GeoPPOConfig) -> None:
    """Learn where to look, and when to go for the goal."""
    agent = GeoAgent.from_pretrained(run.output_of("gasp"))
    trainer = GeoPPOTrainer(agent, config, train_dataset=run.data["train"], eval_dataset=run.data["validation"])
    run.train(trainer)
    run.save_model(trainer)


SYSTEM = System(
    **vars(geo.READER),
    **vars(geo.PIPELINE),
    stages={
        "gasp": Stage(geo.GASPConfig, gasp, makes_model=True),
        "ppo": Stage(geo.GeoPPOConfig, ppo, needs=("gasp",), makes_model=True),
    },
    evaluation_config=configs.EvaluationConfig,
    check=configs.check,
    evaluate=geo.evaluate_models,
    samples=geo.report_samples,
    higher_is_better={"success_ratio": True},
    usage=(
        'from hf_rlft import load\n\nsearch = load("{model}")("drawn")  # Or the path of an aerial image.\n'
        'search.save("search.png")'
    ),
)
