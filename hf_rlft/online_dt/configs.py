"""The keys of an online_dt recipe, beside those of transformers."""

import math
from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from hf_rlft.runs.keys import HIGHER, BestCheckpointKeys, keeping_the_best, key


@dataclass
class UpdateKeys(BestCheckpointKeys):
    """What every stage shares. A batch size counts windows."""

    max_steps: int = key(5000, "Updates. Windows are drawn afresh, so there are no epochs.", least=1)
    per_device_train_batch_size: int = key(256, "Windows in one pass.", least=1)
    per_device_eval_batch_size: int = key(32, "Episodes played at once.", least=1)
    learning_rate: float = key(1e-4, "Rates that suit LAMB do not suit AdamW.", least=0)
    max_grad_norm: float = key(0.25, "0 turns clipping off.", least=0)
    optim: str = key("adamw_torch_fused", "`lamb`, as in the paper, or one of transformers'.")
    target_entropy: float | None = key(None, "By default, −1 for each dimension, or 0.3 log n for n choices.")
    temperature_learning_rate: float = key(1e-4, "Of the temperature's own Adam. 0 fixes it.", least=0)
    validation_episodes: int = key(10, "Played at each validation.", least=1)

    def __post_init__(self: Any) -> None:
        strategies = (self.eval_strategy, self.save_strategy, self.logging_strategy)
        if self.num_train_epochs != TrainingArguments.num_train_epochs or "epoch" in strategies:
            raise ValueError("there are no epochs, as windows are drawn afresh. Use `max_steps` and `steps`.")
        if self.auto_find_batch_size:
            raise ValueError("`auto_find_batch_size` is not supported. Use `gradient_accumulation_steps`.")
        self.remove_unused_columns = False
        # transformers refuses a name that it does not know.
        self.uses_lamb = self.optim == "lamb"
        self.optim = "adamw_torch" if self.uses_lamb else self.optim
        with keeping_the_best(self, {"return": HIGHER}):
            super().__post_init__()  # type: ignore[misc]


@dataclass
class OfflineConfig(UpdateKeys, TrainingArguments):
    hidden_size: int = key(512, "Width of the transformer.", least=1)
    num_hidden_layers: int = key(4, "Of the transformer.", least=1)
    num_attention_heads: int = key(4, "Of the transformer.", least=1)
    dropout: float = key(0.1, "Of the transformer.", least=0)
    ordering: bool = key(False, "Whether to embed each step's index in its episode.")
    context_length: int = key(20, "Steps in a window: the paper's K.", least=1)
    eval_context_length: int | None = key(None, "Steps that it sees when it acts. By default, up to 5.", least=1)
    eval_rtg: float | None = key(None, "The return that it is asked for. By default, the data's best.")
    return_scale: float | None = key(None, "A factor on returns. By default, the largest becomes 1.")
    initial_temperature: float = key(0.1, "The weight of the entropy at the start.")

    def __post_init__(self) -> None:
        self.eval_context_length = self.eval_context_length or min(5, self.context_length)
        if self.eval_context_length > self.context_length:
            raise ValueError(f"`eval_context_length` must be at most `context_length`, {self.context_length}.")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("`hidden_size` must be a multiple of `num_attention_heads`.")
        if self.dropout >= 1:
            raise ValueError(f"`dropout` must be under 1, but is {self.dropout}.")
        for name in ("initial_temperature", "return_scale"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ValueError(f"`{name}` must be above 0, but is {value}.")
        super().__post_init__()


@dataclass
class FurtherOfflineConfig(UpdateKeys, TrainingArguments):
    replay_size: int | None = key(None, "Learn from this many of the best episodes. By default, from all.", least=1)


@dataclass
class OnlineConfig(UpdateKeys, TrainingArguments):
    replay_size: int = key(1000, "Episodes in the buffer.", least=1)
    episodes_per_round: int = key(1, "Played at the start of each round.", least=1)
    updates_per_round: int = key(300, "Made after them.", least=1)
    online_rtg: float | None = key(None, "The return that it explores at. By default, `eval_rtg` + |`eval_rtg`|.")

    def __post_init__(self) -> None:
        if self.episodes_per_round > self.replay_size:
            raise ValueError("a round's episodes would not fit the buffer. Raise `replay_size`, or play fewer.")
        super().__post_init__()


@dataclass
class EvaluationConfig:
    episodes: int = key(20, "Played by each model, from the split's first seeds.", least=1)
    eval_rtg: float | None = key(None, "The return to ask for. By default, the model's own.")
    batch_size: int = key(32, "Episodes played at once.", least=1)


@dataclass
class GenerateConfig:
    sample: bool = key(False, "Whether to sample the actions, in place of taking the likeliest.")
