"""Implements COCO's greedy one-to-one matching of detections to ground truth."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from synthtrial.core.boxes import CXCYWH, Floats, compute_paired_iou
from synthtrial.datasets.dataset import Dataset

Ints = NDArray[np.int64]
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
UNMATCHED = -1  # the assignment of a false positive
IN_CROWD = -2  # the assignment of a detection in an ignored region
MAX_PAIRS_PER_BATCH = 200_000


@dataclass(frozen=True)
class Matches:
    """Holds the assignment of detections to ground truth at each of `IOU_THRESHOLDS`.

    Both tables have the column `image`, which is the index of the image in its dataset.
    """

    image_count: int
    ground_truth: pl.DataFrame
    detections: pl.DataFrame  # by descending score, then by image, then in input order
    assignments: Ints  # (thresholds, detections): a row index of `ground_truth`, UNMATCHED or IN_CROWD

    @cached_property
    def classes(self) -> list[str]:
        """The sorted names of the classes that have ground truth objects."""
        return sorted(self.ground_truth["class"].filter(~self.ground_truth["crowd"]).unique())

    @cached_property
    def object_classes(self) -> Ints:
        """The index in `classes` of each row of `ground_truth`, or -1 for a crowd region."""
        class_indices = _encode_classes(self.ground_truth["class"], self.classes)
        return np.where(self.ground_truth["crowd"].to_numpy(), -1, class_indices)

    @cached_property
    def detection_classes(self) -> Ints:
        """The index in `classes` of each detection, or -1 for a class without ground truth."""
        return _encode_classes(self.detections["class"], self.classes)


def _encode_classes(names: pl.Series, classes: list[str]) -> Ints:
    return names.cast(pl.Enum(classes), strict=False).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()


def match_detections(dataset: Dataset, detections: pl.DataFrame) -> Matches:
    """Returns the matches of `detections` to the ground truth of `dataset`."""
    image_indices = dataset.images.select("image_id", image=pl.int_range(pl.len()))
    ground_truth = _build_ground_truth(dataset).join(image_indices, on="image_id", maintain_order="left")
    ranked = detections.join(image_indices, on="image_id", maintain_order="left")
    ranked = ranked.sort("score", "image", descending=[True, False], maintain_order=True)

    detection_rows, truth_rows, ious = find_overlaps(ranked, ground_truth, IOU_THRESHOLDS[0], same_class=True)
    assignments = np.full((len(IOU_THRESHOLDS), ranked.height), UNMATCHED, np.int64)
    is_crowd = ground_truth["crowd"].to_numpy()[truth_rows]
    # Each detection's highest IoU comes first. Of equal IoUs the later object does, as in pycocotools.
    order = np.lexsort((-truth_rows, -ious, detection_rows))
    for threshold_index, threshold in enumerate(IOU_THRESHOLDS.tolist()):
        order = order[ious[order] >= threshold]
        assignments[threshold_index, detection_rows[order[is_crowd[order]]]] = IN_CROWD
        pairs = order[~is_crowd[order]]
        detection_by_object = _assign_greedily(detection_rows[pairs].tolist(), truth_rows[pairs].tolist())
        assignments[threshold_index, list(detection_by_object.values())] = list(detection_by_object)
    return Matches(len(dataset), ground_truth, ranked, assignments)


def _build_ground_truth(dataset: Dataset) -> pl.DataFrame:
    """Returns the boxes of `dataset`. A region without a class is ignored in every class, so it is repeated in each."""
    boxes = dataset.boxes.select("image_id", "class", *CXCYWH, "crowd")
    if not boxes["class"].has_nulls():
        return boxes
    classes = dataset.objects.select("class").unique().sort("class")
    regions = boxes.filter(pl.col("class").is_null()).drop("class").join(classes, how="cross")
    return pl.concat([boxes.drop_nulls("class"), regions.select(boxes.columns)])


def _assign_greedily(detection_rows: list[int], truth_rows: list[int]) -> dict[int, int]:
    """Returns the detection of each matched object. The pairs are sorted by detection, and then by preference."""
    detection_by_object = {}
    last_assigned = -1
    for detection_row, truth_row in zip(detection_rows, truth_rows, strict=True):
        if truth_row not in detection_by_object and detection_row != last_assigned:
            detection_by_object[truth_row] = detection_row
            last_assigned = detection_row
    return detection_by_object


def find_overlaps(
    detections: pl.DataFrame, ground_truth: pl.DataFrame, min_iou: float, same_class: bool
) -> tuple[Ints, Ints, Floats]:
    """Finds the pairs of rows of `detections` and `ground_truth` in one image whose IoU is at least `min_iou`.

    With `same_class`, both rows must have the same class. Returns the pairs' detection rows, in ascending order, their
    ground truth rows, and their IoUs.
    """
    keys = np.concatenate([detections["image"].to_numpy(), ground_truth["image"].to_numpy()], dtype=np.int64)
    if same_class:
        class_ranks = pl.concat([detections["class"], ground_truth["class"]]).rank("dense").to_numpy()
        keys = keys * (len(keys) + 1) + class_ranks
    detection_keys, truth_keys = np.split(keys, [detections.height])
    truth_order = np.argsort(truth_keys, kind="stable")
    # The candidates of a detection are the slice `truth_order[start:end]`.
    starts = np.searchsorted(truth_keys[truth_order], detection_keys, "left")
    ends = np.searchsorted(truth_keys[truth_order], detection_keys, "right")
    detection_boxes = np.array([detections[name].to_numpy() for name in CXCYWH])
    truth_boxes = np.array([ground_truth[name].to_numpy() for name in CXCYWH])
    is_crowd = ground_truth["crowd"].to_numpy()

    batch_indices = np.cumsum(ends - starts) // MAX_PAIRS_PER_BATCH
    batches = []
    for rows in np.split(np.arange(detections.height), np.flatnonzero(np.diff(batch_indices)) + 1):
        counts = ends[rows] - starts[rows]
        detection_rows = np.repeat(rows, counts)
        offsets = np.repeat(starts[rows] - (np.cumsum(counts) - counts), counts)
        truth_rows = truth_order[np.arange(len(detection_rows)) + offsets]
        # Most pairs do not intersect, which is faster to test along each axis than by their IoU.
        for center, size in ((0, 2), (1, 3)):
            distances = np.abs(detection_boxes[center].take(detection_rows) - truth_boxes[center].take(truth_rows))
            size_sums = detection_boxes[size].take(detection_rows) + truth_boxes[size].take(truth_rows)
            intersecting = np.flatnonzero(2 * distances <= size_sums)
            detection_rows = detection_rows.take(intersecting)
            truth_rows = truth_rows.take(intersecting)
        ious = compute_paired_iou(
            detection_boxes.take(detection_rows, axis=1).T, truth_boxes.take(truth_rows, axis=1).T, is_crowd[truth_rows]
        )
        is_retained = ious >= min_iou
        batches.append((detection_rows[is_retained], truth_rows[is_retained], ious[is_retained]))
    detection_rows, truth_rows, ious = map(np.concatenate, zip(*batches, strict=True))
    return detection_rows, truth_rows, ious
