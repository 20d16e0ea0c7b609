"""The text-motion evaluator of HumanML3D and KIT-ML (Guo et al., CVPR 2022), with its checkpoint's own key names.

It reads captions as `lemma/POS` words, each in one of 15 classes.
"""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from transformers import PreTrainedConfig

from hf_rlft.models.saving import SystemModel
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.skeleton import NUM_FEATURES, skeleton_for

_PADDED_FRAMES = 196
_SLOPE = 0.2
_BATCH_SIZE = 64
_PARTS_OF_SPEECH = ("VERB", "NOUN", "DET", "ADP", "NUM", "AUX", "PRON", "ADJ", "ADV")
CLASSES = (*_PARTS_OF_SPEECH, "Loc", "Body", "Obj", "Act", "Desc", "OTHER")
MAX_WORDS = 20
UNKNOWN = "unk"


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


class PublishedEvaluator(SystemModel):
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


def _by_word(classes: dict[str, str]) -> dict[str, str]:
    return {word: name for name, words in classes.items() for word in words.split()}


# The evaluator was trained with these words' tags overridden.
_FIXED_CLASS = _by_word(
    {
        "Loc": "left right clockwise counterclockwise anticlockwise forward back backward up down straight curve",
        "Body": "arm chin foot feet face hand mouth leg waist eye knee shoulder thigh",
        "Obj": "stair dumbbell chair window floor car ball handrail baseball basketball",
        "Act": "walk run swing pick bring kick put squat throw hop dance jump turn stumble stop sit lift lower raise "
        "wash stand kneel stroll rub bend balance flap jog shuffle lean rotate spin spread climb",
        "Desc": "slowly carefully fast careful slow quickly happy angry sad happily angrily sadly",
    }
)
# What can be known of plain text with no tagger.
_LIKELY_TAG = _by_word(
    {
        "DET": "a an the this that these those both each another some his her their its",
        "ADP": "in on at to of with from into onto over under around across behind by for off out through toward "
        "towards above below before after along against like during",
        "NUM": "one two three four five six seven eight nine ten",
        "AUX": "is are was were be been being has",
        "PRON": "he she it they him them someone somebody something anything himself herself themselves itself who",
        "ADJ": "other same few several small large big high low short long wide quick opposite",
        "ADV": "then again twice once forwards backwards sideways upwards downwards ahead away forth together still",
        "OTHER": "and or but while as if not",
    }
)
_IRREGULAR_VERBS = _by_word(
    {
        "run": "ran",
        "sit": "sat",
        "stand": "stood",
        "throw": "threw thrown",
        "bend": "bent",
        "kneel": "knelt",
        "swing": "swung",
        "spin": "spun",
        "bring": "brought",
        "take": "took taken",
        "hold": "held",
        "fall": "fell fallen",
        "go": "goes going went gone",
        "do": "does doing did done",
        "lie": "lying",
    }
)


def classed_words(caption: str, vocabulary: Container[str]) -> list[tuple[str, int]]:
    """Return the words that the evaluator sees, with their classes, for `lemma/POS` words or for plain text."""
    parts = [token.rpartition("/") for token in caption.split()]
    is_tagged = all(slash and tag.isupper() for _, slash, tag in parts)
    words = [(word, tag) for word, _, tag in parts] if is_tagged else guess_tags(caption, vocabulary)
    classed = []
    for word, tag in [("sos", "OTHER"), *words[:MAX_WORDS], ("eos", "OTHER")]:
        word, tag = (word, _FIXED_CLASS.get(word, tag)) if word in vocabulary else (UNKNOWN, "OTHER")
        classed.append((word, CLASSES.index(tag if tag in CLASSES else "OTHER")))
    return classed


def guess_tags(caption: str, vocabulary: Container[str]) -> list[tuple[str, str]]:
    """Stand in for spaCy, with which HumanML3D cut its nouns and verbs to their lemmas, by suffixes and word lists."""
    words: list[tuple[str, str]] = []
    for word in re.findall(r"[^\W\d_]+", re.sub(r"-|['’]s\b", "", caption.lower())):
        if word in _LIKELY_TAG or word.endswith("ly"):
            words.append((word, _LIKELY_TAG.get(word, "ADV")))
        elif word == "feet":
            words.append(("foot", "NOUN"))
        elif word in _IRREGULAR_VERBS:
            words.append((_IRREGULAR_VERBS[word], "VERB"))
        else:
            lemma = next((stem for stem in _stems(word) if stem in vocabulary), word)
            follows_subject = bool(words) and words[-1][1] in ("NOUN", "PRON", "ADV", "OTHER")
            words.append((lemma, "VERB" if lemma != word and (word[-1] != "s" or follows_subject) else "NOUN"))
    return words


def _stems(word: str) -> list[str]:
    if (
        word in _FIXED_CLASS
        or word.endswith("ss")
        or not (match := re.fullmatch(r"(.{2,}?)(ie[sd]|es|s|ed|ing)", word))
    ):
        return []
    stem, suffix = match.groups()
    if suffix.startswith("ie"):
        return [stem + "y", stem + "ie"]
    return [stem] if suffix == "s" else [stem + "e", stem, *([stem[:-1]] if stem[-1] == stem[-2] else [])]
