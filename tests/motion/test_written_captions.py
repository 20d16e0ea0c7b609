"""What the recipe for captions that people wrote is made of."""

import copy
import json

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM

import hf_rlft
from examples.motion_rewards import hands_above_head
from hf_rlft import Cost, Reward
from hf_rlft.motion.configs import SFTStageConfig, earlier_stages
from hf_rlft.motion.data.clips import iter_features, mirror_words
from hf_rlft.motion.data.dataset import with_mirrors
from hf_rlft.motion.data.features import feature_statistics, features_to_joints, foot_skating, joints_to_features
from hf_rlft.motion.data.output import Motion
from hf_rlft.motion.data.procedural import procedural_clips
from hf_rlft.motion.data.skeleton import HUMANML3D, KIT
from hf_rlft.motion.extensions import code_dropout, reword
from hf_rlft.motion.modeling.encoder import SentenceMotionEncoder, SentenceMotionEncoderConfig, random_crops
from hf_rlft.motion.modeling.language import write_codes
from hf_rlft.motion.modeling.published import load_encoder
from hf_rlft.motion.modeling.vqvae import MotionVQVAE, MotionVQVAEConfig, foot_velocities
from hf_rlft.motion.rewards import Foot, SharedDecoder, Sides
from hf_rlft.tokens.text import learn_tokenizer
from tests import tiny
from tests.launching import ROOT
from tests.motion import rigs
from tests.motion.clips import TINY_RECIPE, splits, write_folder
from tests.test_cli import call, refused

FRAMES = "tests.conformance.user_functions:frames"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The packaged recipe, with tiny models and few steps."""
    home = tmp_path_factory.mktemp("home")
    tokenizer = learn_tokenizer([text for own in splits()["train"]["captions"] for text in own], lowercase=True)
    tokenizer.save_pretrained(home / "lm")
    tiny.model("gpt2", vocab_size=len(tokenizer), pad_token_id=0, n_layer=3).save_pretrained(home / "lm")
    recipe = yaml.safe_load((ROOT / "recipes/motion/small_humanml3d.yaml").read_text())
    for name, settings in copy.deepcopy(TINY_RECIPE["stages"]).items():
        settings.pop("reward_funcs", None)
        recipe["stages"][name] = {
            **recipe["stages"][name],
            **settings,
            "max_steps": 2,
            "eval_steps": 2,
            "warmup_steps": 0,
        }
    for name in ("evaluator", "reward_encoder"):
        recipe["stages"][name]["text_model"] = tiny.save_encoder(home / "sentences")
    recipe["stages"]["sft"].update(model_name_or_path=str(home / "lm"))
    recipe["stages"]["grpo"].update(costs={FRAMES: 20}, eval_delay=0)
    recipe["evaluation"] |= TINY_RECIPE["evaluation"] | {
        "tuning_repeats": 1,
        "tuning_temperatures": [0.5, 1.0],
        "tuning_guidance_scales": [3.0],
    }
    (home / "recipe.yaml").write_text(
        yaml.safe_dump({**recipe, "data": str(write_folder(home / "clips"))}, sort_keys=False)
    )
    call("run", home / "recipe.yaml", "--output_dir", home / "run")
    return home


def test_the_results_compare_grpo_with_the_best_sampler_on_validation(home):
    content = json.loads((home / "run/results.json").read_text())
    rows, [(_, *tried)] = content["results"], content["tables"].values()

    assert list(rows) == [
        "real",
        "random",
        "vqvae",
        "sft",
        "sft_tuned",
        "grpo",
        "true_duration",
        "interpolated",
        "filled",
    ]
    assert [float(line[2]) for line in tried if line[-1]] == [max(float(line[2]) for line in tried)]
    top3 = {name: row["r_precision_top3"]["value"] for name, row in rows.items()}
    over_tuned = rows["grpo"]["r_precision_top3_over_sft_tuned"]["value"]
    assert over_tuned == pytest.approx(top3["grpo"] - top3["sft_tuned"], abs=1e-5)
    assert rows["real"]["instruction_accuracy"]["value"] > 0.9 > rows["random"]["instruction_accuracy"]["value"]
    # Only the longer clips have frames on both sides of a gap of two seconds.
    longer = sum(len(clip) >= 48 for clip in iter_features(splits()["test"].take(13)))
    assert [row["fid"]["n"] for row in rows.values()] == [13] * 7 + [longer] * 2, "no mirrors"
    gap_skating = rows["filled"]["gap_foot_skating"]
    expected = gap_skating["value"] - rows["interpolated"]["gap_foot_skating"]["value"]
    assert gap_skating["gain"]["value"] == pytest.approx(expected, abs=1e-5)


def test_a_cut_lm_is_saved_with_the_model_so_that_plain_peft_loads_it(home):
    assert len(AutoPeftModelForCausalLM.from_pretrained(home / "run/model").get_decoder().h) == 2


def test_a_model_samples_with_its_own_guidance_unless_it_is_given_another(home):
    manifest, animate = json.loads((home / "run/model/hf_rlft.json").read_text()), hf_rlft.load(home / "run")

    def codes(**settings):
        return animate("a person jumps", seed=0, **settings).codes

    assert manifest["format_version"] == 3
    assert codes() == codes(guidance_scale=manifest["guidance_scale"]) != codes(guidance_scale=1)


@pytest.mark.parametrize("stage", ["evaluator", "reward_encoder"])
def test_an_embedding_does_not_depend_on_its_batch_and_new_words_count(home, stage):
    encoder, clips = load_encoder(home / "run" / stage / "final"), list(iter_features(splits()["test"]))
    texts = encoder.embed_captions(["zebra", "quokka", "a much longer caption than those"])

    np.testing.assert_allclose(
        encoder.embed_motions([clips[0][:21]]), encoder.embed_motions([clips[0][:21], clips[1]])[:1], atol=1e-5
    )
    np.testing.assert_allclose(encoder.embed_captions(["zebra"]), texts[:1], atol=1e-5)
    assert np.abs(texts[0] - texts[1]).max() > 1e-3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--evaluator.text_model", "nowhere"], "nowhere"),
        (["--evaluator.text_model", "null"], "need a `text_model`"),
        (["--sft.num_hidden_layers", 4], "has 3"),
        (["--sft.caption_dropout", 0], "caption_dropout"),
        (["--sft.caption_dropout", 0, "--sft.guidance_scale", 1], "evaluation: guidance"),
        (["--sft.code_dropout", 1], "under 1"),
        (["--sft.reasoning", "own.jsonl"], "only codes"),
    ],
)
def test_a_mistake_is_refused_before_any_training(flags, message, home, tmp_path, capsys):
    assert message in refused(capsys, "run", home / "recipe.yaml", "--output_dir", tmp_path / "run", *flags)


def test_mirrors_are_added_once_with_their_sides_swapped():
    clips = with_mirrors(splits()["train"].select([rigs.WAVE_LEFT]))

    highest = [features_to_joints(clip)[:, [20, 21], 1].max(axis=0).argmax() for clip in iter_features(clips)]
    assert highest == [0, 1] and "left" in clips[0]["captions"][0] and "right" in clips[1]["captions"][0]
    assert list(with_mirrors(clips)["id"]) == list(clips["id"]) == ["train-7", "Mtrain-7"]


@given(st.lists(st.integers(4, 30), min_size=1, max_size=5), st.floats(0, 0.99), st.integers(0, 99))
def test_a_crop_is_a_run_of_its_own_clips_frames(lengths, most_cut, seed):
    torch.manual_seed(seed)
    frames = torch.arange(max(lengths)).expand(len(lengths), -1)[..., None]

    crops, kept = random_crops(frames, torch.tensor(lengths), most_cut)

    for crop, count, length in zip(crops[..., 0], kept, lengths, strict=True):
        assert count >= max(4, length * (1 - most_cut) - 1e-3)
        assert (crop[:count].diff() == 1).all() and crop[count - 1] < length


@pytest.mark.parametrize("skeleton", [HUMANML3D, KIT])
def test_the_foot_loss_sees_the_speeds_of_the_drawn_feet(skeleton):
    features = joints_to_features(rigs.motion(rigs.TURN_LEFT, skeleton))
    steps = np.diff(features_to_joints(features)[:, skeleton.contact_joints], axis=0)

    speeds = foot_velocities(torch.from_numpy(features)[None])[0].norm(dim=-1)

    np.testing.assert_allclose(speeds, np.linalg.norm(steps, axis=-1) * skeleton.fps, atol=1e-3)


def test_code_dropout_swaps_only_codes_and_only_in_training():
    lm, ids = tiny.model(), torch.tensor([[3, 20] * 500])
    embedding = lm.get_input_embeddings()

    def read():
        return torch.cdist(embedding(ids)[0], embedding.weight).argmin(dim=1)

    with code_dropout(lm, [20, 21, 22, 23], lambda: 0.4, opening_id=0):
        words, codes = read().view(-1, 2).T
        lm.eval()
        assert torch.equal(read(), ids[0])

    assert (words == 3).all() and set(codes.tolist()) == {20, 21, 22, 23}
    assert (codes != 20).float().mean() == pytest.approx(0.4 * 3 / 4, abs=0.06)


def test_every_kind_of_scorer_gets_the_motions_from_one_decoding(monkeypatch):
    vqvae = MotionVQVAE(MotionVQVAEConfig(hidden_size=8, codebook_size=8, codebook_dim=4)).eval()
    decoded, decode = [], vqvae.decode
    monkeypatch.setattr(vqvae, "decode", lambda codes: decoded.extend(codes) or decode(codes))
    decoder, codes = SharedDecoder(vqvae), [[1, 2, 3, 4], [5] * 6, [1, 2, 3, 4]]
    columns = {"prompts": ["p"] * 3, "completions": list(map(write_codes, codes)), "caption": ["walk"] * 3}

    def spoils(motions, **columns):
        motions[0].features[:] = np.nan
        return [motion.codes for motion in motions]

    def frames(motions):
        return [np.isfinite(motion.joints).all(axis=(1, 2)).sum() for motion in motions]

    async def later(motions, caption):
        return frames(motions)

    assert decoder.serving(spoils)(**columns) == codes
    for scorer in (frames, later, Cost(frames, 1), Reward(frames, columns=["motions"])):
        assert decoder.serving(scorer)(**columns) == [16, 24, 16]
    assert decoder.serving(built_in := Foot(decoder)) is built_in and None not in built_in(**columns)
    assert len(decoded) == 2


def test_the_encoder_learns_which_side_a_caption_means_and_the_reward_follows_it(home):
    torch.manual_seed(0)
    config = SentenceMotionEncoderConfig(
        text_model=str(home / "sentences"), text_size=16, hidden_size=16, side_weight=1.0
    )
    encoder, train = SentenceMotionEncoder(config), splits()["train"]
    pairs = [(own[0], clip) for own, clip in zip(train["captions"], iter_features(train), strict=True)]
    encoder.mean, encoder.std = map(torch.from_numpy, feature_statistics(iter_features(train)))
    encoder.fit_captions([caption for caption, _ in pairs])
    optimizer, batch = torch.optim.Adam(encoder.parameters(), 3e-3), encoder.collate(pairs)
    for _ in range(60):
        optimizer.zero_grad()
        encoder(**batch)["loss"].backward()
        optimizer.step()
    waves_left = [list(iter_features(splits()["test"]))[rigs.WAVE_LEFT]] * 3
    vqvae = MotionVQVAE(MotionVQVAEConfig(hidden_size=8, codebook_size=8, codebook_dim=4))
    captions = ["a person waves with the left hand", "a person waves with the right hand", "a person waves"]

    left, right, neither = Sides(vqvae, encoder.eval()).score_motions(waves_left, caption=captions)

    assert left > 0.2 and right == pytest.approx(-left) and neither == 0


def test_guidance_also_pushes_away_from_the_other_side_and_leaves_other_captions_alone(home, monkeypatch):
    model, given = hf_rlft.load(home / "run").model, []
    monkeypatch.setattr(
        model.rollouts, "sample", lambda prompts, settings, seed, guidance: given.append(guidance) or prompts
    )
    captions = ["a person turns left", "a person jumps"]

    model.sample(captions, seed=0)
    model.sample(captions[1:], seed=0)

    def prompts(texts):
        return model.tokenizer(list(map(model.prompt, texts)))["input_ids"]

    assert [own.prompts for own in given[0]] == [prompts(map(mirror_words, captions)), prompts(["", ""])]
    assert [own.prompts for own in given[1]] == [prompts([""])]


def test_rewording_changes_the_subject_and_may_keep_one_step():
    generator = np.random.default_rng(0)

    texts = {reword("A person walks to the left, then sits on a chair.", generator) for _ in range(300)}

    assert texts >= {"she walks to the left, then sits on a chair", "he sits on a chair", "walks to the left"}
    assert reword("a person's arm rises", generator) == "a person's arm rises"
    assert all(reword("a person", generator) for _ in range(50))


def test_code_dropout_holds_for_half_of_the_stage_and_then_moves_to_its_final_value(tmp_path):
    config = SFTStageConfig(str(tmp_path), code_dropout=0.6, final_code_dropout=0.2, bf16=False, use_cpu=True)

    assert list(map(config.code_dropout_at, (0, 0.5, 0.75, 1))) == pytest.approx([0.6, 0.6, 0.4, 0.2])


def test_the_example_reward_prefers_raised_arms():
    scores = hands_above_head([Motion("", [], clip) for clip in iter_features(splits()["test"])])

    assert np.argmax(scores) == 9 and "both" in splits()["test"][9]["captions"][0]


def test_half_of_the_demos_training_takes_slide_and_no_held_out_one():
    clips = procedural_clips({"train": 2, "test": 2}, sliding=True)

    def waves(split):
        return [foot_skating(features_to_joints(own)) for own in iter_features(clips[split].select([7, 20]))]

    assert waves("test") == [0, 0] and waves("train") == pytest.approx([0, 1], abs=0.1)


def test_a_model_that_is_trained_further_keeps_its_guidance(home, tmp_path):
    stages = {"sft": {"start_from": str(home / "run"), "max_steps": 1}}
    recipe = {
        "system": "motion",
        "data": str(home / "clips"),
        "stages": stages,
        "evaluation": TINY_RECIPE["evaluation"],
    }
    (tmp_path / "more.yaml").write_text(yaml.safe_dump(recipe))

    call("run", tmp_path / "more.yaml", "--output_dir", tmp_path / "run")

    assert hf_rlft.load(tmp_path / "run").model.guidance_scale == 3


def test_a_users_reward_needs_no_encoder_whatever_its_name():
    stages = {"sft": {}, "grpo": {"reward_funcs": ["mine:arms_at_sides", "mine:consistency"]}}

    assert earlier_stages("grpo", stages) == ("sft",)
