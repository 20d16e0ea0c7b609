import pytest

from hf_rlft.api import get_system
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_configs
from hf_rlft.runs.recipe import flag_value, flag_values, packaged_recipes, read_recipe


def configs(name, folder, flags=None):
    recipe = read_recipe(name, flag_values(flags or {}))
    return build_configs(recipe, get_system(recipe.system), folder)


@pytest.mark.parametrize("name", packaged_recipes())
def test_every_packaged_recipe_is_valid(name, tmp_path):
    assert list(configs(name, tmp_path)) == [*read_recipe(name).stages, "evaluation"]
    assert list(tmp_path.iterdir()) == []


def test_the_rewards_encoder_is_not_the_judge(tmp_path):
    stages = configs("motion/small", tmp_path)

    assert stages["evaluator"].seed != stages["reward_encoder"].seed
    assert stages["evaluator"].architecture != stages["reward_encoder"].architecture


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_means_what_people_mean_by_it(encoding, tmp_path):
    text = "system: Motion\nstages:\n  vqvae:\n    learning_rate: 1e-4\n    eval_strategy: no\n    max_steps: 1e3\n"
    (tmp_path / "mine.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))

    config = configs(tmp_path / "mine.yaml", tmp_path)["vqvae"]

    assert (config.learning_rate, config.eval_strategy, config.max_steps) == (0.0001, "no", 1000)


def test_a_stage_keeps_its_best_checkpoint_by_any_metric_and_follows_the_users_saving(tmp_path):
    flags = {
        "grpo.metric_for_best_model": "foot_skating",
        "grpo.save_steps": "5",
        "sft.load_best_model_at_end": "false",
    }

    sft, grpo = (configs("motion/demo", tmp_path, flags)[stage] for stage in ("sft", "grpo"))

    assert (grpo.load_best_model_at_end, grpo.greater_is_better, grpo.save_steps) == (True, False, 5)
    assert (sft.load_best_model_at_end, sft.save_steps) == (False, sft.eval_steps)


def test_flags_set_any_key_and_only_that_key(tmp_path):
    flags = {
        "seed": "3",
        "grpo.reward_weights": "[1, 2, 3, 4]",
        "sft.prompt_template": "Move: {caption} now",
        "evaluator.max_steps": "7",
        "evaluation.repeats": "2",
    }

    stages = configs("motion/demo", tmp_path, flags)

    assert (stages["vqvae"].seed, stages["grpo"].reward_weights, stages["evaluation"].repeats) == (3, [1, 2, 3, 4], 2)
    assert stages["sft"].prompt_template == "Move: {caption} now"
    assert stages["evaluator"].max_steps == 7 != stages["reward_encoder"].max_steps


@pytest.mark.parametrize("template", ["{caption}", "Move: {caption}", "{caption} now", "[INST] {caption} [/INST]"])
def test_a_flags_text_stays_text(template, tmp_path):
    assert configs("motion/demo", tmp_path, {"sft.prompt_template": template})["sft"].prompt_template == template


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"grpo.learning_rat": "1"}, "grpo.learning_rat.*'learning_rate'"),
        ({"grop.beta": "1"}, "'grop'.*'grpo'"),
        ({"sede": "1"}, "--seed"),
        ({"seed": "x"}, "seed: found 'x'"),
        ({"split": "tset"}, "'test'"),
        ({"system": "motoin"}, "'motion'"),
        ({"sft.max_steps": "many"}, "sft.max_steps: found 'many'"),
        ({"sft.lr_scheduler_type": "cosin"}, "sft.*cosin"),
        ({"vqvae.codebook_size": "0"}, "at least 2"),
        ({"vqvae.per_device_train_batch_size": "0"}, "at least 1"),
        ({"grpo.loss_type": "grop"}, "grpo.loss_type.*'grpo'"),
        ({"grpo.num_generations": "7"}, "grpo: .*divisible"),
        ({"grpo.use_vllm": "true"}, "grpo: .*grammar"),
        ({"grpo.reward_funcs": "[format, feet, foot, foot]"}, "'feet'"),
        ({"grpo.reward_funcs": "[foot]"}, "reward_weights"),
        ({"grpo.reward_funcs": "['no_such_module:f']"}, "cannot be imported"),
        ({"grpo.metric_for_best_model": "fdi"}, "'fid'"),
        ({"evaluator.architecture": "recurent"}, "'recurrent'"),
        ({"grpo.metric_for_best_model": "rewards/foot"}, "'rewards/foot/mean'"),
        ({"vqvae.metric_for_best_model": "fid"}, "reconstruction_error"),
        ({"sft.save_steps": "7"}, "must divide"),
        ({"grpo.min_p": "2"}, "at most 1"),
        ({"grpo.num_generations": "0"}, "at least 2"),
        ({"grpo.sync_ref_model": "true"}, "adapter"),
        ({"report_to": "tensorbored"}, "'tensorboard'"),
        ({"sft.output_dir": "x"}, "--output_dir"),
    ],
)
def test_a_wrong_setting_is_named_with_the_nearest_right_one(flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        configs("motion/demo", tmp_path, flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("system: motion\nstage: {}", "'stage'.*'stages'"),
        ("system: motion\nstages:\n  vqae:", "'vqvae'"),
        ("system: motion\nstages:\n  sft:", "'sft' needs 'vqvae'"),
        ("system: motion\nstages:\n  vqvae:\n    seed: 1\n    seed: 2", "line 5: 'seed' is set twice"),
        ("system: motion\nstages:\n\tvqvae:", "line 3"),
        ("system: !!python/object/apply:os.getcwd []", "line 1"),
        ("", "YAML mapping"),
    ],
)
def test_a_wrong_file_is_named_with_its_line_or_key(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)

    with pytest.raises(InputError, match=message):
        configs(tmp_path / "mine.yaml", tmp_path)


def test_a_flag_changes_one_user_of_a_yaml_anchor():
    recipe = read_recipe("summarization/cnn_dailymail_abstractiveness", {"constrained.costs.conjunction.limit": 0.3})

    assert [cost["limit"] for cost in recipe.stages["constrained"]["costs"].values()] == [0, 0.3, 0]


@pytest.mark.parametrize("text", ["player #10 kicks", "#1", "10 #2", "Move: {caption}"])
def test_a_flags_text_is_not_cut_or_read_as_a_mapping(text):
    assert flag_value(text) == text
