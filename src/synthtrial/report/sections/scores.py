"""Each regime's scores on the test sets."""

from collections.abc import Iterator
from itertools import product

import polars as pl

from synthtrial.evaluation.detections import IS_PRIMARY_METRIC, OPERATING_CONFIDENCE
from synthtrial.report.blocks import Block, Plot, Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import (
    CI_LABEL,
    CI_NAME,
    METRIC_NAMES,
    format_interval,
    format_mean_sd,
    format_number,
    format_score,
)
from synthtrial.report.plots import Mark, create_row_panels, draw_marks, draw_reference_line
from synthtrial.study.model import TRAINING_EVAL_SET

PLOTTED_METRICS = ("map50_95", "precision", "recall")


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the mAP50 of each regime in `data`, and then its other metrics."""
    if not data.detectors:
        return
    for detector in data.detectors:
        yield _plot_map50(data, detector)
    yield _build_map50_table(data)
    for detector in data.detectors:
        yield _plot_other_metrics(data, detector)
        yield _build_metrics_table(data, detector)


def _plot_map50(data: ReportData, detector: str) -> Plot:
    regimes = data.list_regimes(detector)
    figure, panels = create_row_panels(regimes, data.test_sets)
    for panel, eval_set in zip(panels, data.test_sets, strict=True):
        marks = []
        for regime in regimes:
            score = data.get_score(detector, regime, eval_set)
            marks.append(Mark.from_intervals(data.get_color(regime), score) if score else None)
        baseline_score = data.get_score(detector, data.study["baseline"], eval_set)
        if baseline_score:
            draw_reference_line(panel, baseline_score.mean)
        draw_marks(panel, marks, "mAP50")
    caption = (
        f"mAP50 of “{detector}”. Dots are seeds. The thin line is the {CI_NAME} over seeds and test images, the thick "
        "line the bootstrap over seeds alone, and a dashed line the baseline's mean."
    )
    return Plot(f"scores-{detector}", caption, figure)


def _build_map50_table(data: ReportData) -> Table:
    scores = data.select_regime_rows("intervals").filter(IS_PRIMARY_METRIC, pl.col("eval_set") != TRAINING_EVAL_SET)
    rows = []
    for row in scores.iter_rows(named=True):
        seed_scores = data.get_seed_scores(row["detector"], row["regime"], row["eval_set"])
        rows.append(
            [
                row["detector"],
                row["regime"],
                row["eval_set"],
                format_mean_sd(row["mean"], row["sd"]),
                format_interval(row["low"], row["high"]),
                format_interval(row["seed_low"], row["seed_high"]),
                ", ".join(map(format_number, seed_scores.values())),
            ]
        )
    header = ["Detector", "Regime", "Test set", "mAP50", CI_LABEL, "Seed bootstrap", "Each seed"]
    caption = "mAP50 as mean ± sample SD over seeds. A single seed gets no confidence interval."
    return Table("scores", caption, header, rows, scores)


def _plot_other_metrics(data: ReportData, detector: str) -> Plot:
    regimes = data.list_regimes(detector)
    test_set = data.primary_test_set
    figure, panels = create_row_panels(regimes, [""] * len(PLOTTED_METRICS))
    for panel, metric in zip(panels, PLOTTED_METRICS, strict=True):
        scores = {regime: data.get_score(detector, regime, test_set, metric) for regime in regimes}
        marks = [Mark.from_sd(data.get_color(regime), score) for regime, score in scores.items()]
        draw_marks(panel, marks, METRIC_NAMES[metric])
    title = f"Other metrics of “{detector}” on “{test_set}”"
    caption = f"{title}. Seeds, mean and one sample SD; precision and recall at confidence {OPERATING_CONFIDENCE}."
    return Plot(f"metrics-{detector}", caption, figure, collapsed_title=title)


def _build_metrics_table(data: ReportData, detector: str) -> Table:
    rows = []
    for regime, eval_set in product(data.list_regimes(detector), (*data.test_sets, TRAINING_EVAL_SET)):
        if data.get_score(detector, regime, eval_set):
            scores = [data.get_score(detector, regime, eval_set, metric) for metric in METRIC_NAMES]
            rows.append([regime, eval_set, *map(format_score, scores)])
    title = f"All metrics of “{detector}”"
    caption = (
        f"{title}. Mean ± sample SD over seeds; precision and recall at confidence {OPERATING_CONFIDENCE}. The set "
        f"“{TRAINING_EVAL_SET}” is the regime's training set."
    )
    header = ["Regime", "Set", *METRIC_NAMES.values()]
    intervals = data.select_rows("intervals", {"detector": detector, "class": "all"})
    return Table(f"metrics-{detector}", caption, header, rows, intervals, collapsed_title=title)
