"""The text that the commands print about a study and about an audit."""

from collections.abc import Iterator

import polars as pl

from synthtrial.audit.fixes import get_fix_key
from synthtrial.core.errors import format_quantity
from synthtrial.datasets.findings import FINDING_COLUMNS, SEVERITIES, Finding
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import CI_LABEL, format_interval, format_score
from synthtrial.report.sections import ablations, causes, contrasts, overview, worth
from synthtrial.report.table_files import format_plain_text
from synthtrial.statistics.bootstrap import MIN_UNIT_COUNT
from synthtrial.study.repairs import FACTORS
from synthtrial.summary import Summary

MAX_EXAMPLE_COUNTS = {"error": 5, "warning": 2}  # for each kind of finding
MISSING_LABEL_KINDS = ("no_labels", "unrecorded")


def format_summary(data: ReportData) -> str:
    """Returns the terminal's text about the study in `data`: its tables, their notes, and then its conclusions."""
    summary = data.summary
    lines = [*describe_missing_labels(data), _format_evidence(summary)]
    for answer in overview.build_answers(summary):
        lines.append(" ".join(part for part in (answer.question, answer.headline, answer.text) if part))
    lines += [f"OUT OF DATE. {notice}" for notice in data.notices]
    if summary.unfinished_runs:
        lines.append(f"PARTIAL. {overview.describe_unfinished_runs(summary)}")
    return "\n".join([*lines, ""]).lstrip("\n")


def describe_missing_labels(data: ReportData) -> list[str]:
    """Returns a line for each dataset in `data` whose unannotated images were left out, or treated as empty."""
    warnings = _select_findings(data, "warning").filter(pl.col("kind").is_in(MISSING_LABEL_KINDS))
    return [f"warning: {Finding.from_row(row)}" for row in warnings.iter_rows()]


def format_findings(data: ReportData) -> str:
    """Returns the terminal's text about the standalone audit in `data`, with the most severe findings first."""
    findings = data.get_table("audit/findings").select(FINDING_COLUMNS)
    lines = list(describe_findings(data))
    for factor in FACTORS:
        lines += [f"{factor}: {text}" for text in data.list_gap_findings(factor)[:1]]
    lines += [str(Finding.from_row(row)) for row in findings.filter(kind="units").iter_rows()]
    lines += _list_option_hints(findings)
    counts = [f"{(findings['severity'] == severity).sum()} {severity}(s)" for severity in SEVERITIES]
    return "\n".join([*lines, ", ".join(counts)])


def describe_findings(data: ReportData) -> Iterator[str]:
    """Yields lines for the errors and warnings of the audit in `data`, with a few examples of each kind."""
    for severity, max_count in MAX_EXAMPLE_COUNTS.items():
        for findings in _select_findings(data, severity).partition_by("kind"):
            yield from (f"{severity}: {Finding.from_row(row)}" for row in findings.head(max_count).iter_rows())
            if findings.height > max_count:
                remaining = format_quantity(findings.height - max_count, "more case")
                kind = findings["kind"][0].replace("_", " ")
                yield f"  ... and {remaining} of {kind}, in the report"


def _list_option_hints(findings: pl.DataFrame) -> list[str]:
    """Returns the options of `synthtrial audit` that stand for the study keys with which `findings` are fixed."""
    kinds = findings.filter(pl.col("severity") != "note").sort("severity", maintain_order=True)["kind"]
    fix_keys = [get_fix_key(kind) for kind in kinds.unique(maintain_order=True)]
    read_key = next((key for key in fix_keys if key not in (None, "leakage")), None)
    hints = []
    if read_key:
        hints.append(
            f"With this command, set a key such as `{read_key}` as --set {read_key}=VALUE, or as "
            f"--set against.{read_key}=VALUE."
        )
    if "leakage" in fix_keys:
        hints.append("With this command, accept a kind of data leakage with --allow KIND.")
    return hints


def _select_findings(data: ReportData, severity: str) -> pl.DataFrame:
    return data.select_rows("audit/findings", {"severity": severity}).select(FINDING_COLUMNS)


def _format_evidence(summary: Summary) -> str:
    text = ""
    if summary.scores:
        text += format_plain_text(*contrasts.tabulate_scores(summary))
    if summary.primary_set_contrasts:
        text += "\n" + _format_contrast_table(summary)
    return text + "".join(f"{note}\n" for note in _list_notes(summary))


def _format_contrast_table(summary: Summary) -> str:
    header = ["Detector", "Contrast", f"{summary.test_set.name} mAP50", CI_LABEL, "Verdict"]
    rows = [
        [
            contrast.detector,
            contrasts.format_contrast_name(contrast),
            format_score(contrast.difference, signed=True),
            format_interval(contrast.difference.low, contrast.difference.high, signed=True),
            contrasts.format_verdict_cell(contrast),
        ]
        for contrast in summary.primary_set_contrasts
    ]
    return format_plain_text(header, rows)


def _list_notes(summary: Summary) -> list[str]:
    exposure_notes = []
    rare_class_notes = []
    for contrast in summary.primary_set_contrasts:
        exposure_notes += [confound.message for confound in contrast.get_confounds("exposure")]
        if contrast.rare_classes and contrast.withheld != "few_units":
            rare_class_notes.append(
                f"Rare classes, in fewer than {MIN_UNIT_COUNT} independent groups: {contrast.rare_classes}. mAP50 "
                "includes them, and verdicts do not."
            )
    notes = list(dict.fromkeys(exposure_notes))
    for section in (worth, causes, ablations):
        notes += [statement.text for statement in section.build_statements(summary)]
    notes += contrasts.describe_grouping(summary.test_set)
    notes += dict.fromkeys(rare_class_notes)
    if any(contrast.get_confounds("invalid_labels") for contrast in summary.primary_set_contrasts):
        notes.append("† Involves invalid labels, so it says which mAP50 is higher, and not which labels to use.")
    return notes
