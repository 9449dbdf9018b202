"""Checks that one file holds the detections of every image of its dataset, and holds them once.

A COCO results list cannot record an image that was processed without detections. A lost image and a true miss
therefore look the same, whatever their pattern, and only the user or an image list can tell them apart.
"""

import math
from collections.abc import Collection
from pathlib import PurePosixPath

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.predictions.boxes import MAX_BOXES_PER_IMAGE, MAX_IMAGE_COUNT, match_objects
from synthtrial.evaluation.detections import OPERATING_CONFIDENCE

# Below 1, since a limit on detections may cut between two copies, and rounding may separate near-duplicates.
MIN_DUPLICATE_FRACTION = 0.75
GRID_OFFSET = 0.37  # Rounded values, such as whole and half pixels, then lie inside a cell of the grid.
MIN_CONFIDENT_IMAGE_COUNT = 10
MAX_UNRELATED_MATCH_RATE = 0.25
CHANCE_TRIAL_COUNT = 3


def require_images_with_objects(processed_ids: Collection[str], dataset: Dataset, hint: str) -> None:
    """Raises `UserError`, with `hint` as the fix, if an image with objects is not among `processed_ids`."""
    expected = dataset.images.join(dataset.objects, on="image_id", how="semi", maintain_order="left")
    missing = expected.filter(~pl.col("image_id").is_in(list(processed_ids)))
    if missing.height:
        raise UserError(
            f"has no detection for {missing.height} of the {expected.height} images with objects "
            f"({_format_file_names(missing)}). If they were lost, for example with a shard, their objects would count "
            f"as false negatives. {hint}"
        )


def require_all_images(processed_ids: Collection[str], dataset: Dataset) -> None:
    """Raises `UserError` if `processed_ids`, from a file that lists its images, lacks an image of `dataset`."""
    missing = dataset.images.filter(~pl.col("image_id").is_in(list(processed_ids)))
    if missing.height:
        raise UserError(
            f"its `images` lack {missing.height} of the {len(dataset)} images ({_format_file_names(missing)}). "
            "Predict on all images, and merge the `images` and `annotations` of all shards."
        )


def require_no_duplicates(detections: pl.DataFrame, dataset: Dataset, is_complete: bool) -> None:
    """Raises `UserError` if the detections of an image are repeated, as after merging overlapping shards.

    A shard that was run twice may differ by rounding. So do the boxes of a collapsed model without non-maximum
    suppression, so with `is_complete` only exact copies count.
    """
    sizes = dataset.images.select("image_id", "width", "height")
    boxes = detections.filter(pl.col("w") * pl.col("h") > 0).select("image_id", "class", "score", *CXCYWH)
    if not is_complete:
        boxes = boxes.join(sizes, on="image_id").with_columns(
            (pl.col("cx", "w") * pl.col("width") + GRID_OFFSET).floor(),
            (pl.col("cy", "h") * pl.col("height") + GRID_OFFSET).floor(),
            (pl.col("score") * 100 + GRID_OFFSET).floor(),
        )
    flags = boxes.select("image_id", is_duplicate=boxes.is_duplicated())
    fractions = flags.group_by("image_id").agg(pl.col("is_duplicate").mean())
    repeated_ids = fractions.filter(pl.col("is_duplicate") >= MIN_DUPLICATE_FRACTION)
    repeated = dataset.images.join(repeated_ids, on="image_id", how="semi", maintain_order="left")
    if repeated.height:
        override = "" if is_complete else " If the detector itself writes near-duplicates, set `complete: true`."
        raise UserError(
            f"repeats the detections of {repeated.height} of the {len(dataset)} images "
            f"({_format_file_names(repeated)}), and the copies would count as false positives. Write each image's "
            f"detections once: shards may overlap, or a distributed sampler may pad its last batch.{override}"
        )


def require_matching_dataset(detections: pl.DataFrame, dataset: Dataset) -> None:
    """Raises `UserError` if the confident `detections` match the objects of other images as well as their own.

    Two test sets often have the same image ids, so the ids alone do not show a file that belongs to the other.
    """
    image_ids = dataset.objects["image_id"].unique(maintain_order=True).head(MAX_IMAGE_COUNT).to_list()
    confident = detections.filter(pl.col("score") >= OPERATING_CONFIDENCE, pl.col("image_id").is_in(image_ids))
    confident = confident.filter(
        pl.col("score").rank("ordinal", descending=True).over("image_id") <= MAX_BOXES_PER_IMAGE
    )
    # A constant box fits every image equally, and says nothing about the dataset.
    distinct_box_count = confident.select(pl.col(CXCYWH).round(1)).n_unique()
    if min(confident["image_id"].n_unique(), distinct_box_count) < MIN_CONFIDENT_IMAGE_COUNT:
        return
    match_count = len(match_objects(confident, dataset))
    object_count = dataset.objects.filter(pl.col("image_id").is_in(image_ids)).height
    if match_count >= MAX_UNRELATED_MATCH_RATE * min(confident.height, object_count):
        return
    chance_count = 0.0
    for trial in range(1, CHANCE_TRIAL_COUNT + 1):
        # Far offsets, since neighboring video frames share their objects.
        offset = trial * len(image_ids) // (CHANCE_TRIAL_COUNT + 1)
        other_ids = pl.col("image_id").replace_strict(image_ids, image_ids[offset:] + image_ids[:offset])
        chance_count += len(match_objects(confident.with_columns(other_ids), dataset)) / CHANCE_TRIAL_COUNT
    if match_count <= chance_count + 3 * math.sqrt(chance_count + 1):
        raise UserError(
            f"seems to belong to another test set: its {confident.height} boxes with a score of at least "
            f"{OPERATING_CONFIDENCE} match {match_count} objects, and {chance_count:.0f} when assigned to other "
            "images. Check `files` and the image ids, or set `complete: true` if it is this test set's whole output."
        )


def _format_file_names(images: pl.DataFrame) -> str:
    return format_list((PurePosixPath(path).name for path in images["path"]), 3)
