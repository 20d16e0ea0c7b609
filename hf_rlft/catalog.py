"""Which systems there are and what they export. It imports none of them, so `--help` is quick and needs no extra."""

import ast
import gc
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent
# A system's `SYSTEM` is in its `stages`, or in a `system` module, as the first release had it.
SYSTEM_MODULES = {
    path.parent.name: f"hf_rlft.{path.parent.name}.{path.stem}"
    for path in (*_PACKAGE.glob("*/stages.py"), *_PACKAGE.glob("*/system.py"))
    if path.parent.name != "runs"
}
SYSTEMS = tuple(sorted(SYSTEM_MODULES))
_AUTO_CONFIG = "transformers.models.auto.configuration_auto"


def generate_help() -> dict[str, str]:
    """Return what `hf-rlft generate` takes for each system: all but the first paragraph of its package's docstring."""
    modules = {name: ast.parse((_PACKAGE / name / "__init__.py").read_bytes()) for name in SYSTEMS}
    return {name: (ast.get_docstring(module) or "").partition("\n\n")[2] for name, module in modules.items()}


@contextmanager
def importing() -> Iterator[None]:
    """Collect no garbage meanwhile. Collecting is a quarter of the time that torch and transformers take to import."""
    was_enabled, before = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if len(sys.modules) > before and not gc.get_freeze_count():
                # This moves the new objects to the oldest generation without walking through them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def lazy_exports(package: str, file: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return a package's `__getattr__`, `__dir__` and `__all__`, from its imports under `if TYPE_CHECKING`.

    Each name is imported when it is first used.
    """
    blocks = [node.body for node in ast.parse(Path(file).read_bytes()).body if isinstance(node, ast.If)]
    imports = [node for block in blocks for node in block if isinstance(node, ast.ImportFrom)]
    homes = {alias.name: str(node.module) for node in imports for alias in node.names}

    def find(name: str) -> Any:
        if package == __package__ and name in SYSTEMS:
            return import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with importing():
            return getattr(import_module(homes[name]), name)

    return find, lambda: sorted(homes), sorted(homes)


def register_with_auto_classes() -> None:
    """Let `AutoModel` open our models without importing transformers now, or a system before it is needed."""
    if _AUTO_CONFIG in sys.modules:
        _register_stand_ins()
    else:
        sys.meta_path.insert(0, _AfterAutoConfig())


class _AfterAutoConfig(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != _AUTO_CONFIG or (spec := PathFinder.find_spec(fullname, path)) is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            _register_stand_ins()

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _register_stand_ins() -> None:
    """A stand-in imports the module of the real config, which then registers itself in the stand-in's place."""
    auto = sys.modules[_AUTO_CONFIG]
    for path in (*_PACKAGE.glob("*/modeling.py"), *_PACKAGE.glob("*/modeling/*.py")):
        _register(auto, path)


def _register(auto: Any, path: Path) -> None:
    module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for name in re.findall(r'^ +model_type = "(hf_rlft_\w+)"', path.read_text(encoding="utf-8"), re.MULTILINE):

        def from_dict(cls: Any, *args: Any, **kwargs: Any) -> Any:
            import_module(module)
            return auto.CONFIG_MAPPING[cls.model_type].from_dict(*args, **kwargs)

        if name not in auto.CONFIG_MAPPING:
            members = {"model_type": name, "from_dict": classmethod(from_dict)}
            auto.AutoConfig.register(name, type("StandIn", (auto.PreTrainedConfig,), members))
