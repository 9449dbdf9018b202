"""The operation `permute` gives each image the labels of another image, as a negative control."""

import polars as pl

from synthtrial.core.errors import UserError
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.study.selections import Permute


def build_dataset(spec: Permute, context: Context) -> Dataset:
    """Returns `spec.permute` with its labels shifted cyclically by `spec.offset` images, in order of SHA-256."""
    source = context.library[spec.permute]
    ordered = source.images.sort("sha256", "image_id")
    label_sources = ordered[[(index + spec.offset) % len(source) for index in range(len(source))]]
    if (label_sources["sha256"] == ordered["sha256"]).any():
        raise UserError(
            f"with {len(source)} images, `offset: {spec.offset}` gives some images their own labels. "
            "Choose another `offset`."
        )
    id_mapping = pl.DataFrame({"image_id": label_sources["image_id"], "new_image_id": ordered["image_id"]})
    boxes = source.boxes.join(id_mapping, on="image_id", maintain_order="left")
    return source.with_boxes(boxes.drop("image_id").rename({"new_image_id": "image_id"}))
