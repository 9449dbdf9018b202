"""Converts the image metadata that generators and annotation tools record to columns and groups."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cache

import polars as pl

from synthtrial.core.files import compute_short_digest
from synthtrial.datasets.dataset import ASSET_SEPARATOR
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.metadata import Columns

MAX_COLUMN_COUNT = 50


def get_scene_groups(records: Sequence[ImageAnnotations | None]) -> list[str | None]:
    """Returns the group of each of `records`, or None if it has no scene.

    A generator reuses scene names in every run, so a group includes a digest of the scene's parent directory. It is
    therefore the same whichever part of a run is read.
    """
    resolve_directory = cache(os.path.realpath)
    groups: list[str | None] = []
    for record in records:
        if record and record.scene:
            directory, name = os.path.split(record.scene)
            groups.append(f"scene:{compute_short_digest(resolve_directory(directory))}/{name}")
        else:
            groups.append(None)
    return groups


def build_metadata_columns(
    records: Sequence[ImageAnnotations | None], image_ids: Sequence[str], boxes: pl.DataFrame, root: str
) -> Columns:
    """Returns the metadata columns of the images `image_ids`, each of which has an entry in `records`.

    The columns are each image's scene relative to `root`, its recorded metadata and, from `boxes`, its assets and the
    visibility of its least visible object.
    """
    columns: Columns = {}
    scenes = [_get_scene_name(record, root) for record in records]
    if any(scenes):
        columns["scene"] = scenes
    rows = [(record and record.metadata) or {} for record in records]
    column_counts = Counter(name for row in rows for name in row)
    for name, _ in column_counts.most_common(MAX_COLUMN_COUNT):
        columns[name] = [row.get(name) for row in rows]
    aggregations = {
        "asset": pl.col("asset").drop_nulls().unique().sort().str.join(ASSET_SEPARATOR).replace("", None),
        "visibility": pl.col("visibility").min().round(3).cast(pl.String),
    }
    for name, aggregation in aggregations.items():
        if name in boxes.columns:
            values_by_image = dict(boxes.filter(~pl.col("crowd")).group_by("image_id").agg(aggregation).iter_rows())
            columns[name] = [values_by_image.get(image_id) for image_id in image_ids]
    return columns


def _get_scene_name(record: ImageAnnotations | None, root: str) -> str | None:
    if not record or not record.scene:
        return None
    path = str(record.scene)
    name = record.scene.name if path == root else path.removeprefix(f"{root}/")
    return name or None
