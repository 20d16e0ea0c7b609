"""A model folder."""

from pathlib import Path

from hf_rlft.data.storage import MANIFEST, read_json, write_json
from hf_rlft.models.saving import load_model
from hf_rlft.online_dt.modeling.transformer import OnlineDT

# Only the next stage needs this, so the run's final model goes without.
OPTIMIZERS = "optimizers.safetensors"
_CURVE = "curve.json"

Curve = list[dict[str, float]]


def save_policy(model: OnlineDT, folder: Path, stage: str, curve: Curve | None = None) -> None:
    """`curve` has a point for each validation of a stage that acts."""
    model.save_pretrained(folder)
    write_json(folder / MANIFEST, {"system": "online_dt", "stage": stage})
    if curve:
        write_json(folder / _CURVE, {"points": curve})


def load_policy(folder: Path) -> OnlineDT:
    return load_model(OnlineDT, folder)


def load_curve(folder: Path) -> Curve:
    return read_json(folder / _CURVE)["points"] if (folder / _CURVE).exists() else []
