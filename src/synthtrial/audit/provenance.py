"""Describes a dataset's content and provenance: an inventory, counts, duplicates and distinct source images."""

from collections.abc import Iterator

import polars as pl

from synthtrial.core.columns import get_column
from synthtrial.core.errors import format_list
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding

MAX_STRATUM_COUNT = 50
COUNTS_SCHEMA = pl.Schema(
    {
        "dataset": pl.String,
        "by": pl.String,
        "value": pl.String,
        "class": pl.String,
        "images": pl.Int64,
        "boxes": pl.Int64,
    }
)
MEASURES_SCHEMA = pl.Schema({"dataset": pl.String, "measure": pl.String, "value": pl.Float64})


def build_inventory(name: str, dataset: Dataset) -> pl.DataFrame:
    """Returns one row per image of `dataset`, under `name`. As a CSV file, it is a valid `manifest`."""
    box_counts = dataset.objects.group_by("image_id").len("boxes")
    return (
        dataset.images.select("image_id", "path", "sha256", "width", "height", "split", "group", "unit")
        .join(box_counts, on="image_id", how="left", maintain_order="left")
        .select(pl.lit(name).alias("dataset"), pl.exclude("boxes"), pl.col("boxes").fill_null(0).cast(pl.Int64))
    )


def find_strata(dataset: Dataset) -> list[str]:
    """Returns the metadata columns of `dataset` that have few enough distinct values to stratify its images."""
    max_value_count = min(MAX_STRATUM_COUNT, max(len(dataset) // 2, 2))
    columns = {name: get_column(dataset.images, name) for name in dataset.metadata_columns}
    return [
        name
        for name, column in columns.items()
        if not column.dtype.is_nested() and 0 < column.drop_nulls().n_unique() <= max_value_count
    ]


def count_images_and_boxes(name: str, dataset: Dataset) -> pl.DataFrame:
    """Returns the counts of `dataset` in total, by split and by each stratum, under `name`.

    A null `class` stands for all classes together.
    """
    grouping_columns = find_strata(dataset)
    if dataset.splits:
        grouping_columns.insert(0, "split")
    image_count = pl.col("image_id").n_unique()
    tables = []
    for column in [None, *grouping_columns]:
        values = get_column(dataset.images, column).cast(pl.String) if column else pl.lit("all")
        images = dataset.images.select("image_id", value=values)
        rows = images.join(dataset.objects.select("image_id", "class"), on="image_id", how="left")
        totals = rows.group_by("value").agg(images=image_count, boxes=pl.col("class").count())
        by_class = rows.drop_nulls("class").group_by("value", "class").agg(images=image_count, boxes=pl.len())
        table = pl.concat([totals, by_class], how="diagonal").sort("value", "class")
        table = table.with_columns(dataset=pl.lit(name), by=pl.lit(column or "all"))
        tables.append(table.select(*COUNTS_SCHEMA).cast(COUNTS_SCHEMA))
    return pl.concat(tables)


def find_duplicates(name: str, dataset: Dataset) -> pl.DataFrame:
    """Returns the exact duplicates in `dataset`, under `name`, and whether all copies have the same labels."""
    images = dataset.images.filter(pl.col("sha256").is_duplicated()).select("sha256", "image_id", "path", "split")
    box_text = pl.concat_str("class", pl.col("cx", "cy", "w", "h").round(4), separator=" ")
    labels = dataset.with_images(images).objects.group_by("image_id").agg(labels=box_text.sort().str.join(";"))
    has_same_labels = pl.col("labels").n_unique().over("sha256") == 1
    return (
        images.join(labels, on="image_id", how="left", maintain_order="left")
        .select(pl.lit(name).alias("dataset"), *images.columns, same_labels=has_same_labels)
        .sort("sha256", "image_id")
    )


def compute_measures(name: str, dataset: Dataset) -> pl.DataFrame:
    """Returns the totals of `dataset`, under `name`. Derived images and copies do not add to `source_objects`."""
    images = dataset.images
    values = {
        "images": images.height,
        "distinct_images": images["sha256"].n_unique(),
        "source_objects": get_source_keys(dataset).n_unique(),
        "units": images["unit"].n_unique(),
        "boxes": dataset.objects.height,
        "crowd_regions": dataset.boxes.height - dataset.objects.height,
    }
    rows = [(name, measure, float(value)) for measure, value in values.items()]
    return pl.DataFrame(rows, schema=MEASURES_SCHEMA, orient="row")


def get_source_keys(dataset: Dataset) -> pl.Series:
    """Returns, for each image of `dataset`, a key of the source image that it shows."""
    return dataset.images.select(pl.coalesce("copy_of", pl.col("parents").list.first())).to_series()


def check_provenance(name: str, dataset: Dataset) -> list[Finding]:
    """Returns the findings for `name` on duplicates and shared source images in `dataset`.

    The reader itself reports differences from a manifest, and a missing license or source.
    """
    findings = list(_check_duplicates(name, dataset))
    distinct_count = dataset.images["sha256"].n_unique()
    source_count = get_source_keys(dataset).n_unique()
    if source_count < distinct_count:
        message = (
            f"its {distinct_count} distinct images derive from only {source_count} source images, so they are not "
            "independent samples."
        )
        findings.append(Finding("note", "few_sources", None, None, message, dataset=name))
    return findings


def _check_duplicates(name: str, dataset: Dataset) -> Iterator[Finding]:
    duplicates = find_duplicates(name, dataset)
    groups = duplicates.group_by("sha256", maintain_order=True).agg("path", pl.col("same_labels").first())
    for _, paths, has_same_labels in groups.iter_rows():
        kind = "duplicate" if has_same_labels else "duplicate_labels_differ"
        label_note = "" if has_same_labels else ", with different labels"
        message = f"is an exact duplicate of {format_list(paths[1:], 3)}{label_note}. `exclude` the copies."
        yield Finding("warning", kind, paths[0], None, message, dataset=name)
