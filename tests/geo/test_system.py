"""The commands, the Python callable and the environment, as a user meets them."""

import json
import shutil
import warnings

import pytest
import torch
import yaml
from datasets import load_from_disk
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

from hf_rlft import load
from hf_rlft.cli import main
from hf_rlft.errors import InputError
from hf_rlft.geo.stages import SYSTEM
from hf_rlft.runs.configs import build_configs
from hf_rlft.runs.recipe import read_recipe
from tests.geo.scenes import PATCH, SIZES, TINY_RECIPE, landscape, save_clip, write_folder


def command(*words):
    main([str(word) for word in words])


def refusal(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        command(*words)
    return capsys.readouterr().err


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module", autouse=True)
def cheap_reports():
    """Intervals and the report's pictures are most of a tiny run's time, and other tests check them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hf_rlft.runs.results._RESAMPLES", 20)
        patch.setattr("hf_rlft.geo.pipeline._SAMPLES", 1)
        yield


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("geo")
    command("prepare", "geo", write_folder(home / "images"), "--output_dir", home / "data", "--patch_size", PATCH)
    (home / "recipe.yaml").write_text(yaml.safe_dump({**TINY_RECIPE, "data": str(home / "data")}, sort_keys=False))
    flags = ["--evaluation.episodes", 1200, "--evaluation.trajectories", home / "all.jsonl"]
    flags += ["--ppo.save_steps", 1, "--ppo.eval_steps", 1, "--ppo.save_total_limit", 5, "--ppo.learning_rate", 0.1]
    command("run", home / "recipe.yaml", "--output_dir", home / "run", *flags, "--ppo.validation_episodes", 100)
    return home


def test_the_results_are_of_the_test_images_and_agree_with_the_trajectories(home):
    results, episodes = json.loads((home / "run/results.json").read_text())["results"], lines(home / "all.jsonl")

    assert list(results) == ["random", "blind", "gasp", "ppo", "images_zeroed"]
    assert results["blind"]["success_ratio"] == {"value": 0.166667, "low": 0.166667, "high": 0.166667, "n": 1200}
    assert {episode["image"] for episode in episodes} == {"test/4.png", "test/5.png"}
    for name, row in results.items():
        for protocol, metric in {"main": "success_ratio", "shifted": "shifted_success_ratio"}.items():
            arrivals = [x["terminated"] for x in episodes if (x["policy"], x["protocol"]) == (name, protocol)]
            assert row[metric]["value"] == pytest.approx(sum(arrivals) / 1200, abs=1e-6)
    gain = results["ppo"]["success_ratio"]["value"] - results["gasp"]["success_ratio"]["value"]
    assert results["ppo"]["success_ratio"]["gain"]["value"] == pytest.approx(gain, abs=1e-5)


def test_validation_plays_the_same_pairs_each_time_and_the_best_checkpoint_is_kept(home):
    logged = [line for line in lines(home / "run/metrics.jsonl") if line["stage"] == "ppo"]
    scores = {line["step"]: line["eval_success_ratio"] for line in logged if "eval_success_ratio" in line}
    first, last = (lines(home / f"run/ppo/trajectories-{step}.jsonl") for step in (1, 5))

    best = max(scores, key=scores.get)
    assert best != 5, "the test needs a run whose last step is not its best"
    kept = load_file(home / f"run/ppo/checkpoint-{best}/model.safetensors")
    assert_close(load_file(home / "run/model/model.safetensors"), kept, atol=0, rtol=0)
    tasks = [[(one["image"], one["row"], one["start"], one["goal"]) for one in played] for played in (first, last)]
    assert tasks[0] == tasks[1] and len(first) == 32 and first[0]["image"].startswith("validation/")


def test_a_new_image_is_embedded_and_searched_as_the_prepared_one_was(home):
    searcher = load(home / "run")

    for episode in [line for line in lines(home / "all.jsonl") if line["policy"] == "ppo"][::200]:
        task = {name: episode[name] for name in ("row", "column", "start", "goal")}
        search = searcher(home / "images" / episode["image"], **task)
        assert (search.path, search.found) == (episode["path"], episode["terminated"])


def test_generate_draws_the_path_over_the_image(home, tmp_path, capsys):
    for name in ("a.png", "a.gif", "a.json"):
        capsys.readouterr()
        flags = ["--output", tmp_path / name, "--start", 0, "--goal", 24, "--seed", 0]
        command("generate", home / "run", home / "images/test/4.png", *flags)
    search, picture = json.loads(capsys.readouterr().out), Image.open(tmp_path / "a.png")

    assert search == json.loads((tmp_path / "a.json").read_text()) and search["found"] is False
    assert Image.open(tmp_path / "a.gif").n_frames == 5
    cells = [picture.crop((96 * (at % 5), 96 * (at // 5), 96 * (at % 5 + 1), 96 * (at // 5 + 1))) for at in range(25)]
    colours = [{colour for _, colour in cell.getcolors(96**2)} for cell in cells]
    assert {at for at in range(25) if (255, 212, 0) in colours[at]} == set(search["path"])
    assert (255, 45, 85) in colours[24] and (0, 200, 255) in colours[0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ppo.distances", "[4, 9]"], "ppo.distances: a 5×5 grid holds distances from 1 to 8, but not 9"),
        (["--gasp.distances", "[5]"], "gasp.distances: a goal 5 moves away is out of reach in 4"),
        (["--evaluation.distances", "[3]", "--gasp.grid_size", 2], "evaluation.distances: a 2×2 grid"),
        (["--gasp.grid_size", 7], "train/0.png: has 6×6 patches, too few for a 7×7 area"),
        (["--ppo.reward", "dens"], "Did you mean 'dense'"),
        (["--ppo.num_train_epochs", 2], "no epochs"),
        (["--gasp.hidden_size", 10], "multiple of twice"),
        (["--prepare.goal_encoder", "clip"], "needs `edge_depth: 0`"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_training(home, tmp_path, capsys, flags, words):
    assert words in refusal(capsys, "run", home / "recipe.yaml", "--output_dir", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["drawn", "--goal", 25], "cells 0 to 24, but not 25"),
        (["drawn", "--start", 3, "--goal", 3], "Choose two cells"),
        (["drawn", "--row", 44], "0 to 43, but not 44"),
        (["drawn", "--output", "a.mp4"], "End the name in .png"),
        (["drawn", "--goal_text", "a lake"], "Give an aerial picture as `--goal_image`"),
        (["drawn", "--goal_text", "a lake", "--goal_encoder", "clip"], "cannot take such a goal"),
        (["nowhere.png"], "nowhere.png: the file is missing"),
    ],
)
def test_generate_explains_a_mistake(home, capsys, flags, words):
    assert words in refusal(capsys, "generate", home / "run", *flags)


def test_a_small_image_other_data_and_a_damaged_model_are_refused(home, tmp_path, capsys):
    with pytest.raises(InputError, match="too small"):
        load(home / "run")(landscape(0).crop((0, 0, 39, 48)))

    command("prepare", "geo", home / "images", "--output_dir", tmp_path / "data", "--patch_size", 9)
    message = refusal(capsys, "evaluate", home / "run", "--data", tmp_path / "data")
    assert "`patch_size: 9`, but the model's with `patch_size: 8`" in message

    (shutil.copytree(home / "run/model", tmp_path / "model") / "model.safetensors").write_bytes(b"cut")
    assert "model.safetensors: cannot be loaded" in refusal(capsys, "generate", tmp_path / "model", "drawn")


@pytest.mark.parametrize("name", ["demo", "small", "gomaa_geo"])
def test_the_packaged_recipes_are_valid(name, tmp_path):
    assert list(build_configs(read_recipe(f"geo/{name}"), SYSTEM, tmp_path)) == ["gasp", "ppo", "evaluation"]


def test_the_papers_recipe_runs_when_shrunk_and_takes_text_and_photos_as_goals(home, tmp_path, capsys):
    clip, recipe = save_clip(tmp_path / "clip"), read_recipe("geo/gomaa_geo")
    (tmp_path / "goals.csv").write_text("image,text\n4.png,a lake\n")
    recipe.prepare |= {"image_size": 40, "patch_size": 8, "encoder": clip, "goal_encoder": clip}
    recipe.prepare |= {"encoder_input_size": 16, "goals": str(tmp_path / "goals.csv")}
    for stage in recipe.stages.values():
        stage |= {"max_steps": 2, "eval_steps": 2, "per_device_train_batch_size": 4, "validation_episodes": 4}
    recipe.stages["gasp"] |= {**SIZES, "num_attention_heads": 2, "sight_size": 0}
    recipe.evaluation |= {"episodes": 20, "by_distance": False}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.as_dict(), sort_keys=False))

    command("run", tmp_path / "recipe.yaml", "--data", home / "images", "--output_dir", tmp_path / "run")

    results = json.loads(capsys.readouterr().out)["results"]
    assert all(row[f"{kind}success_ratio"]["n"] == 20 for row in results.values() for kind in ("", "paper_", "text_"))
    searcher, image, photo = load(tmp_path / "run"), landscape(0), str(home / "images/train/0.png")
    unplaced, placed = searcher(image, 0, goal_text="a lake"), searcher(image, 0, goal_photo=photo, goal=3)
    assert (unplaced.found, len(unplaced.path), placed.goal) == (None, 11, 3)
    assert unplaced.draw(1) != placed.draw(1)


@pytest.fixture
def make_env(home):
    pytest.importorskip("gymnasium")
    from hf_rlft.geo.environment import GeoSearchEnv

    return lambda **settings: GeoSearchEnv(load_from_disk(home / "data")["train"], **settings)


@pytest.mark.parametrize("grid_size", [2, 5])
def test_the_environment_passes_gymnasiums_checker_with_no_warning(make_env, grid_size):
    from gymnasium.utils.env_checker import check_env

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(make_env(grid_size=grid_size), skip_render_check=True)


def test_the_environment_follows_the_same_rules(make_env):
    env = make_env(budget=4)
    _, info = env.reset(seed=0, options={"start": 0, "goal": 6})
    steps = [env.step(action) for action in (1, 3, 2, 1)]

    assert info["action_mask"].tolist() == [0, 1, 1, 0]
    assert [step[1:4] for step in steps] == [(1, False, False), (-1, False, False), (1, False, False), (2, True, False)]
    assert torch.equal(*(torch.from_numpy(steps[-1][0][name]) for name in ("patch", "goal")))

    env.reset(options={"start": 0, "goal": 6})
    observation, *outcome, _ = [env.step(0) for _ in range(4)][-1]
    assert (observation["cell"], observation["moves_left"], outcome) == (0, 0, [-1, False, True])
    with pytest.raises(Exception, match="Call `reset`"):
        env.step(0)
