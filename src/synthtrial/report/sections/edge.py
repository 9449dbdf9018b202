"""Size, latency and accuracy of the exported models."""

from collections.abc import Iterator

import polars as pl

from synthtrial.core.errors import format_quantity, join_with_and
from synthtrial.deployment.detect import TIMED_RUNS, WARM_UP_RUNS
from synthtrial.evaluation.detections import OPERATING_CONFIDENCE
from synthtrial.report.blocks import Block, Plot, Statement, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import NOT_AVAILABLE, format_number, format_percent, format_tenths
from synthtrial.report.plots import create_row_panels
from synthtrial.summary.tables import Row

FORMAT_LABELS = {"torch": "PyTorch", "fp32": "FP32", "int8": "INT8"}
STAGE_LABELS = {"load": "Load", "preprocess": "Preprocess", "inference": "Inference", "nms": "NMS"}
PLOTTED_MEASURES = {"size_mb": "Size (MB)", "latency_ms": "Median latency (ms)", "map50": "mAP50"}
RUN_HEADER = ["Detector", "Regime", "Seed", "Format"]


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the validation and the timing of the exports in `data`."""
    if not data.has_rows("edge"):
        return
    table = data.get_table("edge")
    for run_table in table.partition_by("detector", "regime", "seed"):
        yield from _build_statements(run_table.to_dicts())
    yield _plot_exports(data, table.to_dicts())
    yield _build_export_table(table)
    yield Text(_describe_timing(table))
    yield _build_stage_table(table)


def _build_statements(rows: list[Row]) -> Iterator[Statement]:
    """Yields the invalid and the recommended exports among `rows`, the formats of one run with PyTorch first."""
    pytorch, *exports = rows
    run = f"“{pytorch['detector']}” on “{pytorch['regime']}”, seed {pytorch['seed']}"
    for row in exports:
        label = FORMAT_LABELS[row["format"]]
        if not row["valid"]:
            text = f"Do not deploy {label} of {run}. {row['problem']}"
            yield Statement("invalid", "negative", text, [row["diagnosis"]])
        elif row["recommended"]:
            text = (
                f"{label} is the fastest valid export of {run}: mAP50 {format_number(row['map50'])} against PyTorch's "
                f"{format_number(pytorch['map50'])}, {row['size_mb']:.1f} MB and {format_tenths(row['latency_ms'])} ms "
                "per image."
            )
            notes = [f"Its bundle is {row['bundle']} in the results directory."]
            if pytorch["map50"] <= row["tolerance"]:
                notes.append("The model's own mAP50 is within the tolerance of zero, so this check shows little.")
            yield Statement("recommended", "positive", text, notes)


def _describe_timing(table: pl.DataFrame) -> str:
    first_row = table.row(0, named=True)
    runtimes = table["runtime"].unique(maintain_order=True).to_list()
    return (
        f"Latency is from image file to detections at confidence {OPERATING_CONFIDENCE}, at batch size 1, over "
        f"{TIMED_RUNS} runs after {WARM_UP_RUNS} warm-up runs: {format_quantity(first_row['threads'], 'thread')} of "
        f"{first_row['cpu']}, with {join_with_and(runtimes)}. It compares the formats on this machine. To time one on "
        "the target device, run `python detect.py --time image.jpg` in its bundle."
    )


def _build_export_table(table: pl.DataFrame) -> Table:
    rows = [
        [
            *_format_run_cells(row),
            *(format_tenths(row[name]) for name in ("size_mb", "latency_ms", "p95_ms", "inference_ms")),
            format_number(row["map50"]),
            format_number(row["map50_change"], signed=True),
            format_number(row["recall"]),
            "yes" if row["valid"] else "no",
        ]
        for row in table.iter_rows(named=True)
    ]
    header = ["Size (MB)", "Median (ms)", "p95 (ms)", "Inference (ms)", "mAP50", "Change", "Recall", "Valid"]
    tolerances = dict(table.select("format", "tolerance").rows())
    int8 = table.filter(format="int8").row(0, named=True)
    calibration_set = "training" if int8["calibration"] == "train" else "validation"
    caption = (
        f"Exports scored on “{int8['eval_set']}”; recall at confidence {OPERATING_CONFIDENCE}. To be valid, FP32 stays "
        f"within {tolerances['fp32']} of PyTorch's mAP50, and INT8 loses at most {tolerances['int8']}. INT8 has the "
        f"recipe {int8['recipe']}, calibrated on {calibration_set} images."
    )
    return Table("edge", caption, [*RUN_HEADER, *header], rows, table)


def _build_stage_table(table: pl.DataFrame) -> Table:
    rows = []
    for row in table.iter_rows(named=True):
        rows.append([*_format_run_cells(row), *(_format_stage_cell(row, stage) for stage in STAGE_LABELS)])
    caption = "Each stage's median time in ms, and its fraction of the total time."
    timings = table.select("detector", "regime", "seed", "format", *(f"^{stage}_(ms|share)$" for stage in STAGE_LABELS))
    header = [*RUN_HEADER, *STAGE_LABELS.values()]
    return Table("edge-stages", caption, header, rows, timings, collapsed_title="Latency by stage")


def _plot_exports(data: ReportData, rows: list[Row]) -> Plot:
    figure, panels = create_row_panels([_format_row_label(row) for row in rows], [""] * len(PLOTTED_MEASURES))
    for panel, (measure, label) in zip(panels, PLOTTED_MEASURES.items(), strict=True):
        format_value = format_number if measure == "map50" else format_tenths
        for index, row in enumerate(rows):
            color = data.get_color(row["regime"])
            bar = panel.barh(index, row[measure] or 0, 0.6, color=color if row["valid"] else "white", edgecolor=color)
            panel.bar_label(bar, [format_value(row[measure])], padding=2, fontsize=8)
        panel.set_xlim(0, 1.4 * max(row[measure] or 0 for row in rows) or 1)
        panel.set_xlabel(label)
    return Plot("edge", "Size, latency and accuracy of each format. An invalid export has hollow bars.", figure)


def _format_row_label(row: Row) -> str:
    label = f"{row['detector']}, {row['regime']}, seed {row['seed']}: {FORMAT_LABELS[row['format']]}"
    return label if row["valid"] else f"{label} (invalid)"


def _format_run_cells(row: Row) -> list[str]:
    return [row["detector"], row["regime"], str(row["seed"]), FORMAT_LABELS[row["format"]]]


def _format_stage_cell(row: Row, stage: str) -> str:
    if row["latency_ms"] is None:
        return NOT_AVAILABLE
    return f"{row[f'{stage}_ms']:.2f} ({format_percent(row[f'{stage}_share'])})"
