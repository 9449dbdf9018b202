"""Parses YOLO text: one file per image, with a class id and a normalized bounding box or polygon per row."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.class_names import ClassNames
from synthtrial.datasets.io.file_parsers import UnreadableFileError, read_lines, read_prefix
from synthtrial.datasets.io.formats.yolo_angles import resolve_sixth_values
from synthtrial.datasets.io.image_annotations import ImageAnnotations, Shape
from synthtrial.study.annotations import AnnotationOperation

MAX_NORMALIZED_VALUE = 1.5  # A larger value is in pixels, and not a box that extends beyond the image.
BOX_FORMAT_HINT = "Set `box_format: cxcywh` if each row begins with a bounding box."
MIN_POSE_COUNT = 8
OVERHANG_TOLERANCE = 0.01
ROW = re.compile(r"^\s*\d+(\.0*)?([ \t,;]+[-+\d.][-+\d.eE]*){4}", re.MULTILINE)


def has_yolo_rows(file: Path) -> bool:
    """Returns whether the beginning of `file` has a row with a class id and at least four numbers."""
    return bool(ROW.search(read_prefix(file)))


def parse_label_file(file: Path, class_names: ClassNames) -> ImageAnnotations:
    """Returns the record of `file`, with labels from `class_names`. Call `resolve_extra_values` after the last file."""
    record = ImageAnnotations("yolo", file, is_normalized=True, categories=class_names.by_id, is_per_image_file=True)
    try:
        lines = read_lines(file)
    except UnreadableFileError as error:
        record.add_finding("error", "unreadable_file", error.line, error.reason)
        return record
    for line, text in lines:
        cells = split_row(text)
        if cells:
            _add_row(record, cells, line, class_names)
    return record


def split_row(text: str) -> list[str]:
    """Returns the values in `text`, which whitespace, semicolons or commas separate, without any comment."""
    cells = text.partition("#")[0].replace(";", " ").replace(", ", " ").split()
    return cells[0].split(",") if len(cells) == 1 else cells


def _add_row(record: ImageAnnotations, cells: list[str], line: int, class_names: ClassNames) -> None:
    if class_names.has_keypoints and len(cells) > 5:
        cells = cells[:5]
    if len(cells) < 5 or (len(cells) % 2 == 0 and len(cells) > 6):
        message = (
            f"has {len(cells)} values. A YOLO row is `class cx cy w h`, or a class and a polygon's x y pairs. "
            "Correct it, or set `format` if these are not YOLO labels."
        )
        record.add_finding("error", "bad_row", line, message)
        return
    label = class_names.resolve_name(cells[0])
    if label is None:
        record.add_finding("error", "unknown_class_id", line, class_names.describe_invalid_id(cells[0]))
        return
    values = record.parse_coordinates(cells[1:], line)
    if not values:
        return
    extra_values = values[4:]
    has_sixth_value_only = len(extra_values) == 1
    has_track_id = len(extra_values) in (1, 2) and extra_values[-1] > 1 and extra_values[-1].is_integer()
    normalized_values = values[:-1] if has_sixth_value_only or has_track_id else values
    if max(normalized_values) > MAX_NORMALIZED_VALUE:
        message = f"{max(values):g} appears to be in pixels. Divide YOLO values by the image's width and height."
        record.add_finding("error", "pixel_values", line, message)
    elif len(extra_values) < 2 or has_track_id:
        box = (values[0], values[1], values[2], values[3])
        track = f"{extra_values[-1]:.0f}" if has_track_id else None
        # A sixth value counts as an angle until `resolve_extra_values` has seen all rows.
        rotation = extra_values[0] if has_sixth_value_only else 0.0
        record.shapes.append(Shape(label, box, line, track=track, rotation=rotation))
        record.trailing_values += tuple(extra_values[:1])
    else:
        record.add_polygon(label, values, line)


def resolve_extra_values(records: Sequence[ImageAnnotations], spec: AnnotationOperation) -> Iterator[Finding]:
    """Decides what the YOLO rows with more than five values in `records` are, and yields the findings.

    One row does not distinguish a box with trailing values from a polygon, but all rows together or `spec` can.
    """
    records = [record for record in records if record.format == "yolo"]
    angle_findings = list(resolve_sixth_values(records, spec.angle_unit))
    yield from angle_findings
    predicted = [] if angle_findings else [record for record in records if record.trailing_values]
    if not spec.box_format and predicted and _has_leading_confidence(predicted):
        message = f"the rows fit `class confidence cx cy w h` better. Put the confidence last. {BOX_FORMAT_HINT}"
        yield Finding("error", "bad_row", predicted[0].file, None, message)
    elif predicted:
        message = f"the rows of {len(predicted)} files end in a confidence or a track id, so they are pseudo-labels."
        yield Finding("note", "model_labelled", predicted[0].file, None, message)
    for record in records:
        for index, shape in enumerate(record.shapes):
            values = shape.polygon
            if not values:
                continue
            # Beside rows that clearly have trailing values, a last value of 1 is the id of the first track.
            may_be_first_track = len(values) == 6 and values[5] == 1
            if spec.box_format == "cxcywh" or (predicted and may_be_first_track):
                box = (values[0], values[1], values[2], values[3])
                record.shapes[index] = Shape(
                    shape.label, box, shape.location, track="1" if may_be_first_track else None
                )
    yield from _check_polygons(records)


def _has_leading_confidence(records: list[ImageAnnotations]) -> bool:
    """Returns whether the boxes fit the image only if they begin at each row's second value after the class."""
    rows = []
    for record in records:
        if len(record.trailing_values) == len(record.shapes):
            rows += [(*shape.box, value) for shape, value in zip(record.shapes, record.trailing_values, strict=True)]
    values = np.array(rows).reshape(-1, 5)
    return _count_overhanging_boxes(values[:, :4]) > len(values) / 5 and not _count_overhanging_boxes(values[:, 1:])


def _count_overhanging_boxes(boxes: Floats) -> int:
    exceeds_image = np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 > 0.5 + OVERHANG_TOLERANCE
    return int(exceeds_image.any(axis=1).sum())


def _check_polygons(records: Sequence[ImageAnnotations]) -> Iterator[Finding]:
    """Yields an error if all polygons may instead be boxes with a confidence and a track id, or with keypoints."""
    rows = [(record, shape) for record in records for shape in record.shapes if shape.polygon]
    if not rows or len({len(shape.polygon or ()) for _, shape in rows}) > 1:
        return
    values = np.array([shape.polygon for _, shape in rows])
    if _count_overhanging_boxes(values[:, :4]):
        return
    points = values.reshape(len(rows), -1, 2)
    centers = points[:, :1]
    sizes = points[:, 1:2]
    is_inside = (np.abs(points - centers) <= 0.6 * sizes).all(axis=2) | (points == 0).all(axis=2)
    if points.shape[1] == 3 and (points[:, 2, 1] == 1).all():
        message = f"every polygon may be a triangle, or a box with a confidence and the track id 1. {BOX_FORMAT_HINT}"
    elif len(rows) >= MIN_POSE_COUNT and is_inside[:, 2:].mean() > 0.95 and is_inside[:, 1].mean() < 0.5:
        message = "the rows appear to be boxes with keypoints, not polygons. Set `kpt_shape` in `data.yaml`."
    else:
        return
    first_record, first_shape = rows[0]
    yield Finding("error", "bad_row", first_record.file, int(first_shape.location), message)
