"""Which systems there are. It imports nothing heavy, so that `--help` can ask."""

from importlib import import_module
from pathlib import Path

SYSTEMS = tuple(
    sorted(path.parent.name for path in Path(__file__).parent.glob("*/system.py") if path.parent.name != "runs")
)


def generate_help() -> dict[str, str]:
    """Return what each system says of its input, output and flags for `hf-rlft generate`."""
    return {name: getattr(import_module(f"hf_rlft.{name}"), "GENERATE_HELP", "") for name in SYSTEMS}
