"""The method, stage by stage: learn from logged episodes, then go on learning from the policy's own."""

from pathlib import Path
from typing import Any

from hf_rlft.online_dt.configs import FurtherOfflineConfig, OfflineConfig, OnlineConfig
from hf_rlft.online_dt.data.rows import environment_of, episodes_of, seeds_of
from hf_rlft.online_dt.modeling.saving import OPTIMIZERS, load_policy, save_policy
from hf_rlft.online_dt.modeling.transformer import OnlineDT, OnlineDTConfig
from hf_rlft.online_dt.replay import ReplayBuffer
from hf_rlft.online_dt.trainer.offline import OfflineTrainer
from hf_rlft.online_dt.trainer.online import OnlineTrainer
from hf_rlft.runs.run import Run

_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "dropout", "ordering")


def offline(run: Run, config: OfflineConfig) -> None:
    """Learn which actions went with which returns."""
    episodes = episodes_of(run.data["train"])
    returns = [episode.total_reward for episode in episodes]
    asked = max(returns) if config.eval_rtg is None else config.eval_rtg
    model = OnlineDT(
        OnlineDTConfig(
            environment=environment_of(run.data["train"]).to_json(),
            eval_rtg=asked,
            return_scale=config.return_scale or 1 / (max(map(abs, [*returns, asked])) or 1),
            **{name: getattr(config, name) for name in (*_SHAPE, "context_length", "eval_context_length")},
        )
    )
    trainer = OfflineTrainer(model, config, episodes, _validation_seeds(run, config))
    model.fit_statistics(trainer.steps.columns["states"].to(model.device))
    run.train(trainer)

    def write(folder: Path) -> None:
        save_policy(model, folder, run.stage)
        trainer.hand_over(folder / OPTIMIZERS)

    run.save(write)


def further_offline(run: Run, config: FurtherOfflineConfig) -> None:
    """The control: more updates without acting. What `online` gains beyond this comes from acting."""
    model, episodes = load_policy(run.output_of("offline")), episodes_of(run.data["train"])
    best = ReplayBuffer(episodes, config.replay_size or len(episodes)).episodes
    trainer = OfflineTrainer(model, config, best, _validation_seeds(run, config))
    trainer.take_over(run.output_of("offline") / OPTIMIZERS)
    run.train(trainer)
    run.save(lambda folder: save_policy(model, folder, run.stage))


def online(run: Run, config: OnlineConfig) -> None:
    """Explore at a higher return than any seen, and learn from what really came of it."""
    model = load_policy(run.output_of("offline"))
    trainer = OnlineTrainer(model, config, episodes_of(run.data["train"]), _validation_seeds(run, config))
    trainer.take_over(run.output_of("offline") / OPTIMIZERS)
    run.train(trainer)
    run.save(lambda folder: save_policy(model, folder, run.stage, trainer.curve()))


def _validation_seeds(run: Run, config: Any) -> list[int]:
    count = 0 if config.eval_strategy == "no" and not config.eval_on_start else config.validation_episodes
    return seeds_of(run.data["validation"], count, f"{run.stage}.validation_episodes")
