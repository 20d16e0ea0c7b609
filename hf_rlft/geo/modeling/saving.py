"""An agent's model folder."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from hf_rlft.errors import InputError
from hf_rlft.geo.modeling.agent import GeoAgent
from hf_rlft.runs.storage import MANIFEST, read_json, write_json


def save_agent(agent: GeoAgent, folder: Path, stage: str) -> None:
    agent.save_pretrained(folder)
    write_json(folder / MANIFEST, {"system": "geo", "stage": stage})


def load_agent(folder: Path) -> GeoAgent:
    read_json(folder / "config.json")
    weights, advice = folder / "model.safetensors", "Copy the model's folder whole."
    try:
        agent, report = GeoAgent.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{weights}: cannot be loaded ({str(error).splitlines()[0]}). {advice}") from None
    if report["missing_keys"]:
        raise InputError(f"{weights}: lacks '{min(report['missing_keys'])}'. {advice}")
    return agent
