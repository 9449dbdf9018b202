"""Fast, approximate separation of objects from their background, and the removal of objects by inpainting."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from synthtrial.core.boxes import Floats
from synthtrial.core.homography import project_points
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.imaging.labeled_image import (
    Alpha,
    Label,
    LabeledImage,
    blend_pixels,
    build_similarity,
    compute_soft_alpha,
    fill_polygons,
    fit_polygon_to_box,
    warp_pixels,
)
from synthtrial.datasets.imaging.segmentation import create_disk_kernel, get_complete_polygon

CellMask = NDArray[np.bool_]
PATCH_SIZE = 44  # cells along each axis of a patch
MAX_COLOR_SAMPLE_COUNT = 72
NEIGHBOR_RANK = 2  # The nearest color sample, of rank 0, may be a stray pixel of another object.
INPAINTING_SIZE = 96  # pixels along the longer side, at which holes are inpainted


def to_lab(pixels: np.ndarray) -> NDArray[np.float32]:
    """Converts `pixels`, any array of 8-bit RGB triples, to CIELAB with L from 0 to 100."""
    row = np.asarray(pixels, np.float32).reshape(1, -1, 3) / 255
    return np.asarray(cv2.cvtColor(row, cv2.COLOR_RGB2LAB) if row.size else row, np.float32).reshape(pixels.shape)


def to_rgb(lab: np.ndarray) -> NDArray[np.float32]:
    """Converts `lab`, any array of CIELAB triples, to RGB from 0 to 1."""
    row = lab.astype(np.float32).reshape(1, -1, 3)
    return np.asarray(cv2.cvtColor(row, cv2.COLOR_LAB2RGB), np.float32).reshape(lab.shape)


class Patch:
    """A bounding box and its context, resampled to a square grid of `PATCH_SIZE` cells a side.

    Attributes:
        to_cells: The homography from image pixels to cells.
        lab: The CIELAB color of each cell.
        box_mask: The cells inside the bounding box.
        is_free: The cells that are inside the image and outside all other boxes.
    """

    def __init__(self, image: LabeledImage, label: Label, extent: float) -> None:
        """Resamples the region of `image` that is `extent` times as wide and high as the box of `label`."""
        region_size = np.maximum(label.size, 1) * extent
        origin = (label.xyxy[:2] + label.xyxy[2:] - region_size) / 2
        self.to_cells = np.diag([*PATCH_SIZE / region_size, 1]) @ build_similarity(origin, np.zeros(2))
        top_left = np.floor(origin).clip(0, np.array(image.size) - 1).astype(int)
        bottom_right = np.maximum(np.ceil(origin + region_size).astype(int), top_left + 1)
        crop = image.pixels[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]]
        crop_to_cells = self.to_cells @ build_similarity(np.zeros(2), top_left)
        self.lab = to_lab(warp_pixels(crop, crop_to_cells, (PATCH_SIZE, PATCH_SIZE)))
        is_in_box = abs(np.arange(PATCH_SIZE) + 0.5 - PATCH_SIZE / 2) * extent < PATCH_SIZE / 2
        self.box_mask = np.outer(is_in_box, is_in_box)
        is_in_other_box = self._mask_boxes([other.xyxy for other in image.labels if other is not label])
        self.is_free = self._mask_boxes([np.array([0, 0, *image.size])]) & ~is_in_other_box

    def compute_color_distance(self, background_mask: CellMask) -> Floats:
        """Returns the CIELAB distance of each cell from the colors in `background_mask`.

        Only the free cells of `background_mask` are used, unless there are too few of them.
        """
        free_mask = background_mask & self.is_free
        samples = self.lab[free_mask if free_mask.sum() > 4 * NEIGHBOR_RANK else background_mask]
        samples = samples[:: math.ceil(len(samples) / MAX_COLOR_SAMPLE_COUNT)]
        colors = self.lab.reshape(-1, 3)
        squared_distances = (colors**2).sum(1, keepdims=True) - 2 * colors @ samples.T + (samples**2).sum(1)
        distance = np.sqrt(np.partition(squared_distances, NEIGHBOR_RANK)[:, NEIGHBOR_RANK].clip(0))
        return np.asarray(cv2.blur(distance.reshape(PATCH_SIZE, PATCH_SIZE), (3, 3)), float)

    def estimate_foreground(self) -> CellMask:
        """Returns the cells of the box whose color differs from the context, or the entire box if almost none do."""
        distance = self.compute_color_distance(~self.box_mask)
        threshold = max(np.quantile(distance[~self.box_mask], 0.8), 0.3 * np.quantile(distance[self.box_mask], 0.9))
        is_distinct = self.box_mask & (distance > threshold)
        foreground = cv2.morphologyEx(is_distinct.astype(np.uint8), cv2.MORPH_OPEN, create_disk_kernel(1)) > 0
        return foreground if foreground.sum() > 0.05 * self.box_mask.sum() else self.box_mask

    def _mask_boxes(self, boxes_xyxy: Sequence[Floats]) -> CellMask:
        corners = project_points(np.reshape(boxes_xyxy, (-1, 2)), self.to_cells).reshape(-1, 2, 2, 1)
        corners = corners[((corners[:, 0] < PATCH_SIZE) & (corners[:, 1] > 0)).all(axis=(1, 2))]
        cell_centers = np.arange(PATCH_SIZE) + 0.5
        is_inside = (corners[:, 0] <= cell_centers) & (cell_centers <= corners[:, 1])
        return is_inside[:, 1].T @ is_inside[:, 0]


def estimate_polygon(image: LabeledImage, label: Label) -> Floats:
    """Returns the polygon of `label`, or else a convex polygon around its foreground in `image` that spans its box.

    The estimate includes some background rather than missing a part of the object.
    """
    polygon = get_complete_polygon(label)
    if polygon is not None:
        return polygon
    if label.crowd:
        return label.corners
    patch = Patch(image, label, 1.4)
    foreground_cells = np.argwhere(patch.estimate_foreground())[:, ::-1].astype(np.float32)
    hull_cells = cv2.convexHull(foreground_cells).reshape(-1, 2) + 0.5
    hull = project_points(hull_cells.astype(float), np.linalg.inv(patch.to_cells).astype(float))
    points = np.vstack([hull, fit_polygon_to_box(hull, label)]).astype(np.float32)
    return cv2.convexHull(points).reshape(-1, 2).astype(float)


def compute_polygon_alpha(polygons: Sequence[Floats], size: tuple[int, int]) -> Alpha:
    """Returns the alpha channel of `polygons` in an image of `size`.

    It is feathered inward, because a detector could locate objects by a halo of their original background.
    """
    return compute_soft_alpha(fill_polygons(polygons, size), 1.5)


def expand_box(label: Label, fraction: float, pixel_count: float = 0) -> Floats:
    """Returns the corners of the box of `label`, with a margin of `fraction` of its size plus `pixel_count`."""
    margin = label.size * fraction + pixel_count
    return Label(label.name, label.xyxy + np.concatenate([-margin, margin])).corners


def inpaint_objects(pixels: Pixels, labels: Sequence[Label], retained_labels: Sequence[Label] = ()) -> Pixels:
    """Returns `pixels` without the objects `labels`.

    Each hole gets its colors from its boundary and its fine texture from the flipped image. Neither is copied from the
    boxes of `retained_labels`.
    """
    size = (pixels.shape[1], pixels.shape[0])

    def mask_labels(selected_labels: Sequence[Label]) -> NDArray[np.uint8]:
        return fill_polygons([expand_box(label, 0.08, 2.5) for label in selected_labels], size)

    removal_mask = mask_labels(labels)
    if not removal_mask.any():
        return pixels
    alpha = compute_soft_alpha(removal_mask, 1.5)
    holes = mask_labels([*labels, *retained_labels])
    reduced_size = np.ceil(np.array(size) * min(INPAINTING_SIZE / max(size), 1)).astype(int).tolist()
    reduced_holes = (cv2.resize(holes * 255, reduced_size, interpolation=cv2.INTER_AREA) > 0).astype(np.uint8)
    reduced_pixels = cv2.resize(pixels, reduced_size, interpolation=cv2.INTER_AREA)
    if reduced_holes.all():
        return blend_pixels(pixels, np.median(reduced_pixels, axis=(0, 1)), alpha)
    inpainted = cv2.resize(cv2.blur(cv2.inpaint(reduced_pixels, reduced_holes, 2, cv2.INPAINT_NS), (3, 3)), size)
    texture = cv2.subtract(pixels, cv2.blur(pixels, (5, 5)), dtype=cv2.CV_16S).clip(-12, 12)
    is_free = 1 - cv2.dilate(holes, np.ones((5, 5)))
    flipped_texture = np.zeros_like(texture)
    for flip_code in (-1, 0, 1):
        cv2.copyTo(cv2.flip(texture, flip_code), cv2.flip(is_free, flip_code), flipped_texture)
    return blend_pixels(pixels, inpainted + flipped_texture, alpha)
