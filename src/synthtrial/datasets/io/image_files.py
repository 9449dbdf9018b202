"""Hashes image files, and checks that they decode."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from synthtrial.core.cache import NO_CACHE, Cache, ValueCache
from synthtrial.core.files import hash_file
from synthtrial.core.pixels import MIN_TRANSPARENT_FRACTION, get_alpha_channel, load_rgb, open_image
from synthtrial.core.progress import track_progress
from synthtrial.core.threads import iter_in_threads
from synthtrial.datasets.io.rasters import Raster, UnsupportedImageError, describe_size_limit, read_raster
from synthtrial.datasets.io.scaling import BandStatistics, get_opacity, measure_bands
from synthtrial.datasets.io.unsupported_images import RAW, describe_format, detect_format, get_format_by_name

BATCH_SIZE = 32
MIN_CONTRAST = 4  # levels of 255. An image with less is blank.


class ImageFile(NamedTuple):
    """The properties of one image file."""

    sha256: str
    width: int = 0  # after EXIF transposition
    height: int = 0
    orientation: int = 1  # EXIF
    error_message: str | None = None
    is_transparent: bool = False
    is_blank: bool = False  # Known only for images that need no conversion.
    frame_count: int = 1  # of an animation
    needs_conversion: bool = False
    statistics: Sequence[BandStatistics] = ()  # of the bands that have more than 8 bits


def inspect_image(path: Path, value_cache: ValueCache | None = None, band_numbers: Sequence[int] = ()) -> ImageFile:
    """Returns the properties of the bands `band_numbers`, or all bands, of the image at `path`.

    `value_cache` stores them by content, so that an unchanged image is decoded once.
    """
    try:
        sha256 = hash_file(path)
    except OSError as error:
        return ImageFile("", error_message=_describe_error(path, error))
    if get_format_by_name(path) == RAW:  # Pillow would decode the thumbnail that a DNG file begins with.
        return ImageFile(sha256, error_message=describe_format(RAW))
    cached = (value_cache or ValueCache()).get_or_compute(
        (sha256, band_numbers), lambda: _decode_image(path, sha256, band_numbers)
    )
    file = ImageFile(*cached)
    if file.error_message:  # The cached error may have been transient, and its message names a path.
        return _decode_image(path, sha256, band_numbers)
    return file._replace(statistics=[BandStatistics(*band) for band in file.statistics])


def measure_contrast(image: Image.Image) -> int:
    """Returns the largest difference between two pixels of `image` in one color channel."""
    histogram = (image if image.mode in ("L", "RGB") else image.convert("RGB")).histogram()
    return max(int(np.ptp(np.flatnonzero(counts))) for counts in np.reshape(histogram, (-1, 256)))


def _decode_image(path: Path, sha256: str, band_numbers: Sequence[int]) -> ImageFile:
    try:
        raster = read_raster(path, band_numbers)
        file = _inspect_raster(raster, sha256) if raster else _inspect_plain_image(path, sha256)
    except Exception as error:  # Decoders raise many exception types on corrupt files.
        return ImageFile(sha256, error_message=_describe_error(path, error))
    if file.orientation in (5, 6, 7, 8):
        file = file._replace(width=file.height, height=file.width)
    return file._replace(orientation=int(file.orientation) if file.orientation in range(1, 9) else 1)


def _inspect_plain_image(path: Path, sha256: str) -> ImageFile:
    with open_image(path) as image:
        stored_size = image.size
        # Only decoding finds a truncated file. A JPEG decodes fastest in gray, at an eighth of its size.
        is_reduced = image.draft("L", (1, 1)) is not None
        image.load()
        width, height = stored_size if is_reduced else image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        is_transparent = get_alpha_channel(image) is not None
        is_blank = measure_contrast(image) < MIN_CONTRAST
        # The other frames of an MPO or TIFF file are previews, depth maps or gain maps of the first.
        frame_count = 1 if image.format in ("MPO", "TIFF") else getattr(image, "n_frames", 1)
    if is_blank and is_reduced:
        is_blank = measure_contrast(Image.fromarray(load_rgb(path))) < MIN_CONTRAST
    return ImageFile(sha256, width, height, orientation, None, is_transparent, is_blank, frame_count)


def _inspect_raster(raster: Raster, sha256: str) -> ImageFile:
    height, width = raster.bands[0].shape
    opacity = get_opacity(raster)
    is_transparent = opacity is not None and bool(np.mean(opacity < 128) > MIN_TRANSPARENT_FRACTION)
    file = ImageFile(sha256, width, height, raster.orientation, None, is_transparent)
    return file._replace(needs_conversion=True, statistics=measure_bands(raster))


def _describe_error(path: Path, error: Exception) -> str:
    if isinstance(error, UnsupportedImageError):
        return str(error)
    if isinstance(error, Image.DecompressionBombError):
        return describe_size_limit()
    if isinstance(error, UnidentifiedImageError):
        format_name = detect_format(path) or get_format_by_name(path)
        if format_name:
            return describe_format(format_name)
    as_format = "an AVIF image" if path.suffix.lower() == ".avif" else "an image"
    return f"cannot be read as {as_format} ({error}). Replace it, or `exclude` it."


def inspect_images(
    paths: Sequence[Path], threads: int, cache: Cache = NO_CACHE, band_numbers: Sequence[int] = ()
) -> dict[Path, ImageFile]:
    """Returns the result of `inspect_image` for each of `paths`, from `cache` or computed in `threads` threads."""
    batches = [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
    with cache.get_namespace("files", "datasets").open_values("images") as value_cache:
        results = iter_in_threads(
            lambda batch: [inspect_image(path, value_cache, band_numbers) for path in batch], batches, threads
        )
        files = track_progress(chain.from_iterable(results), len(paths), "Checking images")
        return dict(zip(paths, files, strict=True))
