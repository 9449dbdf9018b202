"""Measures how far the annotations of some images are from reference annotations of the same images."""

import numpy as np
import polars as pl

from synthtrial.core.boxes import CXCYWH, Floats
from synthtrial.core.errors import UserError
from synthtrial.core.overlaps import find_overlaps
from synthtrial.core.tables import group_row_indices
from synthtrial.datasets.dataset import Dataset

SUPERVISION_SCHEMA = pl.Schema(
    {"dataset": pl.String, "reference": pl.String, "measure": pl.String, "value": pl.Float64}
)
NO_BOXES = np.empty((0, 4))


def compute_supervision_measures(dataset: Dataset, reference: Dataset) -> dict[str, float | None]:
    """Returns the agreement of `dataset` with `reference` on the images that both have. Classes are ignored."""
    pairs = _match_images(dataset, reference)
    if not pairs:
        raise UserError("they have no image in common, and must be two annotations of the same images.")
    boxes_by_image = group_boxes_by_image(dataset)
    reference_boxes_by_image = group_boxes_by_image(reference)
    all_boxes = [boxes_by_image.get(image_id, NO_BOXES) for image_id, _ in pairs]
    all_reference_boxes = [reference_boxes_by_image.get(image_id, NO_BOXES) for _, image_id in pairs]
    best_ious = []
    omitted_count = 0
    for boxes, reference_boxes in zip(all_boxes, all_reference_boxes, strict=True):
        best_ious.append(_get_best_ious(boxes, reference_boxes))
        omitted_count += max(len(reference_boxes) - len(boxes), 0)
    instance_ious = np.concatenate(best_ious)
    if not len(instance_ious):
        raise UserError("the reference has no bounding boxes on the images that they share.")
    image_ious = np.array([ious.max() for ious in best_ious if len(ious)])

    measures: dict[str, float | None] = {
        "images": len(pairs),
        "instances": len(instance_ious),
        "dataset_instances": sum(map(len, all_boxes)),
        "omitted_min": omitted_count,
        "omitted_fraction": omitted_count / len(instance_ious),
        "best_iou_mean": image_ious.mean(),
        "best_iou_median": float(np.median(image_ious)),
    }
    for percent in (50, 75):
        measures[f"images_matched_{percent}"] = (image_ious >= percent / 100).sum()
        measures[f"instances_matched_{percent}"] = (instance_ious >= percent / 100).sum()
    measures |= _summarize_boxes(np.concatenate(all_reference_boxes), prefix="")
    measures |= _summarize_boxes(np.concatenate(all_boxes), prefix="dataset_")
    return measures


def group_boxes_by_image(dataset: Dataset) -> dict[str, Floats]:
    """Returns cx, cy, w and h of the objects in `dataset`, by image id."""
    boxes = dataset.objects.select(CXCYWH).to_numpy()
    indices_by_image = group_row_indices(dataset.objects, "image_id")
    return {image_id: boxes[indices] for image_id, indices in indices_by_image.iter_rows()}


def _summarize_boxes(boxes: Floats, prefix: str) -> dict[str, float | None]:
    measures: dict[str, float | None] = {}
    for name, values in zip(CXCYWH, boxes.T, strict=True):
        measures[f"{prefix}{name}_mean"] = values.mean() if len(values) else None
        measures[f"{prefix}{name}_sd"] = values.std(ddof=1).round(12) if len(values) > 1 else None
        measures[f"{prefix}{name}_median"] = float(np.median(values)) if len(values) else None
    return measures


def _get_best_ious(boxes: Floats, reference_boxes: Floats) -> Floats:
    """Returns the highest IoU of each of `reference_boxes` with any of `boxes`."""
    overlaps = find_overlaps(boxes, reference_boxes)
    best_ious = np.zeros(len(reference_boxes))
    np.maximum.at(best_ious, overlaps.second_indices, overlaps.ious)
    return best_ious


def _match_images(dataset: Dataset, reference: Dataset) -> list[tuple[str, str]]:
    """Returns pairs of image ids: matched by id if one dataset is derived from the other, and otherwise by content."""
    image_ids = set(dataset.images["image_id"])
    ids_by_hash = dict(dataset.images.select("sha256", "image_id").iter_rows())
    pairs = []
    for reference_id, sha256 in reference.images.select("image_id", "sha256").iter_rows():
        image_id = reference_id if reference_id in image_ids else ids_by_hash.get(sha256)
        if image_id:
            pairs.append((image_id, reference_id))
    return pairs
