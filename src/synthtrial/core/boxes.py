"""Bounding box geometry. Arrays have the shape (n, 4), and their names give the coordinate convention."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
CXCYWH = ["cx", "cy", "w", "h"]


def to_xyxy(cxcywh: Floats) -> Floats:
    """Converts the boxes `cxcywh` from center and size to the top left and bottom right corners."""
    centers = cxcywh[:, :2]
    half_sizes = cxcywh[:, 2:] / 2
    return np.hstack([centers - half_sizes, centers + half_sizes])


def to_cxcywh(xyxy: Floats) -> Floats:
    """Converts the boxes `xyxy` from the top left and bottom right corners to center and size."""
    top_left = xyxy[:, :2]
    bottom_right = xyxy[:, 2:]
    return np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])


def compute_iou_matrix(a_cxcywh: Floats, b_cxcywh: Floats, b_is_crowd: NDArray[np.bool_] | bool = False) -> Floats:
    """Returns `compute_paired_iou` for every pair of boxes, with the shape (len(a_cxcywh), len(b_cxcywh))."""
    return compute_paired_iou(a_cxcywh[:, None], b_cxcywh[None], b_is_crowd)


def compute_paired_iou(a_cxcywh: Floats, b_cxcywh: Floats, b_is_crowd: NDArray[np.bool_] | bool = False) -> Floats:
    """Returns the IoU of corresponding boxes in `a_cxcywh` and `b_cxcywh`, whose last axis holds the coordinates.

    Where `b_is_crowd` is true, the result is the fraction of box `a` that lies inside the crowd region `b`. It is
    rounded to ten decimals, so that an IoU of exactly 0.5 in pixels is also 0.5 in normalized coordinates.
    """
    a = np.moveaxis(a_cxcywh, -1, 0)
    b = np.moveaxis(b_cxcywh, -1, 0)
    top_left = np.maximum(a[:2] - a[2:] / 2, b[:2] - b[2:] / 2)
    bottom_right = np.minimum(a[:2] + a[2:] / 2, b[:2] + b[2:] / 2)
    intersection = np.multiply(*(bottom_right - top_left).clip(0))
    area_a = a[2] * a[3]
    union = np.where(b_is_crowd, area_a, area_a + b[2] * b[3] - intersection)
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0).round(10)
