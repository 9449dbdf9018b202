"""Classifies the sixth value in YOLO rows as a confidence, a track id or an angle."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from synthtrial.datasets.findings import Finding
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.rotation import ANGLE_UNIT_HINT, MAX_RADIANS
from synthtrial.study.annotations import AngleUnit

MAX_DEGREES = 360
MAX_PERCENT = 100
MAX_SMALL_TRACK_ID = 10
MAX_IDS_PER_TRACK = 4  # Trackers also spend ids on tracks that they never confirm.


def resolve_sixth_values(records: Sequence[ImageAnnotations], angle_unit: AngleUnit | None) -> Iterator[Finding]:
    """Retains each sixth value, which the parser has put in `rotation`, only if the values of `records` are angles.

    They are angles if `angle_unit` says so, or if only degrees explain them. Yields a note or an error if it infers.
    """
    rows = [(record, shape) for record in records for shape in record.shapes if not 0 <= shape.rotation <= 1]
    values = [shape.rotation for _, shape in rows]
    if angle_unit is None and values and not _has_track_ids(records, values):
        if _has_degrees(records, values):
            angle_unit = "degrees"
            message = "the sixth value of each row is read as an angle in degrees, and the rotated box is enclosed."
            yield rows[0][0].create_finding("note", "rotated_boxes", None, message)
        else:
            record, shape = rows[0]
            message = (
                f"its sixth value, {shape.rotation:g}, may be an angle, a track id or a score, and the other rows do "
                f"not determine which. {ANGLE_UNIT_HINT}"
            )
            yield record.create_finding("error", "bad_row", shape.location, message)
    for record in records:
        if angle_unit in ("degrees", "radians"):
            record.angle_unit = angle_unit
            record.trailing_values = ()
            record.shapes = [shape._replace(track=None) if shape.rotation else shape for shape in record.shapes]
        elif record.trailing_values:
            record.shapes = [shape._replace(rotation=0.0) for shape in record.shapes]


def _has_degrees(records: Sequence[ImageAnnotations], values: list[float]) -> bool:
    """Returns whether `values` exceed what radians and percentages reach, and are not track ids."""
    if max(map(abs, values)) > MAX_DEGREES or _has_persistent_values(records):
        return False
    if min(values) < -1:  # Trackers write -1 for an object without a track.
        return max(map(abs, values)) > MAX_RADIANS
    has_fractions = not all(value.is_integer() for value in values)
    return max(values) > MAX_PERCENT and (has_fractions or _has_repeats_in_image(records))


def _has_track_ids(records: Sequence[ImageAnnotations], values: list[float]) -> bool:
    if not all(value > 0 and value.is_integer() for value in values):
        return False
    if max(values) > MAX_DEGREES:
        return True
    if _has_repeats_in_image(records):
        return False
    if max(values) <= MAX_SMALL_TRACK_ID:
        return True
    if all(value % 15 == 0 for value in values):
        return False
    return _has_persistent_values(records) or _has_sequential_values(records)


def _has_repeats_in_image(records: Sequence[ImageAnnotations]) -> bool:
    for record in records:
        rows = {(shape.rotation, shape.box) for shape in record.shapes if shape.rotation > 1}
        if len({value for value, _ in rows}) < len(rows):
            return True
    return False


def _has_persistent_values(records: Sequence[ImageAnnotations]) -> bool:
    """Returns whether most rows have the class and the value of a row in the previous frame, as tracks do."""
    frames = _get_frames(records)
    persistent_count = sum(len(previous & current) for previous, current in pairwise(frames))
    return persistent_count > sum(map(len, frames[1:])) / 2


def _has_sequential_values(records: Sequence[ImageAnnotations]) -> bool:
    """Returns whether new values appear in ascending order and with few gaps, as a tracker issues its ids."""
    values = []
    for frame in _get_frames(records):
        values += sorted(value for _, value in frame)
    values = list(dict.fromkeys(values))
    ascending_count = sum(previous < current for previous, current in pairwise(values))
    is_dense = max(values) - min(values) < MAX_IDS_PER_TRACK * len(values)
    return len(values) > 1 and is_dense and ascending_count >= 0.9 * (len(values) - 1)


def _get_frames(records: Sequence[ImageAnnotations]) -> list[set[tuple[str, float]]]:
    """Returns the class and the sixth value of each row, for each file in natural order."""
    ordered = sorted(records, key=lambda record: re.sub(r"\d+", lambda number: number[0].zfill(20), str(record.file)))
    frames = []
    for record in ordered:
        frame = {(shape.label, shape.rotation) for shape in record.shapes if shape.rotation}
        if frame:
            frames.append(frame)
    return frames
