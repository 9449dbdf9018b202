"""Reads the samples of images that are not plain 8-bit images: high bit depths, floats, bands and pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

MAX_PIXEL_COUNT = 178_956_970  # Pillow rejects larger images.
MAX_BAND_COUNT = 3
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO, RGB, YCBCR = 0, 1, 2, 6  # values of TIFF's PhotometricInterpretation
GDAL_NODATA_TAG = 42113


class UnsupportedImageError(Exception):
    """An intact image cannot be used as it is. The message follows the file's path, and includes the fix."""


class Raster(NamedTuple):
    """The samples of one image, as they are stored."""

    bands: list[np.ndarray]  # one to three arrays of shape (height, width)
    is_color: bool  # The bands are red, green and blue, and share one range.
    alpha: np.ndarray | None = None
    orientation: int = 1  # EXIF
    is_inverted: bool = False  # The lowest value is white.
    no_data_value: float | None = None


def read_raster(path: Path, band_numbers: Sequence[int] = ()) -> Raster | None:
    """Returns the samples of the image at `path`, or None if Pillow's RGB conversion loses nothing.

    `band_numbers` selects bands, counted from 1 through the channels of each page in turn.
    """
    with path.open("rb") as stream:
        header = stream.read(32)
    if header.startswith(TIFF_SIGNATURES):
        return _read_tiff(path, band_numbers)
    with Image.open(path) as image:
        samples = _decode_unchanged(path) if _may_exceed_8_bits(image, header) else None
        if samples is not None and samples.dtype != np.uint8:
            bands = _split_opencv_channels(samples)
        elif band_numbers:
            mode = "RGBA" if image.has_transparency_data else "RGB"
            bands = [np.asarray(band) for band in image.convert(mode).split()]
        else:
            return None
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    if band_numbers:
        _validate_band_numbers(band_numbers, len(bands))
        return Raster([bands[number - 1] for number in band_numbers], False, None, orientation)
    alpha = bands.pop() if len(bands) in (2, 4) else None
    return Raster(bands, len(bands) == 3, alpha, orientation)


def describe_size_limit() -> str:
    """Returns the message for an image above `MAX_PIXEL_COUNT`."""
    return f"has more than {MAX_PIXEL_COUNT:,} pixels, which is the limit. Cut it into tiles, or `exclude` it."


def _may_exceed_8_bits(image: Image.Image, header: bytes) -> bool:
    """Pillow reports 16-bit color as RGB, so `image.mode` alone does not show the bit depth."""
    if image.format == "PNG":
        return header[24] == 16  # the bit depth in the IHDR chunk
    return image.format in ("PPM", "JPEG2000") or image.mode.startswith(("I", "F"))


def _decode_unchanged(path: Path) -> np.ndarray:
    import cv2  # Imported here because 8-bit datasets are read without OpenCV.

    samples = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is not None:
        return samples
    with Image.open(path) as image:  # OpenCV lacks some JPEG 2000 layouts. For a corrupt file, Pillow names the cause.
        image.load()
        return np.asarray(image)


def _split_opencv_channels(samples: np.ndarray) -> list[np.ndarray]:
    bands = list(np.moveaxis(np.atleast_3d(samples), 2, 0))
    return [*bands[2::-1], *bands[3:]] if len(bands) >= 3 else bands


def _read_tiff(path: Path, band_numbers: Sequence[int]) -> Raster | None:
    import tifffile  # Imported here because every job loads this module, and few read a TIFF.

    with tifffile.TiffFile(path) as tiff:
        pages = _get_full_size_pages([page.aspage() for page in tiff.pages])
        page = pages[0]
        color_count = 3 if page.photometric in (RGB, YCBCR) else 1
        is_plain = len(pages) == 1 and page.index == 0 and page.dtype in (np.uint8, np.bool_) and not band_numbers
        if is_plain and (page.samplesperpixel == color_count or page.photometric > RGB):
            return None
        if page.imagelength * page.imagewidth > MAX_PIXEL_COUNT:
            raise UnsupportedImageError(describe_size_limit())

        locations = [(source, channel) for source in pages for channel in range(source.samplesperpixel)]
        may_have_alpha = len(pages) == 1 and len(locations) == color_count + 1 and not band_numbers
        if band_numbers:
            _validate_band_numbers(band_numbers, len(locations))
            locations = [locations[number - 1] for number in band_numbers]
        elif len(locations) > MAX_BAND_COUNT and not may_have_alpha:
            raise UnsupportedImageError(_describe_extra_bands(len(locations), len(pages)))
        decoded = {source.index: source for source, _ in locations}
        channels = {index: _read_channels(source) for index, source in decoded.items()}
        bands = [channels[source.index][channel] for source, channel in locations]

        alpha = None
        # Some writers omit ExtraSamples from RGBA files.
        is_tagged = any(page.extrasamples) or (color_count == 3 and not page.extrasamples)
        if may_have_alpha and _is_opacity(bands[-1], is_tagged):
            if is_plain and (is_tagged or color_count == 3):
                return None
            alpha = bands.pop()
        if len(bands) > MAX_BAND_COUNT:
            raise UnsupportedImageError(_describe_extra_bands(len(bands), len(pages)))
        no_data_value = page.tags.valueof(GDAL_NODATA_TAG)
        return Raster(
            bands,
            is_color=color_count == 3 and not band_numbers,
            alpha=alpha,
            orientation=int(page.tags.valueof("Orientation", 1)),
            is_inverted=page.photometric == WHITE_IS_ZERO,
            no_data_value=None if no_data_value is None else float(str(no_data_value).replace(",", ".")),
        )


def _get_full_size_pages(pages: list[Any]) -> list[Any]:
    """Returns the largest pages. Smaller ones are thumbnails or the levels of a pyramid."""
    pages = [page for page in pages if not page.is_mask]
    sizes = [(page.imagelength, page.imagewidth) for page in pages]
    full_size = max(sizes, key=lambda size: size[0] * size[1])
    return [page for page, size in zip(pages, sizes, strict=True) if size == full_size]


def _read_channels(page: Any) -> list[np.ndarray]:
    planes = page.asarray(maxworkers=1).reshape(page.shaped)  # (planar samples, depth, height, width, samples)
    if planes.shape[1] > 1 or planes.dtype.kind not in "buif":
        raise UnsupportedImageError(
            f"is a TIFF volume or has complex samples (depth {planes.shape[1]}, {planes.dtype}), which is not "
            "supported. Save its slices or magnitudes as pages, or `exclude` it."
        )
    if planes.dtype == np.bool_:
        planes = planes.astype(np.uint8) * 255
    return [channel for plane in planes[:, 0] for channel in np.moveaxis(plane, 2, 0)]


def _is_opacity(band: np.ndarray, is_tagged: bool) -> bool:
    """Writers tag any fourth band as alpha. Real opacity is constant, or mostly fully transparent or opaque."""
    maximum = band.max()
    if maximum == band.min() and maximum > 0:
        return True
    return is_tagged and bool(np.mean((band == 0) | (band == maximum)) >= 0.5)


def _validate_band_numbers(band_numbers: Sequence[int], band_count: int) -> None:
    if max(band_numbers) > band_count:
        raise UnsupportedImageError(
            f"has {band_count} bands, and `bands` selects band {max(band_numbers)}. Correct `bands`, or `exclude` it."
        )


def _describe_extra_bands(band_count: int, page_count: int) -> str:
    layout = f"{band_count} bands" if page_count == 1 else f"{band_count} bands in {page_count} pages"
    return (
        f"has {layout}, and a detector takes at most {MAX_BAND_COUNT}. Select those that show the objects, for "
        "example with `bands: [1, 2, 3]`, or `exclude` it."
    )
