"""Computes each image's outcome at the operating confidence, and renders the images on which two regimes differ."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from synthtrial.core.drawing import GROUND_TRUTH_COLOR, PREDICTION_COLOR, encode_jpeg, render_thumbnail
from synthtrial.datasets.dataset import Dataset
from synthtrial.evaluation.detections import OPERATING_CONFIDENCE
from synthtrial.evaluation.matching import UNMATCHED, Ints, Matches

# Each value holds whether the regime is correct on an image, and whether the baseline is.
CHANGES = {"fixed": (True, False), "regressed": (False, True), "both_wrong": (False, False), "both_right": (True, True)}
IMAGES_PER_CHANGE = 2


def compute_image_outcomes(matches: Matches, dataset: Dataset) -> pl.DataFrame:
    """Returns `image_id, objects, found, false_alarms, correct` for each image of `dataset`, from its `matches`.

    An image is correct if it has no false negative and no false positive at IoU 0.5.
    """
    detection_images = matches.detections["image"].to_numpy()
    is_confident = matches.detections["score"].to_numpy() >= OPERATING_CONFIDENCE
    image_indices = {
        "objects": matches.ground_truth["image"].to_numpy()[matches.object_classes >= 0],
        "found": detection_images[is_confident & (matches.assignments[0] >= 0)],
        "false_alarms": detection_images[is_confident & (matches.assignments[0] == UNMATCHED)],
    }
    counts = {name: np.bincount(indices, minlength=len(dataset)) for name, indices in image_indices.items()}
    is_correct = (counts["found"] == counts["objects"]) & (counts["false_alarms"] == 0)
    return pl.DataFrame({"image_id": dataset.images["image_id"], **counts, "correct": is_correct})


def compare_outcomes(outcomes: pl.DataFrame, baseline_outcomes: pl.DataFrame) -> pl.DataFrame:
    """Returns `image_id, change, gain` from a regime's `outcomes` and the `baseline_outcomes` on the same images.

    `change` is a key of `CHANGES`, and `gain` is the decrease in the number of errors.
    """
    change_names = {correctness: name for name, correctness in CHANGES.items()}
    pairs = zip(outcomes["correct"].to_list(), baseline_outcomes["correct"].to_list(), strict=True)
    changes = [change_names[pair] for pair in pairs]
    gains = _count_errors(baseline_outcomes) - _count_errors(outcomes)
    return pl.DataFrame({"image_id": outcomes["image_id"], "change": changes, "gain": gains})


def _count_errors(outcomes: pl.DataFrame) -> Ints:
    false_negatives = outcomes["objects"].to_numpy() - outcomes["found"].to_numpy()
    return false_negatives + outcomes["false_alarms"].to_numpy()


def render_gallery(
    changes: pl.DataFrame, dataset: Dataset, detections: pl.DataFrame, baseline_detections: pl.DataFrame
) -> Iterator[tuple[str, str, bytes, bytes]]:
    """Yields (change, image id, regime's JPEG, baseline's JPEG) for the images of each change with the largest gain.

    `changes` is a result of `compare_outcomes` on `dataset`, and gains are compared by absolute value. The thumbnails
    show the ground truth with `detections` and with `baseline_detections`.
    """
    paths = dict(dataset.converted.images.select("image_id", "path").iter_rows())
    for change in ("fixed", "regressed", "both_wrong"):
        ranked = changes.filter(change=change).sort(pl.col("gain").abs(), descending=True, maintain_order=True)
        for image_id in ranked["image_id"].head(IMAGES_PER_CHANGE):
            objects = dataset.objects.filter(image_id=image_id)
            jpeg = _render_detections(paths[image_id], objects, detections.filter(image_id=image_id))
            baseline_jpeg = _render_detections(paths[image_id], objects, baseline_detections.filter(image_id=image_id))
            yield change, image_id, jpeg, baseline_jpeg


def _render_detections(path: str, objects: pl.DataFrame, detections: pl.DataFrame) -> bytes:
    label = pl.format("{} {}", "class", pl.col("score").round(2))
    predictions = detections.filter(pl.col("score") >= OPERATING_CONFIDENCE).with_columns(label=label)
    return encode_jpeg(render_thumbnail(path, [(objects, GROUND_TRUTH_COLOR), (predictions, PREDICTION_COLOR)]))
