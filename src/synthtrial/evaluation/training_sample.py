"""Selects the training images on which a run's training mAP is measured."""

import polars as pl

from synthtrial.datasets.dataset import Dataset

MAX_SAMPLE_IMAGE_COUNT = 1000


def sample_training_set(dataset: Dataset) -> Dataset:
    """Returns at most `MAX_SAMPLE_IMAGE_COUNT` distinct images of `dataset`, with their labels.

    The images are taken in the order of their hashes, so the sample depends on no name, path or seed. The first image
    of each class is always included, because the check for lost detections reads a run's classes from the sample.
    """
    hashes = dataset.images["sha256"].unique()
    if len(hashes) <= MAX_SAMPLE_IMAGE_COUNT:
        return dataset
    objects = dataset.objects.select("image_id", "class").join(dataset.images["image_id", "sha256"], on="image_id")
    first_hashes = objects.group_by("class").agg(pl.col("sha256").min())["sha256"]
    ordered_hashes = pl.concat([first_hashes.sort(), hashes.sort()]).unique(maintain_order=True)
    selected_hashes = ordered_hashes.head(MAX_SAMPLE_IMAGE_COUNT)
    return dataset.with_images(dataset.images.filter(pl.col("sha256").is_in(selected_hashes.implode())))
