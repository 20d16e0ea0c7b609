"""A model folder."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from hf_rlft.errors import InputError
from hf_rlft.online_dt.modeling.transformer import OnlineDT
from hf_rlft.runs.storage import MANIFEST, read_json, write_json

# Only the next stage needs this, so the run's final model goes without.
OPTIMIZERS = "optimizers.safetensors"
_CURVE = "curve.json"

Curve = list[dict[str, float]]


def save_model(model: OnlineDT, folder: Path, stage: str, curve: Curve | None = None) -> None:
    """`curve` has a point for each validation of a stage that acts."""
    model.save_pretrained(folder)
    write_json(folder / MANIFEST, {"system": "online_dt", "stage": stage})
    if curve:
        write_json(folder / _CURVE, {"points": curve})


def load_model(folder: Path) -> OnlineDT:
    read_json(folder / "config.json")
    try:
        model, report = OnlineDT.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
        problem = report["missing_keys"] and f"it lacks '{min(report['missing_keys'])}'"
    except (OSError, RuntimeError, SafetensorError) as error:
        problem = str(error).splitlines()[0]
    if problem:
        raise InputError(f"{folder / 'model.safetensors'}: cannot be loaded ({problem}). Copy the folder whole.")
    return model


def load_curve(folder: Path) -> Curve:
    return read_json(folder / _CURVE)["points"] if (folder / _CURVE).exists() else []
