"""The contents of each dataset: counts, the geometry of its bounding boxes, and sample images."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import join_with_and
from synthtrial.report.blocks import Block, Plot, Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_count, format_number, format_percent
from synthtrial.report.plots import (
    FIGURE_WIDTH,
    PALETTE,
    add_legend,
    create_image_grid,
    create_panel_grid,
    create_row_panels,
    draw_stacked_bars,
    get_palette_color,
    wrap_label,
)
from synthtrial.study.references import DatasetReference

MAX_PLOTTED_DATASETS = 24
MAX_EXPANDED_SAMPLE_GRIDS = 2
HEATMAP_BIN_COUNT = 21  # It is odd, so that the image's center is the center of a bin.
# The column of audit/measures, with its title on the page and in the CSV file.
TOTAL_COLUMNS = {
    "images": ("Images", "Images"),
    "source_objects": ("Source images", "Originals"),
    "units": ("Independent groups", "Units"),
    "boxes": ("Boxes", "Boxes"),
}


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the tables and figures that describe the audited datasets in `data`."""
    if not data.has_rows("audit/measures"):
        return
    measures = data.get_table("audit/measures").pivot("measure", index="dataset", values="value")
    specs = data.study["datasets"] if data.has_rows("study") else {}
    # A split has the same images as its source.
    names = [name for name in measures["dataset"] if "split" not in specs.get(name, {})][:MAX_PLOTTED_DATASETS]
    yield _build_totals_table(data, measures)
    yield _build_label_health_table(measures)
    yield _build_counts_table(data)
    if data.has_rows("audit/boxes"):
        yield _plot_composition(data, names)
        yield _plot_box_centers(data.get_table("audit/boxes"), names)
        yield _plot_box_sizes(data.get_table("audit/boxes"), names)
    if not data.has_rows("audit/samples"):
        return
    for index, name in enumerate(names):
        images = data.select_rows("audit/samples", {"dataset": name}).select("caption", "jpeg").rows()
        yield Plot(
            f"samples-{name}",
            f"Images of “{name}”, with their bounding boxes.",
            create_image_grid(images),
            is_photographic=True,
            collapsed_title=f"Images of “{name}”" if index >= MAX_EXPANDED_SAMPLE_GRIDS else None,
        )


def _describe_roles(roles: pl.DataFrame, dataset: str) -> str:
    labels = []
    for name, role in roles.select("dataset", "role").iter_rows():
        reference = DatasetReference(name)
        if dataset in (reference.dataset, reference.declared.dataset):
            labels.append(f"{role} ({reference.declared})" if reference.split_name else role)
    return join_with_and(list(dict.fromkeys(labels)))


def _build_totals_table(data: ReportData, measures: pl.DataFrame) -> Table:
    header = ["Dataset", *(title for title, _ in TOTAL_COLUMNS.values())]
    csv_header = ["Dataset", *(csv_title for _, csv_title in TOTAL_COLUMNS.values())]
    rows = [[name, *map(format_count, counts)] for name, *counts in measures.select("dataset", *TOTAL_COLUMNS).rows()]
    if data.has_rows("audit/roles"):
        header.append("Role")
        csv_header.append("Role")
        for row in rows:
            row.append(_describe_roles(data.get_table("audit/roles"), row[0]))
    caption = (
        "The datasets. Duplicates and derived images count as images, and not as source images. The images of one "
        "group are not independent of each other."
    )
    return Table("datasets", caption, header, rows, csv_header=csv_header)


def _format_sd(value: float | None) -> str:
    # Identical coordinates have an SD of floating-point noise, which would be shown with an extra decimal.
    return format_number(None if value is None else round(value, 9))


def _build_label_health_table(measures: pl.DataFrame) -> Table:
    header = ["Dataset", "Boxes per image", "Empty images", *(f"SD of {name}" for name in CXCYWH), "Most common box"]
    rows = [
        [
            row["dataset"],
            f"{row['boxes_per_image_mean']:.1f}",
            format_count(row["empty_images"]),
            *(_format_sd(row[f"{name}_sd"]) for name in CXCYWH),
            format_percent(row["commonest_box_share"]),
        ]
        for row in measures.iter_rows(named=True)
    ]
    caption = "Label health. Collapsed labels have no variance, and most of their bounding boxes are identical."
    return Table("label-health", caption, header, rows, measures)


def _build_counts_table(data: ReportData) -> Table:
    counts = data.get_table("audit/counts").with_columns(pl.col("class").fill_null("all"))
    rows = []
    for *keys, image_count, box_count in counts.iter_rows():
        rows.append([*(key or "" for key in keys), format_count(image_count), format_count(box_count)])
    header = ["Dataset", "By", "Value", "Class", "Images", "Boxes"]
    title = "Counts by split, stratum and class"
    return Table("counts", f"{title}.", header, rows, counts, collapsed_title=title)


def _plot_composition(data: ReportData, names: list[str]) -> Plot:
    totals = data.select_rows("audit/counts", {"by": "all"})
    image_counts = dict(totals.filter(pl.col("class").is_null()).select("dataset", "images").iter_rows())
    class_totals = totals.drop_nulls("class")
    box_counts = {(row["dataset"], row["class"]): row["boxes"] for row in class_totals.iter_rows(named=True)}
    classes = sorted(set(class_totals["class"]))
    colors = {class_name: get_palette_color(index) for index, class_name in enumerate(classes)}
    box_counts_by_class = {}
    for class_name in classes:
        box_counts_by_class[class_name] = [box_counts.get((name, class_name), 0) for name in names]
    figure, (image_panel, box_panel) = create_row_panels(names, ["Images", "Bounding boxes by class"])
    draw_stacked_bars(image_panel, {"": [image_counts[name] for name in names]}, {"": "#8b95a3"})
    draw_stacked_bars(box_panel, box_counts_by_class, colors)
    image_panel.set_xlabel("Images")
    box_panel.set_xlabel("Bounding boxes")
    if len(classes) <= len(PALETTE):
        add_legend(figure, colors)
    return Plot("composition", "The size and class distribution of each dataset.", figure)


def _create_dataset_panels(dataset_count: int, x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    column_count = 3 if dataset_count in (3, 5, 6) else 4
    height = 2.8 if dataset_count < 3 else FIGURE_WIDTH / column_count + 0.1
    figure, panels = create_panel_grid(dataset_count, height, column_count, sharex=True, sharey=True)
    figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    return figure, panels


def _plot_box_centers(boxes: pl.DataFrame, names: list[str]) -> Plot:
    figure, panels = _create_dataset_panels(len(names), "Box center, cx", "Box center, cy")
    for name, panel in zip(names, panels, strict=True):
        cx, cy = boxes.filter(dataset=name).select("cx", "cy").to_numpy().T
        histogram = np.histogram2d(cy, cx, HEATMAP_BIN_COUNT, [[0, 1], [0, 1]])[0]
        panel.imshow(np.sqrt(histogram), "Blues", extent=(0, 1, 1, 0), vmin=0)
        panel.set(title=wrap_label(name, 18), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    caption = "The density of bounding box centers in the image. Darker is denser, and each panel has its own scale."
    return Plot("box-centres", caption, figure)


def _plot_box_sizes(boxes: pl.DataFrame, names: list[str]) -> Plot:
    figure, panels = _create_dataset_panels(len(names), "Box width", "Box height")
    limit = 1.05 * boxes["w", "h"].to_numpy().max()
    for name, panel in zip(names, panels, strict=True):
        widths, heights = boxes.filter(dataset=name).select("w", "h").to_numpy().T
        size = 7 if len(widths) < 1000 else 3
        panel.plot(
            widths, heights, ".", color=PALETTE[0], markersize=size, alpha=0.5, markeredgewidth=0, rasterized=True
        )
        panel.set(title=wrap_label(name, 18), xlim=(0, limit), ylim=(0, limit), aspect=1)
        panel.locator_params(nbins=3)
    caption = "Bounding box sizes, as fractions of the image. At most 20,000 boxes of a dataset are drawn."
    return Plot("box-sizes", caption, figure)
