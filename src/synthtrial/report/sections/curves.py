"""Training curves, and the table of training runs."""

from collections.abc import Iterator

import polars as pl

from synthtrial.report.blocks import Block, Plot, Table
from synthtrial.report.data import ReportData, label_seeds_with_folds
from synthtrial.report.formatting import format_count
from synthtrial.report.plots import add_legend, create_panel_grid

CHECKSUM_PREFIX_LENGTH = 10


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the training curves of each detector in `data`, and the table of runs."""
    if not data.has_rows("curves"):
        return
    for (detector,), curves in data.select_regime_rows("curves").partition_by("detector", as_dict=True).items():
        yield _plot_curves(data, detector, curves)
    yield _build_table(data)


def _plot_curves(data: ReportData, detector: str, curves: pl.DataFrame) -> Plot:
    labels = {"loss": "Training loss"}
    if curves["val_map50_95"].count():
        labels["val_map50_95"] = "Validation mAP50-95"
    figure, panels = create_panel_grid(len(labels), 2.7)
    for run in curves.partition_by("regime", "seed", "fold"):
        color = data.get_color(run["regime"][0])
        step_offset = 0
        for stage in run.partition_by("stage"):
            for panel, column in zip(panels, labels, strict=True):
                panel.plot(step_offset + stage["step"], stage[column], color=color, linewidth=0.8, alpha=0.8)
            step_offset += stage["step"][-1]
    for panel, label in zip(panels, labels.values(), strict=True):
        panel.set(xlabel="Optimizer step", ylabel=label)
        panel.set_ylim(bottom=0)
    add_legend(figure, {regime: data.get_color(regime) for regime in curves["regime"].unique(maintain_order=True)})
    return Plot(f"curves-{detector}", f"Training of “{detector}”, with one line for each run and stage.", figure)


def _build_table(data: ReportData) -> Table:
    runs = data.get_table("runs").filter(pl.col("steps").is_not_null()).drop("records")
    rows = [
        [
            row["detector"],
            row["regime"],
            str(row["seed"]),
            format_count(row["images"]),
            format_count(row["steps"]),
            format_count(row["seconds"]),
            row["device_name"],
            row["precision"],
            row["init_sha256"][:CHECKSUM_PREFIX_LENGTH],
            row["weights_sha256"][:CHECKSUM_PREFIX_LENGTH],
        ]
        for row in label_seeds_with_folds(runs).iter_rows(named=True)
    ]
    header = ["Detector", "Regime", "Seed", "Images", "Steps", "Seconds", "Device", "Precision"]
    header += ["Initial weights", "Final weights"]
    caption = "The training runs. Weights are identified by a prefix of their SHA-256."
    return Table("runs", caption, header, rows, runs, collapsed_title="Training runs")
