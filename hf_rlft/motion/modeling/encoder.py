"""Encoders that put captions and motions in one space: one judges, and another rewards."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from hf_rlft.motion.data.skeleton import HUMANML3D, KIT, NUM_FEATURES

_PADDING, _UNKNOWN = 0, 1
_BATCH_SIZE = 256


class TextMotionEncoderConfig(PreTrainedConfig):
    """`architecture` is `convolutional` (pooled convolutions, and a bag of words) or `recurrent` (GRUs for both)."""

    model_type = "hf_rlft_text_motion_encoder"

    format_version: int = 1
    architecture: str = "convolutional"
    words: list[str] | None = None
    num_features: int = NUM_FEATURES
    hidden_size: int = 128
    embedding_size: int = 32
    contrastive_temperature: float = 0.1
    feature_noise: float = 0.1


def split_words(caption: str) -> list[str]:
    return re.findall(r"\w+", caption.lower())


def vocabulary(captions: Iterable[str]) -> list[str]:
    return sorted({word for caption in captions for word in split_words(caption)})


def length_mask(states: Tensor, lengths: Tensor) -> Tensor:
    """Return shape `(B, T, 1)` for states `(B, T, D)`."""
    return (torch.arange(states.size(1), device=states.device) < lengths[:, None])[..., None]


def _with_other_processes(rows: Tensor) -> Tensor:
    """Add every other process's rows as negatives. The gradient is scaled up, as the processes' are then averaged."""
    count, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    parts = list(gather(rows.detach().contiguous()).chunk(count))
    parts[rank] = rows.detach() + count * (rows - rows.detach())
    return torch.cat(parts)


class _Convolutions(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.Conv1d(inputs, width, 4, 2, 1), nn.Conv1d(width, width, 4, 2, 1), nn.Conv1d(width, width, 3, 1, 1)]
        )
        self.output = nn.Linear(2 * width, outputs)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        for layer in self.layers:
            # Zeroed, so that a clip's embedding does not depend on the padding that its batch gives it.
            states = layer((states * length_mask(states, lengths)).mT).mT.relu()
            lengths = lengths // layer.stride[0]  # type: ignore[index]
        states = states * length_mask(states, lengths)
        return self.output(torch.cat([states.sum(dim=1) / lengths[:, None], states.amax(dim=1)], dim=1))


class _BagOfWords(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs))

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        return self.layers((states * length_mask(states, lengths)).sum(dim=1))


class _Recurrent(nn.Module):
    """A GRU over runs of `stride` steps, averaged over time."""

    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.input = nn.Sequential(nn.Linear(stride * inputs, width), nn.LayerNorm(width), nn.GELU())
        self.gru = nn.GRU(width, width, batch_first=True)
        self.output = nn.Linear(width, outputs)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        steps, lengths = states.size(1) // self.stride, lengths // self.stride
        states, _ = self.gru(self.input(states[:, : steps * self.stride].reshape(len(states), steps, -1)))
        return self.output((states * length_mask(states, lengths)).sum(dim=1) / lengths[:, None])


class ContrastiveEncoder(PreTrainedModel):
    """Gives a caption and its motion unit vectors that lie close together. It is trained by InfoNCE."""

    main_input_name = "features"
    # Whether `embed_captions` wants `lemma/POS` words where the data has them.
    reads_tags = False
    mean: Tensor
    std: Tensor

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.register_buffer("mean", torch.zeros(config.num_features))
        self.register_buffer("std", torch.ones(config.num_features))

    def _init_weights(self, module: nn.Module) -> None:
        """Keep torch's own initialisation, but let words start small: one that is seldom seen then says little."""
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.1)

    def collate(self, pairs: Sequence[tuple[str, np.ndarray]]) -> dict[str, Tensor]:
        captions, clips = zip(*pairs, strict=True)
        return {**self._pad_captions(captions), **self._pad_clips(clips)}

    def embed_captions(self, captions: Sequence[str]) -> np.ndarray:
        return self._in_batches(captions, self._pad_captions, self._text)

    def embed_motions(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Embed features `(T, D)`, not normalised, of 4 frames or more."""
        return self._in_batches(clips, self._pad_clips, self._motion)

    def _loss(self, texts: Tensor, motions: Tensor) -> dict[str, Tensor]:
        if self.training and torch.distributed.is_available() and torch.distributed.is_initialized():
            texts, motions = _with_other_processes(texts), _with_other_processes(motions)
        logits = texts @ motions.T / self.config.contrastive_temperature
        own = torch.arange(len(logits), device=logits.device)
        return {"loss": (nn.functional.cross_entropy(logits, own) + nn.functional.cross_entropy(logits.T, own)) / 2}

    def _with_noise(self, states: Tensor) -> Tensor:
        """Add one offset for the whole clip in training, so that a take is not known by its exact pose."""
        if self.training and self.config.feature_noise:
            return states + self.config.feature_noise * torch.randn_like(states[:, :1])
        return states

    def _pad_clips(self, clips: Sequence[np.ndarray]) -> dict[str, Tensor]:
        features = pad_sequence([torch.as_tensor(clip, dtype=torch.float32) for clip in clips], batch_first=True)
        return {"features": features, "lengths": torch.tensor([len(clip) for clip in clips])}

    @torch.no_grad()
    def _in_batches(
        self, items: Sequence[Any], pad: Callable[[Any], dict[str, Tensor]], embed: Callable[..., Tensor]
    ) -> np.ndarray:
        batches = (pad(items[start : start + _BATCH_SIZE]) for start in range(0, len(items), _BATCH_SIZE))
        embeddings = [embed(**{name: value.to(self.device) for name, value in batch.items()}) for batch in batches]
        return torch.cat(embeddings).float().cpu().numpy()


class TextMotionEncoder(ContrastiveEncoder):
    """Learns its words from the training captions alone, so needs no download."""

    config_class = TextMotionEncoderConfig

    def __init__(self, config: TextMotionEncoderConfig) -> None:
        super().__init__(config)
        width, size = config.hidden_size, config.embedding_size
        self.word_ids = {word: number for number, word in enumerate(config.words or [], start=_UNKNOWN + 1)}
        self.word_embeddings = nn.Embedding(len(self.word_ids) + 2, width, padding_idx=_PADDING)
        # Like the published evaluator, it does not see the contact columns.
        self.seen_columns = (KIT if config.num_features == KIT.num_features else HUMANML3D).contacts.start
        if config.architecture == "recurrent":
            self.motion: nn.Module = _Recurrent(self.seen_columns, width, size, stride=4)
            self.text: nn.Module = _Recurrent(width, width, size, stride=1)
        else:
            self.motion, self.text = _Convolutions(self.seen_columns, width, size), _BagOfWords(width, size)
        self.post_init()

    def forward(
        self, word_ids: Tensor, features: Tensor, lengths: Tensor, return_loss: bool = True
    ) -> dict[str, Tensor]:
        return self._loss(self._text(word_ids), self._motion(features, lengths))

    def _text(self, word_ids: Tensor) -> Tensor:
        embeddings = self.text(self.word_embeddings(word_ids), (word_ids != _PADDING).sum(dim=1))
        return nn.functional.normalize(embeddings, dim=-1)

    def _motion(self, features: Tensor, lengths: Tensor) -> Tensor:
        states = ((features - self.mean) / self.std)[..., : self.seen_columns]
        return nn.functional.normalize(self.motion(self._with_noise(states), lengths), dim=-1)

    def _pad_captions(self, captions: Sequence[str]) -> dict[str, Tensor]:
        rows = [[self.word_ids.get(word, _UNKNOWN) for word in split_words(text)] or [_UNKNOWN] for text in captions]
        return {"word_ids": pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=_PADDING)}
