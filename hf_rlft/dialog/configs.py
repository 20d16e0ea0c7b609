"""The keys of a dialog recipe, beside those of transformers."""

from dataclasses import dataclass
from typing import Any

from transformers import TrainingArguments

from hf_rlft.dialog.data.tokens import BOTS
from hf_rlft.dialog.rewards import COSTS
from hf_rlft.errors import suggest
from hf_rlft.rewards.cost import Cost
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.keys import HIGHER, LOWER, BestCheckpointKeys, key
from hf_rlft.runs.user_code import import_function
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.tokens.text import UNTRAINED


@dataclass
class BotKeys:
    """How one bot learns: the keys under a stage's `questioner` and `answerer`."""

    learning_rate: float = key(0.0, "The bot learns at this rate, by default the stage's. 0 freezes the bot.", least=0)
    freeze_lm: bool = key(False, "If true, the bot's LM stays as it is while its other parts learn.")
    learning_rate_decay: float = key(1.0, "Each step multiplies the bot's scheduled rate by this.", least=0)
    min_learning_rate: float = key(0.0, "`learning_rate_decay` stops at this rate.", least=0)
    max_grad_norm: float = key(0.0, "This bot's gradient is clipped to this norm. 0 is off.", least=0)

    def __post_init__(self) -> None:
        if self.learning_rate_decay > 1:
            raise ValueError(f"`learning_rate_decay` must be at most 1, but is {self.learning_rate_decay}.")


@dataclass
class PlayerKeys(BotKeys):
    """The keys under `questioner` and `answerer` in `rl` and `refit`.

    With a few regions in place of dozens, the paper's `diversity_coef` and `informativity_coef` outweigh the task
    reward.
    """

    policy_weight: float = key(1.0, "This scales the bot's policy loss. 0 leaves only its supervised losses.", least=0)
    diversity_coef: float = key(0.1, "This scales the reward for moving the answerer's attention.", least=0)
    informativity_coef: float = key(0.01, "This scales the reward for attending to a new region.", least=0)
    task_coef: float = key(1.0, "This scales the bot's share of the reward for a nearer guess.", least=0)
    information_coef: float = key(0.0, "This scales the reward for what a round tells of similar images.", least=0)


@dataclass
class GameKeys(BestCheckpointKeys):
    """What both stages share. A batch size counts dialogs."""

    questioner: dict[str, Any] = key({}, "These keys, such as `learning_rate`, apply to the questioner alone.")
    answerer: dict[str, Any] = key({}, "These keys, such as `learning_rate`, apply to the answerer alone.")
    counting_rounds: int = key(0, "Each training dialog gains this many rounds that count objects.", least=0)
    question_weight: float = key(1.0, "This scales the questioner's cross-entropy on human questions.", least=0)
    feature_weight: float = key(1.22, "This scales the loss on each guess's squared distance from the image.", least=0)
    feature_dropout: float = key(0.0, "A `state` head trains with this dropout, which no reward sees.", least=0)
    freeze_feature_head: bool = key(False, "If true, the head that guesses the image's features is not trained.")
    cosine_penalty: float = key(0.0, "This scales a loss on the cosine of consecutive questioner states.", least=0)
    huber_penalty: float = key(0.0, "This scales a bonus for the Huber distance of consecutive states.", least=0)
    validation_examples: int = key(500, "A validation plays at most this many games.", least=1)
    max_grad_norm: float = key(0.0, "Both bots' gradients together are clipped to this norm. 0 is off.", least=0)
    per_device_eval_batch_size: int = key(64, "A validation handles this many dialogs at once.", least=1)

    bot_keys = BotKeys

    def __post_init__(self: Any) -> None:
        if self.gradient_checkpointing or self.activation_checkpointing or self.auto_find_batch_size:
            raise ValueError("there is no checkpointing of activations or `auto_find_batch_size`. Use accumulation.")
        if self.feature_dropout >= 1:
            raise ValueError(f"`feature_dropout` must be below 1, but is {self.feature_dropout}.")
        self.remove_unused_columns, self.prediction_loss_only = False, True
        super().__post_init__()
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
    """The settings of `DialogSFTTrainer`. They also shape new bots, in `DialogBots.from_dataset`.

    A batch size counts dialogs, and with `eval_strategy` the stage keeps its lowest loss. Models with ALiBi or
    recurrent layers are refused. Murahari et al. use a `cosine_penalty` of 0.1 and a `huber_penalty` of 0.007.

    A `state` feature head is the paper's linear head on the questioner's state. A `words` head adds up a vector for
    each word that was said, English fillers aside, marked by its place and by the kind of its answer. Ridge regression
    solves it, so a repeated question earns nothing. `counting_rounds` needs `categories.json`, in English.
    """

    model_name_or_path: str = key(UNTRAINED, "The bots start from this causal LM. `untrained` is a tiny new one.")
    num_hidden_layers: int | None = key(None, "The LM keeps this many lowest layers. An untrained LM has 2.", least=1)
    hidden_size: int = key(64, "An untrained LM has this width.", least=16)
    shared_lm: bool = key(False, "If true, one LM learns both roles at `learning_rate`, and `rl` then copies it.")
    min_token_count: int = key(1, "Tokens that occur less often become one unknown token. 0 keeps all.", least=0)
    sight_size: int = key(128, "The answerer's attention over regions has this width.", least=1)
    feature_head: str = key("state", "The questioner guesses from its state or the words.", choices=["state", "words"])
    ranking_head: bool = key(False, "If true, the answerer also learns to rank options by a dot product.")
    caption_ridge: float = key(3.0, "A `words` head has this ridge penalty on the caption's words.", least=1e-3)
    dialog_ridge: float = key(30.0, "A `words` head has this ridge penalty on the rounds' words.", least=1e-3)
    rounds: int = key(10, "A game has this many rounds of a question and an answer.", least=1)
    max_turn_tokens: int = key(20, "A bot says at most this many tokens in one turn.", least=1)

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
    """The settings of `DialogRLTrainer` and `DialogRefitTrainer`.

    A batch size counts dialogs, and with `eval_strategy` the stage keeps its highest `percentile_rank`.
    `most_human_rounds: 0` is pure self-play. `lookahead` reads each history again, so it is slow. `feature_weight` and
    `task_weight` multiply a squared distance: their defaults equal the paper's 2500 and 10000 at its 2048 features.

    A questioner can meet a limit on repeats by choosing at random, and then loop when it is greedy. `greedy_from_step`
    shows such loops to the costs. Greedy games are no samples of the policy, so their gradient is biased, and they
    explore nothing. Keep them for the end of the stage.

    The built-in costs are `repeated_questions`, `repeated_topics`, `novel_questions` and `question_words`. Your own
    `module:function` gets `prompts`, `completions`, `earlier_questions` and `times_asked` (the question's count in the
    training split), with a row for each question. A multiplier moves after its batch has been charged.
    """

    task_weight: float = key(4.88, "This scales both bots' reward for bringing the guess nearer the image.", least=0)
    most_human_rounds: int = key(9, "At first, the bots take over after this many human rounds.", least=0)
    fewest_human_rounds: int = key(4, "The human rounds fall to this number, and then start again.", least=0)
    curriculum_steps: int | None = key(None, "One human round goes after this many steps, or each epoch.", least=1)
    temperature: float = key(1.0, "The bots sample their training games at this temperature.", least=1e-3)
    final_temperature: float | None = key(None, "The temperature moves evenly to this by the last step.", least=1e-3)
    greedy_from_step: int | None = key(None, "From this step on, every second step plays greedy games.", least=0)
    lookahead: int = key(0, "Each word of an answer is rewarded by this many sampled endings. 0 is off.", least=0)
    refit_steps: int = key(50, "A `words` head is refitted on the latest games after this many steps.", least=1)
    baseline: str = key(
        "running",
        "A reward is judged against its `running` mean, or the batch's mean in the same `round`.",
        choices=["running", "round"],
    )
    costs: dict[str, float | dict[str, Any]] = key({}, "This maps each cost's name to a limit, or to keys of `Cost`.")

    bot_keys = PlayerKeys
    validation_metrics = {"percentile_rank": HIGHER, "repeated_questions": LOWER}  # noqa: RUF012

    def __post_init__(self) -> None:
        self.fewest_human_rounds = min(self.fewest_human_rounds, self.most_human_rounds)
        self.question_costs()
        super().__post_init__()

    def question_costs(self) -> list[Cost]:
        costs = []
        for name, given in self.costs.items():
            if ":" not in name and name not in COSTS:
                raise ValueError(f"`costs` has no cost '{name}'. {suggest(name, COSTS)}")
            named = {"fn": COSTS.get(name) or import_function(name), "name": name.rpartition(":")[2]}
            keys = given if isinstance(given, dict) else {"limit": given}
            costs.append(build_config(Cost, keys, f"costs.{name}", named))
        return costs


@dataclass
class EvaluationConfig(UserScoreKeys):
    """The keys of a recipe's `evaluation`. Play is greedy, and a tie counts against the true answer or image."""

    likelihood_dialogs: int | None = key(None, "Only this many dialogs get the slow ranking by likelihood.", least=0)
    script_candidates: int = key(0, "The best fixed script has this many candidates of each kind. 0 is off.", least=0)
    batch_size: int = key(64, "The evaluation plays this many games at once.", least=1)


@dataclass
class GenerateConfig:
    """The flags of `hf-rlft generate`, and the settings of a `DialogGame` call."""

    data: str | None = key(None, "An image id is looked up in this data, by default the run's.")
    caption: str | None = key(None, "Both bots are told this caption, by default the data's or the `answerer`'s.")
    seat: str | None = key(None, "You play this role, typing at the terminal.", choices=list(BOTS))
    answerer: str | None = key(None, "This image-text-to-text model answers about the picture, in the bot's place.")
    gallery: str | None = key(None, "The picture is picked from this folder. With `answerer`, its own by default.")
    rounds: int | None = key(None, "The game has this many rounds, by default as in training.", least=1)
    temperature: float = key(0.0, "The bots sample at this temperature. 0 is greedy.", least=0)
    encoder: str | None = key(None, "The model's vision encoder is loaded from here, if it has moved.")

    def __post_init__(self) -> None:
        if self.answerer and self.seat == "answerer":
            raise ValueError("`answerer` and `seat` both fill the answerer's seat. Leave one out.")
