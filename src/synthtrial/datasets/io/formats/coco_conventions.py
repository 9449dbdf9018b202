"""Detects a tool's deviations from the COCO specification, from all annotations of a file."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.image_annotations import (
    BoxValues,
    ImageAnnotations,
    get_enclosing_box,
    is_flag_set,
    parse_number,
)
from synthtrial.study.annotations import BoxFormat

Annotation = dict[str, Any]
MAX_SAMPLE_COUNT = 2000
POLYGON_TOLERANCE_PIXELS = 2
OVERHANG_TOLERANCE = 0.02  # as a fraction of the image
MIN_OVERHANG_FRACTION = 0.2
MIN_OVERHANG_COUNT = 3
IGNORED_CLASS = re.compile(r"crowd|ignor|don.?t.?care", re.IGNORECASE)


class Sample(NamedTuple):
    """One annotation, as evidence for the convention of a file's boxes."""

    values: BoxValues  # `bbox` as written
    image_size: tuple[float, float] | None
    annotation: Annotation


def convert_box(values: Sequence[float], box_format: BoxFormat) -> BoxValues:
    """Returns the four `values` of a box in `box_format` as center x, center y, width and height."""
    x, y, third, fourth = values
    if box_format == "xyxy":
        return (x + third) / 2, (y + fourth) / 2, third - x, fourth - y
    if box_format == "xywh":
        return x + third / 2, y + fourth / 2, third, fourth
    return x, y, third, fourth


def detect_box_format(
    file: Path, annotations: Sequence[tuple[Annotation, ImageAnnotations | None]], requested: BoxFormat | None
) -> BoxFormat:
    """Returns the format of `bbox` in `file`, inferred from `annotations`, each with the record of its image.

    Polygons and `area` take precedence over `requested`, which may be meant for other files.
    """
    samples = list(filter(None, (_create_sample(annotation, record) for annotation, record in annotations)))
    polygon_votes = Counter(map(_match_polygon, samples))
    if polygon_votes["xywh"] > polygon_votes["xyxy"]:
        return "xywh"
    can_be_corners = all(min(convert_box(sample.values, "xyxy")[2:]) >= 0 for sample in samples)
    corner_count = max(polygon_votes["xyxy"], sum(map(_has_area_of_corners, samples)))
    if can_be_corners and (corner_count > len(samples) / 2 or requested == "xyxy"):
        return "xyxy"
    if requested == "xywh":
        return "xywh"
    if corner_count >= max(2, len(samples) / 10):
        message = (
            f"in {corner_count} of {len(samples)} annotations, `area` or the polygon shows that `bbox` holds two "
            "corners (xyxy), and in the others it does not. Write every `bbox` as x, y, width, height."
        )
        raise UnreadableFileError(file, None, message)
    sized = [sample for sample in samples if sample.image_size]
    overhang_count = sum(not _is_inside_image(sample, "xywh") for sample in sized)
    if overhang_count < max(MIN_OVERHANG_COUNT, MIN_OVERHANG_FRACTION * len(sized)):
        return "xywh"
    alternatives: dict[BoxFormat, str] = {"xyxy": "two corners", "cxcywh": "center, width and height"}
    fitting = [name for name in alternatives if all(_is_inside_image(sample, name) for sample in sized)]
    if requested in fitting:
        return requested
    if fitting:
        message = (
            f"{overhang_count} of {len(sized)} boxes extend beyond their image as x, y, width, height, and none "
            f"does as {alternatives[fitting[0]]}. Set `box_format` to `{fitting[0]}` or `xywh`."
        )
        raise UnreadableFileError(file, None, message)
    return "xywh"


def _create_sample(annotation: Annotation, record: ImageAnnotations | None) -> Sample | None:
    try:
        x, y, third, fourth = map(parse_number, annotation["bbox"])
    except (KeyError, TypeError, ValueError, OverflowError):  # reported when the annotation is converted
        return None
    if "bbox_mode" in annotation or not min(third, fourth) > 0:
        return None
    return Sample((x, y, third, fourth), record.size if record else None, annotation)


def _match_polygon(sample: Sample) -> BoxFormat | None:
    """Returns the only format in which `bbox` encloses the annotation's polygons tightly, if there is one."""
    polygons = sample.annotation.get("segmentation")
    if not polygons or not isinstance(polygons, list):
        return None
    enclosing_box = get_enclosing_box([value for polygon in polygons for value in polygon])
    candidates: list[BoxFormat] = ["xywh", "xyxy"]
    matches = [
        name
        for name in candidates
        if math.dist(enclosing_box, convert_box(sample.values, name)) <= POLYGON_TOLERANCE_PIXELS
    ]
    return matches[0] if len(matches) == 1 else None


def _has_area_of_corners(sample: Sample) -> bool:
    """Returns whether `area` is that of the box between two corners, exclusive or inclusive, and not w × h."""
    area = sample.annotation.get("area")
    width, height = convert_box(sample.values, "xyxy")[2:]
    if not isinstance(area, int | float) or min(width, height) <= 0:
        return False
    corner_areas = width * height, (width + 1) * (height + 1)
    matches = [
        math.isclose(area, expected, rel_tol=1e-3, abs_tol=0.5)
        for expected in (sample.values[2] * sample.values[3], *corner_areas)
    ]
    return not matches[0] and any(matches[1:])


def _is_inside_image(sample: Sample, box_format: BoxFormat) -> bool:
    center_x, center_y, width, height = convert_box(sample.values, box_format)
    image_width, image_height = sample.image_size or (math.inf, math.inf)
    x_extent = abs(center_x / image_width - 0.5) + width / image_width / 2
    y_extent = abs(center_y / image_height - 0.5) + height / image_height / 2
    return min(width, height) >= 0 and max(x_extent, y_extent) <= 0.5 + OVERHANG_TOLERANCE


def is_crowd_mask(annotation: Annotation) -> bool:
    """Returns whether `annotation` is an RLE mask with `iscrowd`, which some writers set for every mask."""
    is_mask = isinstance(annotation.get("segmentation"), dict)
    return is_mask and is_flag_set(annotation.get("iscrowd")) and not is_flag_set(annotation.get("ignore"))


def is_cvat_mask(annotation: Annotation) -> bool:
    """Returns whether CVAT wrote the crowd mask `annotation`. It sets `iscrowd` for each brush mask and ellipse."""
    attributes = annotation.get("attributes")
    if not isinstance(attributes, dict) or "occluded" not in attributes:
        return False
    return not any(is_flag_set(attributes.get(key)) for key in ("iscrowd", "is_crowd", "crowd"))


def check_crowd_masks(file: Path, annotations: Sequence[Annotation], names: Mapping[str, str]) -> None:
    """Raises `UnreadableFileError` for `file` if a class has only crowd masks among `annotations`.

    Real crowd regions accompany single objects of their class. `names` maps category ids to class names.
    """
    mask_counts: Counter[str] = Counter()
    classes_with_objects = set()
    for annotation in annotations:
        name = names.get(str(annotation.get("category_id")), "")
        if is_crowd_mask(annotation) and not is_cvat_mask(annotation):
            mask_counts[name] += 1
        else:
            classes_with_objects.add(name)
    for name, count in mask_counts.items():
        is_suspect = count > 1 or not classes_with_objects
        if is_suspect and name not in classes_with_objects and not IGNORED_CLASS.search(name):
            message = (
                f"all {count} annotations of class {name!r} are RLE masks with `iscrowd`, which some tools set for "
                "every mask. Set `crowd_masks: objects` if each is one object, or `crowd_masks: ignored` if they are "
                "crowd regions."
            )
            raise UnreadableFileError(file, None, message)
