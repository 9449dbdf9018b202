"""The number of queries of a detection transformer, which limits the objects that it can detect in an image."""

from pathlib import Path

from synthtrial.core.files import try_read_json
from synthtrial.evaluation.limits import scale_limit

DEFAULT_QUERY_COUNTS = {"detr": 100, "rt_detr": 300, "rt_detr_v2": 300, "d_fine": 300}


def read_query_count(model_directory: Path | None) -> int | None:
    """Returns `num_queries` of the model in `model_directory`, or None if there is no valid config.json."""
    if model_directory is None or not model_directory.is_dir():
        return None
    config = try_read_json(model_directory / "config.json") or {}
    query_count = config.get("num_queries", DEFAULT_QUERY_COUNTS.get(str(config.get("model_type"))))
    return query_count if isinstance(query_count, int) and query_count > 0 else None


def scale_query_count(query_count: int, max_objects: int | None) -> int:
    """Returns the number of queries to train with for `max_objects`, which is `query_count` if that suffices."""
    if (max_objects or 0) <= query_count:
        return query_count
    return scale_limit(query_count, max_objects)
