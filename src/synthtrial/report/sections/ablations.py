"""Which subsets of the synthetic set help, hurt or can be removed."""

from collections.abc import Iterator

from synthtrial.core.errors import format_quantity, join_with_and
from synthtrial.report.blocks import Block, Plot, Statement, Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import CI_NAME, describe_estimate, format_count, format_estimate
from synthtrial.report.plots import Mark, create_row_panels, draw_margin, draw_marks, get_palette_color
from synthtrial.report.sections.power import describe_power_analysis
from synthtrial.report.verdicts import VERDICT_TONES, format_verdict
from synthtrial.summary.model import SIGNIFICANT_VERDICTS, AblationSummary, Estimate, SubsetEffect, Summary


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the results of the experiment `ablate` in `data`."""
    yield from build_statements(data.summary)
    for ablation in data.summary.ablations:
        yield _plot_subsets(data, ablation)
    if data.summary.ablations:
        yield _build_table(data)


def build_statements(summary: Summary) -> Iterator[Statement]:
    """Yields a statement for each detector of the experiment `ablate` in `summary`."""
    for ablation in summary.ablations:
        sentences = []
        for verdict in ("hurts", "helps"):
            sentences += [_describe_subset(subset) for subset in ablation.subsets if subset.verdict == verdict]
        if not sentences:
            sentences.append(f"No subset of “{ablation.synthetic}” is shown to help or hurt more than the others.")
        removable = [_format_name(subset) for subset in ablation.subsets if subset.is_removable]
        if removable:
            condition = ", each by itself" if len(removable) > 1 else ""
            sentences.append(f"{join_with_and(removable)} can be removed{condition}.")
        sentences.append(f"The detector is “{ablation.detector}”.")
        yield Statement("ablation", VERDICT_TONES[ablation.verdict], " ".join(sentences), list(_iter_notes(ablation)))


def _format_name(subset: SubsetEffect) -> str:
    return f"“{subset.column}: {subset.value}”"


def _describe_subset(subset: SubsetEffect) -> str:
    return (
        f"The subset {_format_name(subset)} ({format_quantity(subset.image_count, 'image')}) {subset.verdict}: it "
        f"changes mAP50 by {describe_estimate(subset.gain)} compared with as many random images."
    )


def _iter_notes(ablation: AblationSummary) -> Iterator[str]:
    inconclusive = [subset for subset in ablation.subsets if subset.verdict == "inconclusive"]
    if not inconclusive:
        return
    yield f"Inconclusive: {join_with_and([_format_name(subset) for subset in inconclusive])}."
    largest = max(inconclusive, key=lambda subset: abs(subset.gain.mean or 0))
    if largest.power_analysis:
        yield f"Subset {_format_name(largest)}. {describe_power_analysis(largest.power_analysis)}"


def _plot_subsets(data: ReportData, ablation: AblationSummary) -> Plot:
    labels = [f"{subset.column}: {subset.value} (n = {subset.image_count})" for subset in ablation.subsets]
    figure, (panel,) = create_row_panels(labels, [""], row_scale=1.2)
    columns = list(dict.fromkeys(subset.column for subset in ablation.subsets))
    marks = []
    for subset in ablation.subsets:
        scores = data.get_paired_scores(ablation.detector, subset.regime, subset.baseline, data.primary_test_set)
        color = get_palette_color(columns.index(subset.column))
        interval = (subset.gain.low, subset.gain.high)
        is_significant = subset.verdict in SIGNIFICANT_VERDICTS
        marks.append(Mark(color, list(scores.differences.values()), interval, is_filled=is_significant))
    draw_margin(panel, data.study["margin"])
    draw_marks(panel, marks, "mAP50 that the subset adds, beyond as many random images")
    caption = (
        f"The contribution of each subset, of n images, with “{ablation.detector}”. Left of zero it hurts. Dots are "
        f"seeds, and lines {CI_NAME}s. A filled diamond is a significant difference, and the band is the equivalence "
        "margin."
    )
    return Plot(f"ablations-{ablation.detector}", caption, figure)


def _build_table(data: ReportData) -> Table:
    table = data.get_table("ablations")
    rows = [
        [
            row["detector"],
            row["column"],
            row["value"],
            format_count(row["images"]),
            format_estimate(Estimate.from_row(row)),
            format_verdict(row["verdict"], row["withheld"]),
            format_estimate(Estimate.from_row(row, "dropped_")),
            "yes" if row["can_go"] else "not shown",
        ]
        for row in table.iter_rows(named=True)
    ]
    header = ["Detector", "Column", "Subset", "Images", "Against random images", "Verdict", "If removed", "Removable"]
    caption = (
        f"Differences in mAP50, with {CI_NAME}s. The first is what the subset adds beyond as many randomly drawn "
        "images. The second is the set without it against the full set. A subset is removable if that confidence "
        f"interval rules out a loss of {data.study['margin']:g} or more."
    )
    return Table("ablations", caption, header, rows, table)
