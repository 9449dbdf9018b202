"""The operation `largest` keeps only the largest bounding box of each image."""

import polars as pl

from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.study.selections import Largest


def build_dataset(spec: Largest, context: Context) -> Dataset:
    """Returns the images of `spec.largest`, each with at most one box."""
    source = context.library[spec.largest]
    return source.with_boxes(select_largest_boxes(source))


def select_largest_boxes(dataset: Dataset) -> pl.DataFrame:
    """Returns the box with the largest area in each image of `dataset`. Ties go to the smaller cx, then cy."""
    # Rounded, so that boxes with equal areas in pixels tie despite the rounding errors of normalization.
    area = (pl.col("w") * pl.col("h")).round(12)
    cx = pl.col("cx").round(12)
    cy = pl.col("cy").round(12)
    ranked = dataset.objects.with_row_index().sort(-area, cx, cy, "w", "class")
    return ranked.unique("image_id", keep="first", maintain_order=True).sort("index").drop("index")
