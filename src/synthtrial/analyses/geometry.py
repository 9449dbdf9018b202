"""Measures whether a detector's boxes follow the objects, or stay at one position regardless of the image."""

from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from synthtrial.core.boxes import CXCYWH, Floats, compute_iou_matrix
from synthtrial.evaluation.detections import OPERATING_CONFIDENCE
from synthtrial.evaluation.matching import Matches
from synthtrial.study.fields import Box

DISTANCE_EDGES = (0.0, 0.15, 0.25, 0.35, 1.01)  # of the distance between an object's center and the image's
SIZE_EDGES = (0.0, 0.05, 0.15, 1.01)  # of the square root of an object's area: COCO's 32 and 96 px at 640 px
RECALL_BINS_SCHEMA = pl.Schema(
    {
        "by": pl.String,
        "low": pl.Float64,
        "high": pl.Float64,
        "objects": pl.Int64,
        "found": pl.Int64,
        "recall": pl.Float64,
    }
)


def measure_prediction_geometry(matches: Matches, box: Box, constant_matches: Matches) -> pl.DataFrame:
    """Returns `measure, value` rows that compare each image's top detection in `matches` with the constant `box`.

    `constant_matches` holds the matches of `box` on the same images.
    """
    _, top_rows = np.unique(matches.detections["image"].to_numpy(), return_index=True)
    top_boxes = np.column_stack([matches.detections[name].to_numpy()[top_rows] for name in CXCYWH])
    box_count = len(top_boxes)
    measures: dict[str, float | None] = {"images_with_prediction": box_count / matches.image_count}
    for name, values in zip(CXCYWH, top_boxes.T, strict=True):
        measures[f"top_{name}_sd"] = values.std(ddof=1).round(12) if box_count > 1 else None
    comparisons = {
        "distance": np.linalg.norm(top_boxes - box, axis=1),
        "iou": compute_iou_matrix(top_boxes, np.array([box]))[:, 0],
    }
    for name, values in comparisons.items():
        measures[f"top_{name}_mean"] = values.mean() if box_count else None
        measures[f"top_{name}_median"] = float(np.median(values)) if box_count else None
    measures["recall"] = _find_detected_objects(matches).mean()
    measures["constant_recall"] = _find_detected_objects(constant_matches).mean()
    return pl.DataFrame({"measure": list(measures), "value": pl.Series(list(measures.values()), dtype=pl.Float64)})


def compute_recall_bins(matches: Matches) -> pl.DataFrame:
    """Returns the recall of `matches` at IoU 0.5 in bins, with `RECALL_BINS_SCHEMA`.

    The bins by center distance use all stored detections, and those by object size use the operating confidence.
    """
    is_object = matches.object_classes >= 0
    cx, cy, width, height = (matches.ground_truth[name].to_numpy()[is_object] for name in CXCYWH)
    distances = np.hypot(cx - 0.5, cy - 0.5)
    sizes = np.sqrt(width * height)
    rows = _bin_recall("centre_distance", distances, DISTANCE_EDGES, _find_detected_objects(matches))
    rows += _bin_recall("size", sizes, SIZE_EDGES, _find_detected_objects(matches, OPERATING_CONFIDENCE))
    return pl.DataFrame(rows, schema=RECALL_BINS_SCHEMA, orient="row")


def _find_detected_objects(matches: Matches, min_confidence: float = 0.0) -> NDArray[np.bool_]:
    """Returns whether each object has a true positive at IoU 0.5 with a score of at least `min_confidence`."""
    assignments = matches.assignments[0, matches.detections["score"].to_numpy() >= min_confidence]
    match_counts = np.bincount(assignments[assignments >= 0], minlength=matches.ground_truth.height)
    return match_counts[matches.object_classes >= 0] > 0


def _bin_recall(
    name: str, values: Floats, edges: tuple[float, ...], is_detected: NDArray[np.bool_]
) -> list[tuple[object, ...]]:
    values = values.round(10)  # 0.65 - 0.5 must fall in the bin that starts at 0.15.
    rows: list[tuple[object, ...]] = []
    for low, high in pairwise(edges):
        outcomes = is_detected[(values >= low) & (values < high)]
        recall = outcomes.mean() if len(outcomes) else None
        rows.append((name, low, high, len(outcomes), outcomes.sum(), recall))
    return rows
