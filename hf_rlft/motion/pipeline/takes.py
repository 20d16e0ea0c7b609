"""From what an animator asks for to a finished take, in as many requests to the model as that needs."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from hf_rlft.motion.data.clips import FRAMES_PER_CODE
from hf_rlft.motion.data.editing import (
    LOOP_STRETCH,
    best_cut,
    bridged,
    eased,
    largest_steps,
    looped,
    looped_whole,
    retimed,
    settled_length,
    without_travel,
)
from hf_rlft.motion.data.foot_locking import with_locked_feet
from hf_rlft.motion.data.output import Motion
from hf_rlft.motion.modeling.language import END_CODES, START_CODES, Request, read_codes, split_reasoning
from hf_rlft.motion.modeling.lm import MotionLM
from hf_rlft.motion.pipeline.search import sample_as_asked
from hf_rlft.motion.pipeline.settings import GenerateConfig

# Of a given clip, the decoder reads so many codes beside the new ones.
_DECODER_CONTEXT = 8
# In frames. In a longer gap, a fast step may be the action itself.
_SHORT_GAP = 10
# A loop is cut from the best of so many drafts, which have so many frames to spare for starting and stopping.
_LOOP_DRAFTS, _SPARE_FRAMES = 6, 40
# So that one seed's second batch is not the next seed's first.
_SEEDS_APART = 1_000_003


class Action(NamedTuple):
    """A sentence, and its number of frames. `None` leaves that to the model."""

    caption: str
    num_frames: int | None = None


@dataclass(frozen=True)
class Plan:
    """One take: its actions in order, between the features of two given clips, either of which may be missing.

    Attributes:
        settles: Whether a take of a given duration may lose its last frames, and be slowed, so as to end at rest.
    """

    actions: Sequence[Action]
    start: np.ndarray | None = None
    end: np.ndarray | None = None
    loop: bool = False
    in_place: bool = False
    foot_lock: bool = False
    settles: bool = True

    @property
    def seeks_loop(self) -> bool:
        """A sequence is looped whole, since a cut could lose one of its actions."""
        return self.loop and len(self.actions) == 1


class _Part(NamedTuple):
    """The codes of one request, and the number of the action that they are of."""

    action: int
    codes: list[int]
    reasoning: str


_Writing = Generator[Request, str, list[_Part]]


@dataclass(frozen=True)
class Composer:
    """Makes takes. The next request of every unfinished take goes to the model in one batch."""

    model: MotionLM
    seed: int
    temperature: float
    config: GenerateConfig

    def compose(self, plans: Sequence[Plan]) -> list[Motion]:
        drafts = [[_as_draft(plan)] * _LOOP_DRAFTS if plan.seeks_loop else [plan] for plan in plans]
        made = iter(self._draft(list(chain.from_iterable(drafts))))
        return [_finish(plan, [next(made) for _ in of_plan]) for plan, of_plan in zip(plans, drafts, strict=True)]

    def _draft(self, plans: Sequence[Plan]) -> list[Motion]:
        vqvae = self.model.vqvae
        # A start's last code must end with its last frame.
        starts = [() if x.start is None else x.start[len(x.start) % FRAMES_PER_CODE :] for x in plans]
        ends = [() if plan.end is None else plan.end for plan in plans]
        encoded = iter(vqvae.encode([clip for clip in (*starts, *ends) if len(clip)]))  # type: ignore[misc]
        befores, afters = ([next(encoded) if len(clip) else [] for clip in clips] for clips in (starts, ends))
        parts = self._run(list(map(self._write, plans, befores, afters)))

        news = [[code for part in of_plan for code in part.codes] for of_plan in parts]
        sides = [(x[-_DECODER_CONTEXT:], y[:_DECODER_CONTEXT]) for x, y in zip(befores, afters, strict=True)]
        decoded = vqvae.decode([left + new + right for (left, right), new in zip(sides, news, strict=True)])
        return [
            Motion(
                "; ".join(action.caption for action in plan.actions),
                befores[row] + news[row] + afters[row],
                _assemble(plan, parts[row], decoded[row], FRAMES_PER_CODE * len(sides[row][0])),
                " ".join(dict.fromkeys(part.reasoning for part in parts[row] if part.reasoning)),
            )
            for row, plan in enumerate(plans)
        ]

    def _run(self, writings: list[_Writing]) -> list[list[_Part]]:
        waiting, done, batches = dict(enumerate(map(next, writings))), {}, 0
        while waiting:
            seed = self.seed + batches * _SEEDS_APART
            completions = sample_as_asked(self.model, list(waiting.values()), seed, self.temperature, self.config)
            for row, completion in zip(list(waiting), completions, strict=True):
                try:
                    waiting[row] = writings[row].send(completion)
                except StopIteration as finished:
                    done[row] = finished.value
                    del waiting[row]
            batches += 1
        return [done[row] for row in range(len(writings))]

    def _write(self, plan: Plan, before: list[int], after: list[int]) -> _Writing:
        """Yield each request of a take, and be sent its completion."""
        layout, history = self.model.layout, list(before)
        parts: list[_Part] = []
        for number, action in enumerate(plan.actions):
            end_codes = tuple(after[:END_CODES] if number == len(plan.actions) - 1 else ())
            missing = 0 if action.num_frames is None else max(1, round(action.num_frames / FRAMES_PER_CODE))
            while True:
                start_codes = tuple(history[-min(START_CODES, layout.max_clip_codes // 2) :])
                if parts and parts[-1].action != number and not layout.changes_actions:
                    # It would go on with the last action. So this one starts afresh, and the join is smoothed.
                    start_codes = ()
                room = layout.max_clip_codes - len(start_codes)
                if not (layout.seconds_per_code or end_codes):
                    # Such a model is at its best when it ends where it likes.
                    request, kept = Request(action.caption, 0, start_codes), missing
                elif missing <= room:
                    request, kept = Request(action.caption, missing, start_codes, end_codes), missing
                else:
                    # The action must not wind down yet, so its ending is dropped.
                    request, kept = Request(action.caption, room, start_codes), max(1, 2 * room // 3)
                completion = yield request
                parts.append(_Part(number, read_codes(completion)[: kept or None], split_reasoning(completion)[0]))
                history += parts[-1].codes
                if (missing := missing - len(parts[-1].codes)) <= 0:
                    break
        return parts


def is_rushed(plan: Plan, motion: Motion) -> bool:
    """Whether a short gap between two clips is crossed much faster than either of them moves."""
    first, stop = len(plan.start), len(motion.features) - len(plan.end)  # type: ignore[arg-type]
    steps, gap = largest_steps(motion.joints), slice(first - 1, stop)
    return stop - first < _SHORT_GAP and steps[gap].max() > 1.5 * np.delete(steps, gap).max()


def _assemble(plan: Plan, parts: list[_Part], decoded: np.ndarray, first: int) -> np.ndarray:
    """Return a take's features, given those of its new codes, which begin at frame `first`, and their context."""
    joins = list(accumulate((FRAMES_PER_CODE * len(part.codes) for part in parts), initial=first))
    if inner := [join for join in joins if 0 < join < len(decoded)]:
        decoded = eased(decoded, inner)
    written = [
        sum(FRAMES_PER_CODE * len(part.codes) for part in parts if part.action == number)
        for number in range(len(plan.actions))
    ]
    wanted = [action.num_frames or frames for action, frames in zip(plan.actions, written, strict=True)]
    if plan.actions[-1].num_frames and plan.end is None and plan.settles and not plan.loop:
        # The model reads the clock, but a small one does not plan by it.
        written[-1] = settled_length(decoded[joins[-1] - written[-1] : joins[-1]])
    edges, new_edges = [0, *accumulate(written)], [0, *accumulate(wanted)]
    new = retimed(decoded[first : first + edges[-1]], edges, new_edges)
    # Retiming has changed which steps are the largest.
    new = eased(new, new_edges[1:-1]) if len(plan.actions) > 1 else new
    return bridged(new[:0] if plan.start is None else plan.start, new, new[:0] if plan.end is None else plan.end)


def _as_draft(loop: Plan) -> Plan:
    [(caption, frames)] = loop.actions
    codes = frames and round((frames * LOOP_STRETCH + _SPARE_FRAMES) / FRAMES_PER_CODE)
    return Plan([Action(caption, codes and codes * FRAMES_PER_CODE)], settles=False)


def _finish(plan: Plan, drafts: list[Motion]) -> Motion:
    motion = drafts[0]
    if plan.seeks_loop:
        frames = plan.actions[0].num_frames
        cut, motion = min(((best_cut(draft.features, frames), draft) for draft in drafts), key=lambda pair: pair[0])
        codes = motion.codes[cut.first // FRAMES_PER_CODE : cut.last // FRAMES_PER_CODE + 1]
        features = looped(motion.features[cut.first : cut.last + 1], frames or cut.last - cut.first)
        motion = replace(motion, codes=codes, features=features)
    if plan.loop:
        motion = replace(motion, features=looped_whole(motion.features))

    features, count = motion.features, len(motion.features)
    if plan.foot_lock and plan.loop:
        # A contact may span the seam.
        features = with_locked_feet(np.tile(features, (3, 1)))[count : 2 * count]
    elif plan.foot_lock:
        first, after = (0 if clip is None else len(clip) for clip in (plan.start, plan.end))
        features = with_locked_feet(features, slice(first, count - after))
    return replace(motion, features=without_travel(features) if plan.in_place else features, loops=plan.loop)
