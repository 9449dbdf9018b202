"""Parses Pascal VOC XML: one file per image, with corners in pixels. Its dialects add rotated boxes and polygons."""

import re
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.formats.interface import AnnotationFormat, RecordsWithImages
from synthtrial.datasets.io.image_annotations import (
    ImageAnnotations,
    ParseOptions,
    Shape,
    get_enclosing_box,
    is_flag_set,
    parse_image_size,
)
from synthtrial.datasets.io.rotation import MAX_RADIANS, find_angle, parse_angle

CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
COORDINATE_TAG = re.compile(r"([xy])(\d*|_(left|right)_(top|bottom))")


def parse_voc(file: Path, root: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the record in the XML `root` of `file`, or None if it is not a VOC annotation."""
    if root.tag != "annotation":
        return None
    size = parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
    record = ImageAnnotations("voc", file, root.findtext("filename"), size=size, is_per_image_file=True)
    for entry in [*root.findall("object"), *root.findall("objects/object")]:
        if is_flag_set(entry.findtext("deleted")):  # The LabelMe web tool retains deleted objects.
            continue
        label = (entry.findtext("name") or entry.findtext("possibleresult/name") or "").strip()
        is_difficult = is_flag_set(entry.findtext("difficult"))
        _add_object(record, entry, label, is_difficult)
        if is_difficult:
            record.add_finding(
                "note", "difficult", entry.line, "is marked difficult, so training and evaluation ignore it."
            )
    return [record]


def resolve_angle_unit(pairs: RecordsWithImages, options: ParseOptions) -> None:
    """Sets the unit of all <robndbox> angles in `pairs` to degrees if any exceeds 2π, or if `options` says so.

    roLabelImg itself writes radians.
    """
    records = [record for record, _ in pairs if record.angle_unit]
    max_angle = max((abs(shape.rotation) for record in records for shape in record.shapes), default=0)
    if max_angle > MAX_RADIANS or options.spec.angle_unit == "degrees":
        for record in records:
            record.angle_unit = "degrees"


def _add_object(record: ImageAnnotations, entry: Any, label: str, is_difficult: bool) -> None:
    rotated_box = entry.find("robndbox")
    boxes = [box for box in entry.findall("bndbox") if not _get_polygon(box) or box.find("xmin") is not None]
    polygons = [_get_polygon(child) for child in entry if child.tag in ("robndbox", "bndbox", "polygon", "points")]
    polygons = list(filter(None, polygons))
    if rotated_box is not None and rotated_box.find("cx") is not None:  # roLabelImg
        values = record.parse_coordinates(
            [rotated_box.findtext(tag) for tag in ("cx", "cy", "w", "h", "angle")], entry.line
        )
        if values:
            center_x, center_y, width, height, angle = values
            box = center_x, center_y, width, height
            record.shapes.append(Shape(label, box, entry.line, is_difficult, rotation=angle))
            record.angle_unit = "radians"
    elif boxes:
        for box in boxes:
            _add_box(record, entry, box, label, is_difficult)
    elif polygons:
        record.add_polygon(label, [value for polygon in polygons for value in polygon], entry.line, is_difficult)
    else:
        message = "the object has no <bndbox>, <robndbox> or <polygon>. Give it a bounding box, or remove it."
        record.add_finding("error", "bad_row", entry.line, message)


def _add_box(record: ImageAnnotations, entry: Any, box: Any, label: str, is_difficult: bool) -> None:
    values = [box.findtext(tag) for tag in CORNER_TAGS]
    attributes = {
        (attribute.findtext("name") or "").strip(): attribute.findtext("value")
        for attribute in entry.findall("attributes/attribute")
    }
    degrees = parse_angle(attributes.get("rotation"))  # as CVAT writes it
    if not degrees:
        angle = find_angle({child.tag: child.text for child in (*entry, *box)})
        record.add_corners(label, values, entry.line, is_difficult, rotation=angle)
        return
    corners = record.parse_coordinates(values, entry.line, 4)
    if corners:
        record.add_rotated_box(label, get_enclosing_box(corners), degrees, entry.line, is_difficult)


def _get_polygon(element: Any) -> list[str | None]:
    """Returns x, y, x, y, ... from <x1>, <x_left_top>, <pt><x> or <point>x,y children of `element`."""
    coordinates: dict[str, list[str | None]] = {"x": [], "y": []}
    for child in element.iter():
        match = COORDINATE_TAG.fullmatch(child.tag)
        if match:
            coordinates[match[1]].append(child.text)
        elif child.tag == "point" and not len(child):
            x, _, y = (child.text or "").partition(",")
            coordinates["x"].append(x)
            coordinates["y"].append(y)
    return [value for point in zip(coordinates["x"], coordinates["y"], strict=True) for value in point]


FORMAT = AnnotationFormat(suffixes=(".xml",), parse=parse_voc, finalize=resolve_angle_unit)
