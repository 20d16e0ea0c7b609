"""Using a trained motion model: what `hf_rlft.load` returns, the `generate` command, and Chain-of-Motion."""

import logging
import os
import secrets
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.data.textfiles import is_file, looks_like_file, read_lines, refuse_file_name
from hf_rlft.errors import InputError, suggest
from hf_rlft.models.saving import model_folder
from hf_rlft.motion import rewards
from hf_rlft.motion.configs import ChainConfig, GenerateConfig
from hf_rlft.motion.data.clips import FRAMES_PER_CODE, iter_features
from hf_rlft.motion.data.features import features_of_every_frame, features_to_joints
from hf_rlft.motion.data.output import FORMATS, Motion, MotionWriter, render_gif
from hf_rlft.motion.data.sources import read_clip
from hf_rlft.motion.modeling.language import M2T, MAX_CODES, MIN_CODES, T2M, Layout, read_codes, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM, Sampler, Subject, models_for, task_of
from hf_rlft.motion.rewards import SharedDecoder
from hf_rlft.runs.configs import build_config
from hf_rlft.runs.scorers import Options, build_scorer
from hf_rlft.runs.system import Samples
from hf_rlft.runs.user_code import import_function

logger = logging.getLogger(__name__)

_BATCH_SIZE = 256
_REPORT_SAMPLES = 6
Clip = Path | np.ndarray | Motion
_DEFAULT_WEIGHTS = {T2M: {"consistency": 1.0, "foot": 0.1}, M2T: {"consistency": 1.0}}
_NEED_THE_ANSWER = ("semantic", "cider")


class TextToMotion:
    """What `hf_rlft.load` returns for a motion model. If the model has learned to, it also captions."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = model_folder(folder)
        self.device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        self._models: dict[str, MotionLM] = {}
        self._vqvae = self._model_for(task_of(self.folder)).vqvae

    @cached_property
    def model(self) -> MotionLM:
        return self._model_for(T2M)

    def __call__(self, text: Any, *, seed: int | None = None, temperature: float | None = None, **settings: Any) -> Any:
        """Return a `Motion` for a sentence, a caption for a clip, or a list of them for a list.

        Args:
            text: A sentence; or a `.bvh` or `.npy` file, an array of joints or features, or a `Motion`.
            seed: For the same outputs every time.
            temperature: 0 takes the likeliest token each time. By default, 1 for a motion and 0 for a caption.
            settings: Flags of `hf-rlft generate`, such as `chain_of_motion=True` or `up_axis="z"`.
        """
        is_one = isinstance(text, str | Path | np.ndarray | Motion)
        inputs, config = [text] if is_one else list(text), build_config(GenerateConfig, settings, "generate", {})
        for given in inputs:
            if isinstance(given, str | Path) and not _is_clip(str(given)):
                refuse_file_name(str(given), "The description")
        if "rig" in settings:
            raise InputError("`rig` is an option of the file. Pass it to `motion.save(path, rig=...)`.")
        outputs: list[Any]
        if inputs and all(map(_is_clip, inputs)):
            outputs = self.caption(inputs, seed, temperature, config)
        else:
            if config.fps is not None:
                logger.warning("`fps` is not used here. Pass it to `motion.save(path, fps=...)`.")
            outputs = self.generate(inputs, seed, 1.0 if temperature is None else temperature, config)
        return outputs[0] if is_one else outputs

    def generate(
        self,
        captions: Sequence[str],
        seed: int | None = None,
        temperature: float = 1.0,
        config: GenerateConfig | None = None,
    ) -> list[Motion]:
        if any(map(_is_clip, captions)):
            raise InputError("The list holds both sentences and clips. Pass each kind in a call of its own.")
        if not all(isinstance(caption, str) and caption.strip() for caption in captions):
            raise InputError("The text is empty. Describe a motion, such as 'a person walks forward'.")
        captions = [caption.strip() for caption in captions]
        completions = _sample(self.model, captions, seed, temperature, config or GenerateConfig())
        codes, reasoning = list(map(read_codes, completions)), [split_reasoning(text)[0] for text in completions]
        return [
            Motion(*parts) for parts in zip(captions, codes, self.model.vqvae.decode(codes), reasoning, strict=True)
        ]

    def caption(
        self,
        clips: Sequence[Clip | str],
        seed: int | None = None,
        temperature: float | None = None,
        config: GenerateConfig | None = None,
    ) -> list[str]:
        model, config = self._model_for(M2T), config or GenerateConfig()
        codes = model.vqvae.encode([_to_caption(clip, model.vqvae.config.num_features, config) for clip in clips])
        temperature = float(config.chain_of_motion) if temperature is None else temperature
        return [split_reasoning(text)[1] for text in _sample(model, codes, seed, temperature, config)]

    def encode(self, clip: Clip | str, **settings: Any) -> list[int]:
        """Return a code for every four frames of a `Motion`, an array of joints or features, or a .bvh or .npy file.

        Args:
            settings: How to read a file, such as `up_axis="z"`.
        """
        config = build_config(GenerateConfig, settings, "encode", {})
        return self._vqvae.encode([_features(clip, self._vqvae.config.num_features, config, FRAMES_PER_CODE)])[0]

    def decode(self, codes: Sequence[int] | np.ndarray) -> Motion:
        """Return the motion for some codes. It has no caption."""
        array, size = np.asarray(codes), self._vqvae.config.codebook_size
        if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size or array.min() < 0 or array.max() >= size:
            raise InputError(f"Codes must be a list of whole numbers from 0 to {size - 1}, but are {codes!r:.80}.")
        return Motion("", array.tolist(), self._vqvae.decode([array.tolist()])[0])

    def _model_for(self, task: str) -> MotionLM:
        if task not in self._models:
            self._models[task] = MotionLM.from_pretrained(self.folder, task=task).to(self.device)
        return self._models[task]


def generate_files(
    folder: Path, text: str, output: Path | None, seed: int | None, config: GenerateConfig | None = None
) -> str:
    """Return a clip's caption. Or write each sentence's motion, by default here, and return the paths."""
    config = config or GenerateConfig()
    if _is_clip(text):
        output_suffix(output, [".txt"], "a caption")
        if config.rig is not None:
            raise InputError(f"`rig` is for writing a motion, but {text} is a clip to caption. Remove it.")
        [caption] = TextToMotion(folder).caption([text], seed, config.temperature, config)
        if output is not None:
            write_output(output, f"{caption}\n".encode())
        return caption
    sentences = _sentences(text)
    suffix = output_suffix(output, FORMATS, "a motion") or _default_suffix(config.rig)
    paths = _output_paths(output, suffix, len(sentences))
    writer = MotionWriter(suffix, config.fps, config.rig, config.joint_map, config.up_axis)
    temperature = 1.0 if config.temperature is None else config.temperature
    for motion, path in zip(TextToMotion(folder).generate(sentences, seed, temperature, config), paths, strict=True):
        if motion.reasoning:
            logger.info("Reasoning: %s", motion.reasoning)
        writer.write(motion, path)
    return "\n".join(map(str, paths))


def _sentences(given: str) -> list[str]:
    """Return the sentence itself, or the lines of the file that it names, or with `-` those of standard input."""
    if given == "-":
        lines = sys.stdin.read().splitlines()
    elif not (is_file(given) or looks_like_file(given)):
        return [given]
    elif Path(given).suffix.lower() in (".txt", ""):
        lines = [line for _, line in read_lines(Path(os.path.expanduser(given)))]  # noqa: PTH111
    else:
        raise InputError(
            f"{given}: a motion model cannot read '{Path(given).suffix}' files. Give a sentence, a .txt file with a "
            "sentence on each line, or a .bvh or .npy file to caption."
        )
    # HumanML3D's own lines are caption#words#start#end.
    if sentences := [line.partition("#")[0] if line.count("#") == 3 else line for line in lines if line.strip()]:
        return sentences
    raise InputError(f"{'Standard input' if given == '-' else given}: is empty. Write a sentence on each line.")


def _default_suffix(rig: str | None) -> str:
    return ".gif" if rig is None else ".bvh" if rig.lower().endswith(".bvh") else ".glb"


def _output_paths(output: Path | None, suffix: str, number: int) -> list[Path]:
    """Return a path for each motion. Only a file that the user named may be replaced."""
    if output is None:
        return list(islice((path for n in count(1) if not (path := Path(f"motion-{n}{suffix}")).exists()), number))
    if number == 1:
        return [output]
    paths = [output.with_stem(f"{output.stem}-{n}") for n in range(1, number + 1)]
    if taken := next(filter(Path.exists, paths), None):
        raise InputError(f"{taken} is there already. Delete it, or choose another `--output`.")
    return paths


def report_samples(models: dict[str, Path], clips: Dataset) -> Samples:
    """Animate a few clips, picked at random, beside each model's motion for their captions or caption for them."""
    clips, task = clips.shuffle(0).take(min(_REPORT_SAMPLES, len(clips))), task_of([*models.values()][-1])
    captions, features = [texts[0] for texts in clips["captions"]], list(iter_features(clips))
    columns: dict[str, list[Any]] = {"real": [render_gif(features_to_joints(clip), size=240) for clip in features]}
    for name, folder in models_for(task, models).items():
        if task == M2T:
            columns[name] = TextToMotion(folder).caption(features)
        else:
            motions = TextToMotion(folder).generate(captions, seed=0)
            columns[name] = [render_gif(motion.joints, size=240) for motion in motions]
    return [(caption, {name: column[row] for name, column in columns.items()}) for row, caption in enumerate(captions)]


def _sample(
    model: MotionLM, subjects: Sequence[Subject], seed: int | None, temperature: float, config: GenerateConfig
) -> list[str]:
    if not temperature >= 0:
        raise InputError(f"`temperature` must be 0 or more, but is {temperature}.")
    if config.guidance_scale not in (None, 1) and model.layout.task == M2T:
        raise InputError("`guidance_scale` is for making motions, not captions. Remove it.")
    sample: Sampler = partial(model.sample, guidance_scale=config.guidance_scale)
    if config.chain_of_motion:
        sample = ChainOfMotion(model, config, config.guidance_scale).sample
    seed = secrets.randbits(31) if seed is None else seed
    return [
        completion
        for start in range(0, len(subjects), _BATCH_SIZE)
        for completion in sample(subjects[start : start + _BATCH_SIZE], (seed + start) % 2**32, temperature)
    ]


def _is_clip(given: object) -> bool:
    return isinstance(given, Path | np.ndarray | Motion) or str(given).lower().endswith((".bvh", ".npy"))


def _features(clip: Clip | str, num_features: int, config: GenerateConfig, least_frames: int) -> np.ndarray:
    if isinstance(clip, str | Path):
        features = read_clip(Path(clip), num_features, config)
    else:
        features = np.asarray(clip.features if isinstance(clip, Motion) else clip)
        features = features_of_every_frame(features) if features.ndim == 3 else features
    if features.shape[1:] != (num_features,) or len(features) < least_frames or not np.isfinite(features).all():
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


class ChainOfMotion:
    """Samples candidates, keeps the one with the highest weighted sum of rewards, and refines its reasoning.

    The rewards see only the input.
    """

    def __init__(self, model: MotionLM, config: ChainConfig, guidance_scale: float | None = None) -> None:
        self.guidance_scale = guidance_scale
        self.model, self.config, task = model, config, model.layout.task
        self.weights = config.chain_rewards or _DEFAULT_WEIGHTS[task]
        check_chain_rewards(self.weights, model.layout)
        self.decoder = SharedDecoder(model.vqvae)
        makers = rewards.makers(task, self.decoder, model.require_reward_encoder)
        scorers = (build_scorer(name, Options(), makers, model.vqvae.device) for name in self.weights)
        self.rewards = list(map(self.decoder.serving, scorers))

    def sample(self, subjects: Sequence[Subject], seed: int, temperature: float = 1.0) -> list[str]:
        """Return the best completion for each caption or, under `m2t`, each motion's codes."""
        if not temperature > 0:
            raise InputError("At a temperature of 0 all candidates are the same. Raise it.")
        size, generator = max(1, _BATCH_SIZE // self.config.candidates), np.random.default_rng(seed)
        batches = (subjects[start : start + size] for start in range(0, len(subjects), size))
        return [best for batch in batches for best in self._search(batch, generator, temperature)]

    def _search(self, subjects: Sequence[Subject], generator: np.random.Generator, temperature: float) -> list[str]:
        count = self.config.candidates
        best, best_scores = [""] * len(subjects), np.full(len(subjects), -np.inf)
        repeated = [subject for subject in subjects for _ in range(count)]
        for _ in range(self.config.rounds):
            drafts = [split_reasoning(completion)[0] for completion in best for _ in range(count)]
            completions = self.model.sample(
                repeated, int(generator.integers(2**31)), temperature, drafts, self.guidance_scale
            )
            for row, scores in enumerate(self._score(repeated, completions).reshape(-1, count)):
                if scores.max() > best_scores[row]:
                    best[row], best_scores[row] = completions[row * count + scores.argmax()], scores.max()
        return best

    def _score(self, subjects: list[Subject], completions: list[str]) -> np.ndarray:
        columns = {"prompts": list(map(self.model.prompt, subjects)), "completions": completions}
        columns["caption" if self.model.layout.task == T2M else "codes"] = subjects  # type: ignore[assignment]
        scores = np.array([reward(**columns) for reward in self.rewards], dtype=float)
        self.decoder.forget()
        return np.array(list(self.weights.values())) @ np.nan_to_num(scores)


def check_chain_rewards(weights: dict[str, float], layout: Layout) -> None:
    task = layout.task
    known = [name for name in rewards.REWARDS[task] if name not in _NEED_THE_ANSWER]
    for name in weights:
        if name in _NEED_THE_ANSWER:
            raise InputError(
                f"chain_rewards: '{name}' compares with the right answer. Use `consistency` or `coherence`."
            )
        if name == "coherence" and not layout.max_reasoning_length:
            raise InputError("chain_rewards: 'coherence' judges reasoning, and this model writes none. Remove it.")
        if ":" in name:
            import_function(name)
        elif name not in known:
            raise InputError(f"chain_rewards: there is no reward '{name}' for {task}. {suggest(name, known)}")
