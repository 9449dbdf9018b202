"""Breaks down detection errors by kind, with the mAP50 that fixing each kind alone would recover."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from synthtrial.core.boxes import Floats
from synthtrial.evaluation.matching import IN_CROWD, UNMATCHED, Ints, Matches, find_overlaps
from synthtrial.evaluation.ranking import Ranking, group_rows_by_class

Mask = NDArray[np.bool_]
FALSE_POSITIVE_KINDS = ("wrong_class", "localisation", "duplicate", "background")
ERROR_KINDS = (*FALSE_POSITIVE_KINDS, "missed")
MATCH_IOU = 0.5
BACKGROUND_IOU = 0.1  # Below this IoU with every object, a false positive is on the background.


def compute_error_breakdown(matches: Matches) -> pl.DataFrame:
    """Returns `kind, count, map50_lost` for each of `ERROR_KINDS` in `matches`.

    The losses overlap, so their sum may differ from 1 - mAP50.
    """
    assignments = matches.assignments[0]
    error_kinds, targets = _classify_errors(matches)
    is_object = matches.object_classes >= 0
    is_unmatched = is_object.copy()
    is_unmatched[assignments[assignments >= 0]] = False
    # An object that a wrong class or a poor localization explains is not counted as missed too.
    is_missed = is_unmatched.copy()
    is_missed[targets[targets >= 0]] = False

    object_counts = _count_objects_by_class(matches, is_object)
    map50 = _compute_map50(object_counts, matches.detection_classes, assignments)
    rows = []
    for kind_index, kind in enumerate(FALSE_POSITIVE_KINDS):
        is_error = error_kinds == kind_index
        repaired_classes, repaired_assignments = _repair_errors(matches, is_error, targets, is_unmatched)
        repaired_map50 = _compute_map50(object_counts, repaired_classes, repaired_assignments)
        rows.append((kind, int(is_error.sum()), repaired_map50 - map50))
    remaining_counts = object_counts - _count_objects_by_class(matches, is_missed)
    repaired_map50 = _compute_map50(remaining_counts, matches.detection_classes, assignments)
    rows.append(("missed", int(is_missed.sum()), repaired_map50 - map50))
    return pl.DataFrame(rows, schema=["kind", "count", "map50_lost"], orient="row")


def _count_objects_by_class(matches: Matches, is_selected: Mask) -> Ints:
    return np.bincount(matches.object_classes[is_selected], minlength=len(matches.classes))


def _classify_errors(matches: Matches) -> tuple[Ints, Ints]:
    """Returns each detection's index in `ERROR_KINDS`, and the object that it would match once fixed. -1 is none."""
    is_false_positive = matches.assignments[0] == UNMATCHED
    error_rows = np.flatnonzero(is_false_positive)
    object_rows = np.flatnonzero(~matches.ground_truth["crowd"].to_numpy())
    error_indices, object_indices, ious = find_overlaps(
        matches.detections[error_rows], matches.ground_truth[object_rows], BACKGROUND_IOU, same_class=False
    )
    detection_rows = error_rows[error_indices]
    truth_rows = object_rows[object_indices]
    is_same_class = matches.detection_classes[detection_rows] == matches.object_classes[truth_rows]

    def find_best_overlaps(is_candidate: Mask) -> tuple[Floats, Ints]:
        """Returns each detection's highest IoU among the candidate pairs, and the first object with that IoU."""
        best_ious = np.zeros(len(is_false_positive))
        best_objects = np.zeros(len(is_false_positive), int)
        pairs = np.flatnonzero(is_candidate)
        np.maximum.at(best_ious, detection_rows[pairs], ious[pairs])
        pairs = pairs[ious[pairs] == best_ious[detection_rows[pairs]]]
        pairs = pairs[np.diff(detection_rows[pairs], prepend=-1) > 0]
        best_objects[detection_rows[pairs]] = truth_rows[pairs]
        return best_ious, best_objects

    same_class_ious, same_class_objects = find_best_overlaps(is_same_class)
    other_class_ious, other_class_objects = find_best_overlaps(~is_same_class)
    # The first condition that holds determines the kind.
    conditions = {
        "localisation": (same_class_ious >= BACKGROUND_IOU) & (same_class_ious < MATCH_IOU),
        "wrong_class": other_class_ious >= MATCH_IOU,
        "duplicate": same_class_ious >= MATCH_IOU,
        "background": is_false_positive,
    }
    error_kinds = np.select(list(conditions.values()), [ERROR_KINDS.index(kind) for kind in conditions], -1)
    targets = np.select(
        [conditions["localisation"], conditions["wrong_class"]], [same_class_objects, other_class_objects], -1
    )
    return error_kinds, targets


def _repair_errors(matches: Matches, is_error: Mask, targets: Ints, is_unmatched: Mask) -> tuple[Ints, Ints]:
    """Returns each detection's class and assignment after the errors in `is_error` are fixed.

    The most confident error that targets an unmatched object becomes its true positive. The others are ignored.
    """
    classes = matches.detection_classes.copy()
    assignments = np.where(is_error, IN_CROWD, matches.assignments[0])
    candidates = np.flatnonzero(is_error & (targets >= 0) & is_unmatched[targets])
    objects, first_indices = np.unique(targets[candidates], return_index=True)
    repaired_rows = candidates[first_indices]
    classes[repaired_rows] = matches.object_classes[objects]
    assignments[repaired_rows] = objects
    return classes, assignments


def _compute_map50(object_counts: Ints, classes: Ints, assignments: Ints) -> float:
    """Returns the mAP50 for `object_counts` by class. A class without objects has an average precision of 1."""
    average_precisions = []
    for count, rows in zip(object_counts, group_rows_by_class(classes, len(object_counts)), strict=True):
        # All images have weight 1, so the detections can be treated as those of a single image.
        ranking = Ranking(np.ones((1, 1)), np.full(1, float(count)), np.zeros_like(rows))
        average_precisions.append(ranking.compute_average_precision(assignments[rows])[0])
    return float(np.where(object_counts, average_precisions, 1).mean())
