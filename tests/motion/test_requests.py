"""Durations, variations, sequences, given clips and loops, from Python and the command, and how they are trained."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hf_rlft
from hf_rlft import InputError, motion
from hf_rlft.motion.data.editing import join_ratio
from hf_rlft.motion.data.features import features_to_joints
from hf_rlft.motion.extensions import code_dropout, pick_gap, splice
from hf_rlft.motion.modeling.language import Layout, Request, read_codes, split_reasoning, write_codes
from hf_rlft.motion.pipeline.prompts import Prompt, read_prompts
from hf_rlft.motion.trainer.examples import prompt_dataset, training_examples
from tests.motion.test_api import HELD_OUT, TRAIN, new_model, trainer_of
from tests.motion.test_editing import CLIPS
from tests.test_cli import call

SHARES = {"duration_share": 0.5, "infill_share": 0.3, "continuation_share": 0.3}
TAUGHT = Layout(seconds_per_code=0.2, max_clip_codes=16, reads_end_codes=True, changes_actions=True)
WALK, SIT = "a person walks", "a person sits down"


def model_with(layout):
    model = new_model("sft")
    model.set_layout(layout, "{caption}")
    model.reward_encoder = new_model("encoder")
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model_with(TAUGHT).save_pretrained(folder := tmp_path_factory.mktemp("taught"))
    return folder


@pytest.fixture(scope="module")
def animate(folder):
    return hf_rlft.load(folder)


@pytest.fixture(scope="module")
def untaught(tmp_path_factory):
    model_with(Layout()).save_pretrained(folder := tmp_path_factory.mktemp("untaught"))
    return hf_rlft.load(folder)


def watch(animate, monkeypatch):
    """Note each batch of requests, with its completions' codes."""
    batches, sample = [], animate.model.sample

    def watched(subjects, *args, **kwargs):
        batches.append((subjects, list(map(read_codes, completions := sample(subjects, *args, **kwargs)))))
        return completions

    monkeypatch.setattr(animate.model, "sample", watched)
    return batches


def test_a_prompt_states_the_duration_of_all_codes_after_the_tag_and_puts_the_end_before_it():
    request = Request("Hop.", 10, start_codes=[1, 2], end_codes=[7])

    assert TAUGHT.prompt("Do: {caption}", request) == "Do: Hop.\n 2.4<Motion_7><Motion><Motion_1><Motion_2>"
    assert Layout().prompt("{caption}", request) == "Hop.<Motion><Motion_1><Motion_2>"
    assert replace(TAUGHT, max_reasoning_length=9).prompt("{caption}", request) == "Hop.\n 2.4<Motion_7><think>"


def test_only_a_model_that_reads_durations_has_a_new_format(folder, untaught):
    taught, plain = (json.loads((home / "hf_rlft.json").read_text()) for home in (folder, untaught.folder))

    assert (taught["format_version"], plain["format_version"]) == (3, 1) and "seconds_per_code" not in plain["layout"]
    assert motion.MotionLM.from_pretrained(folder).layout == TAUGHT


@pytest.mark.parametrize("reasoning", [0, 5])
@pytest.mark.parametrize("is_fast", [True, False])
def test_each_row_gets_its_own_length_after_its_own_start(reasoning, is_fast):
    model, prompts = model_with(replace(TAUGHT, max_reasoning_length=reasoning)), []
    model.guidance_scale, sample_batch = 2.0, model.rollouts.sample_batch
    model.rollouts.fall_back(None if is_fast else "the test says so")
    model.rollouts.sample_batch = lambda rows, *x, **y: prompts.extend(rows.prompts()) or sample_batch(rows, *x, **y)

    completions = model.sample([Request(WALK, 1), Request(SIT, 0, [3]), Request("left", 9, [5, 6], [2])], seed=0)

    assert [len(read_codes(text)) for text in completions[::2]] == [1, 9] and len(read_codes(completions[1])) >= 4
    assert model.tokenizer.decode(prompts[-2]).endswith("<Motion><Motion_5><Motion_6>")
    assert all(bool(split_reasoning(text)[0]) == bool(reasoning) for text in completions)


@given(st.integers(1, 130), st.booleans())
def test_a_duration_is_exact_to_a_frame_whatever_the_model_has_learned(animate, untaught, frames, is_taught):
    take = (animate if is_taught else untaught)(WALK, duration=frames / 20, seed=frames)

    assert take.joints.shape == (frames, 22, 3) and np.isfinite(take.features).all()


def test_a_long_take_continues_from_its_own_codes_and_winds_down_only_once(animate, monkeypatch):
    batches = watch(animate, monkeypatch)

    take = animate(WALK, duration=6, seed=0)

    requests = [subjects[0] for subjects, _ in batches]
    # Of 16 codes 10 are kept, then 8 of 12, and the last 12 fit.
    assert [request.num_codes for request in requests] == [16, 12, 12]
    assert [list(request.start_codes) for request in requests] == [[], take.codes[6:10], take.codes[14:18]]


def test_variations_differ_repeat_with_their_seed_and_are_grouped_by_sentence(animate):
    takes = animate(WALK, duration=1.0, num_return_sequences=4, seed=0)
    groups = animate([WALK, SIT], duration=(1, np.float32(0.5)), num_return_sequences=2)

    assert len(set(takes)) == 4 and takes == animate(WALK, duration=1.0, num_return_sequences=4, seed=0)
    assert [[(x.caption, len(x.joints)) for x in group] for group in groups] == [[(WALK, 20)] * 2, [(SIT, 10)] * 2]


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_narrowest_filter_takes_the_likeliest_code(animate, narrowest):
    likeliest = animate(WALK, duration=2, temperature=0)

    assert animate(WALK, duration=2, seed=0, **narrowest) == likeliest != animate(WALK, duration=2, seed=0)


def test_best_of_n_and_leading_in_keep_the_candidate_with_the_best_reward(animate, monkeypatch):
    batches, vqvae = watch(animate, monkeypatch), animate.model.vqvae

    best = animate(WALK, duration=1, best_of=5, chain_rewards={"consistency": 1}, seed=0)
    leading = animate(WALK, duration=1, end=CLIPS[0], seed=0)

    (_, candidates), ([request, *_], tries) = batches
    scores = motion.Consistency(vqvae, animate.model.require_reward_encoder())(
        [""] * 5, list(map(write_codes, candidates)), caption=[WALK] * 5
    )
    assert len(set(scores)) > 1 and best.codes == candidates[np.argmax(scores)]
    columns = {"start_codes": [[]] * 8, "end_codes": [request.end_codes] * 8}
    seams = motion.Seam(vqvae)([""] * 8, list(map(write_codes, tries)), **columns)
    assert len(set(seams)) > 1 and leading.codes[:5] == tries[np.argmax(seams)]


@pytest.mark.parametrize("is_taught", [True, False])
def test_a_sequence_is_one_take_in_which_each_action_has_its_time(animate, untaught, is_taught, monkeypatch):
    batches = watch(animate := animate if is_taught else untaught, monkeypatch)

    take = animate.sequence([WALK, SIT], durations=[0.85, 0.7], seed=0)

    assert (take.caption, len(take.joints)) == (f"{WALK}; {SIT}", 17 + 14) and join_ratio(take.joints, [17]) <= 1.5
    # A model that has not learned to change action would go on walking.
    assert batches[1][0] == [Request(SIT, 4, tuple(take.codes[:4])) if is_taught else Request(SIT)]


@pytest.mark.parametrize("foot_lock", [False, True])
def test_given_frames_come_back_unchanged_from_any_kind_of_clip(animate, foot_lock, tmp_path, monkeypatch):
    start, end, batches = CLIPS[0][:23], CLIPS[1][:10], watch(animate, monkeypatch)
    np.save(tmp_path / "end.npy", end)

    take = animate(
        WALK, start=motion.Motion("", [], start), end=tmp_path / "end.npy", duration=1.1, foot_lock=foot_lock
    )

    assert_array_equal(np.delete(take.features, slice(23, 23 + 22), axis=0), np.concatenate([start, end]))
    assert_array_equal(take.joints[:23], features_to_joints(start))
    request = batches[0][0][0]
    assert [*request.start_codes, *request.end_codes] == animate.encode(start[3:])[-4:] + animate.encode(end)


@pytest.mark.parametrize("settings", [{"duration": 1.55}, {}, {"foot_lock": True}, {"sequence": True, "duration": 1}])
def test_a_loop_in_place_starts_again_without_a_jump_on_a_model_that_learned_none(untaught, settings):
    text = [WALK, SIT] if "sequence" in settings else WALK

    joints = untaught(text, loop=True, in_place=True, seed=0, **settings).joints

    steps = np.linalg.norm(np.roll(joints, -1, axis=0) - joints, axis=-1).max(axis=1)
    assert steps[-1] <= 1.5 * steps[:-1].max() and not joints[:, 0, [0, 2]].any()
    assert "duration" not in settings or len(joints) == (40 if "sequence" in settings else 31)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"duration": seconds}, "`duration` must be over 0") for seconds in (0, -1, 301)),
        ({"duration": float("nan")}, "duration"),
        ({"duration": 0.01}, "too short. Give 0.05 or more"),
        ({"duration": 0.1, "loop": True}, "too short. Give 0.2 or more"),
        ({"durations": [1, 2]}, "1 sentences but 2 `durations`"),
        ({"start": CLIPS[0][:3]}, "`start`: The clip is too short, with 3 frames"),
        ({"start": features_to_joints(CLIPS[0])[:0]}, "`start`: The clip"),
        ({"start": [1, 2]}, "`start`: must be a Motion"),
        ({"start": CLIPS[0], "loop": True}, "give it as both"),
        ({"duration": True}, "needs a number"),
        ({"best_of": 2, "rounds": 3}, "without `rounds`"),
        ({"best_of": 2, "top_k": 1}, "are the same"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 1.5}, "top_p"),
        ({"num_return_sequences": 0}, "at least 1"),
        ({"num_return_sequences": 10**6}, "at most 256"),
        ({"num_return_sequences": 2, "temperature": 0}, "all variations are the same"),
    ],
)
def test_a_request_that_cannot_be_met_names_its_cause(untaught, settings, message):
    with pytest.raises(InputError, match=message):
        untaught(WALK, **settings)


@pytest.mark.parametrize("form", ["joints", "a.npy", "a.bvh", "fast z-up"])
def test_our_own_output_comes_back_as_it_was_given(animate, form, tmp_path):
    # As a decoder's, its bones are not quite the standard ones, and it is not quite on the floor.
    features = CLIPS[0][:20] * np.where(np.arange(263) < 67, 1.04, 1).astype(np.float32)
    features[:, [3, *range(5, 67, 3)]] += 0.03
    clip, settings = motion.Motion("", [], features), {}
    start, expected = clip.joints, clip.joints
    if form == "fast z-up":
        start, settings = clip.joints.repeat(2, axis=0)[..., [0, 2, 1]] * [1, -1, 1], {"clip_fps": 40, "up_axis": "z"}
    elif form != "joints":
        clip.save(start := tmp_path / form)

    take = animate(WALK, start=start, duration=0.5, seed=np.int64(0), **settings)

    assert len(take.joints) == 30
    assert_allclose(take.joints[:20], expected, atol={"a.bvh": 0.02, "fast z-up": 0.2}.get(form, 1e-5))


def test_a_model_that_learned_no_request_fills_a_gap_and_says_what_to_retrain(untaught, caplog):
    take = untaught(WALK, start=CLIPS[0][:8], end=CLIPS[1][:8], duration=12, seed=0)

    assert_array_equal(take.features[8 + 240 :], CLIPS[1][:8])
    assert join_ratio(take.joints, [8, 248], slice(8, 248)) <= 1.5
    assert "retrain its `sft` stage with `duration_share: 0.5`" in caplog.text


def test_a_gap_too_short_to_cross_is_said_to_be(animate, caplog):
    still, raised = CLIPS[0][:1].repeat(8, axis=0), CLIPS[0][:1].repeat(8, axis=0)
    still[:, :3] = raised[:, :3] = 0
    raised[:, [3, *range(5, 67, 3)]] += 1

    animate(WALK, start=still, end=raised, duration=2)
    assert "too short" not in caplog.text
    animate(WALK, start=still, end=raised, duration=0.1)
    assert "too short" in caplog.text


def test_a_clip_as_the_input_is_not_taken_for_one_to_continue(animate):
    with pytest.raises(InputError, match="give a sentence as the input and the clip as `start`"):
        animate(CLIPS[0], duration=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffwalk, then sit\t2.5\r\n\r\nhop\r\n"),
        ("a.csv", 'Shots\n\nName,Prompt,Duration (s)\nx,"walk, then sit",2.5\ny,hop,\n'),
        ("a.CSV", "caption;seconds\nwalk, then sit;2,5 s\nhop;\n"),
        ("a.tsv", "duration\ttext\n2.5E+00\twalk,\xa0then sit\n\thop\n"),
        ("a.jsonl", '{"Prompt": "walk, then sit", "duration": 2.5}\n{"prompt": "hop", "duration": null}\n'),
        ("a.json", '[{"text": "walk, then sit", "duration": "2.5"}, "hop"]'),
    ],
)
def test_prompts_are_read_from_a_file_as_people_save_it(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())

    assert read_prompts(str(tmp_path / name)) == [Prompt("walk, then sit", 2.5), Prompt("hop")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,duration\nhop,1\nsit,0\n", "line 3: A `duration` must be over 0"),
        ("prompt,duration\nhop,soon\n", "line 2: A `duration`"),
        ("prompt,frames\nhop,60\n", "the unit of `frames` is unclear"),
        ("prompt,duration\n,2\n", "line 2: `prompt` must be a sentence"),
        ("what,duration\nhop,2\n", "no column is called `prompt`"),
        ("prompt,text\nhop,sit\n", "mean the same"),
    ],
)
def test_a_bad_table_of_prompts_names_its_line(content, message, tmp_path):
    (tmp_path / "a.csv").write_text(content)

    with pytest.raises(InputError, match=message):
        read_prompts(str(tmp_path / "a.csv"))


def test_the_command_takes_each_request_as_a_flag(folder, animate, tmp_path):
    def frames(text, name, *flags):
        call("generate", folder, text, "--output", tmp_path / f"{name}.npy", "--seed", 0, *flags)
        return [len(np.load(path)) for path in sorted(tmp_path.glob(f"{name}*.npy"))]

    (tmp_path / "shots.csv").write_text(f"prompt,duration\n{WALK},0.5\n{SIT},\n")
    np.save(clip := tmp_path / "clip.npy", CLIPS[0][:9])

    assert frames(tmp_path / "shots.csv", "a", "--duration", 1, "--num_return_sequences", 2) == [10, 10, 20, 20]
    assert frames(tmp_path / "shots.csv", "b", "--duration", 1, "--sequence", "--top_k", 3) == [30]
    assert frames(f"{WALK}; {SIT}", "d", "--durations", "[1, 0.5]", "--best_of", 2, "--top_p", 0.9) == [30]
    # `fps` is the output's, and does not change how the clips are read.
    assert frames(WALK, "e", "--start", clip, "--end", clip, "--duration", 0.6, "--fps", 40) == [2 * (9 + 12 + 9)]
    assert frames(tmp_path / "shots.csv", "g", "--durations", "[0.25, 1]") == [5, 20]
    frames(WALK, "f", "--loop", "--in_place", "--foot_lock", "--duration", 1)
    assert_allclose(
        np.load(tmp_path / "f.npy"), animate(WALK, loop=True, in_place=True, foot_lock=True, duration=1, seed=0).joints
    )


def test_a_rigs_joint_map_also_serves_a_clip_on_that_rig_and_no_other(folder, tmp_path):
    motion.Motion("", [], CLIPS[0][:8]).save(ours := tmp_path / "ours.bvh")
    (theirs := tmp_path / "theirs.bvh").write_text(ours.read_text().replace("LeftForeArm", "Odd"))
    flags = ["--rig", theirs, "--joint_map", "{LeftForeArm: Odd}", "--start", theirs, "--end", ours, "--duration", 1]

    call("generate", folder, WALK, "--output", tmp_path / "out.bvh", *flags)

    assert "Frames: 36" in (written := (tmp_path / "out.bvh").read_text()) and "Odd" in written


@given(st.integers(5, 52), st.integers(0, 99))
def test_a_gap_is_a_whole_motion_with_a_code_after_it(num_codes, seed):
    gap = pick_gap(num_codes, np.random.default_rng(seed))

    assert 0 <= gap.start <= gap.stop - 4 and gap.stop < num_codes


def test_a_splice_joins_the_nearest_codes():
    codebook, others = np.arange(50.0)[:, None], [[40, 41, 42, 43], [9, 8, 7, 21], [1, 1, 1, 1]]

    assert splice([10, 15, 20, 25, 30, 35], others, codebook, np.random.default_rng(0)) == (others[1], [20, 25, 30, 35])


def test_supervised_examples_state_their_true_duration_and_end(tmp_path):
    model = new_model("sft")
    config = motion.MotionSFTConfig(str(tmp_path), use_cpu=True, crops=4, **SHARES)
    clips = [write_codes(model.vqvae.encode([clip[first:]])[0]) for clip in CLIPS[:3] for first in range(4)]

    examples, kinds = training_examples(model, TRAIN, config), []

    for example in examples:
        size = example["labels"].count(-100)
        prompt, answer = (model.tokenizer.decode(x) for x in (example["input_ids"][:size], example["labels"][size:-1]))
        text, start = prompt.split("<Motion>")
        end, seconds = read_codes(text), text.partition("\n")[2].partition("<")[0]
        assert not seconds or float(seconds) == pytest.approx(0.2 * len(read_codes(start + answer)))
        assert any(write_codes(read_codes(answer) + end).removesuffix("</Motion>") in clip for clip in clips)
        kinds.append("gap" if end else "splice" if start else "clip")
    assert [kinds.count(kind) / len(kinds) for kind in ("gap", "splice")] == pytest.approx([0.3, 0.3], abs=0.02)
    assert model.layout == replace(TAUGHT, max_clip_codes=max(map(len, CLIPS[:3])) // 4, max_caption_length=96)


def test_after_reasoning_the_start_codes_are_read_but_not_learned():
    model = model_with(replace(TAUGHT, max_reasoning_length=9))

    example = model.example(Request(WALK, 4, [1, 2]), [3, 4, 5, 6], "so", weights=(0.5, 1.0))

    weights = dict(zip(example["input_ids"], example["token_weights"], strict=True))
    assert [weights[token] for token in model.code_ids[1:7]] == [0, 0, 1, 1, 1, 1]


def test_code_dropout_spares_the_codes_to_arrive_at():
    lm, ids = torch.nn.Module(), torch.tensor([[1, 20, 20, 20, 5, 20, 20, 20, 20]] * 50)
    lm.get_input_embeddings = lambda: embedding
    embedding = torch.nn.Identity()

    with code_dropout(lm, range(20, 90), lambda: 0.9, opening_id=5):
        changed = (embedding(ids) != ids).any(dim=0)

    assert changed.tolist() == [False] * 5 + [True] * 4


def test_the_rewards_of_requests_have_known_answers():
    vqvae = new_model("vqvae")
    poses = {code: CLIPS[0][:1] + 0.1 * code * np.eye(263)[3] for code in range(3)}
    vqvae.decode = lambda rows: [np.concatenate([poses[code] for code in row]) for row in rows]
    texts = [write_codes([0, 0, 0, 2])] * 3

    assert motion.Duration()(texts, texts, num_codes=[4, 5, 0]) == [0, -0.2, None]
    # Only the root, one of 22 joints, differs: by 0.1 m for each step between codes.
    seams = motion.Seam(vqvae)(texts, texts, start_codes=[[], [2, 1], [1]], end_codes=[[], [], [0, 2]])
    assert seams == pytest.approx([0, -0.1 / 22, -0.3 / 22])


def test_rl_samples_after_the_prompts_that_its_rewards_are_told_of(tmp_path):
    model, seen = model_with(TAUGHT), []

    def witness(prompts, num_codes, start_codes, end_codes, caption, **columns):
        seen.extend(zip(prompts, map(Request, caption, num_codes, start_codes, end_codes), strict=True))
        return [0.0] * len(prompts)

    settings = SHARES | {"per_device_train_batch_size": 2 * len(prompt_dataset(model, TRAIN))}
    trainer = trainer_of("grpo", model, tmp_path, settings, reward_funcs=["duration", "seam", witness])
    read, tokenize = [], trainer.tokenize_prompts
    trainer.tokenize_prompts = lambda prompts: read.extend(rows := tokenize(prompts)) or rows
    trainer.train()

    assert read == [model.tokenizer.encode(prompt) for prompt, _ in seen]
    assert all(prompt == model.prompt(request) for prompt, request in seen)
    assert any(request.end_codes for _, request in seen) and any(request.start_codes for _, request in seen)
    assert trainer.evaluate(HELD_OUT)["eval_rewards/seam/mean"] <= 0


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("sft", {"infill_share": 0.2}, "need durations"),
        ("sft", SHARES | {"infill_share": 0.7}, "under 1"),
        ("grpo", {"reward_funcs": ["seam"]}, "needs a motion to join"),
        ("grpo", {"infill_share": 0.2}, "whose supervised stage had it"),
    ],
)
def test_training_for_a_request_is_refused_where_it_could_not_work(name, settings, message, tmp_path):
    with pytest.raises((InputError, ValueError), match=message):
        trainer_of(name, new_model(name), tmp_path, settings)
