"""Converts a dataset's images to 8 bits under one recorded rule where they need it, and finds blank images."""

import hashlib
import io
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.errors import format_list
from synthtrial.core.files import atomic_write, require_unchanged
from synthtrial.datasets.context import Context
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.image_files import MIN_CONTRAST, ImageFile, measure_contrast
from synthtrial.datasets.io.rasters import read_raster
from synthtrial.datasets.io.scaling import (
    ValueRange,
    count_levels,
    estimate_ranges,
    scale_to_8_bits,
)
from synthtrial.study.reading import Read

LOW_CONTRAST = 32  # levels of 255


class ConvertedImage(NamedTuple):
    """An 8-bit copy. `contrast` is in levels of 255."""

    path: str
    sha256: str
    value_range: str | None  # as a value of `pixel_range`, or None for 8-bit bands
    contrast: float


def convert_images(
    files: Mapping[Path, ImageFile], spec: Read, context: Context, findings: list[Finding]
) -> dict[Path, ConvertedImage]:
    """Writes a copy of each of `files` that needs one, and appends the rule to `findings`."""
    paths = {file.sha256: path for path, file in files.items() if file.needs_conversion}
    ranges = estimate_ranges(band for path in paths.values() for band in files[path].statistics)
    if spec.pixel_range:
        ranges = dict.fromkeys(ranges, ValueRange(*spec.pixel_range))
    findings += _describe_rule(ranges, len(paths), spec)

    def convert_image(sha256: str) -> ConvertedImage:
        raster = read_raster(Path(require_unchanged(str(paths[sha256]), sha256)), spec.bands)
        assert raster
        image = scale_to_8_bits(raster, ranges)
        encoded = io.BytesIO()
        image.save(encoded, "PNG", compress_level=1)
        output_path = (context.directory / "converted" / f"{sha256[:20]}.png").absolute()
        with atomic_write(output_path) as temporary_path:
            temporary_path.write_bytes(encoded.getvalue())
        bands = files[paths[sha256]].statistics
        contrast = float(measure_contrast(image))
        if len(bands) == len(raster.bands):  # A hot pixel has contrast under any range, and is not in the statistics.
            contrast = min(contrast, max(count_levels(band, ranges[band.range_name]) for band in bands))
        range_names = dict.fromkeys(band.range_name for band in bands)
        value_range = "; ".join(_format_range(ranges[name]) for name in range_names)
        copy_sha256 = hashlib.sha256(encoded.getvalue()).hexdigest()
        return ConvertedImage(str(output_path), copy_sha256, value_range or None, contrast)

    copies = dict(zip(paths, context.map_parallel(convert_image, list(paths)), strict=True)) if paths else {}
    return {path: copies[file.sha256] for path, file in files.items() if file.needs_conversion}


def check_contrast(
    files: Mapping[Path, ImageFile], copies: Mapping[Path, ConvertedImage], annotated: Collection[Path]
) -> Iterator[Finding]:
    """Yields an error for each blank image that is among `annotated`, and a warning for other ones."""
    blank_paths = []
    low_contrast_paths = []
    for path, file in files.items():
        copy = copies.get(path)
        is_blank = copy.contrast < MIN_CONTRAST if copy else file.is_blank
        if is_blank and path in annotated:
            yield describe_blank_image(path, copy.value_range if copy else None)
        elif is_blank:
            blank_paths.append(path)
        elif copy and copy.value_range and copy.contrast < LOW_CONTRAST and path in annotated:
            low_contrast_paths.append(path)
    if blank_paths:
        message = f"is blank, and has no boxes. {len(blank_paths)} such images are used as images without objects."
        yield Finding("warning", "blank_image", blank_paths[0], None, message)
    if low_contrast_paths:
        message = (
            f"{len(low_contrast_paths)} images with boxes span fewer than {LOW_CONTRAST} levels of 255 after scaling "
            f"({format_list((path.name for path in low_contrast_paths), 3)}). Set a narrower `pixel_range`, or `read` "
            "images from different sensors as separate datasets."
        )
        yield Finding("warning", "low_contrast", low_contrast_paths[0], None, message)


def describe_blank_image(path: Path, value_range: str | None) -> Finding:
    """Returns the error for a blank image with boxes. `value_range` is the range that it was scaled from, if any."""
    scaled = f" after scaling from the range {value_range}" if value_range else ""
    hint = "Correct `pixel_range`, replace the image" if value_range else "Replace it"
    message = (
        f"has boxes, and is blank: its pixels differ by fewer than {MIN_CONTRAST} levels of 255{scaled}. "
        f"{hint}, or `exclude` it."
    )
    return Finding("error", "blank_image", path, None, message)


def _describe_rule(ranges: dict[str, ValueRange], image_count: int, spec: Read) -> Iterator[Finding]:
    if spec.pixel_range and not ranges:
        message = "`pixel_range` is set, and no image has more than 8 bits. 8-bit images are never scaled."
        yield Finding("warning", "unused_pixel_range", None, None, message)
    if not image_count:
        return
    sentences = [f"{image_count} images are converted to 8-bit copies."]
    if spec.bands:
        sentences.append(f"Their channels are the bands {format_list(spec.bands)}.")
    elif not ranges:
        sentences.append("Their bands or pages are the channels, in order.")
    if ranges:
        origin = "`pixel_range`" if spec.pixel_range else "estimated from this dataset"
        described = ", ".join(f"{_format_range(value_range)} ({name})" for name, value_range in ranges.items())
        sentences.append(f"Values are scaled linearly to 0-255 from the range {described}: {origin}.")
    if ranges and not spec.pixel_range:
        sentences.append("Set `pixel_range` to give datasets from one sensor the same range.")
    yield Finding("note", "pixel_range", None, None, " ".join(sentences))


def _format_range(value_range: ValueRange) -> str:
    return f"[{value_range.low:.12g}, {value_range.high:.12g}]"
