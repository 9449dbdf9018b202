"""Renders thumbnails with bounding boxes."""

import io
from collections.abc import Iterable

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFont

from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.core.pixels import load_rgb

# Color-blind readers can distinguish these two.
GROUND_TRUTH_COLOR = "#00e5ff"
PREDICTION_COLOR = "#ff9f00"
THUMBNAIL_SIZE = 320
MAX_CAPTION_COUNT = 100  # More captions in one layer would cover the image.


def render_thumbnail(
    path: str, layers: Iterable[tuple[pl.DataFrame, str]] = (), size: int = THUMBNAIL_SIZE
) -> Image.Image:
    """Returns the image at `path` with a longer side of `size` pixels, and with `layers` drawn by `draw_boxes`."""
    image = Image.fromarray(load_rgb(path, min_size=size))
    return draw_boxes(resize_to_fit(image, size), layers)


def resize_to_fit(image: Image.Image, size: int, resampling: int = Image.Resampling.BICUBIC) -> Image.Image:
    """Returns `image` with its longer side at `size` pixels, and its shorter side at 1 pixel or more."""
    width, height = (max(round(length * size / max(image.size)), 1) for length in image.size)
    return image.resize((width, height), resampling)


def draw_boxes(image: Image.Image, layers: Iterable[tuple[pl.DataFrame, str]]) -> Image.Image:
    """Draws `layers` onto `image` in place, and returns it.

    Args:
        image: The image to draw on.
        layers: Pairs of a table of normalized boxes and a color. The optional column `label` holds the captions.
    """
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(13)
    for boxes, color in layers:
        corners = to_xyxy(boxes.select(CXCYWH).to_numpy()) * np.tile(image.size, 2)
        labels = boxes.get_column("label", default=[""] * boxes.height)
        for xyxy, label in zip(corners.tolist(), labels, strict=True):
            canvas.rectangle(xyxy, outline=color, width=2)
            if label and boxes.height <= MAX_CAPTION_COUNT:
                position = (xyxy[0], max(xyxy[1] - 15, 0))
                canvas.rectangle(canvas.textbbox(position, label, font), fill=color)
                canvas.text(position, label, "black", font)
    return image


def encode_jpeg(image: Image.Image) -> bytes:
    """Returns `image` as the content of a JPEG file."""
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=85)
    return stream.getvalue()
