"""The audit's findings, the most severe first, and the pairs of images with data leakage."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from synthtrial.core.errors import format_quantity
from synthtrial.datasets.findings import FINDING_COLUMNS, SEVERITIES, Finding
from synthtrial.report.blocks import Block, Plot, Statement, Table, Text, Tone
from synthtrial.report.data import ReportData
from synthtrial.report.plots import create_image_grid
from synthtrial.statistics.confounds import INVALID_LABEL_DESCRIPTIONS

SEVERITY_TONES: dict[str, Tone] = {"error": "negative", "warning": "caution"}  # Notes are only in the table.
MAX_EXAMPLE_COUNT = 3


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the findings and the data leakage of the audit in `data`."""
    if not data.results.get_table_path("audit/findings").exists():
        return
    findings = data.get_table("audit/findings")
    yield Text(_describe_counts(findings))
    if data.has_rows("audit/roles"):
        for name, status in data.get_table("audit/roles").select("dataset", "labels").iter_rows():
            if status in INVALID_LABEL_DESCRIPTIONS:
                text = f"The labels of “{name}” are {INVALID_LABEL_DESCRIPTIONS[status]}."
                yield Statement("Invalid labels", "caution", text)
    for (severity, kind), group in findings.partition_by("severity", "kind", as_dict=True).items():
        if severity in SEVERITY_TONES:
            yield _build_statement(severity, kind, group)
    yield from _build_leakage_blocks(data)
    if findings.height:
        yield _build_findings_table(findings)


def _describe_counts(findings: pl.DataFrame) -> str:
    errors, warnings, notes = (format_quantity(findings.filter(severity=name).height, name) for name in SEVERITIES)
    text = f"The audit found {errors}, {warnings} and {notes}."
    return f"{text} It stops the study before training." if findings["stops"].any() else text


def _build_statement(severity: str, kind: str, findings: pl.DataFrame) -> Statement:
    examples = findings.select(FINDING_COLUMNS).head(MAX_EXAMPLE_COUNT)
    notes = [str(Finding.from_row(row)) for row in examples.iter_rows()]
    if findings.height > MAX_EXAMPLE_COUNT:
        notes.append(f"And {findings.height - MAX_EXAMPLE_COUNT:,} more, in the table below.")
    text = f"{format_quantity(findings.height, 'case')} of {kind.replace('_', ' ')}."
    return Statement(severity, SEVERITY_TONES[severity], text, notes)


def _build_findings_table(findings: pl.DataFrame) -> Table:
    cells = findings.select(pl.col(FINDING_COLUMNS).cast(pl.String).fill_null(""))
    header = [name.capitalize() for name in FINDING_COLUMNS]
    caption = "All findings. The full list is audit/findings.parquet."
    return Table("findings", caption, header, cells.rows(), collapsed_title="All findings")


def _build_leakage_blocks(data: ReportData) -> Iterator[Block]:
    leaks = data.get_table("audit/leaks")
    if leaks.is_empty():
        yield Text(_describe_empty_search(data))
        return
    if leaks["stops"].any():
        yield Text(
            "To remove the data leakage, copy audit/exclude.csv beside your study file and name it as `exclude` in the "
            "`read` of the training data, or create the splits with `split`. To accept pairs or kinds of leakage, list "
            "them under `leakage: {allow: ...}`."
        )
    yield _plot_leaks(data.get_table("audit/leak_pictures"), leaks.height)
    status = (
        pl.when("stops").then(pl.lit("stops")).when("allowed").then(pl.lit("accepted")).otherwise(pl.lit("reported"))
    )
    table = leaks.select("train_path", "eval_path", "kind", "evidence", status=status)
    header = ["Training image", "Evaluation image", "Kind", "Evidence", "Status"]
    title = "All pairs with data leakage"
    caption = f"{title}. The full list is audit/leaks.parquet."
    yield Table("leaks", caption, header, table.rows(), table, collapsed_title=title)


def _plot_leaks(pairs: pl.DataFrame, leak_count: int) -> Plot:
    images = []
    for pair in pairs.iter_rows(named=True):
        for role in ("train", "eval"):
            title = f"{pair[f'{role}_dataset']} ({pair['kind']})\n{Path(pair[f'{role}_path']).name}"
            images.append((title, pair[f"{role}_jpeg"]))
    caption = f"Data leakage: {pairs.height} of {leak_count:,} pairs. In each, the evaluation image is on the right."
    return Plot("leaks", caption, create_image_grid(images), is_photographic=True)


def _describe_empty_search(data: ReportData) -> str:
    """Distinguishes a search that found no leakage from one that had no datasets to compare."""
    if data.has_rows("audit/roles"):
        if "train" not in data.get_table("audit/roles")["role"]:
            return "No regime names its training data, so that was not searched for data leakage."
    elif not data.has_rows("audit/geometry"):
        return (
            "No data leakage was found, but there was no labeled pair of training and test sets. `--against` names a "
            "test set."
        )
    return "No data leakage was found."
