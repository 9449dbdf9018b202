"""Finds the runs whose detector cannot output as many boxes as a test image has objects."""

from typing import Any

import polars as pl

from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.kind import Kind
from synthtrial.detectors.neural import Neural
from synthtrial.evaluation.detections import count_objects, get_max_object_count
from synthtrial.run_store.plan import PlannedRun

MIN_INFERRED_LIMIT = 10  # A smaller maximum is more often the result of a confidence threshold.
ROUND_LIMIT = 50  # Libraries' default limits are multiples of this.


def find_exceeded_limit(
    run: PlannedRun, kind: Kind, eval_set: str, dataset: Dataset, detections: pl.DataFrame
) -> dict[str, Any] | None:
    """Returns an entry of `exceeded_limits` if an image of `dataset` has more objects than `run` can detect."""
    object_count = get_max_object_count(dataset)
    if isinstance(kind, Neural):
        limit = run.detection_limit
        hint = _get_hint(run, kind, object_count)
    else:
        limit = infer_detection_limit(detections, dataset)
        hint = "Raise the limit in the program that made the detections."
    if limit is None or limit >= object_count:
        return None
    labels = {"detector": run.name.detector, "regime": run.name.regime, "eval_set": eval_set}
    return labels | {"limit": limit, "object_count": object_count, "hint": hint}


def infer_detection_limit(detections: pl.DataFrame, dataset: Dataset) -> int | None:
    """Returns the per-image limit that `detections` of external origin reach in an image with more objects, if any."""
    counts = detections.group_by("image_id").len("detection_count")
    limit = max(counts["detection_count"], default=0)
    saturated = counts.filter(pl.col("detection_count") == limit)
    if limit < MIN_INFERRED_LIMIT or (saturated.height == 1 and limit % ROUND_LIMIT):
        return None
    truncated = saturated.join(count_objects(dataset), on="image_id").filter(pl.col("object_count") > limit)
    return limit if truncated.height else None


def _get_hint(run: PlannedRun, kind: Neural, object_count: int) -> str:
    allows_enough_objects = (run.max_objects or 0) >= object_count
    if allows_enough_objects or not (kind.trains or kind.max_objects):
        return "The model has too few outputs: use a larger imgsz, or a model with more queries."
    return f"Set `max_objects: {object_count}` in the detector, with an `imgsz` large enough for that many boxes."
