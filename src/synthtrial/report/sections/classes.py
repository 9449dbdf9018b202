"""Results for each class, with the number of test images and bounding boxes that they rest on."""

from collections.abc import Iterator

import polars as pl

from synthtrial.report.blocks import Block, Plot, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import CI_LABEL, format_count, format_interval, format_mean_sd, quote_names
from synthtrial.report.plots import Mark, create_row_panels, draw_marks, draw_reference_line
from synthtrial.statistics.bootstrap import MIN_UNIT_COUNT
from synthtrial.summary.tables import Row

MAX_PANEL_COUNT = 12


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the AP50 of each class in `data`, if there are several classes."""
    if len(data.study["classes"]) < 2 or not data.detectors:
        return
    test_set = data.primary_test_set
    support = data.select_rows("support", {"role": "test"}).select("class", "images", "boxes", eval_set="name")
    scores = (
        data.select_regime_rows("intervals")
        .filter(pl.col("metric") == "map50", pl.col("class") != "all")
        .join(support, on=["eval_set", "class"], maintain_order="left")
        .with_columns(too_rare=pl.col("n_groups") < MIN_UNIT_COUNT)
    )
    present_classes = scores.filter(eval_set=test_set).unique("class", maintain_order=True)
    rare_classes = present_classes.filter("too_rare")["class"].to_list()
    if rare_classes:
        scope = " of the folds that have them" if data.study["folds"] else ""
        yield Text(
            f"Rare classes, in fewer than {MIN_UNIT_COUNT} independent groups of “{test_set}”: "
            f"{quote_names(rare_classes)}. They count in the mAP{scope}, and no verdict rests on them."
        )
    absent_classes = [name for name in data.study["classes"] if name not in present_classes["class"]]
    if absent_classes:
        yield Text(f"Absent from “{test_set}”, and excluded from its mAP: {quote_names(absent_classes)}.")
    frequent_classes = present_classes.sort("boxes", descending=True, maintain_order=True).head(MAX_PANEL_COUNT)
    for detector in data.detectors:
        yield _plot_classes(data, detector, frequent_classes.rows(named=True))
    yield _build_table(scores)


def _format_title(row: Row) -> str:
    suffix = ", rare" if row["too_rare"] else ""
    return f"{row['class']} (n = {row['boxes']}{suffix})"


def _plot_classes(data: ReportData, detector: str, class_rows: list[Row]) -> Plot:
    test_set = data.primary_test_set
    regimes = data.list_regimes(detector)
    titles = [_format_title(row) for row in class_rows]
    figure, panels = create_row_panels(regimes, titles, max_column_count=2 if len(titles) == 4 else 3)
    for panel, row in zip(panels, class_rows, strict=True):
        scores = {regime: data.get_score(detector, regime, test_set, class_name=row["class"]) for regime in regimes}
        baseline_score = scores.get(data.study["baseline"])
        if baseline_score:
            draw_reference_line(panel, baseline_score.mean)
        draw_marks(panel, [Mark.from_sd(data.get_color(regime), score) for regime, score in scores.items()], "AP50")
        panel.set_xlim(-0.04, 1.04)
    caption = (
        f"AP50 of “{detector}” on “{test_set}” by class, with n bounding boxes: seeds, mean and one sample SD. A "
        "dashed line is the baseline."
    )
    return Plot(f"classes-{detector}", caption, figure)


def _build_table(scores: pl.DataFrame) -> Table:
    rows = [
        [
            row["detector"],
            row["regime"],
            row["eval_set"],
            row["class"],
            format_count(row["images"]),
            format_count(row["boxes"]),
            format_mean_sd(row["mean"], row["sd"]),
            "too rare to estimate" if row["too_rare"] else format_interval(row["low"], row["high"]),
        ]
        for row in scores.iter_rows(named=True)
    ]
    header = ["Detector", "Regime", "Test set", "Class", "Images", "Boxes", "AP50", CI_LABEL]
    caption = "AP50 by class, as mean ± sample SD over seeds."
    return Table("classes", caption, header, rows, scores, collapsed_title="AP50 by class")
