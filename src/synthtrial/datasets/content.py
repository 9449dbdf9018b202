"""The content of a dataset as training sees it: pixels and labels, in an order independent of names and paths."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.files import compute_digest
from synthtrial.datasets.dataset import Dataset


class TrainingImage(NamedTuple):
    """The file that holds an image's 8-bit pixels, and the image's labels."""

    sha256: str
    labels: list[tuple[float, ...]]  # class index, cx, cy, w, h
    path: str


def list_training_images(dataset: Dataset, classes: Sequence[str]) -> list[TrainingImage]:
    """Returns the images of `dataset`, sorted by content. A label's class is an index into `classes`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = defaultdict(list)
    for image_id, name, *box in dataset.objects.select("image_id", "class", *CXCYWH).iter_rows():
        # Rounded, so that equal boxes have equal hashes in every annotation format.
        labels[image_id].append((class_indices[name], *(round(value, 9) for value in box)))
    rows = dataset.converted.images.select("image_id", "sha256", "path").iter_rows()
    return sorted(TrainingImage(sha256, sorted(labels[image_id]), path) for image_id, sha256, path in rows)


def concatenate_mix(
    components: Sequence[tuple[list[TrainingImage], float]],
) -> tuple[list[TrainingImage], list[tuple[int, float]]]:
    """Concatenates the `components` of a mix, each a list of images and a sampling weight, in order of content.

    Returns all images, and the image count and the sampling weight of each component in that order.
    """
    ordered = sorted(components, key=lambda component: (hash_content(component[0]), component[1]))
    all_images = [image for images, _ in ordered for image in images]
    return all_images, [(len(images), weight) for images, weight in ordered]


def repeat_to_weights(components: Sequence[tuple[Dataset, float]]) -> Dataset:
    """Returns a mix for a trainer that samples images uniformly.

    `components` are datasets with their sampling weights. Images are repeated until each dataset has its weight.
    """
    total_count = max(len(dataset) / weight for dataset, weight in components)
    image_tables = []
    box_tables = []
    for index, (dataset, weight) in enumerate(components):
        rows = pl.int_range(round(total_count * weight), eager=True)
        copies = dataset.images.sort("sha256", "image_id")[rows % len(dataset)]
        copies = copies.with_columns(_copy=pl.format(f"{index}/{{}}", rows.alias("row").cast(pl.String)))
        box_tables.append(dataset.boxes.join(copies["image_id", "_copy"], on="image_id"))
        image_tables.append(copies)
    return Dataset(_concatenate_copies(image_tables), _concatenate_copies(box_tables))


def _concatenate_copies(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables, how="diagonal_relaxed").with_columns(image_id="_copy").drop("_copy")


def hash_content(images: Sequence[TrainingImage]) -> str:
    """Returns a hash of the pixels and labels of `images`, without their paths."""
    return compute_digest([(image.sha256, image.labels) for image in images])


def hash_pixels(dataset: Dataset) -> str:
    """Returns a hash of the distinct images of `dataset`, without their labels."""
    return compute_digest(sorted(set(dataset.converted.images["sha256"])))
