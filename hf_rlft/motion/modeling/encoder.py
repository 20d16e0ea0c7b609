"""Encoders that put captions and motions in one space: one judges, and another rewards."""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from accelerate.utils import gather
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, PreTrainedConfig

from hf_rlft.models.pretrained import read_config
from hf_rlft.models.saving import SystemModel
from hf_rlft.motion.data.clips import FRAMES_PER_CODE, iter_features, mirror_words, sided_words
from hf_rlft.motion.data.features import feature_statistics
from hf_rlft.motion.data.skeleton import NUM_FEATURES, skeleton_for
from hf_rlft.motion.modeling.vqvae import new_config
from hf_rlft.rewards.text_models import TextModel

if TYPE_CHECKING:
    from datasets import Dataset

_PADDING, _UNKNOWN = 0, 1
_BATCH_SIZE = 256
_MAX_TOKENS = 64
# In units of the spread of the sentence model's states.
_SIDE_OFFSET = 2.0
_MAX_CACHED_CAPTIONS = 100_000


class TextMotionEncoderConfig(PreTrainedConfig):
    """The sizes of a `TextMotionEncoder`.

    `architecture` is `convolutional`, which pools convolutions over the motion and reads the caption as a bag of words,
    or `recurrent`, which has a GRU for each. `words` is the vocabulary, and `num_features` is the number of features in
    a frame. The other fields are described with the keys of the recipe stage `evaluator`.
    """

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


class ContrastiveEncoder(SystemModel):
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

    def initialize_module(self, module: nn.Module) -> None:
        """Keep torch's own initialisation, but let words start small: one that is seldom seen then says little."""
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.1)

    def collate(self, pairs: Sequence[tuple[str, np.ndarray]]) -> dict[str, Tensor]:
        """Pad pairs of a caption and a clip's features into a batch for `forward`."""
        captions, clips = zip(*pairs, strict=True)
        return {**self._pad_captions(captions), **self._pad_clips(clips)}

    def embed_captions(self, captions: Sequence[str]) -> np.ndarray:
        """Return a unit vector for each caption."""
        return self._in_batches(captions, self._pad_captions, self._text)

    def embed_motions(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Return a unit vector for each clip: features `(T, D)`, not normalised, of 4 frames or more."""
        return self._in_batches(clips, self._pad_clips, self._motion)

    def _loss(self, texts: Tensor, motions: Tensor) -> dict[str, Tensor]:
        if self.training and torch.distributed.is_available() and torch.distributed.is_initialized():
            texts, motions = _with_other_processes(texts), _with_other_processes(motions)
        logits = texts @ motions.T / self.config.contrastive_temperature
        pairs = torch.arange(len(logits), device=logits.device)
        return {"loss": (nn.functional.cross_entropy(logits, pairs) + nn.functional.cross_entropy(logits.T, pairs)) / 2}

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
    """Embeds captions and motions as unit vectors, so that a caption lies close to its motion.

    Once `TextMotionEncoderTrainer` has trained it, it serves as a trainer's `evaluator` or `reward_encoder`, and
    `embed_captions` and `embed_motions` give its vectors. It learns its words from the training captions alone, so it
    needs no download.
    """

    config_class = TextMotionEncoderConfig

    def __init__(self, config: TextMotionEncoderConfig) -> None:
        super().__init__(config)
        width, size = config.hidden_size, config.embedding_size
        self.word_ids = {word: number for number, word in enumerate(config.words or [], start=_UNKNOWN + 1)}
        self.word_embeddings = nn.Embedding(len(self.word_ids) + 2, width, padding_idx=_PADDING)
        # Like the published evaluator, it does not see the contact columns.
        self.seen_columns = skeleton_for(config.num_features).contacts.start
        if config.architecture == "recurrent":
            self.motion: nn.Module = _Recurrent(self.seen_columns, width, size, stride=4)
            self.text: nn.Module = _Recurrent(width, width, size, stride=1)
        else:
            self.motion, self.text = _Convolutions(self.seen_columns, width, size), _BagOfWords(width, size)
        self.post_init()

    @classmethod
    def from_clips(cls, clips: "Dataset", device: Any = "cpu", **config: Any) -> ContrastiveEncoder:
        """Return an untrained encoder with the words, the mean and the standard deviation of a split.

        Args:
            clips: The training split, from `load_data`.
            device: Where the encoder and any sentence model are put.
            **config: Fields of `TextMotionEncoderConfig`. With `text_model`, the name of a sentence model, the encoder
                reads captions through that frozen model, and also takes `crop_share`, `dropout` and `side_weight`.
        """
        mean, std = map(torch.from_numpy, feature_statistics(iter_features(clips)))
        captions, config["num_features"] = list(chain.from_iterable(clips["captions"])), len(mean)
        model: ContrastiveEncoder
        if name := config.pop("text_model", None):
            config["text_model"] = str(Path(name).resolve() if Path(name).exists() else name)
            config["text_size"] = read_config(config["text_model"]).hidden_size
            model = SentenceMotionEncoder(new_config(SentenceMotionEncoderConfig, **config)).to(device)
            model.fit_captions(captions)
        else:
            words = sorted({word for caption in captions for word in split_words(caption)})
            model = cls(new_config(TextMotionEncoderConfig, words=words, **config))
        model.mean, model.std = mean, std
        return model.to(device)

    def forward(
        self, word_ids: Tensor, features: Tensor, lengths: Tensor, return_loss: bool = True
    ) -> dict[str, Tensor]:
        """Return the contrastive loss (InfoNCE) of a batch from `collate`."""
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


class SentenceMotionEncoderConfig(PreTrainedConfig):
    """`text_model` is a Hub id or a folder, and `text_size` is its width. Its weights are not saved with ours."""

    model_type = "hf_rlft_sentence_motion_encoder"

    format_version: int = 1
    architecture: str = "convolutional"
    text_model: str = ""
    text_size: int = 384
    num_features: int = NUM_FEATURES
    hidden_size: int = 128
    embedding_size: int = 32
    contrastive_temperature: float = 0.1
    feature_noise: float = 0.1
    crop_share: float = 0.0
    dropout: float = 0.1
    side_weight: float = 0.0


class _Tower(nn.Module):
    """Residual layers over a sequence, then its mean and its maximum."""

    def __init__(self, inputs: int, config: SentenceMotionEncoderConfig, dilations: Sequence[int]) -> None:
        super().__init__()
        width, is_recurrent = config.hidden_size, config.architecture == "recurrent"
        convolutions = (nn.Conv1d(width, width, 3, padding=gap, dilation=gap) for gap in dilations)
        self.input = nn.Linear(inputs, width)
        self.layers = nn.ModuleList([nn.GRU(width, width, batch_first=True)] if is_recurrent else convolutions)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.layers)
        self.dropout = nn.Dropout(config.dropout)
        self.output = nn.Linear(2 * width, config.embedding_size)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        mask, states = length_mask(states, lengths), nn.functional.gelu(self.input(states))
        for norm, layer in zip(self.norms, self.layers, strict=True):
            if isinstance(layer, nn.GRU):
                states = states + layer(norm(states))[0]
            else:
                # Zeroed, so that an embedding does not depend on the padding that its batch gives it.
                states = states + self.dropout(nn.functional.gelu(layer((norm(states) * mask).mT).mT))
        pooled = [(states * mask).sum(dim=1) / lengths[:, None], states.masked_fill(~mask, -torch.inf).amax(dim=1)]
        return self.output(self.dropout(torch.cat(pooled, dim=1)))


class SentenceMotionEncoder(ContrastiveEncoder):
    """Reads captions through a frozen sentence model, and so knows words that a few thousand captions never use.

    To a sentence model, left and right are nearly one word. So their states are moved apart, and with `side_weight`
    a clip must fit its caption better than the same caption with the sides swapped.
    """

    config_class = SentenceMotionEncoderConfig
    text_mean: Tensor
    text_std: Tensor

    def __init__(self, config: SentenceMotionEncoderConfig) -> None:
        super().__init__(config)
        skeleton, columns = skeleton_for(config.num_features), range(config.num_features)
        # Rotations say again what positions say, at twice the size.
        self.seen_columns = [*columns[: skeleton.positions.stop], *columns[skeleton.velocities]]
        self.motion = _Tower(FRAMES_PER_CODE * len(self.seen_columns), config, dilations=(1, 2, 4))
        self.text = _Tower(config.text_size, config, dilations=(1,))
        self.register_buffer("text_mean", torch.zeros(config.text_size))
        self.register_buffer("text_std", torch.ones(1))
        self._token_states: dict[str, Tensor] = {}
        self.post_init()

    def with_sentence_model(self) -> Self:
        """Load the sentence model, if that is not done yet, and put it on this model's device."""
        if not hasattr(self, "sentence_model"):
            self.sentence_model = TextModel(AutoModel, self.config.text_model, _MAX_TOKENS, self.device)
        self.sentence_model.model.to(self.device)
        return self

    def load_extra_files(self, folder: Path) -> None:
        # Now and not on first use, since under ZeRO-3 a model that is loaded during training is sharded.
        self.with_sentence_model()

    def fit_captions(self, captions: Sequence[str]) -> None:
        """Take the mean and the spread of the sentence model's states from the training captions."""
        distinct = self._read(sorted(set(captions)))
        states = torch.cat(distinct[:: len(distinct) // 4096 + 1])[:, :-1].float()
        self.text_mean.copy_(states.mean(dim=0))
        self.text_std.copy_((states - states.mean(dim=0)).std())

    def collate(self, pairs: Sequence[tuple[str, np.ndarray]]) -> dict[str, Tensor]:
        """After the captions come the mirrors of those that name a side, which are in the rows `sided`."""
        captions, clips = zip(*pairs, strict=True)
        sided = [row for row, text in enumerate(captions) if self.config.side_weight and mirror_words(text) != text]
        texts = [*captions, *(mirror_words(captions[row]) for row in sided)]
        return {**self._pad_clips(clips), **self._pad_captions(texts), "sided": torch.tensor(sided, dtype=torch.long)}

    def forward(
        self,
        features: Tensor,
        lengths: Tensor,
        token_states: Tensor,
        token_counts: Tensor,
        sided: Tensor,
        return_loss: bool = True,
    ) -> dict[str, Tensor]:
        if self.training and self.config.crop_share:
            features, lengths = random_crops(features, lengths, self.config.crop_share)
        texts, swapped = self._text(token_states, token_counts, sided).split([len(features), len(sided)])
        motions = self._motion(features, lengths)
        margins = ((texts[sided] - swapped) * motions[sided]).sum(dim=1) / self.config.contrastive_temperature
        side_loss = nn.functional.softplus(-margins).sum() / max(len(sided), 1)
        return {"loss": self._loss(texts, motions)["loss"] + self.config.side_weight * side_loss}

    def _text(self, token_states: Tensor, token_counts: Tensor, sided: Tensor | None = None) -> Tensor:
        states, sides = (token_states[..., :-1] - self.text_mean) / self.text_std, token_states[..., -1:]
        # The same channels are dropped from every token, or its neighbours would fill them in, and from a mirror.
        kept = self.text.dropout(torch.ones_like(states[:, :1]))
        if sided is not None:
            kept = torch.cat([kept[: len(kept) - len(sided)], kept[sided]])
        states = states * kept + _SIDE_OFFSET * sides
        return nn.functional.normalize(self.text(states, token_counts), dim=-1)

    def _motion(self, features: Tensor, lengths: Tensor) -> Tensor:
        seen = torch.tensor(self.seen_columns, device=features.device)
        steps = features.size(1) // FRAMES_PER_CODE
        states = features[:, : steps * FRAMES_PER_CODE].index_select(2, seen)
        states = self._with_noise((states - self.mean[seen]) / self.std[seen]).reshape(len(states), steps, -1)
        return nn.functional.normalize(self.motion(states, lengths // FRAMES_PER_CODE), dim=-1)

    def _pad_captions(self, captions: Sequence[str]) -> dict[str, Tensor]:
        states = self._read(captions)
        counts = torch.tensor([len(tokens) for tokens in states])
        return {"token_states": pad_sequence(states, batch_first=True).float(), "token_counts": counts}

    @torch.no_grad()
    def _read(self, captions: Sequence[str]) -> list[Tensor]:
        """Return each caption's states `(tokens, text_size + 1)`, whose last column is each token's side.

        They are kept, since the model behind them is frozen.
        """
        if len(self._token_states) > _MAX_CACHED_CAPTIONS:
            self._token_states.clear()
        if unread := [caption for caption in dict.fromkeys(captions) if caption not in self._token_states]:
            for rows, tokens in self.with_sentence_model().sentence_model.batches(unread):
                states = self.sentence_model.model(**tokens).last_hidden_state.half().cpu()
                states, masks = nn.functional.pad(states, (0, 1)), tokens["attention_mask"].bool().cpu()
                for index, caption in enumerate(unread[row] for row in rows):
                    for start, side in sided_words(caption):
                        if (token := tokens.char_to_token(index, start)) is not None:
                            states[index, token, -1] = side
                    self._token_states[caption] = states[index, masks[index]]
        return [self._token_states[caption] for caption in captions]


def random_crops(features: Tensor, lengths: Tensor, most_cut: float) -> tuple[Tensor, Tensor]:
    """Cut up to the share `most_cut` from the ends of each of the padded clips `(B, T, D)`."""
    share, place = torch.rand(2, len(lengths), device=lengths.device)
    kept = (lengths * (1 - most_cut * share)).ceil().long().clamp(min=FRAMES_PER_CODE)
    starts = (place * (lengths - kept + 1)).long()
    frames = (starts[:, None] + torch.arange(features.size(1), device=lengths.device)).clamp(max=features.size(1) - 1)
    return features[torch.arange(len(features), device=lengths.device)[:, None], frames], kept
