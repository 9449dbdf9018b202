"""Draws a grid of sample images with their bounding boxes, for visual inspection of an operation's output."""

import math
from pathlib import Path

import polars as pl
from PIL import Image, ImageDraw

from synthtrial.core.drawing import GROUND_TRUTH_COLOR, render_thumbnail
from synthtrial.core.files import atomic_write
from synthtrial.datasets.dataset import Dataset

COLUMN_COUNT = 6
MAX_ROW_COUNT = 4
TILE_SIZE = 250
CAPTION_HEIGHT = 16
PADDING = 4


def draw_contact_sheet(dataset: Dataset, path: Path) -> None:
    """Writes the first images of `dataset` by `image_id` to `path`, each captioned with its `method` if it has one."""
    images = dataset.converted.images.sort("image_id").head(COLUMN_COUNT * MAX_ROW_COUNT)
    cell_width = TILE_SIZE + PADDING
    cell_height = TILE_SIZE + CAPTION_HEIGHT + PADDING
    row_count = math.ceil(images.height / COLUMN_COUNT)
    canvas = Image.new("RGB", (COLUMN_COUNT * cell_width + PADDING, row_count * cell_height + PADDING), "white")
    for index, row in enumerate(images.iter_rows(named=True)):
        boxes = dataset.boxes.filter(image_id=row["image_id"]).with_columns(label=pl.col("class").fill_null("ignored"))
        tile = render_thumbnail(row["path"], [(boxes, GROUND_TRUTH_COLOR)], TILE_SIZE)
        left = PADDING + index % COLUMN_COUNT * cell_width
        top = PADDING + index // COLUMN_COUNT * cell_height
        canvas.paste(tile, (left, top))
        ImageDraw.Draw(canvas).text((left, top + tile.height + 2), row.get("method") or "", "black")
    with atomic_write(path) as temporary_path:
        canvas.save(temporary_path, quality=88)
