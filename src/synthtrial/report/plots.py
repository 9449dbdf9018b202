"""The style that all figures share, and their common components."""

import io
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from PIL import Image

from synthtrial.summary.model import Score

FIGURE_WIDTH = 7.0  # inches
MAX_FIGURE_HEIGHT = 200  # inches
IMAGE_TITLE_HEIGHT = 0.34  # inches
FOREGROUND_COLOR = "#1c2430"
REFERENCE_COLOR = "#9aa3af"
# Okabe and Ito's colors, then Paul Tol's. Regimes are always labeled too, so color is never the only cue.
PALETTE = (
    *("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#332288", "#999933", "#882255", "#44AA99"),
    *("#555555", "#AA4499", "#117733", "#CC6677", "#6699CC", "#997700", "#EE8866", "#004488", "#663333", "#AAAAAA"),
)
STYLE: Any = {
    "text.parse_math": False,  # A $ in a user's name is a dollar sign.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e4e8ed",
    "legend.frameon": False,
    "savefig.dpi": 170,
    "pdf.fonttype": 42,
}
Interval = tuple[float | None, float | None]


@dataclass(frozen=True)
class Mark:
    """One row of a dot plot: each seed's value, their mean, and up to two intervals as a thin and a thick line."""

    color: str
    seed_values: Sequence[float]
    thin_interval: Interval = (None, None)
    thick_interval: Interval = (None, None)
    is_filled: bool = True

    @classmethod
    def from_intervals(cls, color: str, score: Score, is_filled: bool = True) -> "Mark":
        """Returns a mark in `color` with the confidence interval and the seed bootstrap interval of `score`."""
        return cls(color, score.seed_values, (score.low, score.high), (score.seed_low, score.seed_high), is_filled)

    @classmethod
    def from_sd(cls, color: str, score: Score | None) -> "Mark | None":
        """Returns a mark in `color` that spans one SD around the mean of `score`, or None without a score."""
        if score is None:
            return None
        sd = score.sd or 0
        return cls(color, score.seed_values, (score.mean - sd, score.mean + sd))


def get_palette_color(index: int) -> str:
    """Returns the color at `index` of the palette, which repeats."""
    return PALETTE[index % len(PALETTE)]


def wrap_label(text: str, width: int = 26) -> str:
    """Returns `text` in at most six lines of `width` characters."""
    return "\n".join(textwrap.wrap(text, width, max_lines=6, placeholder="…"))


def create_panel_grid(
    panel_count: int, panel_height: float, max_column_count: int = 3, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Returns a new figure and its panels, row by row.

    Args:
        panel_count: The number of panels.
        panel_height: The height of a panel in inches.
        max_column_count: The number of panels in a full row.
        subplot_options: Arguments of `Figure.subplots`, such as `sharey`.
    """
    column_count = min(panel_count, max_column_count)
    row_count = math.ceil(panel_count / column_count)
    height = min(panel_height * row_count + 0.3, MAX_FIGURE_HEIGHT)
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    panels = list(figure.subplots(row_count, column_count, squeeze=False, **subplot_options).flat)
    for unused_panel in panels[panel_count:]:
        unused_panel.remove()
    return figure, panels[:panel_count]


def create_row_panels(
    labels: Sequence[str], titles: Sequence[str], max_column_count: int = 3, row_scale: float = 1.0
) -> tuple[Figure, list[Axes]]:
    """Returns a new figure and its panels, which share a categorical y axis.

    Args:
        labels: The labels of the axis, from the top down.
        titles: The title of each panel.
        max_column_count: The number of panels in a full row of the figure.
        row_scale: A factor on the height that each label gets.
    """
    wrapped_labels = [wrap_label(label) for label in labels]
    max_line_count = max(label.count("\n") + 1 for label in wrapped_labels)
    row_height = max(0.3 * row_scale, 0.15 * max_line_count + 0.08)
    figure, panels = create_panel_grid(len(titles), 0.8 + len(labels) * row_height, max_column_count, sharey=True)
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(wrap_label(title, 66 // min(len(titles), max_column_count)))
        panel.grid(axis="x")
        panel.xaxis.set_major_locator(MaxNLocator(4 if len(titles) > 1 else 8, steps=[1, 2, 2.5, 5, 10]))
        panel.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(labels)), wrapped_labels)
    panels[0].set_ylim(len(labels) - 0.4, -0.6)
    return figure, panels


def draw_marks(panel: Axes, marks: Iterable[Mark | None], label: str) -> None:
    """Draws `marks` in `panel`, one in each row, and sets its x axis `label`. None leaves a row empty."""
    for row, mark in enumerate(marks):
        if mark is None:
            continue
        for (low, high), width in ((mark.thin_interval, 1.3), (mark.thick_interval, 4.0)):
            if low is not None and high is not None:
                panel.plot([low, high], [row, row], color=mark.color, linewidth=width, solid_capstyle="butt")
        seed_rows = np.full(len(mark.seed_values), row + 0.26)
        panel.plot(mark.seed_values, seed_rows, ".", color=mark.color, markersize=4.5, alpha=0.8)
        face_color = mark.color if mark.is_filled else "white"
        panel.plot(np.mean(mark.seed_values), row, "D", color=mark.color, markerfacecolor=face_color, markersize=6.5)
    panel.set_xlabel(label)


def draw_margin(panel: Axes, margin: float) -> None:
    """Draws a line at zero in `panel`, and around it the equivalence band of ±`margin`."""
    panel.axvspan(-margin, margin, color="#eceff3", zorder=0)
    panel.axvline(0, color=FOREGROUND_COLOR, linewidth=0.8)


def draw_reference_line(panel: Axes, value: float, label: str | None = None) -> None:
    """Draws a dashed vertical line at `value` in `panel`, with an optional legend `label`."""
    panel.axvline(value, color=REFERENCE_COLOR, linestyle="--", linewidth=1, label=label)


def draw_stacked_bars(panel: Axes, segments: Mapping[str, Sequence[float]], colors: Mapping[str, str]) -> None:
    """Draws a stacked bar in each row of `panel`, with its total at the end.

    Args:
        panel: A panel of `create_row_panels`.
        segments: The length of each named segment in each row.
        colors: The color of each segment.
    """
    totals: Any = 0
    for name, values in segments.items():
        bars = panel.barh(
            range(len(values)), values, 0.65, totals, color=colors[name], edgecolor="white", linewidth=0.5
        )
        totals = totals + np.array(values)
    for bar, total in zip(bars, totals, strict=True):
        panel.annotate(f" {total:,.0f}", (total, bar.get_y() + bar.get_height() / 2), va="center")
    panel.set_xlim(0, max(totals.max(), 1) * 1.2)


def add_legend(figure: Figure, colors: Mapping[str, str]) -> None:
    """Adds a legend of `colors`, by name, below the panels. `figure` grows, so that they keep their size."""
    labels = [wrap_label(name, 30) for name in colors]
    handles = [Line2D([], [], color=color, linewidth=6, solid_capstyle="butt") for color in colors.values()]
    for column_count in range(min(len(labels), 6), 0, -1):
        legend = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, handlelength=1.2)
        if column_count == 1 or legend.get_window_extent().width < 0.96 * figure.bbox.width:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def create_image_grid(titled_jpegs: Sequence[tuple[str, bytes]], column_count: int = 4) -> Figure:
    """Returns a figure of `titled_jpegs`, pairs of a title and a JPEG, in rows of `column_count`.

    All images share one panel whose unit is an inch, because a panel for each would take longer than the drawing.
    """
    images = [Image.open(io.BytesIO(jpeg)) for _, jpeg in titled_jpegs]
    row_count = math.ceil(len(images) / column_count)
    cell_width = FIGURE_WIDTH / column_count
    cell_height = cell_width * min(1.0, max(image.height / image.width for image in images))
    figure_height = row_count * (cell_height + IMAGE_TITLE_HEIGHT)
    figure = Figure(figsize=(FIGURE_WIDTH, figure_height))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(0, FIGURE_WIDTH), ylim=(figure_height, 0))
    panel.set_axis_off()
    for index, ((title, _), image) in enumerate(zip(titled_jpegs, images, strict=True)):
        row, column = divmod(index, column_count)
        center = (column + 0.5) * cell_width
        top = row * (cell_height + IMAGE_TITLE_HEIGHT) + IMAGE_TITLE_HEIGHT
        scale = min(0.96 * cell_width / image.width, 0.97 * cell_height / image.height)
        width, height = np.multiply(image.size, scale)
        extent = (center - width / 2, center + width / 2, top + height, top)
        panel.imshow(image, interpolation="none", extent=extent, aspect="auto")
        text = _truncate_lines(title, 104 // column_count)
        panel.text(center, top - 0.03, text, fontsize=7, ha="center", va="baseline")
    return figure


def _truncate_lines(text: str, max_length: int) -> str:
    return "\n".join(line if len(line) <= max_length else f"{line[: max_length - 1]}…" for line in text.split("\n"))
