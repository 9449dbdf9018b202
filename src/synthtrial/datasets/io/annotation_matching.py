"""Matches annotations, with or without copies of their images, to the images of an existing dataset."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from synthtrial.core.errors import format_list
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.exported_names import ExportedNameIndex
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.image_files import ImageFile, inspect_image
from synthtrial.datasets.io.naming import get_directory_split, has_split_conflict
from synthtrial.datasets.io.rasters import read_raster
from synthtrial.datasets.io.scaling import estimate_ranges, scale_to_8_bits
from synthtrial.datasets.io.scope import ParsedScope

MIN_CORRELATION = 0.9


def match_annotations(
    source: Dataset, parsed_scopes: list[ParsedScope], copies: dict[Path, ImageFile], findings: list[Finding]
) -> dict[int, list[tuple[ImageAnnotations, ImageFile]]]:
    """Returns, by row of `source.images`, its records in `parsed_scopes`, each with the image it was drawn on.

    `copies` are the images beside the annotations. A match by content takes precedence over a match by name. Records
    that cannot be matched are reported in `findings`.
    """
    paths = source.images["path"].to_list()
    hashes = source.images["sha256"].to_list()
    splits = source.images["split"].to_list()
    sizes = source.images.select("width", "height").rows()
    pixel_paths = source.converted.images["path"].to_list()
    name_index = ExportedNameIndex(zip(paths, hashes, strict=True))
    rows_by_hash = _group_rows_by_hash(source)
    matched = defaultdict(list)
    unused = []
    for annotations, copy_path in _iter_annotations(parsed_scopes):
        copy = copies[copy_path] if copy_path and not copies[copy_path].error_message else None
        name = copy_path.name if copy_path else annotations.name
        named_rows = name_index.find_rows(name) or name_index.find_rows(annotations.image or "")
        identical_rows = rows_by_hash.get(copies[copy_path].sha256, []) if copy_path else []
        rows = [row for row in identical_rows if row in named_rows] or identical_rows or named_rows
        if not identical_rows and copy_path and copy:
            rows = [row for row in named_rows if _has_same_content(_load_copy(copy_path, copy), pixel_paths[row])]
            if named_rows and not rows:
                message = (
                    f"is named like {paths[named_rows[0]]}, but shows another image, or a padded, cropped or rotated "
                    "one. Export the annotations without augmentation or padding."
                )
                findings.append(Finding("error", "other_picture", copy_path, None, message))
                continue
        if len(rows) > 1:
            split = annotations.split or get_directory_split(annotations.file.parent, annotations.file.parent)
            rows = [row for row in rows if not has_split_conflict(split, splits[row])] or rows
        if len({hashes[row] for row in rows}) > 1:
            candidates = format_list((paths[row] for row in rows), 3)
            message = f"'{annotations.name}' may mean {candidates}. Put a copy of the image beside its annotation."
            findings.append(Finding("error", "ambiguous_image", annotations.file, annotations.line, message))
        elif rows:
            original = ImageFile(hashes[rows[0]], *sizes[rows[0]])
            # The original's EXIF orientation matters only if the annotation states another size.
            if not copy and annotations.size not in (None, sizes[rows[0]]):
                original = original._replace(orientation=inspect_image(Path(paths[rows[0]])).orientation)
            for row in rows:
                matched[row].append((annotations, copy or original))
        else:
            unused.append(annotations)
    for row, pairs in list(matched.items()):  # Identical files share their annotations, unless each has its own.
        for duplicate_row in rows_by_hash[hashes[row]]:
            matched.setdefault(duplicate_row, pairs)
    if unused:
        names = format_list(annotations.name for annotations in unused)
        message = f"{len(unused)} annotations are for other images, and are not used: {names}."
        findings.append(Finding("warning", "unused_annotations", unused[0].file, unused[0].line, message))
    return matched


def _group_rows_by_hash(source: Dataset) -> dict[str, list[int]]:
    rows_by_hash = defaultdict(list)
    # `sample` and `export` give annotation tools the 8-bit copies, so their hashes count too.
    for column in ("sha256", "converted_sha256"):
        for row, sha256 in enumerate(source.images[column]):
            if sha256:
                rows_by_hash[sha256].append(row)
    return rows_by_hash


def _iter_annotations(parsed_scopes: list[ParsedScope]) -> Iterator[tuple[ImageAnnotations, Path | None]]:
    """Yields each record of `parsed_scopes` with the path of its image's copy, or with None if there is no copy."""
    for parsed in parsed_scopes:
        yield from parsed.iter_matches()
        yield from ((annotations, None) for annotations in parsed.unmatched if not annotations.is_unlabeled)


def _load_copy(path: Path, file: ImageFile) -> Image.Image:
    """Returns the image at `path` in 8 bits. A correlation does not depend on the range, so its own range is used."""
    raster = read_raster(path) if file.needs_conversion else None
    if raster is None:
        return Image.fromarray(load_rgb(path, min_size=128))
    return scale_to_8_bits(raster, estimate_ranges(file.statistics))


def _has_same_content(copy: Image.Image, original_path: str) -> bool:
    """Returns whether a re-encoded or resized `copy` is aligned with its original, so that its boxes apply to both."""
    copy_values = _compute_thumbnail(copy)
    original_values = _compute_thumbnail(Image.fromarray(load_rgb(original_path, min_size=128)))
    if min(copy_values.std(), original_values.std()) < 2:  # too uniform for a correlation
        return bool(np.abs(copy_values - original_values).mean() < 4)
    return bool(np.corrcoef(copy_values, original_values)[0, 1] >= MIN_CORRELATION)


def _compute_thumbnail(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("L").resize((24, 24)), float).ravel()
