"""Reads a results file or directory. Tools number images and classes in several ways, and do not record which."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from synthtrial.core.errors import UserError
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.predictions.boxes import add_normalized_boxes, match_objects, require_coco_boxes
from synthtrial.detectors.predictions.categories import get_declared_categories, resolve_classes
from synthtrial.detectors.predictions.completeness import (
    require_all_images,
    require_images_with_objects,
    require_matching_dataset,
    require_no_duplicates,
)
from synthtrial.detectors.predictions.entries import read_entries
from synthtrial.detectors.predictions.images import resolve_images
from synthtrial.detectors.predictions.options import ImageIds, ReadOptions
from synthtrial.detectors.predictions.text_files import read_text_files
from synthtrial.evaluation.detections import DETECTIONS_SCHEMA, filter_detections

MISSING_IMAGES_HINT = (
    "Predict on all images. If the detector processed them and found nothing, {listing}, or set `complete: true` in "
    "the detector."
)
JSON_HINT = MISSING_IMAGES_HINT.format(listing='write {"images": [{"id": ...}, ...], "annotations": [...]}')
TEXT_HINT = MISSING_IMAGES_HINT.format(listing="add an empty text file for each")


class ParsedPredictions(NamedTuple):
    """The detections of a file, and the images that it shows to have been processed."""

    detections: pl.DataFrame
    processed_ids: set[str]


def read_predictions(path: Path, options: ReadOptions, dataset: Dataset, classes: Sequence[str]) -> pl.DataFrame:
    """Returns the detections of `classes` in `path`, interpreted according to `options`.

    Raises `UserError` if they may not be the complete output on `dataset`.
    """
    try:
        detections, processed_ids = parse_predictions(path, dataset, classes, options.categories, options.image_ids)
        if not options.complete:
            require_images_with_objects(processed_ids, dataset, TEXT_HINT if path.is_dir() else JSON_HINT)
            require_matching_dataset(detections, dataset)
        require_no_duplicates(detections, dataset, options.complete)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return detections


def parse_predictions(
    path: Path,
    dataset: Dataset,
    classes: Sequence[str],
    categories: Mapping[int, str | None] | None,
    image_id_type: ImageIds | None,
) -> ParsedPredictions:
    """Returns the detections in `path`, with their ids resolved to images of `dataset` and to `classes`.

    `categories` and `image_id_type` are inferred if they are None. Raises `UserError` for an unresolvable id.
    """
    is_text = path.is_dir()
    content = read_text_files(path) if is_text else read_entries(path)
    entries = content.entries
    processed_ids = set()
    if entries.height:
        entries = resolve_images(entries, dataset, "names" if is_text else image_id_type)
        processed_ids = set(entries["image_id"].unique())
    if content.lists_all_images:
        require_all_images(processed_ids, dataset)
    entries = entries.drop_nulls("category")
    if entries.is_empty():
        return ParsedPredictions(pl.DataFrame(schema=DETECTIONS_SCHEMA), processed_ids)
    if is_text:
        entries = entries.with_columns(
            pl.col("x", "box_width") * pl.col("width"), pl.col("y", "box_height") * pl.col("height")
        )
    entries = add_normalized_boxes(entries)
    matches = match_objects(entries, dataset)
    if not is_text:
        require_coco_boxes(entries, dataset, len(matches))
    categories = categories or get_declared_categories(content.category_names, entries, classes)
    first_id = _get_first_category_id(entries, is_text, content.lists_all_images)
    entries = entries.with_columns(resolve_classes(entries, matches, classes, categories, first_id).alias("class"))
    detections = entries.drop_nulls("class").select(DETECTIONS_SCHEMA.names()).cast(DETECTIONS_SCHEMA)
    return ParsedPredictions(filter_detections(detections), processed_ids)


def _get_first_category_id(entries: pl.DataFrame, is_text: bool, lists_all_images: bool) -> int | None:
    """Returns Ultralytics' first id: 0 in text files, and 1 in a results list with file names. Otherwise None."""
    if is_text:
        return 0
    return 1 if entries["file_name"].count() and not lists_all_images else None
