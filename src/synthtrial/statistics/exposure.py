"""Counts how often a run samples each training image.

At an equal number of steps, concatenating a few real images with many synthetic ones under-samples the real images.
"""

import json
from typing import NamedTuple

import polars as pl

from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design, RunName
from synthtrial.study.regimes import Stage

VIEWS_SCHEMA = pl.Schema({"sha256": pl.String, "source": pl.String, "views": pl.Float64})
MAX_VIEW_RATIO = 3.5  # An even mix halves the views, and a sampling weight of 30% cuts them to a third.
MIN_VIEW_FRACTION = 0.25  # Images with this fraction of all views are not under-sampled, however few the views are.


class UnequalExposure(NamedTuple):
    """Describes images that both regimes of a contrast train on, and that one of them under-samples."""

    source: str  # the dataset that holds the images
    regime: str  # the regime that under-samples them
    other_regime: str
    views_per_image: float
    other_views_per_image: float
    view_fraction: float  # of all views in `regime`


def count_views(design: Design, dataset_store: DatasetStore, runs: pl.DataFrame, run: RunName) -> pl.DataFrame:
    """Returns the expected number of times that `run` of `design` sampled each image, with `VIEWS_SCHEMA`.

    The counts are sums over the run's stages, from its records in the table `runs` and its datasets in `dataset_store`.
    The table is empty if the trainer does not record `images_seen`.
    """
    (records_json,) = runs.filter(pl.col(key).eq_missing(value) for key, value in run._asdict().items())["records"]
    tables = [pl.DataFrame(schema=VIEWS_SCHEMA)]
    for stage, record in zip(design.runs[run].stages, json.loads(records_json or "[]"), strict=False):
        if record.get("images_seen"):
            tables.append(_count_stage_views(stage, record, dataset_store))
    views = pl.concat(tables).group_by("sha256", maintain_order=True)
    return views.agg(pl.col("source").first(), pl.col("views").sum())


def _count_stage_views(stage: Stage, record: dict[str, int], dataset_store: DatasetStore) -> pl.DataFrame:
    tables = []
    for reference in stage.train:
        if stage.mix:
            views = record["images_seen"] * stage.mix[reference] / pl.len()
        else:
            views = pl.lit(record["images_seen"] / record["images"])
        images = dataset_store[reference].images
        tables.append(images.select("sha256", "image_id", source=pl.lit(reference.declared), views=views))
    table = pl.concat(tables)
    if not stage.mix:
        table = table.unique("image_id", keep="first")
    return table.select(*VIEWS_SCHEMA)


def find_unequal_exposure(
    pair: tuple[str, str], regime_views: pl.DataFrame, baseline_views: pl.DataFrame
) -> UnequalExposure | None:
    """Returns the first shared dataset that the regime or the baseline in `pair` under-samples, if there is one.

    `regime_views` and `baseline_views` are results of `count_views`. A dataset is under-sampled if it has far fewer
    views than in the other regime, and is a small fraction of all views.
    """
    all_views = (regime_views, baseline_views)
    shared_images = regime_views.join(baseline_views, on="sha256", maintain_order="left")
    for (source,), images in shared_images.partition_by("source", as_dict=True).items():
        view_counts = images["views", "views_right"].to_numpy().sum(axis=0).tolist()
        low_index = 0 if view_counts[0] <= view_counts[1] else 1
        high_index = 1 - low_index
        if view_counts[high_index] <= MAX_VIEW_RATIO * view_counts[low_index]:
            continue
        view_fraction = view_counts[low_index] / float(all_views[low_index]["views"].sum())
        if view_fraction < MIN_VIEW_FRACTION:
            return UnequalExposure(
                source=source,
                regime=pair[low_index],
                other_regime=pair[high_index],
                views_per_image=view_counts[low_index] / images.height,
                other_views_per_image=view_counts[high_index] / images.height,
                view_fraction=view_fraction,
            )
    return None


def format_unequal_exposure(exposure: UnequalExposure) -> str:
    """Returns the message of the confound `exposure`."""
    return (
        f"“{exposure.regime}” under-samples “{exposure.source}”: it sees each image "
        f"{_format_views(exposure.views_per_image)} times, against {_format_views(exposure.other_views_per_image)} in "
        f"“{exposure.other_regime}”, since they are {exposure.view_fraction:.0%} of its training samples. This, rather "
        "than the other images, may cause the difference. Set the sampling weights with `mix`."
    )


def _format_views(view_count: float) -> str:
    return f"{view_count:,.1f}" if view_count < 10 else f"{view_count:,.0f}"
