"""Imagery as it is delivered: more than 8 bits, any bands, and gaps."""

import json
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps
from rasterio.enums import ColorInterp

from hf_rlft.data.images import read_photo
from hf_rlft.errors import InputError
from hf_rlft.geo.data.atlas import Atlas
from hf_rlft.geo.data.images import read_image
from hf_rlft.geo.data.loading import read_raw
from hf_rlft.geo.data.settings import EmbeddingConfig, GeoDataConfig, describe, settings_of
from hf_rlft.geo.pipeline import GeoSearch
from tests.geo import scenes

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

# Every value from 1 to 254. The two ends are common, so a stretch gives exactly this picture back.
SHOWN = np.random.default_rng(0).integers(-10, 266, (48, 48, 3)).clip(1, 254).astype(np.uint8)
DEEP = 290 + 10 * SHOWN.astype(np.uint16)
INFRARED = np.full((48, 48, 1), 9000, np.uint16)
BGRN = np.dstack([DEEP[..., ::-1], INFRARED])
TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}
JP2 = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}


def write(path, values, driver="GTiff", colors=None, names=None, mask=None, tags=None, **options):
    path.parent.mkdir(exist_ok=True)
    height, width, count = values.shape
    with rasterio.open(path, "w", driver, width, height, count, dtype=values.dtype, **options) as file:
        if colors:
            file.colorinterp = [ColorInterp[color] for color in colors.split()]
        if names:
            file.descriptions = names.split()
        file.write(np.moveaxis(values, -1, 0))
        if mask is not None:
            file.write_mask(mask)
        if tags:
            file.update_tags(**tags)
    return path


def prepare(folder, **settings):
    return read_raw(folder, False, GeoDataConfig(patch_size=scenes.PATCH, **settings))


def with_gap(values, fill):
    values = values.copy()
    values[:12] = fill
    return values


DELIVERIES = {
    "16 bits": (DEEP, {"photometric": "RGB"}),
    "unlabelled, planar, LZW": (DEEP, {"interleave": "band", "compress": "lzw", "predictor": 2}),
    "big-endian tiled BigTIFF": (DEEP, {**TILED, "bigtiff": "yes", "endianness": "big", "compress": "deflate"}),
    "12 bits": (DEEP, {"nbits": 12}),
    "signed": (DEEP.astype(np.int16) - 1000, {"compress": "zstd"}),
    "reflectance": (DEEP.astype(np.float32) / 10000, {"compress": "deflate", "predictor": 3}),
    "doubles": (DEEP / 10000, {}),
    "blue first": (BGRN, {"colors": "blue green red undefined"}),
    "named bands": (np.dstack([INFRARED, BGRN]), {"names": "Coastal Blue Green Red NIR"}),
    "PNG": (DEEP, {"driver": "PNG"}),
    "JPEG 2000": (DEEP, JP2),
    "8 bits in 8 bands": (np.dstack([SHOWN, SHOWN // 2, SHOWN[..., :2]]), {"photometric": "minisblack"}),
    "8 bits, LERC": (SHOWN, {"compress": "lerc"}),
}


@pytest.mark.parametrize(("values", "options"), DELIVERIES.values(), ids=DELIVERIES)
def test_every_delivery_of_a_scene_gives_the_same_picture(tmp_path, values, options):
    assert np.array_equal(read_image(write(tmp_path / "a #1?!.jp2", values, **options)), SHOWN)


GAPS = {
    "declared": (with_gap(DEEP, 7), {"nodata": 7}),
    "zero": (with_gap(DEEP, 0), {}),
    "NaN": (with_gap(DEEP.astype(np.float32), np.nan), {}),
    "undeclared": (with_gap(DEEP.astype(np.int16), -9999), {}),
    "lowest float": (with_gap(DEEP.astype(np.float32), np.finfo(np.float32).min), {}),
    "alpha": (np.dstack([with_gap(DEEP, 7), with_gap(INFRARED, 0)]), {"driver": "PNG"}),
    "mask": (with_gap(DEEP, 7), {"mask": with_gap(np.ones((48, 48), bool), False)}),
}


@pytest.mark.parametrize("bands", [slice(3), slice(1)], ids=["colour", "grey"])
@pytest.mark.parametrize(("values", "options"), GAPS.values(), ids=GAPS)
def test_a_gap_is_black_and_takes_no_contrast(tmp_path, values, options, bands):
    path = write(tmp_path / "a.tif", np.dstack([values[..., bands], values[..., 3:]]), **options)

    assert (np.asarray(read_image(path)) == with_gap(SHOWN, 0)[..., bands]).all()


@pytest.mark.parametrize("bands", [slice(3), slice(1)], ids=["colour", "grey"])
def test_outliers_and_saturated_ground_take_no_contrast(tmp_path, bands):
    values, expected = with_gap(DEEP, 65535), with_gap(SHOWN, 255)
    values[20, :3], expected[20, :3] = 40000, 254

    assert (np.asarray(read_image(write(tmp_path / "a.tif", values[..., bands]))) == expected[..., bands]).all()


@pytest.mark.parametrize("orientation", [2, 3, 4, 5, 6, 7, 8])
def test_a_tiff_of_any_depth_is_turned_the_way_up_that_it_says(tmp_path, orientation):
    (shallow := Image.fromarray(SHOWN[:40, :, 0])).getexif()[0x0112] = orientation
    expected = ImageOps.exif_transpose(shallow).convert("RGB")

    for values in (DEEP, SHOWN):
        Image.fromarray(values[:40, :, 0]).save(tmp_path / "a.tif", exif=shallow.getexif())
        assert np.array_equal(read_image(tmp_path / "a.tif"), expected)


def test_8_bit_images_are_not_stretched_and_need_no_extra(tmp_path, monkeypatch):
    forms = [{}, {"interleave": "band"}, {**TILED, "compress": "jpeg", "photometric": "ycbcr"}, {"nodata": 9}]
    paths = [write(tmp_path / f"{at}.tif", SHOWN // 4, **options) for at, options in enumerate(forms)]
    Image.fromarray(SHOWN // 4).save(jp2 := tmp_path / "a.jp2")
    deep = write(tmp_path / "deep.tif", DEEP, photometric="RGB")
    monkeypatch.setitem(sys.modules, "rasterio", None)

    for path in (*paths, jp2):
        with Image.open(path) as image:
            assert read_image(path).tobytes() == image.tobytes()
    with pytest.raises(InputError, match=r"deep.tif.*pip install 'hf-rlft\[geo\]'"):
        read_image(deep)


def test_bands_that_are_left_out_are_listed_and_can_be_chosen(tmp_path):
    write(tmp_path / "train/a.tif", BGRN)

    guessed, chosen = prepare(tmp_path), prepare(tmp_path, bands=[3, 2, 1])

    assert guessed.left_out == ["all bands but 1, 2, 3 (`bands` chooses others) of 1: train/a.tif"]
    assert chosen.left_out == [] and settings_of(chosen.splits["train"])[0].bands == [3, 2, 1]
    assert Atlas.from_dataset(chosen.splits["train"]).features[0, :8].tolist() == SHOWN[0, :8, 0].tolist()
    with pytest.raises(InputError, match=r"a.tif: has 4 bands, but `bands` names band 5"):
        prepare(tmp_path, bands=[5])


def test_8_bit_planes_that_pillow_passes_over_are_listed(tmp_path):
    write(tmp_path / "train/a.tif", SHOWN, photometric="minisblack", interleave="band", compress="lzw")

    assert prepare(tmp_path).left_out == ["all bands but 1 (`bands` chooses others) of 1: train/a.tif"]


def test_a_value_range_gives_two_dates_one_scale_despite_a_cloud(tmp_path):
    config = EmbeddingConfig(value_range=[300, 2830])
    clear, cloudy = write(tmp_path / "a.tif", DEEP), write(tmp_path / "b.tif", with_gap(DEEP, 9000))

    assert np.array_equal(read_image(clear, config), SHOWN)
    assert np.array_equal(read_image(cloudy, config), with_gap(SHOWN, 254))
    with pytest.raises(InputError, match=r"c.tif: .* 0.03 to 0.283, outside `value_range`"):
        read_image(write(tmp_path / "c.tif", DEEP / 10000), config)


@pytest.mark.parametrize("setting", [{"bands": [1, 2]}, {"bands": [0]}, {"value_range": [5, 5]}, {"value_range": [1]}])
def test_wrong_bands_and_ranges_are_refused(setting):
    with pytest.raises(ValueError, match=f"`{min(setting)}` needs"):
        EmbeddingConfig(**setting)


def test_unset_reading_keys_stay_out_of_prepared_data_so_that_released_runs_resume():
    assert not {"bands", "value_range"} & json.loads(describe(EmbeddingConfig(), 5))["embedding"].keys()


def test_ground_that_two_splits_share_is_refused_though_each_is_stretched_differently(tmp_path):
    write(tmp_path / "train/a.tif", DEEP, photometric="RGB")
    write(tmp_path / "test/b.tif", with_gap(DEEP, 5000), photometric="RGB")

    with pytest.raises(InputError, match="share ground"):
        prepare(tmp_path)


def test_a_search_reads_as_its_model_says_even_from_an_image_that_pillow_opened(tmp_path):
    agent = scenes.agent()
    agent.config.embedding["bands"] = [3, 2, 1]
    path = write(tmp_path / "a.tif", BGRN, photometric="RGB")

    with Image.open(path) as opened:
        for image in (path, opened):
            assert np.array_equal(GeoSearch(agent)(image, 0, row=0, column=0).area.image(), SHOWN[:40, :40])


def test_a_file_cannot_bring_in_another(tmp_path):
    other = write(tmp_path / "other.tif", DEEP)
    source = f"<SimpleSource><SourceFilename>{other}</SourceFilename></SimpleSource>"
    (tmp_path / "mosaic.tif").write_text(
        f'<VRTDataset rasterXSize="48" rasterYSize="48"><VRTRasterBand band="1">{source}</VRTRasterBand></VRTDataset>'
    )
    write(tmp_path / "linked.tif", DEEP, tags={"ns": "OVERVIEWS", "OVERVIEW_FILE": str(other)})
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        write(tmp_path / "masked.tif", DEEP, mask=np.zeros((48, 48), bool))

    for name, words in {"mosaic.tif": "cannot be read", "linked.tif": "names another file"}.items():
        with pytest.raises(InputError, match=f"{name}: .*{words}"):
            read_image(tmp_path / name)
    assert (tmp_path / "masked.tif.msk").exists() and np.array_equal(read_image(tmp_path / "masked.tif"), SHOWN)


def test_what_is_cut_short_too_large_or_no_picture_is_refused(tmp_path, monkeypatch):
    for options in ({}, {"driver": "PNG"}, JP2, {**JP2, "blockxsize": 32, "blockysize": 32}):
        (tmp_path / "cut.tif").write_bytes(write(tmp_path / "a.jp2", DEEP, **options).read_bytes()[:5000])
        with pytest.raises(InputError, match=r"cut.tif: cannot be read"):
            read_image(tmp_path / "cut.tif")
    with pytest.raises(InputError, match=r"radar.tif: .*complex"):
        read_image(write(tmp_path / "radar.tif", DEEP.astype(np.complex64)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(InputError, match="too many pixels"):
        read_image(write(tmp_path / "large.tif", BGRN))


@pytest.mark.parametrize("bands", [slice(3), slice(1)], ids=["colour", "grey"])
def test_a_dialogs_deep_picture_is_stretched_only_if_it_would_be_dark(tmp_path, monkeypatch, bands):
    dark = write(tmp_path / "dark.png", DEEP[..., bands], "PNG")
    exposed = write(tmp_path / "exposed.png", (SHOWN[..., bands] // 2).astype(np.uint16) * 257, "PNG")

    assert (np.asarray(read_photo(dark)) == SHOWN[..., bands]).all()
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert (np.asarray(read_photo(exposed)) == SHOWN[..., bands] // 2).all()
