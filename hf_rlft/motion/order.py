"""Which stage of a motion recipe starts from which."""

from collections.abc import Callable, Collection
from typing import Any

Settings = dict[str, dict[str, Any]]
# The rewards that read the stage `reward_encoder`.
NEED_AN_ENCODER = ("consistency", "sides")


def starting_stage(name: str, stages: Collection[str]) -> str | None:
    """Return the stage whose model a stage goes on from, if the recipe has one."""
    if name == "sft":
        return next((earlier for earlier in ("t2m_grpo", "t2m_sft") if earlier in stages), None)
    return {"t2m_sft": None, "t2m_grpo": "t2m_sft"}.get(name, "sft")


def sft_needs(name: str) -> Callable[[Settings], tuple[str, ...]]:
    def needs(stages: Settings) -> tuple[str, ...]:
        start = starting_stage(name, stages)
        if start or stages[name].get("start_from"):
            return (start,) if start else ()
        return ("vqvae", "evaluator")

    return needs


def rl_needs(name: str) -> Callable[[Settings], tuple[str, ...]]:
    def needs(stages: Settings) -> tuple[str, ...]:
        # A model from elsewhere brings its own encoder.
        may_have_one = any(settings.get("start_from") for settings in stages.values())
        rewards = stages[name].get("reward_funcs", list(NEED_AN_ENCODER))
        uses_one = isinstance(rewards, list) and any(own in rewards for own in NEED_AN_ENCODER)
        encoder = ["reward_encoder"] if uses_one and ("reward_encoder" in stages or not may_have_one) else []
        return (str(starting_stage(name, stages)), *encoder)

    return needs
