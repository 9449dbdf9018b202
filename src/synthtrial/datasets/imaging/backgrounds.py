"""Backgrounds for compositing: the regions of real images that contain no object."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from synthtrial.core.boxes import Floats
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.pixels import Pixels, load_rgb
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import get_pixel_path
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.imaging.derive import list_rows_with_boxes
from synthtrial.datasets.imaging.labeled_image import Label, Row, fill_polygons
from synthtrial.datasets.imaging.segmentation import Mask
from synthtrial.study.references import DatasetReference

GRID_SIZE = 128  # cells along each axis of an image
CLEARANCE = 3  # cells around each box, because objects extend beyond their annotated boxes
APPEARANCE_BINS = (4, 5, 5, 4)  # for lightness, two color axes and contrast
MIN_OBJECT_PROBABILITY = 0.6
MIN_WINDOW_FRACTION = 0.25  # of the image's shorter side


@dataclass(frozen=True, eq=False)
class Background:
    """An image from which object-free crops are sampled."""

    path: str
    parents: list[str]
    size: tuple[int, int]
    occupancy: Mask  # a grid over the image: 1 where there is an object, or may be one

    def find_free_windows(self, aspect_ratio: float) -> Floats:
        """Returns the xyxy boxes of the largest object-free windows with `aspect_ratio` (width / height)."""
        width, height = self.size
        cell_size = np.array([aspect_ratio, 1]) * max(width / aspect_ratio, height) / GRID_SIZE
        cell_size = np.minimum(cell_size, self.size)  # At an extreme aspect ratio, the window is stretched instead.
        column_count, row_count = (np.array(self.size) / cell_size + 1e-6).astype(int)
        grid_extent = np.rint(np.array([column_count, row_count]) * cell_size / self.size * GRID_SIZE)
        grid_width, grid_height = grid_extent.astype(int).clip(1)
        occupancy = self.occupancy[:grid_height, :grid_width].astype(np.float32)
        is_free = cv2.resize(occupancy, (column_count, row_count), interpolation=cv2.INTER_AREA) == 0
        distance = cv2.distanceTransform(np.pad(is_free, 1).astype(np.uint8), cv2.DIST_C, 3)
        centers = np.argwhere(distance == distance.max())[:, ::-1] - 0.5
        radius = max(distance.max() - 0.5, 0)
        return np.hstack([(centers - radius) * cell_size, (centers + radius) * cell_size])

    @property
    def has_free_window(self) -> bool:
        """Whether an object-free square spans `MIN_WINDOW_FRACTION` of the shorter side."""
        left, _, right, _ = self.find_free_windows(1)[0]
        return bool(right - left >= MIN_WINDOW_FRACTION * min(self.size))

    def sample_crop(self, size: tuple[int, int], rng: np.random.Generator) -> Pixels:
        """Returns an object-free window, resized to `size`. `rng` selects the window and a horizontal flip."""
        window = rng.choice(self.find_free_windows(size[0] / size[1])).clip(0, np.tile(self.size, 2))
        top_left = np.minimum(np.rint(window[:2]), np.subtract(self.size, 1))
        window = np.concatenate([top_left, np.maximum(np.rint(window[2:]), top_left + 1)])
        crop = Image.fromarray(load_rgb(self.path)).crop(tuple(window.astype(int).tolist()))
        return np.array(crop.resize(size, Image.Resampling.BICUBIC))[:, :: rng.choice([-1, 1])]


def collect_backgrounds(references: Sequence[str], context: Context) -> tuple[list[Background], Finding]:
    """Returns the usable backgrounds in SHA-256 order, and a finding that counts the excluded images.

    Args:
        references: The datasets or splits that provide the images.
        context: The context of the calling operation.

    Raises:
        UserError: No image is usable.
    """
    rows_by_sha256: dict[str, list[Row]] = {}
    unlabeled = set()
    for reference in references:
        # The entire dataset is checked, so that a split without boxes is not mistaken for empty scenes.
        has_boxes = not context.library[DatasetReference(reference).dataset].boxes.is_empty()
        for row in list_rows_with_boxes(context.library[reference]):
            rows_by_sha256.setdefault(row["sha256"], []).append(row)
            if has_boxes and not row["labels"]:
                unlabeled.add(row["sha256"])
    unlabeled = {sha256 for sha256 in unlabeled if not any(row["labels"] for row in rows_by_sha256[sha256])}

    row_groups = [rows_by_sha256[sha256] for sha256 in sorted(rows_by_sha256.keys() - unlabeled)]
    backgrounds = []
    for (row, *_), occupancy in zip(row_groups, _estimate_occupancy(row_groups, context), strict=True):
        background = Background(get_pixel_path(row), row["parents"], (row["width"], row["height"]), occupancy)
        if background.has_free_window:
            backgrounds.append(background)

    message = f"{len(backgrounds)} of {len(rows_by_sha256)} images in {format_list(references)} serve as backgrounds."
    crowded_count = len(row_groups) - len(backgrounds)
    if crowded_count:
        message += f" Excluded: {crowded_count} with no object-free square of {MIN_WINDOW_FRACTION:.0%} of their side."
    if unlabeled:
        message += (
            f" Excluded: {len(unlabeled)} without boxes in a dataset that has boxes, which may contain unlabeled "
            "objects. If they are empty scenes, read them as a separate dataset."
        )
    if not backgrounds:
        raise UserError(f"{message} Add images of empty scenes to `backgrounds`.")
    return backgrounds, Finding("note", "backgrounds", None, None, message, dataset=context.name)


def _estimate_occupancy(row_groups: list[list[Row]], context: Context) -> list[Mask]:
    """Returns an occupancy grid for each of `row_groups`, which are the rows of byte-identical images.

    A cell is occupied if it is in a box, or resembles the interior of boxes. Annotators miss objects, and the widest
    gap between the boxes of a crowded image is often such an object.
    """
    grid_size = (GRID_SIZE, GRID_SIZE)
    masks = []
    for rows in row_groups:
        polygons = [Label.from_row(box, grid_size).corners for row in rows for box in row["labels"]]
        masks.append(fill_polygons(polygons, grid_size))
    labeled_indices = [index for index, mask in enumerate(masks) if mask.any()]
    paths = [get_pixel_path(row_groups[index][0]) for index in labeled_indices]
    appearances = context.map_parallel(_quantize_appearance, paths)

    histograms = np.ones((2, np.prod(APPEARANCE_BINS)))
    for index, appearance in zip(labeled_indices, appearances, strict=True):
        np.add.at(histograms, (masks[index], appearance), 1)
    outside, inside = histograms / histograms.sum(1, keepdims=True)
    object_probability = inside / (inside + outside)
    for index, appearance in zip(labeled_indices, appearances, strict=True):
        masks[index] |= cv2.blur(object_probability[appearance], (5, 5)) > MIN_OBJECT_PROBABILITY
    kernel = np.ones((2 * CLEARANCE + 1,) * 2)
    return [np.asarray(cv2.dilate(mask, kernel), np.uint8) for mask in masks]


def _quantize_appearance(path: str) -> NDArray[np.uint16]:
    """Returns the histogram bin of color and edge strength for each grid cell of the image at `path`."""
    pixels = cv2.resize(load_rgb(path, min_size=2 * GRID_SIZE), (2 * GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA)
    lab = cv2.cvtColor(pixels, cv2.COLOR_RGB2LAB)
    contrast = cv2.morphologyEx(lab[..., 0], cv2.MORPH_GRADIENT, np.ones((5, 5)))[::2, ::2]
    lightness, *color_channels = lab[::2, ::2].transpose(2, 0, 1).astype(int)
    color_bins = [np.digitize(channel - 128, [-16, -6, 6, 16]) for channel in color_channels]
    contrast_bins = np.digitize(contrast, [12, 30, 60])
    return np.ravel_multi_index((lightness // 64, *color_bins, contrast_bins), APPEARANCE_BINS).astype(np.uint16)
