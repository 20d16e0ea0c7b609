"""A text-motion encoder whose captions are read by a frozen, pretrained sentence model.

A few thousand captions are too few to learn a language from, so this one knows words that training never used.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, PreTrainedConfig

from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.mirror import mirror_words, sided_words
from hf_rlft.motion.data.skeleton import NUM_FEATURES, skeleton_for
from hf_rlft.motion.modeling.encoder import ContrastiveEncoder, length_mask
from hf_rlft.rewards.text_models import TextModel

_MAX_TOKENS = 64
# In units of the spread of the sentence model's states.
_SIDE_OFFSET = 2.0
_MAX_CACHED_CAPTIONS = 100_000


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
    """Its text tower reads the sentence model's state at every token.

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
        counts = torch.tensor([len(own) for own in states])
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
