"""Scores on subsets of the evaluation images."""

from collections.abc import Iterator

import polars as pl

from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.report.blocks import Block, Plot, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_mean_sd
from synthtrial.report.plots import Mark, create_row_panels, draw_marks

MAX_PANEL_COUNT = 12


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the mAP50 in each of the conditions in `data`."""
    if not data.has_rows("conditions"):
        return
    title_suffix = pl.when("diagnostic").then(pl.lit(", diagnostic")).otherwise(pl.lit(""))
    scores = (
        data.get_table("conditions")
        .filter(IS_PRIMARY_METRIC)
        .group_by("detector", "regime", "seed", "condition", "images", "diagnostic", maintain_order=True)
        .agg(pl.mean("value"))  # over folds
        .with_columns(title=pl.format("{} (n = {}{})", "condition", "images", title_suffix))
    )
    text = "Subsets are small and may overlap, so they get no confidence intervals. They are exploratory only."
    if scores["diagnostic"].any():
        text += " Those marked diagnostic contain validation images, and are not held-out scores."
    yield Text(text)
    for detector in data.detectors:
        yield _plot_conditions(data, detector, scores)
    yield _build_table(scores)


def _plot_conditions(data: ReportData, detector: str, scores: pl.DataFrame) -> Plot:
    titles = scores["title"].unique(maintain_order=True).to_list()[:MAX_PANEL_COUNT]
    regimes = data.list_regimes(detector)
    figure, panels = create_row_panels(regimes, titles)
    for panel, title in zip(panels, titles, strict=True):
        rows = scores.filter(detector=detector, title=title)
        marks = [Mark(data.get_color(regime), rows.filter(regime=regime)["value"].to_list()) for regime in regimes]
        draw_marks(panel, marks, "mAP50")
        panel.set_xlim(-0.04, 1.04)
    caption = f"mAP50 of “{detector}” in each condition, of n images: seeds and their mean."
    return Plot(f"conditions-{detector}", caption, figure)


def _build_table(scores: pl.DataFrame) -> Table:
    groups = scores.group_by("title", "detector", "regime", maintain_order=True)
    means = groups.agg(mean=pl.mean("value"), sd=pl.std("value"))
    rows = [[*keys, format_mean_sd(mean, sd)] for *keys, mean, sd in means.iter_rows()]
    header = ["Condition", "Detector", "Regime", "mAP50"]
    caption = "mAP50 by condition, as mean ± sample SD over seeds."
    return Table("conditions", caption, header, rows, scores.drop("title"), collapsed_title="mAP50 by condition")
