"""Computes metrics from matches. Images carry weights, so a bootstrap resample needs no second matching."""

import numpy as np
import polars as pl

from synthtrial.core.boxes import Floats
from synthtrial.datasets.dataset import Dataset
from synthtrial.evaluation.detections import OPERATING_CONFIDENCE
from synthtrial.evaluation.matching import UNMATCHED, Ints, Matches, match_detections
from synthtrial.evaluation.ranking import Ranking, ThresholdCounts, accumulate_rows, group_rows_by_class
from synthtrial.study.model import ALL_CLASSES

METRICS = ("map50", "map50_95", "precision", "recall", "precision_best_f1", "recall_best_f1", "max_recall50")
SCORE_COLUMNS = {"class": pl.String, "metric": pl.String, "value": pl.Float64}
F1_TOLERANCE = 1e-10  # above the rounding error. Of thresholds with equal F1, the highest confidence is selected.


def score_detections(dataset: Dataset, detections: pl.DataFrame) -> pl.DataFrame:
    """Matches `detections` to the ground truth of `dataset`, and returns the table of `score_matches`."""
    return score_matches(match_detections(dataset, detections))


def score_matches(matches: Matches) -> pl.DataFrame:
    """Returns `class, metric, value` of `matches`, for the mean over classes and for each class with ground truth."""
    values = compute_weighted_scores(matches, np.ones((1, matches.image_count)))[0]
    class_names = [name for name in (ALL_CLASSES, *matches.classes) for _ in METRICS]
    return pl.DataFrame([class_names, list(METRICS) * len(values), values.ravel()], schema=SCORE_COLUMNS, orient="col")


def compute_weighted_scores(matches: Matches, weights: Floats) -> Floats:
    """Returns the metrics of `matches` in each resample of the images.

    `weights` has shape (resamples, images), and holds how many times a resample contains an image. The result has the
    same dtype, and shape (resamples, 1 + len(matches.classes), len(METRICS)), with the mean over classes first. A class
    that is absent from a resample is NaN, and is excluded from that resample's mean.
    """
    weights = np.ascontiguousarray(weights.T)
    detection_images = matches.detections["image"].to_numpy()
    scores = matches.detections["score"].to_numpy()
    object_images = matches.ground_truth["image"].to_numpy()
    detection_rows = group_rows_by_class(matches.detection_classes, len(matches.classes))
    object_rows = group_rows_by_class(matches.object_classes, len(matches.classes))
    object_counts = np.array([weights[object_images[rows]].sum(axis=0) for rows in object_rows])
    rankings = [
        Ranking(weights, counts, detection_images[rows])
        for counts, rows in zip(object_counts, detection_rows, strict=True)
    ]

    thresholds = _find_candidate_thresholds(scores, matches.assignments[0])
    class_counts = [
        ranking.count_at_thresholds(matches.assignments[0, rows], scores[rows], thresholds)
        for ranking, rows in zip(rankings, detection_rows, strict=True)
    ]
    best_f1_indices = _find_best_f1_indices(class_counts, object_counts, len(thresholds))
    operating_indices = np.full_like(best_f1_indices, np.flatnonzero(thresholds == OPERATING_CONFIDENCE)[0])
    values = np.array(
        [
            _compute_class_metrics(ranking, matches.assignments[:, rows], counts, operating_indices, best_f1_indices)
            for ranking, rows, counts in zip(rankings, detection_rows, class_counts, strict=True)
        ]
    )
    is_present = object_counts[:, None] > 0
    with np.errstate(invalid="ignore"):
        mean = (values * is_present).sum(axis=0) / is_present.sum(axis=0, dtype=weights.dtype)
    return np.concatenate([mean[None], np.where(is_present, values, np.nan)]).transpose(2, 0, 1)


def _find_candidate_thresholds(scores: Floats, assignments: Ints) -> Floats:
    """Returns, in descending order, the operating confidence and the scores at which F1 can peak.

    F1 can peak only at the last true positive, or at one that a false positive separates from the next.
    """
    true_scores = np.unique(scores[assignments >= 0])[::-1]
    false_positive_counts = np.searchsorted(-scores[assignments == UNMATCHED], -true_scores, side="right")
    peak_scores = true_scores[np.diff(false_positive_counts, append=np.inf) > 0]
    return np.union1d(peak_scores, [OPERATING_CONFIDENCE])[::-1]


def _find_best_f1_indices(class_counts: list[ThresholdCounts], object_counts: Floats, threshold_count: int) -> Ints:
    """Returns the index of the threshold with the highest mean F1 in each resample.

    The F1 of one class changes at few thresholds, so the function accumulates only the changes.
    """
    increments = np.zeros((threshold_count, object_counts.shape[1]))
    for counts, class_object_counts in zip(class_counts, object_counts, strict=True):
        half_f1 = np.divide(counts.true_positives, counts.detections + class_object_counts.clip(1), dtype=float)
        increments[counts.threshold_indices] += half_f1[1:] - half_f1[:-1]
    totals = accumulate_rows(np.add, increments)
    return (totals >= totals.max(axis=0) - F1_TOLERANCE).argmax(axis=0)


def _compute_class_metrics(
    ranking: Ranking, assignments: Ints, counts: ThresholdCounts, operating_indices: Ints, best_f1_indices: Ints
) -> list[Floats]:
    """Returns each of `METRICS` in each resample. Both index arrays hold one threshold index for each resample."""
    # Adjacent IoU thresholds often give the same true positives, whose average precision is then computed once.
    keys = [row.clip(max=0).tobytes() for row in assignments]
    distinct_rows = dict(zip(keys, assignments, strict=True))
    precision_by_key = {key: ranking.compute_average_precision(row) for key, row in distinct_rows.items()}
    average_precisions = [precision_by_key[key] for key in keys]
    metrics = [average_precisions[0], np.mean(average_precisions, axis=0)]
    for indices in (operating_indices, best_f1_indices):
        rows = np.searchsorted(counts.threshold_indices, indices, side="right")
        resamples = np.arange(len(indices))
        true_positives = counts.true_positives[rows, resamples]
        metrics.append(_compute_ratio(true_positives, counts.detections[rows, resamples]))
        metrics.append(_compute_ratio(true_positives, ranking.object_counts))
    metrics.append(_compute_ratio(counts.true_positives[-1], ranking.object_counts))
    return metrics


def _compute_ratio(count: Floats, total: Floats) -> Floats:
    """Returns `count / total`, or 0 where `total` is 0."""
    return count / np.maximum(total, 1)
