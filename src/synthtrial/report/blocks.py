"""The elements of a report's sections. All their text is plain, and is escaped when it is written."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import polars as pl
from matplotlib.figure import Figure

Tone = Literal["positive", "negative", "caution", "neutral"]  # Each is a CSS class of the page.


@dataclass(frozen=True)
class Text:
    """A paragraph."""

    text: str


@dataclass(frozen=True)
class Statement:
    """A conclusion or a finding, with a tag that names its kind, and a list of notes below it."""

    tag: str
    tone: Tone
    text: str
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    """A table, which is also written as tables/<name>.csv, .md and .tex.

    Attributes:
        data: The unrounded numbers for the CSV file. Without them the file holds `rows`.
        collapsed_title: If set, the page shows only this title until the reader expands it.
        csv_header: The column names of a CSV file that holds `rows`, if they differ from `header`.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    data: pl.DataFrame | None = None
    collapsed_title: str | None = None
    csv_header: Sequence[str] | None = None


@dataclass(frozen=True)
class Plot:
    """A figure, which is also written as figures/<name>.png and .pdf.

    Attributes:
        is_photographic: Whether it shows dataset images, so that the page embeds it as JPEG.
        collapsed_title: If set, the page shows only this title until the reader expands it.
    """

    name: str
    caption: str
    figure: Figure
    is_photographic: bool = False
    collapsed_title: str | None = None


@dataclass(frozen=True)
class Answer:
    """A question of the first screen, with a `headline` of a few words, which may be empty, and the full `text`."""

    question: str
    headline: str
    text: str
    tone: Tone = "neutral"


@dataclass(frozen=True)
class Overview:
    """The first screen."""

    answers: Sequence[Answer]
    plot: Plot | None


Block = Text | Statement | Table | Plot | Overview
