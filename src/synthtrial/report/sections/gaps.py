"""The sim-to-real domain gap by factor: how a synthetic set differs from real images, with examples."""

from collections.abc import Iterator

import polars as pl

from synthtrial.core.errors import join_with_and
from synthtrial.report.blocks import Block, Plot, Statement, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_tenths
from synthtrial.report.plots import create_image_grid
from synthtrial.study.repairs import FACTORS
from synthtrial.summary.tables import select_first_fold

MAX_FINDING_COUNT = 3
SOURCE_LABELS = {"synthetic": "Synthetic", "repaired": "Repaired", "control": "Control", "real": "Real"}
CAPTIONS = {
    "size": "Compare the sizes of the bounding boxes.",
    "colour": "Compare the colors of the objects and of the background.",
    "detail": "Crops at the network's input resolution.",
    "background": "Compare the backgrounds.",
    "layout": "Compare the number and positions of the bounding boxes.",
    "boxes": "Crops. Compare how tightly the bounding boxes fit.",
    "classes": "The table has the class frequencies.",
}


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the differences that the audit in `data` measured, the largest first."""
    if not data.has_rows("audit/gaps"):
        return
    gaps = data.get_table("audit/gaps")
    yield Text(_describe_scope(gaps))
    differences = select_first_fold(gaps).filter("differs")
    # Each factor's first row has its largest difference.
    largest_differences = {factor: differences.filter(factor=factor)["difference"].head(1).sum() for factor in FACTORS}
    for factor in sorted(FACTORS, key=lambda factor: -largest_differences[factor]):
        findings = data.list_gap_findings(factor)[:MAX_FINDING_COUNT]
        if findings:
            yield Statement(factor, "caution", " ".join(findings))
        examples = data.select_rows("audit/gap_pictures", {"factor": factor})
        if examples.height and factor in gaps["factor"]:
            yield _plot_examples(factor, examples, is_collapsed=not findings and "repaired" not in examples["shows"])
    yield _build_table(gaps)


def _describe_scope(gaps: pl.DataFrame) -> str:
    text = "These differences are measured without training. Only `diagnose` shows which of them cost mAP50."
    differing_factors = gaps.filter("differs")["factor"]
    similar_factors = [factor for factor in FACTORS if factor in gaps["factor"] and factor not in differing_factors]
    if similar_factors:
        text += f" The sets do not measurably differ in {join_with_and(similar_factors)}."
    if gaps["fold"].count():
        text += " The numbers and images are those of the first fold."
    return text


def _plot_examples(factor: str, examples: pl.DataFrame, is_collapsed: bool) -> Plot:
    """Draws one row for each source of `examples`, all as long as the shortest."""
    column_count = examples.group_by("shows").len()["len"].sort()[0]
    shown = examples.filter(pl.int_range(pl.len()).over("shows") < column_count)
    images = [(SOURCE_LABELS[source], jpeg) for source, jpeg in shown["shows", "jpeg"].rows()]
    caption = f"{factor.capitalize()}. {CAPTIONS[factor]}"
    if "control" in examples["shows"]:
        caption += " The control has other pixels of the same real images, shuffled."
    figure = create_image_grid(images, column_count)
    title = factor.capitalize() if is_collapsed else None
    return Plot(f"gap-{factor}", caption, figure, is_photographic=True, collapsed_title=title)


def _build_table(gaps: pl.DataFrame) -> Table:
    first_fold = select_first_fold(gaps)
    columns = ["synthetic", "repaired", "real", "difference"]
    if not first_fold["repaired"].count():
        columns.remove("repaired")
    rows = [
        [
            row["factor"],
            row["measure"],
            *(format_tenths(row[column]) for column in columns),
            "yes" if row["differs"] else "no",
        ]
        for row in first_fold.iter_rows(named=True)
    ]
    caption = (
        "Differences are in multiples of each measure's threshold. The sets differ where the difference is at least 1, "
        "and larger than chance explains."
    )
    header = ["Factor", "Measure", *(column.capitalize() for column in columns), "Differs"]
    return Table("gaps", caption, header, rows, gaps, collapsed_title="All measures of the domain gap")
