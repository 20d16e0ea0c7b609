"""What can be asked of a trained model: the flags of `hf-rlft generate`, which are also the keywords of a call."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from hf_rlft.errors import InputError
from hf_rlft.motion.data.reading import MotionDataConfig
from hf_rlft.runs.keys import key

GUIDANCE_HELP = (
    "Above 1, classifier-free guidance makes motions follow their captions more closely. By default, the scale that "
    "was saved with the model is used."
)
MAX_SECONDS, MAX_SAMPLES = 300, 256


def check_duration(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= MAX_SECONDS:
        raise InputError(f"A `duration` must be over 0 and at most {MAX_SECONDS} seconds, but is {seconds!r:.40}.")
    return float(seconds)


@dataclass
class ChainConfig:
    """The keys of Chain-of-Motion, a search that samples several candidates and keeps the one with the best reward."""

    chain_of_motion: bool = key(False, "Whether to search among candidates, in place of taking one sample.")
    rounds: int = key(2, "The search has this many rounds. Later rounds refine the best reasoning so far.", least=1)
    candidates: int = key(8, "Each round of the search samples this many candidates.", least=1)
    chain_rewards: dict[str, float] = key(
        {},
        "These rewards, each with its weight, rank the candidates. By default, `consistency` has the weight 1 and, for "
        "motions, `foot` has 0.1.",
    )

    def __post_init__(self) -> None:
        is_set = self.chain_rewards or (self.rounds, self.candidates) != (ChainConfig.rounds, ChainConfig.candidates)
        if is_set and not self.chain_of_motion:
            raise InputError("`rounds`, `candidates` and `chain_rewards` need `chain_of_motion`. Turn that on.")


@dataclass
class GenerateConfig(ChainConfig, MotionDataConfig):
    """The flags of `hf-rlft generate` for a motion model, which are also the keywords of a call to `TextToMotion`.

    Of the keys for reading data, `joint_map`, `up_axis` and `first_frame` describe a clip that you give. With `rig`,
    the first two describe the rig, and any clip that has its joints. The keys that only prepare a data set, such as
    `mirror` and `test_share`, are refused.
    """

    temperature: float | None = key(
        None, "Tokens are sampled at this temperature. By default, it is 1 for a motion and 0 for a caption.", least=0
    )
    guidance_scale: float | None = key(None, GUIDANCE_HELP, least=0)
    fps: float | None = key(None, "The motion that is written, or the clip that is captioned, has this frame rate.")
    rig: str | None = key(None, "The motion is put on the skeleton of this .bvh or .glb file, and written as either.")
    top_k: int = key(0, "Only this many of the likeliest tokens are sampled, after guidance. 0 allows all.", least=0)
    top_p: float = key(1.0, "Only the likeliest tokens that add up to this probability are sampled, after guidance.")
    num_return_sequences: int | None = key(
        None, f"This many variations, up to {MAX_SAMPLES}, are made for each sentence.", least=1
    )
    best_of: int = key(1, "Each motion is the best of this many samples, as ranked by `chain_rewards`.", least=1)
    duration: float | None = key(
        None,
        f"The new motion lasts this many seconds, to the nearest frame and at most {MAX_SECONDS}. `start` and `end` "
        "are not counted. By default, the model decides.",
    )
    sequence: bool = key(False, "Whether the sentences are the actions of one motion, in order.")
    durations: list[float | None] = key([], "The actions of a sequence last this many seconds each.")
    start: str | None = key(
        None, "The result begins with this .bvh or .npy clip, of four frames or more, and the new motion continues it."
    )
    end: str | None = key(
        None, "The result ends with this .bvh or .npy clip, which is moved and turned to where the new motion arrives."
    )
    clip_fps: float | None = key(None, "`start` and `end` have this frame rate, if a file gives none or a wrong one.")
    loop: bool = key(False, "Whether the first frame follows on from the last, in pose, velocity and heading.")
    in_place: bool = key(
        False,
        "Whether the root stays over the origin, for a game engine that moves the character. The root still rises, "
        "falls and turns. This also changes `start` and `end`.",
    )
    foot_lock: bool = key(
        False,
        "Whether to hold each planted toe still by bending the leg. A foot moves by at most 15 cm, on the model's "
        "skeleton and before any `rig`. No metric of a run uses it.",
    )

    def __post_init__(self) -> None:
        for name in ("mirror", "captions", "skeleton", "validation_share", "test_share", "split_seed"):
            if getattr(self, name) != getattr(MotionDataConfig, name):
                raise ValueError(f"`{name}` is for preparing data, and does nothing to one clip. Remove it.")
        for seconds in (self.duration, *self.durations):
            if seconds is not None:
                check_duration(seconds)
        if self.clip_fps is not None and not 1 <= self.clip_fps <= 2000:
            raise ValueError(f"`clip_fps` must be from 1 to 2000, but is {self.clip_fps}.")
        if self.duration and self.durations:
            raise ValueError("give `duration` for every sentence, or `durations` with one for each, but not both.")
        if max(self.best_of, self.num_return_sequences or 1) > MAX_SAMPLES:
            raise ValueError(f"`best_of` and `num_return_sequences` are at most {MAX_SAMPLES}.")
        if self.best_of > 1:
            search = self.chain_of_motion, self.rounds, self.candidates
            if search not in ((False, ChainConfig.rounds, ChainConfig.candidates), (True, 1, self.best_of)):
                raise ValueError(
                    "`best_of` is `chain_of_motion` with one round. Give it without `rounds` and `candidates`."
                )
            self.chain_of_motion, self.rounds, self.candidates = True, 1, self.best_of
        ChainConfig.__post_init__(self)
        MotionDataConfig.__post_init__(self)
