"""The test images on which a regime is correct and its baseline is not, or the reverse."""

from collections.abc import Iterator

import polars as pl

from synthtrial.evaluation.detections import OPERATING_CONFIDENCE
from synthtrial.evaluation.matching import IOU_THRESHOLDS
from synthtrial.report.blocks import Block, Plot, Table
from synthtrial.report.data import ReportData
from synthtrial.report.plots import create_image_grid

CHANGE_LABELS = {"fixed": "Fixed", "regressed": "Regressed", "both_wrong": "Both wrong", "both_right": "Both correct"}
CONTRAST_COLUMNS = ("detector", "regime", "baseline", "eval_set")


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the counts of fixed and regressed images for each contrast in `data`, and galleries of examples."""
    if not data.has_rows("changes"):
        return
    yield _build_table(data.get_table("changes"))
    if not data.has_rows("gallery"):
        return
    galleries = data.get_table("gallery").partition_by("detector", "regime", "baseline", "seed", as_dict=True)
    for index, ((detector, regime, baseline, seed), rows) in enumerate(galleries.items()):
        images = []
        for row in rows.iter_rows(named=True):
            label = CHANGE_LABELS[row["change"]]
            images.append((f"{label}\n{baseline}", row["baseline_jpeg"]))
            images.append((f"{label}\n{regime}", row["jpeg"]))
        title = f"“{baseline}” beside “{regime}”, with “{detector}” and seed {seed}"
        yield Plot(
            f"gallery-{detector}-{regime}-{baseline}",
            f"{title}. Ground truth is cyan, and predictions are orange.",
            create_image_grid(images),
            is_photographic=True,
            collapsed_title=title if index > 0 else None,
        )


def _build_table(changes: pl.DataFrame) -> Table:
    counts_by_seed = changes.group_by(*CONTRAST_COLUMNS, "seed", maintain_order=True).agg(pl.sum(*CHANGE_LABELS))
    value_lists = pl.col("seed", *CHANGE_LABELS).cast(pl.String).str.join(", ")
    cells = counts_by_seed.group_by(*CONTRAST_COLUMNS, maintain_order=True).agg(value_lists)
    caption = (
        "Test images that change between a baseline and a regime, for each seed. An image is correct if it has no "
        f"false negative and no false positive, at confidence {OPERATING_CONFIDENCE} and IoU {IOU_THRESHOLDS[0]:g}."
    )
    header = ["Detector", "Regime", "Baseline", "Test set", "Seeds", *CHANGE_LABELS.values()]
    return Table("changes", caption, header, cells.rows(), changes)
