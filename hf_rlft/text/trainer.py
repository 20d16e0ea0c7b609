"""The core's trainers, made from a config that names the model, its adapter, its grammar and its rewards."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset, DatasetDict

from hf_rlft.errors import InputError, prefixed, suggest
from hf_rlft.models.pretrained import read_config
from hf_rlft.rewards.classifier import find_label
from hf_rlft.rewards.cost import Cost
from hf_rlft.text.configs import ADAPTER_KEYS, TextGRPOConfig, TextPPOConfig, TextScorerKeys, TextSFTConfig
from hf_rlft.text.data.formats import TEXT_COLUMNS, Row, format_of, mapped, sample_rows, with_prompt
from hf_rlft.text.modeling import UNTRAINED_CHAT_TEMPLATE, Source, Trained, positions, prompt_ids
from hf_rlft.text.rewards import BUILT_IN
from hf_rlft.tokens.grammar import Grammar
from hf_rlft.tokens.text import UNTRAINED, learn_tokenizer, load_tokenizer
from hf_rlft.trainers.base import BaseTrainer, as_list
from hf_rlft.trainers.configs import check_batch_fills
from hf_rlft.trainers.grpo import GRPOTrainer
from hf_rlft.trainers.ppo import PPOTrainer
from hf_rlft.trainers.sft import WeightedSFTTrainer

logger = logging.getLogger(__name__)

# An untrained model's tokenizer learns from so many rows.
_TOKENIZER_ROWS = 10_000


class TextTrainer(BaseTrainer):
    """What the three trainers share. Other keywords are those of the core's trainer.

    Args:
        model: A name as in `args.model_name_or_path`, which is the default, or a loaded model.
        train_dataset: In any of TRL's formats.
        grammar: By default the one that `args` names, or else the one that is saved with `model`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        *,
        processing_class: Any = None,
        grammar: Grammar | None = None,
        **kwargs: Any,
    ) -> None:
        args = self.checked_args(args)
        if not train_dataset:
            raise InputError("The trainer needs a `train_dataset`. Pass the 'train' split of `load_data`.")
        is_loaded = not isinstance(model, str | Path | None)
        source = Source(model.config.name_or_path or UNTRAINED) if is_loaded else Source.named_in(args, model)
        if is_loaded and source.name == UNTRAINED and processing_class is None:
            raise InputError("This model is saved nowhere, so pass its tokenizer as `processing_class`.")
        tokenizer = processing_class or _tokenizer(source, train_dataset)
        config = model.config if is_loaded else source.config()
        grammar = grammar or args.build_grammar(tokenizer) or source.grammar()
        self.trained = Trained.read(source.folder) if source.folder else Trained()
        # A loaded model may have changed since it had its name, so cannot be the base of a comparison.
        self.trained.base = None if is_loaded else asdict(source)
        self.trained.is_conversational = format_of(train_dataset[0])[1] == "messages"
        needs_pairs = grammar is not None or config.is_encoder_decoder
        kwargs["train_dataset"] = self.examples(train_dataset, args, tokenizer, needs_pairs)
        if eval_dataset is not None and (held_out := self.examples(eval_dataset, args, tokenizer, needs_pairs)):
            kwargs["eval_dataset"] = sample_rows(held_out, args.validation_examples)
        kwargs |= {"args": args, "processing_class": tokenizer, "grammar": grammar}

        has_adapter = hasattr(model, "peft_config") if is_loaded else source.adapter is not None
        if args.use_peft and not has_adapter:
            kwargs.setdefault("peft_config", trl.get_peft_config(args))
            if config.is_encoder_decoder:
                kwargs["peft_config"].task_type = "SEQ_2_SEQ_LM"
        if is_loaded:
            super().__init__(model=model, **kwargs)
            return
        if not has_adapter:
            loading = {"dtype": source.dtype, "attn_implementation": args.attn_implementation}
            # TRL would spread the model over every GPU that it sees. A quantized one cannot be moved after loading.
            is_quantized = args.load_in_4bit or args.load_in_8bit
            loading["device_map"] = {"": str(args.device)} if is_quantized else None
            args.model_init_kwargs = loading | (args.model_init_kwargs or {})
            kwargs.setdefault("quantization_config", trl.get_quantization_config(args))
        with source.for_trl(tokenizer) as model:
            super().__init__(model=model, **kwargs)

    @staticmethod
    def examples(rows: Dataset, args: Any, tokenizer: Any, needs_pairs: bool) -> Dataset:
        """Return what the core's trainer reads. `needs_pairs` asks for one prompt and one completion in each row."""
        raise NotImplementedError

    def save_final_model(self, folder: Path) -> None:
        super().save_final_model(folder)
        if self.args.should_save:
            self.trained.write(folder)


class TextSFTTrainer(TextTrainer, WeightedSFTTrainer):
    """A `WeightedSFTTrainer` that loads its model, adapter and grammar as a `TextSFTConfig` says.

    Call it as `TextSFTTrainer(model, args, train_dataset, eval_dataset)`. `model` is a loaded model, or a name as in
    `args.model_name_or_path`, which is the default. The datasets are in any of TRL's formats, as `load_data` returns
    them. `grammar` is by default the one that `args` describes, or else the one that is saved with the model. Other
    keywords go to `WeightedSFTTrainer`.
    """

    config_class = TextSFTConfig

    @staticmethod
    def examples(rows: Dataset, args: Any, tokenizer: Any, needs_pairs: bool) -> Dataset:
        """Return the rows with only the text columns that SFT learns from."""
        columns = set(rows.column_names)
        if "completion" in columns and "prompt" in columns:
            unread = {"messages", args.dataset_text_field}
        elif "messages" in columns and needs_pairs:
            rows, unread = mapped(rows.remove_columns([*columns & {"prompt"}]), with_prompt), {args.dataset_text_field}
        elif "messages" in columns or (args.dataset_text_field in columns and not needs_pairs):
            unread = {"prompt"}
        else:
            wanted = "`prompt` and `completion`, or `messages`" + ("" if needs_pairs else ", or `text`")
            raise InputError(
                f"SFT needs the columns {wanted}, but the data has {sorted(columns)}. "
                "Name the answers' column with `--prepare.completion_column NAME`."
            )
        rows = rows.remove_columns([name for name in rows.column_names if name in unread])
        if "completion" in rows.column_names and (missing := sum(not cell for cell in rows["completion"])):
            raise InputError(f"{missing} rows have no completion, which SFT needs. Write them, or delete the rows.")
        # In memory, so that TRL leaves no cache files in a folder of prepared data.
        return rows.flatten_indices(keep_in_memory=True)


class TextRLTrainer(TextTrainer):
    """What GRPO and PPO share.

    Args:
        reward_funcs: As in TRL. They follow those that `args` names.
        costs: These follow those that `args` names.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *datasets: Any,
        reward_funcs: Any = None,
        costs: Cost | Sequence[Cost] | None = None,
        **kwargs: Any,
    ) -> None:
        args = self.checked_args(args)
        named_rewards, named_costs = args.build_scorers(args.makers(), args.device)
        if not (rewards := named_rewards + as_list(reward_funcs)):
            raise InputError("There is no reward. Name some `reward_funcs`.")
        super().__init__(model, args, *datasets, reward_funcs=rewards, costs=named_costs + as_list(costs), **kwargs)
        stops = (args.generation_kwargs or {}).get("stop_strings")
        self.trained = replace(
            self.trained,
            max_completion_length=args.max_completion_length,
            chat_template_kwargs=args.chat_template_kwargs or {},
            stop_strings=as_list(stops) or None,
        )

    @staticmethod
    def examples(rows: Dataset, args: Any, tokenizer: Any, needs_pairs: bool) -> Dataset:
        """Return the rows that fit `max_prompt_length`, each with a `prompt`."""
        rows = _with_prompts(rows)
        if args.max_prompt_length is None:
            return rows
        lengths = _prompt_lengths(rows, args, tokenizer)
        kept = [place for place, length in enumerate(lengths) if length <= args.max_prompt_length]
        if len(kept) < len(rows):
            logger.warning(
                "%d of %d prompts are over `max_prompt_length`, so left out.", len(rows) - len(kept), len(rows)
            )
        return rows.select(kept, keep_in_memory=True)


class TextGRPOTrainer(TextRLTrainer, GRPOTrainer):
    """A `GRPOTrainer` that loads its model, adapter, grammar and rewards as a `TextGRPOConfig` says.

    Call it as `TextGRPOTrainer(model, args, train_dataset, eval_dataset)`. `model` is a loaded model, or a name as in
    `args.model_name_or_path`, which is the default. The datasets are in any of TRL's formats, as `load_data` returns
    them. `grammar` is by default the one that `args` describes, or else the one that is saved with the model.

    The keywords `reward_funcs` and `costs` add to those that `args` names, and other keywords go to `GRPOTrainer`.
    Prompts are tokenized as TRL does it, so a control token that is spelled in a prompt acts as that token.
    """

    config_class = TextGRPOConfig


class TextPPOTrainer(TextRLTrainer, PPOTrainer):
    """A `PPOTrainer` that loads its model, adapter, grammar and rewards as a `TextPPOConfig` says.

    Call it as `TextPPOTrainer(model, args, train_dataset, eval_dataset)`. `model` is a loaded model, or a name as in
    `args.model_name_or_path`, which is the default. The datasets are in any of TRL's formats, as `load_data` returns
    them. `grammar` is by default the one that `args` describes, or else the one that is saved with the model.

    The keywords `reward_funcs` and `costs` add to those that `args` names, and other keywords go to `PPOTrainer`.
    Prompts are tokenized as TRL does it, so a control token that is spelled in a prompt acts as that token.
    """

    config_class = TextPPOConfig


def _tokenizer(source: Source, rows: Dataset) -> Any:
    if source.name != UNTRAINED:
        return source.tokenizer()

    def texts(row: Row) -> list[str]:
        cells = [row.get(name) or [] for name in (*TEXT_COLUMNS, "solution")]
        return [
            str(part.get("content") if isinstance(part, dict) else part) for cell in cells for part in as_list(cell)
        ]

    learned = learn_tokenizer((text for row in sample_rows(rows, _TOKENIZER_ROWS) for text in texts(row)), False)
    # A completion follows its prompt with nothing between, and a grammar spells it with no space before it.
    learned.backend_tokenizer.pre_tokenizer.add_prefix_space = False
    learned.chat_template = UNTRAINED_CHAT_TEMPLATE if format_of(rows[0])[1] == "messages" else None
    return learned


def _prompt_lengths(rows: Dataset, args: Any, tokenizer: Any) -> list[int]:
    batches = (batch["prompt"] for batch in rows.select_columns("prompt").iter(1024))
    return [len(ids) for batch in batches for ids in prompt_ids(tokenizer, batch, args.chat_template_kwargs or {})]


def check_stages(data: DatasetDict, configs: dict[str, Any]) -> None:
    """Refuse a recipe that would fail after a stage has trained. A run calls this, and it loads no weights."""
    stages = {name: args for name, args in configs.items() if name != "evaluation"}
    first_name, first = next(iter(stages.items()))
    with prefixed(f"{first_name}:"):
        source = Source.named_in(first)
        config, tokenizer = source.config(), _tokenizer(source, data["train"])
        has_template = tokenizer.chat_template or getattr(first, "chat_template_path", None)
        if format_of(data["train"][0])[1] == "messages" and not has_template:
            raise InputError(f"the data has messages, but '{source.name}' has no chat template. Name a chat model.")
    adapted = has_grammar = None
    for name, args in stages.items():
        with prefixed(f"{name}:"):
            if args.model_name_or_path not in (None, first.model_name_or_path):
                raise InputError(f"a recipe has one base model, which {first_name} names. Remove `model_name_or_path`.")
            if args.model_name_or_path is not None:
                adapted, has_grammar = None, source.grammar() is not None
            if "revision" in (args.model_init_kwargs or {}):
                raise InputError("give the model's revision as `model_revision`, not in `model_init_kwargs`.")
            if args.use_peft and args.model_name_or_path == UNTRAINED:
                raise InputError("an untrained model has nothing to adapt. Remove `use_peft`.")
            if args.use_peft and adapted and any(getattr(args, key) != getattr(adapted, key) for key in ADAPTER_KEYS):
                raise InputError("it goes on with the adapter of the stage before. Remove `use_peft` and its settings.")
            adapted = adapted or (args if args.use_peft else None)
            has_grammar = _check_grammar(args, tokenizer, data) or has_grammar
            if isinstance(args, TextSFTConfig):
                TextSFTTrainer.examples(data["train"], args, tokenizer, bool(has_grammar or config.is_encoder_decoder))
            else:
                _check_rl(args, config, tokenizer, data)
    evaluation, columns = configs["evaluation"], with_prompt(data["train"][0])
    with prefixed("evaluation:"):
        evaluation.check_user_scorers()
        _check_scorers(evaluation.named_scorers(), columns)
        for column in evaluation.baselines:
            if column not in columns:
                raise InputError(f"`baselines` names '{column}', which is no column. {suggest(column, columns)}")


def _check_grammar(args: Any, tokenizer: Any, data: DatasetDict) -> bool:
    grammar, column = args.build_grammar(tokenizer), args.grammar_column
    for split, rows in data.items() if column else []:
        if column not in rows.column_names:
            raise InputError(f"the grammar's column '{column}' is missing. {suggest(column, rows.column_names)}")
        seen = set()
        for number, cell in enumerate(rows[column], start=1):
            if repr(cell) not in seen:
                seen.add(repr(cell))
                with prefixed(f"'{split}', row {number}:"):
                    grammar.for_example({column: cell})
    return grammar is not None


def _check_rl(args: Any, config: Any, tokenizer: Any, data: DatasetDict) -> None:
    if not args.reward_funcs:
        raise InputError("there is no reward. Name some `reward_funcs`.")
    prompts = {split: _with_prompts(rows) for split, rows in data.items()}
    _check_scorers(args, prompts["train"][0])
    if not isinstance(prompts["train"][0]["prompt"], str) and not tokenizer.chat_template:
        # SFT will give the model its template, without which there are no tokens to count.
        return
    lengths = {split: _prompt_lengths(rows, args, tokenizer) for split, rows in prompts.items()}
    limit = args.max_prompt_length or math.inf
    usable = {split: sum(length <= limit for length in lengths[split]) for split in ("train", "validation")}
    check_batch_fills(args, usable["train"], "prompts")
    if args.eval_strategy != "no" and not usable["validation"]:
        raise InputError("every validation prompt is over `max_prompt_length`. Raise it.")
    room, completion = positions(config) or 0, args.max_completion_length or 0
    for split in lengths if room else []:
        for number, length in enumerate(lengths[split], start=1):
            needed = max(length, completion) if config.is_encoder_decoder else length + completion
            if needed > room and (length <= limit or split != "train"):
                raise InputError(
                    f"'{split}', row {number}: a prompt of {length} tokens and a `max_completion_length` of "
                    f"{completion} do not fit the model's {room} positions. Shorten one of them."
                )


def _with_prompts(rows: Dataset) -> Dataset:
    if "prompt" not in (first := with_prompt(rows[0])):
        raise InputError("RL needs prompts, but the data has only `text`. Set `--prepare.prompt_column NAME`.")
    return rows if first.keys() == set(rows.column_names) else mapped(rows, with_prompt)


def _check_scorers(named: TextScorerKeys, row: Row) -> None:
    for name, options in named.scorer_options():
        if name in BUILT_IN:
            if "solution" in BUILT_IN[name](options).columns and "solution" not in row:
                raise InputError(f"'{name}' needs a column `solution`. Name it with `--prepare.solution_column NAME`.")
        elif ":" not in name:
            find_label(read_config(options.model or name), options.label)
            load_tokenizer(options.model or name)
