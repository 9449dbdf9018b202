"""Scales per-image limits with the number of objects. The Snakefile imports this module, so it loads no library."""

DEFAULT_MAX_DETECTIONS = 300  # per image, over all classes
DETECTIONS_PER_OBJECT = 2  # A detector also ranks false positives and duplicates among its true positives.
NMS_CANDIDATES_PER_DETECTION = 100  # Ultralytics' defaults are 30,000 candidates and 300 detections.


def scale_limit(default: int, object_count: int | None) -> int:
    """Returns `default`, doubled until it is at least `DETECTIONS_PER_OBJECT` times `object_count`.

    Doubling gives datasets of similar density the same limit, and leaves sparse ones at the default.
    """
    limit = default
    while limit < DETECTIONS_PER_OBJECT * (object_count or 0):
        limit *= 2
    return limit


def get_max_detections(object_count: int | None) -> int:
    """Returns the number of detections per image to keep where an image has up to `object_count` objects."""
    return scale_limit(DEFAULT_MAX_DETECTIONS, object_count)
