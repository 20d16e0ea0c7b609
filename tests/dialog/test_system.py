"""Whole runs, and using what they make."""

import io
import json

import numpy as np
import pytest
import yaml
from PIL import Image

from hf_rlft import load
from hf_rlft.cli import main
from hf_rlft.dialog.stages import SYSTEM
from hf_rlft.errors import InputError
from hf_rlft.runs.configs import build_configs
from hf_rlft.runs.recipe import packaged_recipes, read_recipe
from tests.conformance.runs import results
from tests.dialog import worlds


def run_tiny(home, *flags):
    (home / "recipe.yaml").write_text(yaml.safe_dump(worlds.conformance_recipe(home), sort_keys=False))
    main(["run", str(home / "recipe.yaml"), "--output_dir", str(home / "run"), *flags])
    return home / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_tiny(tmp_path_factory.mktemp("dialog"), "--rl.eval_strategy", "steps", "--rl.eval_steps", "3")


@pytest.fixture(scope="module")
def game(run):
    return load(run)


def test_a_run_has_the_promised_rows_and_shows_games_side_by_side(run):
    found = results(run)

    assert list(found["results"]) == ["prior", "sft", "rl"]
    assert all({"mrr", "percentile_rank", "repeated_questions"} <= set(row) for row in found["results"].values())
    assert all("gain" in cell for cell in found["results"]["rl"].values())
    scripted = found["results"]["prior"]
    assert scripted["true_answers"]["value"] > scripted["false_answers"]["value"] == 0
    assert [line[0] for line in found["tables"]["Percentile rank by round"]] == ["round", "caption", "1", "2", "3"]
    assert (run / "report.html").read_text().count("Caption: a picture with") == 2 * 3


def test_generate_ranks_an_image_of_the_data_as_the_results_do(run, game, tmp_path, capsys):
    ids = worlds.splits()["test"]["image_id"][:]

    main(["generate", str(run), str(ids[0]), "--output", str(tmp_path / "game.JSON")])

    games = [game(image) for image in ids]
    assert capsys.readouterr().out == f"{games[0]}\n" and str(games[0]).count("[rank") == 1 + worlds.ROUNDS
    assert json.loads((tmp_path / "game.JSON").read_text()) == games[0].as_dict()
    percentile = np.mean([1 - own.ranks[-1] / own.pool_size for own in games])
    assert percentile == pytest.approx(results(run)["results"]["rl"]["percentile_rank"]["value"], abs=1e-5)


@pytest.mark.parametrize(("seat", "mark"), [("questioner", "Q: {}?"), ("answerer", "A: {} ")])
def test_a_person_takes_either_seat_and_may_stop_early(run, seat, mark, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Any Zebras?\r\nno\n"))

    main(["generate", str(run), "drawn", "--seat", seat, "--seed", "0"])

    printed = capsys.readouterr()
    _, first, second = printed.out.splitlines()
    assert mark.format("Any Zebras") in first and mark.format("no") in second
    assert ("The image has" in printed.err) == (seat == "answerer")


def test_sampling_follows_the_seed(game):
    regions = np.eye(14)[:2]

    first, again, other = (game(regions, seed, caption="a cat", temperature=1, rounds=4) for seed in (0, 0, 1))

    assert first == again != other and len(first.ranks) == 5


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.jpg", "is no file"),
        (10**6, "has no image"),
        (np.ones((2, 5)), "the model has 14"),
        (Image.new("L", (9, 9)), "no pixels"),
    ],
)
def test_an_image_that_cannot_be_played_is_explained(game, image, message):
    with pytest.raises(InputError, match=message):
        game(image)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rl.most_human_rounds 3", "leaves no self-play"),
        ("--rl.answerer.diversity 1", "Did you mean 'diversity_coef'"),
        ("--sft.answerer.policy_weight 1", "no such key"),
        ("--rl.costs.repeated_question 0.1", "Did you mean 'repeated_questions'"),
        ("--rl.learning_rate 0", "nothing would learn"),
        ("--sft.model_name_or_path no/such/folder", "cannot be loaded"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_before_training(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_tiny(tmp_path, *flags.split())

    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", [name for name in packaged_recipes() if name.startswith("dialog/")])
def test_a_packaged_recipe_is_valid(name, tmp_path):
    configs = build_configs(read_recipe(name), SYSTEM, tmp_path)

    assert configs["rl"].most_human_rounds < configs["sft"].rounds


def test_the_papers_recipe_runs_shrunk_on_pictures_and_ragged_dialogs(tmp_path):
    data = worlds.write_folder(tmp_path / "data")
    for rows in worlds.splits().values():
        for image_id in rows["image_id"]:
            Image.effect_noise((20, 20), 50).save(picture := data / f"COCO_val2014_{image_id:012d}.jpg")
    for path in data.glob("visdial*"):
        content = json.loads(path.read_text())
        first, second, *_ = content["data"]["dialogs"]
        first["dialog"] = first["dialog"][:1]
        del second["dialog"][-1]["answer"], second["dialog"][-1]["gt_index"]
        path.write_text(json.dumps(content))
    dense = [{"image_id": 25, "round_id": 5, "gt_relevance": [1, 0.5] + [0] * 16}]
    (data / "visdial_1.0_val_dense_annotations.json").write_text(json.dumps(dense))
    settings = {f"sft.{name}": value for name, value in worlds.SHAPE.items()} | {"sft.model_name_or_path": "untrained"}
    settings |= {"prepare.encoder": worlds.save_vision_model(tmp_path / "encoder"), "prepare.image_size": 16}
    settings |= {"sft.max_steps": 2, "rl.max_steps": 2, "rl.most_human_rounds": 2, "rl.lookahead": 1}
    settings |= {"sft.max_turn_tokens": 2, "sft.per_device_train_batch_size": 12, "rl.per_device_train_batch_size": 12}
    settings |= {"evaluation.likelihood_dialogs": 2}
    flags = [word for name, value in settings.items() for word in (f"--{name}", str(value))]

    main(["run", "dialog/visdial", "--data", str(data), "--output_dir", str(tmp_path / "run"), *flags])

    assert results(tmp_path / "run")["results"]["rl"]["ndcg"]["n"] == 1
    assert load(tmp_path / "run")(picture, caption="noise").pool_size == 5
    game = load(tmp_path / "run")(Image.new("RGB", (224, 224), "skyblue"), seed=0, caption="a clear sky")
    assert f"```text\n{game}\n```" in (tmp_path / "run/model/README.md").read_text()


@pytest.mark.gpu
def test_a_run_with_a_state_head_and_lookahead_on_a_gpu(device, tmp_path):
    flags = "--sft.feature_head state --sft.bf16 true --rl.bf16 true --rl.lookahead 2"

    game = load(run_tiny(tmp_path, *flags.split()))

    assert game.bots.device.type == device.type
    assert len(game("drawn", seed=0, temperature=1).answers) == worlds.ROUNDS


@pytest.mark.parametrize("fault", ["in both the train and the validation", "half of a character"])
def test_overlapping_splits_and_a_cut_emoji_are_refused(fault, tmp_path, capsys):
    data = worlds.write_folder(tmp_path / "data")
    content = json.loads((data / "visdial_1.0_train.json").read_text())
    if "half" in fault:
        content["data"]["dialogs"][0]["caption"] = "a cat \ud83d"
    (data / "visdial_1.0_val.json").write_text(json.dumps(content))
    (data / "features_val.npz").write_bytes((data / "features_train.npz").read_bytes())

    with pytest.raises(SystemExit, match="2"):
        main(["run", "dialog/demo", "--data", str(data), "--output_dir", str(tmp_path / "run")])

    assert fault in capsys.readouterr().err
