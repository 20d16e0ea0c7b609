"""`hf-rlft generate`, and the samples of a run's report."""

import logging
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_rlft.data.storage import output_suffix, write_output
from hf_rlft.errors import InputError
from hf_rlft.motion.data.bvh import read_bvh, read_bvh_rig
from hf_rlft.motion.data.clips import iter_features
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.data.joint_names import read_joint_map
from hf_rlft.motion.data.output import FORMATS, MotionWriter, render_gif
from hf_rlft.motion.modeling.folder import models_for, task_of
from hf_rlft.motion.modeling.language import M2T
from hf_rlft.motion.pipeline.prompts import Prompt, read_prompts
from hf_rlft.motion.pipeline.settings import GenerateConfig
from hf_rlft.motion.pipeline.text_to_motion import TextToMotion, is_clip
from hf_rlft.runs.system import Pipeline, Samples

if TYPE_CHECKING:
    from datasets import Dataset

logger = logging.getLogger(__name__)

_REPORT_SAMPLES = 6


def generate_files(
    folder: Path, text: str, output: Path | None, seed: int | None, config: GenerateConfig | None = None
) -> str:
    """Do what `hf-rlft generate` does: write a motion file for each sentence, or caption a clip.

    Args:
        folder: The model's folder.
        text: A sentence, a file of sentences, `-` for standard input, or a `.bvh` or `.npy` file to caption.
        output: The file to write. Several motions get numbered names. By default, motions go in the current folder.
        seed: The same seed gives the same outputs. `None` draws one.
        config: The command's other flags.

    Returns:
        The paths that were written, one on each line, or the caption.
    """
    config = config or GenerateConfig()
    if is_clip(text):
        output_suffix(output, [".txt"], "a caption")
        if config.rig is not None:
            raise InputError(f"`rig` is for writing a motion, but {text} is a clip to caption. Remove it.")
        [caption] = TextToMotion(folder).caption([text], seed, config.temperature, config)
        if output is not None:
            write_output(output, f"{caption}\n".encode())
        return caption
    prompts = read_prompts(text)
    if prompts == [Prompt(text)] and (config.sequence or config.durations):
        prompts = [Prompt(part) for part in text.split(";") if part.strip()]
        config = replace(config, sequence=True)
    suffix = output_suffix(output, FORMATS, "a motion") or _default_suffix(config.rig)
    paths = _output_paths(output, suffix, (1 if config.sequence else len(prompts)) * (config.num_return_sequences or 1))
    # With a clip and no rig, these two describe the clip alone.
    of_rig = (None, "auto") if (config.start or config.end) and not config.rig else (config.joint_map, config.up_axis)
    writer, animate = MotionWriter(suffix, config.fps, config.rig, *of_rig), TextToMotion(folder)
    start, end = (
        animate.read_given(name, clip, _for_clip(clip, config))
        for name, clip in (("start", config.start), ("end", config.end))
    )
    temperature = 1.0 if config.temperature is None else config.temperature
    motions = animate.generate(prompts, seed, temperature, replace(config, clip_fps=None), start, end)
    for motion, path in zip(motions, paths, strict=True):
        if motion.reasoning:
            logger.info("Reasoning: %s", motion.reasoning)
        writer.write(motion, path)
    return "\n".join(map(str, paths))


def _for_clip(clip: str | None, config: GenerateConfig) -> GenerateConfig:
    """A rig's `joint_map` and `up_axis` also describe a clip that has the same joints."""
    if clip is None or config.rig is None or not (config.joint_map or config.up_axis != "auto"):
        return config
    if clip.lower().endswith(".bvh"):
        names, rig = set(read_bvh(Path(clip).expanduser()).names), Path(config.rig).expanduser()
        of_rig = (
            read_bvh_rig(rig)[2].names if rig.suffix.lower() == ".bvh" else read_joint_map(config.joint_map).values()
        )
        if of_rig and names >= set(of_rig):
            return config
    return replace(config, joint_map=None, up_axis="auto")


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
    """Return the samples of a run's report: a few random clips, each beside every model's motion or caption for it."""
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
