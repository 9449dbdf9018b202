"""Parses LabelMe JSON: one file per image, with shapes as points in pixels."""

import math
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import (
    ImageAnnotations,
    ParseOptions,
    Shape,
    create_label,
    get_corners,
    get_enclosing_box,
    parse_image_size,
)
from synthtrial.datasets.io.rotation import find_angle, parse_angle

POINT_AND_LINE_TYPES = ("point", "points", "line", "linestrip")


def parse_labelme(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the record in the `content` of `file`. Polygons with one label and one `group_id` become one object."""
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        return None
    size = parse_image_size(content.get("imageWidth"), content.get("imageHeight"))
    image = str(content.get("imagePath") or "") or None
    record = ImageAnnotations("labelme", file, image, size=size, is_per_image_file=True)
    first_indices: dict[tuple[str, str], int] = {}  # by label and group
    for number, entry in enumerate(content["shapes"], 1):
        index = len(record.shapes)
        _add_shape(record, entry, f"shape {number}")
        is_polygon = len(record.shapes) > index and _get_shape_type(entry) == "polygon"
        if is_polygon and entry.get("group_id") is not None:
            first_index = first_indices.setdefault((record.shapes[-1].label, str(entry["group_id"])), index)
            if first_index != index:
                _merge_last_shape(record, first_index)
    return [record]


def _get_shape_type(entry: dict[str, Any]) -> str:
    return entry.get("shape_type") or "polygon"


def _add_shape(record: ImageAnnotations, entry: dict[str, Any], location: str) -> None:
    label = create_label(entry["label"])
    shape_type = _get_shape_type(entry)
    values = [value for point in entry["points"] for value in point]
    corner_value_count = 8 if len(values) == 8 else 4  # A rectangle has four corners or two.
    if shape_type in POINT_AND_LINE_TYPES:
        record.add_point_or_line(label, values, location, shape_type)
    elif shape_type == "circle":
        points = record.parse_coordinates(values, location, 4)
        if points:
            diameter = 2 * math.dist(points[:2], points[2:])
            record.shapes.append(Shape(label, (points[0], points[1], diameter, diameter), location))
    elif shape_type == "mask":
        points = record.parse_coordinates(values, location, corner_value_count)
        if points:
            center_x, center_y, width, height = get_enclosing_box(points)
            # The corners are the indices of the mask's first and last pixel.
            record.shapes.append(Shape(label, (center_x + 0.5, center_y + 0.5, width + 1, height + 1), location))
    elif shape_type == "rectangle" or (shape_type == "rotation" and len(values) == 4):
        points = record.parse_coordinates(values, location, corner_value_count)
        if points:
            # Four corners include any rotation. Two cannot, so forks of LabelMe add an angle.
            angle = (find_angle(entry) or parse_angle(entry.get("direction"))) if len(points) == 4 else 0.0
            record.shapes.append(Shape(label, get_enclosing_box(points), location, rotation=angle))
    elif shape_type == "polygon" or len(values) >= 6:
        record.add_polygon(label, values, location)
    else:
        message = f"'{shape_type}' is an unknown shape type. Convert it to a rectangle."
        record.add_finding("error", "bad_row", location, message)


def _merge_last_shape(record: ImageAnnotations, target_index: int) -> None:
    """Merges the last shape into that at `target_index`, since both are visible parts of one object."""
    last = record.shapes.pop()
    target = record.shapes[target_index]
    box = get_enclosing_box([*get_corners(target.box), *get_corners(last.box)])
    record.shapes[target_index] = target._replace(box=box, polygon=None)
    message = f"shares its `group_id` with {target.location}, so they are merged into one bounding box."
    record.add_finding("note", "joined_pieces", last.location, message)


FORMAT = AnnotationFormat(suffixes=(".json",), parse=parse_labelme)
