"""How well a motion model meets an animator's requests, each beside a control. A run's results hold the rest.

    python benchmarks/motion_requests.py MODEL DATA --split test

It uses one caption of each clip. Brackets are 95% intervals over the clips.
"""

import argparse
from dataclasses import replace
from itertools import pairwise

import numpy as np

from hf_rlft import motion
from hf_rlft.motion.data.editing import bridged, join_ratio
from hf_rlft.motion.data.features import contact_speed, features_to_joints, foot_skating, pose_distance
from hf_rlft.motion.data.foot_locking import with_locked_feet
from hf_rlft.motion.data.skeleton import skeleton_of
from hf_rlft.motion.evaluation.motions import Judge
from hf_rlft.motion.evaluation.requests import compose_rounds, fill_plan, measure_gaps, middle_gap
from hf_rlft.motion.modeling.language import Request, read_codes
from hf_rlft.motion.pipeline.takes import Action, Plan
from hf_rlft.rollouts.settings import SamplingSettings
from hf_rlft.runs.results import Measure, format_cell, summarize

TOP_3 = "r_precision_top3"
JUMPS = ("someone jumps up", "he jumps ahead")


class Bench:
    def __init__(self, model, clips):
        self.model, self.clips = model, clips
        self.judge = Judge(model.saved_evaluator().to(model.lm.device), clips, 1, 0, 256)
        self.captions, self.fps = self.judge.rounds[0], skeleton_of(self.judge.clips[0]).fps

    def make(self, plans, **settings):
        return compose_rounds(self.judge, self.model, [list(plans)], 1.0, motion.GenerateConfig(**settings))[0]

    def top_3(self, clips):
        return self.judge.measure([clips])[TOP_3]

    def timed(self, seconds):
        return [Action(caption, round(seconds * self.fps)) for caption in self.captions]

    def durations(self):
        """Whether an action ends on time, beside the same length cut from a motion that was told none."""
        actions = self.timed(3)
        untold = self.make(Plan([Action(caption)]) for caption in self.captions)
        rows = {"3 s, cut": [clip[: actions[0].num_frames] for clip in untold]}
        rows["3 s, told"] = self.make(Plan([action]) for action in actions)
        for name, clips in rows.items():
            show(name, top_3=self.top_3(clips))
        # Left free to stop, so that the grammar's part is taken away.
        lengths = np.random.default_rng(0).integers(
            self.model.layout.max_clip_codes // 4, self.model.layout.max_clip_codes, len(actions)
        )
        for name, told in {"stops, told when": lengths, "stops, not told": 0 * lengths}.items():
            prompts, end = (
                self.model.prompt_ids(list(map(Request, self.captions, told.tolist()))),
                self.model.tokenizer.eos_token_id,
            )
            written = self.model.rollouts.sample(
                prompts, SamplingSettings(self.model.grammar.max_length, [end], end), 0
            )
            found = [len(read_codes(text)) for text in self.model.tokenizer.batch_decode(written)]
            show(name, seconds_off=np.abs(found - lengths) * self.model.layout.seconds_per_code)
        locked = list(map(with_locked_feet, untold))
        for name, clips in {"as sampled": untold, "foot_lock": locked}.items():
            joints = list(map(features_to_joints, clips))
            skating, speeds = list(map(foot_skating, joints)), list(map(contact_speed, joints))
            show(name, top_3=self.top_3(clips), foot_skating=skating, contact_speed=speeds)
        show("best_of 8", top_3=self.top_3(self.make((Plan([Action(text)]) for text in self.captions), best_of=8)))

    def endings(self):
        """How often a jump of 2 or 3 seconds ends in the air."""
        actions = [Action(text, seconds * round(self.fps)) for text in JUMPS for seconds in (2, 3)] * 32
        untold = self.make(Plan([Action(action.caption)]) for action in actions)
        rows = {
            "jump, any length": untold,
            "jump, cut": [clip[: action.num_frames] for clip, action in zip(untold, actions, strict=True)],
            "jump, told": self.make(Plan([action], settles=False) for action in actions),
            "jump, told and settled": self.make(Plan([action]) for action in actions),
        }
        for name, clips in rows.items():
            show(name, in_the_air=[float(features_to_joints(clip)[-1, :, 1].min() > 0.12) for clip in clips])

    def sequences(self):
        """The second action of two, beside that action alone."""
        actions = self.timed(4)
        frames, takes = actions[0].num_frames, self.make(map(Plan, pairwise([actions[-1], *actions])))
        show("4 s alone", top_3=self.top_3(self.make(Plan([action]) for action in actions)))
        ratios = [join_ratio(features_to_joints(take), [frames]) for take in takes]
        show("4 s after another", top_3=self.top_3([take[frames:] for take in takes]), join_ratio=ratios)

    def loops(self):
        """Each is played twice, so that the seam is a join."""
        loops = self.make(Plan([action], loop=True) for action in self.timed(3))
        twice = [features_to_joints(np.tile(loop, (2, 1)))[len(loop) // 2 :][: len(loop) + 1] for loop in loops]
        ratios = [join_ratio(joints, [len(joints) // 2]) for joints in twice]
        show("3 s loop", top_3=self.top_3(loops), join_ratio=ratios)

    def fills(self):
        """Beside one try that is bent to the end, and the best of several tries that are not shown the end."""
        rows = [row for row, clip in enumerate(self.judge.clips) if middle_gap(clip).start >= 4]
        judge = Judge(self.judge.evaluator, self.clips.select(rows), 1, 0, 256)
        plans = list(map(fill_plan, judge.rounds[0], judge.clips))
        onwards = zip(self.make(replace(plan, end=None) for plan in plans), plans, strict=True)
        takes = {
            "filled": self.make(plans),
            "continued, then bent": [bridged(plan.start, take[len(plan.start) :], plan.end) for take, plan in onwards],
        }
        layout, template = self.model.layout, self.model.prompt_template
        self.model.set_layout(replace(layout, reads_end_codes=False), template)
        takes["filled, end not shown"] = self.make(plans)
        self.model.set_layout(layout, template)
        for name, clips in takes.items():
            measures, pairs = measure_gaps(judge, [clips]), zip(clips, map(middle_gap, clips), strict=True)
            ratios = [join_ratio(features_to_joints(clip), [gap.start, gap.stop], gap) for clip, gap in pairs]
            show(name, top_3=measures[TOP_3], gap_foot_skating=measures["gap_foot_skating"], join_ratio=ratios)

        vqvae = self.model.vqvae
        clips = [(text, x) for text, x in zip(judge.rounds[0], vqvae.encode(judge.clips), strict=True) if len(x) >= 16]
        told = [Request(text, 8, x[len(x) // 2 - 8 :][:4], x[len(x) // 2 + 4 :][:3]) for text, x in clips]
        ends = vqvae.decode([request.end_codes for request in told])
        for name, requests in {"told the end": told, "not told": [replace(x, end_codes=()) for x in told]}.items():
            written = vqvae.decode(list(map(read_codes, self.model.sample(requests, seed=0))))
            show(
                f"one try, {name}",
                miss=[pose_distance(new[-1], end[0]) for new, end in zip(written, ends, strict=True)],
            )


def show(name, **columns):
    measures = {key: x if isinstance(x, Measure) else Measure.mean(np.array(x)) for key, x in columns.items()}
    cells = [f"{key} {format_cell(result)}" for key, result in summarize(measures).items()]
    largest = [f"largest {max(columns['join_ratio']):.2f}"] if "join_ratio" in columns else []
    print(f"{name:<24}", ", ".join(cells + largest), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="validation")
    parts = ["durations", "endings", "sequences", "loops", "fills"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    bench = Bench(motion.TextToMotion(args.model).model, motion.load_data(args.data)[args.split])
    for part in args.parts:
        getattr(bench, part)()


if __name__ == "__main__":
    main()
