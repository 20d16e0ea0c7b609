"""Refusing a reward model whose first logit, which is all that TRL reads, is not a reward."""

from typing import Any

import transformers
from torch import nn

from hf_rlft.errors import InputError


def require_one_score(reward_funcs: Any) -> None:
    """Check each module and model id among TRL's `reward_funcs`, before TRL loads any."""
    for reward in reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]:
        if isinstance(reward, str):
            _check_checkpoint(reward)
        elif isinstance(reward, nn.Module) and isinstance(
            config := getattr(reward, "config", None), transformers.PreTrainedConfig
        ):
            # Every config has two labels by default, even under a custom head that gives one score.
            widths = [layer.out_features for layer in reward.modules() if isinstance(layer, nn.Linear)]
            if widths[-1:] == [config.num_labels]:
                _require_one_label(config.name_or_path or type(reward).__name__, config)


def _check_checkpoint(name: str) -> None:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        # An adapter or a model with its own code. If it is neither, TRL says what is wrong.
        return
    architecture = (config.architectures or [""])[0]
    if architecture.endswith("ForSequenceClassification"):
        _require_one_label(name, config)
    elif hasattr(transformers, architecture) and not hasattr(config, "auto_map"):
        raise InputError(
            f"The reward model '{name}' is a {architecture}, so its scoring head would be random. Name a trained "
            "reward model: a sequence classifier with one label."
        )


def _require_one_label(name: str, config: transformers.PreTrainedConfig) -> None:
    if (count := config.num_labels) > 1:
        raise InputError(
            f"The reward model '{name}' has {count} labels, {list(config.id2label.values())!r:.200}, and only the "
            "first would be scored. Pass a function that returns the probability of the label you want, such as "
            "`model(**tokens).logits.softmax(-1)[:, 1].tolist()`, or use a model with one label."
        )
