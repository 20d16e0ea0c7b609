"""Turning off all of a model's dropout."""

import re

from torch import nn


def turn_off_dropout(model: nn.Module, but_for: str | None = None) -> None:
    """Also zero the rates that T5 and BART keep as plain numbers, which TRL misses.

    Args:
        but_for: Modules with this in their name are left as they are.
    """
    for name, module in model.named_modules():
        if but_for is not None and but_for in name:
            continue
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for setting, rate in list(vars(module).items()):
            if isinstance(rate, float) and re.search("dropout|layerdrop", setting):
                setattr(module, setting, 0.0)
