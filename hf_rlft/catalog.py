"""Which systems there are. It imports none of them, so `--help` is quick and needs no extra."""

import ast
from pathlib import Path

_PACKAGE = Path(__file__).parent
SYSTEMS = tuple(sorted({path.parent.name for path in _PACKAGE.glob("*/system.py")} - {"runs"}))


def generate_help() -> dict[str, str]:
    """Return what `hf-rlft generate` takes for each system: all but the first paragraph of its package's docstring."""
    modules = {name: ast.parse((_PACKAGE / name / "__init__.py").read_bytes()) for name in SYSTEMS}
    return {name: (ast.get_docstring(module) or "").partition("\n\n")[2] for name, module in modules.items()}
