"""What each regime trains on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from synthtrial.core.errors import join_with_and
from synthtrial.report.blocks import Block, Plot, Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_count
from synthtrial.report.plots import add_legend, create_row_panels, draw_stacked_bars, get_palette_color
from synthtrial.study.references import DatasetReference
from synthtrial.summary.tables import Row

OPERATION_TEMPLATES = {
    "read": "read from {read}",
    "simulate": "simulated {simulate}, domain {domain}",
    "merge": "{merge} together",
    "split": "a split of {split}",
    "sample": "a sample of {sample}",
    "relabel": "the images of {relabel} with labels from {annotations}",
    "template": "the images of {template}, each with the fixed box {box}",
    "largest": "the largest box in each image of {largest}",
    "permute": "the boxes of {permute}, each on another image (offset {offset})",
    "replace_background": "the objects of {replace_background} on scenes from {backgrounds}",
    "transform": "copies of {transform} with {effects}",
    "add_hands": "{add_hands} with hands from {cutouts_from}",
    "repair": "{repair}, repaired toward {toward}",
}
PATH_KEYS = ("read", "annotations")


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the table of the regimes in `data`, and a figure of their datasets if any regime has several."""
    regimes = [name for name, stages in data.study["regimes"].items() if stages]
    if not regimes:
        return
    yield _build_table(data, regimes)
    if any(len(data.list_sources(regime)) > 1 for regime in regimes):
        yield _plot_training_sets(data, regimes)


def get_support_totals(data: ReportData) -> dict[tuple[str, str], Row]:
    """Returns the image and box counts in `data` over all classes, by role and name."""
    return data.select_rows("support", {"class": "all"}).rows_by_key(["role", "name"], named=True, unique=True)


def describe_regime(data: ReportData, regime: str) -> str:
    """Returns the datasets and the overridden settings of each stage of `regime`, a regime in `data`."""
    return "; then ".join(_describe_stage(data, stage) for stage in data.study["regimes"][regime])


def describe_dataset(data: ReportData, reference: str) -> str:
    """Returns the dataset `reference` with the operation that builds it in the study of `data`."""
    spec = data.study["datasets"][DatasetReference(reference).dataset]
    operation = next(iter(spec))
    arguments = {key: _format_argument(key, value) for key, value in spec.items()}
    return f"{reference} ({OPERATION_TEMPLATES.get(operation, operation).format_map(arguments)})"


def _format_argument(key: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if key == "box":
        return f"({', '.join(map(str, value))})"
    if key in PATH_KEYS:
        # Reports are shared, so they show only the last component of a path.
        return join_with_and([Path(path).name for path in value])
    return join_with_and(value)


def _describe_stage(data: ReportData, stage: dict[str, Any]) -> str:
    datasets = []
    for name in stage["train"]:
        weight = f"{stage['mix'][name]:.0%} " if stage.get("mix") else ""
        datasets.append(weight + describe_dataset(data, name))
    overrides = [f"{stage[key]} {key}" for key in ("epochs", "steps") if stage[key]]
    if stage["lr_scale"] != 1:
        overrides.append(f"{stage['lr_scale']:g} times the learning rate")
    if stage["freeze"]:
        overrides.append("a frozen backbone")
    text = " + ".join(datasets)
    return f"{text}, with {join_with_and(overrides)}" if overrides else text


def _has_mix(data: ReportData) -> bool:
    return any(stage.get("mix") for stages in data.study["regimes"].values() for stage in stages)


def _build_table(data: ReportData, regimes: list[str]) -> Table:
    totals = get_support_totals(data)
    rows = [
        [
            regime,
            format_count(totals["regime", regime]["images"]),
            format_count(totals["regime", regime]["boxes"]),
            describe_regime(data, regime),
        ]
        for regime in regimes
    ]
    caption = "The regimes."
    if any(len(data.study["regimes"][regime]) > 1 for regime in regimes):
        caption += " Counts are summed over stages."
    if data.study["folds"]:
        caption += " Counts are means over the folds."
    if _has_mix(data):
        caption += " Percentages are sampling weights."
    return Table("regimes", caption, ["Regime", "Images", "Boxes", "Construction"], rows)


def _plot_training_sets(data: ReportData, regimes: list[str]) -> Plot:
    totals = get_support_totals(data)
    sources_by_regime = [data.list_sources(regime) for regime in regimes]
    all_sources = dict.fromkeys(source for sources in sources_by_regime for source in sources)
    colors = {source: get_palette_color(index) for index, source in enumerate(all_sources)}
    image_counts = {}
    for source in all_sources:
        image_count = totals["source", source]["images"]
        image_counts[source] = [image_count if source in sources else 0 for sources in sources_by_regime]
    figure, (panel,) = create_row_panels(regimes, [""])
    draw_stacked_bars(panel, image_counts, colors)
    panel.set_xlabel("Training images")
    add_legend(figure, colors)
    caption = "The datasets that each regime trains on."
    if _has_mix(data):
        caption += " A mix samples them by its own weights."
    return Plot("training-sets", caption, figure)
