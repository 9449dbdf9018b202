"""The operation `template` labels every image with the same bounding box."""

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError, format_list
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations.largest import select_largest_boxes
from synthtrial.study.selections import Template


def build_dataset(spec: Template, context: Context) -> Dataset:
    """Returns the images of `spec.template`, each with the box `spec.box`.

    The box has the study's only class, or else the class of the image's largest box.
    """
    source = context.library[spec.template]
    boxes = source.images.select("image_id").join(
        select_largest_boxes(source), on="image_id", how="left", maintain_order="left"
    )
    if context.classes and len(context.classes) == 1:
        boxes = boxes.with_columns(pl.lit(context.classes[0]).alias("class"))
    empty_image_ids = boxes.filter(pl.col("class").is_null())["image_id"].to_list()
    if empty_image_ids:
        raise UserError(
            "a template takes the class of each image's largest box, and there is none in "
            f"{format_list(empty_image_ids, 3)}. `exclude` those images, or merge all classes with `class_map`."
        )
    coordinates = {name: pl.lit(value) for name, value in zip(CXCYWH, spec.box, strict=True)}
    return Dataset.from_tables(source.images.drop("unlabelled"), boxes.select("image_id", "class", **coordinates))
