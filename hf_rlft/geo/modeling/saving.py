"""An agent's model folder."""

from pathlib import Path

from hf_rlft.data.storage import MANIFEST, write_json
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.models.saving import load_model


def save_agent(agent: GeoAgent, folder: Path, stage: str) -> None:
    agent.save_pretrained(folder)
    write_json(folder / MANIFEST, {"system": "geo", "stage": stage})


def load_agent(folder: Path) -> GeoAgent:
    return load_model(GeoAgent, folder)
