"""What can be asked of a trained model: the flags of `hf-rlft generate`, which are also the keywords of a call."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from hf_rlft.errors import InputError
from hf_rlft.motion.data.reading import MotionDataConfig
from hf_rlft.runs.keys import key

GUIDANCE_HELP = "Above 1, motions follow their captions more closely. By default, the model's saved scale is used."
MAX_SECONDS, MAX_SAMPLES = 300, 256


def check_duration(seconds: Any) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) <= MAX_SECONDS:
        raise InputError(f"A `duration` must be over 0 and at most {MAX_SECONDS} seconds, but is {seconds!r:.40}.")
    return float(seconds)


@dataclass
class ChainConfig:
    chain_of_motion: bool = key(False, "Whether to search among candidates, in place of taking one sample.")
    rounds: int = key(2, "The search has this many rounds. Later ones refine the best reasoning so far.", least=1)
    candidates: int = key(8, "Each round samples this many candidates.", least=1)
    chain_rewards: dict[str, float] = key(
        {}, "These weighted rewards rank candidates. By default, `consistency` leads."
    )

    def __post_init__(self) -> None:
        is_set = self.chain_rewards or (self.rounds, self.candidates) != (ChainConfig.rounds, ChainConfig.candidates)
        if is_set and not self.chain_of_motion:
            raise InputError("`rounds`, `candidates` and `chain_rewards` need `chain_of_motion`. Turn that on.")


@dataclass
class GenerateConfig(ChainConfig, MotionDataConfig):
    temperature: float | None = key(None, "The temperature is by default 1 for a motion and 0 for a caption.", least=0)
    guidance_scale: float | None = key(None, GUIDANCE_HELP, least=0)
    fps: float | None = key(None, "The frame rate of the motion that is written, or of the clip that is captioned.")
    rig: str | None = key(None, "A .bvh or .glb output has the skeleton of this .bvh or .glb file.")
    top_k: int = key(0, "Only this many of the likeliest tokens are drawn from. 0 is all.", least=0)
    top_p: float = key(1.0, "Only the likeliest tokens whose probabilities add up to this are drawn from.")
    num_return_sequences: int | None = key(None, "This many variations are made for each sentence.", least=1)
    best_of: int = key(1, "Each motion is the best of this many, by `chain_rewards`.", least=1)
    duration: float | None = key(None, "The new motion lasts this many seconds. By default, the model decides.")
    sequence: bool = key(False, "Whether the sentences are the actions of one take, in order.")
    durations: list[float | None] = key([], "The actions of a sequence last this many seconds each.")
    start: str | None = key(None, "The take begins with this .bvh or .npy clip, and the new motion continues it.")
    end: str | None = key(None, "The take ends with this .bvh or .npy clip, and the new motion leads into it.")
    clip_fps: float | None = key(None, "`start` and `end` have this frame rate, if a file gives none or a wrong one.")
    loop: bool = key(False, "Whether the end of the take meets its start, in pose and velocity.")
    in_place: bool = key(False, "Whether the root stays over the origin, for a game engine that moves it.")
    foot_lock: bool = key(False, "Whether to hold planted feet still, by inverse kinematics.")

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
