"""The method, stage by stage: pretrain on random walks, then learn to search by PPO."""

from dataclasses import asdict

from hf_rlft.geo.configs import GASPConfig, GeoPPOConfig
from hf_rlft.geo.data.atlas import Atlas
from hf_rlft.geo.data.embedding import settings_of
from hf_rlft.geo.modeling.agent import GeoAgent, GeoAgentConfig
from hf_rlft.geo.modeling.saving import load_agent, save_agent
from hf_rlft.geo.trainer.gasp import GASPTrainer
from hf_rlft.geo.trainer.ppo import GeoPPOTrainer
from hf_rlft.runs.run import Run

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "state_size", "head_size", "sight_size")


def gasp(run: Run, config: GASPConfig) -> None:
    """Learn which way the goal lies, from what a random walk has seen."""
    atlas, held_out = _atlases(run, config.grid_size)
    embedding, _ = settings_of(run.data["train"])
    agent = GeoAgent(
        GeoAgentConfig(
            embedding=asdict(embedding),
            encoder_size=atlas.features.size(1) - embedding.num_edge_features,
            encoder_has_edges=embedding.encoder_features == "edges",
            edge_depth=embedding.edge_depth,
            edge_bins=embedding.edge_bins,
            grid_size=atlas.grid.size,
            **{name: getattr(config, name) for name in ("budget", "action_tokens", *_SIZES)},
        )
    )
    agent.fit_statistics(atlas.features)
    run.train(GASPTrainer(agent, config, atlas, held_out))
    run.save(lambda folder: save_agent(agent, folder, run.stage))


def ppo(run: Run, config: GeoPPOConfig) -> None:
    """Learn where to look, and when to go for the goal."""
    agent = load_agent(run.output_of("gasp"))
    run.train(GeoPPOTrainer(agent, config, *_atlases(run, agent.config.grid_size)))
    run.save(lambda folder: save_agent(agent, folder, run.stage))


def _atlases(run: Run, grid_size: int | None) -> tuple[Atlas, Atlas]:
    atlas = Atlas.from_dataset(run.data["train"], grid_size)
    return atlas, Atlas.from_dataset(run.data["validation"], atlas.grid.size)
