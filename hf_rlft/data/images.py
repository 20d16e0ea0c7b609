"""Reading image files of any depth."""

import logging
import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from hf_rlft.errors import InputError

_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "JPEG2000", "GIF")
# GDAL's other drivers, such as VRT, read whatever files and URLs a file names.
_DRIVERS = ["GTiff", "PNG", "JP2OpenJPEG"]
_NO_SIDECARS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_PAM_ENABLED": "NO", "GDAL_GEOREF_SOURCES": "NONE"}
_CODESTREAM = b"\xff\x4f\xff\x51"
_TIFF_OR_JPEG_2000 = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\0\0\0\x0cjP", _CODESTREAM)
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, struct.error)
# The share of values at each end that a stretch clips, so that a few glints or dead pixels take no contrast.
_CLIPPED = 0.005

# Pillow logs this as an error for a TIFF of many bands, which rasterio then reads.
logging.getLogger("PIL.TiffImagePlugin").addFilter(lambda record: "More samples per pixel" not in str(record.msg))


@dataclass
class Raster:
    """An image file's content, the way up that a viewer shows it.

    Attributes:
        pixels: An 8-bit image, or deeper values of shape `(H, W, 1 or 3)` that are masked where there is no data.
        only_bands: The bands that were read, counted from 1, if others were passed over without being asked.
    """

    pixels: Image.Image | np.ma.MaskedArray
    only_bands: Sequence[int] = ()


def read_photo(path: Path) -> Image.Image:
    """Return a photo as 8-bit RGB. A deeper one keeps its exposure, unless it would be nearly black."""
    pixels = read_raster(path, keep_exposure=True).pixels
    return (pixels if isinstance(pixels, Image.Image) else stretch(pixels, path)).convert("RGB")


def read_raster(path: Path, bands: Sequence[int] | None = None, keep_exposure: bool = False) -> Raster:
    """Read with Pillow what it reads whole, and the rest with rasterio."""
    try:
        # Aerial images are large, and carry tags that Pillow does not know. Given a path in place of a file, Pillow
        # scrambles an uncompressed TIFF that lies on its side.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            head, orientation = file.read(2**20), 1
            may_have_bands = head.startswith(_TIFF_OR_JPEG_2000)
            try:
                with Image.open(file, formats=_FORMATS) as image:
                    is_deep = _is_deep(image, head)
                    if not is_deep and not (bands and may_have_bands):
                        count = len(image.getbands())
                        has_more = getattr(image, "tag_v2", {}).get(Tag.SamplesPerPixel, 0) > count
                        return Raster(ImageOps.exif_transpose(image), range(1, count + 1) if has_more else ())
                    orientation = image.getexif().get(Tag.Orientation, 1)
                    if keep_exposure and (exposed := _if_exposed(image)):
                        return Raster(exposed)
            except _DAMAGE:
                if not may_have_bands:
                    raise
            return _read_with_rasterio(path, bands, orientation)
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: the file is missing.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: has too many pixels to open at once. Cut it into tiles.") from None
    except _DAMAGE as error:
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = "it is damaged or of another kind" if is_unknown else error.__cause__ or error
        raise InputError(f"{path}: cannot be read as an image ({reason}). Save it as RGB PNG, JPEG or TIFF.") from None


def stretch(values: np.ma.MaskedArray, name: object, value_range: Sequence[float] | None = None) -> Image.Image:
    """Spread values `(H, W, 1 or 3)` over 1 to 254 of an RGB image. No data is black, and saturation is white.

    The bands share one scale, which keeps their colours. It is `value_range`, or else the image's own.
    """
    data = values.data
    # Deliveries often fill their gaps with 0, -9999 or the type's lowest value, and do not say so.
    unknown = np.ma.getmaskarray(values) | (data == 0) | (data <= -9999) | ~np.isfinite(data)
    saturated = data == (np.finfo if data.dtype.kind == "f" else np.iinfo)(data.dtype).max
    low, high = 0.0, 0.0
    if len(known := data[~(unknown | saturated)]):
        ends = [int(_CLIPPED * len(known)), -1 - int(_CLIPPED * len(known))]
        known.partition(ends)
        low, high = map(float, known[ends] if known[ends[0]] < known[ends[1]] else (known.min(), known.max()))
        if value_range and (high < value_range[0] or low > value_range[1]):
            raise InputError(
                f"{name}: has values from {low:g} to {high:g}, outside `value_range` {list(value_range)}. "
                "Convert it to the units of that range, or prepare the data with another."
            )
    low, high = value_range or (low, high)
    pixels = np.empty(data.shape, np.uint8)
    # A row at a time, since a whole scene in float64 takes gigabytes.
    for row, line in zip(pixels, data, strict=True):
        row[:] = np.rint(1 + 253 * (np.nan_to_num(line.astype(float)).clip(low, high) - low) / (high - low or 1))
    pixels[saturated.all(axis=2)] = 255
    pixels[unknown.all(axis=2)] = 0
    return Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))


def _is_deep(image: Any, head: bytes) -> bool:
    """Pillow opens deep colour as plain RGB, and drops all but the top 8 bits, so the header has to tell."""
    if image.format == "JPEG2000":
        bits = (head[head.find(_CODESTREAM) + 42] & 127) + 1 if _CODESTREAM in head[:-42] else 16
    elif image.format == "TIFF":
        bits = max(image.tag_v2.get(Tag.BitsPerSample, [1]))
    else:
        bits = 16 if image.format == "PNG" and ";16" in image.tile[0][3] else 8
    return bits > 8 and image.mode != "CMYK"


def _if_exposed(image: Image.Image) -> Image.Image | None:
    """Return the top 8 bits of a 16-bit image, if a hundredth of them reach a quarter of white."""
    if image.mode in ("F", "I"):
        return None
    top = ImageOps.exif_transpose(image)
    if top.mode.startswith("I;16"):
        top = Image.fromarray((np.asarray(top) >> 8).astype(np.uint8))
    return top if np.mean(np.asarray(top.convert("RGB")) >= 64) > 0.01 else None


def _read_with_rasterio(path: Path, bands: Sequence[int] | None, orientation: int) -> Raster:
    try:
        import rasterio
    except ImportError:
        raise InputError(
            f"{path}: needs rasterio, for its depth or its bands, or else is damaged. Run `pip install 'hf-rlft[geo]'`."
        ) from None
    # `rasterio.open` takes one driver only, and would read a file's name as a URL.
    with rasterio.Env(**_NO_SIDECARS), rasterio.DatasetReader(path.resolve(), driver=_DRIVERS) as file:
        # GDAL opens that file, with any driver, whenever it looks for overviews.
        if file.tags(ns="OVERVIEWS"):
            raise InputError(f"{path}: names another file for its overviews. Save it again without `OVERVIEW_FILE`.")
        if Image.MAX_IMAGE_PIXELS and file.width * file.height > 2 * Image.MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        colors = [color.name for color in file.colorinterp]
        if "complex" in file.dtypes[0] or "palette" in colors:
            raise ValueError("its values are complex numbers or a palette's indices")
        if bands and max(bands) > file.count:
            raise InputError(f"{path}: has {file.count} bands, but `bands` names band {max(bands)}. Give it that band.")
        alphas = [band for band, color in enumerate(colors, 1) if color == "alpha"]
        others = [band for band in file.indexes if band not in alphas] or [1]
        chosen = bands or _visible_bands(file.descriptions, colors) or others[: 3 if len(others) >= 3 else 1]
        values = file.read(list(chosen), masked=True)
        # GDAL's mask heeds an alpha band only if it is the second or fourth, and no value stands for no data.
        for band in alphas:
            values[:, file.read(band) == 0] = np.ma.masked

    values = values.transpose((2, 1, 0) if orientation in (5, 6, 7, 8) else (1, 2, 0))
    values = values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    only_bands = chosen if not bands and len(chosen) < len(others) else ()
    if values.dtype != np.uint8:
        return Raster(values, only_bands)
    pixels = values.data * ~np.ma.getmaskarray(values).all(axis=2, keepdims=True)
    return Raster(Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))), only_bands)


def _visible_bands(*labellings: Sequence[str | None]) -> list[int] | None:
    """Return the numbers of the red, green and blue bands, by the first labelling that has all three."""
    for labels in labellings:
        numbers = {str(label).strip().lower(): band for band, label in enumerate(labels, 1)}
        if {"red", "green", "blue"} <= numbers.keys():
            return [numbers["red"], numbers["green"], numbers["blue"]]
    return None
