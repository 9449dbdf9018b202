"""Matches a file's boxes to the ground truth. They overlap objects only if the file is interpreted correctly."""

import numpy as np
import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.predictions.entries import BBOX_COLUMNS
from synthtrial.evaluation.matching import find_overlaps

# Only this many images, and this many of the most confident boxes of each, are matched.
MAX_IMAGE_COUNT = 300
MAX_BOXES_PER_IMAGE = 100
MIN_OBJECT_COUNT = 5  # Fewer matched objects cannot resolve an ambiguity.
MATCH_IOU = 0.5
X, Y, BOX_WIDTH, BOX_HEIGHT = map(pl.col, BBOX_COLUMNS)
# For each other box format, the expressions that convert it to COCO's.
OTHER_BOX_FORMATS = {
    "left, top, right and bottom": {"box_width": (BOX_WIDTH - X).abs(), "box_height": (BOX_HEIGHT - Y).abs()},
    "the center, width and height": {"x": X - BOX_WIDTH / 2, "y": Y - BOX_HEIGHT / 2},
}
BBOX_HINT = "Write bbox as left, top, width and height in pixels of the image file, as COCO does."


def add_normalized_boxes(entries: pl.DataFrame) -> pl.DataFrame:
    """Returns `entries` with the columns cx, cy, w and h, as fractions of the image size."""
    width = pl.col("width")
    height = pl.col("height")
    return entries.with_columns(
        cx=(X + BOX_WIDTH / 2) / width, cy=(Y + BOX_HEIGHT / 2) / height, w=BOX_WIDTH / width, h=BOX_HEIGHT / height
    )


def match_objects(entries: pl.DataFrame, dataset: Dataset) -> list[tuple[int, str]]:
    """Matches `entries` to the objects of `dataset`, ignoring classes.

    Returns, for each matched object, the row index of its most confident entry and its ground-truth class.
    """
    objects = dataset.objects.join(entries.select("image_id").unique(), on="image_id", how="semi")
    objects = objects.with_columns(image=pl.col("image_id").rank("dense")).filter(pl.col("image") <= MAX_IMAGE_COUNT)
    ranked = (
        entries.select("image_id", "score", *CXCYWH)
        .with_row_index()
        .join(objects["image_id", "image"].unique(), on="image_id")
        .sort("score", "index", descending=[True, False])
        .filter(pl.int_range(pl.len()).over("image") < MAX_BOXES_PER_IMAGE)
    )
    entry_indices, object_indices, _ = find_overlaps(ranked, objects, MATCH_IOU, same_class=False)
    matched_objects, first_overlaps = np.unique(object_indices, return_index=True)
    row_indices = ranked["index"].gather(entry_indices[first_overlaps])
    return list(zip(row_indices, objects["class"].gather(matched_objects), strict=True))


def is_clearly_greater(match_count: int, other_count: int) -> bool:
    """Returns whether `match_count` exceeds `other_count` by enough to decide between two interpretations."""
    return match_count >= MIN_OBJECT_COUNT and match_count >= 2 * other_count + 3


def require_coco_boxes(entries: pl.DataFrame, dataset: Dataset, match_count: int) -> None:
    """Raises `UserError` if the boxes of `entries` are not in COCO's format.

    `entries` come from `add_normalized_boxes`, and match `match_count` objects of `dataset`.
    """
    if entries.select(pl.max_horizontal(BBOX_COLUMNS).max()).item() <= 1:
        raise UserError(f"no bbox has a value above 1. {BBOX_HINT}")
    if match_count < min(dataset.objects.height, MAX_IMAGE_COUNT) / 2:
        for box_format, conversion in OTHER_BOX_FORMATS.items():
            converted = add_normalized_boxes(entries.with_columns(**conversion))
            other_count = len(match_objects(converted, dataset))
            if is_clearly_greater(other_count, match_count):
                raise UserError(
                    f"its boxes match {match_count} objects, and {other_count} if bbox is {box_format}. {BBOX_HINT}"
                )
    is_outside = entries.select(pl.max_horizontal(pl.col("cx", "cy")) > 1).to_series()
    if is_outside.sum() >= max(MIN_OBJECT_COUNT, len(is_outside) / 4):
        raise UserError(f"{is_outside.sum()} of its {len(is_outside)} boxes lie outside their images. {BBOX_HINT}")
