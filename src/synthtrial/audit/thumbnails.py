"""Builds the thumbnails and box samples of the audit's report, so that it can be rendered without the datasets."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.drawing import GROUND_TRUTH_COLOR, encode_jpeg, render_thumbnail
from synthtrial.datasets.dataset import Dataset, get_pixel_path

SAMPLE_COUNT = 8
MAX_LEAK_PAIR_COUNT = 24
MAX_BOX_COUNT = 20_000
SAMPLES_SCHEMA = pl.Schema({"dataset": pl.String, "caption": pl.String, "jpeg": pl.Binary})


def build_sample_thumbnails(datasets: Mapping[str, Dataset]) -> pl.DataFrame:
    """Returns a few images of each of `datasets` as JPEG thumbnails, with their bounding boxes drawn in."""
    rows = []
    for name, dataset in datasets.items():
        rows += [(name, caption, jpeg) for caption, jpeg in _render_samples(dataset)]
    return pl.DataFrame(rows, schema=SAMPLES_SCHEMA, orient="row")


def _render_samples(dataset: Dataset) -> Iterator[tuple[str, bytes]]:
    # Sorted by source image, so that datasets that are derived from each other show the same objects.
    samples = dataset.images.sort(pl.col("parents").list.first(), "sha256").head(SAMPLE_COUNT)
    objects = dataset.objects
    if objects["class"].n_unique() > 1:
        objects = objects.with_columns(label="class")
    for image in samples.iter_rows(named=True):
        boxes = objects.filter(pl.col("image_id") == image["image_id"])
        caption = str(image.get("method") or image.get("scene") or Path(image["path"]).name)
        yield caption, encode_jpeg(render_thumbnail(get_pixel_path(image), [(boxes, GROUND_TRUTH_COLOR)]))


def build_leak_thumbnails(leaks: pl.DataFrame, datasets: Iterable[Dataset] = ()) -> pl.DataFrame:
    """Returns a sample of `leaks` with thumbnails of both images: blocking leaks first, and alternating in kind.

    An image that has an 8-bit copy in `datasets` is rendered from that copy.
    """
    index_in_kind = pl.int_range(pl.len()).over("stops", "kind", "train_dataset", "eval_dataset")
    samples = leaks.sort(~pl.col("stops"), index_in_kind, maintain_order=True).head(MAX_LEAK_PAIR_COUNT)
    converted_paths: dict[str, str] = {}
    for dataset in datasets:
        converted_paths.update(dataset.images["path", "converted_path"].drop_nulls().rows())
    for role in ("train", "eval"):
        jpegs = [encode_jpeg(render_thumbnail(path)) for path in samples[f"{role}_path"].replace(converted_paths)]
        samples = samples.with_columns(pl.Series(f"{role}_jpeg", jpegs, pl.Binary))
    return samples


def sample_boxes(datasets: Mapping[str, Dataset]) -> pl.DataFrame:
    """Returns a random sample of at most `MAX_BOX_COUNT` bounding boxes from each of `datasets`."""
    tables = []
    for name, dataset in datasets.items():
        boxes = dataset.objects.sample(min(MAX_BOX_COUNT, dataset.objects.height), seed=0)
        tables.append(boxes.select(pl.repeat(name, pl.len(), dtype=pl.String).alias("dataset"), "class", *CXCYWH))
    return pl.concat(tables)
