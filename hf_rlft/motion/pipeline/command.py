"""`hf-rlft generate`, and the samples of a run's report."""

import logging
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.errors import InputError
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.output import FORMATS, MotionWriter, render_gif
from hf_rlft.motion.modeling.language import (
    M2T,
)
from hf_rlft.motion.modeling.lm import models_for, task_of
from hf_rlft.motion.pipeline.prompts import Prompt, read_prompts
from hf_rlft.motion.pipeline.settings import GenerateConfig
from hf_rlft.motion.pipeline.text_to_motion import TextToMotion, is_clip, with_durations
from hf_rlft.runs.system import Pipeline, Samples

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

_REPORT_SAMPLES = 6


def generate_files(
    folder: Path, text: str, output: Path | None, seed: int | None, config: GenerateConfig | None = None
) -> str:
    """Return a clip's caption. Or write each sentence's motion, by default here, and return the paths."""
    config = config or GenerateConfig()
    if is_clip(text):
        output_suffix(output, [".txt"], "a caption")
        if config.rig is not None:
            raise InputError(f"`rig` is for writing a motion, but {text} is a clip to caption. Remove it.")
        [caption] = TextToMotion(folder).caption([text], seed, config.temperature, config)
        if output is not None:
            write_output(output, f"{caption}\n".encode())
        return caption
    takes = _takes(text, config)
    suffix = output_suffix(output, FORMATS, "a motion") or _default_suffix(config.rig)
    paths = _output_paths(output, suffix, len(takes) * (config.num_return_sequences or 1))
    has_clip = config.start or config.end
    # With a clip and no rig, these two describe the clip.
    of_rig = (None, "auto") if has_clip and config.rig is None else (config.joint_map, config.up_axis)
    writer = MotionWriter(suffix, config.fps, config.rig, *of_rig)
    of_clips = replace(config, fps=None, **({"joint_map": None, "up_axis": "auto"} if config.rig else {}))  # type: ignore[arg-type]
    temperature = 1.0 if config.temperature is None else config.temperature
    motions = TextToMotion(folder).make_takes(takes, seed, temperature, of_clips, config.start, config.end)
    for motion, path in zip(motions, paths, strict=True):
        if motion.reasoning:
            logger.info("Reasoning: %s", motion.reasoning)
        writer.write(motion, path)
    return "\n".join(map(str, paths))


def _takes(text: str, config: GenerateConfig) -> list[list[Prompt]]:
    if not (config.sequence or config.durations):
        return [[prompt] for prompt in read_prompts(text)]
    prompts = read_prompts(text)
    if prompts == [Prompt(text)]:
        prompts = [Prompt(part) for part in text.split(";") if part.strip()]
    return [with_durations(prompts, config.durations)]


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


def report_samples(models: dict[str, Path], clips: "Dataset") -> Samples:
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


PIPELINE = Pipeline(GenerateConfig, load=TextToMotion, generate=generate_files)
