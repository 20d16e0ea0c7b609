import json

import numpy as np
import pytest
import torch
from datasets import Dataset
from PIL import Image
from torch.testing import assert_close
from transformers import (
    CLIPModel,
    CLIPVisionModelWithProjection,
    GPT2Config,
    GPT2Model,
    ResNetConfig,
    ResNetModel,
    ViTConfig,
    ViTForImageClassification,
)

from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import Atlas, described_tasks
from hf_rlft.geo.data.embedding import Embedder, four_sides
from hf_rlft.geo.data.images import Lattice, read_image
from hf_rlft.geo.data.layout import ImageNames, read_goals
from hf_rlft.geo.data.loading import read_raw
from hf_rlft.geo.data.settings import EmbeddingConfig, GeoDataConfig, settings_of
from tests.geo.scenes import PATCH, landscape, save_clip, save_encoder, write_folder

PATCHES = Lattice.cut(landscape(0), PATCH, None).patches


def read(folder, skip_invalid=False, **settings):
    return read_raw(folder, skip_invalid, GeoDataConfig(**{"patch_size": PATCH, **settings}))


def ids(data):
    return {split: list(images["id"]) for split, images in data.splits.items()}


def write_flat(folder, count):
    for number in range(count):
        landscape(number).save(folder / f"{number}.png")
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "images")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    name = save_clip(tmp_path_factory.mktemp("clip"))
    return {"encoder": name, "goal_encoder": name, "encoder_features": "pooled", "edge_depth": 0}


def test_edges_come_in_the_order_of_the_actions_and_from_the_outside_in():
    patch = torch.arange(16).view(1, 1, 4, 4)

    assert four_sides(patch, depth=2, bins=4)[0, :, :, 0].tolist() == [
        [[0, 1, 2, 3], [4, 5, 6, 7]],
        [[3, 7, 11, 15], [2, 6, 10, 14]],
        [[12, 13, 14, 15], [8, 9, 10, 11]],
        [[0, 4, 8, 12], [1, 5, 9, 13]],
    ]
    assert four_sides(patch, depth=1, bins=2).flatten().tolist() == [0.5, 2.5, 5, 13, 12.5, 14.5, 2, 10]


def test_a_cell_of_an_area_shows_the_pixels_at_its_place(folder):
    wide = landscape(9, 80).crop((0, 0, 7 * PATCH + 3, 6 * PATCH + 5))
    wide.save(folder / "train/wide.png")
    atlas = Atlas.from_dataset(read(folder).splits["train"])

    # The last area is the wide image's, at row 1 and column 2. Its cell 8 is at row 1 and column 3.
    top_line = atlas.look(torch.tensor([-1]), torch.tensor([[8]]))[0, 0, : 3 * PATCH].view(3, PATCH).T

    assert atlas.images.bincount().tolist() == [4, 4, 6]
    assert top_line.tolist() == np.asarray(wide)[2 * PATCH, 5 * PATCH : 6 * PATCH].tolist()


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.TIF", "RGB", {"compression": "tiff_lzw"}),
        ("a.tiff", "RGBA", {}),
        ("a.tif", "CMYK", {}),
        ("a.png", "RGBA", {}),
        ("a.png", "P", {}),
        ("a.png", "L", {}),
        ("a.JPG", "RGB", {"quality": 100, "subsampling": 0, "progressive": True}),
        ("png named.jpg", "RGB", {"format": "PNG"}),
    ],
)
def test_images_are_read_however_they_were_saved(tmp_path, name, mode, options):
    saved = landscape(0).convert(mode)
    saved.save(tmp_path / name, **options)

    assert np.abs(np.asarray(read_image(tmp_path / name), int) - np.asarray(saved.convert("RGB"))).max() <= 4


def test_deep_grey_is_stretched_and_no_data_is_black(tmp_path):
    Image.fromarray(np.array([[0, 1000, 3000, 5000]], np.uint16)).save(tmp_path / "deep.tif")
    Image.fromarray(np.array([[np.nan, 0.25, 0.5, 0.75]], np.float32)).save(tmp_path / "float.tif")
    Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 100]]], np.uint8)).save(tmp_path / "clear.png")

    greys = [
        np.asarray(read_image(tmp_path / name))[0, :, 0].tolist() for name in ("deep.tif", "float.tif", "clear.png")
    ]

    assert greys == [[0, 1, 128, 254], [0, 1, 128, 254], [0, 9]]


def test_a_photo_is_turned_the_way_up_that_its_camera_says(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    landscape(0).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.png", exif=exif)

    assert read_image(tmp_path / "a.png").tobytes() == landscape(0).tobytes()


def test_unreadable_and_small_images_are_named_and_skipped_only_on_request(folder):
    (folder / "train/cut.png").write_bytes((folder / "train/0.png").read_bytes()[:900])
    (folder / "train/empty.jpg").touch()
    (folder / "train/text.tif").write_text("not an image")
    landscape(7).crop((0, 0, 48, 39)).save(folder / "train/small.png")
    landscape(7).crop((0, 0, 3, 3)).save(folder / "train/tiny.png")

    with pytest.raises(
        InputError, match=r"(?s)5 of the.*cut.png.*empty.jpg.*small.png: is too small.*40 pixels.*skip_i"
    ):
        read(folder)
    data = read(folder, skip_invalid=True)

    assert ids(data)["train"] == ["train/0.png", "train/1.png"] and len(data.left_out) == 5


def test_blank_ground_is_counted_and_in_no_area(folder):
    corner = landscape(0).copy()
    corner.paste("white", (0, 0, PATCH, 5))
    # Only half of this one, so it stays.
    corner.paste("black", (5 * PATCH, 0, 6 * PATCH, 4))
    corner.save(folder / "train/0.png")
    Image.new("RGB", (40, 40), "black").save(folder / "train/night.png")

    data = read(folder)
    atlas = Atlas.from_dataset(data.splits["train"])

    assert data.left_out == [
        "26 blank patches, and the 2 of 25 areas that hold one",
        "1 with a blank patch in every area: train/night.png",
    ]
    assert atlas.corners[atlas.images == 0].tolist() == [[0, 1], [1, 0], [1, 1]]


def test_split_folders_are_found_by_their_usual_names_and_the_rest_is_listed(folder):
    (folder / "validation").rename(folder / "Val")
    (folder / "train_labels").mkdir()
    landscape(8).save(folder / "train_labels/0.png")
    for name in ("train/._0.png", "train/Thumbs.db", "README.md", "embeddings.npy"):
        (folder / name).write_text("?")

    data = read(folder)

    assert ids(data)["validation"] == ["Val/2.png", "Val/3.png"] and len(data.splits["train"]) == 2
    assert [line.split(": ")[1] for line in data.left_out] == ["embeddings.npy", "train_labels/0.png"]


def test_a_plain_folder_is_split_by_whole_images_the_same_each_time(tmp_path):
    splits = ids(read(write_flat(tmp_path, 7)))

    assert [len(names) for names in splits.values()] == [5, 1, 1] and len(set().union(*splits.values())) == 7
    assert splits == ids(read(tmp_path)) != ids(read(tmp_path, split_seed=1))


def test_a_lone_image_is_cut_into_strips_that_share_no_patch(tmp_path):
    (image := landscape(0, 160).crop((0, 0, 160, 40))).save(tmp_path / "map.png")

    splits = read(tmp_path / "map.png", validation_share=0.25, test_share=0.25).splits
    strips = [Atlas.from_dataset(images).features.view(5, images[0]["columns"], -1) for images in splits.values()]

    assert [strip.size(1) for strip in strips] == [10, 5, 5]
    whole = Embedder(EmbeddingConfig(PATCH))(Lattice.cut(image, PATCH, None).patches)
    assert torch.equal(torch.cat(strips, dim=1).flatten(0, 1), whole)
    with pytest.raises(InputError, match="at least three images"):
        read(tmp_path)


def test_ground_that_two_splits_share_is_refused(folder):
    landscape(9, 80).save(folder / "train/large.png")
    landscape(9, 80).crop((PATCH, 2 * PATCH, 80, 80)).save(folder / "test/part.tif")

    with pytest.raises(InputError, match=r"part.tif \(test\) and .*large.png \(train\) share ground"):
        read(folder)


def test_a_table_splits_as_the_papers_code_does(tmp_path):
    (write_flat(tmp_path, 4) / "parts.csv").write_text("Image ID;Partition\r\n0.png;0\r\n1;Val\r\n2.PNG;2.0\r\n")

    data = read(tmp_path, split_table="parts.csv")

    assert ids(data) == {"train": ["0.png"], "validation": ["1.png"], "test": ["2.png"]}
    assert data.left_out == ["1 in no split: 3.png"]


def test_a_tables_names_and_numbers_are_read_as_a_spreadsheet_or_macos_respells_them(tmp_path):
    names = ImageNames({name: tmp_path / name for name in ("007.png", "8.png", "08.png", "cafe\u0301 2.png")})
    table = "image;x;y;text\n7;1\xa0200;3,5;a\xa0pond\n8;;;b\nCafé 2;;;c\n"
    (tmp_path / "goals.csv").write_text(table, encoding="utf-8")

    goals = read_goals(tmp_path / "goals.csv", names)

    assert list(goals) == ["007.png", "8.png", "cafe\u0301 2.png"]
    assert (goals["007.png"][0].point, goals["007.png"][0].content) == ((1200, 3.5), "a pond")


def test_edges_that_fill_no_patch_are_counted(folder):
    landscape(0, 6 * PATCH + 3).save(folder / "train/0.png")

    assert read(folder).left_out == ["the right or bottom edge of 1, which fills no whole patch: train/0.png"]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("image_id,partition\n0.png,0\n0.png,2\n", "line 3: 0.png is in both train and test"),
        ("image_id,partition\n0.pgn,0\n", "line 2: there is no image '0.pgn'"),
        ("image_id,partition\n0.png,3\n", "line 2: the partition is '3'"),
        ("image_id,fold\n0.png,0\n", "needs `image_id` and `partition`"),
        ("image_id,partition\n", "has no rows"),
    ],
)
def test_a_wrong_split_table_is_explained(tmp_path, table, words):
    (write_flat(tmp_path, 3) / "parts.csv").write_text(table)

    with pytest.raises(InputError, match=words):
        read(tmp_path, split_table="parts.csv")


def test_a_folder_with_only_pickled_embeddings_is_refused(tmp_path):
    np.save(tmp_path / "train.npy", {"img_0": np.zeros((25, 512))})

    with pytest.raises(InputError, match="holds no PNG, JPEG or TIFF"):
        read(tmp_path)


def test_a_convolutional_encoder_pools_or_keeps_its_map_and_the_data_says_how(folder, tmp_path):
    model = ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], layer_type="basic")).eval()
    name = save_encoder(model, tmp_path / "resnet")
    pixels = torch.from_numpy(PATCHES).permute(0, 3, 1, 2) / 255
    pixels = (pixels - torch.tensor([0.4, 0.5, 0.6])[:, None, None]) / torch.tensor([0.2, 0.25, 0.5])[:, None, None]
    output = model(pixels, output_hidden_states=True)
    maps = output.hidden_states[1]
    sides = torch.stack([maps[:, :, 0], maps[..., -1], maps[:, :, -1], maps[..., 0]], dim=1)

    for kind, expected in {"pooled": output.pooler_output, "grid": maps, "edges": sides}.items():
        features = Embedder(EmbeddingConfig(PATCH, edge_depth=0, encoder=name, encoder_features=kind))(PATCHES)
        assert_close(features.float(), expected.flatten(1), atol=1e-2, rtol=1e-2)

    read(folder, encoder=name).splits["train"].to_parquet(tmp_path / "train.parquet")
    images = Dataset.from_parquet(str(tmp_path / "train.parquet"), cache_dir=str(tmp_path))
    (tmp_path / "resnet/preprocessor_config.json").unlink()
    again = Embedder(settings_of(images)[0])(PATCHES)
    assert again.size(1) == 32 + 192 and torch.equal(again, Atlas.from_dataset(images).features[:36])


def test_a_transformer_whose_checkpoint_has_no_pooler_embeds_alike_at_each_loading(tmp_path):
    config = ViTConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32)
    name = save_encoder(ViTForImageClassification(config), tmp_path)

    def embed(**settings):
        return Embedder(EmbeddingConfig(PATCH, edge_depth=0, encoder=name, **settings))(PATCHES)

    assert torch.equal(embed(encoder_features="pooled"), embed(encoder_features="pooled"))
    assert embed(encoder_features="grid").shape == (36, 8 * 2 * 2)
    with pytest.raises(InputError, match="hidden states 0 to 1, but not 2"):
        embed(encoder_layer=2)
    with pytest.raises(InputError, match="encoder_input_size"):
        embed(encoder_input_size=64)


def test_an_encoder_that_is_missing_or_takes_no_images_is_refused(tmp_path):
    GPT2Model(GPT2Config(n_embd=4, n_layer=1, n_head=1, vocab_size=4)).save_pretrained(tmp_path)

    for name, words in {str(tmp_path): "takes no images", str(tmp_path / "none"): "cannot be loaded"}.items():
        with pytest.raises(InputError, match=words):
            Embedder(EmbeddingConfig(encoder=name))


def test_a_lone_clip_tower_embeds_into_its_dual_encoders_space(clip, tmp_path):
    whole = CLIPModel.from_pretrained(clip["encoder"])
    tower = CLIPVisionModelWithProjection(whole.config.vision_config)
    tower.load_state_dict(whole.state_dict(), strict=False)
    embedder = Embedder(EmbeddingConfig(16, **{**clip, "encoder": save_encoder(tower, tmp_path)}))
    photo = landscape(0).crop((0, 0, 16, 16))

    assert_close(embedder(np.array(photo)[None])[0].float(), embedder.goals.photo(photo), atol=1e-3, rtol=0)
    expected = whole.get_text_features(input_ids=torch.tensor([[1, 2, 4]])).pooler_output[0]
    assert_close(embedder.goals.text("a lake"), expected / expected.norm())


def test_photo_and_text_goals_become_tasks_at_their_own_patch(folder, clip):
    landscape(20).save(folder / "test/street.jpg")
    (folder / "goals.csv").write_text(
        'image,x,y,photo,text\ntest/5.png,41,"17,5",test\\street.jpg,a lake\n4,,,,a road\n'
    )

    images = read(folder, goals="goals.csv", **clip).splits["test"]
    atlas, encoder = Atlas.from_dataset(images), Embedder(settings_of(images)[0]).goals
    photos, texts = (described_tasks(atlas, images, kind, 60, seed=0) for kind in ("photo", "text"))

    assert atlas.names == ["test/4.png", "test/5.png"], "the photo is not ground to search"
    places = atlas.corners[texts.areas] + atlas.grid.places[texts.goals]
    assert places.tolist() == [[3, 3]] * 30 + [[2, 5]] * 30 and (texts.starts != texts.goals).all()
    assert_close(atlas.goal_features(texts)[[0, -1]], torch.stack([encoder.text("a road"), encoder.text("a lake")]))
    assert_close(atlas.goal_features(photos)[0], encoder.photo(read_image(folder / "test/street.jpg")))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("4,48,0,,a lake", r"line 2: \(48, 0\) is outside test/4.png"),
        ("4,1,,,a lake", "line 2: x is '1' and y is ''"),
        ("4,1.200,1,,a lake", "line 2: x is '1.200'"),
        ("4,1,1,,", "line 2: has neither"),
        ("4,1,1,none.jpg,", "line 2: .*none.jpg: the file is missing"),
        ("4,1,1,," + "a " * 9, "line 2: .* has 10 tokens"),
    ],
)
def test_a_wrong_goal_is_explained(folder, clip, line, words):
    (folder / "goals.csv").write_text(f"image,x,y,photo,text\n{line}\n")

    with pytest.raises(InputError, match=words):
        read(folder, goals="goals.csv", **clip)


def test_a_dual_encoder_of_another_size_is_refused(clip, tmp_path):
    embedder = Embedder(EmbeddingConfig(PATCH, **{**clip, "goal_encoder": save_clip(tmp_path, projection_dim=5)}))

    with pytest.raises(InputError, match="gives 5 features, but a patch has 6"):
        embedder.goals.text("a lake")


def test_data_from_a_newer_version_is_refused():
    with pytest.raises(InputError, match="Upgrade"):
        settings_of(Dataset.from_dict({"settings": [json.dumps({"format_version": 2})]}))


def test_the_dubai_validation_images_hold_the_areas_that_their_sizes_give(real_data):
    images = read(real_data("geo") / "validation", patch_size=32, max_blank_share=1).splits

    assert sum(len(Atlas.from_dataset(split).images) for split in images.values()) == 8544
