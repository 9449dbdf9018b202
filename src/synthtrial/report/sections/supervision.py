"""The agreement of one set of labels with reference labels of the same images."""

from collections.abc import Iterator

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.report.blocks import Block, Plot, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_count, format_mean_sd, format_number, format_percent
from synthtrial.report.plots import PALETTE, add_legend, create_panel_grid

Measures = dict[str, float]
# By label: the measure that is counted, and the measure that is its total.
AGREEMENT_MEASURES = {
    "Images with a match at IoU ≥ 0.50": ("images_matched_50", "images"),
    "Images with a match at IoU ≥ 0.75": ("images_matched_75", "images"),
    "Objects matched at IoU ≥ 0.50": ("instances_matched_50", "instances"),
    "Objects matched at IoU ≥ 0.75": ("instances_matched_75", "instances"),
    "Objects omitted, at least": ("omitted_min", "instances"),
}
REFERENCE_LABEL_COLOR = PALETTE[0]
DATASET_LABEL_COLOR = PALETTE[4]


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields a sentence, a figure and a table for each pair of the study's `supervision` in `data`."""
    if not data.has_rows("audit/supervision"):
        return
    tables = data.get_table("audit/supervision").partition_by("dataset", "reference", as_dict=True)
    for (dataset, reference), table in tables.items():
        measures = dict(table.select("measure", "value").iter_rows())
        yield Text(
            f"The labels of “{dataset}” match an object of “{reference}” in "
            f"{format_count(measures['images_matched_50'])} of {format_count(measures['images'])} images, and omit at "
            f"least {format_count(measures['omitted_min'])} of its {format_count(measures['instances'])} objects "
            f"({format_percent(measures['omitted_fraction'])})."
        )
        yield _plot_agreement(dataset, reference, measures)
        yield _build_table(dataset, reference, measures, table)


def _build_table(dataset: str, reference: str, measures: Measures, table: pl.DataFrame) -> Table:
    rows = []
    for label, (count_name, total_name) in AGREEMENT_MEASURES.items():
        count = measures[count_name]
        total = measures[total_name]
        rows.append([label, f"{format_count(count)} of {format_count(total)} ({format_percent(count / total)})"])
    for statistic in ("mean", "median"):
        rows.append([f"Best IoU in an image, {statistic}", format_number(measures[f"best_iou_{statistic}"])])
    for name, prefix in ((reference, ""), (dataset, "dataset_")):
        for coordinate in CXCYWH:
            mean_sd = format_mean_sd(measures[f"{prefix}{coordinate}_mean"], measures[f"{prefix}{coordinate}_sd"])
            median = format_number(measures[f"{prefix}{coordinate}_median"])
            rows.append([f"{coordinate} of “{name}”", f"{mean_sd}, median {median}"])
    title = f"All measures of “{dataset}” against “{reference}”"
    caption = f"{title}. Coordinates are mean ± sample SD, as fractions of the image."
    header = ["Measure", "Value"]
    return Table(f"supervision-{dataset}-{reference}", caption, header, rows, table, collapsed_title=title)


def _plot_agreement(dataset: str, reference: str, measures: Measures) -> Plot:
    figure, (agreement_panel, geometry_panel) = create_panel_grid(2, 2.4)
    fractions = [measures[count_name] / measures[total_name] for count_name, total_name in AGREEMENT_MEASURES.values()]
    percentages = [100 * fraction for fraction in fractions]
    bar_colors = ["#555555"] * 4 + [DATASET_LABEL_COLOR]
    bars = agreement_panel.barh(list(AGREEMENT_MEASURES), percentages, 0.6, color=bar_colors)
    agreement_panel.bar_label(bars, [format_percent(fraction) for fraction in fractions], padding=3)
    agreement_panel.set(xlim=(0, 130), xticks=[0, 50, 100], xlabel="Percent", title="(a) Agreement")
    agreement_panel.invert_yaxis()
    colors = {reference: REFERENCE_LABEL_COLOR, dataset: DATASET_LABEL_COLOR}
    for name, prefix, offset in ((reference, "", -0.12), (dataset, "dataset_", 0.12)):
        if measures[f"{prefix}cx_mean"] is not None:
            positions = [index + offset for index in range(len(CXCYWH))]
            means = [measures[f"{prefix}{coordinate}_mean"] or 0 for coordinate in CXCYWH]
            sds = [measures[f"{prefix}{coordinate}_sd"] or 0 for coordinate in CXCYWH]
            geometry_panel.errorbar(positions, means, sds, fmt="o", color=colors[name], capsize=3)
    geometry_panel.set_xticks(range(len(CXCYWH)), CXCYWH)
    geometry_panel.set(ylim=(0, 1), ylabel="Fraction of the image", title="(b) Box geometry")
    add_legend(figure, colors)
    caption = f"The labels of “{dataset}” against those of “{reference}”. Bars in (b) are one sample SD."
    return Plot(f"supervision-{dataset}-{reference}", caption, figure)
