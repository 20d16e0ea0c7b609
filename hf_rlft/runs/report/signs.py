"""A run's curves, and the signs in them that an RL stage has failed, though it ran to its end."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from statistics import fmean
from typing import Any

from hf_rlft.runs.results import Results, format_cell

_COLLAPSED_SHARE = 0.1
# A multiplier holds a cost near its limit, so on either side of it.
_SLACK = 0.2
_NO_SPREAD = 1e-9
# Pairs of a step and a value.
Series = list[tuple[float, float]]
Curves = dict[str, Series]


def curves_by_stage(records: list[dict[str, Any]]) -> dict[str, Curves]:
    stages: dict[str, Curves] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                stages[record["stage"]][name].append((record["step"], value))
    return {stage: dict(curves) for stage, curves in stages.items()}


def names_under(curves: Curves, group: str) -> list[str]:
    """Return each NAME that has a curve `GROUP/NAME/mean`."""
    found = [name for name in curves if name.startswith(f"{group}/") and name.endswith("/mean")]
    return [name.removeprefix(f"{group}/").removesuffix("/mean") for name in found]


def warning_signs(
    stages: dict[str, Curves], results: Results, higher_is_better: Mapping[str, bool], checks: Collection[str] = ()
) -> list[str]:
    """Return a sentence or two for each sign, with what to try."""
    signs = []
    for stage, curves in stages.items():
        found = [*_flat_rewards(curves, checks), *_broken_limits(curves)]
        if "reward" in curves:
            found += [*_collapsed_entropy(curves), *_gamed_reward(curves, results.get(stage, {}), higher_is_better)]
        signs += [f"{stage}: {sign}" for sign in found]
    return signs


def _flat_rewards(curves: Curves, checks: Collection[str]) -> Iterator[str]:
    spreads = {f"The reward '{name}'": f"rewards/{name}/std" for name in names_under(curves, "rewards")}
    logged = {subject: name for subject, name in spreads.items() if name in curves}
    # A check that is the only reward does leave nothing to learn from.
    logged = {subject: name for subject, name in logged.items() if name.split("/")[1] not in checks}
    for subject, name in (logged or {"The reward": "reward_std"}).items():
        if name in curves and all(value <= _NO_SPREAD for _, value in curves[name]):
            yield (
                f"{subject} never varied, so taught nothing. That is harmless for a check that every sample passes; "
                "any other reward must tell samples apart."
            )


def _broken_limits(curves: Curves) -> Iterator[str]:
    for name in names_under(curves, "costs"):
        means, floor = curves[f"costs/{name}/mean"], curves.get(f"costs/{name}/at_least")
        limit = _end(floor or curves.get(f"costs/{name}/limit", [(0, float("inf"))]))
        sign, side = (-1, "is below") if floor else (1, "is above")
        is_never_met = all(sign * (value - limit) > 0 for _, value in means)
        if is_never_met or sign * (_end(means) - limit) > _SLACK * abs(limit):
            bound = f"{limit:.3g}{' or more' * bool(floor)}"
            yield (
                f"The cost '{name}' {'never met' if is_never_met else side} its limit of {bound}: it ends at "
                f"{_end(means):.3g}. Train for longer, raise its `initial_multiplier`, or loosen the limit."
            )


def _collapsed_entropy(curves: Curves) -> Iterator[str]:
    entropy = curves.get("entropy", [])
    # A density's entropy can be negative, and then its ratios mean nothing.
    if entropy and min(value for _, value in entropy) >= 0 and _end(entropy) < _COLLAPSED_SHARE * _start(entropy):
        yield (
            f"Entropy collapsed from {_start(entropy):.3g} to {_end(entropy):.3g}, so the policy has stopped "
            "exploring. Lower the learning rate, or add a KL or entropy term."
        )


def _gamed_reward(curves: Curves, row: dict[str, Any], higher_is_better: Mapping[str, bool]) -> Iterator[str]:
    if _end(curves["reward"]) <= _start(curves["reward"]):
        return
    for name, is_higher in higher_is_better.items():
        if gain := row.get(name, {}).get("gain"):
            change = format_cell(gain, signed=True) if (gain["high"] < 0 if is_higher else gain["low"] > 0) else None
        else:
            change = _steady_worsening(curves.get(f"eval_{name}", []), is_higher)
        if change:
            yield f"The reward rose while held-out `{name}` got worse, {change}. It may be gamed: read the samples."


def _steady_worsening(series: Series, is_higher: bool) -> str | None:
    """With no interval to go by, ask that each of the last three validations be worse than the one before."""
    values = [value for _, value in series[-4:]]
    if len(values) == 4 and values == sorted(set(values), reverse=is_higher):
        return f"from {values[0]:.3g} to {values[-1]:.3g}"
    return None


def _start(series: Series) -> float:
    return fmean(value for _, value in series[: max(1, len(series) // 4)])


def _end(series: Series) -> float:
    return _start(series[::-1])
