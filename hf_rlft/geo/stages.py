"""The method, stage by stage: pretrain on random walks, then learn to search by PPO."""

from pathlib import Path

from datasets import Dataset

from hf_rlft import geo
from hf_rlft.geo import GASPTrainer, GeoAgent, GeoPPOTrainer, configs
from hf_rlft.runs.run import Run
from hf_rlft.runs.system import Card, Metric, Stage, System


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


def card(folder: Path, held_out: Dataset, is_built_in: bool) -> Card:
    """The sample is a search of a made-up landscape."""
    search = geo.GeoSearch(folder)
    size, budget = search.agent.config.grid_size, search.agent.config.budget

    def sample(home: Path) -> Path:
        search("drawn", seed=0).save(path := home / "sample.png")
        return path

    return Card(
        "An agent that searches aerial images for a goal",
        "reinforcement-learning",
        f"The agent is shown a picture of its goal, and has {budget} moves to reach it on a grid of {size} × {size} "
        "patches of an aerial image. It sees only the patches that it visits.",
        'from hf_rlft import load\n\nagent = load("{model}")\n'
        'search = agent("drawn", seed=0)  # Or the path of an aerial image, with `goal_image=` for your own goal.\n'
        'search.save("search.png")',
        [
            "A goal that is cut from the very image that is searched is easier than a goal from another day or camera. "
            "The `shifted_` metrics show a part of that difference.",
            "The agent knows only ground that looks like its training images, at their scale.",
        ],
        sample,
        "The landscape is made up"
        + ("." if is_built_in else ", so it is unlike the images that the agent learned on."),
    )


METRICS = {
    "success_ratio": Metric("higher", "The share of episodes that reach the goal within the budget.", is_main=True),
    "steps": Metric(None, "The mean number of moves in the successful episodes. It rises as farther goals are found."),
    "deviation": Metric(
        "lower", "The mean number of moves beyond the shortest path. Only the successful episodes count."
    ),
    "METRIC_distance_NUMBER": Metric(None, "`METRIC` for the goals at a distance of NUMBER.", is_detail=True),
    "shifted_METRIC": Metric(
        None,
        "`METRIC` with the goal's picture moved by up to an eighth of a patch, and its light changed by up to 20%.",
    ),
    "paper_METRIC": Metric(
        None, "`METRIC` for far goals, as in the paper: by default 4 to 8 moves away. A blind sweep does well on those."
    ),
    "photo_METRIC": Metric(None, "`METRIC` for the goals that `prepare.goals` gives as photos."),
    "text_METRIC": Metric(None, "`METRIC` for the goals that `prepare.goals` describes in words."),
    "reward_NAME": Metric("higher", "The reward `NAME`, summed over an episode's moves."),
}
ROWS = {
    "random": "A baseline that takes a random legal move each time.",
    "blind": "A baseline that sees no pixel, and follows the best fixed sweep for the way that goals are drawn.",
    "gasp": "The agent after it has learned from random walks which way the goal lies.",
    "ppo": "The agent after PPO.",
    "images_zeroed": "A control: the last agent, shown zeros for every picture. It never trained on those, so it can "
    "fall below `blind`.",
}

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
    card=card,
    metrics=METRICS,
    rows=ROWS,
)
