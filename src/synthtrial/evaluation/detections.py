"""Defines the table of detections, and applies the limits that all detectors share."""

from collections.abc import Sequence

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.datasets.dataset import Dataset
from synthtrial.evaluation.limits import get_max_detections
from synthtrial.study.fields import Box
from synthtrial.study.model import ALL_CLASSES

CONFIDENCE_FLOOR = 0.001
OPERATING_CONFIDENCE = 0.25
IS_PRIMARY_METRIC = (pl.col("class") == ALL_CLASSES) & (pl.col("metric") == "map50")  # selects mAP50 over all classes
DETECTIONS_SCHEMA = pl.Schema(
    {"image_id": pl.String, "class": pl.String, "score": pl.Float64} | dict.fromkeys(CXCYWH, pl.Float64)
)


def filter_detections(
    detections: pl.DataFrame, image_column: str = "image_id", max_detections: int | None = None
) -> pl.DataFrame:
    """Returns the `detections` that reach the confidence floor, at most `max_detections` per value of `image_column`.

    The highest scores are retained, and of equal scores the earlier row. Without `max_detections` there is no limit.
    """
    confident_detections = detections.filter(pl.col("score") >= CONFIDENCE_FLOOR)
    if max_detections is None:
        return confident_detections
    rank = pl.col("score").rank("ordinal", descending=True).over(image_column)
    return confident_detections.filter(rank <= max_detections)


def count_objects(dataset: Dataset) -> pl.DataFrame:
    """Returns `image_id` and `object_count` for each image of `dataset` that has objects."""
    return dataset.objects.group_by("image_id").len("object_count")


def get_max_object_count(dataset: Dataset) -> int:
    """Returns the largest number of objects in one image of `dataset`."""
    return max(count_objects(dataset)["object_count"], default=0)


def limit_for_evaluation(detections: pl.DataFrame, dataset: Dataset) -> pl.DataFrame:
    """Returns the `detections` that the evaluator scores. Its per-image limit follows the labels of `dataset`."""
    return filter_detections(detections, max_detections=get_max_detections(get_max_object_count(dataset)))


def assign_image_ids(detections: pl.DataFrame, dataset: Dataset) -> pl.DataFrame:
    """Returns `detections`, which are keyed by `sha256`, for each image of `dataset` that has that hash."""
    images = dataset.converted.images.select("image_id", "sha256")
    joined = images.join(detections, on="sha256", maintain_order="left_right")
    return joined.select(DETECTIONS_SCHEMA.names()).cast(DETECTIONS_SCHEMA)


def get_reference_box(constant_box: Box | None, test_set: Dataset) -> Box:
    """Returns the study's `constant_box`, or the median box of `test_set` if there is none."""
    return constant_box or test_set.objects.select(CXCYWH).median().row(0)


def build_constant_detections(box: Box, dataset: Dataset, classes: Sequence[str]) -> pl.DataFrame:
    """Returns one detection of `box` with score 1 for each image of `dataset` and each of `classes`."""
    pairs = dataset.images.select("image_id").join(pl.DataFrame({"class": classes}), how="cross", maintain_order="left")
    coordinates = {name: pl.lit(value) for name, value in zip(CXCYWH, box, strict=True)}
    return pairs.with_columns(score=pl.lit(1.0), **coordinates).cast(DETECTIONS_SCHEMA)
