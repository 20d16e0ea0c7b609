"""What `hf_rlft.load` returns for a motion model."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hf_rlft.data.textfiles import refuse_file_name
from hf_rlft.errors import InputError, prefixed
from hf_rlft.models.saving import model_folder
from hf_rlft.motion.data.clip_file import from_array, read_clip
from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.features import features_of_every_frame
from hf_rlft.motion.data.output import Motion
from hf_rlft.motion.data.skeleton import skeleton_for
from hf_rlft.motion.modeling.folder import task_of
from hf_rlft.motion.modeling.language import M2T, MAX_CODES, MIN_CODES, T2M, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.pipeline.prompts import Prompt
from hf_rlft.motion.pipeline.search import sample_as_asked
from hf_rlft.motion.pipeline.settings import GenerateConfig
from hf_rlft.motion.pipeline.takes import Action, Composer, Plan, is_rushed
from hf_rlft.runs.configs import build_config

logger = logging.getLogger(__name__)

Clip = Path | np.ndarray | Motion
_ONLY_FOR_MOTIONS = ["duration", "durations", "sequence", "start", "end", "loop", "in_place", "foot_lock", "clip_fps"]
_ONLY_FOR_MOTIONS += ["num_return_sequences"]


class TextToMotion:
    """Makes motions from sentences, and captions clips if the model has learned to. `hf_rlft.load` returns one.

    A request that takes more than one sample is put together as follows:

    - **Length.** The sampler stops at the right number of codes. A code is four frames, so the motion is then retimed
      by up to two frames. An action that is longer than the longest training clip is made in parts, each of which goes
      on from the one before. The ending of every part but the last is dropped.
    - **Ending.** A small model may begin a jump that it has no time to finish. So up to a quarter of the last action,
      and at most 24 frames, is dropped if it then ends nearer to rest, and what remains is slowed to fit.
    - **Joins.** All codes are decoded together, and a join is smoothed if a joint moves faster there than anywhere
      else. Beside a given clip, the new frames are bent to meet it in pose and velocity. For `end`, the model has eight
      tries, and the try that arrives nearest is kept.
    - **Loops.** Six longer drafts are searched for the part whose ends are most alike for how much it moves. That part
      is retimed by up to a quarter, and the remaining mismatch is spread over it. A sequence is looped whole.

    Args:
        folder: A model's folder. For a run's folder or a Hub id, use `hf_rlft.load`.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = model_folder(folder)
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._models: dict[str, MotionLM] = {}
        self._vqvae = self._model_for(task_of(self.folder)).vqvae

    @cached_property
    def model(self) -> MotionLM:
        """The text-to-motion `MotionLM`."""
        return self._model_for(T2M)

    def __call__(self, text: Any, *, seed: int | None = None, temperature: float | None = None, **settings: Any) -> Any:
        """Return a `Motion` for a sentence, a caption for a clip, or a list of them for a list.

        With `num_return_sequences`, each `Motion` becomes a list of so many.

        Args:
            text: A sentence; or a `.bvh` or `.npy` file, an array of joints or features, or a `Motion`.
            seed: The same seed gives the same outputs. By default, it is random.
            temperature: 0 takes the likeliest token each time. By default, 1 for a motion and 0 for a caption.
            settings: Flags of `hf-rlft generate`, such as `duration=3.0`, `loop=True` or `best_of=8`. `start` and `end`
                take any clip that `text` does. For a list of sentences, `duration` may be a list.
        """
        is_one = isinstance(text, str | Path | np.ndarray | Motion)
        inputs = [text] if is_one else list(text)
        if not is_one and isinstance(settings.get("duration"), list | tuple | np.ndarray):
            settings["durations"] = settings.pop("duration")
        clips = {name: settings.pop(name, None) for name in ("start", "end")}
        config = _as_config(settings)
        for given in inputs:
            if isinstance(given, str | Path) and not is_clip(str(given)):
                refuse_file_name(str(given), "The description")
        if "rig" in settings:
            raise InputError("`rig` is an option of the file. Pass it to `motion.save(path, rig=...)`.")
        outputs: list[Any]
        if inputs and all(map(is_clip, inputs)):
            config = replace(config, **{name: name for name, clip in clips.items() if clip is not None})  # type: ignore[arg-type]
            outputs = self.caption(inputs, seed, temperature, config)
            return outputs[0] if is_one else outputs
        if config.fps is not None:
            logger.warning("`fps` is not used here. Pass it to `motion.save(path, fps=...)`, or set `clip_fps`.")
        outputs = self.generate(inputs, seed, 1.0 if temperature is None else temperature, config, **clips)
        if size := config.num_return_sequences:
            outputs = [outputs[first : first + size] for first in range(0, len(outputs), size)]
        return outputs[0] if is_one or config.sequence else outputs

    def sequence(
        self, captions: Sequence[str], durations: Sequence[float | None] | None = None, **settings: Any
    ) -> Any:
        """Return one `Motion` in which the sentences follow each other. It takes the settings of a call.

        Args:
            captions: A sentence for each action, in order.
            durations: In seconds, one for each sentence. `None` leaves one to the model.
        """
        if isinstance(captions, str):
            raise InputError("A sequence is a list of sentences, such as ['a person walks', 'a person sits down'].")
        return self(captions, sequence=True, durations=[] if durations is None else durations, **settings)

    def generate(
        self,
        captions: Sequence[str | Prompt],
        seed: int | None = None,
        temperature: float = 1.0,
        config: GenerateConfig | None = None,
        start: Clip | str | None = None,
        end: Clip | str | None = None,
    ) -> list[Motion]:
        """Do what a call does for sentences, with the settings in a config, and always return a flat list.

        The list has a motion for each caption, or one for their sequence. With `num_return_sequences`, the variations
        of each motion follow each other.
        """
        config = config or GenerateConfig()
        start, end = config.start if start is None else start, config.end if end is None else end
        prompts = _with_durations([x if isinstance(x, Prompt) else Prompt(x) for x in captions], config.durations)
        takes, captions = [prompts] if config.sequence else [[x] for x in prompts], [x.caption for x in prompts]
        if any(map(is_clip, captions)):
            raise InputError("The list holds both sentences and clips. Pass each kind in a call of its own.")
        if not (all(takes) and all(isinstance(caption, str) and caption.strip() for caption in captions)):
            raise InputError("The text is empty. Describe a motion, such as 'a person walks forward'.")
        if config.loop and (start is not None or end is not None):
            raise InputError("A `loop` would change the frames of `start` or `end`. To loop a clip, give it as both.")
        if max(config.num_return_sequences or 1, config.best_of) > 1 and (temperature == 0 or config.top_k == 1):
            raise InputError("With a `temperature` of 0 or a `top_k` of 1, all variations are the same. Raise it.")
        clips = [self.read_given(name, clip, config) for name, clip in (("start", start), ("end", end))]
        plans = [
            Plan(self._actions(take, config), clips[0], clips[1], config.loop, config.in_place, config.foot_lock)
            for take in takes
            for _ in range(config.num_return_sequences or 1)
        ]
        if not self.model.layout.seconds_per_code and any(x.num_frames for plan in plans for x in plan.actions):
            logger.warning(
                "This model has not learned durations, so its motion is cut or continued to fit. To tell it how long "
                "it has, retrain its `sft` stage with `duration_share: 0.5`."
            )
        motions = Composer(self.model, _or_random(seed), temperature, config).compose(plans)
        if start is not None and end is not None and any(map(is_rushed, plans, motions)):
            logger.warning("The gap is too short to get from `start` to `end` smoothly. Raise `duration`.")
        return motions

    def _actions(self, prompts: Sequence[Prompt], config: GenerateConfig) -> list[Action]:
        fps, actions = skeleton_for(self._vqvae.config.num_features).fps, []
        for caption, duration in prompts:
            frames = None if (seconds := duration or config.duration) is None else round(seconds * fps)
            if frames is not None and frames < (least := FRAMES_PER_CODE if config.loop else 1):
                raise InputError(f"A `duration` of {seconds:g} seconds is too short. Give {least / fps:g} or more.")
            actions.append(Action(caption.strip(), frames))
        return actions

    def read_given(self, name: str, clip: Clip | str | None, config: GenerateConfig) -> np.ndarray | None:
        """Return a clip's features on the model's skeleton. `name` is `start` or `end`, for error messages."""
        if clip is None:
            return None
        with prefixed(f"`{name}`:"):
            if not isinstance(clip, str | Path | np.ndarray | Motion):
                raise InputError(f"must be a Motion, a .bvh or .npy file, or an array, but is a {type(clip).__name__}.")
            width, reading = self._vqvae.config.num_features, replace(config, fps=config.clip_fps)
            if isinstance(clip, str | Path):
                return read_clip(Path(clip).expanduser(), width, reading, keep_body=True).astype(np.float32)
            features = _features(clip, width, config, FRAMES_PER_CODE)
            return (
                features
                if isinstance(clip, Motion)
                else from_array(Path(_name(clip)), clip, width, reading, True).astype(np.float32)
            )

    def caption(
        self,
        clips: Sequence[Clip | str],
        seed: int | None = None,
        temperature: float | None = None,
        config: GenerateConfig | None = None,
    ) -> list[str]:
        """Return a caption for each clip. The model must have learned to caption.

        A file is first put on the model's skeleton. A clip that is longer than a model reads is cut, with a warning.
        """
        config = config or GenerateConfig()
        if name := next((name for name in _ONLY_FOR_MOTIONS if getattr(config, name)), None):
            raise InputError(
                f"`{name}` is for making motions, but the input is a clip to caption. To go on from a clip, give a "
                "sentence as the input and the clip as `start`."
            )
        model = self._model_for(M2T)
        codes = model.vqvae.encode([_to_caption(clip, model.vqvae.config.num_features, config) for clip in clips])
        temperature = float(config.chain_of_motion) if temperature is None else temperature
        completions = sample_as_asked(model, codes, _or_random(seed), temperature, config)
        return [split_reasoning(completion)[1] for completion in completions]

    def encode(self, clip: Clip | str, **settings: Any) -> list[int]:
        """Return a code for every four frames of a `Motion`, an array of joints or features, or a .bvh or .npy file.

        A file that `Motion.save` wrote on the model's skeleton and at its frame rate keeps its number of frames. Its
        features are computed again from the joints, turned to start facing +Z, so they differ a little from the saved
        motion's.

        Args:
            clip: The motion to encode.
            settings: How to read a file, such as `up_axis="z"`.
        """
        config = build_config(GenerateConfig, settings, "encode", {})
        return self._vqvae.encode([_features(clip, self._vqvae.config.num_features, config, FRAMES_PER_CODE)])[0]

    def decode(self, codes: Sequence[int] | np.ndarray) -> Motion:
        """Return the motion that the VQ-VAE rebuilds from these codes. Its caption is empty."""
        array, size = np.asarray(codes), self._vqvae.config.codebook_size
        if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size or array.min() < 0 or array.max() >= size:
            raise InputError(f"Codes must be a list of whole numbers from 0 to {size - 1}, but are {codes!r:.80}.")
        return Motion("", array.tolist(), self._vqvae.decode([array.tolist()])[0])

    def _model_for(self, task: str) -> MotionLM:
        if task not in self._models:
            self._models[task] = MotionLM.from_pretrained(self.folder, task=task).to(self.device)
        return self._models[task]


def _with_durations(prompts: list[Prompt], durations: Sequence[float | None]) -> list[Prompt]:
    if not durations:
        return prompts
    if len(durations) != len(prompts):
        raise InputError(f"There are {len(prompts)} sentences but {len(durations)} `durations`. Give one for each.")
    return [Prompt(one.caption, seconds or one.duration) for one, seconds in zip(prompts, durations, strict=True)]


def _as_config(settings: dict[str, Any]) -> GenerateConfig:
    """A script may hold its numbers in NumPy's types, or in a tuple."""
    plain = {
        name: np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic | tuple) else value
        for name, value in settings.items()
    }
    return build_config(GenerateConfig, plain, "generate", {})


def _or_random(seed: int | None) -> int:
    return secrets.randbits(31) if seed is None else int(seed)


def is_clip(given: object) -> bool:
    return isinstance(given, Path | np.ndarray | Motion) or str(given).lower().endswith((".bvh", ".npy"))


def _features(clip: Clip | str, num_features: int, config: GenerateConfig, least_frames: int) -> np.ndarray:
    if isinstance(clip, str | Path):
        features = read_clip(Path(clip).expanduser(), num_features, config)
    else:
        features = np.asarray(clip.features if isinstance(clip, Motion) else clip)
        features = features_of_every_frame(features) if features.ndim == 3 and len(features) else features
    if features.ndim == 2 and len(features) < least_frames:
        raise InputError(
            f"{_name(clip)} is too short, with {len(features)} frames. Give {least_frames} frames or more."
        )
    if features.shape[1:] != (num_features,) or not np.isfinite(features).all():
        raise InputError(
            f"{_name(clip)} gives features of shape {features.shape}, but this model needs {least_frames} frames or "
            f"more of {num_features}, with no NaN."
        )
    return features.astype(np.float32)


def _to_caption(clip: Clip | str, num_features: int, config: GenerateConfig) -> np.ndarray:
    """Return a clip's features, cut with a notice to what a model reads."""
    features, most = _features(clip, num_features, config, MIN_CODES * FRAMES_PER_CODE), MAX_CODES * FRAMES_PER_CODE
    if len(features) >= most + FRAMES_PER_CODE:
        logger.warning("%s has %d frames. The caption is of its first %d.", _name(clip), len(features), most)
    return features[:most]


def _name(clip: Clip | str) -> str:
    return str(clip) if isinstance(clip, str | Path) else "The clip"
