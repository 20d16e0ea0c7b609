"""The text-motion evaluator of HumanML3D and KIT-ML (Guo et al., CVPR 2022), with its checkpoint's own key names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from transformers import PreTrainedConfig, PreTrainedModel

from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.skeleton import NUM_FEATURES, skeleton_for
from hf_rlft.motion.modeling.published_words import CLASSES, UNKNOWN, classed_words

_PADDED_FRAMES = 196
_SLOPE = 0.2
_BATCH_SIZE = 64


class PublishedEvaluatorConfig(PreTrainedConfig):
    """The defaults are the published sizes."""

    model_type = "hf_rlft_published_evaluator"

    format_version: int = 1
    words: list[str] | None = None
    num_features: int = NUM_FEATURES
    word_size: int = 300
    movement_size: int = 512
    motion_hidden_size: int = 1024
    text_hidden_size: int = 512
    embedding_size: int = 512


class _Movements(nn.Module):
    """Turns every four frames into one step."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.main = nn.ModuleDict({"0": nn.Conv1d(inputs, width, 4, 2, 1), "3": nn.Conv1d(width, width, 4, 2, 1)})
        self.out_net = nn.Linear(width, width)

    def forward(self, frames: Tensor, lengths: Tensor) -> Tensor:
        # Published clips are padded to 196 frames, and a clip's last step sees what the first layer makes of that
        # padding. Two more frames give the same, and the mask takes them back from a clip that had no room for any.
        states = nn.functional.leaky_relu(self.main["0"](nn.functional.pad(frames.mT, (0, 2))), _SLOPE)
        ends = lengths.clamp(min=_PADDED_FRAMES).to(states.device) // 2
        states = states * (torch.arange(states.size(2), device=states.device) < ends[:, None, None])
        return self.out_net(nn.functional.leaky_relu(self.main["3"](states), _SLOPE).mT)


class _TwoWayGRU(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.input_emb = nn.Linear(inputs, width)
        self.hidden = nn.Parameter(torch.zeros(2, 1, width))
        self.gru = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.output_net = nn.Sequential(
            nn.Linear(2 * width, width), nn.LayerNorm(width), nn.LeakyReLU(_SLOPE), nn.Linear(width, outputs)
        )

    def forward(self, steps: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.input_emb(steps), lengths, batch_first=True, enforce_sorted=False)
        _, last = self.gru(packed, self.hidden.expand(-1, len(steps), -1).contiguous())
        return self.output_net(last.transpose(0, 1).flatten(1))


class _Text(_TwoWayGRU):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__(inputs, width, outputs)
        self.pos_emb = nn.Linear(len(CLASSES), inputs)


class PublishedEvaluator(PreTrainedModel):
    """Embeds like `TextMotionEncoder`, but not as unit vectors: papers measure distances between the raw ones."""

    config_class = PublishedEvaluatorConfig
    main_input_name = "features"
    reads_tags = True
    mean: Tensor
    std: Tensor
    word_vectors: Tensor

    def __init__(self, config: PublishedEvaluatorConfig) -> None:
        super().__init__(config)
        self.word_ids = {word: number for number, word in enumerate(config.words or [UNKNOWN])}
        self.seen_columns = skeleton_for(config.num_features).contacts.start
        self.movement_encoder = _Movements(self.seen_columns, config.movement_size)
        self.motion_encoder = _TwoWayGRU(config.movement_size, config.motion_hidden_size, config.embedding_size)
        self.text_encoder = _Text(config.word_size, config.text_hidden_size, config.embedding_size)
        self.register_buffer("word_vectors", torch.zeros(len(self.word_ids), config.word_size))
        self.register_buffer("mean", torch.zeros(config.num_features))
        self.register_buffer("std", torch.ones(config.num_features))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Its weights always come from a file."""

    def embed_captions(self, captions: Sequence[str]) -> np.ndarray:
        """Embed `lemma/POS` words, as papers do, or plain text, whose lemmas and tags are then guessed."""
        return self._in_batches(captions, self._text)

    def embed_motions(self, clips: Sequence[np.ndarray]) -> np.ndarray:
        """Embed features `(T, D)`, not normalised, of 4 frames or more. Frames past a multiple of 4 are left out."""
        return self._in_batches(clips, self._motion)

    def _text(self, captions: Sequence[str]) -> Tensor:
        rows = [
            torch.tensor([(self.word_ids[word], kind) for word, kind in classed_words(caption, self.word_ids)])
            for caption in captions
        ]
        words, classes = pad_sequence(rows, batch_first=True).to(self.device).unbind(dim=-1)
        one_hot = nn.functional.one_hot(classes, len(CLASSES)).to(self.dtype)
        steps = self.word_vectors[words] + self.text_encoder.pos_emb(one_hot)
        return self.text_encoder(steps, torch.tensor([len(row) for row in rows]))

    def _motion(self, clips: Sequence[np.ndarray]) -> Tensor:
        whole = [clip[: len(clip) // FRAMES_PER_CODE * FRAMES_PER_CODE] for clip in clips]
        normalized = [(torch.tensor(clip, device=self.device).to(self.dtype) - self.mean) / self.std for clip in whole]
        lengths = torch.tensor([len(clip) for clip in whole])
        steps = self.movement_encoder(pad_sequence(normalized, batch_first=True)[..., : self.seen_columns], lengths)
        return self.motion_encoder(steps, lengths // FRAMES_PER_CODE)

    @torch.no_grad()
    def _in_batches(self, items: Sequence[Any], embed: Callable[[Any], Tensor]) -> np.ndarray:
        batches = [embed(items[start : start + _BATCH_SIZE]) for start in range(0, len(items), _BATCH_SIZE)]
        return torch.cat(batches).float().cpu().numpy()
