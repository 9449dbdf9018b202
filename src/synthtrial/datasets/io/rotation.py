"""Applies the angles of rotated boxes after parsing, when their unit and the image size are known."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.file_parsers import normalize_column_name
from synthtrial.datasets.io.image_annotations import ImageAnnotations, Shape, parse_number
from synthtrial.study.annotations import AngleUnit

# Field names in lower case and without separators, such as `angle`, `rotationdeg` and `bboxtheta`.
ANGLE_KEY = re.compile(r"(b?box)?(angles?|rotation(angle)?s?|rot|theta)(deg(rees)?|rad(ians)?)?")
MALFORMED_NUMBER = re.compile(r"\W{0,3}\d+([.,]\d+)?\W{0,3}(rad)?")
MAX_RADIANS = 2 * math.pi + 0.01
ANGLE_UNIT_HINT = (
    "Set `angle_unit` to `degrees` or `radians` if each box is to be rotated about its center by that value, or to "
    "`none` if the boxes are axis-aligned as written."
)


def parse_angle(value: Any) -> float:
    """Returns `value` as a number, or 0 if it is missing or is no angle, such as `front` or a quaternion.

    Raises `ValueError` for a number that cannot be parsed, such as `(33)`.
    """
    if isinstance(value, str):
        value = re.sub(r"\s*(°|deg(rees)?)$", "", value.strip().replace("\N{MINUS SIGN}", "-"))
    try:
        angle = parse_number(value)
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, str) and MALFORMED_NUMBER.fullmatch(value):
            raise ValueError(f"the angle '{value:.40}' is not a plain number") from None
        return 0.0
    if math.isinf(angle):
        raise ValueError(f"the angle '{value}' is not finite")
    return 0.0 if math.isnan(angle) else angle


def find_angle(fields: Mapping[str, Any]) -> float:
    """Returns the first nonzero angle among the `fields` of one annotation, or 0."""
    angles = (parse_angle(value) for key, value in fields.items() if _is_angle_key(key))
    return next(filter(None, angles), 0.0)


@lru_cache(maxsize=4096)
def _is_angle_key(key: str) -> bool:
    return bool(ANGLE_KEY.fullmatch(normalize_column_name(key)))


def convert_angles_to_degrees(records: Iterable[ImageAnnotations], angle_unit: AngleUnit | None) -> Iterator[Finding]:
    """Converts each `rotation` in `records` from its record's unit, or else from `angle_unit`.

    Yields an error if neither is set.
    """
    is_reported = False
    for record in records:
        rotated = next((shape for shape in record.shapes if shape.rotation), None)
        if rotated is None:
            continue
        unit = record.angle_unit or angle_unit
        if unit is None and not is_reported:
            is_reported = True
            message = f"the bounding box has the angle {rotated.rotation:g}, in an undefined unit. {ANGLE_UNIT_HINT}"
            yield record.create_finding("error", "ambiguous_angle", rotated.location, message)
        factor = {"degrees": 1.0, "radians": math.degrees(1)}.get(unit or "none", 0.0)
        record.shapes = [shape._replace(rotation=shape.rotation * factor) for shape in record.shapes]


def enclose_rotated_box(shape: Shape, unit_size: Sequence[float]) -> Shape:
    """Returns `shape` with the axis-aligned box that encloses its rotated one.

    `unit_size` is the pixel count of one coordinate unit in x and in y: fractions of a non-square image stretch angles.
    """
    center_x, center_y, width, height = shape.box
    if not shape.rotation or min(width, height) < 0:
        return shape
    cosine = abs(math.cos(math.radians(shape.rotation)))
    sine = abs(math.sin(math.radians(shape.rotation)))
    aspect_ratio = unit_size[0] / unit_size[1]
    enclosing_width = width * cosine + height * sine / aspect_ratio
    enclosing_height = width * sine * aspect_ratio + height * cosine
    return shape._replace(box=(center_x, center_y, enclosing_width, enclosing_height), rotation=0.0)
