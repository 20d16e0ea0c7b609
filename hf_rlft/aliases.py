"""The import paths and mix-ins of the first release's manual, which keep working."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MIX_INS = ("measuring", "noting", "extra_state", "rates")
# Each old module, and where its names are now.
_MOVED = {
    "geo.environment": "geo",
    **{f"{system}.system": f"{system}.stages" for system in ("motion", "summarization", "dialog", "online_dt", "geo")},
}


def _define_mix_ins() -> dict[str, Any]:
    from hf_rlft.trainers.base import BaseTrainer, gather

    class MeasuringTrainer(BaseTrainer):
        def __init__(self, *args: Any, measure: Callable[[], Mapping[str, Any]], **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.measure = measure  # type: ignore[method-assign]

    class NotingTrainer(BaseTrainer):
        note = BaseTrainer.record_metrics

    class ExtraStateTrainer(BaseTrainer):
        pass

    class OwnRatesTrainer(BaseTrainer):
        def own_rates(self) -> dict[Any, float]:
            return {}

        def parameter_groups(self) -> dict[Any, float]:
            return super().parameter_groups() | self.own_rates()

    classes = (MeasuringTrainer, NotingTrainer, ExtraStateTrainer, OwnRatesTrainer)
    return {"from_everyone": gather, **{kind.__name__: kind for kind in classes}}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        name = fullname.removeprefix("hf_rlft.")
        is_old = name != fullname and (name in _MOVED or name in (f"trainers.{module}" for module in _MIX_INS))
        return ModuleSpec(fullname, self) if is_old else None

    def exec_module(self, module: ModuleType) -> None:
        if home := _MOVED.get(module.__name__.removeprefix("hf_rlft.")):
            moved = import_module(f"hf_rlft.{home}")
            vars(module).update({name: getattr(moved, name) for name in dir(moved) if not name.startswith("__")})
        else:
            vars(module).update(_define_mix_ins())


def install() -> None:
    # Last, so that a module which does exist is found first.
    sys.meta_path.append(_OldPaths())
