"""Goals that are not the searched image's own patch: of another date, altered, or given as a picture."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.testing import assert_close

from hf_rlft.errors import InputError
from hf_rlft.geo import GASPConfig, GASPTrainer, GeoAgent, GeoSearch, evaluate_models, load_data
from hf_rlft.geo.configs import EvaluationConfig
from hf_rlft.geo.data.atlas import Atlas, Tasks, grid_of
from hf_rlft.geo.data.embedding import four_sides
from hf_rlft.geo.data.goals import SHIFTED, Alteration
from hf_rlft.geo.data.layout import find_pairs, split_images
from hf_rlft.geo.data.settings import GeoDataConfig
from hf_rlft.geo.extensions.recognition import goal_chances, likeness
from hf_rlft.geo.extensions.sight import ShiftedSeams
from hf_rlft.runs.data import fingerprint
from tests.geo import scenes
from tests.geo.scenes import PATCH, landscape

LATER = ("goal_id", "goal_pixels")


def task(goal, changes=None):
    return Tasks(*torch.tensor([[0], [0], [goal]]), changes=changes and torch.tensor([changes]))


def write_pair(folder, later):
    for name, image in {"train/Before/a.png": landscape(0), "train/after/A.bmp": later}.items():
        (folder / name).parent.mkdir(parents=True)
        image.save(folder / name)
    return folder


def test_each_date_is_searched_for_patches_of_the_other(tmp_path):
    atlas = Atlas.from_dataset(
        load_data(write_pair(tmp_path, ImageOps.invert(landscape(0))), patch_size=PATCH)["train"]
    )
    tasks = Tasks(torch.tensor([0, len(atlas.images) - 1]), torch.tensor([0, 0]), torch.tensor([7, 24]))

    assert atlas.names == ["train/Before/a.png", "train/after/A.bmp"] and atlas.grounds.tolist() == [0, 0]
    assert_close(atlas.goal_features(tasks), 255 - atlas.look(tasks.areas, tasks.goals[:, None])[:, 0])


def test_dates_of_two_sizes_are_refused_unless_they_are_not_dates(tmp_path):
    write_pair(tmp_path, landscape(0, 7 * PATCH))

    with pytest.raises(InputError, match=r"48×48.*56×56.*dates: \[\]"):
        load_data(tmp_path, patch_size=PATCH)
    assert not Atlas.from_dataset(load_data(tmp_path, patch_size=PATCH, dates=[])["train"]).has_pairs


@pytest.mark.parametrize("table", [None, "image_id,partition\n0,train\nafter/1.png,test\nbefore/2,1\n3,0\n"])
def test_a_pair_stays_in_one_split(table, tmp_path):
    images = {name: tmp_path / name for name in (f"{date}/{n}.png" for date in ("before", "after") for n in range(4))}
    (tmp_path / "splits.csv").write_text(table or "")

    sources, left_out = split_images(tmp_path, images, GeoDataConfig(split_table=table and "splits.csv"))

    splits = {source.name: source.split for source in sources}
    assert splits.keys() == images.keys() and len(set(splits.values())) == 3 and not left_out
    assert all(splits[source.other_date[0]] == source.split for source in sources)


def test_an_altered_goal_is_cut_from_the_moved_place_and_relit():
    pixels, atlas = np.asarray(landscape(0, 12 * PATCH)), scenes.atlas()

    (moved,), (at_border,) = (atlas.goal_pixels(task(goal, [-1, 1, -0.5, 0, 0, 0])) for goal in (7, 0))

    assert np.array_equal(moved, (pixels[PATCH - 1 :, 2 * PATCH + 1 :][:PATCH, :PATCH] * [0.5, 1, 1]).round())
    assert np.array_equal(at_border[..., 1], pixels[:PATCH, 1 : PATCH + 1, 1])
    assert_close(atlas.goal_features(task(7, [0.0] * 6)), atlas.goal_features(task(7)))


def test_the_shifted_metrics_move_a_goal_by_up_to_an_eighth_and_relight_it_by_up_to_a_fifth():
    draws = torch.rand(2000, Alteration.DRAWS, generator=torch.Generator().manual_seed(0))

    changes = SHIFTED.draw(draws, 32)

    assert changes[:, :2].unique().tolist() == list(range(-4, 5)) and not changes[:, 5].any()
    assert [changes[:, 2].min(), changes[:, 2].max()] == pytest.approx([-0.2, 0.2], abs=0.005)
    assert Alteration(light=0.2, share=0.3).draw(draws, 32).any(dim=1).float().mean() == pytest.approx(0.3, abs=0.03)


@given(st.floats(0.6, 1.5), st.floats(-20, 20))
def test_shifted_seams_correlate_alike_in_any_light(gain, offset):
    torch.manual_seed(0)
    patch, goal = four_sides(200 * torch.rand(2, 3, 16, 16), 4, 16)[:, None]
    seams, seen = ShiftedSeams(reach=2, width=4), []
    seams.weigh.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))

    seams(patch, goal), seams(patch, gain * goal + offset)

    assert_close(*seen, atol=1e-3, rtol=0)
    # A move that only revisits shows no new patch.
    assert seams(patch[:0], goal[:0]).shape == (0, 16)


def test_sight_learns_which_way_an_altered_goal_lies(tmp_path):
    images = load_data(scenes.write_folder(tmp_path, 12 * PATCH, each=1), patch_size=PATCH, edge_depth=3)["train"]
    torch.manual_seed(0)
    agent = GeoAgent.from_dataset(images, **scenes.SIZES | {"sight_size": 16}, max_shift=1, budget=1)
    settings = {"max_steps": 60, "logging_steps": 20, "per_device_train_batch_size": 16, "learning_rate": 0.01}
    args = GASPConfig(tmp_path / "out", use_cpu=True, direction_weight=1, goal_shift=0.125, goal_light=0.2, **settings)

    (trainer := GASPTrainer(agent, args, train_dataset=images)).train()

    walk = trainer.data_collator(trainer.train_dataset.__getitems__(list(range(100))))
    logits = agent(walk["goal"], walk["patches"], walk["cells"], neighbours=walk["neighbours"]).direction_logits
    assert (logits.argmax(dim=-1) == torch.tensor([2, 3, 0, 1]))[walk["is_neighbour"]].float().mean() > 0.45
    assert grid_of(5).move_offsets.tolist() == grid_of(5).offsets[12, grid_of(5).neighbours[12]].tolist()
    assert GeoAgent.from_dataset(images, max_shift=2).config.max_shift == 1


def test_data_with_no_pixels_keeps_its_fingerprint_and_says_what_it_lacks(tmp_path, caplog):
    new, old = {"test": scenes.images()}, {"test": scenes.images().remove_columns(list(LATER))}
    scenes.agent(budget=2).save_pretrained(tmp_path)

    rows = [
        evaluate_models({"gasp": tmp_path}, x, "test", EvaluationConfig(episodes=4, by_distance=False), 0)
        for x in (new, old)
    ]

    assert fingerprint(new, LATER) == fingerprint(old)
    assert ["shifted_success_ratio" in row["gasp"] for row in rows] == [True, False] and "prepare geo" in caplog.text
    args = GASPConfig(tmp_path, use_cpu=True, goal_light=0.1, max_shift=4, max_steps=1)
    GASPTrainer(scenes.agent(), args, train_dataset=old["test"]).train()
    assert "not altered" in caplog.text


@pytest.mark.parametrize(("dates", "message"), [(["before", "after"], "one file name"), ([2015, 2018], "Correct")])
def test_dates_that_pair_nothing_are_refused(dates, message, tmp_path):
    images = {name: tmp_path / name for name in ("before/rio_2015.png", "after/rio_2018.png")}

    with pytest.raises(InputError, match=message):
        split_images(tmp_path, images, GeoDataConfig(dates=dates))


def test_a_moved_and_darker_picture_is_most_like_its_own_patch():
    pixels = np.asarray(landscape(0, 160))
    patches = np.stack([pixels[32:64, left : left + 32] for left in (0, 32, 64)])

    left, own, right = likeness(0.7 * pixels[35:67, 28:60], patches)

    assert own > 0.95 and max(left, right) < 0.7


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(0, 2**16))
def test_the_chances_of_the_cells_sum_to_one(path, seed):
    generator = np.random.default_rng(seed)
    chances = goal_chances(path, generator.dirichlet(np.ones(4), len(path) - 1), generator.random(len(path)))

    assert chances.sum() == pytest.approx(1) and chances.min() >= 0


def test_any_agent_stops_on_the_patch_of_a_goal_image_and_names_it(tmp_path, caplog):
    images = load_data(scenes.write_folder(tmp_path, 160, each=1))["train"]
    search, image = GeoSearch(GeoAgent.from_dataset(images, **scenes.SIZES, budget=3).eval()), landscape(5, 160)
    # In a corner, its first move is to one of these two.
    pictures = {1: image.crop((32, 0, 64, 32)), 5: image.crop((0, 32, 32, 64))}
    pictures[5].save(tmp_path / "goal.png")

    searches = [search(image, start=0, goal_image=given) for given in (pictures[1], tmp_path / "goal.png")]
    at_once = search(image, start=1, goal_image=pictures[1].resize((64, 64)))

    arrived = [found.as_dict() for found, cell in zip(searches, pictures, strict=True) if cell in found.path]
    assert arrived and all(x["believed_goal"] == x["path"][-1] and x["confidence"] > 0.95 for x in arrived)
    assert (at_once.path, at_once.believed_goal) == ([1], 1) and "64×64" in caplog.text
    assert at_once.encode("GIF").startswith(b"GIF")
    assert search(image, start=0, goal=1, goal_image=pictures[1]).confidence is None
    with pytest.raises(InputError, match="value_range"):
        search(image, goal_image=Image.new("I;16", (32, 32)))
    with pytest.raises(InputError, match="--goal_image"):
        search(image, goal_photo=str(tmp_path / "goal.png"))


@pytest.mark.parametrize(
    ("folders", "dates", "warns"),
    [
        (("2019", "2024"), ["before", "after"], True),
        (("2019", "2024"), [], False),
        (("train", "test"), ["before", "after"], False),
    ],
)
def test_two_folders_of_the_same_names_are_suspected_of_being_dates(folders, dates, warns, caplog):
    images = {name: Path(name) for folder in folders for name in (f"{folder}/a.png", f"{folder}/b.png")}

    assert find_pairs(images, dates) == {}
    assert ("`dates: [2019, 2024]`" in caplog.text) == warns
