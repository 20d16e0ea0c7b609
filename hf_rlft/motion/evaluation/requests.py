"""The rows for what else a model has learned: `true_duration`, and `filled` beside `interpolated`."""

from collections.abc import Sequence

import numpy as np
from datasets import Dataset

from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.editing import interpolated, join_ratio
from hf_rlft.motion.data.features import features_to_joints, foot_skating
from hf_rlft.motion.data.skeleton import skeleton_of
from hf_rlft.motion.evaluation.motions import Judge
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.pipeline.settings import GenerateConfig
from hf_rlft.motion.pipeline.takes import Action, Composer, Plan
from hf_rlft.runs.processes import map_batches
from hf_rlft.runs.results import RATE, Measure, Results, summarize

_GAP_SECONDS = 2
# Filling takes several tries for each motion, so it has fewer rounds.
_MOST_ROUNDS = 3


def measure_requests(
    judge: Judge,
    clips: Dataset,
    model: MotionLM,
    plain: dict[str, Measure],
    temperature: float,
    guidance_scale: float | None,
) -> Results:
    """Measure the requests that a model has learned. `plain` has its measures for captions alone."""
    config, results = GenerateConfig(guidance_scale=guidance_scale), {}
    if model.layout.seconds_per_code:
        rounds = [
            [Plan([Action(caption, len(clip))]) for caption, clip in zip(captions, judge.clips, strict=True)]
            for captions in judge.rounds
        ]
        timed = judge.measure(compose_rounds(judge, model, rounds, temperature, config))
        results["true_duration"] = summarize(timed, start=plain)

    rows = [row for row, clip in enumerate(judge.clips) if middle_gap(clip).start >= FRAMES_PER_CODE]
    if model.layout.reads_end_codes and len(rows) > 1:
        repeats = min(len(judge.rounds), _MOST_ROUNDS)
        judge = Judge(judge.evaluator, clips.select(rows), repeats, judge.seed, judge.batch_size)
        rounds = [list(map(fill_plan, captions, judge.clips)) for captions in judge.rounds]
        lines = measure_gaps(judge, [[interpolated(clip, middle_gap(clip)) for clip in judge.clips]] * repeats)
        filled = measure_gaps(judge, compose_rounds(judge, model, rounds, temperature, config))
        results |= {"interpolated": summarize(lines), "filled": summarize(filled, start=lines)}
    return results


def middle_gap(clip: np.ndarray) -> slice:
    frames = round(_GAP_SECONDS * skeleton_of(clip).fps)
    return slice(first := (len(clip) - frames) // 2, first + frames)


def fill_plan(caption: str, clip: np.ndarray) -> Plan:
    gap = middle_gap(clip)
    return Plan([Action(caption, gap.stop - gap.start)], clip[: gap.start], clip[gap.stop :])


def compose_rounds(
    judge: Judge, model: MotionLM, rounds: Sequence[Sequence[Plan]], temperature: float, config: GenerateConfig
) -> list[list[np.ndarray]]:
    """Return the features of each plan's take. A batch's seed does not depend on which process makes it."""

    def compose(turn: int) -> list[np.ndarray]:
        def compose_batch(plans: Sequence[Plan], first: int) -> list[np.ndarray]:
            seed = int(np.random.SeedSequence([judge.seed, turn, first]).generate_state(1)[0])
            return [motion.features for motion in Composer(model, seed, temperature, config).compose(plans)]

        return map_batches(compose_batch, rounds[turn], judge.batch_size, model.lm)

    return list(map(compose, range(len(rounds))))


def measure_gaps(judge: Judge, rounds: Sequence[Sequence[np.ndarray]]) -> dict[str, Measure]:
    """Measure whole clips, and also the skating in their gaps and the steps at each gap's ends."""

    def scores(clip: np.ndarray) -> tuple[float, float]:
        joints, gap = features_to_joints(clip), middle_gap(clip)
        return foot_skating(joints[gap]), join_ratio(joints, [gap.start, gap.stop], gap)

    skating, ratios = np.mean([list(map(scores, clips)) for clips in rounds], axis=0).T
    return judge.measure(rounds) | {"gap_foot_skating": Measure.mean(skating, RATE), "join_ratio": Measure.mean(ratios)}
