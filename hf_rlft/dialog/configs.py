"""The keys of a dialog recipe, beside those of transformers."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from hf_rlft.dialog.rewards import COSTS
from hf_rlft.dialog.turns import BOTS
from hf_rlft.errors import suggest
from hf_rlft.rewards.cost import Cost
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.keys import HIGHER, LOWER, BestCheckpointKeys, keeping_the_best, key
from hf_rlft.runs.user_code import import_function
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.tokens.text import UNTRAINED


@dataclass
class BotKeys:
    """How one bot learns: the keys under a stage's `questioner` and `answerer`."""

    learning_rate: float = key(0.0, "By default, the stage's. 0 freezes the bot.", least=0)
    freeze_lm: bool = key(False, "Whether its own LM stays as it is, while its other parts learn.")
    learning_rate_decay: float = key(1.0, "A factor for each step, on top of `lr_scheduler_type`.", least=0)
    min_learning_rate: float = key(0.0, "Where that decay stops.", least=0)
    max_grad_norm: float = key(0.0, "Of this bot's gradient alone. 0 is off.", least=0)

    def __post_init__(self) -> None:
        if self.learning_rate_decay > 1:
            raise ValueError(f"`learning_rate_decay` must be at most 1, but is {self.learning_rate_decay}.")


@dataclass
class PlayerKeys(BotKeys):
    policy_weight: float = key(1.0, "Of its policy loss, beside the supervised terms. 0 is no RL for it.", least=0)
    diversity_coef: float = key(0.1, "Of the reward for moving the answerer's attention.", least=0)
    informativity_coef: float = key(0.01, "Of the reward for a region that was not yet attended.", least=0)


@dataclass
class GameKeys(BestCheckpointKeys):
    """What both stages share. A batch size counts dialogs."""

    questioner: dict[str, Any] = key({}, "The keys of `BotKeys`, and in `rl` those of `PlayerKeys`.")
    answerer: dict[str, Any] = key({}, "Likewise.")
    counting_rounds: int = key(0, "Added to each training dialog: how many of a category its regions have.", least=0)
    question_weight: float = key(1.0, "Of the questioner's cross-entropy.", least=0)
    feature_weight: float = key(1.22, "Of the squared distance of each guess.", least=0)
    feature_dropout: float = key(0.0, "Before a `state` head, in its loss and never in a reward.", least=0)
    freeze_feature_head: bool = key(False, "Whether the feature head stays as it is.")
    cosine_penalty: float = key(0.0, "Of the cosine between the questioner's consecutive states.", least=0)
    huber_penalty: float = key(0.0, "Of minus the Huber distance between them.", least=0)
    validation_examples: int = key(500, "The most that a validation plays.", least=1)
    max_grad_norm: float = key(0.0, "Of both bots' gradients together. 0 is off.", least=0)
    per_device_eval_batch_size: int = key(64, "Dialogs at once.", least=1)

    bot_keys = BotKeys

    def __post_init__(self: Any) -> None:
        if self.gradient_checkpointing or self.activation_checkpointing or self.auto_find_batch_size:
            raise ValueError("there is no checkpointing of activations or `auto_find_batch_size`. Use accumulation.")
        if self.feature_dropout >= 1:
            raise ValueError(f"`feature_dropout` must be below 1, but is {self.feature_dropout}.")
        self.remove_unused_columns, self.prediction_loss_only = False, True
        with keeping_the_best(self, self.validation_metrics):
            super().__post_init__()  # type: ignore[misc]
        if not any(bot.learning_rate for bot in self.bots()):
            raise ValueError("both bots have a `learning_rate` of 0, so nothing would learn. Raise one.")
        follows_steps = self.lr_scheduler_type.value not in ("reduce_lr_on_plateau", "greedy")
        if not follows_steps and any(bot.learning_rate_decay < 1 for bot in self.bots()):
            raise ValueError("a bot's `learning_rate_decay` needs an `lr_scheduler_type` that follows the steps.")

    def bots(self: Any) -> list[Any]:
        """Return each bot's keys, by its number."""
        defaults = {"learning_rate": self.learning_rate}
        return [build_config(self.bot_keys, getattr(self, name), name, defaults) for name in BOTS]


@dataclass
class DialogSFTConfig(GameKeys, TrainingArguments):
    model_name_or_path: str = key(
        UNTRAINED, "A causal LM on the Hub or in a folder, or `untrained` for a tiny new one."
    )
    num_hidden_layers: int | None = key(None, "Keep only its lowest layers. An untrained one has 2.", least=1)
    hidden_size: int = key(64, "Of an untrained LM.", least=16)
    shared_lm: bool = key(False, "Whether one LM learns both roles at `learning_rate`, and `rl` then copies it.")
    min_token_count: int = key(1, "Tokens that training uses less are one unknown token. 0 keeps all.", least=0)
    sight_size: int = key(128, "Width of the answerer's attention over regions.", least=1)
    feature_head: str = key("state", "What the questioner guesses from.", choices=["state", "words"])
    ranking_head: bool = key(False, "Whether the answerer also learns to rank options by a dot product.")
    caption_ridge: float = key(3.0, "For `words`: the penalty on the weights of a caption's.", least=1e-3)
    dialog_ridge: float = key(30.0, "Likewise, of the questions' and answers'.", least=1e-3)
    rounds: int = key(10, "Of a game.", least=1)
    max_turn_tokens: int = key(20, "The most that a bot says in one turn.", least=1)

    validation_metrics = {"loss": LOWER, "percentile_rank": HIGHER, "repeated_questions": LOWER}  # noqa: RUF012

    def __post_init__(self) -> None:
        if self.hidden_size % 16:
            raise ValueError(f"`hidden_size` must be a multiple of 16, but is {self.hidden_size}.")
        if self.freeze_feature_head:
            raise ValueError("a new feature head that is frozen would guess nothing. Freeze it in `rl`.")
        super().__post_init__()
        if self.shared_lm and any(bot.freeze_lm for bot in self.bots()):
            raise ValueError("with `shared_lm`, neither bot has an LM of its own to freeze. Leave out `freeze_lm`.")


@dataclass
class DialogRLConfig(GameKeys, TrainingArguments):
    task_weight: float = key(4.88, "Of the drop in squared distance, in both bots' rewards.", least=0)
    most_human_rounds: int = key(9, "Where the curriculum starts. 0 is self-play from the caption on.", least=0)
    fewest_human_rounds: int = key(4, "It falls by one at a time to here, then starts again.", least=0)
    curriculum_steps: int | None = key(None, "Steps at each place. By default, an epoch.", least=1)
    temperature: float = key(1.0, "Of self-play in training.", least=1e-3)
    lookahead: int = key(0, "Completions that are sampled to reward each token of an answer. 0 is off.", least=0)
    refit_steps: int = key(50, "Steps between solving for a `words` head again, with the latest games.", least=1)
    costs: dict[str, float | dict[str, Any]] = key({}, "On questions, by name: its limit, or keys of `Cost`.")

    bot_keys = PlayerKeys
    validation_metrics = {"percentile_rank": HIGHER, "repeated_questions": LOWER}  # noqa: RUF012

    def __post_init__(self) -> None:
        self.fewest_human_rounds = min(self.fewest_human_rounds, self.most_human_rounds)
        self.question_costs()
        super().__post_init__()

    def question_costs(self) -> list[Cost]:
        costs = []
        for name, own in self.costs.items():
            if ":" not in name and name not in COSTS:
                raise ValueError(f"`costs` has no cost '{name}'. {suggest(name, COSTS)}")
            named = {"fn": COSTS.get(name) or import_function(name), "name": name.rpartition(":")[2]}
            costs.append(build_config(Cost, own if isinstance(own, dict) else {"limit": own}, f"costs.{name}", named))
        return costs


@dataclass
class EvaluationConfig(UserScoreKeys):
    likelihood_dialogs: int | None = key(None, "Rank options by likelihood, which is slow, in only so many.", least=0)
    batch_size: int = key(64, "Games played at once.", least=1)


@dataclass
class GenerateConfig:
    data: str | None = key(None, "Where an image id is looked up. By default, in the run's data.")
    caption: str | None = key(None, "What both bots are told. By default, the data's.")
    seat: str | None = key(None, "The one that you take, typing at the terminal.", choices=list(BOTS))
    rounds: int | None = key(None, "By default, as in training.", least=1)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    encoder: str | None = key(None, "Where the model's vision encoder is, if it has moved.")
