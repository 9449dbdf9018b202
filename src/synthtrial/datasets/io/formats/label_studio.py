"""Parses Label Studio's JSON, JSON-MIN and CSV: one entry per task or annotation, with coordinates in percent."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from synthtrial.core.errors import format_list
from synthtrial.datasets.io.file_parsers import UnreadableFileError, normalize_column_name, read_csv
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.formats.label_studio_vectors import flatten_path
from synthtrial.datasets.io.image_annotations import (
    DEFAULT_CLASS,
    ImageAnnotations,
    ParseOptions,
    Shape,
    create_label,
    flatten_metadata,
    get_ellipse_box,
    get_enclosing_box,
    is_flag_set,
    parse_image_size,
    parse_number,
    rotate_points,
)
from synthtrial.datasets.io.naming import is_image, parse_split_name

JsonObject = dict[str, Any]
INTERNAL_KEYS = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "agreement", "history"}
GEOMETRY_KEYS = ("x", "y", "width", "height", "rotation", "radiusX", "radiusY", "points", "vertices")
REGION_LIST = re.compile(r'\[\s*\{.*"(x|points|vertices|rle|sequence|imageDataURL)"\s*:', re.DOTALL)


class TaskAnnotation(NamedTuple):
    """One annotation of a task, in the same form for all export types."""

    data: JsonObject  # the task's image and metadata
    values: list[JsonObject] | None  # the `value` of each result, or None if the task has not been annotated


def parse_label_studio(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each annotation in the `content` of `file`, or None if it is no export of images."""
    annotations = _parse_entries([content] if isinstance(content, dict) else content)
    if annotations is None:
        return None
    # The editor offers only the labels of the project's configuration, so each label that occurs counts as declared.
    labels = set()
    for annotation in annotations:
        for value in annotation.values or []:
            labels.update(_get_labels(value))
    class_list = sorted(labels)
    records = [_create_record(file, annotation, class_list) for annotation in annotations]
    return records if any(record.image for record in records) else None


def _load_table(file: Path) -> list[JsonObject] | None:
    """Returns the rows of a CSV or TSV export as the entries of JSON-MIN, or None for another table."""
    csv_rows = read_csv(file, _has_flat_columns)
    if csv_rows is None:
        return None
    _, header = next(csv_rows)
    padding = [""] * len(header)
    rows: list[tuple[int, JsonObject]] = [
        (line, dict(zip(header, values + padding, strict=False))) for line, values in csv_rows if values != header
    ]
    region_columns = {name for _, cells in rows for name, cell in cells.items() if REGION_LIST.match(cell)}
    for name in region_columns:
        for line, cells in rows:
            try:
                regions = json.loads(cells[name] or "[]")
            except (ValueError, RecursionError):
                regions = None
            if not isinstance(regions, list):
                reason = (
                    f"`{name}` is not a complete list of shapes. Spreadsheets truncate long cells: export it again."
                )
                raise UnreadableFileError(file, line, reason)
            cells[name] = regions
    return [cells for _, cells in rows]


def _has_flat_columns(names: list[str]) -> bool:
    """Returns whether `names` are the keys of a JSON-MIN or CSV export."""
    return {"annotationid", "annotator"} <= set(map(normalize_column_name, names))


def _parse_entries(entries: Any) -> list[TaskAnnotation] | None:
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        return None
    first_entry = entries[0]
    if isinstance(first_entry.get("data"), dict) and first_entry.keys() & {"annotations", "completions"}:
        tasks = entries
    elif "result" in first_entry and isinstance(first_entry.get("task"), dict):
        # A target storage has one entry per annotation, which contains its task.
        tasks = [entry["task"] | {"annotations": [entry]} for entry in entries]
    elif _has_flat_columns(list(first_entry)):
        return list(map(_parse_flat_entry, entries))
    else:
        return None
    return [annotation for task in tasks for annotation in _parse_task(task)]


def _parse_task(task: JsonObject) -> Iterator[TaskAnnotation]:
    """Yields the ground-truth annotations of `task`, or else all completed ones, or else one without values."""
    annotations = task.get("annotations") or task.get("completions") or []
    completed = [annotation for annotation in annotations if not _is_cancelled(annotation)]
    if not completed:
        yield TaskAnnotation(task["data"], None)
    ground_truth = [annotation for annotation in completed if annotation.get("ground_truth")]
    for annotation in ground_truth or completed:
        values = []
        choices = {}
        for result in annotation.get("result") or []:
            if "value" not in result:
                continue
            image_size = {key: result.get(key) for key in ("original_width", "original_height")}
            values.append(result["value"] | image_size)
            if list(result["value"]) == ["choices"]:
                choices[result["from_name"]] = ", ".join(result["value"]["choices"])
        yield TaskAnnotation(task["data"] | choices, values)


def _is_cancelled(annotation: JsonObject) -> bool:
    return is_flag_set(annotation.get("was_cancelled")) or is_flag_set(annotation.get("skipped"))


def _parse_flat_entry(entry: JsonObject) -> TaskAnnotation:
    data = {key: value for key, value in entry.items() if normalize_column_name(key) not in INTERNAL_KEYS}
    is_completed = any(
        normalize_column_name(key) == "annotationid" and value not in (None, "") for key, value in entry.items()
    )
    values = []
    for cell in data.values():
        if isinstance(cell, list):
            values += [value for value in cell if isinstance(value, dict)]
    return TaskAnnotation(data, values if is_completed or values else None)


def _parse_file_name(url: Any) -> str | None:
    """Returns the image in a `url` such as `/data/upload/3/a.jpg`, `/data/local-files/?d=a.jpg` or `s3://b/a.jpg`."""
    if not isinstance(url, str) or not re.search(r"\.\w+", url):
        return None
    if not url.startswith("/data/") and "://" not in url:
        return url if is_image(url) else None
    parts = urlsplit(url.replace("+", "%2B"))
    name = parse_qs(parts.query).get("d", [unquote(parts.path)])[0]
    return name.lstrip("/") if is_image(name) else None


def _get_labels(value: JsonObject) -> list[str]:
    labels: list[str] = []
    for key, names in value.items():
        if key.lower().endswith("labels"):
            labels += map(create_label, names)
    return labels


def _create_record(file: Path, annotation: TaskAnnotation, class_list: list[str]) -> ImageAnnotations:
    file_names = {key: _parse_file_name(cell) for key, cell in annotation.data.items()}
    image_keys = [key for key, name in file_names.items() if name]
    preferred_keys = [key for key in image_keys if normalize_column_name(key) in ("image", "img")] or image_keys
    record = ImageAnnotations(
        "label_studio",
        file,
        file_names[preferred_keys[0]] if preferred_keys else None,
        is_normalized=True,
        split=parse_split_name(file.stem, allow_extra_words=True),
        is_renamed=True,
        is_complete=True,
        is_unlabeled=annotation.values is None,
        metadata=flatten_metadata({key: cell for key, cell in annotation.data.items() if key not in image_keys}),
        class_list=class_list,
    )
    # A region is listed once for each tag that describes it: its shape, its labels, a comment.
    regions: dict[str, tuple[JsonObject, list[str]]] = {}
    for value in annotation.values or []:
        if value.keys() & {"rle", "sequence", "imageDataURL"}:
            message = "brush masks and video tracks are not supported. Export the project as COCO."
            record.add_finding("error", "bad_row", f"'{record.image}'", message)
        elif value.keys() & {"x", "points", "vertices"}:
            geometry = str([value.get(key) or 0 for key in GEOMETRY_KEYS])
            _, labels = regions.setdefault(geometry, (value, []))
            labels.extend(_get_labels(value))
        elif _get_labels(value) and _has_unknown_geometry(value):
            message = (
                f"a region with the keys {format_list(value)} has an unknown shape type. Redraw it as a rectangle."
            )
            record.add_finding("error", "bad_row", f"'{record.image}'", message)
    default_label = "" if class_list else DEFAULT_CLASS
    for number, (value, labels) in enumerate(regions.values(), 1):
        for label in dict.fromkeys(labels) or [default_label]:
            _add_region(record, value, label, f"'{record.image}', region {number}")
    return record


def _has_unknown_geometry(value: JsonObject) -> bool:
    """Returns whether a labeled `value` is neither a span of text or time nor a label for the whole image."""
    keys = value.keys() - {"labels", "original_width", "original_height"}
    return bool(keys) and not keys & {"start", "ranges"}


def _add_region(record: ImageAnnotations, value: JsonObject, label: str, location: str) -> None:
    size_keys = ("radiusX", "radiusY") if "radiusX" in value else ("width", "height")
    if "vertices" in value:
        is_closed = is_flag_set(value.get("closed"))
        points = [percent / 100 for percent in flatten_path(value["vertices"], is_closed)]
        if is_closed:
            record.add_polygon(label, points, location)
        else:
            record.add_point_or_line(label, points, location, "vector that is not closed")
    elif "points" in value:
        record.add_polygon(label, [percent / 100 for point in value["points"] for percent in point], location)
    elif size_keys[1] not in value:
        record.add_point_or_line(label, [parse_number(value[axis]) / 100 for axis in "xy"], location, "keypoint")
    else:
        _add_rectangle_or_ellipse(record, value, size_keys, label, location)


def _add_rectangle_or_ellipse(
    record: ImageAnnotations, value: JsonObject, size_keys: tuple[str, str], label: str, location: str
) -> None:
    raw_values = [value["x"], value["y"], *map(value.get, size_keys), value.get("rotation") or 0]
    numbers = record.parse_coordinates(raw_values, location)
    if not numbers:
        return
    *percentages, rotation = numbers
    degrees = rotation % 360
    image_size = parse_image_size(value.get("original_width"), value.get("original_height"))
    if degrees and not image_size:
        message = "a rotated shape needs `original_width` and `original_height`."
        record.add_finding("error", "bad_row", location, message)
        return
    # The rotation is defined in pixels, and percentages of a non-square image distort angles.
    scale_x, scale_y = image_size if degrees and image_size else (1, 1)
    scales = (scale_x, scale_y, scale_x, scale_y)
    x, y, width, height = (percent / 100 * scale for percent, scale in zip(percentages, scales, strict=True))
    if "radiusX" in value:
        box = get_ellipse_box((x, y), (width, height), degrees)
    else:
        corners = [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]
        box = get_enclosing_box(rotate_points(corners, (x, y), degrees))
    normalized_box = (box[0] / scale_x, box[1] / scale_y, box[2] / scale_x, box[3] / scale_y)
    record.shapes.append(Shape(label, normalized_box, location))


FORMAT = AnnotationFormat(
    suffixes=(".json", ".csv", ".tsv"), parse=parse_label_studio, loaders={".csv": _load_table, ".tsv": _load_table}
)
