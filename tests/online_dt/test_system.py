import io
import json
import subprocess
import sys
from importlib import import_module
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

import hf_rlft
from hf_rlft import load
from hf_rlft.cli import main
from hf_rlft.errors import InputError
from hf_rlft.online_dt import OnlineDT, pipeline
from hf_rlft.online_dt.rewards.environment import Environment
from hf_rlft.online_dt.stages import SYSTEM
from hf_rlft.runs.configs import build_configs
from hf_rlft.runs.data import open_data
from hf_rlft.runs.recipe import packaged_recipes, read_recipe
from tests.conformance.runs import results, untimed_metrics
from tests.online_dt import toys

PAPER = [name for name in packaged_recipes() if name.startswith("online_dt/") and name[10:] not in ("demo", "small")]


def blank_plot(*args):
    """A real plot takes longer than a tiny run, so only the test of `generate` draws one."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """All three stages, on random episodes with dict observations and discrete actions."""
    home, stages = tmp_path_factory.mktemp("matching"), toys.TINY_RECIPE["stages"]
    learning = {"hidden_size": 16, "max_steps": 70, "logging_steps": 50, "save_steps": 70}
    offline = (
        stages["offline"] | learning | {"per_device_train_batch_size": 64, "context_length": 1, "learning_rate": 0.02}
    )
    later = {"learning_rate": 1e-4, "max_steps": 5}
    recipe = toys.write_recipe(
        home,
        "Matching-v0",
        offline=offline,
        further_offline=later | {"replay_size": 9},
        online=stages["online"] | later | {"eval_on_start": True},
    )
    flags = ["--evaluation.episodes", "20", "--prepare.reference_scores", "[0, 8]", "--prepare.max_episode_steps", "1"]
    with patch.object(pipeline, "plot", blank_plot):
        main(["run", recipe, "--output_dir", str(home / "run"), *flags])
    return home / "run"


def refusal(capsys, *command):
    with pytest.raises(SystemExit, match="2"):
        main(list(map(str, command)))
    return capsys.readouterr().err


def test_asked_for_the_best_return_a_model_of_random_play_plays_well(run):
    rows = results(run)["results"]

    assert list(rows) == ["dataset", "offline", "further_offline", "online"]
    assert rows["dataset"]["return"]["value"] == pytest.approx(1 / 3, abs=0.1)
    assert rows["offline"]["return"]["value"] > 0.9 and rows["offline"]["return"]["n"] == 20
    assert rows["online"]["normalized_return"]["value"] == pytest.approx(rows["online"]["return"]["value"] * 12.5)
    assert ["gain" in row["return"] for row in rows.values()] == [False, False, True, True]


def test_asked_for_nothing_it_plays_badly(run, capsys):
    main(["evaluate", str(run / "model"), "--eval_rtg", "0"])

    assert json.loads(capsys.readouterr().out)["results"]["online"]["return"]["value"] < 0.1


def test_the_return_is_reported_against_environment_steps_with_the_version(run):
    environment, curve = results(run)["tables"].values()
    logged = [line for line in untimed_metrics(run) if line["stage"] == "online" and "eval_return" in line]

    # Rounds of two episodes of one step begin at updates 0, 2 and 4.
    assert [line[:2] for line in curve[1:]] == [["0", "0"], ["4", "3"], ["6", "5"]] and curve[-1][-1] == "kept"
    assert [[line["environment_steps"], line["eval_return"]] for line in logged] == [
        [int(line[0]), float(line[2])] for line in curve[1:]
    ]
    assert environment[1][0] == "Matching-v0" and "gymnasium 1." in environment[1][3]
    assert (run / "report.html").read_text().count("data:image/gif") == 2


def test_a_loaded_policy_keeps_its_own_context_until_it_is_reset(tmp_path):
    toys.model().save_pretrained(tmp_path)
    policy = load(tmp_path)
    env = policy.make_env()

    for seed, target, sample in [(2, 10, False), (1, 3, True)]:
        (observation, _), reward, done, actions = env.reset(seed=seed), 0, False, []
        policy.reset(target, sample=sample, seed=seed)
        while not done:
            actions.append(policy.act(observation, reward))
            observation, reward, done, _, _ = env.step(actions[-1])
        assert np.array_equal(actions, policy.model.play([seed], target, sample)[0].actions)
    for observation, message in [([1, 2, 3], "shape"), ([1, np.nan], "NaN")]:
        with pytest.raises(InputError, match=message):
            policy(observation)


@pytest.mark.parametrize(("name", "output", "moves"), [("CartPole-v1", "a.gif", True), ("Counting-v0", "a.gif", False)])
def test_generate_writes_a_film_or_else_a_plot(tmp_path, capsys, name, output, moves):
    (model := toys.model(name)).save_pretrained(tmp_path)

    main(["generate", str(tmp_path), "-7", "--output", str(tmp_path / output), "--seed", "1"])

    printed, (episode,) = capsys.readouterr(), model.play([1], -7)
    assert json.loads(printed.out)["return"] == episode.total_reward
    with Image.open(tmp_path / output) as picture:
        assert picture.format == "GIF" and picture.n_frames == (len(episode) if moves else 1)
    assert ("as a plot" in printed.err) != moves


def test_the_camera_follows_a_runner():
    assert pipeline._following_camera(toys.environment("Hopper-v5").make()) == {"camera_name": "track"}


def test_mujoco_with_no_opengl_falls_back_to_the_plot(monkeypatch, caplog):
    model = toys.model("Hopper-v5")
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr(pipeline, "plot", blank_plot)
    monkeypatch.setattr(pipeline.logger, "handlers", [caplog.handler])

    film = pipeline.film_or_plot(model.play([0], 1)[0], model.environment)

    assert Image.open(io.BytesIO(film)).n_frames == 1 and "no OpenGL" in caplog.text
    assert model.environment.normalize(1600) == pytest.approx(49.78, abs=0.005)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--offline.eval_context_length 9", "at most `context_length`"),
        ("--offline.hidden_size 9", "multiple"),
        ("--offline.initial_temperature 0", "above 0"),
        ("--offline.num_train_epochs 2", "no epochs"),
        ("--online.initial_temperature 2", "that of `offline`"),
        ("--online.replay_size 1", "would not fit"),
        ("--online.target_entropy 1.5", "1.386"),
        ("--online.validation_episodes 21", "held_out_episodes"),
        ("--evaluation.episodes 21", "held_out_episodes"),
        ("--prepare.env_kwargs.gravity 3", "cannot be made"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_training(tmp_path, capsys, flags, message):
    recipe = toys.write_recipe(tmp_path, toys.write_d4rl(tmp_path / "data.hdf5"))

    assert message in refusal(capsys, "run", recipe, "--output_dir", tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_model_refuses_what_it_cannot_do(run, capsys):
    assert "`default`: 1" in refusal(capsys, "generate", run, "walk")
    assert ".gif" in refusal(capsys, "generate", run, "4", "--output", "a.mp4")
    assert "spaces" in refusal(capsys, "evaluate", run, "--data", "Dial-v0")


def test_a_model_loads_without_its_environment_and_imports_no_module_for_it(tmp_path, capsys):
    model = toys.model()
    model.config.environment = model.config.environment.replace("Counting-v0", "this:Gone-v0")
    model.save_pretrained(tmp_path)

    assert load(tmp_path).act([0, 1]).shape == (2,)
    assert "HF_RLFT_TRUSTED_MODULES=this" in refusal(capsys, "generate", tmp_path, "1")
    assert "HF_RLFT_TRUSTED_MODULES=this" in SYSTEM.card(tmp_path, None, False).usage
    assert "this" not in sys.modules


def test_the_final_model_goes_without_the_optimizers(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "plot", blank_plot)
    recipe = toys.write_recipe(tmp_path, "Counting-v0", offline=toys.TINY_RECIPE["stages"]["offline"])

    main(["run", recipe, "--output_dir", str(tmp_path / "run"), "--prepare.episodes", "4"])

    assert [path.name for path in tmp_path.glob("run/model/*.safetensors")] == ["model.safetensors"]
    config = OnlineDT.from_pretrained(tmp_path / "run" / "model").config
    assert (config.eval_rtg, config.return_scale) == (10, 0.1)


@pytest.mark.parametrize("name", PAPER)
def test_the_papers_recipes_are_valid_and_fit_d4rls_shapes(name, tmp_path, monkeypatch):
    # MuJoCo logs its warnings to the working directory.
    monkeypatch.chdir(tmp_path)
    recipe = read_recipe(name)

    configs = build_configs(recipe, SYSTEM, tmp_path)

    assert configs["online"].uses_lamb and configs["online"].online_rtg == 2 * configs["offline"].eval_rtg
    if "env_id" in recipe.prepare:
        environment = Environment.describe(recipe.prepare["env_id"], recipe.prepare.get("env_kwargs"))
        shapes = {"Hop": (11, 3), "Wal": (17, 6), "Hal": (17, 6), "Ant": (111, 8)}[environment.id[:3]]
        assert (environment.spaces.state_size, environment.spaces.action.size) == shapes
        assert environment.reference_scores


def test_the_demo_needs_no_mujoco(tmp_path, monkeypatch):
    recipe = read_recipe("online_dt/demo")
    for name in [name for name in sys.modules if "mujoco" in name] + ["mujoco"]:
        monkeypatch.setitem(sys.modules, name, None)

    splits = open_data(SYSTEM, recipe.data).splits
    SYSTEM.check(splits, build_configs(recipe, SYSTEM, tmp_path))

    assert Environment.from_json(splits["test"][0]["environment"]).versions().startswith("gymnasium")
    # Nor do the extra's other packages import it.
    code = "import sys, gymnasium, h5py, minari; sys.exit('mujoco' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", ["load_data", "OnlineDT", "OnlineDTTrainer", "Policy", "Environment"])
@pytest.mark.parametrize("missing", ["gymnasium", "minari"])
def test_a_missing_extra_names_its_install_command_once_a_name_is_used(monkeypatch, name, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(hf_rlft, "online_dt", hf_rlft.online_dt)
    before = {module for module in sys.modules if module.startswith("hf_rlft.online_dt")}
    with patch.dict(sys.modules):
        for module in before:
            del sys.modules[module]
        package = import_module("hf_rlft.online_dt")

        with pytest.raises(InputError, match=r"pip install 'hf-rlft\[online-dt\]'"):
            getattr(package, name)
