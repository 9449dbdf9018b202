"""Where in the image the detectors predict their bounding boxes."""

from collections.abc import Iterator

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.evaluation.detections import CONFIDENCE_FLOOR
from synthtrial.evaluation.matching import IOU_THRESHOLDS
from synthtrial.report.blocks import Block, Table
from synthtrial.report.data import ReportData, label_seeds_with_folds
from synthtrial.report.formatting import format_count, format_number, format_percent

KEY_COLUMNS = ["detector", "regime", "seed", "eval_set"]
KEY_HEADER = ["Detector", "Regime", "Seed", "Test set"]
MEASURE_TITLES = {f"top_{name}_sd": f"SD of {name}" for name in CXCYWH} | {
    "top_distance_median": "Median distance",
    "top_iou_median": "Median IoU",
    "recall": "Recall",
    "constant_recall": "Constant box's recall",
}


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the tables that show whether a detector in `data` predicts the same box for every image."""
    if data.has_rows("geometry") and data.detectors:
        yield _build_prediction_table(data)
        yield _build_recall_table(data)


def _build_prediction_table(data: ReportData) -> Table:
    geometry = label_seeds_with_folds(data.select_regime_rows("geometry"))
    measures = geometry.pivot("measure", index=KEY_COLUMNS, values="value")
    rows = [
        [
            *(str(row[column]) for column in KEY_COLUMNS),
            format_percent(row["images_with_prediction"]),
            *(format_number(row[measure]) for measure in MEASURE_TITLES),
        ]
        for row in measures.iter_rows(named=True)
    ]
    title = "Does the detector predict the same box for every image?"
    caption = (
        "Each image's most confident bounding box: its SD, and its distance to and IoU with the constant box. Recall "
        f"is by one-to-one matching at IoU {IOU_THRESHOLDS[0]:g} and confidence {CONFIDENCE_FLOOR}."
    )
    header = [*KEY_HEADER, "Images with a box", *MEASURE_TITLES.values()]
    return Table("prediction-geometry", caption, header, rows, measures, collapsed_title=title)


def _build_recall_table(data: ReportData) -> Table:
    bins = label_seeds_with_folds(data.select_regime_rows("recall_bins").filter(by="centre_distance"))
    edges = bins.select("low", "high").unique(maintain_order=True).rows()
    bins_by_run = bins.group_by(KEY_COLUMNS, maintain_order=True).agg(pl.col("recall", "found", "objects"))
    rows = []
    for *keys, recalls, true_positive_counts, object_counts in bins_by_run.iter_rows():
        rows.append([*map(str, keys), *map(_format_recall, recalls, true_positive_counts, object_counts)])
    title = "Recall by an object's distance from the image's center"
    caption = f"{title}, at IoU {IOU_THRESHOLDS[0]:g} and confidence {CONFIDENCE_FLOOR}."
    header = [*KEY_HEADER, *(f"[{low:g}, {high:g})" for low, high in edges)]
    return Table("recall-by-distance", caption, header, rows, bins, collapsed_title=title)


def _format_recall(recall: float | None, true_positive_count: int, object_count: int) -> str:
    return f"{format_number(recall)} ({format_count(true_positive_count)} of {format_count(object_count)})"
