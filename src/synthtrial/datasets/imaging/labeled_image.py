"""A decoded image with its labels, and the geometry and compositing functions that work on them.

Coordinates are in pixels, and (0, 0) is the outer corner of the top left pixel. A `size` is (width, height).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from synthtrial.core.boxes import CXCYWH, Floats, to_cxcywh
from synthtrial.core.homography import project_points
from synthtrial.core.pixels import Pixels

Row = dict[str, Any]
Alpha = NDArray[np.float32]
MIN_VISIBLE_FRACTION = 0.25  # of a box's area


@dataclass(frozen=True, eq=False)
class Label:
    """The annotation of one object or crowd region. Labels are compared by identity."""

    name: str
    xyxy: Floats
    crowd: bool = False
    polygon: Floats | None = None  # shape (vertex_count, 2)

    @classmethod
    def from_row(cls, box: Row, size: tuple[int, int]) -> Self:
        """Returns the label for `box`, a normalized row of `Dataset.boxes`, in an image of `size`."""
        cx, cy, w, h = (box[column] for column in CXCYWH)
        xyxy = np.array([cx - w / 2, cy - h / 2, cx + w / 2, cy + h / 2]) * (*size, *size)
        polygon = np.reshape(box["polygon"], (-1, 2)).clip(0, 1) * size if box["polygon"] else None
        return cls(box["class"], xyxy, box["crowd"], polygon)

    def to_row(self, size: tuple[int, int]) -> Row:
        """Returns a row of `Dataset.boxes` without `image_id`, normalized by the image's `size` and clipped."""
        cxcywh = to_cxcywh((self.xyxy / np.tile(size, 2)).clip(0, 1)[None])[0].tolist()
        polygon = None if self.polygon is None else (self.polygon / size).clip(0, 1).ravel().tolist()
        return {"class": self.name, **dict(zip(CXCYWH, cxcywh, strict=True)), "crowd": self.crowd, "polygon": polygon}

    def apply_homography(self, homography: Floats, points: Floats) -> Self:
        """Returns the label after `homography`. Its bounding box encloses the projected `points`."""
        polygon = None if self.polygon is None else project_points(self.polygon, homography)
        return replace(self, xyxy=compute_bounds(project_points(points, homography)), polygon=polygon)

    @property
    def corners(self) -> Floats:
        """The corners of the bounding box, clockwise from the top left, with shape (4, 2)."""
        return self.xyxy[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)

    @property
    def size(self) -> Floats:
        """The width and height of the bounding box."""
        return self.xyxy[2:] - self.xyxy[:2]

    @property
    def area(self) -> float:
        """The area of the bounding box."""
        return float(self.size.prod())


@dataclass(frozen=True, eq=False)
class LabeledImage:
    """The RGB pixels of an image, with its labels."""

    pixels: Pixels
    labels: Sequence[Label]

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the image."""
        return self.pixels.shape[1], self.pixels.shape[0]

    @cached_property
    def objects(self) -> list[Label]:
        """The labels that are not crowd regions, in descending order of area."""
        return sorted((label for label in self.labels if not label.crowd), key=lambda label: (-label.area, *label.xyxy))


def stack_boxes(labels: Sequence[Label]) -> Floats:
    """Returns the xyxy boxes of `labels`, with shape (len(labels), 4)."""
    return np.reshape([label.xyxy for label in labels], (-1, 4))


def compute_bounds(points: Floats) -> Floats:
    """Returns the xyxy bounding box of `points`, which have shape (point_count, 2)."""
    return np.concatenate([points.min(0), points.max(0)])


def fit_polygon_to_box(polygon: Floats | None, label: Label) -> Floats:
    """Returns `polygon` stretched to the box of `label`, or the corners of the box if `polygon` is None.

    This retains the annotated extent, and the polygon contributes only its shape.
    """
    if polygon is None:
        return label.corners
    top_left, bottom_right = compute_bounds(polygon).reshape(2, 2)
    return label.xyxy[:2] + (polygon - top_left) / np.maximum(bottom_right - top_left, 1e-9) * label.size


def clip_labels(labels: Sequence[Label], size: tuple[int, int]) -> list[Label]:
    """Returns `labels` clipped to an image of `size`, without those that clipping reduces to less than a pixel.

    A clipped label loses its polygon, and becomes a crowd region if less than `MIN_VISIBLE_FRACTION` of it remains.
    """
    clipped_labels = []
    for label in labels:
        clipped = replace(label, xyxy=label.xyxy.clip(0, np.tile(size, 2)))
        if clipped.size.min() >= 1 or clipped.area >= label.area > 0:
            polygon = label.polygon if clipped.area >= label.area else None
            is_fragment = clipped.area < MIN_VISIBLE_FRACTION * min(label.area, size[0] * size[1])
            clipped_labels.append(replace(clipped, polygon=polygon, crowd=label.crowd or is_fragment))
    return clipped_labels


def build_similarity(source: Floats, target: Floats, scale: float = 1, radians: float = 0) -> Floats:
    """Returns the 3 x 3 similarity transform that maps the point `source` to the point `target`.

    It scales by `scale` and rotates clockwise by `radians` about that point.
    """
    cos = scale * np.cos(radians)
    sin = scale * np.sin(radians)
    linear = np.array([[cos, -sin], [sin, cos]])
    return np.vstack([np.column_stack([linear, target - linear @ source]), (0, 0, 1)])


def warp_pixels(
    pixels: np.ndarray, homography: Floats, size: tuple[int, int], border: int = cv2.BORDER_REPLICATE
) -> np.ndarray:
    """Returns `pixels` warped by `homography` into an image of `size`, in the convention of `project_points`.

    `border` is the OpenCV border mode for pixels outside the source.
    """
    scale = np.sqrt(abs(np.linalg.det(homography[:2, :2] / homography[2, 2])))
    if scale < 0.5:  # Interpolation alone would alias.
        original_size = np.array(pixels.shape[1::-1])
        reduced_size = np.ceil(original_size * scale * 1.5).astype(int)
        pixels = cv2.resize(pixels, reduced_size.tolist(), interpolation=cv2.INTER_AREA)
        homography = homography @ np.diag([*original_size / reduced_size, 1])
    from_opencv = build_similarity(np.zeros(2), np.full(2, 0.5))  # OpenCV puts (0, 0) at the first pixel's center.
    return cv2.warpPerspective(pixels, np.linalg.inv(from_opencv) @ homography @ from_opencv, size, borderMode=border)


def fill_polygons(polygons: Sequence[Floats], size: tuple[int, int]) -> NDArray[np.uint8]:
    """Returns a mask of `size` that is 1 inside any of `polygons`, and 0 elsewhere."""
    mask = np.zeros(size[::-1], np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [np.rint((polygon - 0.5) * 16).astype(np.int32)], (1,), shift=4)
    return mask


def compute_soft_alpha(mask: np.ndarray, width: float) -> Alpha:
    """Returns an alpha channel that rises from 0 at the boundary of `mask` to 1 at `width` pixels inside it.

    The feathering is inward only, so that compositing copies no halo of the original background.
    """
    depth = cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5).clip(0, width + 1)
    return np.asarray(cv2.GaussianBlur(((depth - 0.5) / width).clip(0, 1), (3, 3), 0.6) * (mask > 0), np.float32)


def blend_pixels(background: Pixels, foreground: np.ndarray, alpha: Alpha) -> Pixels:
    """Returns the alpha composite of `foreground` over `background`. It equals `background` where `alpha` is 0."""
    composite = background + (foreground.astype(np.float32) - background) * alpha[..., None]
    return np.rint(composite).clip(0, 255).astype(np.uint8)
