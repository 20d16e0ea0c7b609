"""The settings of each trainer, of the evaluation and of `generate`, and the recipe for a config of `trl grpo`."""

import json
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import trl
import yaml

from hf_rlft.data.textfiles import read_text
from hf_rlft.errors import InputError, listing, prefixed, suggest
from hf_rlft.runs.keys import HIGHER, LOSS_TYPES, LOWER, BestCheckpointKeys, key
from hf_rlft.runs.scorers import Makers, ScorerKeys, short_name
from hf_rlft.runs.user_code import import_function
from hf_rlft.runs.user_scores import UserScoreKeys
from hf_rlft.text.rewards import BUILT_IN, CLASSIFIER_OPTIONS, TRLS, is_classifier, maker
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.trainers.configs import GRPOConfig, PPOConfig, WeightedSFTConfig

logger = logging.getLogger(__name__)

_KINDS = ("json_schema", "regex", "choices")
_GRAMMAR_KEYS = (*_KINDS, *(f"{kind}_column" for kind in _KINDS))
ADAPTER_KEYS = [setting.name for setting in fields(trl.ModelConfig) if "lora" in setting.name] + ["use_dora"]


@dataclass
class ModelKeys(trl.ModelConfig):
    """The keys of TRL's `ModelConfig` for a model and its adapter, and ours for the grammar of its completions.

    A stage takes at most one grammar. A model that needs `trust_remote_code` cannot be named here: load it yourself,
    and pass it to a trainer.
    """

    model_name_or_path: str | None = key(
        None,
        "The model to train is a Hub id, a folder, an earlier run, or `untrained` for a tiny model whose tokenizer is "
        "learned from the data. A later stage by default goes on from the stage before it, with that stage's adapter "
        "and grammar.",
    )
    json_schema: dict[str, Any] | str | None = key(
        None,
        "Every completion fits this JSON Schema, which is a mapping, a JSON file, or a Pydantic model as "
        "`module:Class`.",
    )
    regex: str | None = key(None, "Every completion matches this regular expression.")
    choices: list[str] | None = key(None, "Every completion is one of these texts.")
    json_schema_column: str | None = key(
        None, "This column holds a JSON Schema for each row. A null leaves the row free."
    )
    regex_column: str | None = key(
        None, "This column holds a regular expression for each row. A null leaves the row free."
    )
    choices_column: str | None = key(
        None, "This column holds the allowed texts for each row. A null leaves the row free."
    )
    grammar_after: str | None = key(
        None, "The model writes free text up to this marker, such as `</think>`, and then the grammar applies."
    )
    validation_examples: int = key(200, "Each validation reads at most this many rows.", least=1)

    def __post_init__(self) -> None:
        if len(given := self._grammar_keys()) > 1:
            raise InputError(f"`{given[0]}` and `{given[1]}` each make a grammar. Keep one.")
        if self.grammar_after is not None and not given:
            raise InputError("`grammar_after` needs a grammar. Add `json_schema`, `regex` or `choices`.")
        for name in ADAPTER_KEYS:
            if not self.use_peft and getattr(self, name) != getattr(trl.ModelConfig, name):
                raise InputError(f"`{name}` does nothing while `use_peft` is false. Set that, or remove `{name}`.")
        super().__post_init__()
        # TRL's does not pass the call on to the training arguments, which follow it among a config's bases.
        super(trl.ModelConfig, self).__post_init__()

    def _grammar_keys(self) -> list[str]:
        return [name for name in _GRAMMAR_KEYS if getattr(self, name) is not None]

    @property
    def grammar_column(self) -> str | None:
        """The column that holds each row's grammar, if there is one."""
        return self.json_schema_column or self.regex_column or self.choices_column

    def build_grammar(self, tokenizer: Any) -> Grammar | None:
        """Return the grammar that these keys describe, or `None` if they describe none."""
        for name in self._grammar_keys():
            with prefixed(f"{name}:"):
                value, kind = getattr(self, name), name.removesuffix("_column")
                if kind != name:
                    return Grammar.from_column(tokenizer, value, kind=kind, after=self.grammar_after)
                value = _read_schema(value) if kind == "json_schema" and isinstance(value, str) else value
                return getattr(Grammar, f"from_{kind}")(tokenizer, value, after=self.grammar_after)
        return None


def _read_schema(given: str) -> Any:
    if given.lstrip().startswith("{"):
        return given
    if ":" in given and not given.lower().endswith(".json"):
        return import_function(given)
    try:
        return json.loads(read_text(Path(given).expanduser()))
    except json.JSONDecodeError as error:
        raise InputError(f"{given}, line {error.lineno}: not JSON ({error.msg}).") from None


@dataclass
class TextScorerKeys(ScorerKeys):
    """The keys that name a text stage's rewards and costs."""

    reward_funcs: list[str] = key(
        [],
        "Each reward is a built-in name, your own `module:function`, or a classifier's Hub id or path. "
        "`hf_rlft.text.make_scorer` lists the built-in names, which `costs` takes too.",
    )

    def _options_by_name(self) -> dict[str, Any]:
        costs = {name: given if isinstance(given, dict) else {} for name, given in self.costs.items()}
        return {name: self.reward_options.get(name, {}) for name in self.reward_funcs} | costs

    def check_names(self, needs_reward: bool = True) -> None:
        """Refuse a reward or cost that is unknown, is named twice, or has options that it does not take."""
        known: dict[str, tuple[str, ...]] = {name: ("arguments",) if name in TRLS else () for name in BUILT_IN}
        for name, options in self._options_by_name().items():
            if is_classifier(name, options):
                known[name] = CLASSIFIER_OPTIONS
            elif "." in name and ":" not in name:
                raise InputError(f"write the function '{name}' as '{_with_colon(name)}'.")
        for names in (self.reward_funcs, self.costs):
            for name, count in Counter(map(short_name, names)).items():
                if count > 1:
                    raise InputError(f"two rewards, or two costs, are called '{name}'. Rename one.")
        self.check_scorers(known, known, needs_reward)

    def makers(self) -> Makers:
        """Return what builds each named reward and cost, other than a user's own functions."""
        return {name: maker(name) for name in self._options_by_name() if ":" not in name}


@dataclass
class TextSFTConfig(BestCheckpointKeys, ModelKeys, WeightedSFTConfig):
    """The stage `sft`, and the config of `TextSFTTrainer`.

    It also takes the keys of `WeightedSFTConfig`, and those of TRL's `ModelConfig`, such as `use_peft`, `lora_r`,
    `dtype` and `load_in_4bit`.
    """

    validation_metrics = {"loss": LOWER, "mean_token_accuracy": HIGHER}  # noqa: RUF012


@dataclass
class RLKeys(BestCheckpointKeys, ModelKeys, TextScorerKeys):
    """The keys that the stages `grpo` and `ppo` share."""

    max_prompt_length: int | None = key(
        None,
        "Prompts with more tokens than this are left out of training and validation, with a warning that counts them. "
        "They stay in the final results.",
        least=1,
    )
    loss_type: str = key(
        "dapo", "This picks TRL's policy loss, and how it is averaged over tokens.", choices=LOSS_TYPES
    )
    temperature: float = key(1.0, "Training samples its completions at this temperature.", least=1e-3)
    disable_dropout: bool = key(
        True, "Dropout is off if this is true, so that the policy that is scored is the one that was sampled."
    )

    def __post_init__(self) -> None:
        self.check_names(needs_reward=False)
        self.validation_metrics = self.reward_metrics()
        super().__post_init__()


@dataclass
class TextGRPOConfig(RLKeys, GRPOConfig):
    """The stage `grpo`, and the config of `TextGRPOTrainer`.

    It also takes the keys of `hf_rlft.GRPOConfig`, and those of TRL's `ModelConfig`, such as `use_peft`, `lora_r`,
    `dtype` and `load_in_4bit`.
    """


@dataclass
class TextPPOConfig(RLKeys, PPOConfig):
    """The stage `ppo`, and the config of `TextPPOTrainer`.

    It also takes the keys of `hf_rlft.PPOConfig`, and those of TRL's `ModelConfig`, such as `use_peft`, `lora_r`,
    `dtype` and `load_in_4bit`.
    """


@dataclass
class EvaluationConfig(UserScoreKeys):
    """A recipe's `evaluation`, and the flags of `hf-rlft evaluate`.

    The base model and each stage's model complete the same prompts, under the last stage's grammar and length limit,
    and without quantization. A stage's gain is over the model that it started from. `reward` is the weighted sum of the
    last RL stage's rewards. `loss` is measured only if the recipe has `sft` and no grammar.

    `hf-rlft evaluate` on a model folder or a Hub id has the row `base` only if the model was trained directly from a
    Hub model or from `untrained`.
    """

    reward_funcs: list[str] = key(
        [], "These further rewards, named as in a stage, are measured. They are no part of `reward`."
    )
    costs: list[str] = key([], "These further costs, named as in a stage, are measured.")
    reward_options: dict[str, dict[str, Any]] = key(
        {}, "This maps the name of each further reward or cost to its options."
    )
    baselines: list[str] = key(
        [], "Each of these columns holds ready-made completions, and becomes a row of the results."
    )
    max_examples: int | None = key(1000, "At most this many prompts are measured, picked at random.", least=1)
    temperature: float = key(
        0.0,
        "Completions are sampled at this temperature, and at 0 the likeliest token is taken. Training holds a cost on "
        "samples, so use the temperature of training to check a limit.",
        least=0,
    )
    max_completion_length: int | None = key(
        None,
        "A completion has at most this many tokens. The default is the last RL stage's limit, or else 256.",
        least=1,
    )
    batch_size: int = key(32, "This many prompts are completed at once.", least=1)

    def named_scorers(self) -> TextScorerKeys:
        return TextScorerKeys(list(dict.fromkeys([*self.reward_funcs, *self.costs])), self.reward_options)

    def check_user_scorers(self) -> None:
        try:
            self.named_scorers().check_names(needs_reward=False)
        except ValueError as error:
            raise InputError(f"evaluation: {error}") from None


@dataclass
class GenerateConfig:
    """The flags of `hf-rlft generate` for a language model."""

    max_new_tokens: int | None = key(
        None,
        "A completion has at most this many tokens. The default is 256, or the limit in training if that is more.",
        least=1,
    )
    temperature: float = key(0.0, "Tokens are sampled at this temperature. At 0, the likeliest is taken.", least=0)
    chat: bool | None = key(
        None,
        "If this is true, a text is sent as a user's message. By default it is, if the model learned from messages.",
    )


# Where the keys of `trl grpo` go that are no settings of the stage.
_TOP_LEVEL = {"dataset_name": "data"} | {name: name for name in ("push_to_hub", "hub_model_id", "hub_private_repo")}
_PREPARE = {"dataset_config": "hub_config", "dataset_train_split": "train_split", "dataset_test_split": "test_split"}
_LAUNCH = "give it to `accelerate launch -m hf_rlft run ...`."
_NO_PLACE = {
    "datasets": "a recipe has one dataset. Save the mixture with `save_to_disk`, and name that folder as `data`.",
    "test_split_size": "set `prepare.test_share`.",
    "streaming": "a recipe reads its data whole. Save the part that you need.",
    "dataset_streaming": "a recipe reads its data whole. Save the part that you need.",
    "resume_from_checkpoint": "the same command resumes. To start from a checkpoint, make it `model_name_or_path`.",
    "save_only_model": "a run must be able to resume. Set `save_total_limit` to save space.",
    "ignore_bias_buffers": "remove it.",
    "env": "set these variables in the shell.",
    **dict.fromkeys(("accelerate_config", "num_processes", "num_machines", "mixed_precision"), _LAUNCH),
}
_AS_TRL_CALLS_IT = {"get_soft_overlong_punishment": {"max_completion_len": 1280, "soft_punish_cache": 256}}


def from_trl_config(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Return the recipe that does what `trl grpo --config` would, or refuse the config and show that recipe."""
    stage = {name: value for name, value in config.items() if value is not None and name not in _NO_PLACE}
    if "torch_dtype" in stage:
        stage["dtype"] = stage.pop("torch_dtype")
    if stage.pop("output_dir", None):
        logger.warning("%s: the run goes to `--output_dir`, not to the config's `output_dir`.", source)
    recipe = {"system": "text", **{ours: stage.pop(name) for name, ours in _TOP_LEVEL.items() if name in stage}}
    prepare = {ours: stage.pop(name) for name, ours in _PREPARE.items() if name in stage}
    # TRL's defaults, which a file's rows or a dataset with no test split need not have.
    prepare = {name: value for name, value in prepare.items() if name != f"{value}_split"}
    functions, model = stage.get("reward_funcs", []), stage.pop("reward_model_name_or_path", None)
    stage["reward_funcs"] = [
        _with_colon(str(name)) for name in (functions if isinstance(functions, list) else [functions])
    ]
    options = {
        name: {"arguments": _AS_TRL_CALLS_IT[name]} for name in stage["reward_funcs"] if name in _AS_TRL_CALLS_IT
    }
    if model is not None:
        stage["reward_funcs"].insert(0, "reward_model")
        options["reward_model"] = {"model": model}
    if not stage.get("use_peft"):
        stage = {name: value for name, value in stage.items() if name not in ADAPTER_KEYS}
    if stage.get("eval_strategy", "no") != "no":
        stage.setdefault("load_best_model_at_end", False)
    stage |= {"reward_options": options} if options else {}
    known = [setting.name for setting in fields(TextGRPOConfig)]
    unknown = {name: f"there is no such key. {suggest(str(name), known)}" for name in stage if name not in known}
    stage = {name: value for name, value in stage.items() if name in known}
    recipe |= {**({"prepare": prepare} if prepare else {}), "stages": {"grpo": stage}}

    problems = [f"{name}: {fix}" for name, fix in _NO_PLACE.items() if config.get(name)]
    problems += [f"{name}: {fix}" for name, fix in unknown.items()]
    if not stage["reward_funcs"]:
        problems.append("reward_funcs: name some. For a config of `trl sft`, call the stage `sft` and remove that key.")
    if problems:
        headline = listing(f"{source} is a config of TRL's command, and a recipe differs in these keys:", problems)
        raise InputError(f"{headline}\nThe rest becomes this recipe:\n\n{yaml.safe_dump(recipe, sort_keys=False)}")
    logger.info("%s is a config of `trl grpo`. It runs as a text recipe, which the run's recipe.yaml shows.", source)
    return recipe


def _with_colon(name: str) -> str:
    return name if ":" in name else ":".join(name.rsplit(".", 1))
