"""Scores of pairs of texts, from pretrained encoders."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification

from hf_rlft.errors import InputError
from hf_rlft.models.pretrained import read_config
from hf_rlft.tokens.text import TextTokenizer, load_tokenizer

_BATCH_SIZE = 64
# A CPU gains nothing from larger batches, and long texts would be padded more and fill its memory.
_CHARACTERS_ON_A_CPU = 6000
# By a model's name: the layer that BERTScore's authors chose (arXiv 1904.09675).
_BERTSCORE_LAYERS = {"bert-base-uncased": 9, "distilbert-base-uncased": 5, "roberta-base": 10, "roberta-large": 17}


def entailment_label(name: str) -> int:
    """Find it by its name, since NLI models order their labels differently."""
    labels = read_config(name).id2label
    found = [int(index) for index, label in labels.items() if label.lower().startswith("entail")]
    if len(found) != 1:
        raise InputError(f"'{name}' has the labels {list(labels.values())}. Name an NLI model, which has 'entailment'.")
    return found[0]


def bertscore_layer(name: str, layer: int | None) -> int:
    count = read_config(name).num_hidden_layers
    layer = _BERTSCORE_LAYERS.get(name.rpartition("/")[2], count) if layer is None else layer
    if layer > count:
        raise InputError(f"BERTScore is asked for layer {layer} of '{name}', which has {count}. Lower it.")
    return layer


class TextModel:
    """A frozen Hub model with its tokenizer. Texts are cut at `max_length` tokens."""

    def __init__(self, kind: Any, name: str, max_length: int, device: str | torch.device | None) -> None:
        config = read_config(name)
        self.tokenizer = load_tokenizer(name)
        self.tokenizer.padding_side = "right"
        self.text_tokenizer = TextTokenizer(self.tokenizer)
        # Layers that a checkpoint lacks are drawn at random, which must not move the training run's generator.
        with torch.random.fork_rng([]):
            self.model = kind.from_pretrained(name, dtype=torch.float32).to(device or "cpu").eval()
        self.max_length = min(
            max_length, self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", max_length)
        )

    def batches(self, *sides: Sequence[str]) -> Iterator[tuple[list[int], Any]]:
        """Yield rows of like length, as their places and their tokens. Two sides make pairs."""
        sizes = [sum(map(len, texts)) for texts in zip(*sides, strict=True)]
        most, groups = _CHARACTERS_ON_A_CPU if self.model.device.type == "cpu" else math.inf, list[list[int]]()
        for row in sorted(range(len(sizes)), key=sizes.__getitem__):
            if not groups or len(groups[-1]) == _BATCH_SIZE or (len(groups[-1]) + 1) * sizes[row] > most:
                groups.append([])
            groups[-1].append(row)
        for rows in groups:
            texts = ([side[row] for row in rows] for side in sides)
            tokens = self.text_tokenizer(
                *texts, padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
            )
            yield rows, tokens.to(self.model.device)


class SentenceSimilarity(TextModel):
    """The cosine between mean-pooled embeddings."""

    DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"

    def __init__(self, model: str = DEFAULT, max_length: int = 128, device: str | torch.device | None = None) -> None:
        super().__init__(AutoModel, model, max_length, device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], references: Sequence[str]) -> list[float]:
        distinct = list(dict.fromkeys([*texts, *references]))
        embeddings: dict[str, Tensor] = {}
        for rows, tokens in self.batches(distinct):
            states = self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
            pooled = nn.functional.normalize(states.sum(dim=1), dim=-1).cpu()
            embeddings.update(zip((distinct[row] for row in rows), pooled, strict=True))
        return [float(embeddings[text] @ embeddings[other]) for text, other in zip(texts, references, strict=True)]


class Entailment(TextModel):
    """The probability that each premise entails its hypothesis."""

    DEFAULT = "cross-encoder/nli-MiniLM2-L6-H768"

    def __init__(self, model: str = DEFAULT, max_length: int = 256, device: str | torch.device | None = None) -> None:
        self.label = entailment_label(model)
        super().__init__(AutoModelForSequenceClassification, model, max_length, device)

    @torch.no_grad()
    def __call__(self, premises: Sequence[str], hypotheses: Sequence[str]) -> list[float]:
        probabilities = torch.zeros(len(premises))
        for rows, tokens in self.batches(premises, hypotheses):
            probabilities[rows] = self.model(**tokens).logits.softmax(dim=-1)[:, self.label].cpu()
        return probabilities.tolist()


class Support(Entailment):
    """The probability that a document entails a sentence: the highest over windows that cover the document."""

    def __init__(
        self, model: str = Entailment.DEFAULT, max_length: int = 512, device: str | torch.device | None = None
    ) -> None:
        load_tokenizer(model, needs_offsets=True)
        super().__init__(model, max_length, device)
        # A quarter is left for the sentence and the special tokens.
        self.window = self.max_length * 3 // 4

    def __call__(self, premises: Sequence[str], hypotheses: Sequence[str]) -> list[float]:
        windows = {document: self.windows(document) for document in set(premises)}
        asked = [[(part, text) for part in windows[whole]] for whole, text in zip(premises, hypotheses, strict=True)]
        # The samples of a group share many of their sentences.
        pairs = list(dict.fromkeys(pair for of_row in asked for pair in of_row))
        scores = super().__call__([part for part, _ in pairs], [text for _, text in pairs])
        by_pair = dict(zip(pairs, scores, strict=True))
        return [max(by_pair[pair] for pair in of_row) for of_row in asked]

    def windows(self, document: str) -> list[str]:
        """Return parts that overlap by at least a third, so that a short passage is whole in one of them."""
        tokens = self.text_tokenizer([document], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = tokens["offset_mapping"][0]
        if (last := len(spans) - self.window) <= 0:
            return [document]
        starts = [*range(0, last, self.window * 2 // 3), last]
        return [document[spans[start][0] : spans[start + self.window - 1][1]] for start in starts]


class BERTScore(TextModel):
    """BERTScore's F1 with no idf, rescaled so that `baseline` is 0. An empty text has an F1 of 0.

    Args:
        layer: By default, the one that the paper chose for this model, or else the last.
    """

    DEFAULT = "google-bert/bert-base-uncased"

    def __init__(
        self,
        model: str = DEFAULT,
        layer: int | None = None,
        baseline: float = 0.0,
        max_length: int = 512,
        device: str | torch.device | None = None,
    ) -> None:
        if not baseline < 1:
            raise InputError(f"BERTScore's baseline must be under 1, but is {baseline}.")
        self.layer, self.baseline = bertscore_layer(model, layer), baseline
        super().__init__(AutoModel, model, max_length, device)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], references: Sequence[str]) -> list[float]:
        scores: list[float] = []
        # A few pairs at a time, since every token's embedding is held until they are compared.
        for start in range(0, len(texts), 8 * _BATCH_SIZE):
            sides = [side[start : start + 8 * _BATCH_SIZE] for side in (texts, references)]
            embedded = self._embed(list(dict.fromkeys([*sides[0], *sides[1]])))
            scores += [_greedy_f1(*embedded[text], *embedded[other]) for text, other in zip(*sides, strict=True)]
        return [(score - self.baseline) / (1 - self.baseline) for score in scores]

    def _embed(self, texts: list[str]) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each text's unit vectors, and which of them are not the marks of its start and end."""
        marks = torch.tensor([i for i in (self.tokenizer.cls_token_id, self.tokenizer.sep_token_id) if i is not None])
        embedded = {}
        for rows, tokens in self.batches(texts):
            states = self.model(**tokens, output_hidden_states=True).hidden_states[self.layer]
            states, ids, mask = (
                nn.functional.normalize(states, dim=-1).cpu(),
                tokens["input_ids"].cpu(),
                tokens["attention_mask"].bool().cpu(),
            )
            for index, row in enumerate(rows):
                embedded[texts[row]] = states[index, mask[index]], ~torch.isin(ids[index, mask[index]], marks)
        return embedded


def _greedy_f1(first: Tensor, first_counts: Tensor, second: Tensor, second_counts: Tensor) -> float:
    """Match each token with its nearest in the other text. The marks can be matched, but are not averaged."""
    if not first_counts.any() or not second_counts.any():
        return 0.0
    cosines = first @ second.T
    precision, recall = cosines.amax(dim=1)[first_counts].mean(), cosines.amax(dim=0)[second_counts].mean()
    return float(2 * precision * recall / (precision + recall))
