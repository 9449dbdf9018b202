"""Computes the precision-recall curve of one class under many weightings of the images at once."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from synthtrial.core.boxes import Floats
from synthtrial.evaluation.matching import IN_CROWD, Ints

RECALL_POINTS = np.linspace(0, 1, 101)
MIN_ROW_LOOP_LENGTH = 200
SPARSE_COST = 8  # the cost of a sparse entry relative to a dense cell, and of a sparse row relative to an entry


class ThresholdCounts(NamedTuple):
    """Holds the weighted counts of one class at the confidence thresholds that admit more of its detections."""

    threshold_indices: Ints
    true_positives: Floats  # (1 + len(threshold_indices), resamples); row 0 is the state before the first threshold
    detections: Floats  # with the same shape


@dataclass(frozen=True)
class Ranking:
    """Describes the detections of one class, in descending order of score. Results have the dtype of `weights`."""

    weights: Floats  # (images, resamples)
    object_counts: Floats  # (resamples,): the weighted number of ground truth objects
    image_indices: Ints  # (detections,)

    def count_at_thresholds(self, assignments: Ints, scores: Floats, thresholds: Floats) -> ThresholdCounts:
        """Counts the true positives and all detections whose `scores` reach each of the descending `thresholds`.

        `assignments` holds each detection's match at one IoU threshold.
        """
        first_thresholds = np.searchsorted(-thresholds, -scores)
        threshold_indices = np.unique(first_thresholds[first_thresholds < len(thresholds)])
        bins = np.searchsorted(threshold_indices, first_thresholds) + 1
        counts = self._compute_cumulative_counts(assignments, bins, len(threshold_indices) + 1)
        return ThresholdCounts(threshold_indices, *counts)

    def compute_average_precision(self, assignments: Ints) -> Floats:
        """Returns the 101-point interpolated average precision of `assignments` in each resample.

        The highest precision at or beyond a recall is always that at the end of a streak of true positives, so only
        those points are computed.
        """
        is_true_positive = assignments >= 0
        if not is_true_positive.any():
            return np.zeros_like(self.object_counts)
        is_streak_end = is_true_positive.copy()
        is_streak_end[:-1] &= ~is_true_positive[1:]
        streak_counts = is_streak_end.cumsum()
        bins = streak_counts - is_streak_end
        true_positives, detections = self._compute_cumulative_counts(assignments, bins, streak_counts[-1])
        # The arrays are large, so each result overwrites one that is no longer needed.
        precision = np.divide(true_positives, np.maximum(detections, 1, out=detections), out=detections)
        envelope = accumulate_rows(np.maximum, precision[::-1])[::-1]
        table, offsets = self._recall_point_table
        table_indices = true_positives.astype(np.intp)
        table_indices += offsets
        point_counts = table.take(table_indices, out=true_positives, mode="clip")
        envelope[0] *= point_counts[0]
        envelope[1:] *= point_counts[1:] - point_counts[:-1]
        return envelope.sum(axis=0) / len(RECALL_POINTS)

    @cached_property
    def _recall_point_table(self) -> tuple[Floats, Ints]:
        """A flat table of the recall points that each true positive count reaches, and each resample's offset in it."""
        distinct_counts, table_rows = np.unique(self.object_counts.astype(float), return_inverse=True)
        recalls = np.arange(distinct_counts[-1] + 1) / distinct_counts.clip(1)[:, None]
        table = np.searchsorted(RECALL_POINTS, recalls, side="right")
        return table.ravel().astype(self.weights.dtype), table_rows * recalls.shape[1]

    def _compute_cumulative_counts(self, assignments: Ints, bins: Ints, bin_count: int) -> tuple[Floats, Floats]:
        """Returns the cumulative weight of the true positives and of all detections. `bins` must be non-decreasing."""
        assignments = assignments[: bins.searchsorted(bin_count)]
        true_rows = np.flatnonzero(assignments >= 0)
        counted_rows = np.flatnonzero(assignments != IN_CROWD)
        true_positives = self._accumulate_weights(self.image_indices[true_rows], bins[true_rows], bin_count)
        detections = self._accumulate_weights(self.image_indices[counted_rows], bins[counted_rows], bin_count)
        return true_positives, detections

    def _accumulate_weights(self, image_indices: Ints, bins: Ints, bin_count: int) -> Floats:
        """Returns the total weight of the detections up to each bin, with shape (bin_count, resamples)."""
        weights = self.weights
        image_count, resample_count = weights.shape
        if resample_count == 1:
            return np.bincount(bins, weights[image_indices, 0], bin_count).cumsum(dtype=weights.dtype)[:, None]
        cell_count = bin_count * image_count
        if cell_count <= SPARSE_COST * (len(image_indices) + SPARSE_COST * bin_count):
            dense_counts = np.bincount(bins * image_count + image_indices, minlength=cell_count)
            return dense_counts.reshape(bin_count, image_count).cumsum(axis=0, dtype=weights.dtype) @ weights
        row_pointers = bins.searchsorted(np.arange(bin_count + 1))
        ones = np.ones(len(image_indices), weights.dtype)
        sparse_counts = csr_array((ones, image_indices, row_pointers), shape=(bin_count, image_count))
        sparse_counts.sum_duplicates()
        return accumulate_rows(np.add, sparse_counts @ weights)


def group_rows_by_class(class_indices: Ints, class_count: int) -> list[Ints]:
    """Returns the ascending row indices of each of `class_count` classes. Rows with -1 in `class_indices` have none."""
    order = np.argsort(class_indices.astype(np.min_scalar_type(-class_count)), kind="stable")
    boundaries = np.bincount(class_indices + 1, minlength=class_count + 1).cumsum()[:-1]
    return np.split(order, boundaries)[1:]


def accumulate_rows(operation: np.ufunc, rows: Floats) -> Floats:
    """Accumulates `operation` along axis 0 of `rows` in place, and returns `rows`.

    NumPy's `accumulate` iterates column by column, which takes four times as long on long rows.
    """
    if rows.shape[1] < MIN_ROW_LOOP_LENGTH:
        return operation.accumulate(rows, axis=0, out=rows)
    for previous_row, row in pairwise(rows):
        operation(previous_row, row, out=row)
    return rows
