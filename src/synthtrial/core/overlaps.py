"""Finds the overlapping pairs of two sets of boxes without computing every pair's IoU."""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from synthtrial.core.boxes import Floats, compute_paired_iou


class Overlaps(NamedTuple):
    """The pairs with a positive IoU, in row-major order."""

    first_indices: NDArray[np.int64]
    second_indices: NDArray[np.int64]
    ious: Floats


def find_overlaps(first_cxcywh: Floats, second_cxcywh: Floats, second_is_crowd: bool = False) -> Overlaps:
    """Returns the positive entries of `boxes.iou(first_cxcywh, second_cxcywh, second_is_crowd)`."""
    # The centers of two overlapping boxes are closer than the longest side of either, so one of the queries finds them.
    forward = _find_neighbors(first_cxcywh, second_cxcywh)
    backward = _find_neighbors(second_cxcywh, first_cxcywh)[::-1]
    first_indices, second_indices = np.hstack([forward, backward])
    column_count = max(len(second_cxcywh), 1)
    first_indices, second_indices = np.divmod(np.unique(first_indices * column_count + second_indices), column_count)
    ious = compute_paired_iou(first_cxcywh[first_indices], second_cxcywh[second_indices], second_is_crowd)
    return Overlaps(first_indices[ious > 0], second_indices[ious > 0], ious[ious > 0])


def _find_neighbors(queries: Floats, boxes: Floats) -> NDArray[np.int64]:
    """Returns (2, n) indices of each query, and of the boxes whose center is within its longer side of its center."""
    query_indices = np.flatnonzero(np.isfinite(queries).all(axis=1))
    box_indices = np.flatnonzero(np.isfinite(boxes).all(axis=1))
    tree = KDTree(boxes[box_indices, :2])
    neighbors = tree.query_ball_point(queries[query_indices, :2], queries[query_indices, 2:].max(axis=1), p=np.inf)
    counts = np.fromiter(map(len, neighbors), np.int64)
    return np.stack([query_indices.repeat(counts), box_indices[np.fromiter(chain.from_iterable(neighbors), np.int64)]])
