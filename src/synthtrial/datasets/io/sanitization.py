"""Converts shapes to normalized boxes on the EXIF-transposed image, and repairs the defects that are unambiguous."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from synthtrial.core.errors import format_list
from synthtrial.datasets.io.image_annotations import (
    BoxValues,
    ImageAnnotations,
    Shape,
    get_corners,
    get_enclosing_box,
)
from synthtrial.datasets.io.image_files import ImageFile
from synthtrial.datasets.io.rotation import enclose_rotated_box

Size = tuple[float, float]
ROUNDING_TOLERANCE = 1e-6  # Rounding to six decimals can put an edge this far outside the image.
MAX_EXTENT_RATIO = 1.02
MATCH_TOLERANCE_PIXELS = 2
# The EXIF orientations that swap the x and y axes, and whether each axis is then flipped.
TRANSPOSE_FLIPS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class CoordinateFrame(NamedTuple):
    """The size and EXIF orientation of the image to which a record's coordinates refer."""

    width: float
    height: float
    orientation: int = 1


NORMALIZED_FRAME = CoordinateFrame(1, 1)


def find_refuted_sizes(records: Iterable[ImageAnnotations]) -> set[Size]:
    """Returns the image sizes that some of `records` state and their own boxes exceed, as with a hard-coded size."""
    in_pixels = (record for record in records if record.shapes and not record.is_normalized)
    return {record.size for record in in_pixels if record.size and not _is_within(_get_extent(record), record.size)}


def is_valid_as_xywh(values: Sequence[float], record: ImageAnnotations, image: ImageFile) -> bool:
    """Returns whether `values` of `record`, read as left, top, width and height, give a box inside `image`."""
    left, top, width, height = values
    size = (1, 1) if record.is_normalized else record.size or (image.width, image.height)
    return min(width, height) > 0 and _is_within((left + width, top + height), size)


def _get_extent(record: ImageAnnotations) -> Size:
    right = max(shape.box[0] + shape.box[2] / 2 for shape in record.shapes)
    bottom = max(shape.box[1] + shape.box[3] / 2 for shape in record.shapes)
    return right, bottom


def _is_within(extent: Size, size: Size) -> bool:
    return extent[0] <= size[0] * MAX_EXTENT_RATIO and extent[1] <= size[1] * MAX_EXTENT_RATIO


def sanitize_shapes(
    record: ImageAnnotations, image: ImageFile, pixels_of: str | None, refuted_sizes: Collection[Size]
) -> list[Shape]:
    """Returns the valid shapes of `record`, normalized to the EXIF-transposed `image`.

    Each change is added to `record.findings`. `pixels_of` is the value of the study key, and `refuted_sizes` the result
    of `find_refuted_sizes` for the dataset.
    """
    unit_size = (image.width, image.height) if record.is_normalized else (1, 1)
    record.shapes = [enclose_rotated_box(shape, unit_size) for shape in record.shapes]
    if not record.shapes:
        return []
    frame = _resolve_coordinate_frame(record, image, pixels_of, refuted_sizes)
    if frame is None:
        return []
    frame_width, frame_height, orientation = frame
    unique_shapes: dict[tuple[str, BoxValues, bool], Shape] = {}
    for shape in record.shapes:
        center_x, center_y, width, height = shape.box
        normalized = (center_x / frame_width, center_y / frame_height, width / frame_width, height / frame_height)
        box = _validate_box(record, shape, _transpose_box(normalized, orientation))
        if box is None:
            continue
        key = (shape.label, box, shape.crowd)
        if key in unique_shapes:
            first_location = unique_shapes[key].location
            original = first_location if isinstance(first_location, str) else f"line {first_location}"
            record.add_finding("warning", "repeated_box", shape.location, f"duplicates {original}, and is dropped.")
        else:
            unique_shapes[key] = shape._replace(box=box, polygon=_normalize_polygon(shape.polygon, frame))
    shapes = list(unique_shapes.values())
    if record.format != "coco":
        _report_polygons(record, shapes)
    return shapes


def _report_polygons(record: ImageAnnotations, shapes: list[Shape]) -> None:
    locations = [shape.location for shape in shapes if shape.polygon]
    if not locations:
        return
    message = "a polygon was converted to its bounding box"
    if len(locations) > 1:
        message += f", as were {len(locations) - 1} more ({format_list(locations[1:], 20)})"
    record.add_finding("note", "polygon", locations[0], f"{message}.")


def _resolve_coordinate_frame(
    record: ImageAnnotations, image: ImageFile, pixels_of: str | None, refuted_sizes: Collection[Size]
) -> CoordinateFrame | None:
    """Returns the frame of the coordinates in `record`. If it is ambiguous, records an error and returns None."""
    if record.is_normalized:
        return NORMALIZED_FRAME
    actual_size = (image.width, image.height)
    stated_size = record.size
    extent = _get_extent(record)
    is_unit_range = max(extent) <= MAX_EXTENT_RATIO < min(actual_size)
    if is_unit_range and any(0 < min(shape.box[2:]) < 1 for shape in record.shapes):
        message = "the coordinates appear to be normalized, but this format takes pixels. Convert them."
        record.add_finding("error", "fraction_values", record.shapes[0].location, message)
        return None
    if stated_size is None or stated_size == actual_size:
        return CoordinateFrame(*actual_size)

    fits_actual = _is_within(extent, actual_size)
    fits_stated = _is_within(extent, stated_size)
    is_transposed = stated_size == actual_size[::-1]
    is_before_exif_transpose = is_transposed and image.orientation in TRANSPOSE_FLIPS
    is_resized = abs(stated_size[0] * actual_size[1] / (stated_size[1] * actual_size[0]) - 1) < 0.01
    # Boxes that were drawn on a smaller, stretched copy always fit the actual size too.
    may_be_stretched = _is_within(stated_size, actual_size) and stated_size not in refuted_sizes
    if pixels_of is None:
        if fits_actual and not (fits_stated and (is_resized or is_transposed or may_be_stretched)):
            pixels_of = "image"
        elif fits_stated and (is_before_exif_transpose or (is_resized and not fits_actual)):
            pixels_of = "annotation"

    mismatch = (
        f"states {stated_size[0]:g} × {stated_size[1]:g} pixels for '{record.name}', which has "
        f"{image.width} × {image.height}."
    )
    if pixels_of is None:
        hint = "If it was resized after annotation set `pixels_of: annotation`, else `pixels_of: image`."
        record.add_finding("error", "size_mismatch", None, f"{mismatch} {hint}")
        return None
    if pixels_of == "image":
        record.add_finding("warning", "size_mismatch", None, f"{mismatch} The image's actual size is used.")
        return CoordinateFrame(*actual_size)
    action = "rotated by its EXIF orientation" if is_before_exif_transpose else "rescaled to it"
    record.add_finding("warning", "size_mismatch", None, f"{mismatch} The bounding boxes are {action}.")
    return CoordinateFrame(*stated_size, image.orientation if is_before_exif_transpose else 1)


def _transpose_box(box: BoxValues, orientation: int) -> BoxValues:
    if orientation not in TRANSPOSE_FLIPS:
        return box
    center_y, center_x, height, width = box
    flips_x, flips_y = TRANSPOSE_FLIPS[orientation]
    if flips_x:
        center_x = 1 - center_x
    if flips_y:
        center_y = 1 - center_y
    return center_x, center_y, width, height


def _normalize_polygon(points: Sequence[float] | None, frame: CoordinateFrame) -> Sequence[float] | None:
    if points is None or len(points) < 6:
        return None
    vertices = np.reshape(points, (-1, 2)) / (frame.width, frame.height)
    if frame.orientation in TRANSPOSE_FLIPS:
        vertices = np.where(TRANSPOSE_FLIPS[frame.orientation], 1 - vertices[:, ::-1], vertices[:, ::-1])
    return array("d", vertices.clip(0, 1).tobytes()) if np.isfinite(vertices).all() else None


def _validate_box(record: ImageAnnotations, shape: Shape, box: BoxValues) -> BoxValues | None:
    """Returns the normalized `box` of `shape`, clipped to the image, or None if it is dropped."""
    center_x, center_y, width, height = box
    if width < 0 or height < 0:
        message = "the bounding box has a negative width or height. Correct it."
        record.add_finding("error", "bad_row", shape.location, message)
        return None
    if width == 0 or height == 0:
        record.add_finding("warning", "zero_area", shape.location, "the bounding box has no area, and is dropped.")
        return None
    overhang = max(abs(center_x - 0.5) + width / 2, abs(center_y - 0.5) + height / 2) - 0.5
    if overhang <= ROUNDING_TOLERANCE:
        return box
    clipped = _clip_box(box)
    has_area = min(clipped[2:]) > 0
    if record.is_generated:
        return clipped if has_area else None
    if has_area:
        message = f"the bounding box extends beyond the image by {overhang:.2%}, and is clipped."
        record.add_finding("warning", "overhang", shape.location, message)
        return clipped
    message = "the bounding box lies outside the image. Correct or remove it."
    record.add_finding("error", "outside_image", shape.location, message)
    return None


def _clip_box(box: BoxValues) -> BoxValues:
    return get_enclosing_box([min(max(value, 0.0), 1.0) for value in get_corners(box)])


def is_same_annotation(shapes: list[Shape], other_shapes: list[Shape], image: ImageFile) -> bool:
    """Returns whether the normalized `shapes` and `other_shapes` of `image` match, except for an export's rounding."""
    if len(shapes) != len(other_shapes):
        return False
    other_boxes = np.array([shape.box for shape in other_shapes]).reshape(-1, 4)
    other_labels = np.array([shape.label for shape in other_shapes])
    is_matched = np.zeros(len(other_shapes), bool)
    for shape in shapes:
        distances = (np.abs(other_boxes - shape.box) * ([image.width, image.height] * 2)).max(axis=1)
        distances[is_matched | (other_labels != shape.label)] = np.inf
        if distances.min() > MATCH_TOLERANCE_PIXELS:
            return False
        is_matched[distances.argmin()] = True
    return True
