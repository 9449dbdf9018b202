"""The mAP50 lost to each type of detection error, and recall by object size."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from synthtrial.analyses.geometry import SIZE_EDGES
from synthtrial.core.errors import format_list
from synthtrial.evaluation.detections import OPERATING_CONFIDENCE
from synthtrial.report.blocks import Block, Plot, Table, Text
from synthtrial.report.data import ReportData, compute_seed_means
from synthtrial.report.formatting import NOT_AVAILABLE, format_number
from synthtrial.report.plots import Mark, create_row_panels, draw_marks, draw_reference_line
from synthtrial.summary.tables import PairedValues, SeedValues, compute_mean, filter_rows

RegimeValues = dict[str, SeedValues]


class ErrorType(NamedTuple):
    """The names of one `kind` of errors.parquet. Users' scripts depend on `csv_column`."""

    title: str
    csv_column: str


ERROR_TYPES = {
    "wrong_class": ErrorType("Classification errors", "Wrong class"),
    "localisation": ErrorType("Localization errors", "Poor localisation"),
    "duplicate": ErrorType("Duplicate detections", "Duplicates"),
    "background": ErrorType("Background false positives", "Background alarms"),
    "missed": ErrorType("False negatives", "Misses"),
}
SIZE_LABELS = ("Small", "Medium", "Large")


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the error breakdown of each detector in `data`, on the primary test set."""
    if not data.has_rows("errors"):
        return
    for detector in data.detectors:
        selection = {"detector": detector, "eval_set": data.primary_test_set}
        errors = filter_rows(data.select_regime_rows("errors"), selection)
        losses = {}
        for kind, error_type in ERROR_TYPES.items():
            if kind != "wrong_class" or len(data.study["classes"]) > 1:
                losses[error_type] = _group_by_regime(errors.filter(kind=kind), "map50_lost")
        largest_losses = _describe_largest_losses(losses, data.list_regimes(detector))
        if largest_losses:
            yield Text(f"On “{data.primary_test_set}”, “{detector}” loses the most mAP50 to {largest_losses}.")
        yield _plot_losses(data, detector, losses, max_loss=float(errors["map50_lost"].to_numpy().max()))
        yield _build_table(data, detector, losses, data.select_rows("recall_bins", selection | {"by": "size"}))


def _group_by_regime(table: pl.DataFrame, column: str) -> RegimeValues:
    groups = table.drop_nulls(column).partition_by("regime", as_dict=True)
    return {regime: compute_seed_means(rows, column) for (regime,), rows in groups.items()}


def _describe_largest_losses(losses: dict[ErrorType, RegimeValues], regimes: list[str]) -> str:
    regimes_by_error_type = defaultdict(list)
    for regime in regimes:
        totals = {error_type: sum(values[regime].values()) for error_type, values in losses.items()}
        if any(totals.values()):
            regimes_by_error_type[max(totals, key=totals.__getitem__)].append(f"“{regime}”")
    phrases = []
    for error_type, names in regimes_by_error_type.items():
        scope = "in every regime" if 1 < len(names) == len(regimes) else f"with {format_list(names)}"
        phrases.append(f"{error_type.title.lower()} {scope}")
    return "; and to ".join(phrases)


def _plot_losses(data: ReportData, detector: str, losses: dict[ErrorType, RegimeValues], max_loss: float) -> Plot:
    regimes = data.list_regimes(detector)
    baseline = data.study["baseline"]
    titles = [error_type.title for error_type in losses]
    figure, panels = create_row_panels(regimes, titles, max_column_count=2 if len(titles) == 4 else 3)
    axis_length = max(max_loss, 0.01)
    for panel, values in zip(panels, losses.values(), strict=True):
        if baseline in values:
            draw_reference_line(panel, compute_mean(values[baseline]))
        marks = [Mark(data.get_color(regime), list(values[regime].values())) for regime in regimes]
        draw_marks(panel, marks, "mAP50 lost")
        panel.set_xlim(-0.06 * axis_length, 1.08 * axis_length)
    caption = (
        f"The mAP50 that “{detector}” would regain if one type of error were fixed. A dashed line is the baseline."
    )
    return Plot(f"errors-{detector}", caption, figure)


def _build_table(
    data: ReportData, detector: str, losses: dict[ErrorType, RegimeValues], size_bins: pl.DataFrame
) -> Table:
    recalls = {}
    for label, rows in zip(SIZE_LABELS, size_bins.partition_by("low"), strict=True):
        object_count = rows.unique("fold", keep="first")["objects"].sum()
        if object_count:
            recalls[f"{label} objects, recall (n = {object_count})"] = _group_by_regime(rows, "recall")
    columns = [*losses.values(), *recalls.values()]
    cells = [
        [regime, *(_format_cell(values, regime, data.study["baseline"]) for values in columns)]
        for regime in data.list_regimes(detector)
    ]
    caption = (
        f"mAP50 lost by “{detector}”, and recall at confidence {OPERATING_CONFIDENCE}, as means over seeds. The "
        f"seed-paired difference from the baseline is in parentheses. Small objects are under {SIZE_EDGES[1]:.0%} of "
        f"the image's side, and large ones over {SIZE_EDGES[2]:.0%}."
    )
    header = ["Regime", *(error_type.title for error_type in losses), *recalls]
    csv_header = ["Regime", *(error_type.csv_column for error_type in losses), *recalls]
    return Table(f"errors-{detector}", caption, header, cells, csv_header=csv_header)


def _format_cell(values: RegimeValues, regime: str, baseline: str | None) -> str:
    if regime not in values:
        return NOT_AVAILABLE
    text = format_number(compute_mean(values[regime]))
    if baseline is None or baseline == regime:
        return text
    differences = PairedValues.from_seed_values(values[regime], values.get(baseline, {})).differences
    return f"{text} ({format_number(compute_mean(differences), signed=True)})" if differences else text
