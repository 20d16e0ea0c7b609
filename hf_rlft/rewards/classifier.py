"""A sequence classifier as a reward or a cost."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerBase

from hf_rlft.errors import InputError, suggest
from hf_rlft.models.pretrained import read_config
from hf_rlft.rewards.reward import Reward
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

READS = ("completion", "prompt_and_completion")
Text = str | list[dict[str, Any]]


class ClassifierScore(Reward):
    """The probability that a classifier gives one label, or the raw score of a reward or cost model that has only one.

    Args:
        model: A Hub id, a folder, or a loaded model.
        label: The label to score, by its name.
        reads: `completion` or `prompt_and_completion`. By default a label is judged on the completion alone, while a
            model with one score reads both, as in TRL. Messages go through its chat template, if it has one.
        tokenizer: By default, the one that is saved with the model.
        max_length: A longer text loses its start, so that the completion is always read.
        name: The name in the logs. By default, the last part of the model's.
        batch_size: The most texts in one pass of the classifier.
        cache_size: How many of the most recently used scores are kept.
        device: Where the classifier runs. By default a loaded one stays where it is, and a named one goes to the
            accelerator, if there is one.
    """

    def __init__(
        self,
        model: Any,
        label: str | None = None,
        *,
        reads: str | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        max_length: int | None = None,
        name: str | None = None,
        batch_size: int = 32,
        cache_size: int = 4096,
        device: str | torch.device | None = None,
    ) -> None:
        config: Any = model.config if isinstance(model, nn.Module) else read_config(str(model))
        source = config.name_or_path or type(model).__name__
        self.label = find_label(config, label, is_loaded=isinstance(model, nn.Module))
        if (reads := reads or READS[label is None]) not in READS:
            raise InputError(f"`reads` is '{reads}'. {suggest(reads, READS)}")
        columns = ["completions"] if reads == "completion" else ["prompts", "completions"]
        name = name or Path(source).name
        super().__init__(name=name, columns=columns, batch_size=batch_size, cache_size=cache_size, device=device)

        if tokenizer is None and not config.name_or_path:
            raise InputError(f"This {source} is saved nowhere. Pass `ClassifierScore(model, tokenizer=...)`.")
        self.tokenizer = tokenizer or load_tokenizer(source)
        self._text_tokenizer = TextTokenizer(self.tokenizer)
        self._text_tokenizer.renamed.truncation_side = "left"
        limits = (max_length, self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", None))
        self.max_length = min(*filter(None, limits), 2**31)
        if not isinstance(model, nn.Module):
            # Loading must not move the training run's generator.
            with torch.random.fork_rng([]):
                model = AutoModelForSequenceClassification.from_pretrained(model, dtype=torch.float32)
            device = device or torch.accelerator.current_accelerator(check_available=True)
        self.model: Any = (model if device is None else model.to(device)).eval()
        self._is_probability = label is not None and config.problem_type != "regression"

    def score(self, **columns: list[Any]) -> list[float]:
        ids = [self._tokens(*parts) for parts in zip(*columns.values(), strict=True)]
        # A causal classifier finds a row's last token by its padding, so one that knows none must read rows alone.
        pad = self.model.config.get_text_config().pad_token_id
        logits = torch.cat([self._logits(rows, pad or 0) for rows in ([ids] if pad is not None else zip(ids))])
        if self._is_probability:
            is_exclusive = logits.size(1) > 1 and self.model.config.problem_type != "multi_label_classification"
            logits = logits.softmax(dim=1) if is_exclusive else logits.sigmoid()
        return logits[:, self.label].tolist()

    def _tokens(self, *parts: Text) -> list[int]:
        messages = [message for part in parts if not isinstance(part, str) for message in part]
        if messages and len(parts) > 1 and self.tokenizer.chat_template:
            return self.tokenizer.apply_chat_template(messages, return_dict=False)[-self.max_length :]
        text = "\n".join(message["content"] for message in messages) if messages else "".join(map(str, parts))
        ids = self._text_tokenizer([text], truncation=True, max_length=self.max_length)["input_ids"][0]
        # With no marks of its own, an empty completion would leave nothing to read.
        return ids or [self.tokenizer.eos_token_id]

    def _logits(self, rows: Any, pad: int) -> torch.Tensor:
        ids = nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], batch_first=True, padding_value=pad)
        mask = torch.arange(ids.size(1)) < torch.tensor([*map(len, rows)])[:, None]
        device = self.model.device
        return self.model(input_ids=ids.to(device), attention_mask=mask.long().to(device)).logits.float()


def find_label(config: Any, label: str | None, is_loaded: bool = False) -> int:
    """Return the place of the score among a model's outputs, and refuse a model that has no such score."""
    name, architecture = config.name_or_path or "The model", (config.architectures or [""])[0]
    if not is_loaded and not architecture.endswith("ForSequenceClassification"):
        raise InputError(
            f"'{name}' is a {architecture or config.model_type}, so its scoring head would be random. "
            "Name a trained sequence classifier."
        )
    places = {str(known).lower(): int(place) for place, known in config.id2label.items()}
    if label is None and len(places) > 1:
        raise InputError(f"'{name}' has several labels, so set `label`. {suggest('', config.id2label.values())}")
    if label is not None and str(label).lower() not in places:
        raise InputError(f"'{name}' has no label '{label}'. {suggest(str(label), config.id2label.values())}")
    return 0 if label is None else places[str(label).lower()]
