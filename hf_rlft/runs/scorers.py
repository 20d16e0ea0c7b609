"""Rewards and costs as a recipe names them: a system's own by name, and a user's as `module:function`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch

from hf_rlft.errors import InputError, suggest
from hf_rlft.rewards.classifier import READS
from hf_rlft.rewards.cost import Cost
from hf_rlft.rewards.reward import Reward
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.keys import HIGHER, key
from hf_rlft.runs.user_code import import_function

_COST_KEYS = [setting.name for setting in fields(Cost) if setting.name not in ("fn", "name", "label")]
BOUNDS = ("limit", "at_least")
_COMMON_OPTIONS = ("batch_size", "cache_size", "device")


@dataclass
class Options:
    """How one reward or cost runs. An option that is not set keeps the default of that reward or cost."""

    batch_size: int | None = key(None, "The largest number of completions that are scored in one call.", least=1)
    cache_size: int | None = key(None, "Number of scores that are cached. 0 turns the cache off.", least=0)
    device: str | None = key(None, "The device of the scoring model. The default is the policy's device.")
    columns: list[str] | None = key(
        None, "All the columns that your own function's score depends on. Batching and caching it need this list."
    )
    model: str | None = key(None, "The scoring model, as a Hub id or a folder.")
    max_length: int | None = key(None, "Number of tokens that the scoring model reads.", least=8)
    layer: int | None = key(None, "The layer whose hidden states BERTScore compares.", least=0)
    baseline: float | None = key(None, "The BERTScore that is rescaled to 0.")
    label: str | None = key(None, "For a classifier, the label whose probability is the score.")
    reads: str | None = key(None, "For a classifier, which text it is given to score.", choices=READS)
    arguments: dict[str, Any] = key({}, "The keyword arguments of a built-in reward that takes any.")

    def of_model(self) -> dict[str, Any]:
        """Return the options that are set, as keywords of a reward that runs a Hub model."""
        names = ("model", "max_length", "layer", "baseline", "device")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


Makers = Mapping[str, Callable[[Options], Reward]]


@dataclass
class ScorerKeys:
    """The keys of an RL stage that name its rewards and costs."""

    reward_funcs: list[str] = key([], "The rewards, each as a built-in name or as `module:function`.")
    reward_options: dict[str, dict[str, Any]] = key(
        {}, "The options of each reward, under its name, as in `{NAME: {batch_size: 16}}`."
    )
    costs: dict[str, float | dict[str, Any] | None] = key(
        {},
        "The costs, each under a built-in name or `module:function`. Its value is its limit, or a mapping with the "
        "arguments of `hf_rlft.Cost` and the options that a reward takes.",
    )

    def check_scorers(
        self, rewards: Mapping[str, tuple[str, ...]], costs: Mapping[str, tuple[str, ...]], needs_reward: bool = True
    ) -> None:
        """Check the names and settings against a system's built-in ones, each with the further options it takes."""
        for name in self.reward_funcs:
            _check("reward_funcs", "reward", name, self.reward_options.get(name, {}), rewards)
        weights, normalization = (getattr(self, name, None) for name in ("reward_weights", "reward_normalization"))
        if not (self.reward_funcs or needs_reward):
            # They are of rewards that a script passes to the trainer, which checks them.
            weights = normalization = None
        if len(normalization or self.reward_funcs) != len(self.reward_funcs):
            raise ValueError("`reward_normalization` needs an entry for each of `reward_funcs`.")
        if (needs_reward and not self.reward_funcs) or len(weights or self.reward_funcs) != len(self.reward_funcs):
            raise ValueError("Name some `reward_funcs`, and give each one of the `reward_weights`.")
        for name in self.reward_options.keys() - set(self.reward_funcs):
            raise ValueError(f"`reward_options` has '{name}', but `reward_funcs` has not. Add it there, or remove it.")
        for name in self.costs:
            limits, options = self._cost_settings(name)
            _check("costs", "cost", name, options, costs)
            if limits.get("limit") is None and limits.get("at_least") is None:
                raise ValueError(f"the cost '{name}' has no limit. Write `{name}: {{limit: 0.1}}`.")
            build_config(Cost, limits, f"costs.{name}", {"fn": print, "name": name})

    def reward_metrics(self) -> dict[str, bool]:
        """Return the rewards' metrics that can pick the best checkpoint."""
        return dict.fromkeys(["reward", *(f"rewards/{short_name(name)}/mean" for name in self.reward_funcs)], HIGHER)

    def scorer_options(self) -> list[tuple[str, Options]]:
        """Return every reward and cost by name, with its options."""
        settings = [(name, self.reward_options.get(name, {})) for name in self.reward_funcs]
        settings += [(name, self._cost_settings(name)[1]) for name in self.costs]
        return [(name, build_config(Options, options, name, {})) for name, options in settings]

    def build_scorers(self, makers: Makers, device: torch.device) -> tuple[list[Callable[..., Any]], list[Cost]]:
        """Return the rewards and the costs."""
        scorers = [build_scorer(name, options, makers, device) for name, options in self.scorer_options()]
        count = len(self.reward_funcs)
        costs = [
            build_config(Cost, self._cost_settings(name)[0], name, {"fn": scorer, "name": short_name(name)})
            for name, scorer in zip(self.costs, scorers[count:], strict=True)
        ]
        return scorers[:count], costs

    def cost_limits(self) -> dict[str, dict[str, Any]]:
        """Return each cost's limit, with the options that its value depends on, by its name. A user's is `own NAME`."""
        return {
            name if ":" not in name else f"own {short_name(name)}": {
                **self.cost_bound(name),
                **{setting: value for setting, value in options.of_model().items() if setting != "device"},
            }
            for name, options in self.scorer_options()[len(self.reward_funcs) :]
        }

    def cost_bound(self, name: str) -> dict[str, float]:
        """Return a cost's `limit` or its `at_least`, under that key."""
        settings = self._cost_settings(name)[0]
        return {bound: float(settings[bound]) for bound in BOUNDS if settings.get(bound) is not None}

    def _cost_settings(self, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
        given = self.costs[name]
        settings = given if isinstance(given, dict) else {"limit": given}
        limits = {setting: value for setting, value in settings.items() if setting in _COST_KEYS}
        return limits, {setting: value for setting, value in settings.items() if setting not in limits}


def build_scorer(name: str, options: Options, makers: Makers, device: torch.device) -> Callable[..., Any]:
    scorer: Any
    if name in makers:
        options = copy.copy(options)
        options.device = options.device or str(device)
        scorer = makers[name](options)
    else:
        scorer = import_function(name)
        if options.columns:
            scorer = Reward(scorer, name=short_name(name), columns=options.columns, device=options.device)
    for setting in ("batch_size", "cache_size"):
        if getattr(options, setting) is not None:
            setattr(scorer, setting, getattr(options, setting))
    return scorer


def _check(
    section: str, kind: str, name: str, options: dict[str, Any], built_in: Mapping[str, tuple[str, ...]]
) -> None:
    allowed: tuple[str, ...]
    if ":" in name:
        is_reward, allowed = isinstance(import_function(name), Reward), (*_COMMON_OPTIONS, "columns")
        if is_reward:
            allowed = ("batch_size", "cache_size")
        elif options.keys() & set(_COMMON_OPTIONS) and "columns" not in options:
            raise ValueError(f"to batch or cache '{name}', list in `columns` all that its score depends on.")
    elif name in built_in:
        allowed = (*_COMMON_OPTIONS, *built_in[name])
    else:
        raise ValueError(f"`{section}` has no {kind} '{name}'. {suggest(name, built_in)}")
    for setting in options.keys() - set(allowed):
        choices = [*allowed, *(_COST_KEYS if kind == "cost" else [])]
        raise ValueError(f"the {kind} '{name}' has no key '{setting}'. {suggest(setting, choices)}")
    if device := build_config(Options, options, name, {}).device:
        try:
            torch.empty(0, device=device)
        except (AssertionError, RuntimeError):
            raise InputError(f"the {kind} '{name}' asks for the device '{device}', which is not here.") from None


def short_name(name: str) -> str:
    """Return what logs and results call a function, or a model that is named by its id or its folder."""
    return name.rpartition(":")[2].rstrip("/").rpartition("/")[2]
