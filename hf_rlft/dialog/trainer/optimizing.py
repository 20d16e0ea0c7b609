"""One optimiser, in which each bot has its own rate, decay and clipping."""

from collections.abc import Callable
from typing import Any

from torch import nn
from transformers import TrainerCallback

from hf_rlft.dialog.configs import BotKeys
from hf_rlft.dialog.turns import BOTS
from hf_rlft.trainers.rates import OwnRatesTrainer


class TwoBotTrainer(OwnRatesTrainer):
    """
    Attributes:
        bot_keys: Each bot's settings, by its number.
    """

    def __init__(self, model: nn.Module, args: Any, **kwargs: Any) -> None:
        self.bot_keys = args.bots()
        self._bots = dict(zip((getattr(model, name) for name in BOTS), self.bot_keys, strict=True))
        model.requires_grad_(True)
        for bot, keys in self._bots.items():
            bot.requires_grad_(keys.learning_rate > 0)
            if keys.freeze_lm and "lm" in bot:
                bot.lm.requires_grad_(False)
        super().__init__(model=model, args=args, **kwargs)
        self.add_callback(_ClipEachBot(self._bots))

    def own_rates(self) -> dict[nn.Module, float]:
        return {bot: keys.learning_rate for bot, keys in self._bots.items()}

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_new = self.lr_scheduler is None
        scheduler = super().create_scheduler(num_training_steps, optimizer)
        for bot, keys in self._bots.items() if is_new else ():
            own = set(bot.parameters())
            for number, group in enumerate(scheduler.optimizer.param_groups):
                if group["params"][0] in own and keys.learning_rate_decay < 1:
                    scheduler.lr_lambdas[number] = _decayed(scheduler.lr_lambdas[number], keys)
        return scheduler


def _decayed(schedule: Callable[[int], float], keys: BotKeys) -> Callable[[int], float]:
    floor = min(1, keys.min_learning_rate / keys.learning_rate)
    return lambda step: schedule(step) * max(floor, keys.learning_rate_decay**step)


class _ClipEachBot(TrainerCallback):
    def __init__(self, bots: dict[nn.Module, BotKeys]) -> None:
        self.bots = bots

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        for bot, keys in self.bots.items():
            if keys.max_grad_norm and (weights := list(bot.parameters())):
                nn.utils.clip_grad_norm_(weights, keys.max_grad_norm)
